"""One column of samples as typed fields, whatever its axes."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from equipact.datacheck.samples.columns import Column, class_count, mixes_entries
from equipact.datacheck.samples.dataset import Samples
from equipact.groups import Element, Group
from equipact.groups.element import Array
from equipact.laws import Law, Rep, Sum, direct_sum, scalar
from equipact.laws.base import COMPONENTS
from equipact.laws.rep import fields_of

MAX_CLASSES = 100  # A whole-number label with more distinct values is a count.
_MAX_KINDS = 12  # Of a whole-number input, such as the element; with more it counts as a number.
# Wider fields and larger images are reduced, since the tests' cost grows with the square.
_MAX_CHANNELS = 24
_MAX_PIXELS = 256


@dataclass(frozen=True, repr=False)
class Pixels(Rep):
    """A small image as one flat row, which the elements that keep the grid rearrange."""

    image: Law
    shape: tuple[int, ...]

    def size(self, group: Group) -> int:
        return int(np.prod(self.shape))

    def matrix(self, g: Element) -> Array:
        identity = torch.eye(int(np.prod(self.shape)), dtype=torch.float64)
        return self.transform_columns(g, identity).T.numpy()

    def transform_columns(self, g: Element, value: Tensor) -> Tensor:
        return self.image.transform(g, value.unflatten(-1, self.shape)).reshape(value.shape)

    def __str__(self) -> str:
        return str(self.image)


@dataclass(frozen=True)
class Field:
    """`values` (samples, nodes or 1, channels, size) in float64, of one primitive `kind`."""

    kind: Rep
    values: Tensor
    per_node: bool = False
    is_one_hot: bool = False

    @property
    def law(self) -> Sum:
        return direct_sum([(self.values.shape[2], self.kind)])

    @property
    def width(self) -> int:
        return self.values.shape[2] * self.values.shape[3]

    @property
    def keeps_offsets(self) -> bool:
        """Whether the group only reorders components, so that a constant may be subtracted."""
        traits = _at_a_pixel(self.kind.image if isinstance(self.kind, Pixels) else self.kind).traits
        return traits.classes or traits.invariant


def node_axis(samples: Samples) -> tuple[str | None, Array]:
    """Return the name, if it has one, and the lengths of the axis that lists atoms or points."""
    listed = [column for column in samples.inputs if _list_axes(column)]
    named = [c for c in listed if set(_list_axes(c)) & set(samples.group.permuted_axes)]
    moved = [c for c in named or listed if c.law.is_moved(samples.group)]
    ragged = [c for c in listed if isinstance(c.values, list)]
    if not (chosen := moved or named or ragged):
        return None, np.ones(len(samples), dtype=int)
    names = _list_axes(chosen[0])
    name = next((n for n in names if n in samples.group.permuted_axes), next(iter(names)))
    lengths = np.array([value.shape[names[name]] for value in chosen[0].values])
    return (name if name.isidentifier() and name != "_" else None), lengths.clip(1)


def classes_of(column: Column) -> Array | None:
    """Return the distinct values of a column of words or whole numbers that stand for classes."""
    if column.is_float or mixes_entries(law := _at_a_pixel(column.law)):
        return None
    if law.traits.classes:
        return np.arange(class_count(law))
    if column.law.traits.pixels and column.side == "inputs":
        return None
    distinct = np.unique(np.concatenate([np.ravel(value) for value in column.values]))
    most = MAX_CLASSES if column.side == "outputs" else _MAX_KINDS
    return distinct if len(distinct) <= most or distinct.dtype.kind in "US" else None


def fields_of_column(
    column: Column, group: Group, axis: str | None, lengths: Array, rng: np.random.Generator
) -> list[Field]:
    classes = classes_of(column)
    if classes is not None:
        classes = classes[:MAX_CLASSES]
    if column.law.traits.pixels:
        return [_image_field(column, column.law.bare, classes, group)]
    names = _list_axes(column)
    place = names.get(axis or "")
    # Under permutations, an axis is not the nodes' just because it happens to be as long.
    if place is None and (axis not in group.permuted_axes or np.ptp(lengths)):
        place = next(iter(names.values()), None)
    per_node = (
        place is not None
        and lengths.max() > 1
        and all(value.shape[place] == n for value, n in zip(column.values, lengths, strict=True))
    )
    # Other axes that are permuted, or whose length varies, can only be averaged.
    sizes = np.array([value.shape for value in column.values]).reshape(len(lengths), -1)
    averaged = [
        at
        for name, at in _leading_axes(column)
        if (name in group.permuted_axes or np.ptp(sizes[:, at])) and not (per_node and at == place)
    ]
    stack = _stacked(column, classes, averaged)
    law: Law = column.law if isinstance(column.law.bare, Rep) else scalar
    found = []
    for kind, block in fields_of(law.with_sample_axis(), stack, group):
        assert isinstance(kind, Rep)
        if per_node and place is not None:
            block = block.movedim(1 + place - law.axes[:place].count(COMPONENTS), 1)
        size = 1 if kind.traits.entrywise else block.shape[-1]
        if not isinstance(law.bare, Sum) and kind.rank > 1:
            size **= kind.rank
        values = block.reshape(len(block), block.shape[1] if per_node else 1, -1, size)
        field = Field(kind, values, bool(per_node), classes is not None)
        found.append(_narrowed(field, rng))
    return found


def _at_a_pixel(law: Law) -> Law:
    return law.traits.channels or law


def _leading_axes(column: Column) -> list[tuple[str, int]]:
    """The name and place of each axis that holds no components. Unnamed ones get a number."""
    law, ndim = column.law, column.values[0].ndim
    if law.traits.pixels or law.traits.lattice or law.traits.index_into:
        return []
    scores = law.traits.classes and column.is_float
    trailing = 0 if COMPONENTS in law.axes else law.bare.rank + scores
    names = [*law.axes, *map(str, range(len(law.axes), ndim - trailing))]
    return [(name, at) for at, name in enumerate(names) if name != COMPONENTS]


def _list_axes(column: Column) -> dict[str, int]:
    first: dict[str, int] = {}
    for name, at in _leading_axes(column):
        first.setdefault(name, at)
    return first


def _stacked(column: Column, classes: Array | None, averaged: list[int]) -> Tensor:
    def numbers(value: Array) -> Array:
        return (value if classes is None else value[..., None] == classes).astype(np.float64)

    if not isinstance(column.values, list):
        axes = tuple(1 + at for at in averaged)
        return torch.from_numpy(numbers(column.values).mean(axes, keepdims=True))
    parts = [numbers(value) for value in column.values]
    parts = [
        part.sum(tuple(averaged), keepdims=True)
        / max(1, np.prod([part.shape[a] for a in averaged]))
        for part in parts
    ]
    stack = np.zeros((len(parts), *np.max([part.shape for part in parts], axis=0)))
    for row, part in enumerate(parts):
        place: tuple[int | slice, ...] = (row, *(slice(size) for size in part.shape))
        stack[place] = part
    return torch.from_numpy(stack)


def _narrowed(field: Field, rng: np.random.Generator) -> Field:
    """Mix many channels into few, with weights that sum to 1 so that points stay points."""
    channels = field.values.shape[2]
    if channels <= _MAX_CHANNELS * (1 if field.per_node else 4):
        return field
    mix = rng.normal(size=(_MAX_CHANNELS, channels)) / np.sqrt(channels)
    mix += (1 - mix.sum(1, keepdims=True)) / channels
    return replace(field, values=torch.from_numpy(mix) @ field.values)


def _image_field(column: Column, law: Law, classes: Array | None, group: Group) -> Field:
    dim = group.dim or 2
    pool = getattr(functional, f"adaptive_avg_pool{dim}d")
    first = column.values[0]
    channels = (
        first.size // int(np.prod(first.shape[-dim:])) * (1 if classes is None else len(classes))
    )
    smallest = min(min(value.shape[-dim:]) for value in column.values)
    side = max(2, int((_MAX_PIXELS / channels) ** (1 / dim)))
    side = min(smallest, next((n for n in range(side, side // 2, -1) if smallest % n == 0), side))

    def shrunk(value: Array) -> Tensor:
        if classes is not None:
            value = np.moveaxis(value[..., None] == classes, -1, -1 - dim)
        pixels = torch.from_numpy(value.astype(np.float64))
        return torch.as_tensor(pool(pixels.reshape(-1, *value.shape[-dim:]), side))

    # Leading axes before the channels, such as the frames of a video, become copies of the field.
    pixel = _at_a_pixel(law)
    own = pixel.size(group) if isinstance(pixel, Rep) and not pixel.traits.entrywise else 1
    values = torch.stack([shrunk(value) for value in column.values])
    kind = Pixels(law, (own, *[side] * dim))
    return Field(
        kind, values.reshape(len(values), 1, -1, kind.size(group)), False, classes is not None
    )
