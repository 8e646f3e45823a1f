"""The protocol of a law, and the naming of axes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, final

import numpy as np
import torch
from torch import Tensor

from equipact.errors import ContractError
from equipact.groups import Element, Group
from equipact.groups.permutations import axis_name
from equipact.laws.arrays import difference, is_real, map_tensor, norm, to_tensor
from equipact.laws.batched import BatchedElements
from equipact.laws.traits import Traits

Shape: TypeAlias = tuple[int, ...]
Names: TypeAlias = tuple[str, ...]
COMPONENTS = "xyz"


class Law(ABC):
    """A group action on values. Its `str` is text that `parse_law` reads back.

    A new law needs only `transform` and `__str__`. Other packages ask a law through the rest of
    this class, whose defaults suit any array of real numbers, and never test its type.
    """

    def act(self, g: Element, value: Any) -> Any:
        """Return g·value, as the same kind of object. The value is never edited.

        >>> from equipact import Element, vector
        >>> vector.act(Element(matrix=[[0, -1], [1, 0]]), np.array([1.0, 0.0]))
        array([0., 1.])
        """
        return map_tensor(partial(self.transform, g), value)

    @abstractmethod
    def transform(self, g: Element, value: Tensor) -> Tensor:
        """`act`, for a dense tensor."""

    def transform_batch(self, gs: BatchedElements, value: Tensor) -> Tensor:
        """Move `value[i]` by element i. Override it so that gradients reach the elements."""
        return gs.one_by_one(self.transform, value) if self.is_moved(gs.group) else value

    def is_moved(self, group: Group) -> bool:
        """Whether rotations, reflections, translations or scaling can change the value."""
        return True

    def check(self, group: Group, shape: Shape) -> None:
        """Raise `ContractError`, with what is needed and the remedy, if the shape does not fit."""
        return

    def check_group(self, group: Group) -> None:
        """Raise `ContractError` if this law has no meaning under the group."""
        return

    def check_input(self, group: Group, value: Any) -> None:
        """Raise `ContractError` for an input of a valid shape that the law would misread."""
        return

    # What kind of value it is. Named axes change none of the answers but `is_inert`.

    @property
    def traits(self) -> Traits:
        return Traits()

    @property
    def is_inert(self) -> bool:
        """Whether the value is passed as it is, whatever it is: `fixed` and `ignore`."""
        return False

    @property
    def primitives(self) -> tuple[Law, ...]:
        """The laws that are packed into this one, or the law itself, without axis names."""
        return (self,)

    @property
    def polynomial_degree(self) -> int | None:
        """The degree of the law's matrix, as a polynomial in the entries of the rotation.

        None if it has no matrix, as pixels and the user's own actions have none.
        """
        return None

    @property
    def scale_degree(self) -> float:
        """The power of s that multiplies one of the `spatial_parts` when lengths grow s-fold."""
        return 1

    def without_parity(self) -> Law:
        """The law that the output of a model would follow if it were blind to chirality."""
        return self

    def spatial_parts(self, value: Tensor) -> list[tuple[Law, Tensor]]:
        """The points and vectors in one field, each as (its law, components on the last axis)."""
        return [(self, value)] if self.traits.spatial else []

    def linear_parts(self, value: Tensor, canvas: Shape | None) -> list[tuple[Law, Tensor]]:
        """One field as points, vectors, tensors and images, which say the same in a unique way."""
        return [(self, value)]

    # Pixels. `dim` is the number of their axes.

    def canvas(self, shape: Shape, dim: int) -> Shape | None:
        """The (width, height, ...) of an image of this shape."""
        return None

    def channels_first(self, value: Tensor, dim: int) -> Tensor:
        """An image with its pixels on the last axes."""
        return value

    def channels_back(self, value: Tensor, dim: int) -> Tensor:
        """The inverse of `channels_first`."""
        return value

    def clear_of_edges(self, g: Element, value: Tensor, margin: int) -> Tensor | None:
        """Which entries of one field lie outside the margin, after the shift g and before it."""
        return None

    # Means, for the averaging wrappers.

    def embedding(self, value: Tensor, group: Group) -> Tensor:
        """The value in a space where equal values coincide, and means and distances make sense."""
        return value

    def from_mean(self, mean: Tensor, group: Group) -> Tensor:
        """The value that stands for a mean of embeddings."""
        return mean

    def blank(self, value: Tensor, group: Group | None = None) -> Tensor:
        """A constant of the value's shape that a model can take as padding."""
        return torch.zeros_like(value)

    # Nearby values, for the auditor.

    def step_size(self, value: Tensor, spacing: float | None, codes_too: bool) -> Tensor | float:
        """How far a unit step moves each entry of one field.

        `spacing` is that of the example's points, if it has any. Whole numbers that may be codes,
        such as one-hot rows, stay unless `codes_too`.
        """
        return norm(value) / value.numel() ** 0.5 or 1.0

    def constrain(self, given: Tensor, value: Tensor, group: Group, names: Names = ()) -> Tensor:
        """Put a value near `given` back on its manifold; `value` itself if there is none."""
        return value

    def redraw(self, value: Tensor, rng: np.random.Generator, names: Names = ()) -> Tensor:
        """Draw the entries again from those that are there, where that gives a valid input."""
        return value

    # Comparison of outputs.

    def magnitude(self, value: Tensor) -> float:
        """The norm of one real field, without what an arbitrary offset would add."""
        return norm(value)

    def residual(self, found: Tensor, expected: Tensor, group: Group | None = None) -> Tensor:
        """`found - expected`, entry by entry, in double precision."""
        error = difference(found, expected)
        # Classes and indices are right or wrong, never near. Bytes are brightness.
        is_exact = not is_real(expected) and expected.dtype != torch.uint8
        return (error != 0).double() if is_exact else error

    # Axes.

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

    def component_axes(self, group: Group) -> list[int]:
        """The axes that the group mixes, along which a length is taken."""
        if self.traits.entrywise or self.traits.tokens or self.is_inert:
            return []
        return list(range(-max(1, self.rank), 0))

    def sizes(self, shape: Shape) -> list[tuple[str, int]]:
        """The length of each named axis."""
        return []

    def axis_names(self, ndim: int) -> Names:
        """A name for each axis of a value: "" where the law gives none."""
        names = [*self.axes, *[""] * ndim][:ndim]
        if along := self.traits.index_along:
            names[-1:] = [along]
        return (self.traits.graphs_along,) if self.traits.graphs_along else tuple(names)

    def with_axes(self, axes: Sequence[str]) -> Law:
        """The bare law with these axis names, less any `_` at the end."""
        names = list(axes)
        while names[-1:] == ["_"]:
            names.pop()
        return self.bare[tuple(names)]

    def with_sample_axis(self) -> Law:
        """The law of a stack of such values."""
        return self.bare[("_", *self.axes)]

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
        if self.law.traits.ignored:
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

    def component_axes(self, group: Group) -> list[int]:
        return list(self.components) or self.law.component_axes(group)

    def act(self, g: Element, value: Any) -> Any:
        if type(self.law).act is Law.act:
            return super().act(g, value)
        reordered = Axes(Unchanged("fixed"), self.names).act(g, value)
        return self.law.act(g, reordered)

    def transform(self, g: Element, value: Tensor) -> Tensor:
        for axis, name in enumerate(self.names):
            value = reorder(g, name, value, axis)
        return self._on_last_axes(partial(self.law.transform, g), value)

    def transform_batch(self, gs: BatchedElements, value: Tensor) -> Tensor:
        return self._on_last_axes(partial(self.law.transform_batch, gs), value)

    def is_moved(self, group: Group) -> bool:
        return self.law.is_moved(group)

    @property
    def traits(self) -> Traits:
        return self.law.traits

    @property
    def primitives(self) -> tuple[Law, ...]:
        return self.law.primitives

    @property
    def polynomial_degree(self) -> int | None:
        return self.law.polynomial_degree

    def without_parity(self) -> Law:
        return self.law.without_parity()[self.names]

    def constrain(self, given: Tensor, value: Tensor, group: Group, names: Names = ()) -> Tensor:
        constrain = partial(self.law.constrain, group=group, names=self.names)
        return self._on_last_axes(constrain, given, value)

    def redraw(self, value: Tensor, rng: np.random.Generator, names: Names = ()) -> Tensor:
        return self.law.redraw(value, rng, self.names)

    def residual(self, found: Tensor, expected: Tensor, group: Group | None = None) -> Tensor:
        return self._on_last_axes(partial(self.law.residual, group=group), found, expected)

    def canvas(self, shape: Shape, dim: int) -> Shape | None:
        return self.law.canvas(shape, dim)

    def channels_first(self, value: Tensor, dim: int) -> Tensor:
        return self.law.channels_first(value, dim)

    def channels_back(self, value: Tensor, dim: int) -> Tensor:
        return self.law.channels_back(value, dim)

    def embedding(self, value: Tensor, group: Group) -> Tensor:
        return self._on_last_axes(partial(self.law.embedding, group=group), value)

    def from_mean(self, mean: Tensor, group: Group) -> Tensor:
        return self._on_last_axes(partial(self.law.from_mean, group=group), mean)

    def blank(self, value: Tensor, group: Group | None = None) -> Tensor:
        return self._on_last_axes(partial(self.law.blank, group=group), value)

    def check_input(self, group: Group, value: Any) -> None:
        if self.components:
            last = tuple(range(-len(self.components), 0))
            value = to_tensor(value).movedim(self.components, last)
        self.law.check_input(group, value)

    def _on_last_axes(self, function: Callable[..., Tensor], *values: Tensor) -> Tensor:
        """Call a function that expects the components on the last axes."""
        if not (last := tuple(range(-len(self.components), 0))):
            return function(*values)
        result = function(*(value.movedim(self.components, last) for value in values))
        return result.movedim(last, self.components)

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

    def is_moved(self, group: Group) -> bool:
        return False

    @property
    def traits(self) -> Traits:
        return Traits(ignored=self.name == "ignore")

    @property
    def is_inert(self) -> bool:
        return True

    def __str__(self) -> str:
        return self.name


def redraw_entries(value: Tensor, rng: np.random.Generator) -> Tensor:
    return value.flatten()[torch.from_numpy(rng.integers(value.numel(), size=value.shape))]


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
