"""Real spherical harmonics and their Wigner matrices, in e3nn's basis."""

import math
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from equipact.groups.element import Array

MAX_ORDER = 16

Matrices = TypeVar("Matrices", Array, Tensor)


def spherical_harmonics(order: int, xyz: Tensor) -> Tensor:
    """The harmonic polynomials of one order l: (..., 3) -> (..., 2l + 1).

    On unit vectors their squares sum to 2l + 1. As in e3nn, y is the polar axis.

    >>> spherical_harmonics(1, torch.tensor([1.0, 0.0, 0.0]))
    tensor([1.7321, 0.0000, 0.0000])
    """
    x, y, z = xyz.unbind(-1)
    squared_radius = xyz.square().sum(-1)
    cosine, sine = torch.ones_like(x), torch.zeros_like(x)  # of (z + i x) ** m
    by_m = {}
    for m in range(order + 1):
        polar = _legendre(order, m, y, squared_radius)
        weight = (2 * order + 1) * math.factorial(order - m) / math.factorial(order + m)
        polar = polar * math.sqrt(2 * weight if m else weight)
        by_m[-m], by_m[m] = polar * sine, polar * cosine
        cosine, sine = cosine * z - sine * x, sine * z + cosine * x
    return torch.stack([by_m[m] for m in range(-order, order + 1)], dim=-1)


def _legendre(order: int, m: int, height: Tensor, squared_radius: Tensor) -> Tensor:
    """The associated Legendre function without its factor sin^m, made homogeneous."""
    before = torch.zeros_like(height)
    current = torch.full_like(height, float(math.prod(range(1, 2 * m, 2))))
    for n in range(m + 1, order + 1):
        following = (2 * n - 1) * height * current - (n + m - 1) * squared_radius * before
        before, current = current, following / (n - m)
    return current


def wigner(order: int, matrix: Matrices) -> Matrices:
    """D with `Y(A x) = D Y(x)` for orthogonal (..., 3, 3) A, so of parity (-1)^l."""
    if order < 2:
        return matrix * 1.0 if order else matrix[..., :1, :1] * 0.0 + 1
    if not isinstance(matrix, Tensor):
        return wigner(order, torch.from_numpy(np.array(matrix, dtype=np.float64))).numpy()
    points, inverse = (torch.from_numpy(part).to(matrix) for part in _fit(order))
    return (inverse @ spherical_harmonics(order, points @ matrix.mT)).mT


@cache
def _fit(order: int) -> tuple[Array, Array]:
    points = np.random.default_rng(order).normal(size=(8 * order + 8, 3))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    values = spherical_harmonics(order, torch.from_numpy(points)).tolist()
    return points, np.linalg.pinv(values)
