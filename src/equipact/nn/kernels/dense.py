"""Matrix products and activations, for use inside a generated kernel."""

import math
from typing import NamedTuple

import torch

from equipact.nn.kernels.builder import Code, Floats, Int, Vector

TILE_ROWS = 6  # times 2 or 4 vectors of sums, this fills 16 or 32 registers and leaves the operands
# Tiles live on the stack. Beyond this the matrix products dominate, and torch's own are as fast.
MAX_WIDTH = 512
_TILE_BYTES = 24 * 1024  # of one array: it fits a first-level cache beside a matrix's columns
_MAX_TILE = 96  # rows

# By the float's size in bits: mantissa bits, exponent bias, and the degree at which the Taylor
# series of exp on [-ln 2 / 2, ln 2 / 2] is good to the last bit.
_FORMATS = {32: (23, 127, 6), 64: (52, 1023, 12)}


class Matrix(NamedTuple):
    """A view of floats, with strides between rows and between columns."""

    start: Floats
    row_stride: int
    column_stride: int = 1

    def __call__(self, row: Int | int, column: Int | int = 0) -> Floats:
        return self.start + row * self.row_stride + column * self.column_stride

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.start, self.column_stride, self.row_stride)


def tile_size(width: int, dtype: torch.dtype) -> int:
    """How many rows to take through a network at a time: a multiple of `TILE_ROWS`."""
    fitting = _TILE_BYTES // (max(width, 1) * dtype.itemsize)
    return max(min(fitting, _MAX_TILE) // TILE_ROWS, 2) * TILE_ROWS


def matmul(
    code: Code,
    result: Matrix,
    left: Matrix,
    right: Matrix,
    shape: tuple[Int | int, Int | int, int],
    plus: Matrix | None = None,
) -> None:
    """result = left @ right + plus, for `shape` = (rows, depth, columns).

    Rows that are counted at run time are rounded up to `TILE_ROWS`, so there must be room for that.
    """
    rows, depth, columns = shape
    for column, width in code.blocks(columns, code.registers.number // 8 * code.lanes):
        vectors = [(c, min(code.lanes, width - c)) for c in range(0, width, code.lanes)]
        tiles = (
            code.blocks(rows, TILE_ROWS)
            if isinstance(rows, int)
            else ((row, TILE_ROWS) for row in code.range(0, rows, TILE_ROWS))
        )
        for row, height in tiles:
            sums = {(r, v): code.scratch(v[1]) for r in range(height) for v in vectors}
            for (r, (c, lanes)), total in sums.items():
                zero = code.constant(0, lanes)
                total.store(zero if plus is None else plus(row + r, column + c).load(lanes))
            for k in code.range(0, depth):
                above, beside = right(k, column), left(row, k)
                loaded = [(above + c).load(lanes) for c, lanes in vectors]
                for r in range(height):
                    factor = (beside + r * left.row_stride).load()
                    for vector, value in zip(vectors, loaded, strict=True):
                        sums[r, vector].add(value, factor)
            corner = result(row, column)
            for (r, (c, lanes)), total in sums.items():
                (corner + (r * result.row_stride + c)).store(total.load(lanes))


def _one_plus_exp_minus(z: Vector) -> Vector:
    """1 + exp(-z), as 1 + 2ⁿ exp(r) with n whole and |r| ≤ ln 2 / 2."""
    code, ln2 = z.code, math.log(2)
    mantissa, bias, degree = _FORMATS[code.bits]
    # At these bounds the bits of 2ⁿ are those of infinity and of zero.
    z = z.clamped(-(bias + 1) * ln2, bias * ln2)
    # Adding this rounds to a whole number, and leaves n + bias in the lowest bits.
    shift = 1.5 * 2.0**mantissa + bias
    shifted = z.fma(-1 / ln2, shift)
    minus_r = (shifted - shift).fma(ln2, z)
    series = code.constant((-1) ** degree / math.factorial(degree))
    for power in reversed(range(degree)):
        series = series.fma(minus_r, (-1) ** power / math.factorial(power))
    return series.fma(shifted.bits_shifted_left(mantissa), 1.0)


def sigmoid(z: Vector) -> Vector:
    return z.code.constant(1) / _one_plus_exp_minus(z)


def silu(z: Vector) -> Vector:
    return z / _one_plus_exp_minus(z)


def silu_and_slope(z: Vector) -> tuple[Vector, Vector]:
    s = sigmoid(z)
    value = z * s
    return value, value.fma(z.code.constant(1) - s, s)
