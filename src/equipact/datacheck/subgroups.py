"""Smaller groups to try, once a law is violated."""

import re
from collections.abc import Iterator

import numpy as np

from equipact.datacheck.report.results import MIRROR, ROTATION, LawResults
from equipact.groups import Group, product
from equipact.groups.subgroups import axial_subgroups, polygon_subgroups, rotation_subgroup

_SLIGHT = 0.05  # Of the whole group's effect: what an axis that is 3° off leaves.
_NEAR_AXIS = np.cos(np.radians(15))  # An estimate this near x, y or z may be that axis.


def candidates(group: Group, results: LawResults) -> Iterator[Group]:
    """Yield subgroups without the violated factors, the likeliest first."""
    failed = {finding.factor for finding in results.findings if finding.law == "violated"}
    kept = [f for f in group.factors if f.kind != "linear" and str(f.label) not in failed]
    linear = group.linear
    if linear is not None and not failed & {ROTATION, MIRROR, str(linear.factors[0].label)}:
        yield product([linear, *kept])
        return
    for smaller in _smaller(linear, ROTATION not in failed, results.axis):
        yield product([smaller, *kept])
    if kept:
        yield product(kept)


def has_oblique_axis(group: Group) -> bool:
    axis = getattr(group.linear, "axis", None)
    return axis is not None and max(axis) < 1


def is_slight(remaining: LawResults, whole: LawResults) -> bool:
    """Whether a subgroup is violated by no more than an error of a few degrees in its axis does."""
    left, original = (
        max((f.effect or 0.0 for f in results.findings if f.law == "violated"), default=np.inf)
        for results in (remaining, whole)
    )
    return left < _SLIGHT * original


def text_of(group: Group) -> str:
    return re.sub(r"\d\.\d{6,}(e-\d+)?", lambda number: f"{float(number[0]):.5f}", str(group))


def _smaller(
    linear: Group | None, rotations_hold: bool, axis: tuple[float, ...] | None
) -> Iterator[Group]:
    if rotations_hold:
        return rotation_subgroup(linear)
    if axis is None:
        return polygon_subgroups(linear)
    named = "xyz"[int(np.argmax(axis))]
    return axial_subgroups(linear, (named, axis) if max(axis) > _NEAR_AXIS else (axis,))
