"""The law of a field of pixels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, final

import numpy as np
import torch
from torch import Tensor

from equipact.errors import ContractError
from equipact.groups import Element, Group
from equipact.laws.arrays import centred, is_real, norm
from equipact.laws.base import Law, Names, Shape, Traits, redraw_entries
from equipact.laws.cartesian import scalar
from equipact.laws.constraints import pixel_range
from equipact.laws.pixels import move_pixels
from equipact.laws.rep import Rep
from equipact.laws.rep_text import parse_rep

__all__ = ["image"]

_MOST_COLOURS = 4


@final
@dataclass(frozen=True, repr=False)
class Image(Law):
    """Pixels move about the centre, then the channels before them transform by `channels`.

    x runs right and y runs down. Under a 3-D group the last three axes are (z, y, x).
    """

    channels: Rep = scalar

    def __call__(self, channels: str | Rep) -> Image:
        """An image whose channels follow a law, as in `image(8 * regular)`."""
        return Image(parse_rep(channels))

    def transform(self, g: Element, value: Tensor) -> Tensor:
        value = move_pixels(g, value)
        if g.matrix is None:
            return value
        is_mask = self.channels.traits.classes and not value.is_floating_point()
        if is_mask or self.channels.traits.entrywise:
            return self.channels.transform(g, value)
        axis = -1 - len(g.matrix)
        moved = self.channels.transform_columns(g, value.movedim(axis, -1))
        return moved.movedim(-1, axis).contiguous()

    @property
    def traits(self) -> Traits:
        return Traits(channels=self.channels)

    def without_parity(self) -> Law:
        return Image(self.channels.without_parity())

    def step_size(self, value: Tensor, spacing: float | None, codes_too: bool) -> Tensor | float:
        if not is_real(value) and value.dtype != torch.uint8:
            return 0.0
        spread = norm(centred(value.abs().reshape(-1, 1))) / value.numel() ** 0.5
        return spread or super().step_size(value, spacing, codes_too)

    def constrain(self, given: Tensor, value: Tensor, group: Group, names: Names = ()) -> Tensor:
        return pixel_range(given, value) if self.channels == scalar else value

    def redraw(self, value: Tensor, rng: np.random.Generator, names: Names = ()) -> Tensor:
        return redraw_entries(value, rng)

    def check_input(self, group: Group, value: Any) -> None:
        shape, dim = tuple(np.shape(value)), group.dim or 2
        if len(shape) > dim and shape[-1] <= _MOST_COLOURS < min(shape[-dim - 1 : -1]):
            raise ContractError(
                f"has shape {shape}, which looks like (height, width, channels).\n"
                "Put the channels first. If the model wants them last, move them back in a "
                "function around it."
            )

    def check(self, group: Group, shape: Shape) -> None:
        dim = group.dim or 2
        if len(shape) < dim:
            raise ContractError(f"needs at least {dim} axes, got shape {shape}.")
        if self.channels.traits.entrywise or self.channels.traits.classes or not group.dim:
            return
        if shape[-dim - 1 : -dim] != (size := self.channels.size(group),):
            raise ContractError(
                f"needs {size} channels on axis {-dim - 1}, got shape {shape}.\n"
                "Images are (..., channels, height, width)."
            )

    def check_group(self, group: Group) -> None:
        if group.translates or group.has("scale"):
            raise ContractError(
                "pixels cannot follow translations or scaling. Use a group like SO(2) * Shift(1)."
            )
        self.channels.check_group(group)

    def __str__(self) -> str:
        return "image" if self.channels == scalar else f"image({self.channels})"


image = Image()
