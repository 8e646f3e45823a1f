"""The largest subgroup that a failing model still keeps."""

from collections.abc import Sequence

import torch

from equipact.auditor.runner.outputs import residuals
from equipact.auditor.verdicts.findings import PLAIN_FAILURE, Finding
from equipact.auditor.verdicts.nearby import jitter
from equipact.auditor.verdicts.offgrid import is_off_grid
from equipact.errors import EquipactError
from equipact.groups import Element, Group, product
from equipact.groups.closure import fingerprint
from equipact.groups.element import Array
from equipact.groups.subgroups import group_text, largest_subgroup, rotation_subgroup
from equipact.laws.arrays import norm

_ANOTHER_INPUT = 2.0  # in spacings: far enough for another point to be the outermost


def remaining_symmetry(main: Finding, findings: Sequence[Finding]) -> str | None:
    """The largest subgroup that holds for every output of the failing example, if known."""
    rewritten = any(finding.witness and finding.witness.element.rewrite for finding in findings)
    if main.baseline.is_discrete_choice(main.output) or main.baseline.inputs.moving or rewritten:
        return None
    subgroup = surviving_group(main, findings, main.baseline.group.factors)
    if subgroup is not None and _has_no_less(subgroup, main):
        return None
    return "none" if subgroup is None else group_text(subgroup)


def _has_no_less(subgroup: Group, main: Finding) -> bool:
    """Whether sampling kept the very factor that failed: the fault shows in rare poses only."""
    group = main.baseline.group
    if set(map(str, subgroup.factors)) == set(map(str, group.factors)):
        return True
    return main.factor.kind == "rotation" and any(
        str(part) in (str(group.linear), *map(str, rotation_subgroup(group.linear)))
        for part in subgroup.factors
    )


def surviving_group(
    main: Finding, findings: Sequence[Finding], factors: Sequence[Group]
) -> Group | None:
    on_grid = [finding for finding in findings if not finding.factor.off_grid]
    if main.factor.off_grid and not on_grid:
        return None
    lead = on_grid[0] if main.factor.off_grid else main
    baseline, rounding = lead.baseline, lead.rounding
    known = {
        fingerprint(trial.element.matrix): trial
        for trial in (
            t for finding in on_grid if finding.baseline is baseline for t in finding.trials
        )
        if trial.element.matrix is not None and trial.factor.kind != "combined"
    }

    def passes(g: Element) -> bool:
        if is_off_grid(baseline.inputs, g):
            return False
        try:
            trial = known.get(fingerprint(g.matrix)) if g.matrix is not None else None
            trial = trial or baseline.trial(g, lead.factor)
        except EquipactError:
            return False
        small = all(error.defect < PLAIN_FAILURE for error in trial.errors.values())
        if not (small and all(rounding.explains(name, trial) for name in trial.errors)):
            return False
        return not baseline.runner.budget.confirm_nearby or passes_elsewhere(g)

    def passes_elsewhere(g: Element) -> bool:
        """One input can pass by luck, as a maximum does while it stays on the rotation's axis."""
        try:
            errors = baseline.residuals_at(
                jitter(baseline.inputs, _ANOTHER_INPUT, baseline.rng(str(g))), g
            )
        except EquipactError:
            return True
        sizes = ((error, baseline.size[name]) for name, error in errors.items())
        return not any(error is None or norm(error) > PLAIN_FAILURE * size for error, size in sizes)

    def residual(g: Element) -> Array | None:
        found = baseline.call(baseline.inputs.moved(g), "a small rotation")
        errors = [e for e in residuals(baseline.expected(g), found).values() if e is not None]
        return torch.cat([e.real.flatten() for e in errors]).numpy() if errors else None

    domain, kept = baseline.inputs.domain(), []
    for factor in factors:
        parts = {
            (p.factor.kind, p.factor.axis) for p in factor.probes(baseline.rng("labels"), domain, 1)
        }
        own = [f for f in findings if (f.factor.kind, f.factor.axis) in parts]
        if all(finding.verdict == "holds" for finding in own):
            kept.append(factor)
        elif factor.kind in ("linear", "shift"):
            kept += filter(None, [largest_subgroup(factor, domain, passes, residual)])
    return product(kept) if kept else None
