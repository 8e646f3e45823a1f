"""One input or label of every sample: read from what the user gave, and checked."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch

from equipact.contracts.containers import Path, children, is_atoms, path_text
from equipact.contracts.leaves import Laws, Leaf, Side, implied_laws
from equipact.data.keys import by_name
from equipact.errors import ContractError, InputError, suggest
from equipact.groups import Element, Group
from equipact.groups.element import Array
from equipact.laws import Law, Rep, fixed, ignore
from equipact.laws.arrays import dtype_kind, from_tensor, is_jax, like, to_tensor

_MISSPELT = 0.8  # A key this similar to a missing input's name is taken for a typing error.


@dataclass(frozen=True)
class Column:
    """One input or label of every sample: an array, or a list where the sizes differ.

    `law` is that of one sample, and `given` is a value of the type that the user passed.
    """

    side: Side
    path: Path
    law: Law
    values: Array | list[Array]
    given: Any

    @property
    def name(self) -> str:
        return path_text("inputs" if self.side == "inputs" else "targets", self.path)

    @property
    def is_float(self) -> bool:
        return bool(self.values[0].dtype.kind == "f")

    def take(self, rows: Array) -> Column:
        if isinstance(self.values, list):
            return replace(self, values=[self.values[row] for row in rows])
        return replace(self, values=self.values[rows])

    def holding(self, values: Sequence[Array]) -> Column:
        """The column with these samples, stacked if they have one shape."""
        alike = len({value.shape for value in values}) == 1
        return replace(self, values=np.array(values) if alike else list(values))

    def stack(self, rows: Array) -> Array:
        return np.asarray(self.take(rows).values)

    def moved(self, chunks: Sequence[Array], elements: Sequence[Element]) -> Column:
        """Move each chunk of samples by its own element, in float64."""
        moved: list[Any] = [None] * len(self.values)
        for rows, g in zip(chunks, elements, strict=True):
            stack = self.stack(rows)
            stack = stack.astype(np.float64) if self.is_float else stack
            if not is_known(self.law):
                stack = np.array([self.law.act(g, self.as_given(value)) for value in stack])
            elif self.law != fixed:
                stack = self.law.with_sample_axis().act(g, stack)
            for row, value in zip(rows, stack, strict=True):
                moved[row] = value
        return replace(self, values=moved if isinstance(self.values, list) else np.array(moved))

    def as_given(self, value: Array) -> Any:
        """Return a copy with the user's own array type and precision."""
        if isinstance(self.given, torch.Tensor):
            dtype = self.given.dtype if self.given.is_floating_point() else None
            return torch.tensor(value, dtype=dtype, device=self.given.device)
        if is_jax(self.given):
            convert = like if dtype_kind(self.given) == "f" else from_tensor
            return convert(to_tensor(value), self.given)
        given = np.asarray(self.given).dtype
        return np.array(value, dtype=given if given.kind == "f" else None)


def read_columns(laws: Laws, value: Any, side: Side, path: Path = ()) -> Iterator[Column]:
    """Yield the columns of arrays nested like `laws`, or of a list of examples that are."""
    place = path_text("inputs" if side == "inputs" else "targets", path)
    if value is None or (laws == ignore and side == "outputs"):
        return
    if laws == ignore:
        # Unmoved, but drawn together with its sample.
        laws = fixed
    if is_list_of_examples(laws, value):
        if isinstance(laws, dict):
            laws = {**implied_laws(value[0], laws), **laws}
        value = _transposed(value, place)
    if isinstance(laws, Law) and not isinstance(value, Mapping | tuple):
        if not laws.traits.graphs_along and (laws != fixed or _has_length(value)):
            yield _column(side, path, laws, value, place)
        return
    if isinstance(laws, Law):
        laws = dict.fromkeys(children(value) or (), laws)
    by_key: dict[Any, Laws] = by_name(laws)
    if not isinstance(value, Mapping if isinstance(laws, dict) else Mapping | tuple | list):
        if len(by_key) != 1 and not isinstance(value, tuple):
            form = f"a dict with the keys {list(by_key)}" if isinstance(laws, dict) else "a tuple"
            raise InputError(f"{place} must be {form}, like the contract's laws.")
        if len(by_key) == 1 and not isinstance(value, tuple):
            yield from read_columns(next(iter(by_key.values())), value, side, path)
            return
    parts = children(value) or {}
    absent = [str(key).casefold() for key in by_key if key not in parts]
    for key, part in parts.items():
        if key in by_key:
            yield from read_columns(by_key[key], part, side, (*path, key))
        elif _has_length(part):
            column = _column(side, (*path, key), fixed, part, path_text(place, (key,)))
            if column.is_float or get_close_matches(str(key).casefold(), absent, cutoff=_MISSPELT):
                remedy = suggest(str(key), map(str, by_key))
                raise ContractError(f"{column.name} has no law in the contract. {remedy}")
            if side == "inputs":
                yield column


def checked(column: Column, group: Group, batched: bool = False) -> Column:
    """Refuse NaN and shapes that misfit. A `batched` law loses its leading `_`."""
    if batched and column.law.axes[:1] == ("_",):
        column = replace(column, law=column.law.bare[column.law.axes[1:]])
    for number, value in enumerate(column.values if _has_nan(column) else ()):
        if not np.isfinite(value).all():
            raise InputError(
                f"{column.name} holds NaN or infinity, first in sample {number} (counting from 0). "
                "Drop or correct those samples, and fill any padding with zeros."
            )
    if reason := misfit(column, group) or _misreading(column, group):
        raise ContractError(f"In one sample, {reason}")
    return column


def mixes_entries(law: Law) -> bool:
    """Whether rotations compute with the entries, so that whole numbers are no classes."""
    return isinstance(law.bare, Rep) and not (law.traits.invariant or law.traits.classes)


def class_count(law: Law) -> int:
    return len(getattr(law.bare, "flip", ()))


def is_known(law: Law) -> bool:
    """Whether the layout of its values is known, as it is not for the user's own action."""
    return isinstance(law.bare, Rep) or law.traits.pixels or law.traits.structural or law == fixed


def misfit(column: Column, group: Group) -> str:
    ragged = isinstance(column.values, list)
    for value in {v.shape: v for v in column.values}.values() if ragged else column.values[:1]:
        try:
            Leaf(column.side, column.path, column.law, np.zeros(value.shape)).check(group)
        except ContractError as error:
            return str(error)
    return ""


def _misreading(column: Column, group: Group) -> str:
    """Describe data that fit the law's shape but would be misread."""
    law, first = column.law.bare, column.values[0]
    if law.traits.classes:
        is_scores = column.is_float and first.shape[-1:] == (class_count(law),)
        if not is_scores and first.dtype.kind not in "iub":
            return (
                f"{column.name}: {law} swaps classes by their numbers. Give whole numbers that "
                f"count from 0, or {class_count(law)} scores on the last axis."
            )
    try:
        if any(field.traits.manifold for field in law.primitives) and column.side == "inputs":
            for value in column.values:
                column.law.check_input(group, value)
        elif column.side == "inputs" or law.traits.pixels:
            law.check_input(group, first)
    except ContractError as error:
        return f"{column.name} {error}"
    return ""


def _has_nan(column: Column) -> bool:
    parts = column.values if isinstance(column.values, list) else [column.values]
    return column.is_float and not all(np.isfinite(part).all() for part in parts)


def _column(side: Side, path: Path, law: Law, value: Any, place: str) -> Column:
    if not _has_length(value):
        raise InputError(f"{place} holds no samples. Give an array with the samples on axis 0.")
    mixed = mixes_entries(law)

    def read(part: Any) -> Array:
        array = _array(part)
        return array.astype(np.float64) if mixed and array.dtype.kind in "iub" else array

    if not isinstance(value, list):
        return Column(side, path, law, read(value), _array_like(value))
    parts = [read(part) for part in value]
    # An empty list, as of no detections, has neither the others' axes nor their type.
    full = next((part for part in parts if part.size), parts[0])
    parts = [full[:0] if part.shape == (0,) and full.ndim else part for part in parts]
    if len({part.ndim for part in parts}) > 1:
        raise InputError(f"The samples of {place} have different numbers of axes.")
    return Column(side, path, law, parts, _array_like(value[0])).holding(parts)


def _array(value: Any) -> Array:
    if isinstance(value, torch.Tensor) or is_jax(value):
        value = to_tensor(value).detach().cpu()
        value = value.float() if value.dtype == torch.bfloat16 else value
    array = np.asarray(value)
    if array.dtype.kind == "O" and all(isinstance(item, str) for item in array.flat):
        return array.astype(str)
    if array.dtype.kind not in "fiubUS":
        raise InputError(
            f"Samples must be real numbers or words, got {array.dtype}. Drop missing values, and "
            "give samples of different sizes as a list of arrays."
        )
    return array


def _array_like(value: Any) -> Any:
    return value if isinstance(value, torch.Tensor) or is_jax(value) else _array(value)


def _has_length(value: Any) -> bool:
    shape = (len(value),) if isinstance(value, list) else getattr(value, "shape", ())
    return bool(shape and shape[0])


def is_list_of_examples(laws: Laws, value: Any) -> bool:
    if not isinstance(value, list) or not value or children(value[0]) is None:
        return False
    return not isinstance(value[0], list | tuple) or (
        isinstance(laws, tuple) and isinstance(value[0], tuple)
    )


def _transposed(examples: list[Any], place: str) -> dict[Any, Any]:
    parts = [children(example) or {} for example in examples]
    if is_atoms(examples[0]):
        # A box that is not periodic is only a frame round the molecule, and no part of its pose.
        periodic = any(atoms.pbc.any() for atoms in examples)
        for atoms, part in zip(examples, parts, strict=True):
            part.pop("cell", None)
            part.update({"cell": atoms.cell.array * atoms.pbc.any()} if periodic else {})
    for number, part in enumerate(parts):
        if part.keys() != parts[0].keys():
            raise InputError(
                f"{place}: sample {number} has {list(part)}, but sample 0 has {list(parts[0])}. "
                "Check samples of each kind apart."
            )
    return {key: [part[key] for part in parts] for key in parts[0]}
