"""A wide convolution in the irrep basis, where its filter is block-diagonal.

A legal filter maps each irrep of a patch to the same irrep of the output, with one matrix for all
of that irrep's components. Under D(4) that leaves 3/16 of the products. The two changes of basis
cost in proportion to the width, not to its square, so this wins only where layers are wide.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from equipact.groups import Polygon
from equipact.laws import regular
from equipact.laws.intertwiners import matrices
from equipact.nn.image.basis import FilterBasis, filter_basis
from equipact.nn.image.decomposition import into_irreps
from equipact.nn.image.fields import FieldType, preserves_grid
from equipact.nn.image.layer import Constant
from equipact.nn.image.profiles import pixel_permutations
from equipact.nn.image.sampling import Sides

LARGEST_INPUT = 2**23  # Patches take nine times the input's memory, and training keeps them.

# By the order of the group, the output channels from which this was measured to be faster.
_LEAST_WIDTH = {4: 384, 8: 256}


class FourierBlock(nn.Module):
    """The fixed matrices that apply the weights between regular fields in the irrep basis."""

    def __init__(self, group: Polygon, size: int) -> None:
        super().__init__()
        self.size = size
        self.taps, self.irreps, transform, blocks = _diagonalise(group, size)
        self.transform, self.blocks = Constant(transform), Constant(blocks)

    def forward(
        self, x: Tensor, weight: Tensor, stride: int, padding: Sides, dilation: int
    ) -> Tensor:
        """Return what `F.conv2d` would with the filter of `weight`, (fields out, fields in, n)."""
        fields_out, fields_in, _ = weight.shape
        patches = _Unfold.apply(x, _Patches(self.taps, stride, padding, dilation))
        pixels = patches.shape[2:]
        spectra = self.transform.value @ patches.view(len(self.taps), -1)
        blocks = weight.flatten(0, 1) @ self.blocks.value
        results = []
        for (components, copies), spectrum, block in zip(
            self.irreps,
            spectra.split([components * copies for components, copies in self.irreps]),
            blocks.split([(copies * self.size) ** 2 for _, copies in self.irreps], 1),
            strict=True,
        ):
            block = block.view(fields_out, fields_in, copies, -1).permute(2, 0, 3, 1)
            block = block.reshape(copies * fields_out, -1).expand(components, -1, -1)
            result = torch.bmm(block, spectrum.view(components, -1, pixels.numel()))
            results.append(result.view(components * copies, -1))
        y = (self.transform.value.T @ torch.cat(results)).view(-1, fields_out, *pixels)
        return y.permute(4, 2, 3, 1, 0).flatten(3).permute(0, 3, 1, 2)


@dataclass(frozen=True)
class _Patches:
    """Maps (N, fields * elements, H, W) as patches (elements * taps, fields, H', W', N).

    The taps of element h are turned by h. The group then only permutes the elements, so one small
    transform serves every tap. With the batch innermost, each copy moves long runs of memory.
    """

    taps: list[list[int]]
    stride: int
    padding: Sides
    dilation: int

    def unfold(self, x: Tensor) -> Tensor:
        canvas = self._blank(x, x.shape)
        self._inside(canvas, x.shape).copy_(x.unflatten(1, (-1, len(self.taps))))
        return torch.stack(list(self._windows(canvas)))

    def fold(self, patches: Tensor, shape: torch.Size) -> Tensor:
        """The adjoint of `unfold`, with a channels-last result."""
        canvas = self._blank(patches, shape)
        for window, patch in zip(self._windows(canvas), patches, strict=True):
            window.add_(patch)
        return self._inside(canvas, shape).permute(0, 3, 4, 1, 2).flatten(3).movedim(3, 1)

    def _blank(self, like: Tensor, shape: torch.Size) -> Tensor:
        (count, channels, height, width), (top, left), order = shape, self.padding, len(self.taps)
        return like.new_zeros(order, channels // order, height + 2 * top, width + 2 * left, count)

    def _inside(self, canvas: Tensor, shape: torch.Size) -> Tensor:
        top, left = self.padding
        return canvas.narrow(2, top, shape[2]).narrow(3, left, shape[3]).permute(4, 1, 0, 2, 3)

    def _windows(self, canvas: Tensor) -> Iterator[Tensor]:
        size = math.isqrt(len(self.taps[0]))
        rows, columns = (side - self.dilation * (size - 1) for side in canvas.shape[2:4])
        for h, taps in enumerate(self.taps):
            for tap in taps:
                i, j = (self.dilation * offset for offset in divmod(tap, size))
                yield canvas[h, :, i : i + rows : self.stride, j : j + columns : self.stride]


class _Unfold(torch.autograd.Function):
    """`_Patches.unfold`. Autograd's own backward pass would fill a whole map for each window."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, patches: _Patches) -> Tensor:
        return patches.unfold(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, _Patches], output: Tensor) -> None:
        ctx.shape, ctx.patches = inputs[0].shape, inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.patches.fold(grad, ctx.shape), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Any:
        return ctx.patches.unfold(tangent)


def fourier_block(source: FieldType, target: FieldType, size: int) -> FourierBlock | None:
    """Return the irrep form of a convolution, if it is one that gains from it."""
    group, elements = source.group, source.group.elements()
    if (
        isinstance(group, Polygon)
        and (source.dim, size) == (2, 3)
        and preserves_grid(group)
        and [run.kind for run in source.runs + target.runs] == [regular, regular]
        and min(target.channels, 2 * source.channels) >= _LEAST_WIDTH.get(len(elements), math.inf)
    ):
        return FourierBlock(group, size)
    return None


@functools.lru_cache(maxsize=16)
def _diagonalise(
    group: Polygon, size: int
) -> tuple[list[list[int]], list[tuple[int, int]], np.ndarray, np.ndarray]:
    """Return the turned taps, the irreps' (components, copies), the transform and the basis."""
    taps = pixel_permutations(np.stack([np.asarray(g.matrix) for g in group.elements()]), size)
    order, pieces = len(taps), into_irreps(group, matrices(group, regular))
    filters = cast(FilterBasis, filter_basis(group, regular, regular, size)).dense()
    filters = np.take_along_axis(filters.reshape(-1, order, *taps.shape), taps[None, None], 3)
    readers, blocks = [], []
    for kind in dict.fromkeys(kind for kind, _ in pieces):
        rows = np.stack([rows for other, rows in pieces if other == kind], 1)
        # Without mirrors a filter may also turn a 2-D irrep, so its components share no matrix.
        readers.append(rows if group.mirrors else rows.reshape(1, -1, order))
        block = np.einsum("ag,nghu,bh->nabu", readers[-1][0], filters, readers[-1][0])
        blocks.append(block.reshape(len(filters), -1))
    transform = np.concatenate([rows.reshape(-1, order) for rows in readers])
    irreps = [(rows.shape[0], rows.shape[1]) for rows in readers]
    return taps.tolist(), irreps, transform, np.concatenate(blocks, 1)
