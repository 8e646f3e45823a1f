"""`check_data` under each kind of group and law: a sound labeller, and one with a known fault."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.transform import RigidTransform, Rotation

import equipact as eq

RNG = np.random.default_rng(0)
COUNT = 240
TURNS = Rotation.random(COUNT, rng=RNG)
POSES = RigidTransform.from_components(RNG.normal(size=(COUNT, 3)), TURNS).as_matrix()
OFFSET = RigidTransform.from_components([1, 0, 0], Rotation.from_rotvec([0, 1.5, 0]))
PICTURES = RNG.random((COUNT, 1, 4, 6))
REAL = np.arange(5) < RNG.integers(2, 6, COUNT)[:, None]
PADDED = {"x": np.where(REAL[..., None], RNG.normal(size=(COUNT, 5, 3)), 100.0), "real": REAL}
JOINTS = eq.representation("D(1)", order=[1, 0], signs=[-1, -1])
XYZW = "quaternion(order=xyzw)"


def turned(quaternions, *, in_world):
    given = Rotation.from_quat(quaternions)
    return (OFFSET.rotation * given if in_world else given * OFFSET.rotation).as_quat(True)


def extreme(x, pick):
    rows, columns = np.unravel_index(pick(x.reshape(len(x), -1), 1), x.shape[-2:])
    return np.stack([columns, rows], 1).astype(float)


def brightest_box(x, last=1):
    return np.c_[extreme(x, np.argmax), extreme(x, np.argmax) + last]


def left_and_right(x):
    return np.stack([extreme(x, np.argmax) + np.array([side, 0]) for side in (-1, 1)], 1)


def tokens(x):
    patches = x.reshape(len(x), 2, 2, 3, 2).mean((2, 4)).reshape(len(x), 6, 1)
    return np.concatenate([patches.mean(1, keepdims=True), patches], 1)


def detect(x, right=6):
    found = []
    for picture in x[:, 0]:
        rows, columns = np.nonzero(picture[:, :right] > 0.9)
        boxes = np.c_[columns, rows, columns + 1, rows + 1].tolist()
        found.append({"boxes": boxes, "labels": (picture[rows, columns] > 0.95).astype(int)})
    return found


def centred(x, real, weights=None):
    weights = real[..., None] if weights is None else weights
    centre = (x * weights).sum(1, keepdims=True) / weights.sum(1, keepdims=True)
    return np.where(real[..., None], x - centre, 7.0)


# The contract, the inputs, a sound labeller and a faulty one.
CASES = {
    "rotation": (
        eq.Contract("SO(3)", "rotation", "rotation"),
        TURNS.as_matrix(),
        lambda r: r @ OFFSET.rotation.as_matrix(),
        lambda r: OFFSET.rotation.as_matrix() @ r,
    ),
    "pose": (
        eq.Contract("SE(3)", "pose", "pose"),
        POSES,
        lambda p: p @ OFFSET.as_matrix(),
        lambda p: OFFSET.as_matrix() @ p,
    ),
    "quaternion": (
        eq.Contract("SO(3)", XYZW, XYZW),
        TURNS.as_quat(),
        lambda q: turned(q, in_world=False),
        lambda q: turned(q, in_world=True),
    ),
    "packed pose": (
        eq.Contract("SE(3)", f"point + {XYZW}", "point"),
        np.c_[POSES[:, :3, 3], TURNS.as_quat()],
        lambda p: p[:, :3] + Rotation.from_quat(p[:, 3:]).apply([1, 0, 0]),
        lambda p: p[:, :3] + np.array([1, 0, 0]),
    ),
    "box": (
        eq.Contract("D(2)", "image", "box"),
        PICTURES,
        brightest_box,
        lambda x: brightest_box(x, 4),
    ),
    "keypoint": (
        eq.presets.keypoints(pairs=[(0, 1)]),
        PICTURES,
        left_and_right,
        lambda x: left_and_right(x) + np.array([2, 0]),
    ),
    "tokens": (
        eq.Contract("D(2)", "image", "tokens(prefix=1)"),
        PICTURES,
        tokens,
        lambda x: tokens(x) + np.arange(7)[:, None] / 10,
    ),
    "channels last": (
        eq.Contract("D(1)", "image(layout=hwc)", "image(layout=hwc)"),
        PICTURES.transpose(0, 2, 3, 1),
        np.square,
        lambda x: x + np.arange(6)[:, None] / 10,
    ),
    "unordered": (eq.presets.detector(), PICTURES, detect, lambda x: detect(x, 3)),
    "mask": (
        eq.Contract("E(3) * S(atom)", {"x": "point[atom]", "real": "mask[atom]"}, "vector[atom]"),
        PADDED,
        lambda batch: centred(**batch),
        lambda batch: centred(**batch) * np.array([1, 1, 3]),
    ),
    "cube": (
        eq.Contract("Cube(48)", "image", "scalar"),
        RNG.random((COUNT, 1, 2, 2, 2)),
        lambda x: x.mean((1, 2, 3, 4)),
        lambda x: x[:, 0, 0].mean((1, 2)),
    ),
    "representation": (
        eq.Contract("D(1)", JOINTS, JOINTS),
        np.random.default_rng(1).normal(size=(COUNT, 2)),
        np.tanh,
        lambda q: np.tanh(q) + 0.5,
    ),
    "jax": (
        eq.Contract("O(3)", "vector", "vector"),
        jnp.asarray(RNG.normal(size=(COUNT, 3))),
        lambda v: v.at[:].multiply(2),
        lambda v: v.at[:, 0].add(1),
    ),
}


def laws_of(report):
    return {finding.factor: finding.law for finding in report.findings}


@pytest.mark.parametrize("case", CASES)
def test_a_labeller_is_tested_directly(case):
    contract, inputs, sound, faulty = CASES[case]
    report = eq.check_data(contract, inputs, sound(inputs), sound, max_samples=16)
    assert (report.law, report.affected) == ("consistent", 0)
    assert not any("reproduce" in note for note in report.assumptions)
    assert eq.check_data(contract, inputs, faulty(inputs), faulty, max_samples=16).law == "violated"


@pytest.mark.parametrize("case", CASES)
def test_stored_labels_are_tested(case):
    contract, inputs, *labellers = CASES[case]
    found = [
        eq.check_data(contract, inputs, f(inputs), level=0.01, explain=False) for f in labellers
    ]
    assert [report.law for report in found] == ["consistent", "violated"]


def test_rigid_bodies_in_uniform_poses_are_not_called_posed():
    contract, poses, _, faulty = CASES["pose"]
    report = eq.check_data(contract, poses, faulty(poses))
    assert (report.posed, report.overlap) == (False, "full")


def test_padding_and_a_quaternions_sign_must_not_reach_the_labels():
    def leaking(batch):
        return centred(**batch, weights=np.ones((1, 5, 1)))

    report = eq.check_data(CASES["mask"][0], PADDED, leaking(PADDED), leaking, max_samples=16)
    assert [name for name, law in laws_of(report).items() if law == "violated"] == ["padding"]
    quaternions, contract = TURNS.as_quat(), eq.Contract("T(3)", XYZW, "scalar")
    report = eq.check_data(
        contract, quaternions, quaternions[:, 3], lambda q: q[:, 3], max_samples=16
    )
    assert laws_of(report)["quaternion sign"] == "violated"


@pytest.mark.parametrize("shape", [(12,), (4, 2, 2)])
def test_shifts_move_signals_and_volumes(shape):
    fields, ramp = RNG.random((30, 1, *shape)), np.indices(shape)[0]
    contract = eq.Contract(f"Shift(1, dim={len(shape)})", "image", "image")
    assert eq.check_data(contract, fields, fields**2, np.square).law == "consistent"
    assert eq.check_data(contract, fields, fields + ramp, lambda x: x + ramp).law == "violated"
    assert eq.check_data(contract, fields, fields**2).law == "undetermined"


@pytest.mark.parametrize(
    ("margin", "law"), [(0, "violated"), (1, "consistent"), (6, "undetermined")]
)
def test_a_margin_leaves_out_the_edges(margin, law):
    def step(x):
        return np.diff(x, prepend=0)

    signals = RNG.random((30, 1, 12))
    contract = eq.Contract(f"Shift(1, dim=1, margin={margin})", "image", "image")
    assert eq.check_data(contract, signals, step(signals), step).law == law


def test_boosts_need_a_labeller():
    def mass(p):
        return p[:, 0] ** 2 - (p[:, 1:] ** 2).sum(1)

    momenta, contract = RNG.normal(size=(COUNT, 4)), eq.Contract("Lorentz", "vector", "scalar")
    assert eq.check_data(contract, momenta, mass(momenta), mass).law == "consistent"
    energy = eq.check_data(contract, momenta, momenta[:, 0], lambda p: p[:, 0])
    assert laws_of(energy) == {"rotation": "consistent", "boost": "violated"}
    stored = eq.check_data(contract, momenta, momenta[:, 0])
    assert laws_of(stored) == {"rotation": "consistent", "boost": "undetermined"}
    assert eq.check_data(contract, momenta, momenta[:, 3]).law == "violated"


def test_a_mask_may_be_declared_for_a_batch():
    _, inputs, sound, _ = CASES["mask"]
    laws = {"x": "point[_, atom]", "real": "mask[_, atom]"}
    contract = eq.Contract("SE(3)", laws, "vector[_, atom]")
    report = eq.check_data(contract, inputs, sound(inputs), sound, max_samples=16)
    assert (report.law, report.overlap) == ("consistent", "full")


def test_what_cannot_be_checked_says_why():
    quaternions = TURNS.as_quat()
    quaternions[7] *= 2
    with pytest.raises(eq.ContractError, match="its length is 2"):
        eq.check_data(CASES["quaternion"][0], quaternions, quaternions)
    with pytest.raises(eq.ContractError, match="not defined for poses"):
        eq.symmetry_cost(CASES["pose"][0], POSES, POSES)
    contract = eq.Contract("O(3)", {"x": "point[a, b]", "real": "mask[a, b]"}, "scalar")
    inputs = {"x": PADDED["x"][:, None], "real": REAL[:, None]}
    (finding,) = eq.check_data(contract, inputs, REAL.mean(1)).findings
    assert (finding.law, finding.reason[:22]) == ("undetermined", "a mask of several axes")
