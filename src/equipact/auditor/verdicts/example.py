"""Everything that is measured on one example."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.model import NATIVE, ModelRunner
from equipact.auditor.runner.tensors import random_stream
from equipact.auditor.runner.weights import Weights
from equipact.auditor.verdicts.baseline import Baseline
from equipact.auditor.verdicts.findings import (
    Finding,
    by_factor,
    examine,
    examine_in_one_setting,
    within,
)
from equipact.auditor.verdicts.offgrid import examine_off_grid, is_off_grid, unshifted_axes
from equipact.auditor.verdicts.tolerance import Tolerance, Tolerances, by_output
from equipact.errors import ContractError, ModelError
from equipact.groups import Group, Probe

_EXPOSED = 10  # a fault grows by more than this when zero-initialised weights move


@dataclass
class ExampleResult:
    native: Baseline
    probes: Sequence[Probe]
    tolerances: dict[str, Tolerance]
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    tried_other_weights: bool = False

    def most_precise(self) -> Baseline:
        given = (f.baseline for f in self.findings if not f.nearby and not f.baseline.disc)
        double = (s for s in given if s.setting.double and s.setting.weights == "given")
        return next(double, self.native)

    def tolerated(self, findings: Iterable[Finding]) -> list[Finding]:
        return [within(finding, self.tolerances.get(finding.output)) for finding in findings]

    def new_failures(self, findings: Iterable[Finding]) -> list[Finding]:
        """The failures that are worse than what is known of their factor and output."""
        known = {(f.cell, f.verdict) for f in self.findings}
        failures = (f for f in self.tolerated(findings) if f.witness is not None)
        return [f for f in failures if not {(f.cell, f.verdict), (f.cell, "broken")} & known]


def examine_example(
    runner: ModelRunner,
    inputs: Inputs,
    trials: int,
    tolerance: Tolerances = None,
    only: Group | None = None,
    number: int = 0,
) -> ExampleResult:
    """With `only`, test that factor of the contract's group alone."""
    group = only or inputs.contract.group
    inputs.axis_lengths()
    probes = group.probes(random_stream(runner.seed, "probes"), inputs.domain(), trials)
    probes += [] if only else inputs.rewrites()
    if not probes:
        raise ContractError(
            f"{group} has no element but the identity, so there is nothing to test."
        )
    native = Baseline(runner, inputs, NATIVE)
    if not native.base:
        raise ContractError("The model returned no output to check. Declare one as not `ignore`.")
    exact = [probe for probe in probes if not is_off_grid(inputs, probe.element)]
    found = ExampleResult(native, probes, by_output(tolerance, native.base))
    found.findings += found.tolerated(examine(native, exact))
    found.notes += [finding.note for finding in found.findings if finding.note]
    found.notes += filter(None, [unshifted_axes(inputs)])
    _check_geometry_matters(found)
    _try_nearby(found, exact)
    if off_grid := [probe for probe in probes if is_off_grid(inputs, probe.element)]:
        found.findings += found.tolerated(examine_off_grid(native, off_grid, found.findings))
    if exact and runner.weights.trainable and all(map(_passes, found.findings)):
        _try_other_weights(found, exact)
    found.findings = [replace(finding, example=number) for finding in found.findings]
    return found


def _passes(finding: Finding) -> bool:
    return finding.verdict in ("holds", "approximate") or finding.vacuous


def _first_and_last(probes: Sequence[Probe], last: int) -> list[Probe]:
    """Of each factor, the simplest probe and the most generic ones."""
    return [probe for ours in by_factor(probes).values() for probe in (ours[:1] + ours[1:][-last:])]


def _check_geometry_matters(found: ExampleResult) -> None:
    """Where no two points are within the cutoff, the code that could fail never runs."""
    passes = [f for f in found.findings if f.verdict == "holds" and f.factor.kind != "permutation"]
    idle = found.most_precise().driven_by_scalars_alone() if passes else []
    if not idle:
        return
    reason = f"Near the example, only scalar inputs change {', '.join(idle)}."
    if len(idle) < len(found.native.base):
        found.notes.append(f"{reason} If the geometry should too, check its units and cutoffs.")
        return
    reason += " So the test could not fail: check the example's units and cutoffs."
    doubted = {finding.cell for finding in passes}
    found.findings = [
        replace(f, verdict="inconclusive", cause="degenerate", reason=reason, vacuous=True)
        if f.cell in doubted
        else f
        for f in found.findings
    ]


def _try_nearby(found: ExampleResult, probes: Sequence[Probe]) -> None:
    """A symmetric example hides faults: a crystal has no forces, and ethanol no handedness.

    So does a class that wins by a wide margin.
    """
    native = found.native
    passed = {finding.cell for finding in found.findings if _passes(finding)}
    probes = [probe for probe in probes if probe.factor in {factor for factor, _ in passed}]
    names = sorted({name for _, name in passed})
    places = [(native.near, names, 1)] if names and native.near.differs_from(native.inputs) else []
    places += [(inputs, [name], 4) for name in names for inputs in native.around_a_decision(name)]
    for inputs, outputs, generic in places:
        with suppress(ModelError):  # our input, not the user's: it may be outside the domain
            baseline = Baseline(native.runner, inputs, found.most_precise().setting)
            beside = examine_in_one_setting(baseline, _first_and_last(probes, generic))
            hidden = found.new_failures(
                f for f in beside if f.cell in passed and f.output in outputs
            )
            if hidden and all(map(_passes, found.findings)):
                found.notes.append(
                    "The example itself passes: its symmetry, or a wide margin, hides the fault."
                )
            found.findings += [replace(finding, nearby=True) for finding in hidden]


def _try_other_weights(found: ExampleResult, probes: Sequence[Probe]) -> None:
    """Fresh weights hide faults behind zeros and tiny scales, which training then removes."""
    runner, inputs = found.native.runner, found.native.inputs
    few = _first_and_last(probes, 2)

    def failures(weights: Weights) -> list[Finding]:
        baseline = Baseline(runner, inputs, replace(runner.best_precision(inputs), weights=weights))
        findings = examine_in_one_setting(baseline, few)
        found.tried_other_weights |= any(f.verdict != "inconclusive" for f in findings)
        return [f for f in findings if f.verdict == "broken" and f.output not in baseline.random]

    try:
        failing = found.new_failures(failures("perturbed"))
        zero_init = runner.weights.zero_init_names()
        with_zeros = (
            found.tolerated(failures("perturbed_except_zero_init")) if failing and zero_init else []
        )
    except ModelError as error:
        found.untested.append(f"Perturbed weights: the model raised {error.__cause__!r:.80}.")
        return

    def was_hidden(finding: Finding) -> bool:
        twins = (f for f in with_zeros if f.cell == finding.cell)
        return all(f.verdict != "broken" and finding.defect > _EXPOSED * f.defect for f in twins)

    if zero_init and (hidden := list(filter(was_hidden, failing))):
        found.findings += hidden
        found.notes.append(
            "The given weights hide this fault. It shows in a copy with perturbed weights, as "
            f"it will in training, once zero-initialised ones move (such as {zero_init[-1]})."
        )
    elif failing:
        found.notes.append(
            "The symmetry rests on the values of the weights: a copy with perturbed weights "
            "loses it, and so would further training."
        )
