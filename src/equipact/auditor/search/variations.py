"""Plausible inputs that reach code which the example does not. None is denser than the example,
but for one close pair."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.tensors import as_tensor, random_stream
from equipact.auditor.search.batches import every_other_graph
from equipact.auditor.verdicts.nearby import NEAR, jitter
from equipact.contracts.leaves import Leaf
from equipact.laws.arrays import like
from equipact.laws.rep import fields_of

SOME_GRAPHS = "with every other graph held still"

_CLOSE = 0.2  # of the usual distance between neighbors: below the guards that models have
_SPREAD = 3  # times: offsets meet clips, and some points lose every neighbor
_FEW, _MANY = 24, 48  # points; torch.cdist changes method at 26, and neighbor lists cut at 32
_GRID_NOISE = 0.15  # of the spacing: no ties, and no close pairs
_PADDED_SHARE = 4  # one entry in this many


def vary(inputs: Inputs, name: str, seed: int) -> Inputs | None:
    """The example with one of `VARIATIONS`, or None where that does not apply to it."""
    return VARIATIONS[name](inputs, random_stream(seed, name))


def _close_pair(inputs: Inputs, rng: np.random.Generator) -> Inputs | None:
    def pressed(points: Tensor) -> Tensor:
        if points.ndim > 1 and points.shape[-2] > 1:
            cloud = points[(0,) * (points.ndim - 2)]
            distances = (cloud - cloud[0]).norm(dim=1)
            nearest = int(distances.where(distances > 0, torch.inf).argmin())
            share = _CLOSE * inputs.neighbour_distance / (float(distances[nearest]) or math.inf)
            cloud[nearest] = torch.lerp(cloud[0], cloud[nearest], min(share, 1.0))
        return points

    return _with_points(inputs, pressed, rng)


def _spread_out(inputs: Inputs, rng: np.random.Generator) -> Inputs | None:
    if (points := inputs.points) is None or _has_cell(inputs):
        return None
    centre = points.mean(0)
    return _with_points(inputs, lambda cloud: centre + _SPREAD * (cloud - centre), rng)


def _more_points(inputs: Inputs, rng: np.random.Generator) -> Inputs | None:
    """Copies of the example's items, placed in a ball at its own density."""
    clouds = [leaf.law for leaf in inputs.arrays if leaf.law.traits.position]
    axis = next((name for law in clouds for name in law.axes[::-1] if name != "_"), None)
    count = inputs.axis_lengths().get(axis or "", 0)
    if inputs.points is None or not 1 < count < _FEW or _has_cell(inputs):
        return None
    if any(leaf.law.traits.index_into for leaf in inputs.arrays):
        return None  # the given edges, and not the points, set what each one sees
    order = torch.arange(_MANY) * count // _MANY  # sorted, so that a batch stays so

    def repeated(leaf: Leaf) -> Any:
        names, value = leaf.law.axis_names(len(leaf.shape)), leaf.value
        for place in (place for place, name in enumerate(names) if name == axis):
            value = like(as_tensor(value).index_select(place, order), value)
        return value

    centre, dim = inputs.points.mean(0), inputs.points.shape[1]
    radius = inputs.length * math.sqrt(1 + 2 / dim) + inputs.neighbour_distance / 2
    ball = math.pi ** (dim / 2) / math.gamma(dim / 2 + 1)
    spacing: float = radius * (ball / count) ** (1 / dim)

    def placed(points: Tensor) -> Tensor:
        if points.ndim < 2 or points.shape[-2] != _MANY:
            return points
        sites = rng.permutation(_grid_ball(dim)) + _GRID_NOISE * rng.normal(size=points.shape)
        return centre + spacing * torch.from_numpy(sites)

    return _with_points(inputs.map(repeated), placed, rng, near=False)


def _padded(inputs: Inputs, rng: np.random.Generator) -> Inputs | None:
    """A mask that is all true or all false gets the other value in its last entries."""

    def padded(leaf: Leaf) -> Any:
        axis = next((i for i, name in enumerate(leaf.law.axes) if name != "_"), None)
        if (
            axis is None
            or leaf.law.is_moved(inputs.contract.group)
            or len(leaf.law.sizes(leaf.shape)) > 1
        ):
            return leaf.value
        mask = as_tensor(leaf.value)
        is_flags = leaf.law.traits.mask or mask.dtype == torch.bool
        is_flags |= "mask" in leaf.name.casefold()
        if (
            not is_flags
            or mask.shape[axis] < _PADDED_SHARE
            or mask.unique().tolist() not in ([0], [1])
        ):
            return leaf.value
        tail = mask.movedim(axis, 0)[-(mask.shape[axis] // _PADDED_SHARE) :]
        tail.copy_(tail == 0)
        return like(mask, leaf.value)

    varied = inputs.map(padded)
    return varied if varied.differs_from(inputs) else None


def _with_points(
    inputs: Inputs, change: Callable[[Tensor], Tensor], rng: np.random.Generator, near: bool = True
) -> Inputs | None:
    """Change each block of points, from a jittered example so that a lattice leaves no ties."""
    if not inputs.neighbour_distance or inputs.images:
        return None

    def changed(leaf: Leaf) -> Any:
        if not any(field.traits.position for field in leaf.law.primitives):
            return leaf.value
        if not (value := as_tensor(leaf.value)).is_floating_point():
            return leaf.value
        for field, block in fields_of(leaf.law, value, inputs.contract.group):
            if field.traits.position:
                points = block if leaf.law.traits.position else block.movedim(-2, 0)
                points.copy_(change(points.double()))
        return like(value, leaf.value)

    return (jitter(inputs, NEAR, rng) if near else inputs).map(changed)


def _has_cell(inputs: Inputs) -> bool:
    periodic = np.any(getattr(inputs.nesting, "pbc", True))
    return bool(periodic) and any(leaf.law.traits.lattice for leaf in inputs.arrays)


def _grid_ball(dim: int) -> np.ndarray:
    """The `_MANY` sites of the unit grid that are nearest its centre, in at most 3 dimensions."""
    used = min(dim, 3)
    reach = math.ceil(_MANY ** (1 / used))
    sites = np.array(list(itertools.product(range(-reach, reach + 1), repeat=used)))
    nearest = sites[np.argsort((sites**2).sum(1), kind="stable")[:_MANY]]
    return np.pad(nearest, ((0, 0), (0, dim - used)))


# By the words that follow "the example" in a report. A stored witness names one, so they stay.
VARIATIONS: dict[str, Callable[[Inputs, np.random.Generator], Inputs | None]] = {
    SOME_GRAPHS: every_other_graph,
    "with padding in its mask": _padded,
    "with a close pair": _close_pair,
    "with its points spread out": _spread_out,
    f"with {_MANY} points": _more_points,
}
