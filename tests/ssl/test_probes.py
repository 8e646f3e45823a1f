import numpy as np
import pytest
import torch
from scipy.linalg import subspace_angles
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler, normalize

import equipact as eq
from equipact.ssl.evaluation import classifiers
from equipact.ssl.evaluation.equivariance import probe_equivariance
from equipact.ssl.evaluation.specialisation import canonical_correlation, measure_specialisation
from equipact.ssl.model.heads import Embeddings


def blobs(count, classes, width=10):
    labels = torch.arange(count) % classes
    return torch.randn(count, width) + 0.6 * torch.randn(classes, width)[labels] + 1, labels


@pytest.mark.parametrize("penalty", [1e-4, 0.1])
def test_logistic_regression_is_scikit_learns(penalty):
    x, labels = blobs(301, 4)
    x = x @ torch.randn(10, 10)
    matrix, bias = classifiers.fit_logistic(x, labels, 4, penalty)
    oracle = LogisticRegression(C=1 / (penalty * 301), tol=1e-10, max_iter=5000)
    expected = oracle.fit(x.double(), labels).predict_proba(x.double())
    np.testing.assert_allclose((x @ matrix + bias).softmax(1), expected, atol=3e-3)


def test_the_probe_refits_with_a_penalty_that_the_test_labels_cannot_change():
    x, labels = blobs(900, 3, width=40)
    x[:, 0], x[:, 1] = 0.1, 1e4 * x[:, 1]
    train, validation, test = zip(
        x.split([90, 210, 600]), labels.split([90, 210, 600]), strict=True
    )
    accuracy, penalty = classifiers.linear_probe(train, validation, test)
    scaled = StandardScaler().fit(x[:300].double()).transform(x.double())
    oracle = LogisticRegression(C=1 / (penalty * 300), tol=1e-8).fit(scaled[:300], labels[:300])
    right = oracle.score(scaled[300:], labels[300:])
    assert accuracy.percent == pytest.approx(100 * right, abs=0.2)
    assert accuracy.interval == pytest.approx(196 * (right * (1 - right) / 600) ** 0.5, rel=0.05)
    assert classifiers.linear_probe(train, validation, (test[0], test[1].roll(1)))[1] == penalty


@pytest.mark.parametrize("shots", [1, 5])
def test_few_shot_is_scikit_learns_episode_by_episode(shots):
    x, labels = blobs(200, 8, width=30)
    episodes = classifiers.draw_episodes(labels, shots, 20, seed=0)
    unit, scores = normalize(x.double()), []
    for rows in episodes:
        assert len(rows.unique()) == 5 * (shots + 16)
        assert (labels[rows] == labels[rows[:, :1]]).all()
        assert len(labels[rows].unique()) == 5
        support, queries = rows[:, :shots].flatten(), rows[:, shots:].flatten()
        oracle = LogisticRegression(tol=1e-8).fit(unit[support], labels[support])
        scores.append(100 * oracle.score(unit[queries], labels[queries]))
    found = classifiers.few_shot(x, episodes)
    assert found.percent == pytest.approx(np.mean(scores), abs=0.2)
    assert found.interval == pytest.approx(1.96 * np.std(scores, ddof=1) / 20**0.5, rel=0.03)


def test_too_few_images_for_an_episode():
    with pytest.raises(eq.InputError, match="5 classes with 21 images each, and there are 4"):
        classifiers.draw_episodes(torch.arange(104) % 5, 5, 10, seed=0)


def test_neighbour_accuracy_leaves_each_sample_out():
    x, labels = blobs(150, 3)
    oracle = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.1))
    guesses = oracle.fit(x - x.mean(0), labels).predict(None)
    expected = 100 * (guesses == labels.numpy()).mean()
    assert classifiers.neighbour_accuracy(x, labels) == pytest.approx(expected)


def test_r_and_p_on_features_whose_answer_is_known():
    content, scores = torch.randn(1000, 1, 22).expand(-1, 2, -1), torch.randn(1000, 2, 11)
    shift = torch.nn.functional.pad(scores[..., :10], (0, 12))
    moved = probe_equivariance(50 + content, 50 + content + shift, scores)
    assert moved.r_centred == pytest.approx(1, abs=1e-4)
    assert moved.r_centred_control == pytest.approx((22 / 32) ** 0.5, abs=0.02)
    assert moved.p_by_parameter["grey"] < 0.01
    assert moved.p_by_parameter["blur"] == pytest.approx(1, abs=0.2)
    assert moved.p_control == pytest.approx(1, abs=0.06)
    noise = probe_equivariance(50 + content, 50 + torch.randn(1000, 2, 22), scores)
    assert noise.r > 0.99
    assert noise.r_centred == pytest.approx(0, abs=0.05)
    assert noise.p == pytest.approx(1, abs=0.06)


def test_a_probe_that_could_memorise_images_gains_nothing():
    originals, views = torch.randn(2, 50, 1, 200).expand(-1, -1, 8, -1)
    assert abs(probe_equivariance(originals, views, torch.randn(50, 8, 11)).r_centred) < 0.1


@pytest.mark.parametrize(("samples", "expected"), [(256, 0.64), (1000, 0.31), (5000, 0.14)])
def test_the_canonical_correlation_of_noise(samples, expected):
    noise = torch.randn(samples, 128)
    found = canonical_correlation(noise, noise @ torch.linalg.qr(torch.randn(128, 128)).Q + 3)
    assert found.mean == pytest.approx(1, abs=1e-4)
    assert found.null == pytest.approx(expected, abs=0.01)


def test_canonical_correlations_are_the_cosines_of_principal_angles():
    x, y = torch.randn(2, 200, 6, dtype=torch.float64)
    y = y + x.roll(1, 1) * torch.linspace(0, 2, 6)
    expected = np.cos(subspace_angles(x - x.mean(0), y - y.mean(0))).mean()
    repeated = (x @ torch.randn(6, 40, dtype=torch.float64)).float()
    assert canonical_correlation(repeated, y).mean == pytest.approx(expected, abs=1e-4)


def test_router_distance_sees_what_the_means_hide():
    routes = torch.stack([torch.eye(2), torch.eye(2).flip(0)]).repeat(10, 1, 1)
    found = measure_specialisation(
        Embeddings(*torch.randn(2, 20, 4), torch.randn(20, 2, 4), routes)
    )
    assert found.routing == [[0.5, 0.5], [0.5, 0.5]]
    assert found.router_distance == 1
