"""Interpolation to a finer grid."""

from typing import Literal

import torch.nn.functional as F
from torch import Tensor, nn

from equipact.errors import InputError
from equipact.groups import Group
from equipact.laws import Rep
from equipact.nn.image.layer import FieldLayer
from equipact.utils.arguments import choice, whole_number

# By the number of spatial axes. The first is the linear one.
MODES = {2: ("bilinear", "bicubic", "nearest"), 3: ("trilinear", "nearest")}


class _Upsample(FieldLayer):
    _traced_by_parent = True

    def __init__(self, group: Group | str, law: Rep | str, scale: int, mode: str) -> None:
        super().__init__(group, law)
        self.scale = whole_number("scale", scale)
        self.mode = choice("mode", mode, MODES[self.dim])

    def forward(self, x: Tensor, size: tuple[int, ...] | None = None) -> Tensor:
        self.check(x)
        if size is None:
            return F.interpolate(x, scale_factor=self.scale, mode=self.mode)
        if self.mode == "nearest":
            raise InputError(
                "Nearest-pixel up-sampling to a given size breaks ties to one side. "
                f"Use mode={MODES[self.dim][0]!r}, or leave out size."
            )
        return F.interpolate(x, size=size, mode=self.mode)

    def to_plain(self) -> nn.Module:
        return nn.Upsample(scale_factor=self.scale, mode=self.mode)


class Upsample2d(_Upsample):
    """Interpolation about the centre: (N, C, H, W) to (N, C, scale H, scale W), or to `size`.

    Pass `size` when calling, to meet a skip connection whose side is odd.

    >>> import torch
    >>> Upsample2d("D(4)", "vector")(torch.randn(1, 2, 4, 4), size=(7, 8)).shape
    torch.Size([1, 2, 7, 8])
    """

    _only_dim = 2

    def __init__(
        self,
        group: Group | str,
        law: Rep | str,
        scale: int = 2,
        *,
        mode: Literal["bilinear", "bicubic", "nearest"] = "bilinear",
    ) -> None:
        super().__init__(group, law, scale, mode)


class Upsample3d(_Upsample):
    """`Upsample2d` for volumes: each of the sides D, H and W grows by `scale`, or to `size`.

    >>> import torch
    >>> Upsample3d("Cube(48)", "vector")(torch.randn(1, 3, 2, 4, 4), size=(3, 7, 8)).shape
    torch.Size([1, 3, 3, 7, 8])
    """

    _only_dim = 3

    def __init__(
        self,
        group: Group | str,
        law: Rep | str,
        scale: int = 2,
        *,
        mode: Literal["trilinear", "nearest"] = "trilinear",
    ) -> None:
        super().__init__(group, law, scale, mode)
