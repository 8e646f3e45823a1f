"""Generated kernels for the derivatives of a multilinear form."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch

from equipact.nn.kernels.builder import Code, Floats, Int, Sum, Vector
from equipact.nn.kernels.forms import Form, Layout, Path, parse_form
from equipact.nn.kernels.runtime import Kernel
from equipact.nn.kernels.weight_tiles import WeightTiles

Term = tuple[Any, ...]  # a component of each operand, then the coefficient
Component = tuple[int, int]  # the operand, and the component's first column in its row

# Sorted by sender, entries jump about in memory. Rows are fetched this far ahead, to hide that.
_PREFETCH_BYTES, _PREFETCH_ENTRIES = 8192, 8
_SHORT_ROW = 32  # floats: prefetching such a row's two ends fetches nearly all of it


@cache
def derivative_kernel(
    text: str,
    targets: tuple[int, ...],
    summed: tuple[int, ...],
    indexed: tuple[bool, ...],
    hidden: int,
    dtype: torch.dtype,
) -> Kernel:
    """Write dQ/d(operand n) to `out<n>` for each target n. All operands have channels last.

    The `summed` targets share one index. The kernel runs over that index's rows, from `starts` and
    `order`, or over entries if there are none. Other targets have a row for each entry. Unless
    `hidden` is 0, operand 0 has that many columns and goes through `WeightTiles`.
    """
    code, form = Code(dtype), parse_form(text)
    ahead = min(1 + _PREFETCH_BYTES // (1 + form.widths[0] * dtype.itemsize), _PREFETCH_ENTRIES)
    tiles = WeightTiles(code, form.widths[0], hidden, dtype) if hidden else None

    def entry_at(slot: Int) -> Int:
        return code.ints("order")[slot] if summed else code.opaque(slot)

    def slots(start: Int, stop: Int) -> Iterator[tuple[Int, tuple[Floats, Floats] | None]]:
        if tiles is None:
            return ((slot, None) for slot in code.range(start, stop))
        return tiles.slots(start, stop, entry_at, reads=targets != (0,), writes=0 in targets)

    for start, stop in _rows(code, form, summed) if summed else [(code.begin, code.end)]:
        for slot, in_tile in slots(start, stop):
            entry = entry_at(slot)
            rows = [
                code.ints(f"index{n}")[entry] if has else entry for n, has in enumerate(indexed)
            ]
            writer = _EntryWriter(code, form, rows, targets, summed)
            if in_tile is not None:
                writer.inputs[0], writer.outputs[0] = in_tile
            if summed:
                coming = entry_at((slot + ahead).at_most(code.ints("starts")[code.end] - 1))
                skipped = summed if tiles is None else (0, *summed)
                writer.prefetch(coming, indexed, skipped)
            for path, terms in zip(form.paths, form.terms, strict=True):
                writer.add_path(path, terms)
            writer.finish()
    return Kernel(code)


def _rows(code: Code, form: Form, summed: Sequence[int]) -> Iterator[tuple[Int, Int]]:
    """Loop over rows of the summed targets, setting each to zero. Yields the ends of its slots."""
    starts = code.ints("starts")
    for row in code.range(code.begin, code.end):
        for n in summed:
            code.fill_zeros(code.floats(f"out{n}") + row * form.widths[n], form.widths[n])
        yield starts[row], starts[row + 1]


def _columns(layout: Layout) -> list[list[int]]:
    """The first column of each component of each field, with channels last."""
    offsets = itertools.accumulate(layout.sizes, initial=0)
    return [
        [offset + channels * component for component in range(components)]
        for offset, (channels, components) in zip(offsets, layout.fields, strict=False)
    ]


class _EntryWriter:
    """Emits one entry's share of each target: for each path, a loop over channels."""

    def __init__(
        self, code: Code, form: Form, rows: list[Int], targets: Sequence[int], summed: Sequence[int]
    ) -> None:
        self.code, self.form, self.targets = code, form, targets
        self.columns = [_columns(layout) for layout in form.layouts]
        offsets = [row * width for row, width in zip(rows, form.widths, strict=True)]
        self.inputs = {
            n: code.floats(f"in{n}") + offset
            for n, offset in enumerate(offsets)
            if (n,) != tuple(targets)
        }
        self.outputs = {n: code.floats(f"out{n}") + offsets[n] for n in targets}
        # What holds no value yet, with its channel count. The first path to reach it overwrites it.
        self.blank = {
            (n, column): channels
            for n in targets
            if n not in summed
            for (channels, _), columns in zip(form.layouts[n].fields, self.columns[n], strict=True)
            for column in columns
            if channels
        }
        self.to_prefetch: dict[tuple[int, int], list[Floats]] = defaultdict(list)  # by field
        self.across_channels: dict[Component, Sum] = {}

    def prefetch(self, entry: Int, indexed: Sequence[bool], skipped: Sequence[int]) -> None:
        """Fetch a later entry's rows. Long ones are left to `add_path`, to spread the requests."""
        code = self.code
        for n, width in enumerate(self.form.widths):
            if n in skipped:
                continue
            offset = (code.ints(f"index{n}")[entry] if indexed[n] else entry) * width
            names = [f"in{n}"] * (n in self.inputs) + [f"out{n}"] * (n in self.outputs)
            for row in (code.floats(name) + offset for name in names):
                if width > _SHORT_ROW:
                    for field in range(len(self.columns[n])):
                        self.to_prefetch[n, field].append(row)
                else:
                    row.prefetch()
                    (row + (width - 1)).prefetch()

    def add_path(self, path: Path, terms: list[Term]) -> None:
        code, numbers = self.code, range(len(path.fields))
        columns = [self.columns[n][path.fields[n]] for n in numbers]
        broadcast = {n for n in numbers if self.form.layouts[n].fields[path.fields[n]][0] == 1}
        # Broadcast operands come innermost, where they are multiplied once for all channels.
        nesting = sorted(numbers, key=lambda n: n in broadcast)
        shares: dict[Component, list[Term]] = defaultdict(list)
        for target, term in itertools.product(self.targets, terms):
            factors = [(n, columns[n][term[n]]) for n in nesting if n != target]
            shares[target, columns[target][term[target]]].append((*factors, term[-1]))
        for component in shares:
            if component[0] in broadcast and component not in self.across_channels:
                self.across_channels[component] = Sum(code)
        coming = [
            (row, column)
            for n in numbers
            for row in self.to_prefetch.pop((n, path.fields[n]), [])
            for column in columns[n]
        ]
        products = _Products(code, self.inputs, broadcast)
        for counter, lanes in code.vectors(self.form.channels(path)):
            channel = code.opaque(counter) if isinstance(counter, Int) else counter
            products.start_vector(channel, lanes)
            for row, column in coming:
                (row + channel + column).prefetch()
            outputs = {n: row + channel for n, row in self.outputs.items()}
            for (n, column), share in shares.items():
                if n in broadcast:
                    self.across_channels[n, column].add(products.evaluate(share))
                else:
                    place = outputs[n] + column
                    before = None if (n, column) in self.blank else place.load(lanes)
                    place.store(products.evaluate(share, before).widened(lanes))
        for component in shares:
            if component[0] not in broadcast:
                self.blank.pop(component, None)

    def finish(self) -> None:
        for (n, column), total in self.across_channels.items():
            place = self.outputs[n] + column
            (place.store if self.blank.pop((n, column), None) else place.add)(total.total())
        for (n, column), channels in self.blank.items():
            self.code.fill_zeros(self.outputs[n] + column, channels)


class _Products:
    """Sums of products in Horner's form, with each common part computed once.

    A term is its factors, outermost first, and then its coefficient.
    """

    def __init__(self, code: Code, rows: dict[int, Floats], broadcast: set[int]) -> None:
        self.code, self.rows, self.broadcast = code, rows, broadcast
        self.before_loop = code.here()
        self.invariant: dict[Any, Vector] = {}

    def start_vector(self, channel: Int | int, lanes: int) -> None:
        self.places = {n: row + channel for n, row in self.rows.items()}
        self.lanes = lanes
        self.known: dict[Any, Vector] = {}

    def evaluate(self, terms: list[Term], total: Vector | None = None) -> Vector:
        """`total` plus the terms."""
        inner: dict[Component, list[Term]] = defaultdict(list)
        for factor, *rest in terms:
            inner[factor].append(tuple(rest))
        for factor, rests in inner.items():
            total = self._load(factor).fma(self._shared(rests), total)
        assert total is not None
        return total

    def _load(self, factor: Component) -> Vector:
        n, column = factor
        if n in self.broadcast:
            return (self.rows[n] + column).load()
        if factor not in self.known:
            self.known[factor] = (self.places[n] + column).load(self.lanes)
        return self.known[factor]

    def _shared(self, terms: list[Term]) -> Vector:
        if len(terms[0]) == 1:
            return self.code.constant(terms[0][0])
        if terms[0][-1] < 0:
            return -self._shared([(*term[:-1], -term[-1]) for term in terms])
        # Equal coefficients of a table may differ in their last bit.
        key = tuple((*term[:-1], f"{term[-1]:.14e}") for term in terms)
        if terms[0][0][0] not in self.broadcast:
            if key not in self.known:
                self.known[key] = self.evaluate(terms)
            return self.known[key]
        if key not in self.invariant:
            with self.code.at(self.before_loop):
                self.invariant[key] = self.evaluate(terms)
        return self.invariant[key]


@cache
def transpose_kernel(layout: Layout, to_channels_last: bool, dtype: torch.dtype) -> Kernel:
    """Copy the rows of `source` to `result`, from channels first to channels last or back."""
    code = Code(dtype)
    for row in code.range(code.begin, code.end):
        source, result = (code.floats(name) + row * layout.width for name in ("source", "result"))
        for (channels, size), columns in zip(layout.fields, _columns(layout), strict=True):
            for channel, lanes in code.vectors(channels) if size == 1 else code.blocks(channels, 1):
                for component, column in enumerate(columns):
                    first, last = (source, result) if to_channels_last else (result, source)
                    first = first + channel * size + (columns[0] + component)
                    last = last + channel + column
                    read, write = (first, last) if to_channels_last else (last, first)
                    write.store(read.load(lanes))
    return Kernel(code)
