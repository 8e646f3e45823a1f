"""Many elements at once, one for each sample, acting differentiably."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from equipact.groups import Element, Group
from equipact.laws import Axes, Law, Rep, Sum, Wigner
from equipact.laws.base import COMPONENTS, Unchanged
from equipact.laws.cartesian import (
    VOIGT_COLUMNS,
    VOIGT_ROWS,
    CartesianTensor,
    Cell,
    Graded,
    Point,
    Scalar,
    Vector,
    Voigt,
)
from equipact.laws.finite import Labels
from equipact.laws.harmonics import spherical_harmonics
from equipact.laws.structure import Batch, Index

_VOIGT_PLACES = ((0, 5, 4), (5, 1, 3), (4, 3, 2))


@dataclass(frozen=True)
class Motions:
    """The maps `x -> scale[i] * matrix[i] @ x + translation[i]`. A part that is None does nothing.

    `Element` holds one map as constants. Here gradients reach the maps, which frames need, because
    they depend on the input. `handedness` is ±1, given apart since a matrix may be a projection.
    """

    group: Group
    matrix: Tensor | None = None
    handedness: Tensor | None = None
    translation: Tensor | None = None
    scale: Tensor | None = None

    @classmethod
    def linear(cls, group: Group, matrix: Tensor) -> Motions:
        return cls(group, matrix, torch.linalg.det(matrix.detach()).sign())

    def take(self, indices: Tensor) -> Motions:
        parts = (self.matrix, self.handedness, self.translation, self.scale)
        return Motions(self.group, *(None if part is None else part[indices] for part in parts))

    def act(self, law: Law, value: Tensor) -> Tensor:
        """Move `value[i]` by map i. The law's axis names count axis 0."""
        components = [axis for axis, name in enumerate(law.axes) if name == COMPONENTS]
        last = list(range(-len(components), 0))
        return self._act(law.bare, value.movedim(components, last)).movedim(last, components)

    def _act(self, law: Law, value: Tensor) -> Tensor:
        if isinstance(law, Sum):
            blocks = [self._field(field, block) for field, block in law.split(self.group, value)]
            return torch.cat([block.flatten(-2) for block in blocks], -1)
        if not is_moved(law, self.group):
            return value
        if self.matrix is not None and self.handedness is not None:
            value = self._turn(law, value, self.matrix, self.handedness)
        if self.scale is not None and isinstance(law, Graded | Point):
            value = _times(self.scale ** (law.degree if isinstance(law, Graded) else 1), value)
        if self.translation is not None and isinstance(law, Point):
            shift = _beside(self.translation, value)
            value = value + shift.reshape(len(value), *[1] * (value.ndim - 2), -1)
        return value

    def _field(self, field: Law, block: Tensor) -> Tensor:
        if isinstance(field, CartesianTensor):
            square = block.reshape(*block.shape[:-1], *[self.group.dim or 1] * field.order)
            return self._act(field, square).reshape(block.shape)
        return self._act(field, block)

    def _turn(self, law: Law, value: Tensor, matrix: Tensor, handedness: Tensor) -> Tensor:
        match law:
            case Scalar():
                return _times(handedness, value) if law.odd else value
            case Vector(odd=True):
                return _times(handedness, _multiply(matrix, value))
            case Vector() | Point() | Cell():
                return _multiply(matrix, value)
            case CartesianTensor():
                for _ in range(law.order):
                    value = _multiply(matrix, value).movedim(-1, -law.order)
                return value
            case Voigt():
                square = value[..., torch.tensor(_VOIGT_PLACES, device=value.device)]
                turned = _multiply(matrix, _multiply(matrix, square).mT)
                return turned[..., VOIGT_ROWS, VOIGT_COLUMNS]
            case Wigner():
                rotated = _multiply(_wigner(law.order, _times(handedness, matrix)), value)
                return rotated if law.parity > 0 else _times(handedness, rotated)
            case Labels():
                matrix = torch.eye(matrix.shape[-1]).repeat(len(matrix), 1, 1)
                matrix[:, 0, 0] = handedness
        return self._turn_by_elements(law, value, matrix)

    def _turn_by_elements(self, law: Law, value: Tensor, matrix: Tensor) -> Tensor:
        """Ask the law itself, once for each distinct matrix."""
        distinct, which = matrix.detach().cpu().unique(dim=0, return_inverse=True)
        order = which.argsort().to(value.device)
        parts = value[order].split(which.bincount().tolist())
        elements = [Element(matrix.numpy(), group=self.group) for matrix in distinct]
        moved = [law.transform(g, part) for g, part in zip(elements, parts, strict=True)]
        return torch.cat(moved)[order.argsort()]


def is_moved(law: Law, group: Group) -> bool:
    """Whether rotations, mirrors, translations or scaling can change a value with this law."""
    bare = law.bare
    if isinstance(bare, Sum):
        return any(is_moved(field, group) for _, field in bare.fields)
    if isinstance(bare, Scalar):
        return bare.odd or (bare.degree != 0 and group.has("scale"))
    return not isinstance(bare, Unchanged | Index | Batch)


def primitives(law: Law) -> list[Law]:
    """Return the laws that are packed into this one, or the law itself, without axis names."""
    return [field for _, field in law.bare.fields] if isinstance(law.bare, Rep) else [law.bare]


def with_sample_axis(law: Law) -> Law:
    """Return the law of a stack of such values."""
    return replace(law, names=("_", *law.names)) if isinstance(law, Axes) else law["_"]


def _beside(part: Tensor, value: Tensor) -> Tensor:
    return part.to(value.dtype if value.is_floating_point() else torch.float32).to(value.device)


def _times(factor: Tensor, value: Tensor) -> Tensor:
    return _beside(factor, value).reshape(-1, *[1] * (value.ndim - 1)) * value


def _multiply(matrix: Tensor, value: Tensor) -> Tensor:
    matrix = _beside(matrix, value)
    # Autocast would round the action itself to half precision.
    with torch.autocast(value.device.type, enabled=False):
        return torch.einsum("bij,b...j->b...i", matrix, value.to(matrix.dtype))


def _wigner(order: int, rotations: Tensor) -> Tensor:
    points, inverse = (part.to(rotations) for part in _harmonic_fit(order))
    return (inverse @ spherical_harmonics(order, points @ rotations.mT)).mT


@cache
def _harmonic_fit(order: int) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(order)
        points = torch.randn(8 * order + 8, 3, generator=generator, dtype=torch.float64)
        points = points / points.norm(dim=1, keepdim=True)
        return points, torch.linalg.pinv(spherical_harmonics(order, points))
