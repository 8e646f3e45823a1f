"""Calling the user's labeller, and comparing what it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from equipact.contracts import Contract
from equipact.contracts.containers import is_atoms
from equipact.datacheck.relabel.alignment import (
    Alignment,
    leaf_name,
    leaves_of,
    needs_alignment,
    with_chunks,
)
from equipact.datacheck.samples.columns import Column, checked, read_columns
from equipact.datacheck.samples.dataset import Samples
from equipact.errors import ContractError, InputError, users_code
from equipact.groups import Element
from equipact.groups.element import Array
from equipact.laws import fixed
from equipact.laws.cartesian import scalar

_MAX_ELEMENTS = 48  # In one pass. The samples of a chunk share an element.
_SINGLE = float(np.finfo(np.float32).eps)
_ROUNDING_ULPS = 8  # What a short sum loses, in units of its last bit.
_PROPERTIES = ("energy", "forces", "stress")


@dataclass(frozen=True)
class Labelling:
    """The labels of every sample. Arrays that it returns are (samples, labels)."""

    columns: Sequence[Column]

    def distances(self, other: Labelling) -> Array:
        """Mean squared differences, or for classes the share that differ."""
        pairs = enumerate(zip(self._flat, other._flat, strict=True))
        return self._means(
            [(a - b) ** 2 if self.columns[at].is_float else a != b for at, (a, b) in pairs]
        )

    def magnitudes(self) -> Array:
        return self._means(
            [
                flat**2 if flat.dtype.kind == "f" else 0 * self._owners[at]
                for at, flat in enumerate(self._flat)
            ]
        )

    def spreads(self) -> Array:
        """How much each label varies between samples; 1 for classes."""
        found = []
        for column, flat in zip(self.columns, self._flat, strict=True):
            if not column.is_float:
                found.append(float(len(np.unique(flat)) > 1))
            elif column.law.traits.invariant and not isinstance(column.values, list):
                found.append(float(np.sqrt(column.values.var(0, dtype=np.float64).mean())))
            elif column.law.traits.invariant or column.law.traits.position:
                found.append(float(flat.std()))
            else:
                found.append(float(np.sqrt(np.mean(flat**2))))
        return np.array(found)

    def deviations(self) -> Array:
        """How far each sample lies from the median label, or from zero; 0 for classes."""
        parts = []
        for column, flat in zip(self.columns, self._flat, strict=True):
            if not column.is_float:
                flat = np.zeros(len(flat))
            elif column.law.traits.invariant and not isinstance(column.values, list):
                rows = flat.reshape(len(column.values), -1)
                flat = (rows - np.quantile(rows, 0.5, 0, method="lower")).ravel()
            elif column.law.traits.invariant or column.law.traits.position:
                flat = flat - np.quantile(flat, 0.5, method="lower")
            parts.append(flat**2)
        return np.sqrt(self._means(parts))

    def rounding(self) -> Array:
        """What arithmetic in the labels' own precision may do, also inside a wider array."""
        precisions = [
            max(np.finfo(c.values[0].dtype).eps, _SINGLE * (flat == flat.astype("f")).all())
            if c.is_float
            else 0.0
            for c, flat in zip(self.columns, self._flat, strict=True)
        ]
        return np.asarray(_ROUNDING_ULPS * np.array(precisions) * np.sqrt(self.magnitudes()))

    def minority_share(self, at: int, labellings: Sequence[Labelling]) -> Array:
        """For one column of classes, the share of the labellings that is not the commonest."""
        votes = np.array([labelling._flat[at] for labelling in labellings])
        agreement = np.max([(votes == vote).mean(0) for vote in votes], 0)
        return self._mean(at, 1 - agreement)

    def flat(self, units: Array) -> Array:
        parts = zip(self._flat, units.T, self._owners, strict=True)
        floats = (flat / unit[owners] for flat, unit, owners in parts if flat.dtype.kind == "f")
        return np.concatenate([[0.0], *floats])

    @cached_property
    def _flat(self) -> list[Array]:
        flats = (np.concatenate(column.values, axis=None) for column in self.columns)
        return [flat.astype(np.float64) if flat.dtype.kind == "f" else flat for flat in flats]

    @cached_property
    def _owners(self) -> list[Array]:
        sizes = ([value.size for value in column.values] for column in self.columns)
        return [np.repeat(np.arange(len(size)), size) for size in sizes]

    def _mean(self, at: int, numbers: Array) -> Array:
        owners, count = self._owners[at], len(self.columns[at].values)
        sizes = np.bincount(owners, None, count).clip(1)
        return np.asarray(np.bincount(owners, numbers, count) / sizes)

    def _means(self, parts: Sequence[Array]) -> Array:
        return np.stack([self._mean(at, numbers) for at, numbers in enumerate(parts)], 1)


class Relabeller:
    """A function from a batch of inputs to targets, or an ASE calculator, on fixed samples."""

    def __init__(self, relabel: Any, contract: Contract, samples: Samples) -> None:
        self.contract, self.samples = contract, samples
        # Sets may come back in other sizes, so each is a chunk of its own.
        self.chunks = samples.chunks(1 if samples.unordered else -(-len(samples) // _MAX_ELEMENTS))
        self.label: Callable[[Any], Any] = relabel
        if is_calculator(relabel):
            self.label = _through_calculator(relabel, samples)
        elif not callable(relabel):
            raise InputError(
                "relabel must be a function from a batch of inputs to targets, or an ASE "
                f"calculator; got {type(relabel).__name__}."
            )
        self.shapes: list[Any] | None = None
        self.first = self._call(samples.inputs)
        self.alignment = None
        if needs_alignment(samples):
            self.alignment = Alignment(samples, self.chunks, self.first)
        self.base = self._aligned(self.first)

    def unmoved(self) -> Labelling:
        return self._aligned(self._call(self.samples.inputs))

    def moved_back(self, elements: Sequence[Element]) -> Labelling:
        if elements[0].rewrite:
            return self._aligned(self._call(self._rewritten(elements)))
        canvases = (self.samples.canvas(rows[0]) for rows in self.chunks)
        elements = [g.on_canvas(c) if c else g for g, c in zip(elements, canvases, strict=True)]
        labels = self._call([column.moved(self.chunks, elements) for column in self.samples.inputs])
        inverses = [g.inverse() for g in elements]
        return self._aligned([column.moved(self.chunks, inverses) for column in labels], inverses)

    def input_size(self) -> float:
        """The typical size of the largest input that is jittered."""
        columns = [column for column in self.samples.inputs if _is_jittered(column)]
        sizes = Labelling(columns).magnitudes() if columns else np.zeros((1, 1))
        return float(np.sqrt(np.median(sizes, 0).max()))

    def jittered(self, rng: np.random.Generator) -> Labelling:
        """Label inputs that are a few single-precision roundings away from the real ones."""

        def jitter(value: Array) -> Array:
            precision = max(_SINGLE, float(np.finfo(value.dtype).eps))
            size = np.sqrt(np.square(value, dtype=np.float64).mean()) if value.size else 0
            return np.asarray(value + 3 * precision * size * rng.normal(size=value.shape))

        columns = list(self.samples.inputs)
        for at, column in enumerate(columns):
            if _is_jittered(column):
                values = [jitter(value) for value in column.values]
                is_list = isinstance(column.values, list)
                columns[at] = replace(column, values=values if is_list else np.array(values))
        return self._aligned(self._call(columns))

    def stored(self) -> Labelling | None:
        """Return the data's own labels, if they have the form of the labeller's."""
        by_path = {column.path: column for column in self.samples.targets}
        if len(by_path) == len(self.first) == 1:
            by_path = {self.first[0].path: self.samples.targets[0]}
        pairs = [(by_path.get(column.path, column), column) for column in self.first]
        if any(
            self._fixed_sizes(a) != self._fixed_sizes(b) or a.is_float != b.is_float
            for a, b in pairs
        ):
            return None
        try:
            return self._aligned([replace(stored, path=own.path) for stored, own in pairs])
        except (InputError, ContractError):  # equal sizes in other shapes, or sets that lack parts
            return None

    def _aligned(self, columns: Sequence[Column], back: Sequence[Element] = ()) -> Labelling:
        return Labelling(self.alignment(columns, back) if self.alignment else columns)

    def _rewritten(self, elements: Sequence[Element]) -> list[Column]:
        """The inputs with other padding, or other signs of their quaternions."""
        inputs = self.samples.inputs
        leaves = [leaves_of(inputs, rows, self.samples) for rows in self.chunks]
        stacks = {
            name: [own[name].moved(g).numpy() for own, g in zip(leaves, elements, strict=True)]
            for name in leaves[0]
        }
        return [
            with_chunks(c, self.chunks, stacks[leaf_name(c)]) if leaf_name(c) in stacks else c
            for c in inputs
        ]

    def _fixed_sizes(self, column: Column) -> list[int]:
        is_set = set(column.law.axes) & set(self.samples.unordered)
        return [] if is_set else [value.size for value in column.values]

    def _call(self, inputs: Sequence[Column]) -> list[Column]:
        batch = self.samples.as_given(inputs)
        with users_code("relabel"):
            returned = self.label(batch)
        try:
            found = read_columns(self.contract.outputs, returned, "outputs")
            columns = [
                checked(column, self.samples.group, self.samples.batched) for column in found
            ]
        except ValueError as error:
            raise InputError(f"In what relabel returned: {error}") from None
        if not columns or any(len(column.values) != len(self.samples) for column in columns):
            raise InputError(
                f"relabel was given {len(self.samples):,} samples, and must return targets for "
                "each, on axis 0. It gets a subset of the data, so it must use only its argument."
            )
        shapes = [(column.path, self._fixed_sizes(column)) for column in columns]
        if shapes != (self.shapes or shapes):
            raise InputError("relabel returned targets of other sizes for the moved inputs.")
        self.shapes = shapes
        return columns


def is_calculator(relabel: Any) -> bool:
    return hasattr(relabel, "get_potential_energy")


def _is_jittered(column: Column) -> bool:
    return column.is_float and column.law.bare not in (fixed, scalar) and not column.law.traits.mask


def _through_calculator(calculator: Any, samples: Samples) -> Callable[[Any], Any]:
    if not (samples.one_by_one and is_atoms(samples.nest[0])):
        raise InputError("With an ASE calculator, give the inputs as a list of ase.Atoms.")
    known = getattr(calculator, "implemented_properties", _PROPERTIES)
    names = [str(c.path[0]) for c in samples.targets if c.path and c.path[0] in known]
    if not names:
        raise InputError(f"The calculator gives {', '.join(known)}. Name the targets like that.")

    def label(frames: Sequence[Any]) -> list[dict[str, Any]]:
        return [{name: calculator.get_property(name, atoms) for name in names} for atoms in frames]

    return label
