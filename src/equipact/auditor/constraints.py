"""What an example obeys and a model may rely on, so that the inputs we make obey it too.

A float32 example obeys it only to within rounding, which a float64 run would blame on the model.
"""

from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.auditor.values import as_tensor, epsilon, like
from equipact.contracts.leaves import Leaf
from equipact.groups import Group
from equipact.laws import Image, Law, fixed, ignore
from equipact.laws.cartesian import CartesianTensor, Scalar, Vector
from equipact.laws.rep import fields_of
from equipact.laws.structure import Custom

_SLACK = 2e-6  # float64 data has often been prepared in float32


def constrained(leaf: Leaf, value: Any, group: Group) -> Any:
    """`value`, with exact unit vectors, frames, symmetric matrices and sums of 1 where the leaf
    has them to within rounding."""
    if leaf.law in (fixed, ignore) or isinstance(leaf.law.bare, Image):
        return value
    if not isinstance(value, Tensor | np.ndarray):
        return value
    given = as_tensor(leaf.value)
    if not given.is_floating_point() or given.numel() < 2:
        return value
    slack, result, changed = max(4 * epsilon(given), _SLACK), as_tensor(value), False
    blocks = (fields_of(leaf.law, tensor, group) for tensor in (given.double(), result))
    for (field, before), (_, after) in zip(*blocks, strict=True):
        exact = None
        if isinstance(field, Vector | Custom):
            exact = _unit(before, after.double(), slack)
        elif isinstance(leaf.law.bare, Scalar | CartesianTensor):
            exact = _symmetric(before, after.double(), slack, leaf.law)
            if exact is None and isinstance(field, Scalar):
                exact = _shares(before, after.double(), slack)
        if exact is not None:
            after.copy_(exact)
            changed = True
    return like(result, value) if changed else value


def in_pixel_range(start: Tensor, end: Tensor) -> Tensor:
    """`end`, folded back above 0 and below 1 if `start` keeps those bounds. A clamp makes ties."""
    if not start.is_floating_point() or start.min() < 0:
        return end
    if start.max() > 1:
        return end.abs()
    return torch.where((end < 0) | (end > 1), 1 - (end % 2 - 1).abs(), end)


def _unit(before: Tensor, after: Tensor, slack: float) -> Tensor | None:
    size, lengths = before.shape[-1], before.norm(dim=-1, keepdim=True)
    unit = (lengths - 1).abs() <= slack
    if size == 1 or not unit.any() or not (unit | (lengths == 0)).all():  # zeros are padding
        return None
    square = before.shape[-2:-1] == (size,)
    if square and (before @ before.mT - torch.eye(size)).abs().max() <= slack:
        left, _, right = torch.linalg.svd(after)
        return torch.as_tensor(left @ right)
    return torch.where(unit, after / after.norm(dim=-1, keepdim=True), 0.0)


def _symmetric(before: Tensor, after: Tensor, slack: float, law: Law) -> Tensor | None:
    names = law.axes if isinstance(law.bare, Scalar) else ()
    pairs = [(i, j) for i, j in combinations(range(len(names)), 2) if names[i] == names[j] != "_"]
    limit = slack * (before.max() - before.min())
    for i, j in [*pairs, (-2, -1)] if before.ndim > 1 and limit > 0 else ():
        square = before.shape[i] == before.shape[j] > 1
        if square and (before - before.transpose(i, j)).abs().max() <= limit:
            return (after + after.transpose(i, j)) / 2
    return None


def _shares(before: Tensor, after: Tensor, slack: float) -> Tensor | None:
    if before.min() < 0 or not before.frac().any():  # one-hot rows are codes, not shares
        return None
    for axis in reversed(range(before.ndim)):
        if (before.sum(axis) - 1).abs().max() <= slack:
            return after.abs() / after.abs().sum(axis, keepdim=True)
    return None
