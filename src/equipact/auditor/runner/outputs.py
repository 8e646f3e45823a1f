"""A call's outputs, and how far they are from what the contract expects."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from equipact.auditor.runner.tensors import as_tensor
from equipact.contracts.leaves import Leaf
from equipact.groups import Element, Group
from equipact.laws import Law
from equipact.laws.arrays import (
    epsilon,
    is_real,
    norm,
    widen,
)
from equipact.laws.rep import fields_of


@dataclass(frozen=True)
class Output:
    """One output in double precision. `eps` is the spacing of the numbers that it came in.

    `given_axes` are those that an input names, and whose order the model therefore has to keep.
    """

    leaf: Leaf
    value: Tensor
    eps: float
    given_axes: frozenset[str] = frozenset()

    @classmethod
    def of(cls, leaf: Leaf, given_axes: frozenset[str]) -> Output:
        given = as_tensor(leaf.value)
        value = widen(given)
        if not leaf.law.traits.opaque:
            kept: Any = value
        else:
            kept = leaf.value.detach().clone() if isinstance(leaf.value, Tensor) else leaf.value
        return cls(replace(leaf, value=kept), value, epsilon(given), given_axes)

    @property
    def law(self) -> Law:
        return self.leaf.law

    def declared(self, law: Law) -> Output:
        return replace(self, leaf=replace(self.leaf, law=law))

    def moved(self, g: Element) -> Output:
        with torch.no_grad():
            moved = self.leaf.moved(g)
        value = widen(as_tensor(moved)) if self.law.traits.opaque else moved
        return replace(self, leaf=replace(self.leaf, value=moved), value=value)

    def size(self, group: Group) -> float:
        """The norm, without what an offset of invariant scalars or of the origin would add."""
        if not is_real(self.value):
            levels = self.value.double() * (self.value.dtype == torch.uint8)
            return max(math.sqrt(levels.numel()), norm(levels - levels.mean()))
        fields = fields_of(self.law, self.value, group)
        return math.hypot(*(law.magnitude(block) for law, block in fields))


Outputs: TypeAlias = dict[str, Output]


def read_outputs(leaves: Iterable[Leaf], given_axes: frozenset[str] = frozenset()) -> Outputs:
    return {
        leaf.name: Output.of(leaf, given_axes) for leaf in leaves if not leaf.law.traits.ignored
    }


def move_outputs(outputs: Outputs, g: Element) -> Outputs:
    return {name: output.moved(g) for name, output in outputs.items()}


def residuals(
    expected: Outputs, found: Outputs, disc: tuple[int, float] | None = None
) -> dict[str, Tensor | None]:
    """`found - expected` for each output; None where the shapes differ.

    With `disc`, a number of dimensions and a share of the radius, images count only within it.
    """
    wanted, got = _in_edge_order(expected), _in_edge_order(found)
    result: dict[str, Tensor | None] = {}
    for name, output in expected.items():
        if name not in got or wanted[name].shape != got[name].shape:
            result[name] = None
            continue
        error = output.law.residual(got[name], wanted[name])
        if disc and output.law.traits.pixels:
            radii = radius(error.shape[-disc[0] :])
            error = error * (radii <= max(disc[1], float(radii.min())))
        result[name] = error
    return result


def radius(shape: tuple[int, ...]) -> Tensor:
    """Each pixel's distance from the centre; 1 on the largest disc that fits."""
    offsets = np.indices(shape).T - (np.array(shape) - 1) / 2
    return torch.from_numpy(np.linalg.norm(offsets, axis=-1).T / (min(shape) / 2))


def _in_edge_order(outputs: Outputs) -> dict[str, Tensor]:
    """Sort each set of indices, and the values that belong to its members with it."""
    values = {name: output.value for name, output in outputs.items()}
    for name, output in outputs.items():
        traits, value = output.law.traits, output.value
        if not traits.index_into or not value.ndim or not value.numel():
            continue
        along, axis = traits.index_along, value.ndim - 1
        ordered = {"_", traits.index_into, *output.given_axes}
        if along in ordered:
            continue
        if along is None and not ordered.issuperset(output.law.axes[-1:]):
            along, axis = output.law.axes[-1], len(output.law.axes) - 1
        elif along is None and output.law.axes:
            if value.ndim > len(output.law.axes):  # a table of neighbours, a set to each row
                values[name] = value.sort(-1).values
            continue
        count = value.shape[axis]
        partners = {
            other: partner.law.axes.index(along)
            for other, partner in outputs.items()
            if other != name and along in partner.law.axes
            if partner.value.shape[partner.law.axes.index(along)] == count
        }
        keys = list(values[name].movedim(axis, -1).reshape(-1, count).numpy()[::-1])
        # A periodic graph repeats an edge, and only its partners tell the copies apart.
        blends = [_blend(values[other].movedim(i, 0)) for other, i in partners.items()]
        order = torch.from_numpy(np.lexsort([sum(blends, np.zeros(count)), *keys]))
        for other, i in {name: axis, **partners}.items():
            values[other] = values[other].index_select(i, order)
    return values


def _blend(rows: Tensor) -> np.ndarray:
    flat = rows.reshape(len(rows), -1).real.double().numpy()
    return np.asarray(flat @ np.sin(1.0 + np.arange(flat.shape[1]) ** 2))
