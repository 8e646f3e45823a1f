"""Elements that random draws miss: made from the example, or aimed at an idle threshold."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy.linalg import expm
from torch import Tensor

from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.tensors import as_tensor, finite
from equipact.auditor.search.coverage import Site, Threshold
from equipact.groups import Element, HaarSampler
from equipact.groups.element import Array
from equipact.laws.rep import fields_of

Thresholds = dict[Site, Threshold]

_SMALL_ANGLE = 1e-3  # radians: its square is negligible, and float32 still resolves it
_REACHES = 0.999  # of the limit, allowing for the estimate's error
_PAST_THE_LIMIT = 3  # times the way to it, so that most entries cross
_MAX_ROTATED = 3  # dimensions; each plane of rotation costs a call


def aligning(inputs: Inputs) -> Iterator[Element]:
    """Rotations that put a bond on each axis, and its plane with a third point on a coordinate
    plane. Code that builds a frame from a fixed axis fails there."""
    sampler = _rotations(inputs)
    if sampler is None or (directions := _directions(inputs)) is None:
        return
    n = sampler.plane.shape[1]
    frame = np.linalg.qr(np.c_[(directions @ sampler.plane).T, np.eye(n)])[0].T
    frame[0] *= np.sign(frame[0] @ (directions[0] @ sampler.plane)) or 1
    for axis in range(n):
        matrix = np.roll(frame, axis, 0)
        matrix[axis - 1] *= np.sign(np.linalg.det(matrix))
        yield Element(sampler.embed(matrix))


def rotating_past(
    inputs: Inputs, idle: Thresholds, observe: Callable[[Element], Thresholds]
) -> Iterator[tuple[Site, Element]]:
    """For each threshold that some pose reaches, the rotation that goes farthest past it.

    A component of a vector is `u cos θ + |∇u| sin θ` along the gradient ∇u over rotations, and so
    is its absolute value near the peak. One small rotation in each plane gives every entry's ∇u.
    """
    sampler = _rotations(inputs)
    if sampler is None or not idle:
        return
    axes = np.eye(sampler.plane.shape[1])
    planes = [np.outer(a, b) - np.outer(b, a) for i, a in enumerate(axes) for b in axes[:i]]
    nearby = [observe(Element(sampler.embed(expm(_SMALL_ANGLE * x)))) for x in planes]
    for site, threshold in idle.items():
        if (found := _slopes(threshold, [seen.get(site) for seen in nearby])) is None:
            continue
        values, limit, slopes = found[0], found[1], found[2] / _SMALL_ANGLE
        side = (limit - values).sign()
        steepness = slopes.norm(dim=0)
        beyond = torch.hypot(values, steepness) - _REACHES * side * limit
        best = int(beyond.where(steepness > 0, -torch.inf).argmax())
        if beyond[best] > 0 and steepness[best] > 0:
            angle = side[best] * torch.atan2(steepness[best], side[best] * values[best])
            weights = (angle * slopes[:, best] / steepness[best]).numpy()
            yield site, Element(sampler.embed(expm(np.tensordot(weights, planes, 1))))


def translating_past(
    step: Array, idle: Thresholds, observe: Callable[[Element], Thresholds]
) -> Iterator[tuple[Site, Element]]:
    """For each threshold on coordinates, the multiple of `step` that takes them past it."""
    moved = observe(Element(translation=step)) if idle else {}
    for site, threshold in idle.items():
        if (found := _slopes(threshold, [moved.get(site)])) is not None:
            values, limit, (slope,) = found
            best = int(slope.abs().argmax())
            # An invariant moves by rounding, and a coordinate by a component of the step.
            if slope[best].abs() > _SMALL_ANGLE * np.abs(step).max():
                way = float((limit - values)[best] / slope[best])
                yield site, Element(translation=_PAST_THE_LIMIT * way * step)


def _slopes(
    threshold: Threshold, nearby: list[Threshold | None]
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Flat values, limits and the values' changes, with the side that moves as the values."""
    seen = [t for t in nearby if t is not None and t.values.shape == threshold.values.shape]
    if len(seen) < len(nearby):
        return None
    values, limit = finite(threshold.values).flatten(), finite(threshold.limit).flatten()
    of_values = torch.stack([finite(t.values).flatten() - values for t in seen])
    of_limit = torch.stack([finite(t.limit).flatten() - limit for t in seen])
    if of_limit.norm() > of_values.norm():
        return limit, values, of_limit - of_values
    return values, limit, of_values - of_limit


def _rotations(inputs: Inputs) -> HaarSampler | None:
    sampler = None if inputs.images else HaarSampler.of(inputs.contract.group)
    fits = sampler and sampler.continuous and 1 < sampler.continuous.n <= _MAX_ROTATED
    return sampler if fits else None


def _directions(inputs: Inputs) -> Array | None:
    """From the first point to its two nearest neighbors, or else the first two vectors."""
    if inputs.points is not None and len(inputs.points) > 1:
        offsets = inputs.points - inputs.points[0]
        rows = offsets[offsets.norm(dim=1).argsort()]
    else:
        blocks = [
            finite(block).double().reshape(-1, block.shape[-1])
            for leaf in inputs.arrays
            if any(field.traits.spatial for field in leaf.law.primitives)
            for field, block in fields_of(leaf.law, as_tensor(leaf.value), inputs.contract.group)
            if field.traits.spatial and not block.is_complex()
        ]
        rows = torch.cat(blocks) if blocks else torch.zeros(0, 1)
    rows = rows[rows.any(1)][:2]
    return rows.numpy() if len(rows) else None
