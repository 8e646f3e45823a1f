"""Measuring one example: the size of each output, and its error under each element."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.auditor.runner.dispatch import Operation, Watch, intercepting, tensors_in
from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.model import ModelRunner, Setting
from equipact.auditor.runner.outputs import Outputs, move_outputs, residuals
from equipact.auditor.runner.tensors import ULPS, finite, random_stream
from equipact.auditor.verdicts.nearby import NEAR, Direction, jitter, redraw
from equipact.errors import ModelError
from equipact.groups import Element, Factor, Probe
from equipact.laws.arrays import (
    EPS32,
    epsilon,
    is_real,
    norm,
)
from equipact.utils.equivariance_error import equivariance_error

_ALWAYS_ROUNDING = 1e-12  # of an output's size: what a long float64 computation can lose
_FARTHER = 6 * NEAR  # for an output that is flat nearby, as behind a ReLU or a cutoff
_FAR_STEPS = (1, 2, 3, 5, 8, 13)  # in spacings, until a class or count changes
_HALVINGS = 7  # these place a decision boundary to 1% of the step
_FEW_ENTRIES = 4  # so few numbers can respond weakly to one direction by chance
_MANY_ENTRIES = 64  # more classes or counts than this do not all agree by chance
_REPEATS = 32  # a model that draws may still repeat an output, as with rare dropout
_SUM_ORDER_ULPS, _MAX_SUM_ORDER = 100, 0.02  # parallel sums differ in their last bits
_CLEAR_CHANGE = 16  # times the last bits: above the rounding of a sum in another order
_UNNAMED = Factor("combined")


@dataclass(frozen=True)
class OutputError:
    """One output's error: its norm, its largest entry, the size it is judged against, and the
    error that storing the output can cause."""

    norm: float
    largest: float
    size: float
    storage: float
    reshaped: bool = False
    compared: bool = True

    @property
    def defect(self) -> float:
        return self.relative(self.norm)

    def relative(self, error: float) -> float:
        """Where the output has no size at all, any error is all of it."""
        return error / (self.size or error or 1.0)


@dataclass(frozen=True, eq=False)
class Trial:
    factor: Factor
    element: Element
    errors: dict[str, OutputError]
    moves_input: bool


class Baseline:
    """The model's behaviour around one example, in one setting."""

    def __init__(
        self,
        runner: ModelRunner,
        inputs: Inputs,
        setting: Setting,
        disc: tuple[int, float] | None = None,
    ) -> None:
        self.runner, self.setting, self.disc = runner, setting, disc
        self.inputs = inputs.in_float64() if setting.double else inputs
        self.group = inputs.contract.group
        self.base = self.call(self.inputs, "the example")
        self.own = {name: output.size(self.group) for name, output in self.base.items()}
        self.eps = {name: output.eps for name, output in self.base.items()}
        self.near = jitter(self.inputs, NEAR, self.rng("nearby"))
        self.change = self._change(self.near, find_precision=True)
        for step in (NEAR, _FARTHER):
            if any(self._needs_another_look(name, step) for name in self.base):
                again = self._change(jitter(self.inputs, step, self.rng(f"nearby {step}")))
                self.change = {n: max(c, again[n] * NEAR / step) for n, c in self.change.items()}
        # A lone invariant number has no size but its response to the input.
        self.size = {
            name: max(own, self.change[name]) if own else self.change[name] / NEAR
            for name, own in self.own.items()
        }
        for name, size in self.size.items():
            if not self.responds(name):
                self.size[name] = max(size, norm(self.base[name].value))

    def rng(self, purpose: str) -> np.random.Generator:
        return random_stream(self.runner.seed, purpose)

    def call(self, inputs: Inputs, occasion: str, watch: Watch | None = None) -> Outputs:
        return self.runner.call(inputs, self.setting, occasion, watch)

    def run(self, probes: Iterable[Probe]) -> list[Trial]:
        return [self.trial(probe.element, probe.factor) for probe in probes]

    def trial(self, g: Element, factor: Factor = _UNNAMED, watch: Watch | None = None) -> Trial:
        moved = self.inputs.moved(g)
        found = self.call(moved, f"the example after a {g.describe()}", watch)
        errors = self.compare(
            self.expected(g), _comparable(self.base, found), stretched=stretches(g)
        )
        return Trial(factor, g, errors, moved.differs_from(self.inputs))

    def expected(
        self, g: Element, outputs: Outputs | None = None, inputs: Inputs | None = None
    ) -> Outputs:
        outputs, inputs = outputs or self.base, inputs or self.inputs
        moved = move_outputs(outputs, replace(g, group=self.group))
        for name, output in moved.items() if inputs.moving else ():
            value = inputs.in_moving_rows(output.law, output.value, outputs[name].value)
            moved[name] = replace(output, value=value)
        return moved

    def residuals_at(
        self, inputs: Inputs, g: Element, watch: Watch | None = None
    ) -> dict[str, Tensor | None]:
        """`f(g·x) - g·f(x)` for another input x."""
        before = self.call(inputs, "an input near the example", watch)
        after = self.call(inputs.moved(g), f"a nearby input after a {g.describe()}", watch)
        errors = residuals(self.expected(g, before), _comparable(before, after), self.disc)
        return {name: errors.get(name) for name in self.base}

    def compare(
        self, expected: Outputs, found: Outputs, stretched: bool = False
    ) -> dict[str, OutputError]:
        errors = {}
        for name, residual in residuals(expected, found, self.disc).items():
            size = self.size[name]
            if stretched and self.own[name]:
                size *= max(1.0, expected[name].size(self.group) / self.own[name])
            storage = ULPS * self.eps[name] * norm(expected[name].value)
            storage += _ALWAYS_ROUNDING * size
            if residual is None:
                errors[name] = OutputError(size or 1.0, math.inf, size or 1.0, 0.0, reshaped=True)
            else:
                largest = float(residual.abs().max()) if residual.numel() else 0.0
                errors[name] = OutputError(
                    float(equivariance_error(residual)),
                    largest,
                    size,
                    storage,
                    compared=bool(residual.numel()),
                )
        return errors

    def is_finite(self, name: str) -> bool:
        return bool(torch.isfinite(self.base[name].value).all())

    def responds(self, name: str) -> bool:
        """Whether nearby inputs change this output by more than its last bits."""
        return self.change[name] > self.last_bits(name)

    def can_fail(self, name: str, factor: Factor) -> bool:
        """Whether the output depends on the input at all, so that a pass means something."""
        if self.responds(name):
            return True
        whole = not is_real(self.base[name].value)
        if whole and self._far_change[name]:
            return True
        geometry = Direction(self.inputs, self.rng("any")).lines
        return (factor.kind == "permutation" or not geometry) and self._redrawn_change[name]

    def driven_by_scalars_alone(self) -> list[str]:
        """The outputs that respond to the scalar inputs, and to none that the group rotates."""
        direction = Direction(self.inputs, self.rng("geometry"))
        scalars = {leaf.path for leaf in self.inputs.arrays if leaf.law.traits.invariant}
        geometry = {path: line for path, line in direction.lines.items() if path not in scalars}
        if len(geometry) in (0, len(direction.lines)):
            return []
        direction.lines = geometry
        idle = [name for name in self.base if self.eps[name] and self.responds(name)]
        for step in (NEAR, _FARTHER):
            change = self._change(direction.step(step)) if idle else {}
            idle = [name for name in idle if change[name] <= self.last_bits(name)]
        return idle

    def is_discrete_choice(self, name: str) -> bool:
        """Whether this is a class or count that a faulty model often leaves as it is."""
        few = self.base[name].value.numel() <= _MANY_ENTRIES
        return not self.eps[name] and (few or not self.responds(name))

    def around_a_decision(self, name: str) -> list[Inputs]:
        """An input on each side of where a class or count changes. There a small fault shows."""
        if not self.is_discrete_choice(name):
            return []
        for step in _FAR_STEPS:
            direction = Direction(self.inputs, self.rng(f"far {step}"))
            if direction.lines and self._change(direction.step(step))[name]:
                low, width = 0.0, float(step)
                for _ in range(_HALVINGS):
                    width /= 2
                    low += 0 if self._change(direction.step(low + width))[name] else width
                # One width further out, so that rounding cannot cross the line.
                return [direction.step(low - width), direction.step(low + 2 * width)]
        return []

    @cached_property
    def working_eps(self) -> float:
        """The spacing of the coarsest numbers inside the model, whatever it returns them as."""
        spacings = list(self.eps.values())

        def note_precision(op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            spacings.extend(map(epsilon, tensors_in(args)))
            return op.run(*args, **kwargs)

        with suppress(ModelError):
            self.call(self.inputs, "the example", intercepting(note_precision))
        return max(spacings)

    @cached_property
    def random(self) -> set[str]:
        """The outputs that differ between two calls on the same input."""
        found = set()
        for _ in range(_REPEATS if self.runner.draws_random_numbers else 1):
            for name, error in self.compare(
                self.base, self.call(self.inputs, "a second call")
            ).items():
                if error.norm > error.storage and not self._is_order_of_sums(name, error):
                    found.add(name)
            if found:
                break
        return found

    @cached_property
    def _far_change(self) -> dict[str, bool]:
        return self._any_change(
            jitter(self.inputs, step, self.rng(f"far {step}")) for step in _FAR_STEPS
        )

    @cached_property
    def _redrawn_change(self) -> dict[str, bool]:
        return self._any_change(redraw(self.inputs, self.rng(f"redraw {i}")) for i in range(4))

    def _is_order_of_sums(self, name: str, error: OutputError) -> bool:
        if not self.eps[name]:
            return False
        share = min(_SUM_ORDER_ULPS * max(self.eps[name], EPS32), _MAX_SUM_ORDER)
        if error.norm > error.storage + share * error.size and not self.runner.draws_random_numbers:
            share = max(share, min(_SUM_ORDER_ULPS * self.working_eps, _MAX_SUM_ORDER))
        return error.norm <= error.storage + share * error.size

    def _any_change(self, others: Iterable[Inputs]) -> dict[str, bool]:
        changes = [self._change(other) for other in others]
        return {
            name: any(c[name] > _CLEAR_CHANGE * ULPS * r.eps * norm(r.value) for c in changes)
            for name, r in self.base.items()
        }

    def last_bits(self, name: str) -> float:
        return ULPS * self.eps[name] * norm(self.base[name].value)

    def _needs_another_look(self, name: str, step: float) -> bool:
        few = self.base[name].value.numel() < _FEW_ENTRIES
        return not self.responds(name) or (few and step == NEAR)

    def _change(self, other: Inputs, find_precision: bool = False) -> dict[str, float]:
        try:
            found = self.call(other, "an input near the example")
        except ModelError:  # our input, not the user's: it may be outside the model's domain
            return dict.fromkeys(self.base, 0.0)
        change = {}
        for name, error in residuals(self.base, found, self.disc).items():
            change[name] = self.own[name] if error is None else norm(finite(error))
            if find_precision and name in found and _holds_float32(found[name].value):
                self.eps[name] = max(self.eps[name], EPS32)
        return change


def _comparable(before: Outputs, after: Outputs) -> Outputs:
    """With more outputs than before, none of them is known to be the one that it was."""
    return after if after.keys() <= before.keys() else {}


def _holds_float32(value: Tensor) -> bool:
    """A calculator may compute in float32 and hand the result over as float64."""
    if not value.is_floating_point() or not torch.equal(value, value.float().double()):
        return False
    return not torch.equal(value, value.round())


def stretches(g: Element) -> bool:
    """Whether the element changes lengths."""
    rigid = g.matrix is None or np.allclose(g.matrix @ g.matrix.T, np.eye(len(g.matrix)))
    return g.scale != 1 or not rigid
