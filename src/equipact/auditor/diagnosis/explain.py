"""From a failure to its cause, its line, and the symmetry that is left."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from equipact.auditor.diagnosis import causes, conventions, pixel_grid, plot_data, redeclare
from equipact.auditor.diagnosis.failure import Diagnosis, Failure
from equipact.auditor.diagnosis.subgroups import remaining_symmetry
from equipact.auditor.diagnosis.suspects import distinct, suspects_of
from equipact.auditor.report.records import Attempt, Cause, Layer, Suspect, WitnessPlot
from equipact.auditor.tracing.draws import drawing_lines
from equipact.auditor.verdicts.example import ExampleResult
from equipact.auditor.verdicts.findings import Finding
from equipact.errors import ModelError

# The first that answers is reported. Each runs its own experiment, and the last always answers.
CAUSES: tuple[Callable[[Failure], Diagnosis | None], ...] = (
    conventions.rewritten_input,
    pixel_grid.off_grid_rotation,
    causes.leak_between_graphs,
    redeclare.wrong_law,
    conventions.wrong_convention,
    causes.eigenvector_sign,
    causes.tie,
    causes.grey_level_rounding,
    causes.aliasing,
    pixel_grid.sampling,
    causes.irregular_law,
    causes.operation,
)
_REMEDIES: dict[Cause | None, str] = {
    "random": (
        "Give samples=200 (--samples) to judge it in distribution. Or switch off dropout and "
        "sampling (call .eval()), or pass the noise in as an input."
    ),
    "degenerate": "Use an example and weights for which the output is finite and varies.",
    "rounding": "Run the model in higher precision, or take a large offset out of its output.",
    "discretisation": "Give the example as floating-point images.",
}


@dataclass(frozen=True)
class Explanation:
    cause: Cause | None = None
    reason: str = ""
    remedy: str = ""
    suspects: tuple[Suspect, ...] = ()
    layers: tuple[Layer, ...] = ()
    notes: tuple[str, ...] = ()
    subgroup: str | None = None
    plot: WitnessPlot | None = None
    sweep: tuple[Attempt, ...] = ()

    @classmethod
    def without_search(cls, finding: Finding) -> Explanation:
        """What the measurement itself showed."""
        return cls(
            finding.cause, finding.reason, finding.remedy or _REMEDIES.get(finding.cause, "")
        )


def explain_failure(main: Finding, example: ExampleResult) -> Explanation:
    """`main` is the failure that the report leads with, and `example` is where it was found."""
    if main.witness is None:
        lines = drawing_lines(main.baseline, main.output) if main.cause == "random" else []
        return replace(Explanation.without_search(main), suspects=distinct(lines))
    failure, found = Failure(main, example.probes), Explanation.without_search(main)
    try:
        found = replace(found, plot=plot_data.witness_plot(main), sweep=plot_data.sweep(main))
        answer = next(filter(None, (cause(failure) for cause in CAUSES)))
        found = replace(
            found,
            cause=answer.cause,
            reason=answer.reason,
            remedy=answer.remedy,
            notes=answer.notes,
        )
        if answer.has_line:
            suspects, location = suspects_of(failure, answer, example.findings), failure.location
            found = replace(found, suspects=suspects, layers=tuple(location.layers))
            if answer.node is None and (root := failure.root) and root.evidence:
                found = replace(found, notes=(*found.notes, f"Suspect confirmed: {root.evidence}"))
            if location.obstacle:
                note = f"The trace is {'incomplete' if suspects else 'empty'}: {location.obstacle}."
                found = replace(found, notes=(*found.notes, note))
        return replace(found, subgroup=remaining_symmetry(main, example.findings))
    # The model may refuse an input of ours, and torch an experiment. Neither may cost the verdict.
    except (ModelError, RuntimeError) as error:
        note = f"The search for the cause stopped early. {error!s:.200}"
        return replace(found, notes=(*found.notes, note))
