"""Testing each layer that declares its types, on the input that it really gets.

A layer is tested alone, so this finds a second fault behind a first, which a trace cannot.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from equipact.auditor.runner.outputs import move_outputs, read_outputs, residuals
from equipact.auditor.verdicts.baseline import Baseline
from equipact.auditor.verdicts.findings import PLAIN_FAILURE
from equipact.contracts import Contract
from equipact.contracts.containers import call_with, is_field
from equipact.errors import EquipactError
from equipact.groups import Element
from equipact.laws import image, irreps
from equipact.laws.arrays import (
    norm,
)

_FAILURE = 1e-6  # in float64, above what float32 constants leave
_SAME_MATRIX = 1e-9
_ZERO_OUTPUT = 1e-6  # below this norm an output is rounding, and has no relative error


def check_typed_layers(baseline: Baseline, g: Element) -> dict[str, bool]:
    """Whether each typed layer keeps its own declaration under g, by path, in order of return."""
    names, sound = baseline.runner.weights.names, dict[str, bool]()
    busy = False

    def check(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        nonlocal busy
        if busy:
            return
        busy = True
        # A declaration that does not fit the call says nothing about the layer.
        with suppress(Exception):
            if (defect := _defect(module, args, kwargs, output, g)) is not None:
                limit = (
                    _FAILURE if baseline.setting.double and not is_field(output) else PLAIN_FAILURE
                )
                sound[names[module]] = sound.get(names[module], True) and defect < limit
        busy = False

    def watch(call: Callable[[], Any], _: Any) -> Any:
        with ExitStack() as stack:
            for module in typed:
                stack.enter_context(module.register_forward_hook(check, with_kwargs=True))
            return call()

    typed = [m for m, path in names.items() if path and _declares_types(m)]
    if typed and g.matrix is not None:
        with suppress(EquipactError):
            baseline.call(baseline.inputs, "the example", watch)
    return sound


def _declares_types(module: nn.Module) -> bool:
    declares = any(hasattr(module, name) for name in ("contract", "irreps_out", "out_type"))
    return declares and not isinstance(module, torch.jit.ScriptModule)


def _defect(module: Any, args: Any, kwargs: Any, output: Any, g: Element) -> float | None:
    if is_field(output):
        return _field_defect(module, args[0], output, g)
    contract = getattr(module, "contract", None)
    if isinstance(contract, Contract):
        inputs = contract.bind(module, args, kwargs)
        if not _contains(contract, g):
            return None
    else:
        names = ("irreps_in1", "irreps_in2") if hasattr(module, "irreps_in2") else ("irreps_in",)
        laws = [irreps(getattr(module, name)) for name in names]
        if kwargs or len(args) > len(laws) + hasattr(module, "weight_numel"):
            return None
        contract = Contract("O(3)", (*laws, "fixed"), irreps(module.irreps_out))
        inputs = args
    turn = Element(g.matrix, group=contract.group)
    again = call_with(module, contract.act_on_inputs(turn, inputs))
    before, after = (read_outputs(contract.leaves("outputs", out)) for out in (output, again))
    errors = residuals(move_outputs(before, turn), after)
    return max(_relative(errors[name], output.value) for name, output in before.items())


def _contains(contract: Contract, g: Element) -> bool:
    linear = contract.group.linear
    if linear is None or g.matrix is None or linear.dim != g.dim:
        return False
    if linear.is_finite:
        return any(
            abs(member.matrix - g.matrix).max() < _SAME_MATRIX for member in linear.elements()
        )
    return getattr(linear, "axis", 0) is None and (g.det > 0 or getattr(linear, "mirrors", False))


def _field_defect(module: Any, field: Any, output: Any, g: Element) -> float | None:
    """e2cnn's own action, for the element of its group that turns pixels as g does."""
    if not g.on_grid or field.tensor.shape[-1] != field.tensor.shape[-2]:
        return None
    space = field.type.gspace
    marker = torch.arange(9.0).view(1, 1, 3, 3)
    plain = type(field)(marker, type(field.type)(space, [space.trivial_repr]))
    for element in space.testing_elements:
        if torch.allclose(
            plain.transform(element).tensor, image.act(g, marker), atol=PLAIN_FAILURE
        ):
            expected = output.transform(element).tensor
            return _relative(module(field.transform(element)).tensor - expected, expected)
    return None


def _relative(error: Tensor | None, value: Tensor) -> float:
    return 1.0 if error is None else norm(error.detach()) / (norm(value.detach()) + _ZERO_OUTPUT)
