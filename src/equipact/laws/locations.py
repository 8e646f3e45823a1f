"""Places in an image, measured from its top left corner: boxes and keypoints."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import numpy as np
import torch
from torch import Tensor

from equipact.errors import ContractError
from equipact.groups import Element, Group
from equipact.groups.element import Array
from equipact.laws.arrays import is_real, norm
from equipact.laws.base import Law, Names, Shape
from equipact.laws.cartesian import pseudovector, tensor, vector
from equipact.laws.pixels import check_pixel_group, is_clear
from equipact.laws.rep import MAX_COPIES, Rep, multiply
from equipact.laws.traits import Traits
from equipact.utils.arguments import whole_number

__all__ = ["box", "keypoint"]

FORMATS, UNITS = ("xyxy", "xywh", "cxcywh"), ("pixels", "relative")


class _Location(Rep):
    """A law that needs the size of the image, `g.canvas`."""

    @property
    def is_linear(self) -> bool:
        return False

    @property
    def traits(self) -> Traits:
        return Traits(on_canvas=True)

    @abstractmethod
    def extent(self, value: Tensor, canvas: Tensor) -> tuple[Tensor, Tensor]:
        """The centre and the sides, in pixels from the image's corner."""

    @abstractmethod
    def from_extent(self, centre: Tensor, sides: Tensor, canvas: Tensor) -> Tensor: ...

    def matrix(self, g: Element) -> Array:
        raise ContractError(f"{self} depends on the size of the image, so it has no matrix.")

    def transform_columns(self, g: Element, value: Tensor) -> Tensor:
        if (g.matrix is None and not any(g.shift)) or not value.numel():
            return value
        if g.canvas is None:
            raise ContractError(
                "needs the size of the image. Pass `inputs` to act_on_outputs, or give the "
                "element a canvas=(width, height)."
            )
        exact = value if is_real(value) else value.double()
        before, after = exact.new_tensor(g.inverse().canvas), exact.new_tensor(g.canvas)
        centre, sides = self.extent(exact, before)
        if g.matrix is not None:
            centre = multiply(g.matrix, centre - before / 2) + after / 2
            sides = multiply(np.abs(g.matrix), sides)
        if any(g.shift):
            shifted = centre + exact.new_tensor(g.shift)
            centre = shifted - after * ((shifted / after).floor() - (centre / after).floor())
        moved = self.from_extent(centre, sides, after)
        return moved if is_real(value) else moved.round().to(value.dtype)

    def clear_of_edges(self, g: Element, value: Tensor, margin: int) -> Tensor | None:
        if g.canvas is None or not value.numel():
            return None
        canvas = torch.tensor(g.canvas, dtype=torch.float64)
        centre, sides = self.extent(value.double(), canvas)
        reach = margin + sides.abs() / 2
        return is_clear(centre, reach, canvas.new_tensor(g.shift), canvas).all(-1, keepdim=True)

    def step_size(self, value: Tensor, spacing: float | None, codes_too: bool) -> Tensor | float:
        return 1.0  # a pixel

    def magnitude(self, value: Tensor) -> float:
        return norm(value - value.mean())

    def check(self, group: Group, shape: Shape) -> None:
        if shape[-1:] != (size := self.size(group),) and shape != (0,):
            name = str(self).partition("(")[0]
            raise ContractError(
                f"needs a last axis of {size}, got shape {shape}.\n"
                f"Declare further columns, such as a score, as in ({name} + scalar)."
            )

    def check_group(self, group: Group) -> None:
        check_pixel_group(group)


@final
@dataclass(frozen=True, repr=False)
class Box(_Location):
    """(x1, y1, x2, y2), as in torchvision: a flip takes x to W - x. In a volume, six numbers."""

    format: str = "xyxy"
    units: str = "pixels"

    def __call__(self, format: str = "xyxy", units: str = "pixels") -> Box:
        """Boxes as xywh or cxcywh, or with units="relative" as shares of the image's sides."""
        for value, choices in ((format, FORMATS), (units, UNITS)):
            if str(value).lower() not in choices:
                raise ContractError(f"Choose from {', '.join(choices)}; got {value!r}.")
        return Box(format.lower(), units.lower())

    def size(self, group: Group) -> int:
        return 2 * (group.dim or 2)

    def extent(self, value: Tensor, canvas: Tensor) -> tuple[Tensor, Tensor]:
        first, second = (half * self._unit(canvas) for half in value.chunk(2, -1))
        sides = second - first if self.format == "xyxy" else second
        return first if self.format == "cxcywh" else first + sides / 2, sides

    def from_extent(self, centre: Tensor, sides: Tensor, canvas: Tensor) -> Tensor:
        first = centre if self.format == "cxcywh" else centre - sides / 2
        second = centre + sides / 2 if self.format == "xyxy" else sides
        return torch.cat([first / self._unit(canvas), second / self._unit(canvas)], -1)

    def step_size(self, value: Tensor, spacing: float | None, codes_too: bool) -> Tensor | float:
        """A tenth of the box, whatever its units."""
        sides = self.extent(value.double(), torch.ones(()))[1].abs()
        return torch.cat([sides, sides], -1) / 10

    def constrain(self, given: Tensor, value: Tensor, group: Group, names: Names = ()) -> Tensor:
        one = torch.ones(())
        centre, sides = self.extent(value, one)
        is_turned_over = sides * self.extent(given, one)[1] < 0
        if not is_turned_over.any():
            return value
        return self.from_extent(centre, torch.where(is_turned_over, -sides, sides), one)

    def linear_parts(self, value: Tensor, canvas: Shape | None) -> list[tuple[Law, Tensor]]:
        centre, sides = self.extent(value, size := value.new_tensor(canvas))
        return [(vector, centre - size / 2), (tensor(2), sides.diag_embed())]

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        if not group.keeps_grid:
            raise ContractError(
                "a box has sides along the axes, so it follows only flips and quarter turns. "
                "Use D(4), or declare its centre `keypoint`."
            )

    def __str__(self) -> str:
        stated = [f"{key}={value}" for key, value in vars(self).items() if value != vars(box)[key]]
        return f"box({', '.join(stated)})" if stated else "box"

    def _unit(self, canvas: Tensor) -> Tensor | float:
        return canvas if self.units == "relative" else 1.0


@final
@dataclass(frozen=True, repr=False)
class Keypoint(_Location):
    """(column, row) in pixel indices: a flip takes x to W - 1 - x.

    A reflection also swaps each of `pairs`, such as the left and the right eye, along axis -2.
    """

    pairs: tuple[tuple[int, int], ...] = ()

    def __call__(self, pairs: Sequence[Sequence[int]]) -> Keypoint:
        """Keypoints that a reflection swaps, as in `keypoint(pairs=[(1, 2), (3, 4)])`."""
        places = np.array(pairs, dtype=object)
        if len(pairs) and (places.shape[1:] != (2,) or len(set(places.flat)) < places.size):
            raise ContractError(
                f"pairs lists each left and right keypoint once, as [[1, 2], [3, 4]]; got {pairs}."
            )
        flat = [whole_number("A keypoint", i, 0, MAX_COPIES, ContractError) for i in places.flat]
        return Keypoint(tuple(zip(flat[::2], flat[1::2], strict=True)))

    def size(self, group: Group) -> int:
        return group.dim or 2

    def extent(self, value: Tensor, canvas: Tensor) -> tuple[Tensor, Tensor]:
        return value + 0.5, torch.zeros_like(value)

    def from_extent(self, centre: Tensor, sides: Tensor, canvas: Tensor) -> Tensor:
        return centre - 0.5

    def transform_columns(self, g: Element, value: Tensor) -> Tensor:
        if self.pairs and g.det < 0 and value.numel():
            value = value[..., self.flip(value.shape[-2] if value.ndim > 1 else 1), :]
        return super().transform_columns(g, value)

    def linear_parts(self, value: Tensor, canvas: Shape | None) -> list[tuple[Law, Tensor]]:
        offsets = value - (value.new_tensor(canvas) - 1) / 2
        if not self.pairs:
            return [(vector, offsets)]
        partners = offsets[..., self.flip(value.shape[-2]), :]
        return [(vector, offsets + partners), (pseudovector, offsets - partners)]

    def flip(self, count: int) -> list[int]:
        """The keypoint that each of `count` becomes in a mirror."""
        partner = dict(self.pairs) | {right: left for left, right in self.pairs}
        if max(partner, default=-1) >= count:
            raise ContractError(
                f"pairs names keypoint {max(partner)}, but there are {count}, counted from 0. "
                "Keypoints lie on the axis before their coordinates."
            )
        return [partner.get(place, place) for place in range(count)]

    def without_parity(self) -> Rep:
        return Keypoint()

    def __str__(self) -> str:
        return f"keypoint(pairs={list(map(list, self.pairs))})" if self.pairs else "keypoint"


box, keypoint = Box(), Keypoint()
