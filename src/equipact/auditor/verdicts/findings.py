"""From measurements to a verdict for each factor and output."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from equipact.auditor.report.records import SEVERITY, Cause, Verdict
from equipact.auditor.verdicts.baseline import Baseline, Trial
from equipact.auditor.verdicts.nearby import dither
from equipact.auditor.verdicts.rounding import Rounding
from equipact.auditor.verdicts.tolerance import Tolerance
from equipact.errors import ModelError
from equipact.groups import Factor, Probe
from equipact.laws.arrays import (
    EPS32,
    EPS64,
)

PLAIN_FAILURE = 1e-3  # a defect that float32's rounding does not reach in a well-conditioned model
MAX_FLOOR = 0.05  # noise that could hide a larger defect than this makes a pass meaningless
CLEAR_SHARE = 0.1  # of the worst defect: an element that shows the fault clearly
_WITNESS_SHARE = 0.02  # of the worst defect: the simplest element that reaches it is the witness
_FAR_ABOVE_ROUNDING = 1e3  # times the response to last bits, so that float64 can be skipped
_TIE_ULPS, _KERNEL_ULPS = 30, 3  # times the storage error, for a fault that float64 hides
_TIES_CHECKED, _KERNEL_TRIALS_CHECKED = 4, 3
_Test = TypeVar("_Test", Probe, Trial)


@dataclass(frozen=True)
class Finding:
    """`witness` is the simplest trial that fails. A `vacuous` finding could not have failed."""

    factor: Factor
    output: str
    verdict: Verdict
    rounding: Rounding
    trials: Sequence[Trial]
    floor: float = 0.0
    witness: Trial | None = None
    cause: Cause | None = None
    reason: str = ""
    remedy: str = ""
    note: str = ""
    vacuous: bool = False
    native_defect: float | None = None
    example: int = 0
    nearby: bool = False
    samples: int | None = None
    variation: str | None = None

    @property
    def cell(self) -> tuple[Factor, str]:
        return self.factor, self.output

    @property
    def baseline(self) -> Baseline:
        return self.rounding.baseline

    @property
    def defect(self) -> float:
        return _worst(trial.errors[self.output].defect for trial in self.trials)

    @property
    def largest(self) -> float:
        return _worst(trial.errors[self.output].largest for trial in self.trials)


def examine(native: Baseline, probes: Sequence[Probe]) -> list[Finding]:
    """Run the probes as the user would, then in float64 wherever that leaves doubt."""
    rounding, first = Rounding(native), by_factor(native.run(probes))
    settled = {
        (factor, name): _plain_finding(rounding, name, trials)
        for factor, trials in first.items()
        for name in native.base
    }
    doubtful = {factor for (factor, _), finding in settled.items() if finding is None}
    precise, second = rounding, first
    if doubtful and (setting := native.runner.best_precision(native.inputs)).double:
        precise = Rounding(Baseline(native.runner, native.inputs, setting))
        second = by_factor(precise.baseline.run(p for p in probes if p.factor in doubtful))
    findings = []
    for (factor, name), finding in settled.items():
        if finding is None:
            finding = judge(precise, name, second[factor])
            if precise is not rounding:
                finding = _with_native_result(finding, rounding, first)
        findings.append(finding)
    return findings


def examine_in_one_setting(baseline: Baseline, probes: Sequence[Probe]) -> list[Finding]:
    rounding = Rounding(baseline)
    grouped = by_factor(baseline.run(probes))
    return [judge(rounding, name, trials) for trials in grouped.values() for name in baseline.base]


def judge(rounding: Rounding, name: str, trials: Sequence[Trial]) -> Finding:
    baseline, factor = rounding.baseline, trials[0].factor
    found = Finding(factor, name, "inconclusive", rounding, trials, cause="degenerate")
    if not baseline.is_finite(name):
        return replace(found, reason=f"{name} holds NaN or infinity.")
    finite = [trial for trial in trials if math.isfinite(trial.errors[name].norm)]
    floor, blurred = 0.0, False
    for trial in sorted(finite, key=lambda trial: -trial.errors[name].norm):
        error, explained = trial.errors[name], rounding.floor(name, trial)
        if error.norm > explained:
            witness = _simplest(finite, trial, rounding, name)
            floor = error.relative(explained)
            return replace(found, verdict="broken", cause=None, witness=witness, floor=floor)
        floor = max(floor, error.relative(explained) if error.size else 0.0)
        blurred = blurred or error.norm > rounding.ceiling(name, trial)
    found = replace(found, floor=floor)
    if lost := next((trial for trial in trials if trial not in finite), None):
        reason = f"{name} turns to NaN or infinity after a {lost.element.describe()}."
        return replace(found, reason=reason)
    if baseline.base[name].value.numel() and not any(t.errors[name].compared for t in trials):
        reason = f"All of {name} is padding or lies in the margin, so the test could not fail."
        return replace(found, reason=reason, vacuous=True)
    if not baseline.can_fail(name, factor):
        state = "constant" if baseline.base[name].value.any() else "zero"
        reason = f"{name} is {state} on nearby inputs too, so the test could not fail."
        return replace(found, reason=reason, vacuous=True)
    # Translations move no vector, so they cannot be asked to move an example that has no point.
    excused = factor.kind == "translation" and len(baseline.group.factors) > 1
    if not any(trial.moves_input for trial in trials) and not excused:
        reason = f"No {factor} moves the example, so the test could not fail."
        return replace(found, reason=reason, vacuous=True)
    if blurred or floor > MAX_FLOOR:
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


def worst_by_cell(findings: Iterable[Finding]) -> list[Finding]:
    """One finding for each factor and output."""
    cells: dict[tuple[Factor, str], list[Finding]] = {}
    for finding in findings:
        cells.setdefault(finding.cell, []).append(finding)
    return [worst_of(cell) for cell in cells.values()]


def leading_finding(findings: Iterable[Finding]) -> Finding:
    """The worst verdict, in a single factor that can be traced, where it is plain."""

    def prominence(f: Finding) -> tuple[object, ...]:
        # A wrong origin also fails rotations, and a fault under rotations fails most mirrors.
        basic = {"padding": 3, "translation": 2, "mirror": 0, "combined": -1}.get(f.factor.kind, 1)
        traceable = not f.factor.off_grid, not f.nearby, basic >= 0
        return SEVERITY.index(f.verdict), *traceable, f.defect > PLAIN_FAILURE, basic

    return max(worst_by_cell(findings), key=prominence)


def within(finding: Finding, tolerance: Tolerance | None) -> Finding:
    """A tolerance turns a failure within it into `approximate`, and the reverse."""
    if tolerance is None or finding.witness is None:
        return finding
    errors = (trial.errors[finding.output] for trial in finding.trials)
    beyond = [
        not tolerance.accepts(error.defect, error.largest) or error.reshaped for error in errors
    ]
    if not any(beyond):
        return replace(finding, verdict="approximate")
    return replace(finding, verdict="broken", witness=finding.trials[beyond.index(True)])


def _plain_finding(rounding: Rounding, name: str, trials: Sequence[Trial]) -> Finding | None:
    """The finding, where more precision could not change it."""
    baseline = rounding.baseline
    errors = [trial.errors[name] for trial in trials]
    if not baseline.is_finite(name) or not all(math.isfinite(error.norm) for error in errors):
        return judge(rounding, name, trials)
    found = Finding(trials[0].factor, name, "inconclusive", rounding, trials)
    if name in baseline.random:
        reason = f"{name} differs between two calls on the same input."
        return replace(found, cause="random", reason=reason)
    if baseline.eps[name] == EPS64 and all(error.norm <= error.storage for error in errors):
        return judge(rounding, name, trials)
    worst = max(error.defect for error in errors)
    if not baseline.runner.budget.confirm_in_float64 and worst > PLAIN_FAILURE:
        witness = next(trial for trial in trials if trial.errors[name].defect > CLEAR_SHARE * worst)
        if 0 < (floor := _dither_response(baseline, name, witness)) < worst / _FAR_ABOVE_ROUNDING:
            return replace(found, verdict="broken", witness=witness, floor=floor)
    return None


def _dither_response(baseline: Baseline, name: str, trial: Trial) -> float:
    """How far last bits move the output, or 0 where that says nothing of its rounding."""
    # Last bits do not reach a branch in half precision, though they pass along a skip beside it.
    if trial.element.translation is not None or baseline.working_eps > EPS32:
        return 0.0
    try:
        found = baseline.call(dither(baseline.inputs, baseline.rng("dither")), "a nearby input")
    except ModelError:
        return 0.0
    return baseline.compare(baseline.base, found)[name].defect


def _with_native_result(
    finding: Finding, native: Rounding, first: dict[Factor, list[Trial]]
) -> Finding:
    """Float64 can hide a fault: a tie vanishes in a cast, and a fast kernel is passed over."""
    name, trials = finding.output, first[finding.factor]
    finding = replace(finding, native_defect=_worst(t.errors[name].defect for t in trials))
    if finding.verdict != "holds":
        return finding

    def failing(among: Iterable[Trial], ulps: int) -> list[Trial]:
        large = (trial for trial in among if trial.errors[name].defect > PLAIN_FAILURE)
        return [
            trial for trial in large if trial.errors[name].norm > ulps * trial.errors[name].storage
        ]

    broken = Finding(finding.factor, name, "broken", native, trials)
    every, tied = [trial for group in first.values() for trial in group], failing(trials, _TIE_ULPS)
    # One failure alone is a near-tie that a far translation happened to round over.
    repeated = tied and len(failing(every, _TIE_ULPS)) >= min(2, len(every))
    # In half precision a sum in another order is off by that much, and a jitter may undo it.
    if (
        repeated
        and native.baseline.working_eps <= EPS32
        and all(native.vanishes_with_jitter(name, trial) for trial in tied[:_TIES_CHECKED])
    ):
        return replace(broken, witness=tied[0], cause="tie")
    steady = failing(trials, _KERNEL_ULPS)
    if 2 * len(steady) >= len(trials) and all(
        native.persists(name, t) for t in steady[-_KERNEL_TRIALS_CHECKED:]
    ):
        note = "The model is exact in float64, so it runs other code in its own precision."
        return replace(broken, witness=steady[-1], note=note)
    return finding


def _simplest(trials: Sequence[Trial], worst: Trial, rounding: Rounding, name: str) -> Trial:
    large = (
        t for t in trials if t.errors[name].defect >= _WITNESS_SHARE * worst.errors[name].defect
    )
    return next(t for t in large if t.errors[name].norm > rounding.floor(name, t))


def by_factor(tests: Iterable[_Test]) -> dict[Factor, list[_Test]]:
    grouped: dict[Factor, list[_Test]] = {}
    for test in tests:
        grouped.setdefault(test.factor, []).append(test)
    return grouped


def _worst(errors: Iterable[float]) -> float:
    return max((error for error in errors if not math.isnan(error)), default=math.nan)
