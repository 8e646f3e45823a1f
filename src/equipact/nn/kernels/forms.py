"""Multilinear forms over channels, and their derivatives in plain torch.

    Q = Σ_entry Σ_path Σ_c Σ_ij... table[i, j, ...] a[row of a, i, c] b[row of b, j, c] ...

Each operand is a matrix whose columns are laid out in fields, and each entry picks one row of each.
A path multiplies one field of every operand; a field of one channel is broadcast. With edges as
entries and the operands (weights, features, harmonics, output's cotangent), dQ/d(cotangent) is a
tensor product convolution. With atoms as entries it is a channel-wise product on each atom.
"""

import json
import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from equipact.errors import InputError

_ROUNDING = 1e-12  # of a table's largest entry: smaller ones are zeros that rounding has left


class Layout(NamedTuple):
    """An operand's columns: (channels, components) for each field. e3nn has channels first."""

    fields: tuple[tuple[int, int], ...]
    channels_last: bool = True

    @property
    def sizes(self) -> list[int]:
        return [channels * components for channels, components in self.fields]

    @property
    def width(self) -> int:
        return sum(self.sizes)


class Path(NamedTuple):
    """One field of each operand, and a table with one axis for each field's components."""

    fields: tuple[int, ...]
    table: NDArray[np.float64]


class Form:
    """Layouts and paths. `text` holds all of both, so that a torch operator can take a form."""

    def __init__(self, layouts: Sequence[Layout], paths: Sequence[Path]) -> None:
        self.layouts = tuple(layouts)
        self.widths = [layout.width for layout in layouts]
        if any(size < 0 for layout in layouts for field in layout.fields for size in field):
            raise InputError(f"A field cannot have a negative size: {layouts}.")
        paths = [Path(fields, _without_rounding(table)) for fields, table in paths]
        self.paths = tuple(path for path in paths if self.channels(path) and path.table.any())
        self.terms = [
            [(*place, float(table[tuple(place)])) for place in np.argwhere(table).tolist()]
            for _, table in self.paths
        ]
        self.work = sum(
            self.channels(path) * len(terms)
            for path, terms in zip(self.paths, self.terms, strict=True)
        )
        self.shapes = [path.table.shape for path in self.paths]
        self.tables = np.concatenate([np.zeros(0), *(path.table.ravel() for path in self.paths)])
        self.text = json.dumps([self.layouts, [path.fields for path in self.paths], self.terms])

    def channels(self, path: Path) -> int:
        """The channel count of a path, having checked that its fields and table fit together."""
        fields = [layout.fields[n] for layout, n in zip(self.layouts, path.fields, strict=True)]
        counts = {channels for channels, _ in fields} - {1} or {1}
        if len(counts) > 1 or path.table.shape != tuple(size for _, size in fields):
            raise InputError(f"A table of shape {path.table.shape} cannot join fields {fields}.")
        return counts.pop()


def _without_rounding(table: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.where(np.abs(table) < _ROUNDING * np.abs(table).max(initial=0), 0.0, table)


@cache
def parse_form(text: str) -> Form:
    listed, path_fields, path_terms = json.loads(text)
    layouts = [Layout(tuple((int(a), int(b)) for a, b in fields), last) for fields, last in listed]
    paths = []
    for fields, terms in zip(path_fields, path_terms, strict=True):
        table = np.zeros([layout.fields[n][1] for layout, n in zip(layouts, fields, strict=True)])
        for *place, coefficient in terms:
            table[tuple(place)] = coefficient
        paths.append(Path(tuple(fields), table))
    return Form(layouts, paths)


def plain_derivative(
    form: Form,
    operands: Sequence[Tensor | None],
    indices: Sequence[Tensor | None],
    rows: int,
    target: int,
) -> Tensor:
    """dQ/d(operand `target`), with `rows` rows, in operations that run on any device."""
    blocks: dict[int, list[Tensor]] = {}
    for n, (operand, index) in enumerate(zip(operands, indices, strict=True)):
        if operand is not None and n != target:
            like, blocks[n] = operand, _fields(form.layouts[n], operand, index)
    tables = torch.from_numpy(form.tables).to(like).split([math.prod(s) for s in form.shapes] or 1)
    layout, index = form.layouts[target], indices[target]
    parts = [like.new_zeros(rows, size, channels) for channels, size in layout.fields]
    for number, path in enumerate(form.paths):
        factors = {n: fields[path.fields[n]] for n, fields in blocks.items()}
        term = _contracted(tables[number].view(form.shapes[number]), factors, target).to(like.dtype)
        field = path.fields[target]
        channels = layout.fields[field][0]
        term = term.sum(2, keepdim=True) if channels == 1 else term.expand(-1, -1, channels)
        total = parts[field]
        parts[field] = total + term if index is None else total.index_add(0, index, term)
    columns = [
        (part if layout.channels_last else part.mT).reshape(rows, size)
        for part, size in zip(parts, layout.sizes, strict=True)
    ]
    return torch.cat([like.new_zeros(rows, 0), *columns], dim=1)


def _fields(layout: Layout, operand: Tensor, index: Tensor | None) -> list[Tensor]:
    """Each field as (entries, components, channels)."""
    blocks = []
    for block, (channels, size) in zip(operand.split(layout.sizes, 1), layout.fields, strict=True):
        if layout.channels_last:
            block = block.reshape(block.shape[0], size, channels)
        else:
            block = block.reshape(block.shape[0], channels, size).mT
        blocks.append(block if index is None else block.contiguous().index_select(0, index))
    return blocks


def _contracted(table: Tensor, factors: dict[int, Tensor], target: int) -> Tensor:
    """One path, as (entries, the target's components, channels)."""
    # Broadcast fields first and weights last, so that the large steps are matrix products.
    broadcast = [n for n in factors if factors[n].shape[2] == 1]
    wide = [n for n in reversed(list(factors)) if n not in broadcast]
    result = table.permute(*broadcast, *wide, target).reshape(1, -1, 1)
    for step, n in enumerate(broadcast + wide):
        factor = factors[n]
        size = factor.shape[1]
        result = result.reshape(result.shape[0], size, result.shape[1] // size, result.shape[2])
        if size == 1:
            result = result[:, 0] * factor
        elif step == 0 and broadcast:
            result = (factor[:, :, 0] @ result[0, :, :, 0])[:, :, None]
        elif result.shape[3] == 1:
            result = result[..., 0].mT @ factor
        else:
            result = (result * factor[:, :, None]).sum(1)
    return result
