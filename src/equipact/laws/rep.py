"""Representations: laws that act on components by a matrix, and their direct sums."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import final

import numpy as np
import torch
from scipy.linalg import block_diag
from torch import Tensor

from equipact.errors import ContractError
from equipact.groups import Element, Group, O
from equipact.groups.base import MAX_DIM
from equipact.groups.element import Array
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
        """False where a `point` adds the translation."""
        return True

    @property
    def rank(self) -> int:
        return 1

    def transform(self, g: Element, value: Tensor) -> Tensor:
        return self.transform_columns(g, value) if g.moves_space else value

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
        """The degree of the matrix, as a polynomial in the entries of the rotation."""
        return 1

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

    def transform_columns(self, g: Element, value: Tensor) -> Tensor:
        blocks = self.split(space_of(g), value)
        return torch.cat([field.transform_columns(g, b).flatten(-2) for field, b in blocks], -1)

    def transform_batch(self, gs: BatchedElements, value: Tensor) -> Tensor:
        moved = []
        for field, block in self.split(gs.group, value):
            indices = block.unflatten(-1, [gs.group.dim] * field.rank) if field.rank > 1 else block
            moved.append(field.transform_batch(gs, indices).flatten(value.ndim - 1))
        return torch.cat(moved, -1)

    def is_moved(self, group: Group) -> bool:
        return any(field.is_moved(group) for field in self.primitives)

    def without_parity(self) -> Sum:
        return Sum(tuple((copies, field.without_parity()) for copies, field in self.parts))

    def constrain(self, given: Tensor, value: Tensor, group: Group, names: Names = ()) -> Tensor:
        pairs = zip(self.split(group, given), self.split(group, value), strict=True)
        blocks = [
            field.constrain(before, after, group) if field.traits.direction else after
            for (field, before), (_, after) in pairs
        ]
        return torch.cat([block.flatten(-2) for block in blocks], -1)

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


def space_of(g: Element) -> Group | None:
    """The group that sets the sizes of fields: the element's own, or all of O(n)."""
    if g.group is not None and g.group.dim:
        return g.group
    return O(g.dim) if g.dim else None


def multiply(matrix: Array, value: Tensor) -> Tensor:
    """`matrix @ v` along the last axis. Whole numbers stay whole where the matrix allows it."""
    if value.shape[-1:] != (len(matrix),):
        raise ContractError(f"Needs a last axis of {len(matrix)}, got shape {tuple(value.shape)}.")
    if not (value.is_floating_point() or value.is_complex()):
        moved = multiply(matrix, value.double())
        return moved.to(value.dtype) if (matrix == matrix.round()).all() else moved
    # Autocast would round the action itself to half precision.
    with torch.autocast(value.device.type, enabled=False):
        return value @ torch.as_tensor(matrix.T.copy(), dtype=value.dtype, device=value.device)
