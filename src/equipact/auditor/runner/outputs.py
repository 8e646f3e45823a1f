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
from equipact.contracts.comparison import compare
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
    """One output in double precision, with zeros for its padding.

    `eps` is the spacing of the numbers that it came in.
    """

    leaf: Leaf
    value: Tensor
    eps: float

    @classmethod
    def of(cls, leaf: Leaf) -> Output:
        given = as_tensor(leaf.value)
        value = widen(given if (real := leaf.real) is None else given.masked_fill(~real, 0))
        if not leaf.law.traits.opaque:
            kept: Any = value
        else:
            kept = leaf.value.detach().clone() if isinstance(leaf.value, Tensor) else leaf.value
        return cls(replace(leaf, value=kept), value, epsilon(given))

    @property
    def law(self) -> Law:
        return self.leaf.law

    def declared(self, law: Law) -> Output:
        return replace(self, leaf=replace(self.leaf, law=law))

    def moved(self, g: Element) -> Output:
        with torch.no_grad():
            leaf = self.leaf.after(g)
        value = widen(as_tensor(leaf.value)) if self.law.traits.opaque else leaf.value
        return replace(self, leaf=leaf, value=value)

    def size(self, group: Group) -> float:
        """The norm, without what an offset of invariant scalars or of the origin would add."""
        if not is_real(self.value):
            levels = self.value.double() * (self.value.dtype == torch.uint8)
            return max(math.sqrt(levels.numel()), norm(levels - levels.mean()))
        fields = fields_of(self.law, self.value, group)
        return math.hypot(*(law.magnitude(block) for law, block in fields))


Outputs: TypeAlias = dict[str, Output]


def read_outputs(leaves: Iterable[Leaf]) -> Outputs:
    return {leaf.name: Output.of(leaf) for leaf in leaves if not leaf.law.traits.ignored}


def move_outputs(outputs: Outputs, g: Element) -> Outputs:
    return {name: output.moved(g) for name, output in outputs.items()}


def residuals(
    expected: Outputs, found: Outputs, disc: tuple[int, float] | None = None
) -> dict[str, Tensor | None]:
    """`found - expected` for each output; None where the shapes differ, and empty where a mask
    or a margin leaves nothing to compare.

    With `disc`, a number of dimensions and a share of the radius, images count only within it.
    """
    sides = (
        {name: replace(output.leaf, value=output.value) for name, output in side.items()}
        for side in (expected, found)
    )
    result: dict[str, Tensor | None] = dict.fromkeys(expected)
    for name, difference in compare(*sides).items():
        if difference is None:
            continue
        error, law = difference.residual, expected[name].law
        if disc and law.traits.pixels:
            error = law.channels_first(error, disc[0])
            radii = radius(error.shape[-disc[0] :])
            error = error * (radii <= max(disc[1], float(radii.min())))
        is_blind = difference.counted is not None and not difference.counted.any()
        result[name] = error.new_zeros(0) if is_blind else error
    return result


def radius(shape: tuple[int, ...]) -> Tensor:
    """Each pixel's distance from the centre; 1 on the largest disc that fits."""
    offsets = np.indices(shape).T - (np.array(shape) - 1) / 2
    return torch.from_numpy(np.linalg.norm(offsets, axis=-1).T / (min(shape) / 2))
