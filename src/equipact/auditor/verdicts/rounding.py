"""How much error rounding explains. No fixed threshold works, so it is measured."""

from __future__ import annotations

import statistics
from itertools import pairwise

import torch

from equipact.auditor.runner.dispatch import intercepting
from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.outputs import residuals
from equipact.auditor.verdicts.baseline import Baseline, Trial, stretches
from equipact.auditor.verdicts.constants import rerounding
from equipact.auditor.verdicts.nearby import Direction, dither, jitter
from equipact.errors import ModelError
from equipact.groups import Element, Factor
from equipact.laws.arrays import (
    EPS32,
    norm,
)

_MARGIN = 20  # times the measured noise: the worst of many trials, against a median of eight
_POINTS = 10  # on a line, for eight second differences
_STEPS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2)  # in spacings; a coarsely rounded output needs the longer
_TIE_BREAKING_STEP = 1e-3  # in spacings: above float32's rounding, and too small to hide a fault
_VANISHED = 0.01  # of the error; a real fault changes by about the step itself
_REROUNDING_STEP = 0.02  # in spacings: it changes the last bits even of bfloat16
_SAME_ERROR = 0.3  # independent rounding errors differ by 1.4 times their size
_FEW_ENTRIES = 8  # so few numbers can agree by chance, so they are compared three times
_CONSTANTS_LIMIT = 1e-4  # the largest defect that float32 constants leave in a float64 run
_CUSP_LIMIT = 1e-6  # the square root of float64's rounding, with a margin
_ZERO = 1e-9  # noise below this is float64's rounding of terms that cancel
_CEILING_ULPS, _CEILING_SIZES = 100, 10  # rounding grows with depth, and with hidden terms' size


class Rounding:
    """The experiments run only for an error that needs them, and each runs once."""

    def __init__(self, baseline: Baseline) -> None:
        self.baseline = baseline
        self._noise: dict[Element | None, dict[str, float]] = {}
        self._constants: dict[Factor, dict[str, float]] = {}
        self._jittered: dict[Element, dict[str, float]] = {}

    def floor(self, name: str, trial: Trial) -> float:
        """The error that rounding can cause, as far as had to be measured to cover this trial's."""
        error, g = trial.errors[name], trial.element
        floor = error.storage
        if error.norm <= floor or error.reshaped or not self.baseline.eps[name]:
            return floor
        floor += self.noise(name)
        if error.norm > floor and (g.translation is not None or stretches(g)):
            floor += self.noise(name, g)
        limit = _CONSTANTS_LIMIT * self._constants_eps / EPS32
        if error.norm > floor and error.defect < limit and self.baseline.setting.double:
            floor += self._from_constants(trial)[name]
        # At a cusp, such as the length of a zero vector, rounding grows to its square root.
        if floor < error.norm < _CUSP_LIMIT * error.size and self.vanishes_with_jitter(name, trial):
            return error.norm
        return floor

    def explains(self, name: str, trial: Trial) -> bool:
        return trial.errors[name].norm <= min(self.floor(name, trial), self.ceiling(name, trial))

    def ceiling(self, name: str, trial: Trial) -> float:
        """More noise than this is not rounding, but a model that jumps."""
        return trial.errors[name].storage + self._ceiling(name, self.baseline.inputs, trial.element)

    def noise(self, name: str, g: Element | None = None) -> float:
        """The output's own scatter near the example, or near its image under g, with a margin."""
        if g not in self._noise:
            near = self.baseline.near if g is None else self.baseline.near.moved(g)
            try:
                self._noise[g] = self._scatter(near)
            except ModelError:
                self._noise[g] = {}
        return _MARGIN * self._noise[g].get(name, 0.0)

    def is_noise(self, name: str) -> bool:
        """Whether the output is zero but for rounding, as the force on a lone atom is."""
        return 0 < norm(self.baseline.base[name].value) < self.noise(name) < _ZERO

    def vanishes_with_jitter(self, name: str, trial: Trial) -> bool:
        """Whether the error vanishes once the input is moved a little off its special position."""
        g, baseline = trial.element, self.baseline
        if g not in self._jittered:
            direction = Direction(baseline.inputs, baseline.rng("ties"), codes_too=True)
            try:
                errors = baseline.residuals_at(direction.step(_TIE_BREAKING_STEP), g)
            except ModelError:
                errors = {}
            self._jittered[g] = {n: norm(e) for n, e in errors.items() if e is not None}
        error = trial.errors[name].norm
        return self._jittered[g].get(name, error) < _VANISHED * error

    def persists(self, name: str, trial: Trial) -> bool:
        """Whether nearby inputs have nearly the same error. Rounding would be drawn afresh."""
        g, baseline = trial.element, self.baseline
        try:
            error = baseline.residuals_at(baseline.inputs, g)[name]
            for turn in range(1 if baseline.base[name].value.numel() > _FEW_ENTRIES else 3):
                near = jitter(baseline.inputs, _REROUNDING_STEP, baseline.rng(f"persists {turn}"))
                other = baseline.residuals_at(near, g)[name]
                if error is None or other is None or error.shape != other.shape:
                    return False
                # The very same error means that the step itself was rounded away.
                if not 0 < norm(other - error) < _SAME_ERROR * norm(error):
                    return False
        except ModelError:
            return False
        return True

    @property
    def _constants_eps(self) -> float:
        return torch.finfo(self.baseline.runner.weights.coarsest_dtype).eps

    def _ceiling(self, name: str, inputs: Inputs, g: Element) -> float:
        baseline = self.baseline
        reach = 0.0
        if inputs.points is not None:
            far = float(inputs.points.abs().max())
            far += 0.0 if g.translation is None else float(abs(g.translation).max())
            reach = far / inputs.spacing
        magnitude = norm(baseline.base[name].value) + baseline.size[name] * (_CEILING_SIZES + reach)
        return _CEILING_ULPS * max(baseline.eps[name], EPS32) * magnitude

    def _scatter(self, centre: Inputs) -> dict[str, float]:
        """Second differences along a line so short that the smooth part cancels.

        Their median ignores a single jump. An output that does not move at all is coarsely
        rounded: the line then grows until it shows the smallest step that the output takes.
        """
        baseline = self.baseline
        direction = Direction(centre, baseline.rng("noise"))
        found: dict[str, float] = {}
        steps = self._steps(centre)
        for step in steps:
            line = [
                baseline.call(direction.step(i * step), "a nearby input") for i in range(_POINTS)
            ]
            slopes = [residuals(a, b, baseline.disc) for a, b in pairwise(line)]
            for name in baseline.base.keys() - found.keys():
                rises = [rise for slope in slopes if (rise := slope.get(name)) is not None]
                bends = [norm(b - a) for a, b in pairwise(rises) if a.shape == b.shape]
                moves = [size for size in map(norm, rises) if size > 0]
                if not bends or not baseline.eps[name] or not baseline.responds(name):
                    found[name] = 0.0
                elif len(moves) > len(rises) // 2 and step == steps[0]:
                    found[name] = statistics.median(bends) or statistics.mean(bends)
                elif moves:
                    quantum, coarser = min(min(moves), max(bends)), baseline.working_eps / EPS32
                    is_rounding = quantum < self._ceiling(name, centre, Element()) * max(1, coarser)
                    found[name] = quantum / 4 if is_rounding else 0.0
            if len(found) == len(baseline.base):
                break
        return {name: noise for name, noise in found.items() if noise < float("inf")}

    def _steps(self, centre: Inputs) -> list[float]:
        """Far from the origin, a step that rounding swallows would show too little noise."""
        shortest = _STEPS[0]
        if centre.points is not None:
            eps = min(max(self.baseline.eps.values()), EPS32)
            resolved = eps * float(centre.points.norm(dim=1).min()) / centre.spacing
            shortest = min(max(shortest, resolved), _STEPS[-1])
        return [shortest, *(step for step in _STEPS if step > shortest)]

    def _from_constants(self, trial: Trial) -> dict[str, float]:
        baseline = self.baseline
        if trial.factor not in self._constants:
            changes = self._constants[trial.factor] = dict.fromkeys(baseline.base, 0.0)
            # An example cast up from float32 would pass for a constant.
            inputs = dither(baseline.inputs, baseline.rng("constants"))
            try:
                plain = baseline.residuals_at(inputs, trial.element)
                for salt in range(2):
                    watch = intercepting(
                        rerounding(salt, self.baseline.runner.weights.coarsest_dtype)
                    )
                    for name, error in baseline.residuals_at(inputs, trial.element, watch).items():
                        before = plain[name]
                        if error is not None and before is not None and error.shape == before.shape:
                            changes[name] = max(changes[name], _MARGIN / 2 * norm(error - before))
            except ModelError:
                pass
        return self._constants[trial.factor]
