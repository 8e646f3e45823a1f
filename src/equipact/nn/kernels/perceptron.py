"""Linear, SiLU and Linear in one pass, for inference: the hidden layer never leaves the cache."""

from functools import cache

import torch
from torch import Tensor

from equipact.errors import InputError
from equipact.nn.kernels.builder import Code
from equipact.nn.kernels.dense import MAX_WIDTH, Matrix, matmul, silu, tile_size
from equipact.nn.kernels.runtime import LIBRARY, Kernel, checked_floats


@cache
def perceptron_kernel(widths: tuple[int, int, int], dtype: torch.dtype) -> Kernel:
    """Write `result` = silu(`x` `w1` + `b1`) `w2` + `b2`. Matrices are (in, out)."""
    code, size = Code(dtype), tile_size(max(widths), dtype)
    # A product rounds its rows up, so it works on copies, and never on the caller's arrays.
    x, hidden, result = (Matrix(code.scratch(size * width), width) for width in widths)
    for first in code.range(code.begin, code.end, size):
        count = (code.end - first).at_most(size)
        for row in code.range(0, count):
            code.copy(x(row), code.floats("x") + (first + row) * widths[0], widths[0])
        for n, (before, after) in enumerate([(x, hidden), (hidden, result)], 1):
            width = after.row_stride
            weight, bias = Matrix(code.floats(f"w{n}"), width), Matrix(code.floats(f"b{n}"), 0)
            matmul(code, after, before, weight, (count, before.row_stride, width), bias)
            for row in code.range(0, count):
                for c, lanes in code.vectors(width):
                    value = after(row, c).load(lanes)
                    if n == 1:
                        after(row, c).store(silu(value))
                    else:
                        Matrix(code.floats("result"), width)(first + row, c).store(value)
    return Kernel(code)


def _run(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    a, b, c = widths = x.shape[-1], b1.numel(), b2.numel()
    if max(widths) > MAX_WIDTH:
        raise InputError(f"The fused perceptron takes widths up to {MAX_WIDTH}, got {widths}.")
    given = {"x": x, "w1": w1, "b1": b1, "w2": w2, "b2": b2}
    shapes = (len(x), a), (a, b), (b,), (b, c), (c,)
    tensors = {
        name: checked_floats(name, value, shape, x.dtype)
        for (name, value), shape in zip(given.items(), shapes, strict=True)
    }
    tensors["result"] = x.new_empty(len(x), c)
    perceptron_kernel(widths, x.dtype).run(len(x), len(x) * b * (a + c), tensors)
    return tensors["result"]


def _shape_only(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], b2.shape[0])


LIBRARY.define("perceptron(Tensor x, Tensor w1, Tensor b1, Tensor w2, Tensor b2) -> Tensor")
LIBRARY.impl("perceptron", _run, "CPU")
torch.library.register_fake("equipact::perceptron", _shape_only, lib=LIBRARY)
fused_perceptron = torch.ops.equipact.perceptron.default
