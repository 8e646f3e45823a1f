"""A U-Net for dense scalar or vector output."""

import torch
from torch import Tensor, nn

from equipact.groups import Group, Polygon
from equipact.laws import Rep, parse_rep, regular
from equipact.models.image.blocks import activated, matched_fields
from equipact.nn.image import FieldLayer, GroupConv2d, MaxPool2d, Sequential
from equipact.nn.image.fields import planar_group
from equipact.utils.arguments import whole_number


class UNet(Sequential):
    """(N, C_in, H, W) to (N, C_out, H, W) at any size, between fields of any types.

    Use `out_law="5*scalar"` for segmentation into five classes, and "vector" for a flow (x right,
    y down). `depth` counts the halvings; `width` is that of a plain U-Net with as many weights.

    >>> UNet("D(4)", "3*scalar", "vector", width=8, depth=2)(torch.randn(1, 3, 21, 30)).shape
    torch.Size([1, 2, 21, 30])
    """

    def __init__(
        self,
        group: Group | str = "D(4)",
        in_law: Rep | str = "3*scalar",
        out_law: Rep | str = "scalar",
        *,
        depth: int = 3,
        width: int = 16,
        kernel_size: int = 3,
    ) -> None:
        polygon, width = planar_group(group), whole_number("width", width)
        levels = range(whole_number("depth", depth) + 1)
        laws: list[Rep] = [matched_fields(polygon, width * 2**level) * regular for level in levels]
        super().__init__(
            *_level(polygon, parse_rep(in_law), laws, kernel_size),
            GroupConv2d(polygon, laws[0], out_law, 1),
        )


def _level(group: Polygon, source: Rep, laws: list[Rep], size: int) -> list[nn.Module]:
    """Return the layers that work at one resolution, with all coarser levels inside."""
    law, *coarser = laws
    layers = [*activated(group, source, law, size), *activated(group, law, law, size)]
    if coarser:
        skip = _Skip(Sequential(MaxPool2d(group, law), *_level(group, law, coarser, size)))
        layers += [skip, *activated(group, skip.out_law, law, size)]
        layers += activated(group, law, law, size)
    return layers


class _Skip(FieldLayer):
    """The input beside the result of a coarser network, brought back to the input's size."""

    def __init__(self, coarse: Sequential) -> None:
        super().__init__(coarse.group, coarse.in_law, coarse.in_law + coarse.out_law)
        self.coarse = coarse

    def forward(self, x: Tensor) -> Tensor:
        fine = nn.functional.interpolate(self.coarse(x), size=x.shape[2:], mode="bilinear")
        return torch.cat([x, fine], 1)
