import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

import equipact as eq
from equipact.auditor import Report
from equipact.auditor.verdicts.two_sample import least_faults, moment_distance, two_sample_test
from equipact.cli import run
from equipact.errors import EquipactError

VECTORS = eq.Contract("O(3)", "vector[atom]", "vector[atom]")
CLOUD = eq.Contract("E(3) * S(atom)", "point[atom]", "point[atom]")
IMAGES = eq.Contract("D(4)", "image", "image")
WIDE_Z = torch.tensor([1.0, 1.0, 1.5])


def audit(model, contract=VECTORS, example=None, **options):
    example = torch.randn(7, 3) if example is None else example
    return eq.audit(model, contract, example, **{"samples": 100, "trials": 1} | options)


def sound(v):
    return v + 0.3 * torch.randn_like(v)


def anisotropic(v):
    return v + 0.3 * torch.randn_like(v) * WIDE_Z


def test_without_samples_the_remedy_names_the_option():
    report = audit(sound, samples=None)
    assert (report.verdict, report.cause) == ("inconclusive", "random")
    assert "samples=200" in report.remedy


@pytest.mark.parametrize(
    ("model", "verdict", "aspect"),
    [
        (sound, "approximate", "would have"),
        (lambda v: v * F.dropout(torch.ones(7, 1), 0.3), "approximate", "would have"),
        (lambda v: -v if np.random.rand() < 0.3 else v, "approximate", "would have"),
        (anisotropic, "broken", "spread"),
        (lambda v: sound(v) + torch.tensor([0, 0, 0.1]), "broken", "mean"),
        (lambda v: v + torch.rand_like(v) - 0.5, "broken", "shape"),
        (lambda v: F.dropout(v, 0.2), "broken", ""),
    ],
)
def test_verdicts(model, verdict, aspect):
    report = audit(model)
    assert report.verdict == verdict
    assert aspect in report.reason


def test_rounding_of_repeated_values_is_no_difference():
    def gated(pos):
        centre = pos.mean(0)
        return centre + (pos - centre) * float(torch.rand(()) < 0.5)

    assert audit(gated, CLOUD, torch.randn(5, 3) + 30).verdict == "approximate"


def test_a_sampler_of_one_enantiomer_is_broken_only_under_mirrors():
    molecule = torch.randn(5, 3)

    def sample(v):
        return molecule @ torch.tensor(stats.special_ortho_group.rvs(3)).float()

    report = audit(sample, example=torch.randn(5, 3))
    assert {r.factor: r.verdict for r in report.results} == {
        "rotation": "approximate",
        "mirror": "broken",
    }


def test_noise_that_is_blurred_along_rows_shows_in_a_large_image():
    def sample(x):
        noise = torch.randn_like(x)
        return x + noise + 0.05 * noise.roll(1, -1)

    report = audit(sample, IMAGES, torch.rand(1, 1, 32, 32), samples=50)
    assert report.verdict == "broken"
    assert "covariance" in report.reason


def test_dropout_in_training_mode():
    net = nn.Sequential(nn.Conv2d(1, 4, 1), nn.Dropout(0.2), nn.Conv2d(4, 1, 1))
    x = torch.rand(1, 1, 6, 6)
    report = audit(net, IMAGES, x, training=True)
    assert report.verdict == "approximate"
    net[0] = nn.Conv2d(1, 4, 3, padding=1)
    assert audit(net, IMAGES, x, training=True).verdict == "broken"


def test_sampled_classes_are_compared_by_value():
    contract = eq.Contract("O(3)", "vector", "scalar")
    v = torch.tensor([2.0, 0.0, -1.0])

    def choose(logits):
        return torch.distributions.Categorical(logits=logits).sample()

    assert audit(choose, contract, v).verdict == "broken"
    by_length = lambda v: choose(v.norm() * torch.arange(3.0) / 4)  # noqa: E731
    assert audit(by_length, contract, v).verdict == "approximate"


def test_an_exact_output_beside_a_random_one_is_judged_exactly():
    contract = eq.Contract("O(3)", "vector[atom]", ("vector[atom]", "vector[atom]"))
    report = audit(lambda v: (sound(v), v + 1e-6 * v.relu()), contract)
    verdicts = {r.output: r.verdict for r in report.results}
    assert verdicts == {"outputs[0]": "approximate", "outputs[1]": "broken"}


def test_the_witness_replays_from_a_saved_report(tmp_path):
    v = torch.randn(7, 3)
    state = torch.get_rng_state()
    audit(anisotropic, example=v).save(tmp_path / "report.json")
    assert torch.equal(torch.get_rng_state(), state)
    report = Report.load(tmp_path / "report.json")
    report.save(tmp_path / "report.html")
    torch.manual_seed(1)
    assert eq.replay(report.witness, anisotropic, VECTORS, v) == report.witness.defect
    assert eq.replay(report.witness, sound, VECTORS, v) < report.witness.defect / 2


def test_a_tolerance_must_cover_what_could_have_been_missed():
    v = torch.randn(7, 3)
    plain = audit(sound, example=v)
    least = plain.results[0].floor
    assert plain.status == 3
    assert audit(sound, example=v, tolerance=2 * least).status == 0
    assert audit(sound, example=v, tolerance=least / 2).verdict == "inconclusive"
    assert audit(anisotropic, example=v, tolerance=0.3).status == 0
    assert audit(anisotropic, example=v, tolerance=0.01).verdict == "broken"


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda v: sound(v) / float(torch.rand(()) < 0.97), "NaN"),
        (lambda v, calls=itertools.count(): v * (next(calls) + torch.rand(())), "drifts"),  # noqa: B008
        (lambda v: sound(v)[: np.random.randint(1, 8)], "differ in shape"),
    ],
)
def test_what_cannot_be_judged_is_inconclusive(model, reason):
    report = audit(model, eq.Contract("O(3)", "vector", "vector"))
    assert report.verdict == "inconclusive"
    assert reason in report.reason


def test_too_few_or_too_many_samples_are_refused():
    with pytest.raises(EquipactError, match="samples"):
        audit(sound, samples=5)
    with pytest.raises(EquipactError, match="smaller example"):
        audit(sound, example=torch.randn(1000, 3), samples=100_000)


def test_the_command_takes_samples(tmp_path):
    model = "import torch\ndef make(): return lambda v: v + torch.randn_like(v) * v.new([1, 1, 2])"
    (tmp_path / "model.py").write_text(model)
    np.save(tmp_path / "v.npy", np.random.randn(7, 3).astype("f"))
    VECTORS.save(tmp_path / "contract.toml")
    files = ["--contract", tmp_path / "contract.toml", "--input", tmp_path / "v.npy"]
    assert run(["audit", f"{tmp_path}/model.py:make", *map(str, files), "--samples", "60"]) == 1


@pytest.mark.parametrize("draw", ["standard_normal", "standard_cauchy", "standard_exponential"])
def test_p_values_are_valid(draw):
    rng = np.random.default_rng(0)
    sets = getattr(rng, draw)((150, 2, 40, 4, 3)).astype("f")
    alarms = sum(two_sample_test(a, b).p < 0.1 for a, b in sets)
    assert alarms <= stats.binom.ppf(0.99, len(sets), 0.1)


def test_the_distance_is_that_of_frechet():
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 600, 20, 3), np.float32)
    assert moment_distance(a, b + 0.5) == pytest.approx(0.5 * 60**0.5, rel=0.1)
    assert moment_distance(a, b * np.float32([0.7, 1, 1.3])) == pytest.approx(
        0.3 * 40**0.5, rel=0.2
    )


def test_the_least_fault_shows_in_fresh_samples_and_a_third_of_it_does_not():
    rng = np.random.default_rng(0)
    shift, _ = least_faults(*rng.standard_normal((2, 100, 30), np.float32), 1e-4, rng)

    def found(size):
        sets = rng.standard_normal((30, 2, 100, 30), np.float32)
        return np.mean([two_sample_test(a, b + size).p < 1e-4 for a, b in sets])

    assert found(shift) >= 0.8
    assert found(shift / 3) <= 0.2
