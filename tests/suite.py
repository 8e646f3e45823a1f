"""What every layer and model must pass. Subclass `ModelSuite` and give it a `case` fixture:

class TestMine(ModelSuite):
    @pytest.fixture(params=CASES, ids=str)
    def case(self, request):
        return request.param
"""

import copy
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import equipact as eq


@dataclass(frozen=True)
class Case:
    """`example()` gives float32 arguments in the shape of the contract's inputs."""

    name: str
    build: Callable[[], nn.Module]
    example: Callable[[], object]
    compiles: bool = False  # Tracing takes seconds, so ask for it once for each code path.
    bf16_error: float = 0.1

    def __str__(self):
        return self.name


def call(model, example):
    if isinstance(example, dict):
        return model(**example)
    return model(*example) if isinstance(example, tuple) else model(example)


def flat(values):
    return torch.cat([leaf.flatten() for leaf in tree_leaves(values) if leaf.is_floating_point()])


def on_floats(function, values):
    return tree_map_only(Tensor, lambda t: function(t) if t.is_floating_point() else t, values)


def perturb(model, size=0.2):
    """Move every weight, since zero biases and tiny last layers hide faults."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += size * torch.randn_like(parameter)
    return model


def _moved(tensor, step, rng):
    return tensor + step * torch.randn(tensor.shape, generator=rng, dtype=tensor.dtype)


def assert_holds(model, example, name="model"):
    report = eq.audit(model, model.contract, example, trials=1, explain=False)
    assert report.verdict == "holds", f"{name}:\n{report}"


class ModelSuite:
    @pytest.fixture
    def model(self, case):
        return perturb(case.build()).eval()

    @pytest.fixture
    def example(self, case):
        return case.example()

    def public_arguments(self, layer, args, kwargs):
        """What a user would pass, for the arguments that a model hands to one of its layers."""
        return layer.contract.bind(layer, args, kwargs)

    @pytest.mark.parametrize("weights", ["fresh", "perturbed"])
    def test_the_model_and_each_layer_keep_their_contracts(self, case, example, weights):
        model = case.build().double().eval()
        model = perturb(model) if weights == "perturbed" else model
        example = on_floats(Tensor.double, example)
        calls = {}

        def record(layer, args, kwargs):
            calls[layer] = self.public_arguments(layer, args, kwargs)

        names = {m: name for name, m in model.named_modules() if name and hasattr(m, "contract")}
        hooks = [layer.register_forward_pre_hook(record, with_kwargs=True) for layer in names]
        with torch.no_grad():
            call(model, example)
        for hook in hooks:
            hook.remove()
        assert_holds(model, example)
        for layer, arguments in calls.items():
            assert_holds(layer, on_floats(Tensor.detach, arguments), names[layer])

    def test_first_and_second_derivatives(self, model, example):
        model, example = model.double(), on_floats(Tensor.double, example)
        start = (example, {name: p.detach() for name, p in model.named_parameters()})
        readout = torch.randn(2, len(flat(call(model, example))), dtype=torch.float64)

        def along_random_lines(steps):
            """One line through the inputs and one through the weights: any wrong entry shows."""
            rng = torch.Generator().manual_seed(0)
            inputs, weights = (
                on_floats(partial(_moved, step=step, rng=rng), values)
                for step, values in zip(steps.unbind(), start, strict=True)
            )
            args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs, None)
            return readout @ flat(torch.func.functional_call(model, weights, args, kwargs))

        steps = torch.zeros(2, dtype=torch.float64, requires_grad=True)
        assert torch.autograd.gradcheck(along_random_lines, steps, atol=1e-6, rtol=1e-5)
        assert torch.autograd.gradgradcheck(along_random_lines, steps, atol=1e-5, rtol=1e-4)

    def test_inputs_are_not_edited(self, model, example):
        before = copy.deepcopy(example)
        flat(call(model, example)).sum().backward()
        with torch.no_grad():
            call(model, example)
        torch.testing.assert_close(example, before, rtol=0, atol=0)

    def test_every_weight_is_trained(self, model, example):
        flat(call(model.train(), example)).square().sum().backward()
        assert [name for name, p in model.named_parameters() if p.grad is None] == []
        assert flat([p.grad for p in model.parameters()]).isfinite().all()

    def test_copies_agree(self, case, model, example):
        expected = call(model, example)
        loaded = case.build().eval()
        call(loaded, example)  # Whatever it caches must not outlive the old weights.
        loaded.load_state_dict(model.state_dict())
        for twin in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            torch.testing.assert_close(call(twin, example), expected, rtol=0, atol=0)

    def test_float64(self, model, example):
        single = flat(call(model, example))
        double = flat(call(model.double(), on_floats(Tensor.double, example)))
        assert double.dtype == torch.float64
        assert (single - double).norm() < 1e-4 * double.norm()

    def test_bfloat16_autocast(self, case, model, example):
        expected = flat(call(model, example))
        with torch.autocast("cpu", torch.bfloat16):
            found = flat(call(model, example))
        found.float().square().sum().backward()
        assert (found - expected).norm() < case.bf16_error * expected.norm()
        assert flat([p.grad for p in model.parameters()]).isfinite().all()

    def test_compile(self, case, model, example):
        if not case.compiles:
            pytest.skip("another case compiles this code")
        torch.compiler.reset()
        compiled = torch.compile(model, backend="eager")
        torch.testing.assert_close(call(compiled, example), call(model, example))
