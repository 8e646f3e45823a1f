"""The other half of a contract: what must change the outputs."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from equipact.auditor.candidates import with_axes
from equipact.auditor.findings import Finding
from equipact.auditor.inputs import Inputs
from equipact.auditor.outputs import Outputs
from equipact.auditor.report import Claim
from equipact.auditor.rounding import Rounding
from equipact.auditor.survey import Survey, Trial
from equipact.contracts.contract import MIRROR, Distinction
from equipact.errors import ContractError, EquipactError
from equipact.groups import Element
from equipact.laws import Image, Law, Rep, Sum, Wigner, scalar
from equipact.laws.cartesian import Scalar, Vector
from equipact.laws.finite import Labels

BLIND = (
    "The model is blind to handedness: mirror images get the same result. "
    "To tell them apart it needs an odd term, such as a triple product."
)


def check_distinction(survey: Survey, item: Distinction, number: int) -> Claim:
    if isinstance(item, tuple):
        first, second = (Inputs.read(survey.inputs.contract, example) for example in item)
        pair = Survey(survey.subject, first, survey.setting)
        second = second.in_float64() if survey.setting.double else second
        found = pair.call(second, f"the second example of pair {number}")
        return _judge(f"pair {number} differs", pair, Element(), pair.base, found)
    g = _mirror(survey) if isinstance(item, str) else item
    name = "mirror images differ" if item == MIRROR else f"a {g.describe()} changes the output"
    claim = _under_element(name, survey, g)
    if claim.verdict != "broken":
        return claim
    nearby = _under_element(name, Survey(survey.subject, survey.near, survey.setting), g)
    points = survey.inputs.points
    flat = item == MIRROR and points is not None and len(points) <= points.shape[1]
    if nearby.verdict == "holds" or flat:
        detail = "The example is its own image, so nothing could tell them apart. Give another."
        return replace(claim, verdict="inconclusive", detail=detail)
    return replace(claim, detail=BLIND) if item == MIRROR else claim


def is_blind_to_handedness(survey: Survey, findings: Sequence[Finding]) -> bool:
    """Whether a model of points gives a mirror image nothing but the mirrored result."""
    points = survey.inputs.points
    if points is None or len(points) <= points.shape[1] or survey.group.linear is None:
        return False
    if mirrors := [finding for finding in findings if finding.factor == "mirror"]:
        polar = all(_polar(reading.law) == reading.law for reading in survey.base.values())
        return polar and all(finding.verdict == "holds" for finding in mirrors)
    with suppress(EquipactError):
        return check_distinction(survey, MIRROR, 0).verdict == "broken"
    return False


def _mirror(survey: Survey) -> Element:
    points = survey.inputs.points
    dim = survey.group.dim or (2 if points is None else points.shape[1])
    return Element(np.diag([-1.0] + [1.0] * (dim - 1)))


def _under_element(name: str, survey: Survey, g: Element) -> Claim:
    """A vector that merely follows the mirror tells nothing, so it is moved before comparing."""
    found = survey.call(survey.inputs.moved(g), f"the example after a {g.describe()}")
    expected: Outputs = {}
    for output, reading in survey.base.items():
        with suppress(ContractError):  # the law may have no meaning outside its group
            expected |= survey.expected(g, {output: reading.declared(_polar(reading.law))})
    return _judge(name, survey, g, expected, found)


def _judge(name: str, survey: Survey, g: Element, expected: Outputs, found: Outputs) -> Claim:
    trial, rounding = Trial(name, g, survey.gaps(expected, found), True), Rounding(survey)
    usable = [
        output
        for output, gap in trial.gaps.items()
        if np.isfinite(gap.norm) and output not in survey.random
    ]
    if not usable:
        return Claim(name, "inconclusive", None, "No output is finite and repeatable.")
    change = max(trial.gaps[output].defect for output in usable)
    if any(trial.gaps[output].norm > rounding.floor(output, trial) for output in usable):
        return Claim(name, "holds", change)
    return Claim(name, "broken", change, "The outputs agree to rounding.")


def _polar(law: Law) -> Law:
    """The law of an output that knows nothing of handedness."""
    bare = law.bare
    if isinstance(bare, Image):
        bare = Image(_polar_field(bare.channels))
    elif isinstance(bare, Rep):
        bare = _polar_field(bare)
    return law if bare == law.bare else with_axes(bare, law.axes)


def _polar_field(field: Rep) -> Rep:
    if isinstance(field, Sum):
        return Sum(tuple((copies, _polar_field(part)) for copies, part in field.fields))
    if isinstance(field, Wigner):
        return replace(field, parity=(-1) ** field.order)
    if isinstance(field, Scalar | Vector):
        return replace(field, odd=False)
    return scalar if isinstance(field, Labels) else field
