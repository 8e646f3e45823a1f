"""Laws for values that describe structure, and the user's own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, final

import numpy as np
import torch
from torch import Tensor

from equipact.errors import ContractError
from equipact.groups import Element, Group
from equipact.groups.permutations import axis_name
from equipact.laws.arrays import to_tensor
from equipact.laws.base import Law, Names, Shape, Unchanged, redraw_entries, reorder
from equipact.laws.constraints import unit_vectors
from equipact.laws.traits import Traits

__all__ = ["batch", "custom", "fixed", "ignore", "index", "mask"]


@final
@dataclass(frozen=True, repr=False)
class Index(Law):
    """Places along `target`; negative ones are padding. `along` names the last axis."""

    target: str
    along: str | None = None

    def transform(self, g: Element, value: Tensor) -> Tensor:
        value = reorder(g, self.along, value, -1)
        if self.target not in g.permutations:
            return value
        new_place = torch.as_tensor(np.argsort(g.permutations[self.target]), device=value.device)
        if value.numel() and int(value.max()) >= len(new_place):
            raise ContractError(
                f"holds the index {int(value.max())}, but the axis {self.target} has length "
                f"{len(new_place)}. Indices count from 0."
            )
        return torch.where(value < 0, value, new_place[value.long().clamp(min=0)].to(value.dtype))

    def is_moved(self, group: Group) -> bool:
        return False

    @property
    def traits(self) -> Traits:
        return Traits(index_into=self.target, index_along=self.along)

    def redraw(self, value: Tensor, rng: np.random.Generator, names: Names = ()) -> Tensor:
        return redraw_entries(value, rng)

    def check_input(self, group: Group, value: Any) -> None:
        array = value if isinstance(value, Tensor) else np.asarray(value)
        is_sparse = isinstance(array, Tensor) and array.layout != torch.strided
        is_square = array.ndim == 2 and array.shape[0] == array.shape[1] > 2
        if is_sparse or (is_square and ((array >= 0) & (array <= 1)).all()):
            raise ContractError(
                f"looks like an adjacency matrix, but {self} is a list of indices.\n"
                f"Declare it scalar[{self.target}, {self.target}]."
            )

    def sizes(self, shape: Shape) -> list[tuple[str, int]]:
        return [(self.along, shape[-1])] if self.along and shape else []

    def __str__(self) -> str:
        return f"index({self.target}{f', {self.along}' if self.along else ''})"


@final
@dataclass(frozen=True, repr=False)
class Batch(Law):
    """The graph that each place along `axis` belongs to."""

    axis: str

    def transform(self, g: Element, value: Tensor) -> Tensor:
        return reorder(g, self.axis, value, 0)

    def is_moved(self, group: Group) -> bool:
        return False

    @property
    def traits(self) -> Traits:
        return Traits(graphs_along=self.axis)

    def check(self, group: Group, shape: Shape) -> None:
        if len(shape) != 1:
            raise ContractError(f"needs one graph number per {self.axis}, got shape {shape}.")

    def sizes(self, shape: Shape) -> list[tuple[str, int]]:
        return [(self.axis, shape[0])]

    def __str__(self) -> str:
        return f"batch({self.axis})"


@final
@dataclass(frozen=True, repr=False)
class Mask(Law):
    """Which entries along its named axes are real. The others are padding, in every value."""

    real: int = 1

    def __call__(self, real: int) -> "Mask":
        """`mask(real=0)` is true for padding, as torch's `key_padding_mask` is."""
        if real not in (0, 1):
            raise ContractError(f"real must be 1 or 0, got {real!r}.")
        return Mask(int(real))

    def transform(self, g: Element, value: Tensor) -> Tensor:
        return value

    def is_moved(self, group: Group) -> bool:
        return False

    @property
    def traits(self) -> Traits:
        return Traits(marks_real=bool(self.real))

    def check_input(self, group: Group, value: Any) -> None:
        flags = to_tensor(value)
        if not ((flags == 0) | (flags == 1)).all():
            raise ContractError(
                "is a mask, but holds other values than true and false, or 1 and 0.\n"
                "Pass a boolean mask, and build an additive one from it in a function."
            )

    def __str__(self) -> str:
        return "mask" if self.real else "mask(real=0)"


@final
@dataclass(frozen=True, repr=False)
class Custom(Law):
    """The user's own action."""

    action: Callable[[Element, Any], Any]

    def act(self, g: Element, value: Any) -> Any:
        return self.action(g, value)

    def transform(self, g: Element, value: Tensor) -> Tensor:
        return torch.as_tensor(self.action(g, value))

    @property
    def traits(self) -> Traits:
        return Traits(opaque=True)

    def constrain(self, given: Tensor, value: Tensor, group: Group, names: Names = ()) -> Tensor:
        return unit_vectors(given, value)

    def __str__(self) -> str:
        return f"custom({getattr(self.action, '__name__', 'action')})"


def index(target: str, along: str | None = None) -> Index:
    """Values that point into the axis `target`, as an edge list does.

    As an output it is compared as a set, and every `law[along]` stays paired with its edge.
    """
    return Index(axis_name(target), None if along is None else axis_name(along))


def batch(axis: str) -> Batch:
    """Which graph each place along `axis` belongs to. Permutations then stay within a graph."""
    return Batch(axis_name(axis))


def custom(action: Callable[[Element, Any], Any]) -> Custom:
    """A law given as `action(g, value) -> value`. A contract that holds one cannot be saved."""
    if not callable(action):
        raise ContractError("A custom law has no text form. In Python, pass eq.custom(function).")
    return Custom(action)


fixed, ignore = Unchanged("fixed"), Unchanged("ignore")
mask = Mask()
