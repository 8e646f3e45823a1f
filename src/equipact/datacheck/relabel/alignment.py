"""Labels without the differences that mean nothing: padding, margins, order and signs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from equipact.contracts.comparison import compare
from equipact.contracts.context import Context
from equipact.contracts.leaves import Leaf, in_context
from equipact.datacheck.samples.columns import Column, is_known
from equipact.datacheck.samples.dataset import Samples
from equipact.errors import InputError
from equipact.groups import Element
from equipact.groups.element import Array
from equipact.laws import fixed, scalar


def needs_alignment(samples: Samples) -> bool:
    fields = [field for c in (*samples.inputs, *samples.targets) for field in c.law.primitives]
    is_ambiguous = any(field.traits.mask or field.traits.unsigned for field in fields)
    return is_ambiguous or bool(samples.unordered or samples.group.margin)


def leaves_of(
    columns: Sequence[Column], rows: Array, samples: Samples, inputs: Sequence[Leaf] = ()
) -> dict[str, Leaf]:
    """The numbers of some samples of one shape, by name, with their canvas and their masks."""
    leaves = []
    for number, column in enumerate(columns):
        if column.values[0].dtype.kind not in "US" and column.law != fixed:
            if not is_known(column.law) and not column.law.traits.tokens:
                continue
            value = torch.tensor(
                column.stack(rows), dtype=torch.float64 if column.is_float else None
            )
            context = Context(samples.group, number=number, unordered=samples.unordered)
            leaves.append(
                Leaf(column.side, column.path, column.law.with_sample_axis(), value, True, context)
            )
    return {leaf.name: leaf for leaf in in_context(leaves, inputs)}


def leaf_name(column: Column) -> str:
    return Leaf(column.side, column.path, column.law, None).name


def with_chunks(column: Column, chunks: Sequence[Array], stacks: Sequence[Array]) -> Column:
    values = dict(zip(np.concatenate(chunks).tolist(), (v for s in stacks for v in s), strict=True))
    return column.holding([values[row] for row in range(len(values))])


class Alignment:
    """Rewrites labels as the first ones plus their difference from those, as the contract sees it.

    For each unordered axis a last column counts the items, since there is no place for new ones.
    `is_blind` stays true as long as the margin has left nothing of a shifted label to compare.
    """

    def __init__(self, samples: Samples, chunks: Sequence[Array], first: Sequence[Column]) -> None:
        for column in first:
            if column.values[0].dtype.kind in "US" and column.law.axes:
                raise InputError(
                    f"{column.name} holds words, which cannot be matched or masked. Number them."
                )
        self.samples, self.chunks, self.first = samples, chunks, first
        framing = [c for c in samples.inputs if c.law.traits.mask or c.law.traits.pixels]
        self.inputs = [list(leaves_of(framing, rows, samples).values()) for rows in chunks]
        self.expected = [
            leaves_of(first, rows, samples, own)
            for rows, own in zip(chunks, self.inputs, strict=True)
        ]
        self.is_blind = bool(samples.group.margin)

    def __call__(self, columns: Sequence[Column], back: Sequence[Element] = ()) -> list[Column]:
        """`back` has moved each chunk back, if it was moved."""
        by_chunk = [
            self._chunk(columns, at, back[at] if back else None) for at in range(len(self.chunks))
        ]
        found = [
            with_chunks(first, self.chunks, [chunk[leaf_name(first)] for chunk in by_chunk])
            if leaf_name(first) in by_chunk[0]
            else column
            for first, column in zip(self.first, columns, strict=True)
        ]
        for axis in (axis for axis in self.samples.unordered if axis in by_chunk[0]):
            counts = Column("outputs", (f"number of {axis}",), scalar, [], None)
            found.append(with_chunks(counts, self.chunks, [chunk[axis] for chunk in by_chunk]))
        return found

    def _chunk(self, columns: Sequence[Column], at: int, g: Element | None) -> dict[str, Array]:
        expected = self.expected[at]
        found = leaves_of(columns, self.chunks[at], self.samples, self.inputs[at])
        is_shifted = g is not None and any(g.shift) and bool(self.samples.group.margin)
        if is_shifted:
            found = {
                n: replace(x, context=replace(x.context, shifted_by=g)) for n, x in found.items()
            }
        values = {}
        for name, difference in compare(expected, found).items():
            leaf = expected[name]
            if difference is None:
                raise InputError(f"relabel returned {name} in another shape for other inputs.")
            self.is_blind &= not (
                is_shifted and (difference.counted is None or difference.counted.any())
            )
            start, residual = np.asarray(leaf.blanked()), difference.residual.numpy()
            other = found[name].value.numpy()
            for place, axis in enumerate(leaf.law.axes):
                if axis in self.samples.unordered:  # a chunk is then one sample
                    values[axis] = np.array([max(start.shape[place], residual.shape[place])])
                    flat = np.concatenate([residual.ravel(), np.zeros(start.size)])
                    residual = flat[: start.size].reshape(start.shape)
                    other = start == 0  # any class but the first one
            is_float = start.dtype.kind == "f"
            values[name] = start + residual if is_float else np.where(residual, other, start)
        return values
