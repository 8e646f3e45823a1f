"""Generated kernels for the edge MLP of the EGNN and the plain GNN, forward and backward.

    z₁ = projected[i, :H] + projected[j, H:] + e W₁     z₂ = silu(z₁) W₂ + b₂     a = silu(z₂)
    m = a · sigmoid(a · w_gate + b_gate) · envelope     total[i] = Σ_j m
    z₃ = m W₃ + b₃                                      strength = silu(z₃) · w₄

Edges go by receiver, in tiles that stay in cache from the gather to the sum. A kernel runs over
parts, each of which is the edges of the receivers `bounds[part]` to `bounds[part + 1]`.
"""

import itertools
import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch

from equipact.nn.kernels.builder import Code, Floats, Int, Sum
from equipact.nn.kernels.dense import Matrix, matmul, sigmoid, silu, silu_and_slope, tile_size
from equipact.nn.kernels.runtime import Kernel


class EdgeMLP(NamedTuple):
    """The sizes of an edge MLP, and which of its optional parts it has."""

    width: int
    inputs: int
    gate: bool
    envelope: bool
    strength: bool

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """The weights, in the order in which one flat tensor holds them. Matrices are (in, out)."""
        row, square = (self.width,), (self.width, self.width)
        shapes = {"w1": (self.inputs, self.width), "w2": square, "b2": row}
        shapes |= {"w3": square, "b3": row, "w4": row} if self.strength else {}
        return shapes | ({"w_gate": row, "b_gate": (1,)} if self.gate else {})

    def weight_sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.weight_shapes().values()]


class _Pass:
    """What the two passes share: the loops over tiles, the first layer, and the scales."""

    def __init__(self, mlp: EdgeMLP, dtype: torch.dtype) -> None:
        self.mlp, self.code = mlp, Code(dtype)
        self.size = tile_size(max(mlp.width, mlp.inputs), dtype)
        self.inputs = self.buffer(mlp.inputs)
        self.gates, self.scales = self.buffer(1), self.buffer(1)
        self.weights = self.unpacked(self.code.floats("weights"))

    def buffer(self, width: int) -> Matrix:
        return Matrix(self.code.scratch(self.size * width), width)

    def matrix(self, name: str, width: int) -> Matrix:
        return Matrix(self.code.floats(name), width)

    def unpacked(self, flat: Floats) -> dict[str, Matrix]:
        offsets = itertools.accumulate(self.mlp.weight_sizes(), initial=0)
        named = zip(self.mlp.weight_shapes(), offsets, strict=False)
        return {name: Matrix(flat + offset, self.mlp.width) for name, offset in named}

    def tiles(self) -> Iterator[Int]:
        """Loop over tiles, setting `first` and `count` to the slots of each. Yields its part."""
        code = self.code
        bounds, starts = code.ints("bounds"), code.ints("starts")
        for part in code.range(code.begin, code.end):
            stop = starts[bounds[part + 1]]
            for first in code.range(starts[bounds[part]], stop, self.size):
                self.first, self.count = first, (stop - first).at_most(self.size)
                yield part

    def rows(self) -> Iterator[tuple[Int, Int]]:
        """Loop over the tile: (row, edge)."""
        for row in self.code.range(0, self.count):
            yield row, self.code.ints("order")[self.first + row]

    def columns(self) -> Iterator[tuple[Int | int, int]]:
        return self.code.vectors(self.mlp.width)

    def first_layer(self, z1: Matrix) -> None:
        code, (width, inputs, *_) = self.code, self.mlp
        projected = self.matrix("projected", 2 * width)
        for row, edge in self.rows():
            own = projected(code.ints("receiver")[edge])
            other = projected(code.ints("sender")[edge], width)
            code.copy(self.inputs(row), self.matrix("inputs", inputs)(edge), inputs)
            for c, lanes in self.columns():
                z = (own + c).load(lanes) + (other + c).load(lanes)
                if inputs == 1:  # d² alone is not worth a pass of its own
                    z = self.weights["w1"](0, c).load(lanes).fma(self.inputs(row).load(), z)
                z1(row, c).store(z)
        if inputs > 1:
            matmul(code, z1, self.inputs, self.weights["w1"], (self.count, inputs, width), z1)

    def find_scales(self, a: Matrix) -> None:
        """Set `gates`, and `scales` to gate · envelope."""
        code, weights = self.code, self.weights
        if self.mlp.gate:
            for row, _ in self.rows():
                logit = Sum(code)
                for c, lanes in self.columns():
                    logit.add(a(row, c).load(lanes), weights["w_gate"](0, c).load(lanes))
                self.gates(row).store(logit.total() + weights["b_gate"](0).load())
            for c, lanes in code.vectors(self.size):
                self.gates(c).store(sigmoid(self.gates(c).load(lanes)))
        for row, edge in self.rows():
            scale = self.gates(row).load() if self.mlp.gate else code.constant(1)
            if self.mlp.envelope:
                scale = scale * (code.floats("envelope") + edge).load()
            self.scales(row).store(scale)


@cache
def forward_kernel(mlp: EdgeMLP, keep: bool, dtype: torch.dtype) -> Kernel:
    """Add to `total`, and write `strength`. With `keep`, write `z2` and `z3` in slot order."""
    p, width = _Pass(mlp, dtype), mlp.width
    code, weights = p.code, p.weights
    hidden, a = p.buffer(width), p.buffer(width)

    def linear(result: Matrix, given: Matrix, layer: int) -> None:
        bias = weights[f"b{layer}"]._replace(row_stride=0)
        matmul(code, result, given, weights[f"w{layer}"], (p.count, width, width), bias)

    def activate(z: Matrix, kept_as: str | None) -> None:
        for row, _ in p.rows():
            for c, lanes in p.columns():
                value = z(row, c).load(lanes)
                if keep and kept_as:
                    p.matrix(kept_as, width)(p.first + row, c).store(value)
                z(row, c).store(silu(value))

    for _ in p.tiles():
        p.first_layer(hidden)
        activate(hidden, None)
        linear(a, hidden, 2)
        activate(a, "z2")
        p.find_scales(a)
        for row, edge in p.rows():
            total = p.matrix("total", width)(code.ints("receiver")[edge])
            scale = p.scales(row).load()
            for c, lanes in p.columns():
                message = a(row, c).load(lanes) * scale
                (total + c).add(message)
                if mlp.strength:
                    a(row, c).store(message)
        if mlp.strength:
            linear(hidden, a, 3)
            activate(hidden, "z3")
            for row, edge in p.rows():
                strength = Sum(code)
                for c, lanes in p.columns():
                    strength.add(hidden(row, c).load(lanes), weights["w4"](0, c).load(lanes))
                (code.floats("strength") + edge).store(strength.total())
    return Kernel(code)


@cache
def backward_kernel(mlp: EdgeMLP, to_inputs: bool, to_weights: bool, dtype: torch.dtype) -> Kernel:
    """Write `d_z1` and `d_envelope`; if asked, write `d_inputs` and add to a part's `d_weights`.

    `w1t`, `w2t` and `w3t` are the transposed matrices.
    """
    p, width = _Pass(mlp, dtype), mlp.width
    code, weights = p.code, p.weights
    a, slope, d_m, spare = (p.buffer(width) for _ in range(4))

    def through_linear(result: Matrix, d_z: Matrix, layer: int, plus: Matrix | None = None) -> None:
        matmul(code, result, d_z, p.matrix(f"w{layer}t", width), (p.count, width, width), plus)

    def to_matrix(name: str, given: Matrix, d_z: Matrix) -> None:
        if to_weights:
            shape = (given.row_stride, p.count, width)
            matmul(code, d[name], given.transposed, d_z, shape, d[name])

    def activate(z: Matrix) -> None:
        for row, _ in p.rows():
            for c, lanes in p.columns():
                value, derivative = silu_and_slope(z(row, c).load(lanes))
                a(row, c).store(value)
                slope(row, c).store(derivative)

    def through_strength() -> None:
        """Add the strength's share to d_m."""
        messages = p.buffer(width)
        for row, edge in p.rows():
            d_strength, scale = (code.floats("d_strength") + edge).load(), p.scales(row).load()
            for c, lanes in p.columns():
                value, z3_slope = silu_and_slope(
                    p.matrix("z3", width)(p.first + row, c).load(lanes)
                )
                d_z3 = z3_slope * weights["w4"](0, c).load(lanes) * d_strength
                spare(row, c).store(d_z3)
                if to_weights:
                    d["w4"](0, c).add(value, d_strength)
                    d["b3"](0, c).add(d_z3)
                    messages(row, c).store(a(row, c).load(lanes) * scale)
        to_matrix("w3", messages, spare)
        through_linear(d_m, spare, 3, d_m)

    def through_scales() -> None:
        """Turn d_m into d_z2."""
        for row, edge in p.rows():
            scale, d_scale = p.scales(row).load(), Sum(code)
            if mlp.gate or mlp.envelope:
                for c, lanes in p.columns():
                    d_scale.add(d_m(row, c).load(lanes), a(row, c).load(lanes))
            gate = p.gates(row).load() if mlp.gate else code.constant(1)
            if mlp.envelope:
                (code.floats("d_envelope") + edge).store(d_scale.total() * gate)
            d_logit = d_scale.total() * scale * (code.constant(1) - gate)
            if mlp.gate and to_weights:
                d["b_gate"](0).add(d_logit)
            for c, lanes in p.columns():
                d_a = d_m(row, c).load(lanes) * scale
                if mlp.gate:
                    d_a = weights["w_gate"](0, c).load(lanes).fma(d_logit, d_a)
                    if to_weights:
                        d["w_gate"](0, c).add(a(row, c).load(lanes), d_logit)
                d_z2 = d_a * slope(row, c).load(lanes)
                d_m(row, c).store(d_z2)
                if to_weights:
                    d["b2"](0, c).add(d_z2)

    def through_first_layer() -> None:
        """From d_z2, which is in d_m."""
        p.first_layer(a)
        activate(a)
        to_matrix("w2", a, d_m)
        through_linear(spare, d_m, 2)
        for row, edge in p.rows():
            for c, lanes in p.columns():
                d_z1 = spare(row, c).load(lanes) * slope(row, c).load(lanes)
                spare(row, c).store(d_z1)
                p.matrix("d_z1", width)(edge, c).store(d_z1)
        to_matrix("w1", p.inputs, spare)
        if to_inputs:
            matmul(code, p.inputs, spare, p.matrix("w1t", mlp.inputs), (p.count, width, mlp.inputs))
            for row, edge in p.rows():
                code.copy(p.matrix("d_inputs", mlp.inputs)(edge), p.inputs(row), mlp.inputs)

    for part in p.tiles():
        d = p.unpacked(p.matrix("d_weights", sum(mlp.weight_sizes()))(part)) if to_weights else {}
        activate(Matrix(p.matrix("z2", width)(p.first), width))
        p.find_scales(a)
        for row, edge in p.rows():
            code.copy(d_m(row), p.matrix("d_total", width)(code.ints("receiver")[edge]), width)
        if mlp.strength:
            through_strength()
        through_scales()
        through_first_layer()
    return Kernel(code)
