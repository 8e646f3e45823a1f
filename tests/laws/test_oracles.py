"""Poses act as scipy says, places in an image as torchvision says, and bad values are refused."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as v2

import equipact as eq
from equipact.laws import rotation_math

seeded = settings(max_examples=20, deadline=None, derandomize=True, database=None)
# In an image y runs down, so a positive angle is clockwise, and torchvision's is not.
SQUARE = [(k + 4 * flip, flip, -90 * k) for flip in (0, 1) for k in range(4)]


def rotations(count, seed):
    return Rotation.from_quat(np.random.default_rng(seed).normal(size=(count, 4)))


@seeded
@given(seed=st.integers(0, 2**32), half_turn=st.booleans())
def test_orientations_agree_with_scipy(seed, half_turn):
    given, turn = rotations(5, seed), rotations(1, seed + 1)[0]
    if half_turn:
        turn = Rotation.from_rotvec(np.pi * turn.apply([1, 0, 0]))
    step, origins = np.arange(3.0), np.random.default_rng(seed).normal(size=(5, 3))
    g, expected = eq.Element(turn.as_matrix(), step), turn * given
    np.testing.assert_allclose(
        eq.rotation.act(g, given.as_matrix()), expected.as_matrix(), 0, 1e-12
    )
    for law, roll in ((eq.quaternion("xyzw"), 0), (eq.quaternion, 1)):
        found = np.roll(law.act(g, np.roll(given.as_quat(), roll, -1)), -roll, -1)
        np.testing.assert_allclose(np.abs((found * expected.as_quat()).sum(-1)), 1, 1e-12)
    poses = np.tile(np.eye(4), (5, 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = given.as_matrix(), origins
    corner = (eq.pose.act(g, poses) @ [1, 2, 3, 1])[:, :3]
    np.testing.assert_allclose(
        corner, turn.apply(given.apply([1, 2, 3]) + origins) + step, 0, 1e-12
    )


@seeded
@given(seed=st.integers(0, 2**32))
def test_the_mean_of_rotations_is_scipys(seed):
    given = rotations(4, seed)
    found = rotation_math.mean_rotation(torch.from_numpy(given.as_matrix().mean(0)))
    np.testing.assert_allclose(found, given.mean().as_matrix(), 0, 1e-9)


def test_the_mean_of_equal_rotations_has_a_gradient():
    matrix = torch.from_numpy(rotations(1, 0).as_matrix()).requires_grad_()
    assert torch.autograd.gradcheck(rotation_math.mean_rotation, matrix)
    assert torch.autograd.gradgradcheck(rotation_math.mean_rotation, matrix)


def moved_by_torchvision(value, flip, degrees):
    return v2.rotate(v2.horizontal_flip(value) if flip else value, degrees, expand=True)


@pytest.mark.parametrize(("number", "flip", "degrees"), SQUARE)
@pytest.mark.parametrize("form", ["xyxy", "xywh", "cxcywh"])
def test_boxes_and_images_agree_with_torchvision(number, flip, degrees, form):
    g, pixels = eq.D(4).elements()[number], torch.rand(3, 10, 14)
    corners = tv_tensors.BoundingBoxes(
        [[1.0, 2, 6, 4], [0.5, 0, 14, 9.25]], format="XYXY", canvas_size=(10, 14)
    )
    boxes = v2.convert_bounding_box_format(corners, new_format=form.upper())
    contract = eq.Contract("D(4)", "image", eq.box(form))
    found = contract.act_on_outputs(g, boxes.as_subclass(torch.Tensor), inputs=pixels)
    expected = moved_by_torchvision(boxes, flip, degrees).as_subclass(torch.Tensor)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    turned = moved_by_torchvision(tv_tensors.Image(pixels), flip, degrees)
    assert torch.equal(eq.image.act(g, pixels), turned)
    last = eq.image(layout="hwc").act(g, pixels.permute(1, 2, 0))
    assert torch.equal(last, turned.permute(1, 2, 0))


@pytest.mark.parametrize(
    "g",
    (eq.D(4) * eq.Shift(1)).probes(np.random.default_rng(0), eq.groups.Domain(canvas=(14, 10)), 2),
)
def test_a_keypoint_stays_on_its_pixel(g):
    pixels = torch.zeros(10, 14).index_put((torch.tensor(7), torch.tensor(12)), torch.tensor(1.0))
    contract = eq.Contract("D(4) * Shift(1)", "image", "keypoint")
    column, row = contract.act_on_outputs(g.element, torch.tensor([12, 7]), inputs=pixels)
    assert contract.act_on_inputs(g.element, pixels)[row, column] == 1


def test_keypoints_flip_as_in_torchvision():
    points = tv_tensors.KeyPoints([[1.0, 2], [5, 3], [12.5, 8]], canvas_size=(10, 14))
    for matrix, flip in (
        (np.diag([-1, 1]), v2.horizontal_flip),
        (np.diag([1, -1]), v2.vertical_flip),
    ):
        found = eq.keypoint([(0, 2)]).act(eq.Element(matrix, canvas=(14, 10)), points.data)
        assert torch.equal(found, flip(points).as_subclass(torch.Tensor)[[2, 1, 0]])


@pytest.mark.parametrize(("number", "flip", "degrees"), SQUARE)
def test_tokens_are_the_patches_of_the_moved_image(number, flip, degrees):
    def patches(x):
        means = torch.nn.functional.avg_pool2d(x, 4).flatten(2).mT
        return torch.cat([torch.arange(3.0).view(1, 1, 3), means], 1)

    pixels, g = torch.rand(1, 3, 8, 12), eq.D(4).elements()[number]
    found = eq.Contract("D(4)", "image", "tokens(prefix=1)").act_on_outputs(
        g, patches(pixels), pixels
    )
    torch.testing.assert_close(found, patches(moved_by_torchvision(pixels, flip, degrees)))


def test_shifts_of_signals_and_volumes_are_rolls():
    x = torch.rand(2, 3, 4, 5, 6)
    assert torch.equal(eq.image.act(eq.Element(shift=(2,)), x), x.roll(2, -1))
    assert torch.equal(eq.image.act(eq.Element(shift=(1, 2, 3)), x), x.roll((1, 2, 3), (4, 3, 2)))


def test_the_cube_is_scipys_octahedral_group():
    def as_set(matrices):
        return {tuple(np.round(matrix).astype(int).flat) for matrix in matrices}

    theirs = Rotation.create_group("O").as_matrix()
    assert as_set(g.matrix for g in eq.Cube(24).elements()) == as_set(theirs)
    assert as_set(g.matrix for g in eq.Cube(48).elements()) == as_set([*theirs, *-theirs])
    assert as_set(g.matrix for g in eq.generated(eq.Cube(48).generators()).elements()) == as_set(
        [*theirs, *-theirs]
    )
    x, about_z = torch.rand(3, 4, 5), eq.Element(eq.Cube(24).generators()[0])
    assert torch.equal(eq.image.act(about_z, x), x.rot90(-1, (1, 2)))


def test_lorentz_keeps_the_metric_and_adds_rapidities():
    metric = np.diag([1.0, -1, -1, -1])
    for probe in eq.Lorentz.probes(np.random.default_rng(0), eq.groups.Domain(), 4):
        matrix = probe.element.matrix
        np.testing.assert_allclose(matrix.T @ metric @ matrix, metric, 0, 1e-12)
        assert matrix[0, 0] >= 1
        assert probe.element.det == 1
    moving = eq.vector.act(eq.Lorentz.boost(0.3) @ eq.Lorentz.boost(0.4), np.array([1.0, 0, 0, 0]))
    assert moving[3] / moving[0] == pytest.approx(np.tanh(0.7))


def test_a_representation_multiplies_as_its_group_and_types_a_layer():
    group, eye = eq.D(3), np.eye(3)
    corners = eq.representation(group, [eye[[2, 0, 1]], eye[[0, 2, 1]]])
    for g, h in itertools.product(group.elements(), repeat=2):
        np.testing.assert_allclose(corners.matrix(g) @ corners.matrix(h), corners.matrix(g @ h))
    layer = eq.nn.TypedLinear(group, corners, corners, bias=False)
    assert sum(p.numel() for p in layer.parameters()) == 2  # the identity, and the sum
    x = torch.randn(4, 3)
    for order in itertools.permutations(range(3)):
        torch.testing.assert_close(layer(x[:, order]), layer(x)[:, order])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: eq.Contract("E(3)", "pose", "scalar"), r"inputs: pose under E\(3\).*SE\(3\)"),
        (lambda: eq.Contract("Cube(48)", "vector", "quaternion"), "left-handed"),
        (lambda: eq.Contract("SO(2)", "quaternion", "scalar"), "3 dimensions"),
        (lambda: eq.Contract("SE(3)", "pose", "scalar", distinguishes="mirror"), "no mirror image"),
        (lambda: eq.Contract("C(8)", "image", "box"), "quarter turns"),
        (lambda: eq.Contract("SO(2)", "image", "tokens"), "quarter turns"),
        (lambda: eq.Contract("D(4)", "vector", "box"), "no input is an `image`"),
        (lambda: eq.Contract("S(atom)", "mask", "scalar"), r"mask\[_, atom\]"),
        (lambda: eq.Contract("D(4)", "image", "box[found]", unordered="fond"), "mean 'found'"),
        (lambda: eq.Contract("Cube(12)", "image", "image"), r"Cube\(24\)"),
        (lambda: eq.Contract("D(1) * Shift(1, dim=1)", "image", "image"), r"O\(1\)"),
        (lambda: eq.Shift(1, dim=4), "from 1 to 3"),
        (lambda: eq.keypoint([(1, 2), (2, 3)]), "once"),
        (lambda: eq.representation("D(1)", [[[0, 1], [-1, 0]]]), "square to the identity"),
        (lambda: eq.representation("D(2)", [np.eye(2)[::-1]]), "needs 2 matrices"),
        (lambda: eq.representation("SO(2)", [np.eye(2)]), "no finite list"),
        (lambda: eq.representation("D(1)", [[[1, 0], [0]]]), "square matrices"),
        (lambda: eq.representation("D(1)", order=[1, 2]), "counts from 0"),
        (lambda: eq.representation("C(3)", [eq.C(3).generators()[0].round(6)]), "precision"),
        (
            lambda: eq.Contract("D(2)", eq.representation("D(1)", [-np.eye(2)]), "scalar"),
            "subgroup",
        ),
        (lambda: eq.nn.TypedLinear("SO(3)", "quaternion", "vector"), "not a feature type"),
    ],
)
def test_what_has_no_meaning_is_refused(build, message):
    with pytest.raises(eq.ContractError, match=message):
        build()


@pytest.mark.parametrize(
    ("group", "law", "value", "message"),
    [
        (
            "SO(3)",
            "quaternion",
            [[1.0, 0, 0, 0], [1, 1, 0, 0]],
            r"at \[1\].*length is 1.414.*\nDivide",
        ),
        ("SE(3)", "point + quaternion", [1.0, 2, 3, 2, 0, 0, 0], "length is 2"),
        ("SO(3)", "quaternion", [1.0, 0, 0], "last axis of 4"),
        ("SO(3)", "rotation", np.diag([1.0, 1, -1]), "left-handed"),
        ("SO(3)", "rotation", 2 * np.eye(3), "not orthonormal"),
        ("SE(3)", "pose", np.eye(4) + np.eye(4, k=-3), "transpose"),
        ("SE(3)", "pose", np.eye(4)[:3], r"\(4, 4\), got shape \(3, 4\)"),
        ("S(n)", "tokens(prefix=1)", np.zeros((1, 8)), "pooled feature `scalar`"),
        ("Cube(48)", "image", np.zeros((8, 8)), r"at least 3 axes, got shape \(8, 8\)"),
        ("Lorentz", "vector", np.zeros((4, 5)), "last axis of 4.*on axis 0"),
        ("S(n)", "mask[n]", [0.0, -np.inf], "additive"),
        ("D(4)", "image(layout=hwc)", np.zeros((3, 8, 8)), "channels, height, width"),
    ],
)
def test_a_bad_value_names_its_place_and_the_remedy(group, law, value, message):
    with pytest.raises(eq.ContractError, match=rf'(?s)inputs\["x"\].*{message}'):
        eq.Contract(group, {"x": law}, "scalar").leaves("inputs", {"x": np.array(value)})


def test_a_token_count_that_fits_no_grid_names_the_prefix_that_does():
    contract, g = eq.Contract("D(4)", "image", "tokens"), eq.D(4).elements()[1]
    with pytest.raises(eq.ContractError, match=r"(?s)outputs: .*21 tokens.*tokens\(prefix=5\)"):
        contract.act_on_outputs(g, torch.rand(1, 21, 8), torch.rand(1, 3, 16, 16))


@pytest.mark.parametrize("group", ["D(4)", "Shift(1)"])
@pytest.mark.parametrize(("law", "width"), [("box", 4), ("box + scalar", 5), ("keypoint", 2)])
def test_places_of_a_wrong_width_are_refused(group, law, width):
    with pytest.raises(eq.ContractError, match=rf"outputs: .*last axis of {width}, got .*\(3, 7\)"):
        eq.Contract(group, "image", law).leaves("outputs", torch.rand(3, 7))
