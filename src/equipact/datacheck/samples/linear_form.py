"""Samples with only points, vectors, tensors and images, for the test of stored labels.

Padding is dropped, orientations and boxes become vectors, and a set becomes its mean and its size.
Every step commutes with the group, so it can cost power but not validity.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from equipact.datacheck.samples.columns import Column
from equipact.datacheck.samples.dataset import Samples
from equipact.datacheck.samples.fields import classes_of
from equipact.errors import ContractError
from equipact.groups.element import Array
from equipact.laws import Law, Rep, image, scalar
from equipact.laws.base import COMPONENTS
from equipact.laws.rep import fields_of


def in_linear_form(samples: Samples) -> Samples:
    """A mask of several axes stays as it is."""
    for mask in (*samples.inputs, *samples.targets):
        if mask.law.traits.mask and mask.values[0].ndim == 1:
            samples = _without_padding(samples, mask)
    inputs, targets = (
        [part for column in side for part in _linear_parts(column, samples)]
        for side in (samples.inputs, samples.targets)
    )
    samples = replace(samples, inputs=inputs, targets=targets)
    for axis in samples.unordered:
        samples = _with_set_pooled(samples, axis)
    return samples


def is_linear_form(samples: Samples) -> bool:
    columns = (*samples.inputs, *samples.targets)
    return not samples.unordered and not any(
        c.law.traits.mask or _has_parts(c.law) or _is_channels_last(c.law) for c in columns
    )


def _has_parts(law: Law) -> bool:
    return any(f.traits.manifold or f.traits.on_canvas or f.traits.tokens for f in law.primitives)


def _is_channels_last(law: Law) -> bool:
    return isinstance(channels := law.traits.channels, Rep) and law.bare != image(channels)


def _mapped(column: Column, law: Law, change: Callable[[int, Array], Array]) -> Column:
    values = [change(row, value) for row, value in enumerate(column.values)]
    return replace(column, law=law).holding(values)


def _counts(column: Column, name: str, counts: Sequence[int]) -> Column:
    return Column(column.side, (f"number of {name}",), scalar, np.array(counts, float), None)


def _without_padding(samples: Samples, mask: Column) -> Samples:
    (axis,) = mask.law.axes
    real = [np.flatnonzero(flags == mask.law.traits.marks_real) for flags in mask.values]

    def shorter(column: Column) -> Column:
        places = [at for at, name in enumerate(column.law.axes) if name == axis]

        def kept(row: int, value: Array) -> Array:
            for at in places:
                if value.shape[at] != len(mask.values[row]):
                    raise ContractError(
                        f"{column.name}: the axis {axis} has length {value.shape[at]} here, but "
                        f"{len(mask.values[row])} in {mask.name}."
                    )
                value = value.take(real[row], at)
            return value

        return _mapped(column, column.law, kept) if places else column

    sizes = _counts(mask, axis, [len(places) for places in real])
    inputs, targets = (
        [sizes if column.name == mask.name else shorter(column) for column in side]
        for side in (samples.inputs, samples.targets)
    )
    return replace(samples, inputs=inputs, targets=targets)


def _linear_parts(column: Column, samples: Samples) -> Iterator[Column]:
    law, group = column.law, samples.group
    axes = [name for name in law.axes if name != COMPONENTS]
    if _is_channels_last(law):
        assert isinstance(law.traits.channels, Rep)
        first = image(law.traits.channels).with_axes(axes)
        yield _mapped(column, first, lambda _, x: np.moveaxis(x, -1, -1 - (group.dim or 2)))
    elif not _has_parts(law):
        yield column
    else:
        by_sample = [
            [
                part
                for field, block in fields_of(law, torch.tensor(value, dtype=torch.float64), group)
                for part in field.linear_parts(block, samples.canvas(row))
            ]
            for row, value in enumerate(column.values)
        ]
        for number, parts in enumerate(zip(*by_sample, strict=True)):
            own, values = parts[0][0], [value for _, value in parts]
            if isinstance(law.bare, Rep) and isinstance(own, Rep):
                # Packed, or the three axes of a frame would be taken for three nodes.
                values = [value.flatten(column.values[0].ndim - law.bare.rank) for value in values]
                own = values[0].shape[-1] // own.size(group) * own
            part = replace(column, path=(*column.path, number), law=own.with_axes(axes))
            yield part.holding([value.numpy() for value in values])


def _with_set_pooled(samples: Samples, axis: str) -> Samples:
    members = [column for column in samples.targets if axis in column.law.axes]
    if not members:
        return samples
    sizes = [value.shape[members[0].law.axes.index(axis)] for value in members[0].values]

    def pooled(column: Column) -> Column:
        law, classes = column.law, classes_of(column)
        places = tuple(at for at, name in enumerate(law.axes) if name == axis)

        def mean(_: int, value: Array) -> Array:
            if classes is not None and not law.traits.pixels:
                value = value[..., None] == classes
            return np.asarray(
                value.sum(places) / max(1, np.prod([value.shape[at] for at in places]))
            )

        return _mapped(column, law.with_axes([name for name in law.axes if name != axis]), mean)

    targets = [pooled(column) if axis in column.law.axes else column for column in samples.targets]
    samples = replace(samples, targets=[*targets, _counts(members[0], axis, sizes)])
    if any(field.traits.position for column in members for field in column.law.primitives):
        return samples.take(np.flatnonzero(sizes))  # an empty set has no centre
    return samples
