"""The patch tokens of a vision transformer."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import final

import torch
from torch import Tensor

from equipact.errors import ContractError
from equipact.groups import Element, Group
from equipact.laws.base import Law, Shape
from equipact.laws.cartesian import scalar
from equipact.laws.images import image
from equipact.laws.pixels import check_pixel_group, move_pixels
from equipact.laws.traits import Traits
from equipact.utils.arguments import whole_number

__all__ = ["tokens"]

_MAX_PREFIX = 4_096
USUAL_PREFIXES = range(10)  # a class token, and up to eight registers or a distillation token


@final
@dataclass(frozen=True, repr=False)
class Tokens(Law):
    """(..., prefix + rows x columns, C): invariant tokens, then patches in raster order.

    The grid has the proportions of the input image, and is square if there is none.
    """

    prefix: int = 0

    def __call__(self, prefix: int = 0) -> Tokens:
        """With `prefix` class or register tokens first, as in `tokens(prefix=1)`."""
        return Tokens(whole_number("prefix", prefix, 0, _MAX_PREFIX, ContractError))

    @property
    def rank(self) -> int:
        return 2

    @property
    def traits(self) -> Traits:
        return Traits(tokens=True)

    def transform(self, g: Element, value: Tensor) -> Tensor:
        if g.matrix is None and not any(g.shift):
            return value
        grid = self._grid(g.inverse(), value)
        patches = move_pixels(g, grid).flatten(value.ndim - 1).mT
        return torch.cat([value[..., : self.prefix, :], patches], -2)

    def clear_of_edges(self, g: Element, value: Tensor, margin: int) -> Tensor | None:
        clear = image.clear_of_edges(g, self._grid(g, value), margin)
        return torch.cat([clear.new_ones(self.prefix), clear.flatten()])[:, None]

    def linear_parts(self, value: Tensor, canvas: Shape | None) -> list[tuple[Law, Tensor]]:
        parts: list[tuple[Law, Tensor]] = [(image, self._grid(Element(canvas=canvas), value))]
        return [*parts, (scalar, value[..., : self.prefix, :])] if self.prefix else parts

    def magnitude(self, value: Tensor) -> float:
        return super().magnitude(value - value.mean())

    def check(self, group: Group, shape: Shape) -> None:
        if len(shape) < 2 or shape[-2] <= self.prefix:
            raise ContractError(
                f"needs (..., {self.prefix} + patches, features), got shape {shape}.\n"
                "Declare a pooled feature `scalar`."
            )

    def check_group(self, group: Group) -> None:
        check_pixel_group(group)
        if not group.keeps_grid:
            raise ContractError(
                "patches follow only flips and quarter turns. Use D(4), or reshape them to "
                "(N, C, rows, columns) and declare that `image`."
            )

    def __str__(self) -> str:
        return f"tokens(prefix={self.prefix})" if self.prefix else "tokens"

    def _grid(self, g: Element, value: Tensor) -> Tensor:
        """The patches as (..., C, rows, columns), for the image that g leaves behind."""
        count, canvas = value.shape[-2], g.canvas or (1,) * (g.dim or 2)
        if sides := _sides(count - self.prefix, canvas):
            return torch.unflatten(value[..., self.prefix :, :].mT, -1, sides[::-1])
        other = next((n for n in USUAL_PREFIXES if _sides(count - n, canvas)), None)
        shape = "x".join(map(str, canvas[::-1]))
        raise ContractError(
            f"{count} tokens on axis -2, less {self.prefix}, fit no grid of proportions {shape}.\n"
            + (
                "Put the tokens on axis -2, and count class and register tokens in `prefix`."
                if other is None
                else f"With class and register tokens, they fit tokens(prefix={other})."
            )
        )


def _sides(count: int, canvas: tuple[int, ...]) -> list[int] | None:
    """The (columns, rows) of `count` square patches, which may leave out a border."""
    if count < 1:
        return None
    patch = (math.prod(canvas) / count) ** (1 / len(canvas))
    exact = [round(side / patch) for side in canvas]
    options = [exact] * (len({n / side for n, side in zip(exact, canvas, strict=True)}) == 1)
    options += [[side // size for side in canvas] for size in range(int(patch), 1, -1)]
    return next((sides for sides in options if math.prod(sides) == count), None)


tokens = Tokens()
