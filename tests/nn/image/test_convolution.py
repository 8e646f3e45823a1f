import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from equipact.errors import ContractError, InputError
from equipact.groups import D, parse_group
from equipact.laws import irrep, parse_law, parse_rep, pseudoscalar, scalar
from equipact.laws.intertwiners import intertwiners
from equipact.nn import GroupConv2d
from tests.nn.image.oracle import SIZES, act, defect, disturbed, grid_elements, maps

MIXED = "2*regular + scalar + vector + quotient(C(2)) + irrep(2) + pseudoscalar"
KINDS = ["scalar", "pseudoscalar", "vector", "irrep(2)", "quotient(C(2))", "regular"]


def filters_of(conv):
    """The filter of each unit weight, as rows."""
    count = sum(p.numel() for p in conv.parameters())
    rows = []
    for unit in torch.eye(count, dtype=torch.float64):
        nn.utils.vector_to_parameters(unit, conv.parameters())
        rows.append(conv.filter().detach().flatten())
    return torch.stack(rows)


@pytest.mark.parametrize("group", ["C(4)", "D(4)"])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 5])
def test_the_basis_has_the_dimension_that_characters_give(group, size):
    pixels = torch.arange(size**2).view(1, 1, size, size)
    for source, target in itertools.product(KINDS, KINDS):
        characters = [
            (act(None, pixels, g, *move) == pixels).sum().item()
            * np.trace(parse_rep(source).matrix(g))
            * np.trace(parse_rep(target).matrix(g))
            for g, *move in grid_elements(group)
        ]
        if (dimension := round(np.mean(characters))) == 0:
            with pytest.raises(ContractError, match=r"only legal .* is zero"):
                GroupConv2d(group, source, target, size)
        else:
            conv = GroupConv2d(group, source, target, size, bias=False).double()
            basis = filters_of(conv)
            assert len(basis) == torch.linalg.matrix_rank(basis) == dimension


def test_a_scalar_patch_splits_as_3_0_1_1_2():
    def copies(kind):
        try:
            return GroupConv2d("D(4)", scalar, kind, 3).blocks["0to0"].weight.numel()
        except ContractError:
            return 0

    kinds = [scalar, pseudoscalar, irrep(2), irrep(2, parity=-1), irrep(1)]
    assert [copies(kind) for kind in kinds] == [3, 0, 1, 1, 2]


def test_regular_fields_give_the_group_convolution_of_the_paper():
    lift, conv = (GroupConv2d("C(4)", law, "regular", 3).filter() for law in ("scalar", "regular"))
    for turn in range(4):
        torch.testing.assert_close(lift[turn], lift[0].rot90(-turn, (1, 2)))
        torch.testing.assert_close(conv[turn], conv[0].rot90(-turn, (1, 2)).roll(turn, 0))


@pytest.mark.parametrize("group", ["C(4)", "D(4)"])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (2, 2), (1, 2), (4, 3)])
def test_exact_at_every_size(group, size, stride):
    conv = disturbed(GroupConv2d(group, "scalar + vector", "regular", size, stride=stride))
    for height, width in SIZES:
        x = maps(conv, height, width, 1)
        assert conv(x).shape[2:] == (-(-height // stride), -(-width // stride))
        assert defect(conv, x) < 1e-13


@pytest.mark.parametrize(("size", "stride"), [(1, 5), (3, 3)])
def test_one_pixel_with_more_padding_than_the_window_needs(size, stride):
    conv = disturbed(GroupConv2d("D(4)", "regular", "regular", size, stride=stride, padding=3))
    x = maps(conv, 1, 2)
    assert conv(x).shape == F.conv2d(x, conv.filter(), None, stride, 3).shape
    assert defect(conv, x) < 1e-13


def test_the_oracle_catches_a_plain_stride():
    conv = GroupConv2d("C(4)", "scalar", "regular", 3).double()
    for size, broken in [((9, 9), False), ((8, 8), True), ((8, 9), True)]:
        found = defect(conv, maps(conv, *size), lambda x: F.conv2d(x, conv.filter(), None, 2, 1))
        assert (found > 0.1) == broken


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("padding", ["same", "valid", 1, 2])
def test_every_window_is_exact_and_exports(size, padding):
    modes = itertools.cycle(["zeros", "reflect", "replicate", "circular", "zeros"])
    for stride, dilation in itertools.product((1, 2, 3, 5), (1, 2)):
        options = {"stride": stride, "dilation": dilation, "padding": padding}
        conv = disturbed(
            GroupConv2d("D(2)", "scalar", "regular", size, padding_mode=next(modes), **options)
        )
        exported = conv.export()
        for shape in [(10, 11), (12, 13), (14, 9)]:
            x = maps(conv, *shape, 1)
            assert defect(conv, x) < 1e-13
            torch.testing.assert_close(exported(x), conv(x))
            if padding != "same":
                assert conv(x).shape == F.conv2d(x, conv.filter(), **options).shape


@pytest.mark.parametrize("group", ["C(4)", "D(4)", "C(6)", "C(8)", "D(8)", "C(16)"])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 7])
def test_mixed_types_are_exact_on_the_grid_and_keep_their_scale(group, size):
    conv = GroupConv2d(group, MIXED, MIXED, size, stride=2)
    assert defect(disturbed(conv), maps(conv, 8, 7, 1)) < 1e-13
    if parse_group(group).order == 4:
        wide = GroupConv2d(
            group, "16*vector + 8*regular", "16*regular + 16*vector", size, padding=0
        )
        assert wide(maps(wide).float()).square().mean().item() == pytest.approx(2, rel=0.25)


@pytest.mark.parametrize(("group", "order"), [("C(8)", 8), ("C(16)", 16)])
@pytest.mark.parametrize("size", [3, 4, 5, 7])
def test_turns_off_the_grid_hold_for_smooth_images(group, order, size):
    """The response to plane waves, which can be turned exactly, at the centre of one window."""
    conv = GroupConv2d(group, "scalar", "8*regular", size, padding="valid").double()
    offsets = torch.arange(size, dtype=torch.float64) - (size - 1) / 2
    waves = torch.randn(64, 3, 1, 1, 1, dtype=torch.float64)

    def response(angle):
        direction = 3 * waves[:, 0] + angle
        along = direction.cos() * offsets + direction.sin() * offsets[:, None]
        return conv(torch.cos(0.7 * waves[:, 1] * along + 3 * waves[:, 2])).view(64, 8, order)

    still, turned = response(0), response(2 * np.pi / order)
    assert (turned - still.roll(1, 2)).norm() < 0.2 * (turned - still).norm()


@pytest.mark.parametrize(
    ("group", "law", "size", "options"),
    [
        ("D(4)", "32*regular", 3, {}),
        ("C(4)", "96*regular", 3, {"stride": 2, "dilation": 2, "padding_mode": "reflect"}),
        ("D(2)", "96*regular", 3, {"stride": 2, "padding": "valid"}),
        ("D(4)", "32*scalar + 32*pseudoscalar + 32*vector + 32*irrep(2) + scalar", 1, {}),
        ("C(8)", "64*scalar + 32*vector + 32*irrep(2)", 1, {"stride": 2, "padding": 1}),
    ],
)
def test_the_irrep_basis_gives_the_plain_result_and_gradients(group, law, size, options):
    conv = disturbed(GroupConv2d(group, law, law, size, **options))
    assert conv.blockwise or conv.fourier is not None
    x = maps(conv, 4, 5).requires_grad_()
    fast, plain = conv(x), conv.convolve(x, conv.filter(), conv.channel_bias())
    assert "Convolution" not in fast.grad_fn.name() and fast.is_contiguous()
    torch.testing.assert_close(fast, plain)
    wanted, weights = [x, *conv.parameters()], torch.randn_like(plain)
    torch.testing.assert_close(*(torch.autograd.grad(y, wanted, weights) for y in (fast, plain)))


def test_the_irrep_basis_has_every_kind_of_derivative():
    conv = GroupConv2d("D(4)", "16*regular", "32*regular", 3, bias=False).double()
    assert conv.fourier is not None
    x, direction = maps(conv, 2, 3), maps(conv, 2, 3)

    def derivatives(call):
        gradient = torch.func.grad(lambda x: call(x).sin().sum())
        curvature = torch.func.grad(lambda x: (gradient(x) * direction).sum())(x)
        return curvature, torch.func.jvp(call, (x,), (direction,)), torch.vmap(gradient)(x[:, None])

    plain = derivatives(lambda x: conv.convolve(x, conv.filter()))
    torch.testing.assert_close(derivatives(conv), plain)


def test_a_large_basis_is_kept_in_factors():
    conv = GroupConv2d("D(8)", "regular", "regular", 7)
    assert conv.blocks["0to0"].factored
    assert defect(conv.double(), maps(conv)) < 1e-13


def test_intertwiners_are_orthonormal_and_commute():
    source, target = parse_rep("vector + quotient(D(1), mirror=1)"), parse_rep("regular")
    basis = intertwiners(D(4), source, target)
    flat = basis.reshape(len(basis), -1)
    np.testing.assert_allclose(flat @ flat.T, np.eye(6), atol=1e-14)
    for g in D(4).elements():
        np.testing.assert_allclose(basis @ source.matrix(g), target.matrix(g) @ basis, atol=1e-14)


@pytest.mark.parametrize("text", ["quotient(D(1), mirror=1)", "restricted(2*regular, D(4))"])
def test_the_laws_of_subgroups_read_back(text):
    assert str(parse_law(text)) == text


def test_bad_arguments_name_the_remedy():
    with pytest.raises(ContractError, match=r"C\(16\) or D\(8\) stand in for SO\(2\)"):
        GroupConv2d("SO(2)", "scalar", "regular", 3)
    with pytest.raises(InputError, match="kernel_size must be one whole number"):
        GroupConv2d("C(4)", "scalar", "regular", (3, 5))
    with pytest.raises(InputError, match="limit"):
        GroupConv2d("C(8)", "scalar", "regular", 1001)
    with pytest.raises(ContractError, match="limit"):
        GroupConv2d("C(360)", "regular", "regular", 3)
    conv = GroupConv2d("C(4)", "3*scalar", "regular", 5, padding="valid")
    with pytest.raises(InputError, match=r"\(N, 3, H, W\), but got \(1, 8, 8, 3\)"):
        conv(torch.zeros(1, 8, 8, 3))
    with pytest.raises(InputError, match="at least 5x5, got 4x8"):
        conv(torch.zeros(1, 3, 4, 8))
