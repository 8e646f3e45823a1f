"""A failure to be explained, and the answer that a cause gives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from equipact.auditor.report.records import Cause
from equipact.auditor.tracing.locate import Location, Root, locate
from equipact.auditor.tracing.trace import Node
from equipact.auditor.verdicts.baseline import Baseline
from equipact.auditor.verdicts.findings import CLEAR_SHARE, Finding
from equipact.auditor.verdicts.offgrid import is_off_grid
from equipact.groups import Probe


@dataclass(frozen=True)
class Diagnosis:
    """`node` is the operation at fault, where the cause knows better than the trace.

    Without `has_line`, no operation is at fault or none can be named, and nothing is traced.
    """

    cause: Cause
    reason: str
    remedy: str
    node: Node | None = None
    has_line: bool = True
    notes: tuple[str, ...] = ()


class Failure:
    """A finding with a witness: the element `g` leaves an `error` of this norm in `output`."""

    def __init__(self, finding: Finding, probes: Sequence[Probe] = ()) -> None:
        assert finding.witness is not None
        self.finding, self.witness = finding, finding.witness
        self.baseline, self.output = finding.baseline, finding.output
        self.g, self.error = self.witness.element, self.witness.errors[self.output].norm
        self.budget = self.baseline.runner.budget
        self.exact_probes = [p for p in probes if not is_off_grid(self.baseline.inputs, p.element)]

    @cached_property
    def location(self) -> Location:
        """Trace a generic element first: under a quarter turn `abs` keeps every fingerprint."""
        baseline, name, clear = self.baseline, self.output, CLEAR_SHARE * self.finding.defect
        failing = [t for t in self.finding.trials if t.errors[name].defect > clear]
        generic = failing[-1].element if failing and not baseline.inputs.images else self.g
        location = locate(baseline, generic, name)
        if location.roots or not location.ancestors or not self.budget.extra_traces:
            return location
        # On a symmetric example a mirror is a rotation and a permutation, which change no norm.
        beside = locate(Baseline(baseline.runner, baseline.near, baseline.setting), generic, name)
        if beside.roots or generic is self.g:
            return beside if beside.roots else location
        return locate(baseline, self.g, name)

    @property
    def root(self) -> Root | None:
        return next(iter(self.location.roots), None)
