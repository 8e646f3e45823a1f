"""Spherical harmonics of all edges' directions, by a recurrence that takes few operations."""

import math

import torch
from torch import Tensor

from equipact.laws.coupling import clebsch_gordan


class EdgeHarmonics:
    """Y(direction) · envelope for orders 0 to `max_order`: (E, 3), (E, 1) -> (E, components)."""

    def __init__(self, max_order: int) -> None:
        self.max_order = max_order
        self._recurrence = [_raising_matrix(order) for order in range(1, max_order)]

    def __call__(self, directions: Tensor, envelope: Tensor | None) -> Tensor:
        # Edges come last until the end: torch's operations are slow along an axis of 3.
        direction = directions.T.contiguous()
        y = [torch.ones_like(direction[:1]) if envelope is None else envelope.T]
        if self.max_order:
            y.append(y[0] * math.sqrt(3) * direction)
        for matrix in self._recurrence:
            y.append(matrix.to(direction).T @ (y[-1][:, None] * direction).flatten(0, 1))
        return torch.cat(y).T.contiguous()


def _raising_matrix(order: int) -> Tensor:
    """The matrix that takes the flattened Y_l(u) ⊗ u to Y_(l+1)(u)."""
    table = clebsch_gordan(order, 1, order + 1)
    # Along the polar axis only the middle harmonic is not zero, and it is sqrt(2l + 1).
    scale = math.sqrt((2 * order + 3) / (2 * order + 1)) / table[order, 1, order + 1]
    return torch.from_numpy(scale * table).flatten(0, 1)
