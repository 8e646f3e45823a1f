"""Everything that is measured on one example."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from equipact.auditor.findings import Finding, by_factor, examine, examine_in_one_setting
from equipact.auditor.inputs import Inputs
from equipact.auditor.offgrid import examine_off_grid, is_off_grid
from equipact.auditor.subject import NATIVE, Subject
from equipact.auditor.survey import Survey
from equipact.auditor.values import random_stream
from equipact.auditor.weights import Weights
from equipact.errors import ContractError, ModelError
from equipact.groups import Group, Probe


@dataclass
class Examination:
    native: Survey
    probes: Sequence[Probe]
    findings: list[Finding]
    notes: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    tried_other_weights: bool = False

    def most_precise(self) -> Survey:
        given = (f.survey for f in self.findings if not f.nearby and not f.survey.disc)
        double = (s for s in given if s.setting.double and s.setting.weights == "given")
        return next(double, self.native)


def examine_example(
    subject: Subject, inputs: Inputs, trials: int, only: Group | None = None
) -> Examination:
    """With `only`, test that factor of the contract's group alone."""
    group = only or inputs.contract.group
    inputs.axis_lengths()
    probes = group.probes(random_stream(subject.seed, "probes"), inputs.domain(), trials)
    if not probes:
        raise ContractError(
            f"{group} has no element but the identity, so there is nothing to test."
        )
    native = Survey(subject, inputs, NATIVE)
    if not native.base:
        raise ContractError("The model returned no output to check. Declare one as not `ignore`.")
    exact = [probe for probe in probes if not is_off_grid(inputs, probe.element)]
    found = Examination(native, probes, examine(native, exact))
    _try_nearby(found, exact)
    if off_grid := [probe for probe in probes if is_off_grid(inputs, probe.element)]:
        found.findings += examine_off_grid(native, off_grid, found.findings)
    if exact and subject.loan.trainable and _passes(found.findings):
        _try_other_weights(found, exact)
    return found


def _passes(findings: Sequence[Finding]) -> bool:
    return all(f.verdict in ("holds", "approximate") or f.vacuous for f in findings)


def _first_and_last(probes: Sequence[Probe], last: int) -> list[Probe]:
    """Of each factor, the simplest probe and the most generic ones."""
    return [probe for ours in by_factor(probes).values() for probe in (ours[:1] + ours[1:][-last:])]


def _try_nearby(found: Examination, probes: Sequence[Probe]) -> None:
    """A symmetric example hides faults: a crystal has no forces, and ethanol no handedness."""
    native = found.native
    passed = {(f.factor, f.output) for f in found.findings if f.verdict == "holds" or f.vacuous}
    probes = [probe for probe in probes if probe.factor in {factor for factor, _ in passed}]
    if not probes or not native.near.differs_from(native.inputs):
        return
    with suppress(ModelError):  # our input, not the user's: it may be outside the model's domain
        survey = Survey(native.subject, native.near, found.most_precise().setting)
        beside = examine_in_one_setting(survey, _first_and_last(probes, 1))
        hidden = [f for f in beside if f.verdict == "broken" and (f.factor, f.output) in passed]
        if hidden and _passes(found.findings):
            found.notes.append("The example itself passes, since its own symmetry hides the fault.")
        found.findings += [replace(finding, nearby=True) for finding in hidden]


def _try_other_weights(found: Examination, probes: Sequence[Probe]) -> None:
    """Fresh weights hide faults behind zeros and tiny scales, which training then removes."""
    subject, inputs = found.native.subject, found.native.inputs
    few = _first_and_last(probes, 2)

    def failures(weights: Weights) -> list[Finding]:
        survey = Survey(subject, inputs, replace(subject.best_precision(inputs), weights=weights))
        findings = examine_in_one_setting(survey, few)
        found.tried_other_weights |= any(f.verdict != "inconclusive" for f in findings)
        return [f for f in findings if f.verdict == "broken" and f.output not in survey.random]

    try:
        broken = failures("perturbed")
        dormant = subject.loan.dormant_names()
        if broken and (not dormant or failures("perturbed but not woken")):
            found.notes.append(
                "The symmetry rests on the values of the weights: a copy with perturbed weights "
                "loses it, and so would further training."
            )
        elif broken:
            found.findings += broken
            found.notes.append(
                "The given weights hide this fault. It shows in a copy with perturbed weights, as "
                f"it will in training, once those that start idle move (such as {dormant[-1]})."
            )
    except ModelError as error:
        found.untested.append(f"Perturbed weights: the model raised {error.__cause__!r:.80}.")
