"""How much error rounding explains. No fixed threshold works, so it is measured."""

from __future__ import annotations

import statistics
from itertools import pairwise

from equipact.auditor.constants import rerounding
from equipact.auditor.dispatch import intercepting
from equipact.auditor.inputs import Inputs
from equipact.auditor.nearby import Direction, dither, jitter
from equipact.auditor.outputs import residuals
from equipact.auditor.survey import Survey, Trial, stretches
from equipact.auditor.values import EPS32, norm
from equipact.errors import ModelError
from equipact.groups import Element

_MARGIN = 20
_POINTS = 10
_STEPS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2)
_TIE_BREAKING_STEP = 1e-3
_REROUNDING_STEP = 0.02


class Rounding:
    """The experiments run only for an error that needs them, and each runs once."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self._noise: dict[Element | None, dict[str, float]] = {}
        self._constants: dict[str, dict[str, float]] = {}
        self._jittered: dict[Element, dict[str, float]] = {}

    def floor(self, name: str, trial: Trial) -> float:
        """The error that rounding can cause, as far as had to be measured to cover this trial's."""
        gap, g = trial.gaps[name], trial.element
        floor = gap.storage
        if gap.norm <= floor or gap.reshaped or not self.survey.eps[name]:
            return floor
        floor += self.noise(name)
        if gap.norm > floor and (g.translation is not None or stretches(g)):
            floor += self.noise(name, g)
        if gap.norm > floor and gap.defect < 1e-4 and self.survey.setting.double:
            floor += self._from_constants(trial)[name]
        # At a cusp, such as the length of a zero vector, rounding grows to its square root.
        if floor < gap.norm < 1e-6 * gap.size and self.jitter_heals(name, trial):
            return gap.norm
        return floor

    def explains(self, name: str, trial: Trial) -> bool:
        return trial.gaps[name].norm <= min(self.floor(name, trial), self.ceiling(name, trial))

    def ceiling(self, name: str, trial: Trial) -> float:
        """More noise than this is not rounding, but a model that jumps."""
        return trial.gaps[name].storage + self._ceiling(name, self.survey.inputs, trial.element)

    def noise(self, name: str, g: Element | None = None) -> float:
        """The output's own scatter near the example, or near its image under g, with a margin."""
        if g not in self._noise:
            near = self.survey.near if g is None else self.survey.near.moved(g)
            try:
                self._noise[g] = self._scatter(near)
            except ModelError:
                self._noise[g] = {}
        return _MARGIN * self._noise[g].get(name, 0.0)

    def is_noise(self, name: str) -> bool:
        """Whether the output is zero but for rounding, as the force on a lone atom is."""
        return 0 < norm(self.survey.base[name].value) < self.noise(name) < 1e-9

    def jitter_heals(self, name: str, trial: Trial) -> bool:
        """Whether the error vanishes once the input is moved a little off its special position."""
        g, survey = trial.element, self.survey
        if g not in self._jittered:
            direction = Direction(survey.inputs, survey.rng("ties"), codes_too=True)
            try:
                errors = survey.residuals_at(direction.step(_TIE_BREAKING_STEP), g)
            except ModelError:
                errors = {}
            self._jittered[g] = {n: norm(e) for n, e in errors.items() if e is not None}
        gap = trial.gaps[name].norm
        return self._jittered[g].get(name, gap) < 0.01 * gap

    def persists(self, name: str, trial: Trial) -> bool:
        """Whether nearby inputs have nearly the same error. Rounding would be drawn afresh."""
        g, survey = trial.element, self.survey
        try:
            error = survey.residuals_at(survey.inputs, g)[name]
            # A few numbers can agree by luck, so they are asked more often.
            for turn in range(1 if survey.base[name].value.numel() > 8 else 3):
                near = jitter(survey.inputs, _REROUNDING_STEP, survey.rng(f"persists {turn}"))
                other = survey.residuals_at(near, g)[name]
                if error is None or other is None or error.shape != other.shape:
                    return False
                # The very same error means that the step itself was rounded away.
                if not 0 < norm(other - error) < 0.3 * norm(error):
                    return False
        except ModelError:
            return False
        return True

    def _ceiling(self, name: str, inputs: Inputs, g: Element) -> float:
        survey = self.survey
        reach = 0.0
        if inputs.points is not None:
            far = float(inputs.points.abs().max())
            far += 0.0 if g.translation is None else float(abs(g.translation).max())
            reach = far / inputs.spacing
        magnitude = norm(survey.base[name].value) + survey.size[name] * (10 + reach)
        return 100 * max(survey.eps[name], EPS32) * magnitude

    def _scatter(self, centre: Inputs) -> dict[str, float]:
        """Second differences along a line so short that the smooth part cancels.

        Their median ignores a single jump. An output that does not move at all is coarsely
        rounded: the line then grows until it shows the smallest step that the output takes.
        """
        survey = self.survey
        direction = Direction(centre, survey.rng("noise"))
        found: dict[str, float] = {}
        steps = self._steps(centre)
        for step in steps:
            line = [survey.call(direction.step(i * step), "a nearby input") for i in range(_POINTS)]
            slopes = [residuals(a, b, survey.disc) for a, b in pairwise(line)]
            for name in survey.base.keys() - found.keys():
                rises = [rise for slope in slopes if (rise := slope.get(name)) is not None]
                bends = [norm(b - a) for a, b in pairwise(rises) if a.shape == b.shape]
                moves = [size for size in map(norm, rises) if size > 0]
                if not bends or not survey.eps[name] or not survey.responds(name):
                    found[name] = 0.0
                elif len(moves) > len(rises) // 2 and step == steps[0]:
                    found[name] = statistics.median(bends) or statistics.mean(bends)
                elif moves:
                    quantum = min(min(moves), max(bends))
                    is_rounding = quantum < self._ceiling(name, centre, Element())
                    found[name] = quantum / 4 if is_rounding else 0.0
            if len(found) == len(survey.base):
                break
        return {name: noise for name, noise in found.items() if noise < float("inf")}

    def _steps(self, centre: Inputs) -> list[float]:
        """Far from the origin, a step that rounding swallows would show too little noise."""
        shortest = _STEPS[0]
        if centre.points is not None:
            eps = min(max(self.survey.eps.values()), EPS32)
            resolved = eps * float(centre.points.norm(dim=1).min()) / centre.spacing
            shortest = min(max(shortest, resolved), _STEPS[-1])
        return [shortest, *(step for step in _STEPS if step > shortest)]

    def _from_constants(self, trial: Trial) -> dict[str, float]:
        survey = self.survey
        if trial.factor not in self._constants:
            changes = self._constants[trial.factor] = dict.fromkeys(survey.base, 0.0)
            # An example cast up from float32 would pass for a constant.
            inputs = dither(survey.inputs, survey.rng("constants"))
            try:
                plain = survey.residuals_at(inputs, trial.element)
                for salt in range(2):
                    watch = intercepting(rerounding(salt))
                    for name, error in survey.residuals_at(inputs, trial.element, watch).items():
                        before = plain[name]
                        if error is not None and before is not None and error.shape == before.shape:
                            changes[name] = max(changes[name], _MARGIN / 2 * norm(error - before))
            except ModelError:
                pass
        return self._constants[trial.factor]
