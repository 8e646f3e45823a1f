import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from equipact import nn as ours
from equipact.errors import ContractError, InputError
from equipact.nn import GroupConv2d, Sequential
from tests.nn.image.oracle import SIZES, defect, disturbed, maps
from tests.suite import assert_holds

PERMUTED = "2*regular + scalar + quotient(C(2))"
MIXED = "regular + scalar + 2*vector + irrep(2) + pseudoscalar"

POINTWISE = {
    "pointwise": lambda g: ours.Pointwise2d(g, PERMUTED, nn.GELU()),
    "odd": lambda g: ours.Pointwise2d(g, MIXED, nn.Tanh()),
    "concat relu": lambda g: ours.ConcatReLU2d(g, MIXED),
    "norm": lambda g: ours.NormActivation2d(g, MIXED),
    "gate": lambda g: ours.Gate2d(g, MIXED),
    "batch norm": lambda g: ours.FieldBatchNorm2d(g, MIXED),
    "dropout": lambda g: ours.FieldDropout2d(g, MIXED),
    "group max": lambda g: ours.GroupPool2d(g, PERMUTED),
    "group mean": lambda g: ours.GroupPool2d(g, PERMUTED, reduce="mean"),
    "norm pool": lambda g: ours.NormPool2d(g, MIXED),
    "restrict": lambda g: ours.Restrict2d(g, MIXED, "C(2)"),
    "global": lambda g: ours.GlobalAvgPool2d(g, MIXED),
    "residual": lambda g: ours.Residual(GroupConv2d(g, MIXED, MIXED, 3)),
    "concat": lambda g: ours.Concat(nn.Identity(), GroupConv2d(g, "vector", MIXED, 2)),
}
SPATIAL = {
    "max": lambda g: ours.MaxPool2d(g, "regular"),
    "max 3": lambda g: ours.MaxPool2d(g, "regular", 3, stride=2),
    "max valid": lambda g: ours.MaxPool2d(g, "scalar", 3, padding="valid"),
    "mean": lambda g: ours.AvgPool2d(g, "vector"),
    "mean 4": lambda g: ours.AvgPool2d(g, "vector", 4),
    "blur": lambda g: ours.BlurPool2d(g, "vector"),
    "bilinear": lambda g: ours.Upsample2d(g, "vector"),
    "bicubic": lambda g: ours.Upsample2d(g, "vector", 3, mode="bicubic"),
    "nearest": lambda g: ours.Upsample2d(g, "vector", 3, mode="nearest"),
}
LAYERS = POINTWISE | SPATIAL


@pytest.mark.parametrize("group", ["C(4)", "D(4)"])
@pytest.mark.parametrize("name", LAYERS)
def test_exact_in_both_modes_and_exported(name, group):
    layer = disturbed(LAYERS[name](group))

    def seeded(x):
        torch.default_generator.manual_seed(1)
        return layer(x)

    assert defect(layer, maps(layer), seeded) < 1e-13
    exported = layer.eval().export()
    for size in SIZES if name in SPATIAL else SIZES[:2]:
        x = maps(layer, *size, 1)
        assert defect(layer, x) < 1e-13
        torch.testing.assert_close(exported(x), layer(x))


@pytest.mark.parametrize("kind", [ours.MaxPool2d, ours.AvgPool2d])
def test_every_pooling_window_is_exact(kind):
    for size, stride, padding in [
        (k, s, p) for k in (1, 2, 3, 5) for s in (1, 2, 3, 4, 7) for p in ("same", "valid")
    ]:
        pool = kind("D(1)", "scalar", size, stride=stride, padding=padding)
        for width in range(5, 12):
            assert defect(pool, maps(pool, 5, width, 1)) < 1e-14


def test_pools_are_torch_s_where_torch_s_are_exact():
    x = torch.randn(2, 4, 8, 10)
    torch.testing.assert_close(ours.MaxPool2d("C(4)", "regular")(x), F.max_pool2d(x, 2))
    torch.testing.assert_close(ours.AvgPool2d("C(4)", "regular")(x), F.avg_pool2d(x, 2))


@pytest.mark.parametrize(
    ("group", "subgroup"),
    [("D(4)", "C(4)"), ("D(4)", "D(2)"), ("D(4)", "D(1)"), ("D(8)", "D(4)"), ("C(16)", "C(4)")],
)
def test_restriction_loses_nothing(group, subgroup):
    law = "regular + quotient(C(2)) + vector + irrep(2)"
    law += " + quotient(D(1)) + irrep(1, parity=-1)" * (group[0] == "D") + " + irrep(3)" * (
        "4" not in group
    )
    layer = ours.Restrict2d(group, law, subgroup).double()
    x = maps(layer)
    assert defect(layer, x) < 1e-13
    torch.testing.assert_close(layer(x).norm(dim=1), x.norm(dim=1))


def test_batch_norm_on_regular_fields_is_torch_s_over_the_group_axis():
    norm, plain = ours.FieldBatchNorm2d("C(4)", "3*regular"), nn.BatchNorm3d(3)
    norm.num_batches_tracked += 10
    plain.double().load_state_dict(disturbed(norm).state_dict())
    for training in (True, True, False):
        x = (2 * maps(norm) + 1).requires_grad_()
        y = norm.train(training)(x)
        expected = plain.train(training)(x.unflatten(1, (3, 4))).flatten(1, 2)
        torch.testing.assert_close(y, expected)
        weights = torch.randn_like(y)
        torch.testing.assert_close(
            torch.autograd.grad(y, [x, *norm.parameters()], weights),
            torch.autograd.grad(expected, [x, *plain.parameters()], weights),
        )
    torch.testing.assert_close(norm.state_dict(), plain.state_dict())


def test_the_first_batch_replaces_the_initial_statistics():
    norm, x = ours.FieldBatchNorm2d("C(4)", "regular"), 0.1 * torch.randn(8, 4, 9, 9) + 3
    torch.testing.assert_close(norm(x), norm.eval()(x), rtol=1e-3, atol=1e-3)


def test_batch_norm_has_right_first_and_second_derivatives():
    norm = disturbed(ours.FieldBatchNorm2d("C(4)", "regular + vector"))

    def call(x, weight, bias):
        return torch.func.functional_call(norm, {"weight": weight, "bias": bias}, x)

    inputs = (maps(norm, 2, 2).requires_grad_(), norm.weight, norm.bias)
    modes = {"check_forward_ad": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(call, inputs, fast_mode=True, **modes)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


def test_dropout_drops_whole_fields():
    y = ours.FieldDropout2d("C(4)", "50*regular", 0.5)(torch.ones(4, 200, 2, 2)).view(4, 50, -1)
    assert torch.equal(y.amin(2), y.amax(2))
    assert set(y.unique().tolist()) == {0, 2}


@pytest.mark.parametrize("kind", [ours.NormActivation2d, ours.NormPool2d, ours.FieldBatchNorm2d])
def test_a_blank_image_has_finite_gradients(kind):
    x = torch.zeros(2, 2, 3, 3, requires_grad=True)
    kind("C(8)", "vector")(x).sum().backward()
    assert x.grad.isfinite().all()


def conv(source, target, group="C(4)"):
    return GroupConv2d(group, source, target, 3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: Sequential(conv("scalar", "vector"), nn.ReLU()),
            "Layer 1: ReLU.*Use ConcatReLU2d",
        ),
        (lambda: Sequential(conv("scalar", "vector", "C(8)"), nn.Tanh()), "Use NormActivation2d"),
        (
            lambda: Sequential(conv("scalar", "regular"), conv("4*scalar", "scalar")),
            "type 'regular'",
        ),
        (
            lambda: Sequential(conv("scalar", "regular"), conv("regular", "scalar", "D(2)")),
            "Restrict2d",
        ),
        (lambda: Sequential(conv("scalar", "regular"), nn.MaxPool2d(2)), "Use eq.nn.MaxPool2d"),
        (lambda: Sequential(conv("scalar", "regular"), nn.PReLU(4)), "states no types"),
        (
            lambda: Sequential(ours.GlobalAvgPool2d("C(4)", "regular"), nn.Linear(4, 2)),
            "GroupPool2d",
        ),
        (lambda: ours.Residual(conv("regular", "2*vector")), "needs equal types"),
        (
            lambda: ours.Residual(Sequential(nn.ReLU(inplace=True), conv("regular", "regular"))),
            "branch body starts with an in-place activation",
        ),
        (lambda: ours.MaxPool2d("C(4)", "vector"), "Use AvgPool2d"),
        (lambda: ours.GroupPool2d("C(4)", "vector"), "Use NormPool2d"),
        (lambda: ours.ConcatReLU2d("C(8)", "vector"), "Use NormActivation2d"),
        (
            lambda: ours.Restrict2d("C(4)", "regular", "D(1)"),
            r"Choose from: C\(1\), C\(2\), C\(4\)",
        ),
    ],
)
def test_illegal_networks_are_refused_when_built(build, message):
    with pytest.raises(ContractError, match=message):
        build()


def test_branches_of_different_sizes_are_refused():
    with pytest.raises(InputError, match="4x4 and 8x8"):
        ours.Residual(ours.AvgPool2d("C(4)", "scalar"))(torch.zeros(1, 1, 8, 8))


def test_a_subclass_with_its_own_forward_exports_that_forward():
    class Doubled(Sequential):
        def forward(self, x):
            return 2 * super().forward(x)

    net = Doubled(conv("scalar", "regular"), ours.FieldBatchNorm2d("C(4)", "regular")).eval()
    x = torch.randn(1, 1, 5, 6)
    torch.testing.assert_close(net.export()(x), net(x))


def test_a_layer_of_ones_own_exports_its_lists_and_its_up_sampling_to_a_size():
    class Skip(ours.FieldLayer):
        def __init__(self):
            super().__init__("C(4)", "regular")
            self.down = nn.ModuleList([ours.MaxPool2d("C(4)", "regular"), conv(*["regular"] * 2)])
            self.up = ours.Upsample2d("C(4)", "regular")

        def forward(self, x):
            return x + self.up(self.down[1](self.down[0](x)), size=x.shape[2:])

    layer, x = Skip(), torch.randn(1, 4, 5, 6)
    exported = layer.export()
    assert b"equipact" not in pickle.dumps(exported)
    torch.testing.assert_close(exported(x), layer(x))


def test_a_pooled_tensor_is_declared_as_columns():
    pool = ours.GlobalAvgPool2d("D(4)", "tensor(2)")
    assert_holds(pool, maps(pool))


def test_export_leaves_the_network_and_the_generator_alone():
    net = Sequential(ours.FieldBatchNorm2d("C(4)", "scalar"), conv("scalar", "regular"))
    before, state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    for parameter in net.export().parameters():
        parameter.data.zero_()
    assert net.training and torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(net.state_dict(), before)


class Passing(ours.FieldLayer):
    def forward(self, x):
        return x


@pytest.mark.parametrize(
    "first",
    [
        nn.Identity(),
        ours.FieldDropout2d("C(4)", "regular"),
        ours.Restrict2d("C(4)", "regular", "C(4)"),
        Sequential(nn.Identity(), Passing("C(4)", "regular")),
    ],
)
def test_no_in_place_activation_reaches_the_input_of_a_branch(first):
    x, layer = (
        torch.randn(1, 4, 1, 1).expand(1, 4, 3, 3),
        GroupConv2d("C(4)", "regular", "regular", 3),
    )
    assert first.eval()(x) is x
    with pytest.raises(ContractError, match="inplace=False"):
        ours.Residual(Sequential(first, nn.ReLU(inplace=True), layer))
    block = ours.Residual(Sequential(first, layer, nn.ReLU(inplace=True)))
    torch.testing.assert_close(block(x), x + layer(x).relu())


def test_the_length_of_a_zero_field_has_finite_second_derivatives():
    layer = ours.NormPool2d("D(4)", "vector")
    x = torch.tensor([[3.0, 0.0], [4.0, 0.0]]).view(1, 2, 1, 2)
    assert layer(x).flatten().tolist() == [5, 0]
    assert layer(100 * x.half()).flatten().tolist() == [500, 0]
    hessian = torch.autograd.functional.hessian(lambda x: layer(x).sum(), x).view(2, 2, 2, 2)
    expected = torch.zeros(2, 2, 2, 2)
    expected[:, 0, :, 0] = torch.tensor([[16.0, -12.0], [-12.0, 9.0]]) / 125  # (I - uu') / |x|
    torch.testing.assert_close(hessian, expected)
