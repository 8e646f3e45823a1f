import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import equipact as eq
from benchmarks.data_check_calibration import ROWS, standard, tied

RNG = np.random.default_rng(1)
CLOUDS = RNG.normal(size=(400, 5, 3))
SCALAR = eq.Contract("SO(3)", "point[atom]", "scalar")


def invariant(clouds):
    return np.sin(np.linalg.norm(clouds[..., None, :] - clouds[..., None, :, :], axis=-1)).sum(
        (-1, -2)
    )


def laws(report):
    return {finding.factor: finding.law for finding in report.findings}


@pytest.mark.parametrize(
    ("row", "posed", "usual"),
    [("uniform", False, "consistent"), ("biased", True, "consistent"),
     ("tied", True, "undetermined"), ("canonical", True, "undetermined")],
)  # fmt: skip
def test_a_true_law_is_rarely_called_violated(row, posed, usual):
    reports = [replace(ROWS[row], samples=200).check(seed) for seed in range(4)]
    answers = [report.law for report in reports]
    assert answers.count("violated") <= 1
    assert answers.count(usual) >= 3
    assert [report.posed for report in reports] == [posed] * 4


@pytest.mark.parametrize("row", ["planted-height", "planted-planar"])
def test_a_planted_term_is_found(row):
    assert ROWS[row].check(0).law == "violated"


def test_an_effect_of_the_stated_detectable_size_is_found():
    row = replace(ROWS["uniform"], samples=300)
    planted = replace(row, term="height", size=row.check(0).findings[0].detectable)
    assert sum(planted.check(seed).law == "violated" for seed in range(4)) >= 3


def test_the_size_of_the_effect_and_the_worst_samples():
    term = standard(CLOUDS[:, 0, 2])
    report = eq.check_data(SCALAR, CLOUDS, 0.8 * standard(invariant(CLOUDS)) + 0.6 * term)
    assert (report.law, report.status, report.posed) == ("violated", 1, False)
    assert report.findings[0].effect == pytest.approx(0.6, abs=0.15)
    assert all(abs(term[witness.sample]) > 1.2 for witness in report.worst)
    assert report.subgroup == "SO(2, axis=z)"


def test_handedness_breaks_only_the_mirror_unless_the_law_says_so():
    volumes = np.linalg.det(CLOUDS[:, 1:4] - CLOUDS[:, :1])
    report = eq.check_data(eq.Contract("O(3)", "point[atom]", "scalar"), CLOUDS, volumes)
    assert laws(report) == {"rotation": "consistent", "mirror": "violated"}
    assert report.subgroup == "SO(3)"
    odd = eq.Contract("O(3)", "point[atom]", "pseudoscalar")
    assert eq.check_data(odd, CLOUDS, volumes).law == "consistent"


def test_a_field_on_vector_labels_leaves_its_own_axis():
    axis, charges = np.array([1, 2, 2]) / 3, RNG.choice([-1, 1], (400, 5))
    forces = CLOUDS - CLOUDS.mean(1, keepdims=True) + 0.3 * charges[..., None] * axis
    contract = eq.Contract("SE(3)", {"x": "point[atom]", "q": "scalar[atom]"}, "vector[atom]")
    report = eq.check_data(contract, {"x": torch.tensor(CLOUDS), "q": charges}, forces)
    found = eq.Contract(report.subgroup, "point", "scalar").group
    assert found.translates
    assert found.linear.axis == pytest.approx(axis, abs=0.03)


@pytest.mark.parametrize(
    ("group", "labels"),
    [
        ("T(3)", lambda x: x[..., 2].mean(1)),
        ("Scale", lambda x: x.std((1, 2))),
        ("S(atom)", lambda x: x[:, 0, 0]),
    ],
)
def test_place_size_and_order_are_tested_where_they_vary(group, labels):
    contract = eq.Contract(group, "point[atom]", "scalar")
    draws = np.random.default_rng(0).normal(size=(4, 200, 5, 3))
    answers = [eq.check_data(contract, x, labels(x), explain=False).law for x in draws]
    assert answers.count("violated") >= 3


def test_an_order_that_only_the_edges_reveal_is_no_violation():
    stars = np.tile([[0, 0, 0, 0], [1, 2, 3, 4]], (400, 1, 1))
    degrees = np.tile([4.0, 1, 1, 1, 1], (400, 1))
    report = eq.check_data(eq.presets.graph(), {"x": CLOUDS, "edge_index": stars}, degrees)
    assert report.law == "undetermined"


def test_molecules_of_mixed_size_with_classes_as_words():
    molecules = [
        {"pos": RNG.normal(size=(n, 3)), "z": RNG.integers(1, 4, n)}
        for n in RNG.integers(2, 8, 400)
    ]
    contract = eq.Contract("SE(3) * S(atom)", {"pos": "point[atom]", "z": "scalar[atom]"}, "scalar")
    heavy = ["heavy" if molecule["z"].sum() > 8 else "light" for molecule in molecules]
    tall = ["tall" if molecule["pos"].var(0).argmax() == 2 else "flat" for molecule in molecules]
    assert eq.check_data(contract, molecules, heavy).law == "consistent"
    assert laws(eq.check_data(contract, molecules, tall, explain=False))["rotation"] == "violated"


def test_repeated_shapes_settle_what_a_tie_leaves_open():
    shapes = np.arange(15).reshape(5, 3) % 4 + 0.3 * CLOUDS[:200]
    twice = np.concatenate([tied(shapes, RNG), tied(shapes, RNG)])
    labels = standard(invariant(twice)) + 0.1 * RNG.normal(size=400)
    assert eq.check_data(SCALAR, twice[:200], labels[:200]).law == "undetermined"
    report = eq.check_data(SCALAR, twice, labels)
    assert (report.law, report.findings[0].reason) == ("consistent", "on repeated shapes")
    assert eq.check_data(SCALAR, twice, labels + twice[:, 1, 2], explain=False).law == "violated"


def test_poses_about_one_axis_say_nothing_of_the_others():
    turns = Rotation.from_rotvec(RNG.uniform(0, 7, (400, 1)) * [0, 0, 1]).as_matrix()
    upright = (np.arange(15).reshape(5, 3) % 4 + 0.02 * CLOUDS) @ turns
    report = eq.check_data(SCALAR, upright, invariant(upright))
    assert (report.law, report.overlap, report.status) == ("undetermined", "none", 3)
    about_z = eq.Contract("SO(2, axis=z)", "point[atom]", "scalar")
    assert eq.check_data(about_z, upright, invariant(upright)).law == "consistent"


def test_frames_of_one_trajectory_count_once():
    report = eq.check_data(SCALAR, CLOUDS, CLOUDS[:, 0, 2], groups=np.arange(400) // 40)
    assert (report.law, report.used) == ("undetermined", 10)
    copied = eq.check_data(SCALAR, np.tile(CLOUDS[:50], (8, 1, 1)), np.tile(CLOUDS[:50, 0, 0], 8))
    assert copied.used == 50


def test_images_and_the_classes_that_a_half_turn_confuses():
    glyph, other = RNG.random((2, 8, 8))
    classes = RNG.integers(3, size=300)
    images = np.array([glyph, glyph[::-1, ::-1], other])[classes] + 0.05 * RNG.random((300, 8, 8))
    contract = eq.Contract("C(4)", "image", "scalar")
    report = eq.check_data(contract, images, np.array([6, 9, 4])[classes])
    assert (report.posed, report.law) == (True, "undetermined")
    assert {(c.element, c.label, c.looks_like) for c in report.confusions} == {
        ("rotation by 180°", "6", "9"),
        ("rotation by 180°", "9", "6"),
    }
    assert "6 as 9" in str(report)


def test_a_label_of_the_top_half_keeps_only_the_left_right_flip():
    images = RNG.random((300, 3, 6, 6))
    report = eq.check_data(
        eq.presets.image_classifier(), images, images[..., :3, :].mean((1, 2, 3))
    )
    assert (report.law, report.subgroup) == ("violated", "D(1)")
    continuous = eq.check_data(
        eq.Contract("SO(2)", "image", "scalar"), images, images.mean((1, 2, 3))
    )
    assert laws(continuous) == {"rotation": "consistent", "other angles": "undetermined"}


@pytest.mark.parametrize(
    ("contract", "labels"),
    [
        (SCALAR, np.full(400, -4209.5)),
        (eq.Contract("SO(3)", "scalar[atom]", "scalar"), CLOUDS[:, 0, 0]),
        (eq.Contract("SO(3)", eq.custom(lambda g, x: x @ g.matrix.T), "scalar"), CLOUDS[:, 0, 0]),
        (eq.Contract(eq.generated(lie=np.diag([1, -1, 0])), "vector", "scalar"), CLOUDS[:, 0, 0]),
    ],
)
def test_a_test_that_could_not_fail_is_undetermined(contract, labels):
    assert eq.check_data(contract, CLOUDS, labels).law == "undetermined"


def test_reports_are_seeded_say_that_they_sampled_and_leave_the_global_generator(tmp_path):
    state = torch.get_rng_state()
    first, second = (
        eq.check_data(SCALAR, CLOUDS, invariant(CLOUDS), max_samples=100) for _ in "ab"
    )
    assert first == second
    assert torch.equal(state, torch.get_rng_state())
    assert "100 of 400 samples" in str(first)
    first.save(tmp_path / "check.json")
    saved = json.loads((tmp_path / "check.json").read_text())
    assert (saved["law"], saved["posed"], saved["format"]) == (first.law, False, 1)


@pytest.mark.parametrize(
    ("inputs", "targets", "message"),
    [
        (CLOUDS[:5], np.arange(5.0), "Too few samples: got 5"),
        (CLOUDS, np.arange(399.0), "targets has 399 samples, but inputs has 400"),
        (CLOUDS, np.where(np.arange(400) == 7, np.nan, 1), "targets holds NaN .* sample 7"),
        (CLOUDS[..., :2], np.arange(400.0), "In one sample, .* last axis of 3"),
        (CLOUDS[:0], np.arange(0.0), "holds no samples"),
        (CLOUDS, [None] * 400, "Drop missing values"),
    ],
)
def test_bad_data_are_named(inputs, targets, message):
    with pytest.raises(eq.EquipactError, match=message):
        eq.check_data(SCALAR, inputs, targets)


def test_a_label_as_long_as_the_cloud_is_not_taken_for_one_of_each_point():
    contract, radii = eq.Contract("S(atom)", "point[atom]", "scalar"), (CLOUDS**2).sum(-1)
    assert eq.check_data(contract, CLOUDS, np.sort(radii)).law == "consistent"
    assert eq.check_data(contract, CLOUDS, radii).law == "violated"


@pytest.mark.parametrize(
    ("laws", "inputs", "targets", "message"),
    [
        (("image", "scalar"), np.ones((30, 8, 8, 3)), np.arange(30), "channels first"),
        (("image", "labels(flip=[1, 0])"), CLOUDS, ["left", "right"] * 200, "by their numbers"),
        (("image", "labels(flip=[1, 0])"), CLOUDS, np.arange(400.0) % 2, "by their numbers"),
        (
            ({"x": "image", "z": "scalar"}, "scalar"),
            {"x": CLOUDS, "Z": np.arange(400)},
            np.arange(400),
            "Did you mean 'z'",
        ),
    ],
)
def test_data_that_would_be_misread_are_refused(laws, inputs, targets, message):
    with pytest.raises(eq.ContractError, match=message):
        eq.check_data(eq.Contract("D(1)", *laws), inputs, targets)


@pytest.mark.parametrize(("field", "law"), [(0, "consistent"), (2, "violated")])
def test_one_outlier_does_not_set_the_spread(field, law):
    labels = invariant(CLOUDS) + field * CLOUDS[..., 2].sum(1)
    labels[0] = 1e7
    assert eq.check_data(SCALAR, CLOUDS, labels, explain=False).law == law
