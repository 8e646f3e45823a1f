"""What every law offers, and the naming of axes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, TypeAlias, final

import numpy as np
import torch
from torch import Tensor

from equipact.errors import ContractError
from equipact.groups import Element, Group
from equipact.groups.permutations import axis_name

Shape: TypeAlias = tuple[int, ...]
COMPONENTS = "xyz"


class Law(ABC):
    """How a value changes under a group. Its `str` is text that `parse_law` reads back."""

    def act(self, g: Element, value: Any) -> Any:
        """Return g·value, as the same kind of object. The value is never edited.

        >>> from equipact import Element, vector
        >>> vector.act(Element(matrix=[[0, -1], [1, 0]]), np.array([1.0, 0.0]))
        array([0., 1.])
        """
        if isinstance(value, Tensor):
            if value.layout == torch.strided:
                return self.transform(g, value)
            return self.transform(g, value.to_dense()).to_sparse(layout=value.layout)
        array = np.asarray(value)
        if array.dtype.kind in "biufc":
            moved = self.transform(g, from_array(array)).numpy()
        else:
            # Words, such as element symbols, can be reordered by their places.
            places = self.transform(g, torch.arange(array.size).reshape(array.shape))
            moved = array.ravel()[places.numpy()]
        return moved.tolist() if isinstance(value, int | float | str | list | tuple) else moved

    @abstractmethod
    def transform(self, g: Element, value: Tensor) -> Tensor:
        """`act`, for a dense tensor."""

    def check(self, group: Group, shape: Shape) -> None:
        """Raise `ContractError`, with what is needed and the remedy, if the shape does not fit."""
        return

    def check_group(self, group: Group) -> None:
        """Raise `ContractError` if this law has no meaning under the group."""
        return

    @property
    def bare(self) -> Law:
        """The law without its axis names."""
        return self

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of the leading axes."""
        return ()

    @property
    def rank(self) -> int:
        """How many trailing axes hold components."""
        return 0

    def sizes(self, shape: Shape) -> list[tuple[str, int]]:
        """The length of each named axis."""
        return []

    def __getitem__(self, names: str | tuple[str, ...]) -> Law:
        """Name the leading axes: `_` is one that nothing permutes, `xyz` holds components."""
        names = (names,) if isinstance(names, str) else names
        if not isinstance(names, tuple):
            raise ContractError(f'Axes are named, as in vector["atom"]; got {names!r}.')
        names = tuple(COMPONENTS if str(name).lower() == COMPONENTS else name for name in names)
        return Axes(self, names) if names else self

    @abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return str(self)


@final
@dataclass(frozen=True, repr=False)
class Axes(Law):
    """A law whose leading axes have names."""

    law: Law
    names: tuple[str, ...]

    def __post_init__(self) -> None:
        if isinstance(self.law, Axes):
            raise ContractError("Name all axes in one bracket, as in vector[_, atom].")
        if self.law == Unchanged("ignore"):
            raise ContractError("ignore takes no axes, since nothing is checked. Write ignore.")
        for name in self.names:
            if name not in ("_", COMPONENTS):
                axis_name(name)
        if self.components and len(self.components) != max(1, self.law.rank):
            raise ContractError(f"{self} must name xyz {max(1, self.law.rank)} time(s).")

    @property
    def bare(self) -> Law:
        return self.law

    @property
    def axes(self) -> tuple[str, ...]:
        return self.names

    @property
    def components(self) -> tuple[int, ...]:
        return tuple(axis for axis, name in enumerate(self.names) if name == COMPONENTS)

    def act(self, g: Element, value: Any) -> Any:
        if type(self.law).act is Law.act:
            return super().act(g, value)
        reordered = Axes(Unchanged("fixed"), self.names).act(g, value)
        return self.law.act(g, reordered)

    def transform(self, g: Element, value: Tensor) -> Tensor:
        for axis, name in enumerate(self.names):
            value = reorder(g, name, value, axis)
        last = tuple(range(-len(self.components), 0))
        if not last:
            return self.law.transform(g, value)
        moved = self.law.transform(g, value.movedim(self.components, last))
        return moved.movedim(last, self.components)

    def check(self, group: Group, shape: Shape) -> None:
        needed = len(self.names) + (0 if self.components else self.law.rank)
        if len(shape) < needed:
            raise ContractError(
                f"needs at least {needed} axes, got shape {shape}.\n"
                "Name only the axes that the value has."
            )
        rest = [size for axis, size in enumerate(shape) if axis not in self.components]
        self.law.check(group, (*rest, *(shape[axis] for axis in self.components)))

    def check_group(self, group: Group) -> None:
        self.law.check_group(group)

    def sizes(self, shape: Shape) -> list[tuple[str, int]]:
        named = zip(self.names, shape, strict=False)
        return [pair for pair in named if pair[0] not in ("_", COMPONENTS)] + self.law.sizes(shape)

    def __str__(self) -> str:
        text = str(self.law)
        packed = " + " in text or "*" in text.partition("(")[0]
        return f"{f'({text})' if packed else text}[{', '.join(self.names)}]"


@final
@dataclass(frozen=True, repr=False)
class Unchanged(Law):
    """`fixed`, which is passed as it is, and `ignore`, which is not checked."""

    name: str

    def transform(self, g: Element, value: Tensor) -> Tensor:
        return value

    def __str__(self) -> str:
        return self.name


def from_array(array: np.ndarray) -> Tensor:
    """A copy, since torch reads neither reversed strides nor the other byte order."""
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def reorder(g: Element, name: str | None, value: Tensor, axis: int) -> Tensor:
    """Permute one axis, if g permutes axes of that name."""
    if name is None or name not in g.permutations:
        return value
    order = g.permutations[name]
    if len(order) != value.shape[axis]:
        raise ContractError(
            f"axis {axis} is named {name}, which has length {len(order)}, "
            f"but the shape is {tuple(value.shape)}. Name that axis `_`, or correct the law."
        )
    return value.index_select(axis, torch.as_tensor(order, device=value.device))
