import numpy as np
import pytest
import torch
from ase.build import bulk, molecule
from ase.calculators.emt import EMT

import equipact as eq
from benchmarks.data_check_nbody import CONTRACT
from equipact.dynamics import NBody

RNG = np.random.default_rng(2)
ANGLES = RNG.uniform(0, 2 * np.pi, 300)
CIRCLE = np.c_[np.cos(ANGLES), np.sin(ANGLES)]


@pytest.mark.parametrize(
    ("group", "error", "subgroup"), [("C(4)", 1e-9, "C(2)"), ("O(2)", 0.1, "D(2)")]
)
def test_the_floor_of_a_stretch_is_an_eighth_for_each_component(group, error, subgroup):
    def stretch(vectors):
        return vectors * [2, 1]

    report = eq.check_data(eq.Contract(group, "vector", "vector"), CIRCLE, stretch(CIRCLE), stretch)
    assert (report.law, report.affected, report.subgroup) == ("violated", 1, subgroup)
    assert report.floors["targets"].value == pytest.approx(1 / 8, rel=error)


def test_the_share_affected_and_the_floor_of_classes():
    vectors = CIRCLE * np.where(np.arange(300) < 60, 2, 1)[:, None]

    def classify(vectors):
        return (vectors[:, 0] > 0) & (np.linalg.norm(vectors, axis=1) > 1.5)

    report = eq.check_data(
        eq.Contract("C(2)", "vector", "scalar"), vectors, classify(vectors), classify
    )
    assert report.affected == 0.2
    assert (report.floors["targets"].value, report.floors["targets"].measure) == (0.1, "error rate")
    assert all(witness.sample < 60 for witness in report.worst)


@pytest.mark.parametrize(
    ("options", "law", "subgroup"),
    [({}, "consistent", None), ({"clip": 2.0}, "violated", "T(3) * S(atom)"),
     ({"field": (0, 0.6, 0.8)}, "violated",
      "O(2, axis=[0.00000, 0.60000, 0.80000]) * T(3) * S(atom)")],
)  # fmt: skip
def test_simulators(options, law, subgroup):
    simulator = NBody(dt=0.02, **options)
    data = simulator.sample(18, warmup=0, horizon=20)
    inputs = {name: torch.tensor(data[name]).float() for name in ("x", "v", "charge")}

    def relabel(batch):
        assert batch["x"].dtype == torch.float32
        return simulator.advance(*(value.numpy() for value in batch.values()), 20)[0]

    report = eq.check_data(CONTRACT, inputs, data["y"], relabel)
    assert report.law == law
    assert "does not reproduce" not in str(report)
    assert (report.subgroup and report.subgroup.replace("-0.0", "0.0")) == subgroup


def test_chaos_rounding_and_noise_are_no_violation():
    contract, lengths = eq.Contract("SO(2)", "vector", "scalar"), 1 + RNG.random((300, 1))
    vectors = (CIRCLE * lengths).astype(np.float32)
    labellers = [
        lambda v: np.sin(3e3 * np.linalg.norm(v, axis=1)),
        lambda v: (np.float32(-4209) + np.linalg.norm(v, axis=1)).astype(float),
        lambda v: np.linalg.norm(v, axis=1) + 0.1 * RNG.normal(size=len(v)),
    ]
    for relabel in labellers:
        assert eq.check_data(contract, vectors, relabel(vectors), relabel).law == "consistent"

    def tilted(v):
        return labellers[2](v) + 0.2 * v[:, 0]

    report = eq.check_data(contract, vectors, tilted(vectors), tilted, explain=False)
    assert report.law == "violated"
    assert report.floors["targets"].value == pytest.approx(0.02 * (lengths**2).mean(), rel=0.15)


def test_an_ase_calculator_on_molecules_and_crystals():
    class InAField(EMT):
        def calculate(self, atoms, properties, changes):
            super().calculate(atoms, properties, changes)
            self.results["energy"] += 0.1 * np.ptp(atoms.positions[:, 2])

    frames = [molecule("H2O", vacuum=3), bulk("Cu").repeat((2, 1, 1))]
    for atoms in frames:
        atoms.rattle(0.05)
    labels = [
        {"energy": EMT().get_potential_energy(a), "forces": EMT().get_forces(a)} for a in frames
    ]
    assert eq.check_data(eq.presets.potential(), frames, labels, EMT()).law == "consistent"
    report = eq.check_data(eq.presets.potential(), frames, labels, InAField(), explain=False)
    assert [f.factor for f in report.findings if f.law == "violated"] == ["rotation", "mirror"]


def test_a_labeller_that_does_not_fit_is_named():
    contract, labels = eq.Contract("SO(2)", "vector", "scalar"), CIRCLE[:10, 0]
    with pytest.raises(eq.InputError, match="must return targets for each"):
        eq.check_data(contract, CIRCLE[:10], labels, lambda v: labels[:3])
    with pytest.raises(eq.InputError, match="relabel returned: targets holds NaN"):
        eq.check_data(contract, CIRCLE[:10], labels, lambda v: v[:, 0] * np.nan)
    with pytest.raises(eq.ModelError, match="relabel raised IndexError"):
        eq.check_data(contract, CIRCLE[:10], labels, lambda v: v[:, 5])
    constant = eq.check_data(contract, CIRCLE[:10], labels, lambda v: np.ones(len(v)))
    assert constant.law == "undetermined"
    assert "does not reproduce the stored labels" in str(constant)


def test_whole_number_vectors_are_not_taken_for_classes():
    lattice = RNG.integers(-3, 4, (10, 2))
    contract = eq.Contract("SO(2)", "vector", "vector")
    assert eq.check_data(contract, lattice, 2 * lattice, lambda v: 2 * v).law == "consistent"


def test_every_factor_of_a_product_of_rotations_is_tried():
    vectors = RNG.normal(size=(20, 3))
    contract = eq.Contract("SO(2, axis=z) * C(2, axis=x)", "vector", "scalar")
    for axis, law in ((0, "violated"), (2, "consistent")):
        report = eq.check_data(contract, vectors, np.ones(20), lambda v, at=axis: v[:, at] ** 2)
        assert report.law == law


def test_images_stay_on_their_grid_under_a_product_of_rotations():
    images = RNG.random((20, 1, 6, 6))
    contract = eq.Contract("SO(2) * D(1)", "image", "scalar")
    report = eq.check_data(contract, images, images.max((1, 2, 3)), lambda x: x.max((1, 2, 3)))
    assert [finding.law for finding in report.findings] == ["consistent"] * 2 + ["undetermined"]


def test_slight_noise_hides_no_rare_violation_and_rare_noise_is_none():
    rng = np.random.default_rng(0)
    contract = eq.Contract("SO(2)", "vector", "scalar")
    vectors = CIRCLE * np.where(np.arange(300) < 15, 2, 1)[:, None]

    def clipped(v):
        return np.linalg.norm(v.clip(-1.1, 1.1), axis=1) + 1e-3 * rng.normal(size=len(v))

    def slipping(v):
        return (np.linalg.norm(v, axis=1) > 1.5) ^ (rng.random(len(v)) < 0.003)

    assert eq.check_data(contract, vectors, clipped(vectors), clipped).law == "violated"
    for _ in range(5):
        assert eq.check_data(contract, vectors, slipping(vectors), slipping).law == "consistent"


def test_a_contract_for_a_batch_is_read_as_such_in_every_law():
    contract = eq.presets.point_cloud("scalar[_, node]", features=["x"], batched=True)
    inputs = {"pos": RNG.normal(size=(9, 4, 3)), "x": RNG.normal(size=(9, 4, 2))}
    assert eq.check_data(contract, inputs, inputs["x"], lambda b: b["x"]).law == "consistent"


def test_atomic_numbers_follow_their_atoms_without_a_law():
    frames = [molecule(name) for name in ("H2O", "CO")]
    contract = eq.Contract("S(atom)", {"positions": "point[atom]"}, {"energy": "scalar"})
    assert eq.check_data(contract, frames, {"energy": [0.0, 1.0]}, EMT()).law == "consistent"


def test_an_ignored_input_stays_with_its_sample_and_untested_labels_are_named():
    laws = dict.fromkeys("abc", "scalar")
    contract = eq.Contract("SO(2)", {"v": "vector", "w": "ignore"}, laws)
    inputs, labels = {"v": CIRCLE, "w": ANGLES}, {"a": ANGLES, "b": ANGLES}
    report = eq.check_data(contract, inputs, labels, lambda x: {"a": x["w"]}, max_samples=10)
    notes = " ".join(report.assumptions)
    assert "does not reproduce" not in notes
    assert 'relabel gives only targets["a"]:' in notes
    assert 'the data hold only targets["a"], targets["b"].' in notes


def crowded(seed, count=60):
    """Tetrahedra near the Lennard-Jones minimum. The first has a close pair, worth 1e7."""
    rng = np.random.default_rng(seed)
    corners = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) * 1.2 / 8**0.5
    x = corners + 0.04 * rng.normal(size=(count, 4, 3))
    x[0, 3] = x[0, 2] + [0.3, 0, 0]
    return x @ np.linalg.qr(rng.normal(size=(count, 3, 3)))[0]


def lennard_jones(x):
    first, second = np.triu_indices(4, 1)
    d = np.linalg.norm(x[:, first] - x[:, second], axis=-1)
    return 4 * (d**-12 - d**-6).sum(1)


def check(label, x, outputs="scalar"):
    contract = eq.Contract("E(3)", "point[atom]", outputs)
    return eq.check_data(contract, x, label(x), label, explain=False)


@pytest.mark.parametrize("noise", [0, 0.05])
def test_one_outlier_hides_no_violation(noise):
    rng = np.random.default_rng(0)

    def in_a_field(x):
        return lennard_jones(x) + x[:, 0, 2] - x[:, 1, 2] + noise * rng.normal(size=len(x))

    report = check(in_a_field, crowded(0))
    assert report.law == "violated"
    assert noise or report.affected >= 59 / 60


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_heavy_tails_are_no_violation(dtype):
    x = np.random.default_rng(0).random((100, 4, 3)).astype(dtype) * 2
    assert np.ptp(lennard_jones(x)) > 1e6 * np.median(np.abs(lennard_jones(x)))
    assert check(lennard_jones, x).law == "consistent"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_label_that_is_zero_up_to_rounding_is_set_aside(dtype):
    def label(x, field=0.0):
        r = np.linalg.norm(x - x.mean(1, keepdims=True), axis=-1)
        energy = (r**2).sum(1) + field * x[:, 0, 2]
        return {"energy": energy, "charge": (r - r.mean(1, keepdims=True)).sum(1) * r[:, 0]}

    laws = {"energy": "scalar", "charge": "scalar"}
    x = np.random.default_rng(0).normal(size=(100, 4, 3)).astype(dtype)
    report = check(label, x, laws)
    assert report.law == "consistent"
    assert 'up to rounding: targets["charge"].' in report.assumptions[0]
    assert check(lambda x: label(x, 0.1), x, laws).law == "violated"
    assert check(lambda x: label(x)["charge"], x).law == "undetermined"


def test_a_label_that_is_zero_only_in_the_stored_poses_is_violated():
    x = np.random.default_rng(0).normal(size=(30, 4, 3))
    report = check(lambda x: x[..., 2].sum(1), x - x.mean(1, keepdims=True))
    assert (report.law, report.affected) == ("violated", 1)
    assert "Set aside" not in str(report)
