"""The last stage: putting what was measured into a report. It never calls the model."""

from __future__ import annotations

import math
from collections.abc import Sequence

from equipact.auditor.claims.checks import ClaimResults
from equipact.auditor.diagnosis.explain import Explanation
from equipact.auditor.diagnosis.plot_data import attempts
from equipact.auditor.method import describe_method, list_untested
from equipact.auditor.report.records import Cause, Result, Witness
from equipact.auditor.report.report import Report
from equipact.auditor.verdicts.example import ExampleResult
from equipact.auditor.verdicts.findings import PLAIN_FAILURE, Finding, worst_by_cell
from equipact.auditor.verdicts.tolerance import Tolerance


def assemble(
    examples: Sequence[ExampleResult], main: Finding, claims: ClaimResults, why: Explanation
) -> Report:
    """`main` is the finding that the report leads with, and `why` explains it."""
    inputs, runner = examples[0].native.inputs, examples[0].native.runner
    outputs = {name: output for found in examples for name, output in found.native.base.items()}
    tolerances = {name: t for found in examples for name, t in found.tolerances.items()}
    worst = worst_by_cell(finding for found in examples for finding in found.findings)
    results = tuple(_result(finding, tolerances.get(finding.output)) for finding in worst)
    notes = [*(note for found in examples for note in found.notes), *claims.notes]
    rounding = max(finding.native_defect or 0.0 for finding in worst)
    if main.verdict == "holds" and rounding > PLAIN_FAILURE:
        notes.append(
            f"Exact in float64, but in the model's own precision rounding reaches {rounding:.1e}."
        )
    failed = claims.worse_than(main.verdict)
    verdict = (failed or main).verdict
    subgroup, plot, sweep, witness = why.subgroup, why.plot, why.sweep, _witness(main)
    if failed:
        cause: Cause = "degenerate" if verdict == "inconclusive" else "operation"
        reason = f'The claim "{failed.name}" is {verdict}.'
        why = Explanation(cause, reason, failed.detail, why.suspects, notes=why.notes)
        if failed.witness:
            witness, plot = failed.witness, None
    accepted = all(f.verdict != "approximate" or f.output in tolerances for f in worst)
    passed = verdict == "holds" or (verdict == "approximate" and accepted)
    own = examples[main.example].findings
    return Report(
        verdict=verdict,
        status=0 if passed else 1 if verdict == "broken" else 3,
        defect=max((r.defect for r in results if r.defect is not None), default=None),
        model=runner.name,
        group=str(inputs.contract.group),
        laws={leaf.name: str(leaf.law) for leaf in inputs.leaves}
        | {name: str(output.law) for name, output in outputs.items()},
        results=results,
        cause=why.cause,
        reason=why.reason,
        remedy=why.remedy,
        witness=witness,
        suspects=why.suspects,
        subgroup=subgroup,
        claims=claims.claims,
        notes=tuple(dict.fromkeys([*notes, *why.notes])),
        untested=tuple(dict.fromkeys([*claims.untested, *list_untested(examples)])),
        preprocessing=inputs.contract.preprocessing,
        attempts=attempts(f for f in own if f.baseline.setting.weights == "given"),
        sweep=sweep,
        layers=why.layers,
        sketch=plot,
        method=describe_method(examples),
    )


def _result(finding: Finding, tolerance: Tolerance | None) -> Result:
    setting = finding.baseline.setting
    return Result(
        str(finding.factor),
        finding.output,
        finding.verdict,
        _finite(finding.defect),
        _finite(finding.largest),
        _finite(finding.floor),
        "float64" if setting.double else "native",
        setting.weights,
        _finite(finding.native_defect),
        str(tolerance) if tolerance else None,
    )


def _witness(finding: Finding) -> Witness | None:
    if finding.witness is None:
        return None
    g, error = finding.witness.element, finding.witness.errors[finding.output]
    setting = finding.baseline.setting
    return Witness(
        g.describe(),
        g.to_dict(),
        finding.output,
        _finite(error.defect),
        _finite(error.largest),
        finding.example,
        finding.nearby,
        setting.double,
        setting.weights != "given",
        finding.baseline.runner.training,
        finding.baseline.runner.seed,
        samples=finding.samples,
        variation=finding.variation,
    )


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
