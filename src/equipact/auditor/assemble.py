"""Putting the findings on all examples together into one report."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from equipact.auditor import evidence
from equipact.auditor.distinctions import BLIND, check_distinction, is_blind_to_handedness
from equipact.auditor.examination import Examination
from equipact.auditor.explain import Explanation, explain, remaining_symmetry
from equipact.auditor.findings import PLAIN_FAILURE, Finding, worst_of
from equipact.auditor.method import describe_method, list_untested
from equipact.auditor.offgrid import PREFIX
from equipact.auditor.physics import Potential
from equipact.auditor.report import SEVERITY, Cause, Claim, Report, Result, Witness
from equipact.auditor.tolerance import Tolerance, Tolerances, by_output, check_keys
from equipact.contracts.contract import MIRROR
from equipact.errors import ModelError

_REMEDIES = {
    "random": "Switch off dropout and sampling (call .eval()), or pass the noise in as an input.",
    "degenerate": "Use an example and weights for which the output is finite and varies.",
    "rounding": "Run the model in higher precision, or take a large offset out of its output.",
    "discretisation": "Give the example as floating-point images.",
}


def assemble(
    examinations: Sequence[Examination], tolerance: Tolerances, training: bool, explaining: bool
) -> Report:
    first = examinations[0]
    contract = first.native.inputs.contract
    outputs = {name: r for found in examinations for name, r in found.native.base.items()}
    check_keys(tolerance, outputs)
    tolerances = by_output(tolerance, outputs)
    findings = [
        replace(finding, example=number)
        for number, found in enumerate(examinations)
        for finding in found.findings
    ]
    cells: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        cells.setdefault(finding.cell, []).append(finding)
    worst = [worst_of(cell) for cell in cells.values()]
    main = max(worst, key=_prominence)
    claims, unchecked = _claims(examinations, tolerances)

    notes = [note for found in examinations for note in found.notes]
    own = [finding for finding in findings if finding.example == main.example]
    explanation = Explanation(main.cause, main.reason, _REMEDIES.get(main.cause or "", ""))
    subgroup, sketch = None, None
    shown = main.witness is not None and explaining
    if shown:
        failures = [finding for finding in own if finding.witness is not None]
        try:
            sketch = evidence.sketch(main)
            explanation = explain(main, failures, examinations[main.example].probes)
            subgroup = remaining_symmetry(main, own)
        except ModelError as error:  # on an input of ours, which must not cost the verdict
            notes.append(f"The search for the cause stopped early. {error!s:.200}")
    if main.verdict == "holds":
        notes += _notes_on_a_pass(first, worst)

    verdict = max([main.verdict, *(claim.verdict for claim in claims)], key=SEVERITY.index)
    if verdict != main.verdict:
        failed = next(claim for claim in claims if claim.verdict == verdict)
        cause: Cause = "degenerate" if verdict == "inconclusive" else "operation"
        reason = f'The claim "{failed.name}" is {verdict}.'
        explanation = Explanation(cause, reason, failed.detail)
    accepted = all(f.verdict != "approximate" or f.output in tolerances for f in worst)
    passed = verdict == "holds" or (verdict == "approximate" and accepted)
    results = tuple(_result(finding, tolerances.get(finding.output)) for finding in worst)
    return Report(
        verdict=verdict,
        status=0 if passed else 1 if verdict == "broken" else 3,
        defect=_overall_defect(results),
        model=first.native.subject.name,
        group=str(contract.group),
        laws={leaf.name: str(leaf.law) for leaf in first.native.inputs.leaves}
        | {name: str(reading.law) for name, reading in outputs.items()},
        results=results,
        cause=explanation.cause,
        reason=explanation.reason,
        remedy=explanation.remedy,
        witness=_witness(main, training),
        suspects=tuple(explanation.suspects),
        subgroup=subgroup,
        claims=tuple(claims),
        notes=tuple(dict.fromkeys([*notes, *explanation.notes])),
        untested=tuple(dict.fromkeys([*unchecked, *list_untested(examinations)])),
        preprocessing=contract.preprocessing,
        attempts=evidence.attempts(f for f in own if f.survey.setting.weights == "given"),
        sweep=evidence.sweep(main) if shown else (),
        layers=tuple(explanation.layers),
        sketch=sketch,
        method=describe_method(examinations, training),
    )


def _prominence(finding: Finding) -> tuple[object, ...]:
    """Lead with the worst verdict, in a single factor that can be traced, where it is plain."""
    plain = finding.defect > PLAIN_FAILURE
    # A wrong origin also fails rotations, and a fault under rotations also fails most mirrors.
    basic = {"translation": 2, "mirror": 0, "combined": -1}.get(finding.factor, 1)
    exact = not finding.factor.startswith(PREFIX)
    return (SEVERITY.index(finding.verdict), exact, not finding.nearby, basic >= 0, plain, basic)


def _claims(
    examinations: Sequence[Examination], tolerances: dict[str, Tolerance]
) -> tuple[list[Claim], list[str]]:
    by_name: dict[str, list[Claim]] = {}
    unchecked = []
    for number, found in enumerate(examinations):
        survey = found.most_precise()
        contract = survey.inputs.contract
        made: list[Claim | str] = [
            check_distinction(survey, item, place)
            for place, item in enumerate(contract.distinguishes, 1)
            if number == 0 or not isinstance(item, tuple)
        ]
        made += Potential(survey, tolerances).claims() if contract.claims else ()
        for claim in made:
            if isinstance(claim, str):
                unchecked.append(claim)
            else:
                by_name.setdefault(claim.name, []).append(claim)
    order = ("inconclusive", "holds", "approximate", "broken")
    claims = [max(same, key=lambda claim: order.index(claim.verdict)) for same in by_name.values()]
    tested_somewhere = any("wrapping" in name for name in by_name)
    return claims, [why for why in unchecked if not (tested_somewhere and "Wrapping" in why)]


def _notes_on_a_pass(first: Examination, findings: Sequence[Finding]) -> list[str]:
    notes = []
    contract = first.native.inputs.contract
    asked = any(isinstance(item, str) and item == MIRROR for item in contract.distinguishes)
    if not asked and is_blind_to_handedness(first.most_precise(), first.findings):
        notes.append(BLIND)
    rounding = max((finding.native_defect or 0.0 for finding in findings), default=0.0)
    if rounding > PLAIN_FAILURE:
        notes.append(
            f"Exact in float64, but in the model's own precision rounding reaches {rounding:.1e}."
        )
    return notes


def _result(finding: Finding, tolerance: Tolerance | None) -> Result:
    setting = finding.survey.setting
    return Result(
        finding.factor,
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


def _overall_defect(results: Iterable[Result]) -> float | None:
    return max((result.defect for result in results if result.defect is not None), default=None)


def _witness(finding: Finding, training: bool) -> Witness | None:
    if finding.witness is None:
        return None
    g, gap = finding.witness.element, finding.witness.gaps[finding.output]
    setting = finding.survey.setting
    return Witness(
        g.describe(),
        g.to_dict(),
        finding.output,
        _finite(gap.defect),
        _finite(gap.largest),
        finding.example,
        finding.nearby,
        setting.double,
        setting.weights != "given",
        training,
        finding.survey.subject.seed,
    )


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
