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
from equipact.laws.base import Law, Names, Shape, redraw_entries
from equipact.laws.cartesian import scalar
from equipact.laws.constraints import pixel_range
from equipact.laws.pixels import check_pixel_group, is_clear, move_pixels
from equipact.laws.rep import Rep
from equipact.laws.rep_text import parse_rep
from equipact.laws.traits import Traits

__all__ = ["image"]

_MOST_COLOURS = 4
_HALF_PIXEL = 0.5 - 1e-9  # less the rounding of a share


@final
@dataclass(frozen=True, repr=False)
class Image(Law):
    """Pixels move about the centre, then the channels before them transform by `channels`.

    x runs right and y runs down. Under a 3-D group the last three axes are (z, y, x), and under a
    1-D group the last axis is a signal. With `layout` "hwc" the channels come after the pixels.
    """

    channels: Rep = scalar
    layout: str = "chw"

    def __call__(self, channels: str | Rep = scalar, layout: str = "chw") -> Image:
        """Other channels or channels last, as in `image(8 * regular)` or `image(layout="hwc")`."""
        if str(layout).lower() not in ("chw", "hwc"):
            raise ContractError(f"layout must be chw or hwc, got {layout!r}.")
        return Image(parse_rep(channels), layout.lower())

    def channels_first(self, value: Tensor, dim: int) -> Tensor:
        return value.movedim(-1, -1 - dim) if self.layout == "hwc" else value

    def channels_back(self, value: Tensor, dim: int) -> Tensor:
        return value.movedim(-1 - dim, -1).contiguous() if self.layout == "hwc" else value

    def component_axes(self, group: Group) -> list[int]:
        if self.channels.traits.entrywise:
            return []
        return [-1 if self.layout == "hwc" else -1 - (group.dim or 2)]

    def canvas(self, shape: Shape, dim: int) -> Shape | None:
        return (shape[:-1] if self.layout == "hwc" else shape)[-dim:][::-1]

    def transform(self, g: Element, value: Tensor) -> Tensor:
        dim = g.dim or len(g.shift)
        if g.matrix is None and not any(g.shift):
            return value
        value = move_pixels(g, self.channels_first(value, dim))
        is_mask = self.channels.traits.classes and not value.is_floating_point()
        if is_mask or self.channels.traits.entrywise:
            value = self.channels.transform(g, value)
        elif g.matrix is not None:
            moved = self.channels.transform_columns(g, value.movedim(-1 - dim, -1))
            value = moved.movedim(-1, -1 - dim).contiguous()
        return self.channels_back(value, dim)

    def clear_of_edges(self, g: Element, value: Tensor, margin: int) -> Tensor:
        sides = self.canvas(tuple(value.shape), len(g.shift)) or ()
        clear = torch.ones((), dtype=torch.bool)
        for side, shift, whole in zip(sides, g.shift, g.canvas or sides, strict=True):
            # Any part of an output pixel that lies in the margin rules it out.
            centres, share = torch.arange(side, dtype=torch.float64) + 0.5, side / whole
            along = is_clear(centres, margin * share + _HALF_PIXEL, shift * share, side)
            clear = along.reshape(-1, *[1] * clear.ndim) & clear
        return clear[..., None] if self.layout == "hwc" else clear

    @property
    def traits(self) -> Traits:
        return Traits(channels=self.channels)

    def without_parity(self) -> Law:
        return Image(self.channels.without_parity(), self.layout)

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
        if len(shape) <= dim:
            return
        sides = {1: "length", 2: "height, width"}.get(dim, "depth, height, width")
        if self.layout == "chw" and shape[-1] <= _MOST_COLOURS < min(shape[-dim - 1 : -1]):
            raise ContractError(
                f"has shape {shape}, which looks like ({sides}, channels).\n"
                f"Declare it {Image(self.channels, 'hwc')}, or put the channels first."
            )
        is_colour = dim == 2 and shape[-3] in (1, 3) and min(shape[-2:]) > _MOST_COLOURS
        if self.layout == "hwc" and is_colour:
            raise ContractError(
                f"has shape {shape}, which looks like (channels, height, width).\n"
                f"Declare it {Image(self.channels)}, or put the channels last."
            )

    def check(self, group: Group, shape: Shape) -> None:
        dim, is_last = group.dim or 2, self.layout == "hwc"
        if len(shape) < dim + is_last:
            raise ContractError(f"needs at least {dim + is_last} axes, got shape {shape}.")
        if self.channels.traits.entrywise or self.channels.traits.classes or not group.dim:
            return
        axis, size = -1 if is_last else -dim - 1, self.channels.size(group)
        if len(shape) == dim or shape[axis] != size:
            raise ContractError(
                f"needs {size} channels on axis {axis}, got shape {shape}.\n"
                "Images are (..., channels, height, width), or with layout=hwc channels last."
            )

    def check_group(self, group: Group) -> None:
        check_pixel_group(group)
        self.channels.check_group(group)

    def __str__(self) -> str:
        stated = [str(self.channels)] * (self.channels != scalar)
        stated += ["layout=hwc"] * (self.layout == "hwc")
        return f"image({', '.join(stated)})" if stated else "image"


def likely_dim(law: Law, shape: Shape) -> int:
    """How many axes of pixels an `image` seems to have: 1 for a signal, and 3 for a volume."""
    width, height = law.canvas(shape, 2) or (1, 1)
    if len(shape) <= 3 and 2 * height <= width:  # the rows are channels, or samples
        return 1
    return 3 if len(shape) >= 5 else 2


image = Image()
