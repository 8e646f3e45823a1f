"""Representations: laws that act on components by a matrix, and their direct sums."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, final

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor

from equipact.errors import ContractError
from equipact.groups import Element, Group, O
from equipact.groups.base import MAX_DIM
from equipact.groups.element import Array
from equipact.laws.arrays import full_precision, to_tensor
from equipact.laws.base import Axes, Law, Names, Shape
from equipact.laws.batched import BatchedElements
from equipact.utils.arguments import whole_number

MAX_COPIES = 1_000_000
MAX_FIELDS = 4_096


class Rep(Law):
    """The representation `v -> matrix(g) @ v` on the last axis. Layers take these as feature types.

    >>> from equipact import D, regular, vector
    >>> (2 * regular + vector).size(D(4))
    18
    """

    @abstractmethod
    def size(self, group: Group) -> int:
        """The number of components."""

    @abstractmethod
    def matrix(self, g: Element) -> Array:
        """The (size, size) matrix of g, in float64."""

    @property
    def fields(self) -> tuple[tuple[int, Rep], ...]:
        """(multiplicity, primitive) in channel order."""
        return ((1, self),)

    def layout(self, group: Group) -> list[tuple[int, int]]:
        """(multiplicity, size) of each field."""
        return [(copies, field.size(group)) for copies, field in self.fields]

    @property
    def is_linear(self) -> bool:
        """False for points, poses and boxes, which cannot be the features of a layer."""
        return True

    @property
    def rank(self) -> int:
        return 1

    def transform(self, g: Element, value: Tensor) -> Tensor:
        return self.transform_columns(g, value) if g.moves_space or any(g.shift) else value

    def transform_columns(self, g: Element, value: Tensor) -> Tensor:
        """Act on a last axis of exactly `size` components."""
        if g.matrix is None:
            return value if g.scale == 1 else value * self.stretch(g)
        return multiply(self.matrix(g), value)

    def transform_batch(self, gs: BatchedElements, value: Tensor) -> Tensor:
        gs = replace(gs, translation=None) if self.is_linear else gs
        return super().transform_batch(gs, value)

    @property
    def primitives(self) -> tuple[Rep, ...]:
        return tuple(field for _, field in self.fields)

    @property
    def polynomial_degree(self) -> int:
        return 1

    @property
    def spherical(self) -> tuple[int, int] | None:
        """(order, parity), if this is one irrep of O(3) in e3nn's basis."""
        return None

    def without_parity(self) -> Rep:
        return self

    def stretch(self, g: Element) -> float:
        """The factor that scaling brings."""
        return 1.0

    def check(self, group: Group, shape: Shape) -> None:
        if group.dim and shape[-1:] != (size := self.size(group),):
            remedy = "Check the law, and the group's dimension."
            if size in shape:
                remedy = (
                    f"If the components are on axis {shape.index(size)}, "
                    "transpose the tensor or name that axis xyz in the law."
                )
            raise ContractError(f"needs a last axis of {size}, got shape {shape}.\n{remedy}")

    def check_group(self, group: Group) -> None:
        if group.dim:
            self.size(group)

    def __add__(self, other: Rep) -> Sum:
        if not isinstance(other, Rep):
            raise ContractError(
                f"Cannot pack {other} into columns. Name axes last: (point + 4*scalar)[atom]."
            )
        return direct_sum((*self.fields, *other.fields))

    def __rmul__(self, copies: int) -> Sum:
        copies = whole_number("A multiplicity", copies, 1, MAX_COPIES, ContractError)
        if len(self.fields) == 1:
            return direct_sum([(copies * self.fields[0][0], self.fields[0][1])])
        return direct_sum(self.fields * min(copies, MAX_FIELDS))

    __mul__ = __rmul__

    @staticmethod
    def sum_text(fields: list[tuple[int, Rep]]) -> str:
        """The text of consecutive fields of this class."""
        return " + ".join(f"{n}*{field}" if n > 1 else str(field) for n, field in fields)


@final
@dataclass(frozen=True, repr=False)
class Sum(Rep):
    """A direct sum: packed columns, field by field."""

    parts: tuple[tuple[int, Rep], ...]

    @property
    def fields(self) -> tuple[tuple[int, Rep], ...]:
        return self.parts

    @property
    def is_linear(self) -> bool:
        return all(field.is_linear for _, field in self.parts)

    @property
    def polynomial_degree(self) -> int:
        return max(field.polynomial_degree for field in self.primitives)

    def size(self, group: Group) -> int:
        return sum(copies * field.size(group) for copies, field in self.parts)

    def matrix(self, g: Element) -> Array:
        blocks = (np.kron(np.eye(copies), field.matrix(g)) for copies, field in self.parts)
        return np.asarray(block_diag(*blocks))

    def split(self, group: Group | None, value: Tensor) -> list[tuple[Rep, Tensor]]:
        """Each field with its columns, shaped (..., multiplicity, size)."""
        if group is None or group.dim is None:
            group = self._space_of_width(value.shape[-1])
        self.check(group, tuple(value.shape))
        return list(zip(self.primitives, unpack(value, self.layout(group)), strict=True))

    def transform(self, g: Element, value: Tensor) -> Tensor:
        is_shifted = any(g.shift) and any(field.traits.on_canvas for field in self.primitives)
        return self.transform_columns(g, value) if g.moves_space or is_shifted else value

    def transform_columns(self, g: Element, value: Tensor) -> Tensor:
        return self._by_field(lambda field, b: field.transform_columns(g, b), space_of(g), value)

    def transform_batch(self, gs: BatchedElements, value: Tensor) -> Tensor:
        moved = []
        for field, block in self.split(gs.group, value):
            side = round(block.shape[-1] ** (1 / max(1, field.rank)))
            indices = block.unflatten(-1, [side] * field.rank) if field.rank > 1 else block
            moved.append(field.transform_batch(gs, indices).flatten(value.ndim - 1))
        return torch.cat(moved, -1)

    def is_moved(self, group: Group) -> bool:
        return any(field.is_moved(group) for field in self.primitives)

    def without_parity(self) -> Sum:
        return Sum(tuple((copies, field.without_parity()) for copies, field in self.parts))

    def constrain(self, given: Tensor, value: Tensor, group: Group, names: Names = ()) -> Tensor:
        def own(field: Rep, before: Tensor, after: Tensor) -> Tensor:
            # Packed scalars and tensors lack the axes along which their constraints are found.
            is_whole = field.traits.manifold or field.rank == 1
            return field.constrain(before, after, group) if is_whole else after

        return self._by_field(own, group, given, value)

    def residual(self, found: Tensor, expected: Tensor, group: Group | None = None) -> Tensor:
        if not any(field.traits.manifold for field in self.primitives):
            return super().residual(found, expected)
        return self._by_field(lambda field, a, b: field.residual(a, b), group, found, expected)

    def embedding(self, value: Tensor, group: Group) -> Tensor:
        return self._by_field(lambda field, block: field.embedding(block, group), group, value)

    def from_mean(self, mean: Tensor, group: Group) -> Tensor:
        pairs = zip(self.primitives, self.layout(group), strict=True)
        layout = [(n, len(field.embedding(torch.zeros(size), group))) for field, (n, size) in pairs]
        blocks = zip(self.primitives, unpack(mean, layout), strict=True)
        return torch.cat([field.from_mean(b, group).flatten(-2) for field, b in blocks], -1)

    def blank(self, value: Tensor, group: Group | None = None) -> Tensor:
        return self._by_field(lambda field, block: field.blank(block), group, value)

    def check_input(self, group: Group, value: Any) -> None:
        if any(field.traits.manifold for field in self.primitives):
            for field, block in self.split(group, to_tensor(value)):
                field.check_input(group, block.squeeze(-2))

    def _by_field(
        self, function: Callable[..., Tensor], group: Group | None, *values: Tensor
    ) -> Tensor:
        """Pack `function(field, *blocks)` of each field."""
        fields = zip(*(self.split(group, value) for value in values), strict=True)
        blocks = (function(pairs[0][0], *(block for _, block in pairs)) for pairs in fields)
        return torch.cat([block.flatten(-2) for block in blocks], -1)

    def check(self, group: Group, shape: Shape) -> None:
        is_planar = group.dim is None and any(field.traits.on_canvas for field in self.primitives)
        super().check(O(2) if is_planar else group, shape)

    def check_group(self, group: Group) -> None:
        for _, field in self.parts:
            field.check_group(group)

    def __str__(self) -> str:
        runs = itertools.groupby(self.parts, key=lambda part: type(part[1]))
        text = " + ".join(kind.sum_text(list(run)) for kind, run in runs)
        # `1*scalar` fixes the width, and `scalar` does not.
        alone = text == str(self.parts[0][1]) and not text.startswith("irreps")
        return f"1*{text}" if alone else text

    def _space_of_width(self, width: int) -> Group:
        spaces = (O(dim) for dim in (3, *range(1, MAX_DIM)))
        return next((space for space in spaces if self.size(space) == width), O(3))


def direct_sum(fields: Iterable[tuple[int, Rep]]) -> Sum:
    """Pack (multiplicity, primitive) pairs, merging equal neighbours."""
    runs = itertools.groupby((part for part in fields if part[0]), key=lambda part: part[1])
    parts = tuple((sum(copies for copies, _ in run), field) for field, run in runs)
    if not 0 < len(parts) <= MAX_FIELDS or sum(copies for copies, _ in parts) > MAX_COPIES:
        raise ContractError(
            f"A sum holds from 1 to {MAX_COPIES:,} fields, in at most {MAX_FIELDS:,} runs."
        )
    return Sum(parts)


def unpack(x: Tensor, layout: Sequence[tuple[int, int]], axis: int = -1) -> list[Tensor]:
    """One view for each field, with `axis` unfolded to its (multiplicity, size)."""
    # Indexed and not iterated, so that torch.fx can trace it.
    parts = x.split([n * size for n, size in layout], axis) if len(layout) > 1 else [x]
    return [parts[i].unflatten(axis, shape) for i, shape in enumerate(layout)]


def fields_of(law: Law, value: Tensor, group: Group) -> list[tuple[Law, Tensor]]:
    """Views of each packed field, with the components on the last axes."""
    if isinstance(law, Axes) and law.components:
        value = value.movedim(law.components, tuple(range(-len(law.components), 0)))
    if isinstance(law.bare, Sum):
        return list(law.bare.split(group, value))
    return [(law.bare, value)]


def spatial_parts(
    law: Law, value: Tensor, real: Tensor | None, group: Group
) -> Iterator[tuple[Law, Tensor, Tensor | None]]:
    """Yield (law, (..., dim) points or vectors, which of them `real` marks) from each field."""
    if not any(field.traits.spatial or field.traits.manifold for field in law.primitives):
        return
    flags = fields_of(law, value if real is None else real.expand(value.shape), group)
    for (field, block), (_, own) in zip(fields_of(law, value, group), flags, strict=True):
        for kind, part in field.spatial_parts(block) if block.numel() else ():
            if real is None or not isinstance(field, Rep):
                yield kind, part, None
            else:
                items = own.reshape(-1, field.size(group))[:, :1]
                yield kind, part, items.expand(-1, part[..., 0].numel() // len(items)).flatten()


def space_of(g: Element) -> Group | None:
    """The group that sets the sizes of fields: the element's own, or all of O(n)."""
    if g.group is not None and g.group.dim:
        return g.group
    dim = g.dim or (len(g.shift) if any(g.shift) else None)
    return O(dim) if dim else None


def multiply(matrix: Array, value: Tensor) -> Tensor:
    """`matrix @ v` along the last axis. Whole numbers stay whole where the matrix allows it."""
    if value.shape[-1:] != (len(matrix),):
        raise ContractError(f"Needs a last axis of {len(matrix)}, got shape {tuple(value.shape)}.")
    if not (value.is_floating_point() or value.is_complex()):
        moved = multiply(matrix, value.double())
        return moved.to(value.dtype) if (matrix == matrix.round()).all() else moved
    with full_precision(value) as wide:
        right = torch.as_tensor(matrix.T.copy(), dtype=wide.dtype, device=wide.device)
        return (wide @ right).to(value.dtype)
