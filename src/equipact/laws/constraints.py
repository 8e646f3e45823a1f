"""Constraints that an example obeys to within rounding, imposed exactly on a nearby value.

A model may rely on them. A float32 example obeys them only roughly, which a float64 run would
blame on the model. Each function returns `value` itself where `given` has no such constraint.
"""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from equipact.laws.arrays import epsilon

_LEAST_SLACK = 2e-6  # float64 data has often been prepared in float32


def unit_vectors(given: Tensor, value: Tensor) -> Tensor:
    """Keep unit vectors of unit length, and orthonormal frames orthonormal."""
    if not _is_measurable(given):
        return value
    before, after, slack = given.double(), value.double(), _slack(given)
    size, lengths = before.shape[-1], before.norm(dim=-1, keepdim=True)
    unit = (lengths - 1).abs() <= slack
    if size == 1 or not unit.any() or not (unit | (lengths == 0)).all():  # zeros are padding
        return value
    square = before.shape[-2:-1] == (size,)
    if square and (before @ before.mT - torch.eye(size)).abs().max() <= slack:
        left, _, right = torch.linalg.svd(after)
        return torch.as_tensor(left @ right)
    return torch.where(unit, after / after.norm(dim=-1, keepdim=True), 0.0)


def momenta(given: Tensor, value: Tensor) -> Tensor:
    """Keep four-momenta in the forward light cone, and massless ones on it, by their energies."""
    if not _is_measurable(given):
        return value
    before, after, slack = given.double(), value.double(), _slack(given)
    energy = before[..., :1]
    inside = 1 - (before[..., 1:] / energy).square().sum(-1, keepdim=True)  # mass² over energy²
    is_padding = (before == 0).all(-1, keepdim=True)
    if not (is_padding | ((energy > 0) & (inside >= -slack))).all():
        return value
    if (is_padding | (inside <= slack)).all():
        inside = torch.zeros_like(inside)
    squared = after[..., 1:].square().sum(-1, keepdim=True) + inside * after[..., :1].square()
    return torch.cat([squared.clamp(min=0).sqrt(), after[..., 1:]], -1).masked_fill(is_padding, 0)


def symmetric(given: Tensor, value: Tensor, names: Sequence[str] = ()) -> Tensor:
    """Keep a matrix symmetric, in two axes of one name or in the last two."""
    if not _is_measurable(given):
        return value
    before = given.double()
    pairs = [(i, j) for i, j in combinations(range(len(names)), 2) if names[i] == names[j] != "_"]
    limit = _slack(given) * (before.max() - before.min())
    for i, j in [*pairs, (-2, -1)] if before.ndim > 1 and limit > 0 else ():
        square = before.shape[i] == before.shape[j] > 1
        if square and (before - before.transpose(i, j)).abs().max() <= limit:
            return (value.double() + value.transpose(i, j)) / 2
    return value


def probabilities(given: Tensor, value: Tensor) -> Tensor:
    """Keep sums of 1 along an axis. One-hot rows are codes, and are left alone."""
    if not _is_measurable(given) or given.min() < 0 or not given.frac().any():
        return value
    for axis in reversed(range(given.ndim)):
        if (given.double().sum(axis) - 1).abs().max() <= _slack(given):
            sizes = value.double().abs()
            return sizes / sizes.sum(axis, keepdim=True)
    return value


def pixel_range(given: Tensor, value: Tensor) -> Tensor:
    """Keep pixels above 0, and below 1, by folding them back. A clamp would make ties."""
    if not given.is_floating_point() or given.min() < 0:
        return value
    if given.max() > 1:
        return value.abs()
    return torch.where((value < 0) | (value > 1), 1 - (value % 2 - 1).abs(), value)


def _is_measurable(given: Tensor) -> bool:
    return given.is_floating_point() and given.numel() > 1


def _slack(given: Tensor) -> float:
    return max(4 * epsilon(given), _LEAST_SLACK)
