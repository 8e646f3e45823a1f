"""The lines that a report names, the likeliest first."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from equipact.auditor.diagnosis.failure import Diagnosis, Failure
from equipact.auditor.diagnosis.typed_layers import check_typed_layers
from equipact.auditor.report.records import Suspect
from equipact.auditor.tracing.locate import Location
from equipact.auditor.tracing.source import definition_place
from equipact.auditor.verdicts.findings import Finding

_MAX_SUSPECTS = 8
_MAX_FURTHER_TRACES = 4


def suspects_of(
    failure: Failure, diagnosis: Diagnosis, findings: Sequence[Finding]
) -> tuple[Suspect, ...]:
    if diagnosis.node is not None:
        return (diagnosis.node.place.suspect(diagnosis.node.op.lstrip("_")),)
    suspects = _from_trace(failure, failure.location)
    if failure.budget.extra_traces and diagnosis.cause != "tie":
        # A combined element repeats the faults of its parts, and a mirror those of rotations.
        repeats = {"combined"} | ({"mirror"} - {failure.finding.factor.kind})
        others = [f for f in findings if f.witness is not None and f is not failure.finding]
        others = [f for f in others if not f.factor.off_grid and f.factor.kind not in repeats]
        for other in map(Failure, others[:_MAX_FURTHER_TRACES]):
            strong = [root for root in other.location.roots if not root.node.is_view]
            suspects += _from_trace(other, replace(other.location, roots=strong))
    return distinct(suspects)


def distinct(suspects: Iterable[Suspect]) -> tuple[Suspect, ...]:
    """The first few, one for each line of each module."""
    by_line: dict[tuple[str, str, int], Suspect] = {}
    for suspect in suspects:
        by_line.setdefault((suspect.module, suspect.file, suspect.line), suspect)
    return tuple(by_line.values())[:_MAX_SUSPECTS]


def _from_trace(failure: Failure, location: Location) -> list[Suspect]:
    """The trace's roots, weighed against what typed layers show when tested alone."""
    baseline = failure.baseline
    sound = check_typed_layers(baseline, location.g) if failure.budget.typed_layers else {}
    failing = [path for path, holds in sound.items() if not holds]
    innermost = [p for p in failing if not any(q != p and _within(q, p) for q in failing)]
    cleared = [path for path, holds in sound.items() if holds]
    roots = [
        root
        for root in location.roots
        if root.evidence or not any(_within(root.node.place.module, path) for path in cleared)
    ]
    roots = roots if roots or innermost else location.roots
    suspects = [root.node.place.suspect(root.node.op) for root in roots]
    modules = {path: module for module, path in baseline.runner.weights.names.items()}
    earlier: list[Suspect] = []
    for path in innermost:
        inside = [node.order for node in location.ancestors if _within(node.place.module, path)]
        if inside and not any(_within(suspect.module, path) for suspect in (*earlier, *suspects)):
            is_first = roots and not roots[0].evidence and inside[-1] < roots[0].node.order
            name = f"{type(modules[path]).__name__}.forward"
            (earlier if is_first else suspects).append(
                definition_place(modules[path], path).suspect(name)
            )
    return earlier + suspects


def _within(path: str, ancestor: str) -> bool:
    return path == ancestor or path.startswith(f"{ancestor}.")
