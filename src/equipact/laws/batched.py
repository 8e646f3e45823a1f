"""Many group elements at once, one for each sample, as tensors that gradients can reach."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from equipact.groups import Element, Group
from equipact.laws.arrays import full_precision


@dataclass(frozen=True)
class BatchedElements:
    """The maps `x -> scale[i] * matrix[i] @ x + translation[i]`. A part that is None does nothing.

    Frames depend on the input, so their maps need gradients, which `Element` cannot carry.
    `det` is ±1, and is given apart because a frame's matrix may be a projection.
    """

    group: Group
    matrix: Tensor | None = None
    det: Tensor | None = None
    translation: Tensor | None = None
    scale: Tensor | None = None

    @classmethod
    def linear(cls, group: Group, matrix: Tensor) -> BatchedElements:
        return cls(group, matrix, torch.linalg.det(matrix.detach()).sign())

    def take(self, indices: Tensor) -> BatchedElements:
        parts = (self.matrix, self.det, self.translation, self.scale)
        return BatchedElements(self.group, *(None if p is None else p[indices] for p in parts))

    def one_by_one(self, transform: Callable[[Element, Tensor], Tensor], value: Tensor) -> Tensor:
        """Call `transform` once for each distinct element, which it sees as constants."""
        named = {"matrix": self.matrix, "translation": self.translation, "scale": self.scale}
        parts = {name: part.detach().cpu() for name, part in named.items() if part is not None}
        if not parts or not len(value):
            return value
        keys = torch.cat([part.reshape(len(part), -1) for part in parts.values()], 1)
        which = keys.unique(dim=0, return_inverse=True)[1]
        order, moved = which.argsort(), []
        for rows in order.split(which.bincount().tolist()):
            own: dict[str, Any] = {name: part[rows[0]].tolist() for name, part in parts.items()}
            moved.append(transform(Element(**own, group=self.group), value[rows]))
        return torch.cat(moved)[order.argsort()]


def per_sample(part: Tensor, value: Tensor) -> Tensor:
    """A (samples, ...) tensor in the value's precision, shaped to broadcast against it."""
    part = _beside(part, value)
    return part.reshape(len(part), *[1] * (value.ndim - part.ndim), *part.shape[1:])


def multiply_each(matrices: Tensor, value: Tensor) -> Tensor:
    """`matrices[i] @ v` along the last axis of `value[i]`."""
    value = value if value.is_floating_point() else value.float()
    with full_precision(value) as wide:
        return torch.einsum("bij,b...j->b...i", _beside(matrices, wide), wide).to(value.dtype)


def _beside(part: Tensor, value: Tensor) -> Tensor:
    return part.to(value.dtype if value.is_floating_point() else torch.float32).to(value.device)
