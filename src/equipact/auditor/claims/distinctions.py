"""The other half of a contract: what must change the outputs."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from equipact.auditor.report.records import Claim
from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.outputs import Outputs
from equipact.auditor.verdicts.baseline import Baseline, Trial
from equipact.auditor.verdicts.example import ExampleResult
from equipact.auditor.verdicts.rounding import Rounding
from equipact.contracts.contract import MIRROR, Distinction
from equipact.errors import ContractError, EquipactError
from equipact.groups import Element, Factor

BLIND = (
    "The model is blind to handedness: mirror images get the same result. "
    "To tell them apart it needs an odd term, such as a triple product."
)


def check_distinction(baseline: Baseline, item: Distinction, number: int) -> Claim:
    if isinstance(item, tuple):
        first, second = (Inputs.read(baseline.inputs.contract, example) for example in item)
        pair = Baseline(baseline.runner, first, baseline.setting)
        second = second.in_float64() if baseline.setting.double else second
        found = pair.call(second, f"the second example of pair {number}")
        return _judge(f"pair {number} differs", pair, Element(), pair.base, found)
    g = _mirror(baseline) if isinstance(item, str) else item
    name = "mirror images differ" if item == MIRROR else f"a {g.describe()} changes the output"
    claim = _under_element(name, baseline, g)
    if claim.verdict != "broken":
        return claim
    nearby = _under_element(name, Baseline(baseline.runner, baseline.near, baseline.setting), g)
    points = baseline.inputs.points
    flat = item == MIRROR and points is not None and len(points) <= points.shape[1]
    if nearby.verdict == "holds" or flat:
        detail = "The example is its own image, so nothing could tell them apart. Give another."
        return replace(claim, verdict="inconclusive", detail=detail)
    return replace(claim, detail=BLIND) if item == MIRROR else claim


def is_blind_to_handedness(result: ExampleResult) -> bool:
    """Whether a model of points gives a mirror image nothing but the mirrored result."""
    baseline = result.most_precise()
    points = baseline.inputs.points
    if points is None or len(points) <= points.shape[1] or baseline.group.linear is None:
        return False
    laws = baseline.inputs.contract.laws().values()
    if any(field.traits.manifold for law in laws for field in law.primitives):
        return False  # a right-handed frame has no mirror image
    if mirrors := [finding for finding in result.findings if finding.factor == Factor("mirror")]:
        polar = all(output.law.without_parity() == output.law for output in baseline.base.values())
        return polar and all(finding.verdict == "holds" for finding in mirrors)
    with suppress(EquipactError):
        return check_distinction(baseline, MIRROR, 0).verdict == "broken"
    return False


def _mirror(baseline: Baseline) -> Element:
    points = baseline.inputs.points
    dim = baseline.group.dim or (2 if points is None else points.shape[1])
    return Element(np.diag([-1.0] + [1.0] * (dim - 1)))


def _under_element(name: str, baseline: Baseline, g: Element) -> Claim:
    """A vector that merely follows the mirror tells nothing, so it is moved before comparing."""
    found = baseline.call(baseline.inputs.moved(g), f"the example after a {g.describe()}")
    expected: Outputs = {}
    for key, output in baseline.base.items():
        with suppress(ContractError):  # the law may have no meaning outside its group
            expected |= baseline.expected(g, {key: output.declared(output.law.without_parity())})
    return _judge(name, baseline, g, expected, found)


def _judge(name: str, baseline: Baseline, g: Element, expected: Outputs, found: Outputs) -> Claim:
    trial = Trial(Factor("combined"), g, baseline.compare(expected, found), True)
    rounding = Rounding(baseline)
    usable = [
        key
        for key, error in trial.errors.items()
        if np.isfinite(error.norm) and key not in baseline.random
    ]
    if not usable:
        return Claim(name, "inconclusive", None, "No output is finite and repeatable.")
    change = max(trial.errors[key].defect for key in usable)
    if any(trial.errors[key].norm > rounding.floor(key, trial) for key in usable):
        return Claim(name, "holds", change)
    return Claim(name, "broken", change, "The outputs agree to rounding.")
