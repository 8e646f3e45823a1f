"""A U-Net for dense scalar or vector output, on images or volumes."""

import torch
from torch import Tensor, nn

from equipact.groups import Group
from equipact.laws import Rep, parse_rep
from equipact.models.image.blocks import activated, copies, field_count, hidden_field, layer
from equipact.nn.image import FieldLayer, Sequential
from equipact.nn.image.fields import grid_group
from equipact.nn.image.upsampling import MODES
from equipact.utils.arguments import whole_number


class UNet(Sequential):
    """(N, C_in, H, W) to (N, C_out, H, W) at any size, between fields of any types.

    Use `out_law="5*scalar"` for segmentation into five classes, and "vector" for a flow (x right,
    y down). `depth` counts the halvings; `width` is that of a plain U-Net with as many weights.

    Under a group of three dimensions it takes (N, C_in, D, H, W), and `width` counts the first
    level's channels. `field` is the kind of the hidden fields: by default regular, and under the
    cube's groups the quotient with one channel for each of the 12 edges.

    >>> UNet("D(4)", "3*scalar", "vector", width=8, depth=2)(torch.randn(1, 3, 21, 30)).shape
    torch.Size([1, 2, 21, 30])
    >>> UNet("Cube(48)", "scalar", "2*scalar", depth=1)(torch.randn(1, 1, 5, 8, 7)).shape
    torch.Size([1, 2, 5, 8, 7])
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
        field: Rep | str | None = None,
    ) -> None:
        group, width = grid_group(group), whole_number("width", width)
        field, levels = hidden_field(group, field), range(whole_number("depth", depth) + 1)
        laws = [copies(field_count(group, field, width * 2**level), field) for level in levels]
        super().__init__(
            *_level(group, parse_rep(in_law), laws, kernel_size),
            layer("GroupConv", group, laws[0], out_law, 1),
        )


def _level(group: Group, source: Rep, laws: list[Rep], size: int) -> list[nn.Module]:
    """Return the layers that work at one resolution, with all coarser levels inside."""
    law, *coarser = laws
    layers = [*activated(group, source, law, size), *activated(group, law, law, size)]
    if coarser:
        skip = _Skip(Sequential(layer("MaxPool", group, law), *_level(group, law, coarser, size)))
        layers += [skip, *activated(group, skip.out_law, law, size)]
        layers += activated(group, law, law, size)
    return layers


class _Skip(FieldLayer):
    """The input beside the result of a coarser network, brought back to the input's size."""

    def __init__(self, coarse: Sequential) -> None:
        super().__init__(coarse.group, coarse.in_law, coarse.in_law + coarse.out_law)
        self.coarse = coarse

    def forward(self, x: Tensor) -> Tensor:
        linear = MODES[self.dim][0]
        fine = nn.functional.interpolate(self.coarse(x), size=x.shape[2:], mode=linear)
        return torch.cat([x, fine], 1)
