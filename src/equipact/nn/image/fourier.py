"""A wide convolution in the irrep basis, where its filter is block-diagonal.

A legal filter maps each irrep of a patch to the same irrep of the output, with one matrix for all
of that irrep's components. Under D(4) that leaves 3/16 of the products. The two changes of basis
cost in proportion to the width, not to its square, so this wins only where layers are wide.
"""

import functools
import math
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equipact.groups import Polygon
from equipact.laws import Rep, regular
from equipact.laws.intertwiners import matrices
from equipact.nn.image.basis import FilterBasis, filter_basis
from equipact.nn.image.decomposition import into_irreps
from equipact.nn.image.fields import FieldType
from equipact.nn.image.layer import Constant
from equipact.nn.image.profiles import pixel_permutations

LARGEST_INPUT = 2**23  # Patches take nine times the input's memory, and training keeps them.

# By the order of the group, the output channels from which this was measured to be faster.
_LEAST_WIDTH = {4: 512, 8: 352}


@dataclass(frozen=True)
class _Irrep:
    """One diagonal block: a (copies_out, copies_in) matrix that `components` channels share."""

    components: int
    copies_in: int
    copies_out: int


class FourierBlock(nn.Module):
    """The fixed matrices that apply the weights between regular fields in the irrep basis."""

    def __init__(self, group: Polygon, size: int) -> None:
        super().__init__()
        self.size = size
        self.irreps, *arrays = _diagonalise(group, size)
        self.forth, self.blocks, self.back = map(Constant, arrays)

    def forward(
        self, x: Tensor, weight: Tensor, stride: int, padding: tuple[int, int], dilation: int
    ) -> Tensor:
        """Return what `F.conv2d` would with the filter of `weight`, (fields out, fields in, n)."""
        fields_out, fields_in, _ = weight.shape
        # With the batch innermost, every copy below moves long runs of memory.
        x = x.unflatten(1, (fields_in, -1)).permute(2, 1, 3, 4, 0)
        x = F.pad(x, (0, 0, padding[1], padding[1], padding[0], padding[0])).contiguous()
        span = dilation * (self.size - 1) + 1
        rows, columns = (length - span + 1 for length in x.shape[2:4])
        taps = range(0, span, dilation)
        patches = torch.stack(
            [x[:, :, i : i + rows : stride, j : j + columns : stride] for i in taps for j in taps]
        )
        pixels = patches.shape[3:]
        spectra = self.forth.value @ patches.flatten(0, 1).flatten(1)
        blocks = weight.flatten(0, 1) @ self.blocks.value
        results = []
        for irrep, spectrum, block in zip(
            self.irreps,
            spectra.split([i.components * i.copies_in for i in self.irreps]),
            blocks.split([i.copies_out * i.copies_in for i in self.irreps], 1),
            strict=True,
        ):
            block = block.view(fields_out, fields_in, irrep.copies_out, -1).permute(2, 0, 3, 1)
            block = block.reshape(irrep.copies_out * fields_out, -1)
            spectrum = spectrum.view(irrep.components, -1, pixels.numel())
            result = torch.bmm(block.expand(irrep.components, -1, -1), spectrum)
            results.append(result.view(irrep.components * irrep.copies_out, -1))
        y = (self.back.value @ torch.cat(results)).view(-1, fields_out, *pixels)
        return y.permute(4, 2, 3, 1, 0).flatten(3).permute(0, 3, 1, 2)


def fourier_block(source: FieldType, target: FieldType, size: int) -> FourierBlock | None:
    """Return the irrep form of a convolution, if it is one that gains from it."""
    group, elements = source.group, source.group.elements()
    if (
        size == 3
        and all(g.on_grid for g in elements)
        and [run.kind for run in source.runs + target.runs] == [regular, regular]
        and min(target.channels, 2 * source.channels) >= _LEAST_WIDTH.get(len(elements), math.inf)
    ):
        return FourierBlock(group, size)
    return None


@functools.lru_cache(maxsize=64)
def _diagonalise(
    group: Polygon, size: int
) -> tuple[tuple[_Irrep, ...], np.ndarray, np.ndarray, np.ndarray]:
    action, basis = matrices(group, regular), filter_basis(group, regular, regular, size)
    turns = np.stack([np.asarray(g.matrix) for g in group.elements()])
    moves = np.eye(size**2)[pixel_permutations(turns, size)].transpose(0, 2, 1)
    patch = np.stack([np.kron(*pair) for pair in zip(moves, action, strict=True)])
    readers, writers = (_by_irrep(group, stack) for stack in (patch, action))
    filters = cast(FilterBasis, basis).dense()
    filters = filters.reshape(len(filters), len(action), -1, size**2).swapaxes(2, 3)
    filters = filters.reshape(len(filters), len(action), -1)
    irreps, forth, blocks, back = [], [], [], []
    for kind, writer in writers.items():
        reader = readers[kind]
        irreps.append(_Irrep(*reader.shape[:2], writer.shape[1]))
        forth.append(reader.reshape(-1, reader.shape[2]))
        back.append(writer.reshape(-1, writer.shape[2]))
        blocks.append((writer[0] @ filters @ reader[0].T).reshape(len(filters), -1))
    return tuple(irreps), np.concatenate(forth), np.concatenate(blocks, 1), np.concatenate(back).T


def _by_irrep(group: Polygon, stack: np.ndarray) -> dict[Rep, np.ndarray]:
    """Return the rows (components, copies, d) that read each irrep."""
    pieces = into_irreps(group, stack)
    found = {}
    for kind in dict.fromkeys(kind for kind, _ in pieces):
        rows = np.stack([rows for other, rows in pieces if other == kind], 1)
        # Without mirrors a filter may also turn a 2-D irrep, so its components share no matrix.
        found[kind] = rows if group.mirrors else rows.reshape(1, -1, rows.shape[2])
    return found
