import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import equipact as eq
from benchmarks import measure_calibration as clouds

RNG = np.random.default_rng(0)
UNIT = Rotation.random(40, rng=RNG).apply([0, 0, 1.0])


def only(model, laws, examples, targets=None, **options):
    (output,) = eq.measure(model, eq.Contract(*laws), examples, targets, **options).outputs.values()
    return output


def test_every_factor_and_the_label_errors_match_their_closed_forms():
    found, expected = clouds.estimates(200, 1400, 0), clouds.closed_forms()
    del expected["energy"]  # One number for each cloud needs more of them.
    for name, value in expected.items():
        assert found[name][0] == pytest.approx(value, rel=0.05), name


def test_two_poses_give_no_bias_and_intervals_cover():
    contract, bias = ("SO(3)", "vector", "vector"), np.array([0.3, 0, 0])
    trials = [only(lambda v: v + bias, contract, UNIT, budget=121, seed=s) for s in range(40)]
    assert np.mean([t.symmetry_rmse**2 for t in trials]) == pytest.approx(0.03, rel=0.04)
    assert sum(t.symmetry_interval[0] < 0.03**0.5 < t.symmetry_interval[1] for t in trials) >= 35


def test_a_finite_group_is_exact_and_takes_one_call_for_each_element():
    angles = RNG.uniform(0, 7, 10)
    circle = np.c_[np.cos(angles), np.sin(angles)]
    contract = eq.Contract("D(4)", "vector", "vector")
    report = eq.measure(lambda v: v * [2, 1], contract, circle, circle)
    output = report.outputs["output"]
    assert report.calls == 80
    assert output.symmetry_rmse**2 == pytest.approx(1 / 8)
    assert output.averaged_rmse**2 == pytest.approx(1 / 8)
    assert output.label_rmse**2 == pytest.approx(1 / 4)
    assert output.given_rmse**2 == pytest.approx(np.mean(circle[:, 0] ** 2) / 2)
    assert output.factors["mirror"].rmse < 1e-7
    assert report.summary == "Rotation accounts for 50% of the squared error."


def test_the_split_by_order_follows_the_legendre_polynomials():
    def model(v):
        return 100 + v[2] + 2 * (1.5 * v[2] ** 2 - 0.5)

    orders = only(model, ("SO(3)", "vector", "scalar"), UNIT, budget=2700).orders
    assert orders["1"].rmse == pytest.approx(3**-0.5, rel=0.1)
    assert orders["2"].rmse == pytest.approx(2 * 5**-0.5, rel=0.1)
    assert orders["3"].interval[0] == 0


def test_the_split_by_order_in_the_plane_and_none_on_a_small_budget():
    def model(v):
        return np.cos(3 * np.arctan2(v[1], v[0]))

    laws = ("SO(2)", "vector", "scalar")
    orders = only(model, laws, UNIT[:, :2], budget=1400).orders
    assert orders["3"].rmse == pytest.approx(0.5**0.5, rel=0.05)
    assert not only(model, laws, UNIT[:, :2], budget=200).orders


def test_translation_and_scale_are_reported_apart():
    pairs = np.stack([UNIT, -UNIT], 1) * 3
    moved = only(lambda x: x.mean(0), ("E(3)", "point[atom]", "vector"), pairs, budget=300)
    assert moved.symmetry_rmse < 1e-12
    assert moved.apart["translation"].rmse == pytest.approx(3 / 3**0.5)
    scaled = only(lambda x: np.log2(x.std()), ("Scale", "point[atom]", "scalar"), pairs, budget=90)
    assert scaled.apart["scale"].rmse == pytest.approx(1)


def test_cyclic_shifts_are_uniform():
    images = torch.rand(20, 1, 4, 4, generator=torch.Generator().manual_seed(0))
    output = only(lambda x: x[..., 0, 0], ("Shift(1)", "image", "scalar"), images, budget=1000)
    expected = images.flatten(1).var(1, correction=0).mean().sqrt().item()
    assert output.factors["shift"].rmse == pytest.approx(expected, rel=0.05)


def test_a_label_error_is_taken_in_the_pose_for_a_law_that_is_not_orthogonal():
    def stress(v):
        return np.outer(v, v)[[0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]]

    x = np.array([[1.0, 0, 0]])
    output = only(lambda v: 2 * stress(v), ("SO(3)", "vector", "voigt"), x, [stress(x[0])])
    assert output.given_rmse**2 == pytest.approx(1 / 6)
    assert output.label_rmse**2 == pytest.approx((3 / 5 + 3 / 15) / 6, rel=0.03)


def test_permutations_stay_within_each_graph():
    def model(x, batch):
        return x + batch

    example = {"x": torch.arange(6.0), "batch": torch.tensor([0, 1, 0, 1, 1, 0])}
    laws = ("S(node)", {"x": "scalar[node]", "batch": "batch(node)"}, "scalar[node]")
    assert only(lambda x, batch: model(x, example["batch"]), laws, [example]).symmetry_rmse == 0


def test_rotating_an_image_off_its_grid_does_not_count_its_corners():
    images = torch.ones(2, 1, 33, 33)
    laws = ("SO(2)", "image", "image")
    assert only(lambda x: x, laws, images, budget=30).symmetry_rmse < 1e-6
    mean = only(lambda x: x.mean(), (*laws[:2], "scalar"), images, budget=30)
    assert mean.symmetry_rmse < 0.005


def test_a_classifiers_changes_and_accuracies():
    images = torch.zeros(4, 1, 2, 2)
    images[0, ..., 0], images[1, ..., 1], images[2] = 1, 1, 1

    def is_left_lit(x):
        left = x[..., 0].mean((1, 2))
        return torch.stack([0.4 + 0 * left, left], 1)

    contract = eq.presets.image_classifier("D(1)")
    report = eq.measure(is_left_lit, contract, images, [1, 1, 1, 1])
    classes = report.outputs["output"].classes
    assert (classes.changed.value, classes.given_accuracy.value) == (0.5, 0.5)
    assert (classes.accuracy.value, classes.worst_accuracy.value) == (0.5, 0.25)
    assert classes.averaged_accuracy.value == 0.75
    assert classes.changed.interval == pytest.approx((0.15, 0.85), abs=0.001)
    assert report.summary == (
        "Reflection changes 50% of the predictions. "
        "Accuracy is 50% as given, and 25% in the worst pose."
    )
    for model, targets in [
        (is_left_lit, torch.eye(2)[[1, 1, 1, 1]]),
        (lambda x: is_left_lit(x).argmax(1), [1] * 4),
    ]:
        same = eq.measure(model, contract, images, targets).outputs["output"].classes
        assert same.worst_accuracy == classes.worst_accuracy
    swapping = eq.presets.image_classifier("D(1)", flip=[1, 0])
    sides = eq.measure(lambda x: x.mean((1, 2)), swapping, images[:2], [0, 1]).outputs["output"]
    assert (sides.classes.changed.value, sides.classes.worst_accuracy.value) == (0, 1)


def test_a_segmentation_is_scored_by_pixel_without_its_unlabelled_ones():
    images = torch.tensor([[[[1.0, -1], [2, -2]]]] * 2)
    masks = torch.tensor([[[0, 1], [1, -100]]] * 2)
    laws = ("D(4)", "image", "image")
    classes = only(lambda x: torch.cat([x, -x], 1), laws, images, masks).classes
    assert (classes.changed.value, classes.worst_accuracy.value) == (0, pytest.approx(2 / 3))
