"""From measurements to a verdict for each factor and output."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from equipact.auditor.dispatch import Operation, intercepting, tensors_in
from equipact.auditor.nearby import dither
from equipact.auditor.report import SEVERITY, Cause, Verdict
from equipact.auditor.rounding import Rounding
from equipact.auditor.survey import Survey, Trial
from equipact.auditor.tolerance import Tolerance
from equipact.auditor.values import EPS32, EPS64, epsilon
from equipact.errors import ModelError
from equipact.groups import Probe

PLAIN_FAILURE = 1e-3
_BLURRED = 0.05
_Test = TypeVar("_Test", Probe, Trial)


@dataclass(frozen=True)
class Finding:
    """`witness` is the simplest trial that fails. A `vacuous` finding could not have failed."""

    factor: str
    output: str
    verdict: Verdict
    rounding: Rounding
    trials: Sequence[Trial]
    floor: float = 0.0
    witness: Trial | None = None
    cause: Cause | None = None
    reason: str = ""
    note: str = ""
    vacuous: bool = False
    native_defect: float | None = None
    example: int = 0
    nearby: bool = False

    @property
    def cell(self) -> tuple[str, str]:
        return self.factor, self.output

    @property
    def survey(self) -> Survey:
        return self.rounding.survey

    @property
    def defect(self) -> float:
        return _worst(trial.gaps[self.output].defect for trial in self.trials)

    @property
    def largest(self) -> float:
        return _worst(trial.gaps[self.output].largest for trial in self.trials)


def examine(native: Survey, probes: Sequence[Probe]) -> list[Finding]:
    """Run the probes as the user would, then in float64 wherever that leaves doubt."""
    rounding, first = Rounding(native), by_factor(native.run(probes))
    settled = {
        (factor, name): _plain_finding(rounding, name, trials)
        for factor, trials in first.items()
        for name in native.base
    }
    doubtful = {factor for (factor, _), finding in settled.items() if finding is None}
    precise, second = rounding, first
    if doubtful and (setting := native.subject.best_precision(native.inputs)).double:
        precise = Rounding(Survey(native.subject, native.inputs, setting))
        second = by_factor(precise.survey.run(p for p in probes if p.factor in doubtful))
    findings = []
    for (factor, name), finding in settled.items():
        if finding is None:
            finding = judge(precise, name, second[factor])
            if precise is not rounding:
                finding = _with_native_result(finding, rounding, first)
        findings.append(finding)
    return findings


def examine_in_one_setting(survey: Survey, probes: Sequence[Probe]) -> list[Finding]:
    rounding = Rounding(survey)
    grouped = by_factor(survey.run(probes))
    return [judge(rounding, name, trials) for trials in grouped.values() for name in survey.base]


def judge(rounding: Rounding, name: str, trials: Sequence[Trial]) -> Finding:
    survey, factor = rounding.survey, trials[0].factor
    found = Finding(factor, name, "inconclusive", rounding, trials, cause="degenerate")
    if not survey.is_finite(name):
        return replace(found, reason=f"{name} holds NaN or infinity.")
    finite = [trial for trial in trials if math.isfinite(trial.gaps[name].norm)]
    floor, blurred = 0.0, False
    for trial in sorted(finite, key=lambda trial: -trial.gaps[name].norm):
        gap, explained = trial.gaps[name], rounding.floor(name, trial)
        if gap.norm > explained:
            witness = _simplest(finite, trial, rounding, name)
            floor = gap.relative(explained)
            return replace(found, verdict="broken", cause=None, witness=witness, floor=floor)
        floor = max(floor, gap.relative(explained) if gap.size else 0.0)
        blurred = blurred or gap.norm > rounding.ceiling(name, trial)
    found = replace(found, floor=floor)
    if lost := next((trial for trial in trials if trial not in finite), None):
        reason = f"{name} turns to NaN or infinity after a {lost.element.describe()}."
        return replace(found, reason=reason)
    if not survey.can_fail(name, factor):
        state = "constant" if survey.base[name].value.any() else "zero"
        reason = f"{name} is {state} on nearby inputs too, so the test could not fail."
        return replace(found, reason=reason, vacuous=True)
    # Translations move no vector, so they cannot be asked to move an example that has no point.
    excused = factor == "translation" and len(survey.group.factors) > 1
    if not any(trial.moves_input for trial in trials) and not excused:
        reason = f"No {factor} moves the example, so the test could not fail."
        return replace(found, reason=reason, vacuous=True)
    if blurred or floor > _BLURRED:
        if rounding.is_noise(name):
            reason = (
                f"{name} is zero but for rounding, on nearby inputs too, so the test could not "
                "fail. For the forces in a cell of one atom, use a supercell."
            )
            return replace(found, reason=reason, vacuous=True)
        reason = f"The noise in {name} could hide a defect of {floor:.0e}."
        return replace(found, cause="rounding", reason=reason)
    return replace(found, verdict="holds", cause=None)


def worst_of(findings: Iterable[Finding]) -> Finding:
    """A test that could not fail counts only where no other was made."""
    return max(
        findings,
        key=lambda f: (not f.vacuous, SEVERITY.index(f.verdict), _worst([f.defect])),
    )


def within(finding: Finding, tolerance: Tolerance | None) -> Finding:
    """A tolerance turns a failure within it into `approximate`, and the reverse."""
    if tolerance is None or finding.witness is None:
        return finding
    gaps = (trial.gaps[finding.output] for trial in finding.trials)
    beyond = [not tolerance.accepts(gap.defect, gap.largest) or gap.reshaped for gap in gaps]
    if not any(beyond):
        return replace(finding, verdict="approximate")
    return replace(finding, verdict="broken", witness=finding.trials[beyond.index(True)])


def _plain_finding(rounding: Rounding, name: str, trials: Sequence[Trial]) -> Finding | None:
    """The finding, where more precision could not change it."""
    survey = rounding.survey
    gaps = [trial.gaps[name] for trial in trials]
    if not survey.is_finite(name) or not all(math.isfinite(gap.norm) for gap in gaps):
        return judge(rounding, name, trials)
    found = Finding(trials[0].factor, name, "inconclusive", rounding, trials)
    if name in survey.random:
        reason = f"{name} differs between two calls on the same input."
        return replace(found, cause="random", reason=reason)
    if survey.eps[name] == EPS64 and all(gap.norm <= gap.storage for gap in gaps):
        return judge(rounding, name, trials)
    worst = max(gap.defect for gap in gaps)
    if survey.subject.is_large and worst > PLAIN_FAILURE:
        witness = next(trial for trial in trials if trial.gaps[name].defect > 0.1 * worst)
        if 0 < (floor := _dither_response(survey, name, witness)) < 1e-3 * worst:
            return replace(found, verdict="broken", witness=witness, floor=floor)
    return None


def _dither_response(survey: Survey, name: str, trial: Trial) -> float:
    """How far last bits move the output, or 0 where that says nothing of its rounding."""
    if trial.element.translation is not None:
        return 0.0
    spacings = [0.0]

    def note_precision(op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        spacings.extend(map(epsilon, tensors_in(args)))
        return op.run(*args, **kwargs)

    dithered = dither(survey.inputs, survey.rng("dither"))
    try:
        found = survey.call(dithered, "a nearby input", intercepting(note_precision))
    except ModelError:
        return 0.0
    # Last bits do not reach a branch in half precision, though they pass along a skip beside it.
    return survey.gaps(survey.base, found)[name].defect if max(spacings) <= EPS32 else 0.0


def _with_native_result(
    finding: Finding, native: Rounding, first: dict[str, list[Trial]]
) -> Finding:
    """Float64 can hide a fault: a tie vanishes in a cast, and a fast kernel is passed over."""
    name, trials = finding.output, first[finding.factor]
    finding = replace(finding, native_defect=_worst(t.gaps[name].defect for t in trials))
    if finding.verdict != "holds":
        return finding

    def failing(among: Iterable[Trial], ulps: int) -> list[Trial]:
        large = (trial for trial in among if trial.gaps[name].defect > PLAIN_FAILURE)
        return [trial for trial in large if trial.gaps[name].norm > ulps * trial.gaps[name].storage]

    broken = Finding(finding.factor, name, "broken", native, trials)
    every, tied = [trial for group in first.values() for trial in group], failing(trials, 30)
    # One failure alone is a near-tie that a far translation happened to round over.
    repeated = tied and len(failing(every, 30)) >= min(2, len(every))
    if repeated and all(native.jitter_heals(name, trial) for trial in tied[:4]):
        return replace(broken, witness=tied[0], cause="tie")
    steady = failing(trials, 3)
    if 2 * len(steady) >= len(trials) and all(native.persists(name, t) for t in steady[-3:]):
        note = "The model is exact in float64, so it runs other code in its own precision."
        return replace(broken, witness=steady[-1], note=note)
    return finding


def _simplest(trials: Sequence[Trial], worst: Trial, rounding: Rounding, name: str) -> Trial:
    large = (t for t in trials if t.gaps[name].defect >= 0.02 * worst.gaps[name].defect)
    return next(t for t in large if t.gaps[name].norm > rounding.floor(name, t))


def by_factor(tests: Iterable[_Test]) -> dict[str, list[_Test]]:
    grouped: dict[str, list[_Test]] = {}
    for test in tests:
        grouped.setdefault(test.factor, []).append(test)
    return grouped


def _worst(errors: Iterable[float]) -> float:
    return max((error for error in errors if not math.isnan(error)), default=math.nan)
