"""From a failure to its cause, its line, and the symmetry that is left."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

import torch

from equipact.auditor import causes
from equipact.auditor.conventions import fitting_convention
from equipact.auditor.declared import check_typed_layers
from equipact.auditor.findings import PLAIN_FAILURE, Finding, examine_in_one_setting
from equipact.auditor.inputs import Inputs
from equipact.auditor.locate import Location, locate
from equipact.auditor.nearby import jitter
from equipact.auditor.offgrid import PREFIX, is_off_grid
from equipact.auditor.outputs import residuals
from equipact.auditor.places import definition_place
from equipact.auditor.redeclare import promising_changes
from equipact.auditor.report import Cause, Layer, Suspect
from equipact.auditor.subgroups import group_text, largest_subgroup
from equipact.auditor.survey import Survey
from equipact.auditor.trace import FOREIGN
from equipact.auditor.values import norm
from equipact.errors import EquipactError
from equipact.groups import Element, Group, Probe, product
from equipact.groups.closure import fingerprint
from equipact.groups.element import Array

_MAX_SUSPECTS = 8


@dataclass(frozen=True)
class Explanation:
    cause: Cause | None = None
    reason: str = ""
    remedy: str = ""
    suspects: Sequence[Suspect] = ()
    layers: Sequence[Layer] = ()
    notes: list[str] = field(default_factory=list)


def explain(main: Finding, failures: Sequence[Finding], probes: Sequence[Probe]) -> Explanation:
    """`main` is the failure that the report leads with; `failures` are all of this example's."""
    assert main.witness is not None
    survey, g, name = main.survey, main.witness.element, main.output
    if main.factor.startswith(PREFIX):
        remedy = "Use steerable filters for these angles, or claim only the grid's own group."
        if main.cause == "discretisation":
            remedy = "Give a tolerance that you accept, or use larger or smoother images."
        untraced = "No line is named: off the grid, interpolation changes every hidden tensor."
        notes = [untraced] * (main.cause != "discretisation")
        return Explanation(main.cause, main.reason, remedy, notes=notes)
    if main.cause != "tie" and (redeclared := _wrong_declaration(main, probes)):
        return redeclared

    traced, location = _trace_fault(main)
    root = location.roots[0] if location.roots else None
    # Jitter keeps a large model's filters as they are, and its calls are dear.
    may_tie = not (survey.subject.is_large and root and "convolution" in root.node.op)
    diagnosis = causes.arbitrary_sign(survey, location, name)
    if main.cause == "tie" or (may_tie and main.rounding.jitter_heals(name, main.witness)):
        diagnosis = diagnosis or causes.tie()
    error = main.witness.gaps[name].norm
    diagnosis = diagnosis or causes.grey_levels(survey, g, name, root)
    diagnosis = diagnosis or causes.aliasing(survey, g, name, error, location)
    diagnosis = diagnosis or causes.diagnose(survey, g, name, error, root)

    suspects = _suspects(survey, traced, location)
    if diagnosis.node is not None:
        suspects = [diagnosis.node.place.suspect(diagnosis.node.op.lstrip("_"))]
    elif not survey.subject.is_large and diagnosis.cause != "tie":
        suspects += _further_suspects(main, failures)
    notes = []
    if location.obstacle:
        notes.append(f"The trace is {'incomplete' if suspects else 'empty'}: {location.obstacle}.")
    distinct: dict[tuple[str, str, int], Suspect] = {}
    for suspect in suspects:
        distinct.setdefault((suspect.module, suspect.file, suspect.line), suspect)
    listed = list(distinct.values())[:_MAX_SUSPECTS]
    cause, reason, remedy = diagnosis.cause, diagnosis.reason, diagnosis.remedy
    return Explanation(cause, reason, remedy, listed, location.layers, notes)


def remaining_symmetry(main: Finding, findings: Sequence[Finding]) -> str | None:
    """The largest subgroup that holds for every output of the failing example, if known."""
    if main.survey.can_pass_by_luck(main.output):
        return None
    subgroup = surviving_group(main, findings, main.survey.group.factors)
    return "none" if subgroup is None else group_text(subgroup)


def surviving_group(
    main: Finding, findings: Sequence[Finding], factors: Sequence[Group]
) -> Group | None:
    on_grid = [finding for finding in findings if not finding.factor.startswith(PREFIX)]
    if main.factor.startswith(PREFIX) and not on_grid:
        return None
    lead = on_grid[0] if main.factor.startswith(PREFIX) else main
    survey, rounding = lead.survey, lead.rounding
    known = {
        fingerprint(trial.element.matrix): trial
        for trial in (t for finding in on_grid if finding.survey is survey for t in finding.trials)
        if trial.element.matrix is not None and trial.factor != "combined"
    }

    def passes(g: Element) -> bool:
        if is_off_grid(survey.inputs, g):
            return False
        try:
            trial = known.get(fingerprint(g.matrix)) if g.matrix is not None else None
            trial = trial or survey.trial(g, lead.factor)
        except EquipactError:
            return False
        small = all(gap.defect < PLAIN_FAILURE for gap in trial.gaps.values())
        if not (small and all(rounding.explains(name, trial) for name in trial.gaps)):
            return False
        return survey.subject.is_large or passes_elsewhere(g)

    def passes_elsewhere(g: Element) -> bool:
        """One input can pass by luck, as a maximum does while it stays on the turn's axis."""
        try:
            errors = survey.residuals_at(jitter(survey.inputs, 2.0, survey.rng(str(g))), g)
        except EquipactError:
            return True
        sizes = ((error, survey.size[name]) for name, error in errors.items())
        return not any(error is None or norm(error) > PLAIN_FAILURE * size for error, size in sizes)

    def residual(g: Element) -> Array | None:
        found = survey.call(survey.inputs.moved(g), "a small turn")
        errors = [e for e in residuals(survey.expected(g), found).values() if e is not None]
        return torch.cat([e.real.flatten() for e in errors]).numpy() if errors else None

    domain, kept = survey.inputs.domain(), []
    for factor in factors:
        labels = {probe.factor for probe in factor.probes(survey.rng("labels"), domain, 1)}
        own = [finding for finding in findings if finding.factor.removeprefix(PREFIX) in labels]
        if all(finding.verdict == "holds" for finding in own):
            kept.append(factor)
        elif factor.kind in ("linear", "shift"):
            kept += filter(None, [largest_subgroup(factor, domain, passes, residual)])
    return product(kept) if kept else None


def _wrong_declaration(main: Finding, probes: Sequence[Probe]) -> Explanation | None:
    assert main.witness is not None
    survey, name = main.survey, main.output
    error = main.witness.gaps[name].norm
    for change in islice(promising_changes(survey, main.witness.element, name, error), 6):
        with suppress(EquipactError):
            contract = change.apply(survey.inputs.contract)
            inputs = Inputs.read(contract, survey.inputs.fresh())
            exact = [p for p in probes if not is_off_grid(inputs, p.element)]
            retried = examine_in_one_setting(Survey(survey.subject, inputs, survey.setting), exact)
            mended = (f for f in retried if f.output == name)
            if all(finding.verdict == "holds" for finding in mended):
                leaf = change.leaf
                return Explanation(
                    "contract",
                    f"The model is exact if {leaf.name} is {change.law} and not {leaf.law}.",
                    f"Declare {leaf.name} as {change.law}, if that is what it is meant to be.",
                )
    on_grid = [p.element for p in probes if not is_off_grid(survey.inputs, p.element)]
    with suppress(EquipactError):
        if convention := fitting_convention(survey, on_grid, name, error):
            return Explanation("contract", convention.reason, convention.remedy)
    return None


def _suspects(survey: Survey, g: Element, location: Location) -> list[Suspect]:
    """The trace's roots, weighed against what typed layers show when tested alone."""
    sound = {} if survey.subject.is_large else check_typed_layers(survey, g)
    failing = [path for path, holds in sound.items() if not holds]
    innermost = [p for p in failing if not any(q != p and _within(q, p) for q in failing)]
    nodes = [root.node for root in location.roots]
    cleared = [path for path, holds in sound.items() if holds]
    blamed = [n for n in nodes if not any(_within(n.place.module, path) for path in cleared)]
    ordered = [
        (n.order, n.place.suspect(n.op if n.op == FOREIGN else n.op.removesuffix(" (whole)")))
        for n in (blamed if blamed or innermost else nodes)
    ]
    modules = {path: module for module, path in survey.subject.loan.names.items()}
    for path in innermost:
        inside = [node.order for node in location.ancestors if _within(node.place.module, path)]
        if inside and not any(_within(suspect.module, path) for _, suspect in ordered):
            place = definition_place(modules[path], path)
            ordered.append((inside[-1], place.suspect(f"{type(modules[path]).__name__}.forward")))
    return [suspect for _, suspect in sorted(ordered, key=lambda pair: pair[0])]


def _trace_fault(finding: Finding) -> tuple[Element, Location]:
    """Trace a generic element first: under a quarter turn `abs` keeps every fingerprint."""
    assert finding.witness is not None
    survey, name = finding.survey, finding.output
    failing = [t for t in finding.trials if t.gaps[name].defect > 0.1 * finding.defect]
    simplest = finding.witness.element
    generic = failing[-1].element if failing and not survey.inputs.images else simplest
    location = locate(survey, generic, name)
    if location.roots or not location.ancestors or survey.subject.is_large:
        return generic, location
    # On a symmetric example a mirror is a turn and a reordering, which change no fingerprint.
    beside = locate(Survey(survey.subject, survey.near, survey.setting), generic, name)
    if beside.roots or generic is simplest:
        return generic, beside if beside.roots else location
    return simplest, locate(survey, simplest, name)


def _further_suspects(main: Finding, failures: Sequence[Finding]) -> list[Suspect]:
    """Faults that other factors and outputs show."""
    found: list[Suspect] = []
    skipped = (PREFIX, "combined", *(["mirror"] if main.factor != "mirror" else []))
    others = [f for f in failures if f is not main and not f.factor.startswith(skipped)]
    for finding in others[:4]:
        g, location = _trace_fault(finding)
        strong = [root for root in location.roots if not root.node.is_view]
        found += _suspects(finding.survey, g, replace(location, roots=strong))
    return found


def _within(path: str, ancestor: str) -> bool:
    return path == ancestor or path.startswith(f"{ancestor}.")
