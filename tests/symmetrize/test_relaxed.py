import math

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import equipact as eq
from tests.symmetrize.clouds import CLOUDS, Plain, orthogonal

CONTRACT = eq.Contract("E(3)", "point[atom]", ("scalar", "vector[atom]", "tensor(2)"))
X = CLOUDS["generic"]


def test_the_weight_runs_from_the_average_to_the_model():
    network = Plain(6)
    assert_close(eq.Relaxed(network, CONTRACT, weight=1)(X), network(X))
    strict = eq.Relaxed(network, CONTRACT, weight=0)
    assert_close(strict(X), eq.FrameAverage(network, CONTRACT)(X))
    assert (strict.bound, eq.Relaxed(network, CONTRACT, weight=0.01).bound) == (0, math.inf)


@pytest.mark.parametrize("own_residual", [False, True])
def test_no_inflation_of_the_model_passes_the_bound(own_residual):
    network, matrix = Plain(6), orthogonal(0)
    network.mlp[2].weight.data *= 1000
    if own_residual:
        strict = eq.FrameAverage(Plain(6), CONTRACT)
        model = eq.Relaxed(strict, CONTRACT, weight=0.5, cap=0.1, residual=network)
    else:
        model = eq.Relaxed(network, CONTRACT, weight=0.5, cap=0.1)
    defects = []
    for x in torch.randn(10, 6, 3, dtype=torch.float64):
        (a, b, c), (p, q, r) = model(x), model(x @ matrix.T)
        defects += [abs(p - a), *(q - b @ matrix.T).norm(dim=1), (r - matrix @ c @ matrix.T).norm()]
    assert model.bound == 0.1
    assert max(defects).item() == pytest.approx(0.1, rel=1e-9)


def test_each_pixel_of_a_flow_is_capped_and_a_sampled_average_promises_nothing():
    network = nn.Conv2d(1, 2, 3, padding=1)
    flow = eq.Contract("C(4)", "image", "image(vector)")
    images = 100 * torch.randn(2, 1, 5, 5)
    free = eq.Relaxed(network, flow, weight=1, cap=0.5)(images)
    lengths = (free - eq.GroupAverage(network, flow)(images)).norm(dim=1)
    assert_close(lengths, torch.full_like(lengths, 0.5), atol=1e-4, rtol=0)
    assert eq.Relaxed(network, eq.Contract("C(8)", "image", "scalar"), cap=1).bound == math.inf


def test_a_residual_beside_a_sampled_average_promises_nothing():
    sampled = eq.GroupAverage(Plain(6), CONTRACT, samples=2)
    assert eq.Relaxed(sampled, CONTRACT, cap=1, residual=Plain(6)).bound == math.inf


def test_a_lone_number_keeps_its_precision():
    model = eq.Relaxed(lambda v: v[0], eq.Contract("C(4)", "vector", "scalar"), weight=0.5)
    assert_close(model(torch.ones(2)), torch.tensor(0.5))


def test_a_schedule_and_a_learnt_weight_survive_saving(tmp_path):
    def build():
        return eq.Relaxed(Plain(6), CONTRACT, weight=lambda step: 0.5**step, cap=1.0)

    model, twin = build(), build()
    model.step()
    model.step()
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    twin.load_state_dict(load_file(tmp_path / "weights.safetensors"))
    assert twin.bound == 0.5
    assert_close(twin(X), model(X))
    learnt = eq.Relaxed(Plain(6), CONTRACT, cap=1.0)
    learnt(X)[0].backward()
    assert learnt.relaxation.raw.grad != 0


@pytest.mark.parametrize("cap", [None, 0.3])
def test_a_linear_layer_reaches_its_bound_and_no_more(cap):
    layer = eq.RelaxedLayer(eq.nn.TypedLinear("O(2)", "vector", "vector"), weight=0.5, cap=cap)
    layer.free.data = torch.diag(torch.tensor([4.0, -4.0]))
    x, turn = torch.tensor([0.6, 0.8]), torch.tensor([[0.0, -1], [1, 0]])
    assert (layer(turn @ x) - turn @ layer(x)).norm().item() == pytest.approx(layer.bound)
    assert layer.bound == pytest.approx(cap or 4)


@pytest.mark.parametrize(("size", "stride"), [(9, 1), (8, 2)])
def test_a_convolution_starts_strict_and_stays_within_its_bound(size, stride):
    strict = eq.nn.GroupConv2d("C(4)", "scalar", "vector", 3, stride=stride)
    layer, images = eq.RelaxedLayer(strict, weight=1.0, cap=0.2), torch.ones(1, 1, size, size)
    assert_close(layer(images), strict(images))
    layer(images).sum().backward()
    layer.free.data += layer.free.grad
    right, down = layer(images).rot90(2, (-2, -1)).unbind(1)
    defect = (layer(images) + torch.stack([right, down], 1)).norm() / images.norm()
    assert 0.3 * layer.bound < defect <= layer.bound == pytest.approx(0.4)


def test_what_has_no_bound_is_refused():
    with pytest.raises(eq.ContractError, match="changes the length of voigt"):
        eq.Relaxed(Plain(6), eq.Contract("E(3)", "point[atom]", "voigt"), cap=1.0)
    with pytest.raises(eq.InputError, match="from 0 to 1"):
        eq.Relaxed(Plain(6), CONTRACT, weight=1.5)
    with pytest.raises(eq.InputError, match="cap must be a positive"):
        eq.Relaxed(Plain(6), CONTRACT, cap=-1)
    with pytest.raises(eq.ContractError, match=r"use eq\.Relaxed"):
        eq.RelaxedLayer(nn.Linear(2, 2))


def test_a_cap_leaves_the_second_derivatives_of_a_zero_free_path():
    contract = eq.Contract("O(3)", "vector[atom]", "vector[atom]")
    layer = eq.RelaxedLayer(eq.nn.TypedLinear("O(3)", "vector", "vector"), cap=1.0).double()

    def relaxed(w):
        return eq.Relaxed(lambda v: v, contract, weight=0.5, cap=0.1, residual=lambda v: v @ w)(X)

    def relaxed_layer(w):
        return torch.func.functional_call(layer, {"free": w}, (X,))

    for function in (relaxed, relaxed_layer):
        for w in (torch.zeros(3, 3), torch.randn(3, 3)):
            assert torch.autograd.gradgradcheck(function, w.double().requires_grad_())
