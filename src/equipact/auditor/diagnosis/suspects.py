"""The lines that a report names, the likeliest first."""

from collections.abc import Sequence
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
    distinct: dict[tuple[str, str, int], Suspect] = {}
    for suspect in suspects:
        distinct.setdefault((suspect.module, suspect.file, suspect.line), suspect)
    return tuple(distinct.values())[:_MAX_SUSPECTS]


def _from_trace(failure: Failure, location: Location) -> list[Suspect]:
    """The trace's roots, weighed against what typed layers show when tested alone."""
    baseline = failure.baseline
    sound = check_typed_layers(baseline, location.g) if failure.budget.typed_layers else {}
    failing = [path for path, holds in sound.items() if not holds]
    innermost = [p for p in failing if not any(q != p and _within(q, p) for q in failing)]
    nodes = [root.node for root in location.roots]
    cleared = [path for path, holds in sound.items() if holds]
    blamed = [n for n in nodes if not any(_within(n.place.module, path) for path in cleared)]
    ordered = [(n.order, n.place.suspect(n.op)) for n in (blamed if blamed or innermost else nodes)]
    modules = {path: module for module, path in baseline.runner.weights.names.items()}
    for path in innermost:
        inside = [node.order for node in location.ancestors if _within(node.place.module, path)]
        if inside and not any(_within(suspect.module, path) for _, suspect in ordered):
            place = definition_place(modules[path], path)
            ordered.append((inside[-1], place.suspect(f"{type(modules[path]).__name__}.forward")))
    return [suspect for _, suspect in sorted(ordered, key=lambda pair: pair[0])]


def _within(path: str, ancestor: str) -> bool:
    return path == ancestor or path.startswith(f"{ancestor}.")
