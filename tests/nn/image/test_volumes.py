"""Layers and networks for volumes, against `rot90` and `flip` alone."""

import functools
import itertools
import pickle
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from equipact import nn as ours
from equipact.errors import ContractError, InputError
from equipact.groups import parse_group
from equipact.laws.intertwiners import matrices
from equipact.models import GroupResNet, SteerableResNet, UNet
from equipact.nn import GroupConv3d
from equipact.symmetrize import RelaxedLayer
from tests.nn.image.oracle import disturbed
from tests.nn.image.test_convolution import filters_of
from tests.suite import Case, ModelSuite, assert_holds

CUBE, TURNS = "Cube(48)", "Cube(24)"
FACES = "quotient(D(4, axis=z))"
MIXED = f'scalar + {FACES} + vector + pseudovector + pseudoscalar + irreps("2e")'
SIZES = [(5, 5, 5), (4, 4, 4), (4, 5, 6), (7, 2, 3), (1, 6, 1)]


def rearranged(x, mirrored, top, turns):
    """Mirror, bring one of the six faces to the top, and turn about it."""
    x = x.flip(-1) if mirrored else x
    x = x.rot90(top, (-3, -1)) if top < 4 else x.rot90(2 * top - 7, (-3, -2))
    return x.rot90(turns, (-2, -1))


@functools.cache
def moves(group):
    """(index of the element, its move) for each of the 48 moves that is in the group."""
    places = (torch.tensor(np.indices((3, 3, 3))).flip(0) - 1).double()
    elements, found = parse_group(group).elements(), []
    for mirrored, top, turns in itertools.product(range(2), range(6), range(4)):
        move = partial(rearranged, mirrored=mirrored, top=top, turns=turns)
        for index, g in enumerate(elements):
            # The voxel that arrives at p came from g^-1 p.
            arrived = torch.einsum("ij,j...->i...", torch.tensor(g.matrix), move(places))
            if torch.allclose(arrived, places):
                found.append((index, move))
    return found


def defect(layer, x, call=None):
    def act(law, x, index, move):
        if layer.pooled and x.ndim == 2:
            return x
        matrix = torch.tensor(matrices(layer.group, law)[index])
        return torch.einsum("dc,nc...->nd...", matrix, move(x))

    call = call or layer
    with torch.no_grad():
        y = call(x)
        errors = [
            (call(act(layer.in_law, x, *g)) - act(layer.out_law, y, *g)).norm() / y.norm()
            for g in moves(str(layer.group))
        ]
    return torch.stack(errors).max().item()


def volumes(layer, size, count=1):
    return torch.randn(count, layer.in_channels, *size, dtype=torch.float64)


def test_the_oracle_has_every_element_and_catches_a_plain_stride():
    counts = {CUBE: 48, TURNS: 24, "D(4, axis=x)": 8, "C(8, axis=y)": 4}
    assert {group: len(dict(moves(group))) for group in counts} == counts
    conv = GroupConv3d(CUBE, "scalar", FACES, 3).double()
    for size, broken in [((5, 5, 5), False), ((5, 4, 5), True)]:
        found = defect(conv, volumes(conv, size), lambda x: F.conv3d(x, conv.filter(), None, 2, 1))
        assert (found > 0.1) == broken


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (2, 2), (1, 2), (4, 3)])
@pytest.mark.parametrize("law", ["regular", MIXED])
def test_convolutions_are_exact_under_all_48_elements(law, size, stride):
    conv = disturbed(GroupConv3d(CUBE, law, law, size, stride=stride))
    exported = conv.export()
    for sides in SIZES:
        x = volumes(conv, sides)
        assert conv(x).shape[2:] == tuple(-(-side // stride) for side in sides)
        torch.testing.assert_close(exported(x), conv(x), rtol=1e-13, atol=1e-13)
        assert defect(conv, x, exported) < 1e-12


@pytest.mark.parametrize(
    "group", [TURNS, "D(4, axis=z)", "C(3, axis=[1,1,1])", *(f"D(8, axis={a})" for a in "xyz")]
)
def test_other_groups_and_windows_are_exact(group):
    options = [{"stride": 2}, {"padding": 2, "dilation": 2, "padding_mode": "reflect"}]
    for size, given in zip((3, 2), options, strict=True):
        conv = disturbed(GroupConv3d(group, "scalar + vector", "regular + vector", size, **given))
        assert defect(conv, volumes(conv, (4, 5, 6))) < 1e-12


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_basis_has_the_dimension_that_characters_give(size):
    voxels = torch.arange(size**3).view(size, size, size)
    kinds = ["scalar", "pseudoscalar", "vector", FACES, 'irreps("2e")']
    for source, target in itertools.product(kinds, kinds):
        layer = partial(ours.FieldLayer, CUBE)
        traces = [
            matrices(t.group, t.in_law).trace(0, 1, 2) for t in (layer(source), layer(target))
        ]
        fixed = [
            (move(voxels) == voxels).sum() * traces[0][i] * traces[1][i] for i, move in moves(CUBE)
        ]
        if (dimension := round(np.mean(fixed))) == 0:
            with pytest.raises(ContractError, match=r"only legal .* is zero"):
                GroupConv3d(CUBE, source, target, size)
        else:
            basis = filters_of(GroupConv3d(CUBE, source, target, size, bias=False).double())
            assert len(basis) == torch.linalg.matrix_rank(basis) == dimension
            assert basis.square().sum(0).mean().item() == pytest.approx(1)


@pytest.mark.parametrize("axis", "xyz")
def test_rotations_off_the_grid_hold_for_smooth_volumes(axis):
    """The response to plane waves, which can be rotated exactly, at the centre of one window."""
    conv = GroupConv3d(f"C(8, axis={axis})", "scalar", "8*regular", 5, padding="valid").double()
    places = (torch.tensor(np.indices((5, 5, 5))).flip(0) - 2).double()
    waves, phases = 0.4 * torch.randn(64, 3).double(), 3 * torch.randn(64, 1, 1, 1)

    def response(waves):
        return conv((torch.tensordot(waves, places, 1) + phases).cos()[:, None]).view(64, 8, 8)

    still, turned = (
        response(waves),
        response(waves @ torch.tensor(conv.group.elements()[1].matrix).T),
    )
    assert (turned - still.roll(1, 2)).norm() < 0.2 * (turned - still).norm()


def test_a_wide_1x1x1_convolution_skips_its_zero_blocks():
    law = "32*scalar + 32*pseudoscalar + 16*vector + 16*pseudovector"
    conv = disturbed(GroupConv3d(CUBE, law, law, 1, stride=2, padding=1))
    x = volumes(conv, (2, 3, 4))
    assert conv.blockwise
    torch.testing.assert_close(conv(x), conv.convolve(x, conv.filter(), conv.channel_bias()))


def every_layer():
    gate = ours.Gate3d(CUBE, f"{FACES} + vector")
    return ours.Sequential(
        GroupConv3d(CUBE, "2*scalar", gate.in_law, 3, stride=2),
        ours.FieldBatchNorm3d(CUBE, gate.in_law),
        gate,
        ours.Upsample3d(CUBE, gate.out_law),
        ours.BlurPool3d(CUBE, gate.out_law),
        ours.Residual(ours.NormActivation3d(CUBE, gate.out_law)),
        ours.AvgPool3d(CUBE, gate.out_law),
        ours.Concat(GroupConv3d(CUBE, gate.out_law, FACES, 2), ours.NormPool3d(CUBE, gate.out_law)),
        ours.FieldDropout3d(CUBE, f"{FACES} + 2*scalar", 0.2),
        ours.MaxPool3d(CUBE, f"{FACES} + 2*scalar"),
        ours.Pointwise3d(CUBE, f"{FACES} + 2*scalar", nn.SiLU()),
    )


NETWORKS = {
    "every layer": every_layer,
    "resnet": partial(GroupResNet, CUBE, in_channels=2, depth=8, width=2),
    "steerable resnet": partial(SteerableResNet, TURNS, in_channels=2, depth=8, width=2),
    "unet": partial(UNet, CUBE, "2*scalar", "vector + scalar", depth=2, width=4, field=FACES),
    "axial unet": partial(UNet, "D(4, axis=z)", "2*scalar", depth=1, width=2),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_networks_are_exact_at_odd_even_and_unequal_sides(name):
    net = disturbed(NETWORKS[name]()).eval()
    exported = net.export()
    assert b"equipact" not in pickle.dumps(exported)
    for sides in [(7, 7, 7), (8, 8, 8), (6, 9, 7)]:
        x = volumes(net, sides)
        torch.testing.assert_close(exported(x), net(x), rtol=1e-11, atol=1e-11)
        assert defect(net, x, exported) < 1e-12


class TestVolumeNetworks(ModelSuite):
    @pytest.fixture(params=["every layer", "axial unet"])
    def case(self, request):
        return Case(request.param, NETWORKS[request.param], partial(torch.rand, 2, 2, 5, 6, 7))

    def test_the_model_and_each_layer_keep_their_contracts(self, model, example):
        assert_holds(model.double(), example.double())


def test_batch_norm_trains_exactly_and_as_torch_does_on_scalars():
    norm = disturbed(ours.FieldBatchNorm3d(CUBE, MIXED))
    x = volumes(norm, (2, 3, 2), 2)
    assert defect(norm, x) < 1e-12
    assert torch.autograd.gradcheck(norm, x.requires_grad_(), fast_mode=True)
    typed, plain = ours.FieldBatchNorm3d(CUBE, "19*scalar"), nn.BatchNorm3d(19)
    x = torch.randn(2, 19, 2, 3, 2)
    torch.testing.assert_close(typed(x), plain(x))


def test_a_mean_pool_counts_only_voxels_inside():
    pool, x = ours.AvgPool3d(CUBE, "scalar"), torch.randn(1, 1, 5, 4, 7)
    expected = F.avg_pool3d(x, (3, 2, 3), 2, (1, 0, 1), count_include_pad=False)
    torch.testing.assert_close(pool(x), expected)
    assert pool(x.bfloat16()).dtype == torch.bfloat16


def test_a_relaxed_layer_keeps_its_bound():
    layer = RelaxedLayer(GroupConv3d(CUBE, "scalar", "scalar", 3), weight=1.0).double()
    layer.free.data.fill_(1)
    x = torch.ones(1, 1, 9, 9, 9, dtype=torch.float64)
    gain = (layer(x) - layer.layer(x)).norm() / x.norm()
    assert 0.75 * layer.bound / 2 < gain <= layer.bound / 2


def test_bad_arguments_name_the_remedy():
    for group in ["D(4)", "SO(3)", "C(8, axis=[1,1,0])", "SE(3)"]:
        with pytest.raises(ContractError, match=r"such as D\(4, axis=z\)"):
            GroupConv3d(group, "scalar", "scalar", 3)
    with pytest.raises(ContractError, match="use the 3d layers"):
        ours.GroupConv2d(CUBE, "scalar", "regular", 3)
    with pytest.raises(InputError, match="limit of 9"):
        GroupConv3d(CUBE, "regular", "regular", 31)
    with pytest.raises(InputError, match="kernel_size must be one whole number"):
        GroupConv3d(CUBE, "scalar", "regular", (1, 3, 3))
    conv = GroupConv3d(CUBE, "scalar", "vector", (3, 3, 3), padding="valid")
    with pytest.raises(InputError, match=r"\(N, 1, D, H, W\), but got \(1, 1, 8, 8\)"):
        conv(torch.zeros(1, 1, 8, 8))
    with pytest.raises(InputError, match="at least 3x3x3, got 2x8x8"):
        conv(torch.zeros(1, 1, 2, 8, 8))
    with pytest.raises(ContractError, match="Use NormActivation3d, Gate3d or nn"):
        ours.Sequential(conv, nn.ReLU())
    with pytest.raises(ContractError, match=r"Use eq\.nn\.FieldBatchNorm3d"):
        ours.Sequential(conv, nn.BatchNorm3d(3))
