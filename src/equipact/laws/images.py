"""The law of a field of pixels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import final

from torch import Tensor

from equipact.errors import ContractError
from equipact.groups import Element, Group
from equipact.laws.base import Law, Shape
from equipact.laws.cartesian import Scalar, scalar
from equipact.laws.finite import Labels
from equipact.laws.pixels import move_pixels
from equipact.laws.rep import Rep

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
        from equipact.laws.text import parse_rep

        return Image(parse_rep(channels))

    def transform(self, g: Element, value: Tensor) -> Tensor:
        value = move_pixels(g, value)
        if g.matrix is None:
            return value
        is_mask = isinstance(self.channels, Labels) and not value.is_floating_point()
        if is_mask or isinstance(self.channels, Scalar):
            return self.channels.transform(g, value)
        axis = -1 - len(g.matrix)
        moved = self.channels.transform_columns(g, value.movedim(axis, -1))
        return moved.movedim(-1, axis).contiguous()

    def check(self, group: Group, shape: Shape) -> None:
        dim = group.dim or 2
        if len(shape) < dim:
            raise ContractError(f"needs at least {dim} axes, got shape {shape}.")
        if isinstance(self.channels, Scalar | Labels) or not group.dim:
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


def looks_channels_last(law: Law, group: Group, shape: Shape) -> bool:
    """Whether `image` would accept this array, and take its colours for columns."""
    dim = group.dim or 2
    if not isinstance(law.bare, Image) or len(shape) <= dim:
        return False
    return shape[-1] <= _MOST_COLOURS < min(shape[-dim - 1 : -1])
