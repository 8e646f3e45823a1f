"""The audit calls the model as its user would, and leaves everything as it was."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import equipact as eq
from tests.auditor.parts import CLOUD, VECTORS, Wired, gated, quick

ROWS = eq.Contract("S(n)", "scalar[n]", "scalar[n]")


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: lambda x: m(x), lambda m: m.forward])
@pytest.mark.parametrize("training", [False, True])
def test_the_model_and_the_generators_are_left_as_they_were(wrap, training):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh().eval())
    model[0].bias.requires_grad_(False)
    rows, before = torch.randn(6, 4), copy.deepcopy(model.state_dict())
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    assert quick(wrap(model), ROWS, rows, training=training).verdict == "holds"
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [layer.training for layer in model] == [True, True, False]
    assert [p.requires_grad for p in model.parameters()] == [True, False, True, True]
    assert torch.equal(states[0], torch.get_rng_state())
    assert (states[1] == np.random.get_state()[1]).all()
    assert states[2] == random.getstate()
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize("trained", [False, True])
def test_a_model_that_calls_backward_keeps_its_gradients(trained):
    layer = nn.Linear(1, 1)

    def forces(pos):
        layer(torch.pdist(pos.requires_grad_())[:, None]).tanh().sum().backward()
        return -pos.grad

    layer.bias.grad = torch.ones(1) if trained else None
    assert quick(forces, eq.Contract("E(3)", "point", "vector"), torch.randn(5, 3)).status == 0
    assert layer.weight.grad is None
    assert layer.bias.grad.tolist() == [1] if trained else layer.bias.grad is None


def test_a_cache_keeps_nothing_of_the_audit():
    model = Wired(lambda m, v: m.cache.setdefault("gain", 2 * m.gain.weight.sum()) * v)
    model.cache, model.gain = {}, nn.Linear(1, 1)
    assert quick(model, VECTORS, torch.randn(4, 3)).verdict == "holds"
    assert model.cache == {}


def test_a_lazy_module_is_left_built():
    model, rows = nn.LazyLinear(4), torch.randn(5, 3)
    assert "perturbed" in quick(model, ROWS, rows).method["weights"]
    assert (model.in_features, model(rows).dtype) == (3, torch.float32)


def test_a_contract_may_be_a_file(tmp_path):
    VECTORS.save(tmp_path / "vectors.toml")
    assert quick(gated, str(tmp_path / "vectors.toml"), torch.randn(4, 3)).verdict == "holds"


def test_a_module_runs_in_eval_mode_unless_asked():
    model, rows = nn.Dropout(0.5), torch.randn(6, 4)
    assert "eval mode" in str(eq.testing.assert_equivariant(model, ROWS, rows))
    assert quick(model, ROWS, rows, training=True).cause == "random"


def test_a_model_may_edit_its_input():
    points = torch.randn(5, 3)
    before = points.clone()
    contract = eq.Contract("E(3)", "point", "vector")
    assert quick(lambda pos: pos.sub_(pos.mean(0)), contract, points).verdict == "holds"
    assert torch.equal(points, before)


def test_writes_into_a_float32_buffer_survive_the_float64_run():
    def leaky(v):
        extra = torch.from_numpy(np.zeros(v.shape, np.float32))
        extra[:, 0].add_(1e-2)
        return v + extra

    assert quick(leaky, VECTORS, torch.randn(5, 3)).verdict == "broken"


def test_forces_by_autograd_work_even_under_no_grad():
    def forces(pos):
        return torch.autograd.grad(torch.pdist(pos).sum(), pos)[0]

    points = torch.randn(5, 3, requires_grad=True)
    with torch.no_grad():
        assert quick(forces, eq.Contract("E(3)", "point", "vector"), points).verdict == "holds"


def test_a_model_may_differentiate_its_own_weights():
    def gradient(m, x):
        return torch.autograd.grad(m.layer(x).square().sum(), m.layer.weight)[0]

    model, contract = (
        Wired(gradient, layer=nn.Linear(3, 2)),
        eq.Contract("S(n)", "scalar[n]", "scalar"),
    )
    assert quick(model, contract, torch.randn(5, 3)).verdict == "holds"


def test_the_users_exception_is_shown_as_theirs_with_the_element():
    def upright_only(v):
        if v[0, 0] < 0.5:
            raise KeyError("upside down")
        return v

    with pytest.raises(
        eq.ModelError, match=r"Your model raised KeyError.*rotation by 90°"
    ) as caught:
        eq.audit(upright_only, VECTORS, torch.eye(3))
    assert isinstance(caught.value.__cause__, KeyError)


@pytest.mark.parametrize(
    ("contract", "example", "options", "message"),
    [
        (eq.Contract("S(atom)", "scalar[atoms]", "scalar"), torch.ones(3), {}, "mean 'atoms'"),
        (eq.Contract("O(3)", "vector", ("scalar", "vector")), torch.ones(3), {}, "same nesting"),
        (eq.Contract("O(3)", "vector", "ignore"), torch.ones(3), {}, "no output to check"),
        (eq.Contract("C(1)", "vector", "vector"), torch.ones(2), {}, "nothing to test"),
        ("potental", torch.ones(3), {}, "Did you mean 'potential'"),
        (VECTORS, [], {}, "empty"),
        (VECTORS, torch.ones(3), {"tolerance": -1}, "0 or more"),
        (VECTORS, torch.ones(3), {"tolerance": {"force": 1}}, "no output 'force'"),
        (VECTORS, torch.ones(3), {"trials": 10**9}, "from 1 to 10,000"),
    ],
)
def test_bad_input_names_the_remedy(contract, example, options, message):
    with pytest.raises(eq.EquipactError, match=message):
        eq.audit(lambda x: 2 * x, contract, example, **options)


def test_the_assertion_fails_with_the_report_unless_the_status_is_zero():
    vectors = torch.randn(4, 3)
    eq.testing.assert_equivariant(gated, VECTORS, vectors)
    with pytest.raises(AssertionError, match=r"(?s)BROKEN.*suspect\s+relu"):
        eq.testing.assert_equivariant(torch.relu, VECTORS, vectors)
    with pytest.raises(AssertionError, match="INCONCLUSIVE"):
        eq.testing.assert_equivariant(torch.zeros_like, VECTORS, vectors)


def test_one_seed_gives_one_report():
    points = torch.randn(5, 3)
    first, again, other = (
        quick(lambda pos: pos.abs().sum(), CLOUD, points, seed=seed).to_dict() for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_cuda():
    vectors = torch.randn(5, 3, device="cuda")
    assert eq.audit(gated, VECTORS, vectors).verdict == "holds"
    assert eq.audit(nn.Linear(3, 3).cuda(), VECTORS, vectors).suspect.op == "addmm"
