"""Examples with their targets and names, served one at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np
from torch import Tensor

from equipact.contracts import Contract
from equipact.contracts.containers import is_atoms, is_graph
from equipact.contracts.leaves import Laws
from equipact.data import ImageSet, Structure
from equipact.errors import InputError
from equipact.laws import Law
from equipact.laws.arrays import is_jax

_LOOK_AHEAD = 256  # A stream that ends within this many is planned for as a list.
_END = object()


@dataclass(frozen=True)
class Item:
    example: Any
    target: Any
    name: str


@dataclass(frozen=True)
class Dataset:
    """`read(rows)` yields the items at ascending places, once. `count` is None for a stream.

    `classes` are names that the targets number, and that the model's scores have to match.
    """

    first: Item
    count: int | None
    read: Callable[[Iterable[int]], Iterator[Item]]
    notes: Sequence[str] = field(default_factory=list)
    classes: tuple[str, ...] = ()


def chosen(items: Iterable[Any], rows: Iterable[int]) -> Iterator[Any]:
    """The items at ascending places. Nothing past the last is read."""
    stream, done = iter(items), 0
    for row in rows:
        if (item := next(islice(stream, row - done, None), _END)) is _END:
            return
        done = row + 1
        yield item


def is_stacked(examples: Any) -> bool:
    return isinstance(examples, np.ndarray | Tensor) or is_jax(examples)


def with_batch_axis(row: Any, law: Laws, contract: Contract) -> Any:
    """A row of a stacked array, as a batch of one if the law or a network for images needs that."""
    if not isinstance(law, Law):
        return row
    is_image = law.traits.pixels and row.ndim > (contract.group.dim or 2)
    return row[None] if is_image or law.axes[:1] == ("_",) else row


def in_parallel(examples: Any, targets: Any, names: Any) -> Dataset:
    if is_atoms(examples) or is_graph(examples) or isinstance(examples, Mapping):
        raise InputError(
            f"examples is one {type(examples).__name__}. Give a list or a stream of examples, each "
            "as the model takes it: [example]."
        )
    if isinstance(examples, ImageSet):
        examples, names = _Pictures(examples), examples.names if names is None else names
    given = {"examples": examples, "targets": targets, "names": names}
    columns = {what: column for what, column in given.items() if column is not None}
    for what, column in ({"examples": examples} | columns).items():
        if isinstance(column, str | Mapping) or not _is_collection(column):
            raise InputError(
                f"{what} must be a list or a stream with an entry for each example, got "
                f"{type(column).__name__}."
            )
    counts = {what: len(column) for what, column in columns.items() if isinstance(column, Sized)}
    if len(set(counts.values())) > 1:
        raise InputError(f"Give one entry for each example. The lengths are {counts}.")
    count = next(iter(counts.values()), None)
    if count and all(_is_indexed(column) for column in columns.values()):

        def at(row: int) -> Item:
            return _item(row, {what: column[row] for what, column in columns.items()})

        return Dataset(at(0), count, lambda rows: map(at, map(int, rows)))
    stream = _zipped(columns)
    head = deque(islice(stream, _LOOK_AHEAD if count is None else 1))
    if not head:
        raise InputError("There are no examples. Give at least one.")
    count = len(head) if count is None and len(head) < _LOOK_AHEAD else count
    items = chain((head.popleft() for _ in range(len(head))), stream)
    return Dataset(head[0], count, lambda rows: chosen(items, rows))


@dataclass(frozen=True)
class _Pictures:
    images: ImageSet

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: int) -> Tensor:
        return self.images.batch([row])["image"]


def _is_collection(column: Any) -> bool:
    return getattr(column, "ndim", 1) > 0 and (isinstance(column, Iterable) or _is_indexed(column))


def _is_indexed(column: Any) -> bool:
    # A pandas column looks its rows up by label, and a torch IterableDataset not at all.
    if isinstance(column, Iterable):
        return isinstance(column, Sequence) or is_stacked(column)
    return isinstance(column, Sized) and hasattr(column, "__getitem__")


def _zipped(columns: dict[str, Any]) -> Iterator[Item]:
    for row, values in enumerate(zip_longest(*columns.values(), fillvalue=_END)):
        entry = dict(zip(columns, values, strict=True))
        if ended := [what for what, value in entry.items() if value is _END]:
            raise InputError(f"{ended[0]} ends after {row:,} entries, before the others do.")
        yield _item(row, entry)


def _item(row: int, entry: dict[str, Any]) -> Item:
    example, name = entry["examples"], f"example {row}"
    if isinstance(example, Structure):
        example, name = example.to_atoms(), example.source if example.file else name
    return Item(example, entry.get("targets"), str(entry.get("names", name)))
