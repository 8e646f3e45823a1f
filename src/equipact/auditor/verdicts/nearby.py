"""Inputs close to the user's: they show an output's size, its noise, and ties."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.tensors import as_tensor, constrained, finite
from equipact.contracts.leaves import Leaf
from equipact.laws.arrays import (
    EPS64,
    epsilon,
    is_real,
    like,
    widen,
)
from equipact.laws.rep import fields_of

NEAR = 0.05  # in spacings: enough to break an example's symmetry, too little to make it odd
_MAX_STRAIN = 0.2  # of a cell, which keeps its density within a factor of two
_FLOAT64_ULPS = 2**20  # well within float32's last bit, which is 2**29 of them


class Direction:
    """A random direction in the space of inputs. A step of 1 is about one spacing of the points.

    Scalars move in proportion to themselves, which keeps zeros and signs. Those that are all
    whole, such as one-hot rows and masks, stay unless `codes_too`.
    """

    def __init__(self, inputs: Inputs, rng: np.random.Generator, codes_too: bool = False) -> None:
        self.inputs = inputs
        self.lines: dict[Any, tuple[Tensor, Tensor]] = {}
        spacing = None if inputs.points is None else inputs.spacing
        for leaf in inputs.arrays:
            start = widen(as_tensor(leaf.value))
            if leaf.law.traits.structural or start.dtype == torch.bool:
                continue
            reach = torch.zeros(start.shape, dtype=torch.float64)
            pairs = (
                fields_of(leaf.law, part, inputs.contract.group) for part in (finite(start), reach)
            )
            for (law, block), (_, target) in zip(*pairs, strict=True):
                target += law.step_size(block, spacing, codes_too)
            if reach.any():
                self.lines[leaf.path] = (start, reach * _noise(start, rng))

    def step(self, size: float) -> Inputs:
        def stepped(leaf: Leaf) -> Any:
            if leaf.path not in self.lines:
                return leaf.value
            start, direction = self.lines[leaf.path]
            longest = _longest_step(start, direction) if leaf.law.traits.lattice else abs(size)
            end = start + min(max(size, -longest), longest) * direction
            if not is_real(start):
                limits = torch.iinfo(start.dtype)
                end = end.round().clamp(limits.min, limits.max)
            return constrained(leaf, like(end, leaf.value), self.inputs.contract.group)

        return self.inputs.map(stepped)


def jitter(inputs: Inputs, size: float, rng: np.random.Generator) -> Inputs:
    return Direction(inputs, rng).step(size)


def dither(inputs: Inputs, rng: np.random.Generator) -> Inputs:
    """Change the last bits of every number, as another rounding would.

    In float64 it changes so many that float32 can hold no number, nor any difference of two.
    """
    moving = {leaf.path for leaf in inputs.arrays}

    def dithered(leaf: Leaf) -> Any:
        if leaf.path not in moving or not is_real(value := as_tensor(leaf.value)):
            return leaf.value
        traits = leaf.law.traits
        if (traits.entrywise or traits.structural) and not value.real.frac().any():
            return leaf.value
        noise = _noise(value, rng)
        ulps = (noise + 2 * noise.sign()) * (_FLOAT64_ULPS if epsilon(value) == EPS64 else 1)
        return like(widen(value) * (1 + epsilon(value) * ulps), leaf.value)

    return inputs.map(dithered)


def redraw(inputs: Inputs, rng: np.random.Generator) -> Inputs:
    """Draw the rows of scalars, and the entries of indices, again from those that are there."""
    moving = {leaf.path for leaf in inputs.arrays if leaf.shape}

    def redrawn(leaf: Leaf) -> Any:
        if leaf.path not in moving:
            return leaf.value
        drawn = leaf.law.redraw(value := as_tensor(leaf.value), rng)
        return leaf.value if drawn is value else like(drawn, leaf.value)

    return inputs.map(redrawn)


def _longest_step(cells: Tensor, direction: Tensor) -> float:
    """A collapsed cell gives each atom thousands of neighbors, and a potential no memory."""
    strain = torch.linalg.pinv(finite(cells).double()) @ direction
    return _MAX_STRAIN / (float(torch.linalg.matrix_norm(strain, 2).max()) or _MAX_STRAIN)


def _noise(value: Tensor, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(np.asarray(rng.standard_normal(value.shape)))
