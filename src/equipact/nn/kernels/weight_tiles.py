"""Operand 0 as a matrix product that a kernel computes for a few entries at a time.

A radial network's last layer widens each edge's few numbers to a weight for each path and channel.
Stored, those weights and their gradient are most of the memory of a force call.
"""

from collections.abc import Callable, Iterator

import torch

from equipact.nn.kernels.builder import Code, Floats, Int
from equipact.nn.kernels.dense import MAX_WIDTH, TILE_ROWS, Matrix, matmul

_TILE_BYTES = 128 * 1024  # of one array: two fit a second-level cache, and any thread's stack
_MAX_TILE = 48  # entries: about an atom's neighbors


def tile_entries(width: int, hidden: int, dtype: torch.dtype) -> int:
    """How many entries a tile holds, or 0 if the matrix is empty or too large."""
    if not (0 < hidden <= MAX_WIDTH and width):
        return 0
    fitting = _TILE_BYTES // (max(width, hidden) * dtype.itemsize)
    return min(fitting, _MAX_TILE) // TILE_ROWS * TILE_ROWS


class WeightTiles:
    """Reads `in0`, `index0`, `matrix` and `matrix_t`. Writes one row of `out0` for each entry."""

    def __init__(self, code: Code, width: int, hidden: int, dtype: torch.dtype) -> None:
        self.code, self.width, self.hidden = code, width, hidden
        self.size = tile_entries(width, hidden, dtype)
        self.narrow, self.weights, self.gradients = (
            Matrix(code.scratch(self.size * columns), columns) for columns in (hidden, width, width)
        )
        # Products round their rows up, and what lies on the stack may read as slow subnormals.
        for tile in (self.narrow, self.gradients):
            code.fill_zeros(tile.start, self.size * tile.row_stride)

    def slots(
        self, start: Int, stop: Int, entry_at: Callable[[Int], Int], reads: bool, writes: bool
    ) -> Iterator[tuple[Int, tuple[Floats, Floats]]]:
        """Loop over slots. Yields each with the places of its weights and of their gradient."""
        code, width, hidden = self.code, self.width, self.hidden
        for first in code.range(start, stop, self.size):
            count = (stop - first).at_most(self.size)
            if reads:
                for n in code.range(0, count):
                    row = code.ints("index0")[entry_at(first + n)]
                    code.copy(self.narrow(n), code.floats("in0") + row * hidden, hidden)
                matrix = Matrix(code.floats("matrix_t"), width)
                matmul(code, self.weights, self.narrow, matrix, (count, hidden, width))
            for n in code.range(0, count):
                yield first + n, (self.weights(n), self.gradients(n))
            if writes:
                matrix = Matrix(code.floats("matrix"), hidden)
                matmul(code, self.narrow, self.gradients, matrix, (count, width, hidden))
                for n in code.range(0, count):
                    place = code.floats("out0") + entry_at(first + n) * hidden
                    code.copy(place, self.narrow(n), hidden)
