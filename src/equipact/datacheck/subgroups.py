"""Smaller groups to try, once a law is violated."""

import re
from collections.abc import Iterator

import numpy as np

from equipact.datacheck.report.results import LawResults
from equipact.groups import SO, Group, O, Orthogonal, Polygon, product

_SLIGHT = 0.05  # Of the whole group's effect: what an axis that is 3° off leaves.
_NEAR_AXIS = np.cos(np.radians(15))  # An estimate this near x, y or z may be that axis.


def factor_name(factor: Group) -> str:
    if factor.permuted_axes:
        return f"permutation of {factor.permuted_axes[0]}"
    return "generated group" if factor.kind == "linear" else factor.kind


def candidates(group: Group, results: LawResults) -> Iterator[Group]:
    """Yield subgroups without the violated factors, the likeliest first."""
    failed = {finding.factor for finding in results.findings if finding.law == "violated"}
    kept = [f for f in group.factors if f.kind != "linear" and factor_name(f) not in failed]
    linear = group.linear
    if linear is not None and not failed & {"rotation", "mirror", "generated group"}:
        yield product([linear, *kept])
        return
    for smaller in _smaller(linear, "rotation" not in failed, results.axis):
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
    if isinstance(linear, Orthogonal) and rotations_hold:
        yield Orthogonal(linear.n, False, linear.axis)
    elif isinstance(linear, Orthogonal) and axis is not None:
        named = "xyz"[int(np.argmax(axis))]
        for direction in (named, axis) if max(axis) > _NEAR_AXIS else (axis,):
            yield from [O(2, direction)] * linear.mirrors
            yield SO(2, direction)
    elif isinstance(linear, Polygon) or (isinstance(linear, Orthogonal) and linear.n == 2):
        whole = linear.order if isinstance(linear, Polygon) else 0
        for order in (whole,) if rotations_hold else (8, 6, 4, 3, 2, 1):
            for mirrors in (True, False) if linear.mirrors and not rotations_hold else (False,):
                if (
                    whole % order == 0
                    and (rotations_hold or order != whole)
                    and order + mirrors > 1
                ):
                    yield Polygon(order, mirrors, linear.axis)
