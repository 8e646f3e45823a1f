"""A data set as the user gave it: checked, split into columns, and put back for their code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from equipact.contracts import Contract
from equipact.contracts.containers import replace_leaves
from equipact.datacheck.samples.columns import (
    Column,
    checked,
    is_list_of_examples,
    misfit,
    read_columns,
)
from equipact.errors import ContractError, InputError
from equipact.groups import Group, HaarSampler
from equipact.groups.element import Array
from equipact.laws import fixed


@dataclass(frozen=True)
class Samples:
    """Inputs and targets. `numbers` are the samples' places in the user's data.

    `batched` says that the contract was written for a whole batch, with a leading `_`.
    """

    group: Group
    inputs: Sequence[Column]
    targets: Sequence[Column]
    numbers: Array
    nest: Any
    one_by_one: bool
    batched: bool
    unordered: tuple[str, ...]

    @classmethod
    def read(cls, contract: Contract, inputs: Any, targets: Any) -> Samples:
        if not isinstance(contract, Contract):
            raise ContractError(f"Expected an eq.Contract, got {type(contract).__name__}.")
        found = list(read_columns(contract.inputs, inputs, "inputs"))
        leading = next((column for column in found if column.law != fixed), None)
        if leading is None:
            raise InputError("inputs holds no array that the contract has a law for.")
        count = len(leading.values)
        # Anything fixed that has no entry for each sample is a setting, which passes unchanged.
        found = [column for column in found if column.law != fixed or len(column.values) == count]
        labels = list(read_columns(contract.outputs, targets, "outputs"))
        if not labels:
            raise InputError("targets holds no array that the contract has a law for.")
        for column in (*found, *labels):
            if column.side == "outputs" and column.law.traits.index_into:
                raise ContractError(
                    f"{column.name}: labels that are indices cannot be compared here. "
                    "Give them as flags on the nodes, or on pairs of nodes."
                )
            if len(column.values) != count:
                raise InputError(
                    f"{column.name} has {len(column.values):,} samples, but {leading.name} has "
                    f"{count:,}. Every array needs the same samples, on axis 0."
                )
        group = contract.group
        # One law shows it for all, since `scalar[_, node]` also fits a sample's (nodes, features).
        batched = any(c.law.axes[:1] == ("_",) and misfit(c, group) for c in (*found, *labels))
        return cls(
            group,
            [checked(column, group, batched) for column in found],
            [checked(column, group, batched) for column in labels],
            np.arange(count),
            inputs,
            is_list_of_examples(contract.inputs, inputs),
            batched,
            contract.unordered,
        )

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def sampler(self) -> HaarSampler | None:
        """The rotations and reflections that move these samples exactly, drawn uniformly."""
        images = [c for c in (*self.inputs, *self.targets) if c.law.traits.pixels]
        dim = self.group.dim or 2
        canvases = {c.law.canvas(value.shape, dim) or () for c in images for value in c.values}
        return HaarSampler.of(self.group, canvases)

    def canvas(self, row: int) -> tuple[int, ...] | None:
        """The (width, height, ...) of one sample's first image."""
        images, dim = (c for c in self.inputs if c.law.traits.pixels), self.group.dim or 2
        return next((c.law.canvas(c.values[row].shape, dim) for c in images), None)

    def take(self, rows: Array) -> Samples:
        inputs, targets = ([c.take(rows) for c in side] for side in (self.inputs, self.targets))
        return replace(self, inputs=inputs, targets=targets, numbers=self.numbers[rows])

    def chunks(self, size: int) -> list[Array]:
        """Split the rows into sets of at most `size` samples whose arrays have equal shapes."""
        ragged = [c.values for c in (*self.inputs, *self.targets) if isinstance(c.values, list)]
        by_shape: dict[Any, list[int]] = {}
        for row in range(len(self)):
            by_shape.setdefault(tuple(values[row].shape for values in ragged), []).append(row)
        return [
            np.array(rows[start : start + size])
            for rows in by_shape.values()
            for start in range(0, len(rows), size)
        ]

    def as_given(self, inputs: Sequence[Column]) -> Any:
        """Return these inputs in the nesting and types that the user's own functions expect."""
        if self.one_by_one:
            return [
                replace_leaves(self.nest[n], {c.path: c.as_given(c.values[row]) for c in inputs})
                for row, n in enumerate(self.numbers)
            ]
        return replace_leaves(self.nest, {column.path: _whole(column) for column in inputs})


def _whole(column: Column) -> Any:
    if isinstance(column.values, list):
        return [column.as_given(value) for value in column.values]
    return column.as_given(column.values)
