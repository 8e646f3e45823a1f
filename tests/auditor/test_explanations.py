"""The cause, the line and the subgroup, for faults whose place is known."""

import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import equipact as eq
from tests.auditor.parts import VECTORS, Wired, chain, gated, sobel

DENSE = eq.presets.dense_image()


def explain(model, contract, example):
    report = eq.audit(model, contract, example, trials=2)
    assert report.verdict == "broken"
    return report


def rejoined(v):
    """Sound, though every tensor on the way changes its norm."""
    x, y, z = v.unbind(-1)
    out = torch.empty_like(v)
    for axis, component in enumerate((x, y, z)):
        out[:, axis] = component * (x * x + y * y + z * z).tanh()
    return out


@pytest.mark.parametrize(
    ("fault", "op"),
    [
        (torch.relu, "relu"),
        (torch.abs, "abs"),
        (lambda v: v.clamp_(-0.5, 0.5), "clamp_"),
        (lambda v: F.layer_norm(v, (3,)), "native_layer_norm"),
        (lambda v: v + 1e-6, "add"),
        (lambda v: (v[:, None] - v).relu().sum(1), "relu"),
    ],
)
def test_the_fault_is_named_and_not_sound_code_around_it(fault, op):
    report = explain(
        chain(before=rejoined, fault=fault, after=rejoined), VECTORS, torch.randn(8, 3)
    )
    assert (report.cause, report.suspect.module, report.suspect.op) == ("operation", "fault", op)


def test_the_file_and_line_of_code_between_modules():
    def pipeline(v):
        v = gated(v)
        v = v / v.abs().max()
        return gated(v)

    report = explain(pipeline, VECTORS, torch.tensor([[3.0, 1, 2], [0, 1, -1]]))
    line = inspect.getsourcelines(pipeline)[1] + 2
    assert (report.suspect.file, report.suspect.line, report.suspect.module) == (__file__, line, "")
    assert report.subgroup == "48 symmetries of the cube"
    assert report.witness.description == "rotation by 45° about z"


def test_independent_faults_are_each_listed():
    model = Wired(lambda m, v: m.left(v) + m.right(gated(v)), left=nn.ReLU(), right=nn.Tanh())
    assert [s.module for s in explain(model, VECTORS, torch.randn(5, 3)).suspects] == [
        "left",
        "right",
    ]


def test_declared_types_show_a_second_fault_behind_the_first():
    model = chain(first=torch.relu, sound=gated, second=torch.tanh)
    for layer in model:
        layer.irreps_in = layer.irreps_out = "1o"
    assert [s.module for s in explain(model, VECTORS, torch.randn(5, 3)).suspects] == [
        "first",
        "second",
    ]


def test_absolute_coordinates_are_blamed_where_they_are_mixed():
    model = chain(
        centre=lambda p: torch.cat([p, p - p.mean(0)], 1), mix=nn.Linear(6, 4), act=nn.ReLU()
    )
    assert (
        explain(model, eq.Contract("T(3)", "point", "scalar"), torch.randn(6, 3)).suspect.module
        == "mix"
    )


def test_an_order_of_items():
    model = chain(mix=nn.Linear(4, 4), run=lambda x: x.cumsum(0), act=nn.Tanh())
    contract = eq.Contract("S(n)", "scalar[n]", "scalar[n]")
    assert explain(model, contract, torch.randn(6, 4)).suspect.op == "cumsum"


@pytest.mark.parametrize(
    ("model", "example", "words"),
    [
        (np.abs, np.ones((2, 3)), "outside torch"),
        (lambda v: 2 * torch.from_numpy(np.abs(v.numpy())), torch.ones(2, 3), "outside torch"),
        (lambda v: v.neg() if v[0, 0] > 0 else v.clone(), torch.ones(2, 3), "another branch"),
    ],
)
def test_what_cannot_be_traced_is_said(model, example, words):
    assert words in " ".join(explain(model, VECTORS, example).notes)


@pytest.mark.parametrize(
    ("model", "contract", "shapes", "advice"),
    [
        (
            torch.linalg.cross,
            ("O(3)", ("vector",) * 2, "vector"),
            [(4, 3)] * 2,
            "outputs as pseudovector",
        ),
        (torch.linalg.det, ("O(3)", "vector", "scalar"), [(3, 3)], "outputs as pseudoscalar"),
        (lambda p: p - p.mean(0), ("E(3)", "point", "point"), [(5, 3)], "outputs as vector"),
        (lambda v: v.norm(dim=1), ("Scale", "vector", "scalar"), [(5, 3)], "scalar(degree=1)"),
        (
            lambda v, cell: (v @ cell.inverse()).sin(),
            ("O(3)", ("vector", "fixed"), "scalar"),
            [(4, 3), (3, 3)],
            "inputs[1] as cell",
        ),
        (torch.mul, ("S(n)", ("scalar", "scalar[n]"), "scalar[n]"), [(5,)] * 2, "as scalar[n]"),
        (sobel(), ("D(4)", "image", "image"), [(1, 1, 9, 9)], "image(vector)"),
    ],
)
def test_a_wrong_declaration_is_corrected(model, contract, shapes, advice):
    report = explain(model, eq.Contract(*contract), tuple(map(torch.randn, shapes)))
    assert report.cause == "contract"
    assert advice in report.remedy
    assert "the code is wrong" in report.remedy


@pytest.mark.parametrize("spacing", [1.0, 0.1])
def test_nearest_neighbours_tie_on_a_lattice(spacing):
    def pool(pos, h):
        return h[(pos[:, None] - pos).norm(dim=-1).topk(4, largest=False).indices].sum(1)

    contract, h = eq.Contract("SO(3)", ("point", "scalar"), "scalar"), torch.randn(27, 2)
    lattice = torch.cartesian_prod(*[torch.arange(3.0) * spacing + 0.37] * 3)
    report = explain(pool, contract, (lattice, h))
    assert (report.cause, report.suspect.op) == ("tie", "topk")
    assert eq.audit(pool, contract, (torch.randn(27, 3), h)).verdict == "holds"


def test_eigenvector_signs_tie_unless_they_cancel():
    frame = chain(pca=lambda v: v @ torch.linalg.eigh(v.T @ v)[1], mix=nn.Linear(3, 4))
    report = explain(frame, eq.Contract("O(3)", "vector", "scalar"), torch.randn(9, 3))
    assert (report.cause, report.suspect.module) == ("tie", "pca")

    def whiten(v):
        values, axes = torch.linalg.eigh(v.T @ v)
        return v @ (axes / values.sqrt()) @ axes.T

    report = explain(chain(whiten=whiten, fault=torch.relu), VECTORS, torch.randn(9, 3))
    assert (report.cause, report.suspect.module) == ("operation", "fault")


@pytest.mark.parametrize(
    ("layer", "remedy"),
    [
        (nn.MaxPool2d(3, 2, 1), "Sizes 15 and 17 are exact."),
        (lambda x: x[..., ::2, ::2], "Sizes 15 and 17 are exact."),
        (lambda x: x[..., 1:, 1:], "both sides"),
        (nn.ZeroPad2d((0, 1, 0, 1)), "both sides"),
    ],
)
def test_sampling_off_centre(layer, remedy):
    report = explain(
        chain(a=torch.tanh, layer=layer, b=torch.sin), DENSE, torch.randn(1, 1, 16, 16)
    )
    assert (report.cause, report.suspect.module) == ("grid", "layer")
    assert remedy in report.remedy


def test_a_nonlinearity_on_sampled_directions_is_discretisation():
    from e3nn.io import SphericalTensor
    from e3nn.nn import S2Activation

    law = eq.irreps("0e+1o+2e")
    model = S2Activation(SphericalTensor(2, 1, -1), torch.tanh, res=8)
    report = explain(model, eq.Contract("SO(3)", law, law), torch.randn(4, 9))
    assert (report.cause, report.suspect.op) == ("discretisation", "tanh")


def test_a_strided_plain_filter_is_not_a_matter_of_size():
    assert explain(nn.Conv2d(1, 2, 3, 2, 1), DENSE, torch.randn(1, 1, 16, 16)).cause == "operation"


@pytest.mark.parametrize(
    ("stride", "padding", "cause", "left"),
    [(1, "zeros", "boundary", "none"), (2, "circular", "grid", "Shift(2)")],
)
def test_shifts(stride, padding, cause, left):
    model = chain(
        sound=nn.Conv2d(1, 2, 3, 1, 1, padding_mode="circular"),
        fault=nn.Conv2d(2, 2, 3, stride, 1, padding_mode=padding),
        pool=lambda x: x.relu().mean((2, 3)),
    )
    report = explain(model, eq.presets.image_classifier("Shift(1)"), torch.randn(1, 1, 16, 16))
    assert (report.cause, report.suspect.module, report.subgroup) == (cause, "fault", left)


@pytest.mark.parametrize(
    ("axis", "left"),
    [([0.0, 0, 1], "O(2, axis=z)"), ([0.0, 3, 4], "O(2, axis=[0.0, 0.6, 0.8])")],
)
def test_a_uniform_field_leaves_the_turns_about_it(axis, left):
    report = explain(lambda v: gated(v + torch.tensor(axis)), VECTORS, torch.randn(5, 3))
    assert report.subgroup == left


def test_a_cross_product_leaves_the_rotations():
    report = explain(lambda v: v + torch.linalg.cross(v, v.roll(1, 0)), VECTORS, torch.randn(5, 3))
    assert (report.subgroup, report.witness.description) == ("SO(3)", "mirror that reverses x")


def test_a_built_in_has_no_line():
    suspect = eq.audit(torch.relu, VECTORS, torch.randn(5, 3), trials=2).suspect
    assert (suspect.op, suspect.file) == ("relu", "")


def test_an_upward_y_axis_is_a_matter_of_the_contract():
    layer = sobel()

    def gradient(x):
        return layer(x) * torch.tensor([1.0, -1])[:, None, None]

    contract, picture = eq.Contract("D(4)", "image", "image(vector)"), torch.rand(1, 1, 9, 9)
    report = eq.audit(gradient, contract, picture)
    assert (report.verdict, report.cause) == ("broken", "contract")
    assert "y runs up" in report.reason
    assert eq.audit(lambda x: gradient(x.flip(-2)).flip(-2), contract, picture).verdict == "holds"
    assert eq.audit(lambda x: gradient(x).relu(), contract, picture).cause == "operation"


def test_keypoints_from_a_corner_are_a_matter_of_the_contract():
    def keypoints(x):
        weights = (5 * x).flatten(-2).softmax(-1).view_as(x)
        return torch.stack([weights.sum(axis) @ torch.arange(12.0) for axis in (-2, -1)], -1)

    contract, picture = eq.Contract("D(4)", "image", "point"), torch.rand(1, 2, 12, 12)
    report = eq.audit(keypoints, contract, picture)
    assert (report.verdict, report.cause) == ("broken", "contract")
    assert "as keypoint" in report.remedy
    assert eq.audit(lambda x: keypoints(x) - 5.5, contract, picture).verdict == "holds"


def test_single_grey_levels_are_ties():
    def blur(x):
        taps = torch.tensor([1.0, 2, 1]) / 4
        return (F.conv2d(x / 255, (taps[:, None] * taps)[None, None], padding=1) * 255).byte()

    picture = torch.randint(256, (1, 1, 32, 32), dtype=torch.uint8)
    report = eq.audit(blur, DENSE, picture)
    assert report.cause == "tie"
    assert report.defect < 0.01
    assert eq.audit(blur, DENSE, picture, tolerance=eq.Tolerance(absolute=1)).status == 0


def test_turns_about_a_diagonal_are_permutations_of_the_axes():
    contract = eq.Contract("D(3, axis=[1, 1, 1])", "vector", "vector")
    report = eq.audit(torch.relu, contract, torch.randn(5, 3))
    assert report.subgroup == "3 permutations of the axes"
