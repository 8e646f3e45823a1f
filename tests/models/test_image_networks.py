import copy
import io
import pickle
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import swa_utils

from equipact import nn as ours
from equipact.errors import InputError
from equipact.models import (
    P4CNN,
    Z2CNN,
    GroupResNet,
    SteerableCNN,
    SteerableResNet,
    StridedCNN,
    UNet,
)
from tests.nn.image.oracle import SIZES, defect, disturbed, maps
from tests.suite import Case, ModelSuite, assert_holds


def every_layer():
    gate = ours.Gate2d("D(4)", "quotient(D(1)) + vector + pseudoscalar")
    both_signs = ours.ConcatReLU2d("D(4)", "vector")
    joined = ours.Concat(nn.Identity(), ours.NormPool2d("D(4)", both_signs.out_law))
    restrict = ours.Restrict2d("D(4)", joined.out_law, "C(4)")
    return ours.Sequential(
        ours.GroupConv2d("D(4)", "3*scalar", gate.in_law, 3, stride=2),
        ours.FieldBatchNorm2d("D(4)", gate.in_law),
        gate,
        ours.Upsample2d("D(4)", gate.out_law),
        ours.BlurPool2d("D(4)", gate.out_law),
        ours.GroupConv2d("D(4)", gate.out_law, "vector", 2),
        ours.Residual(ours.NormActivation2d("D(4)", "vector")),
        ours.AvgPool2d("D(4)", "vector"),
        both_signs,
        joined,
        restrict,
        ours.FieldDropout2d("C(4)", restrict.out_law, 0.2),
        ours.MaxPool2d("C(4)", restrict.out_law),
        ours.Pointwise2d("C(4)", restrict.out_law, nn.SiLU()),
    )


# name: the network, and the smallest side that it takes
NETWORKS = {
    "every layer": (every_layer, 1),
    "p4cnn": (partial(P4CNN, width=2, in_channels=3), 27),
    "steerable": (partial(SteerableCNN, "C(4)", width=1, in_channels=3), 25),
    "strided": (partial(StridedCNN, "C(4)", width=1, in_channels=3), 27),
    "p4 resnet": (partial(GroupResNet, "C(4)", depth=8, width=2), 1),
    "p4m resnet": (partial(GroupResNet, "D(4)", depth=8, width=2), 1),
    "steerable resnet": (partial(SteerableResNet, "D(4)", depth=8, width=2), 1),
    "unet": (partial(UNet, "D(4)", "3*scalar", "vector + scalar", depth=2, width=2), 1),
}
CASES = [
    Case(name, build, partial(torch.rand, 2, 3, max(least, 8), max(least, 8) + 1))
    for name, (build, least) in NETWORKS.items()
]


class TestImageNetworks(ModelSuite):
    @pytest.fixture(params=CASES, ids=str)
    def case(self, request):
        return request.param

    def test_the_model_and_each_layer_keep_their_contracts(self, case, model, example):
        """One network holds a layer of each kind. The others are audited whole, to save time."""
        if case.name == "every layer":
            super().test_the_model_and_each_layer_keep_their_contracts(case, example, "perturbed")
        else:
            assert_holds(model.double(), example.double())

    def test_compile(self, case, model, example):
        """Replaces the suite's: an export is traced too, and at other sizes than it then sees."""
        exported = model.export()
        assert b"equipact" not in pickle.dumps(exported)
        assert not any(isinstance(layer, nn.BatchNorm2d) for layer in exported.modules())
        restored = pickle.loads(pickle.dumps(exported))
        for x in (example, example.transpose(2, 3)):
            torch.testing.assert_close(restored(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", NETWORKS)
def test_exact_at_every_size(name):
    build, least = NETWORKS[name]
    net = disturbed(build()).eval()
    exported = net.export()
    sizes = SIZES if least == 1 else [(n, least + (n * 3) % (34 - least)) for n in range(least, 34)]
    for size in [*sizes, (least + 1, least + 2)]:
        # The export, which need not rebuild its filters, is checked against the network.
        x = maps(net, *size, 1)
        assert defect(net, x, exported) < 1e-12
        torch.testing.assert_close(exported(x), net(x), rtol=1e-11, atol=1e-11)
    if least > 1:
        with pytest.raises(InputError, match="Use larger images"):
            net(maps(net, least - 1, least))


@pytest.mark.parametrize("group", ["C(8)", "C(16)", "D(8)"])
def test_finer_groups_are_exact_on_the_grid(group):
    for net in (SteerableCNN(group, width=1), SteerableResNet(group, depth=8, width=2)):
        assert defect(disturbed(net), maps(net, 25, 26)) < 1e-12


def test_the_plain_twin_is_not_invariant_and_has_the_paper_s_size():
    plain, x = Z2CNN(), torch.rand(2, 1, 28, 28)
    assert not torch.allclose(plain(x), plain(x.rot90(1, (2, 3))), atol=0.01)
    sizes = [sum(p.numel() for p in net.parameters()) for net in (plain, P4CNN())]
    assert sizes == pytest.approx([21_600, 24_600], abs=50)


@pytest.fixture
def x():
    return torch.rand(2, 3, 9, 8)


@pytest.fixture
def net():
    return disturbed(every_layer()).float().eval()


def test_one_state_dict_in_both_modes(net, x):
    in_eval = copy.deepcopy(net.state_dict())
    torch.testing.assert_close(net.train().state_dict(), in_eval)
    for training in (True, False):
        other = every_layer().train(training)
        other.load_state_dict(in_eval)
        assert torch.equal(other.eval()(x), net.eval()(x))


def test_filters_are_never_stale(net, x):
    average = swa_utils.AveragedModel(net).eval()
    before = average(x)
    average.update_parameters(net)
    for parameter in net.parameters():
        parameter.data *= 3
    average.update_parameters(net)
    for parameter in net.parameters():
        parameter.data *= 2 / 3
    torch.testing.assert_close(average(x), net(x))
    assert not torch.allclose(average(x), before, atol=0.01)
    swa_utils.update_bn([x], net)
    assert net[1].num_batches_tracked == 1


def test_safetensors_and_torch_save(net, x):
    stream = io.BytesIO()
    torch.save(net.state_dict(), stream)
    stream.seek(0)
    through = safetensors.torch.load(safetensors.torch.save(net.state_dict()))
    for state in (through, torch.load(stream, weights_only=True)):
        other = every_layer().eval()
        other.load_state_dict(state)
        assert torch.equal(other(x), net(x))
    safetensors.torch.save(net.export().state_dict())


def test_torch_export(net, x):
    batch = {0: torch.export.Dim("batch", min=2)}
    program = torch.export.export(net, (x,), dynamic_shapes=(batch,)).module()
    more = torch.rand(5, 3, 9, 8)
    torch.testing.assert_close(program(more), net(more))


def test_full_graph_compile_in_training(x):
    net = every_layer()
    net[11].p = 0
    twin = copy.deepcopy(net)
    torch.compiler.reset()
    for model in (torch.compile(net, fullgraph=True, backend="eager"), twin):
        model(x).square().sum().backward()
    torch.testing.assert_close(net.state_dict(), twin.state_dict())
    grads = ([p.grad for p in model.parameters()] for model in (net, twin))
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-4)


def test_dtypes_are_independent_and_casts_lose_no_symmetry(x):
    first, second = (SteerableResNet("C(8)", depth=8, width=2).eval() for _ in range(2))
    before = second(x)
    assert defect(first.bfloat16().double(), x.double()) < 1e-12
    assert torch.equal(second(x), before)


def test_pure_bfloat16(net, x):
    expected = net(x)
    found = net.bfloat16()(x.bfloat16())
    assert found.dtype == torch.bfloat16
    assert (found - expected).norm() < 0.05 * expected.norm()
    net.train()(x.bfloat16()).sum().backward()
    assert all(p.grad.isfinite().all() for p in net.parameters())


def test_per_sample_gradients(net, x):
    gradient = torch.func.grad(lambda image: net(image[None]).sum())
    torch.testing.assert_close(torch.vmap(gradient)(x)[1], gradient(x[1]))
