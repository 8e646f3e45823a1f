"""Inputs close to the user's: they show an output's size, its noise, and ties."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.auditor.constraints import constrained, in_pixel_range
from equipact.auditor.inputs import Inputs
from equipact.auditor.values import (
    EPS64,
    as_tensor,
    centred,
    epsilon,
    finite,
    is_real,
    like,
    norm,
    widen,
)
from equipact.contracts.leaves import Leaf
from equipact.laws import Image, Law, cell, point
from equipact.laws.cartesian import Scalar
from equipact.laws.finite import Labels
from equipact.laws.rep import fields_of
from equipact.laws.structure import Batch, Index

NEAR = 0.05
_FLOAT64_ULPS = 2**20


class Direction:
    """A random direction in the space of inputs. A step of 1 is about one spacing of the points.

    Scalars move in proportion to themselves, which keeps zeros and signs. Those that are all
    whole, such as one-hot rows and masks, stay unless `codes_too`.
    """

    def __init__(self, inputs: Inputs, rng: np.random.Generator, codes_too: bool = False) -> None:
        self.inputs = inputs
        self.lines: dict[Any, tuple[Tensor, Tensor]] = {}
        for leaf in inputs.arrays:
            start = widen(as_tensor(leaf.value))
            if isinstance(leaf.law.bare, Index | Batch) or start.dtype == torch.bool:
                continue
            reach = torch.zeros(start.shape, dtype=torch.float64)
            pairs = (
                fields_of(leaf.law, part, inputs.contract.group) for part in (finite(start), reach)
            )
            for (law, block), (_, target) in zip(*pairs, strict=True):
                target += self._reach(law, block, codes_too)
            if reach.any():
                self.lines[leaf.path] = (start, reach * _noise(start, rng))

    def step(self, size: float) -> Inputs:
        def stepped(leaf: Leaf) -> Any:
            if leaf.path not in self.lines:
                return leaf.value
            start, direction = self.lines[leaf.path]
            end = start + size * direction
            if leaf.law.bare == Image():
                end = in_pixel_range(start, end)
            if not is_real(start):
                limits = torch.iinfo(start.dtype)
                end = end.round().clamp(limits.min, limits.max)
            return constrained(leaf, like(end, leaf.value), self.inputs.contract.group)

        return self.inputs.map(stepped)

    def _reach(self, law: Law, block: Tensor, codes_too: bool) -> Tensor | float:
        if law == point:
            return self.inputs.spacing
        if law == cell and self.inputs.points is not None:
            return self.inputs.spacing * block.any(-1, keepdim=True).double()
        if isinstance(law, Scalar | Labels):
            whole = not block.is_complex() and bool((block == block.double().round()).all())
            return 0.0 if not is_real(block) or (whole and not codes_too) else block.abs()
        if isinstance(law, Image) and not is_real(block) and block.dtype != torch.uint8:
            return 0.0
        spread = norm(centred(block.abs().reshape(-1, 1))) if isinstance(law, Image) else 0.0
        return float((spread or norm(block)) / block.numel() ** 0.5) or 1.0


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
        if isinstance(leaf.law.bare, Scalar | Index | Batch) and not value.real.frac().any():
            return leaf.value
        noise = _noise(value, rng)
        ulps = (noise + 2 * noise.sign()) * (_FLOAT64_ULPS if epsilon(value) == EPS64 else 1)
        return like(widen(value) * (1 + epsilon(value) * ulps), leaf.value)

    return inputs.map(dithered)


def redraw(inputs: Inputs, rng: np.random.Generator) -> Inputs:
    """Draw the rows of scalars, and the entries of indices, again from those that are there."""
    moving = {leaf.path for leaf in inputs.arrays if leaf.shape}

    def redrawn(leaf: Leaf) -> Any:
        if leaf.path not in moving or not isinstance(leaf.law.bare, Scalar | Index | Image):
            return leaf.value
        value = as_tensor(leaf.value)
        if isinstance(leaf.law.bare, Scalar):
            axis = next((i for i, name in enumerate(leaf.law.axes) if name != "_"), 0)
            rows = torch.from_numpy(rng.integers(value.shape[axis], size=value.shape[axis]))
            return like(value.index_select(axis, rows), leaf.value)
        entries = torch.from_numpy(rng.integers(value.numel(), size=value.shape))
        return like(value.flatten()[entries], leaf.value)

    return inputs.map(redrawn)


def _noise(value: Tensor, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(np.asarray(rng.standard_normal(value.shape)))
