"""A convolution followed by channel-wise tensor products on each node, as in ACE and MACE.

Features are (nodes, components × channels), with channels last: one copy of each order from 0 up,
of parity (-1)^l. Paths that end in one order are added, so one batched product mixes all channels.
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equipact.nn.graph.convolution import coupling_table
from equipact.nn.graph.edges import Edges
from equipact.nn.kernels.forms import Form, Layout, Path
from equipact.nn.kernels.multilinear import contract
from equipact.nn.kernels.selection import choose_kernel, find_obstacle

_PRODUCT_GAIN = 0.3  # Products start as a correction to the linear term.


class MatrixStack(nn.Module):
    """Independent matrices as one (count, outputs, inputs) weight. SOAP preconditions each."""

    def __init__(self, count: int, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(gain / math.sqrt(inputs) * torch.randn(count, outputs, inputs))

    def forward(self, x: Tensor) -> Tensor:
        """Apply every matrix to x: (rows, inputs) -> (rows, count × outputs)."""
        return F.linear(x, self.weight.flatten(0, 1))


class ChannelMixing(MatrixStack):
    """One matrix for the channels of each order."""

    orders: Tensor

    def __init__(self, max_order: int, channels: int) -> None:
        super().__init__(max_order + 1, channels, channels)
        orders = [order for order in range(max_order + 1) for _ in range(2 * order + 1)]
        self.register_buffer("orders", torch.tensor(orders), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        components = x.view(x.shape[0], len(self.orders), self.weight.shape[2]).transpose(0, 1)
        mixed = torch.bmm(components, self.weight.index_select(0, self.orders).mT)
        return mixed.transpose(0, 1).flatten(1)


class Coupling:
    """out[k, c] = Σ_path weights[path, c] Σ_ij C_path[i, j, k] x[i, c] y[j, c].

    `orders` are the highest of x, y and the result. With `convolves`, y is an edge's harmonics and
    has no channels. Otherwise x and y are alike, so of the paths (a, b) and (b, a) one is kept.
    """

    def __init__(self, orders: tuple[int, int, int], channels: int, *, convolves: bool) -> None:
        triples = [
            (a, b, c)
            for a in range(orders[0] + 1)
            for b in range(0 if convolves else a, orders[1] + 1)
            for c in range(abs(a - b), min(a + b, orders[2]) + 1, 2)
        ]
        self.paths, self.channels = len(triples), channels
        self.components = [(order + 1) ** 2 for order in orders]
        ends = [c for *_, c in triples]
        tables = [coupling_table(*t) / math.sqrt(ends.count(t[2])) for t in triples]
        widths = channels, 1 if convolves else channels, channels
        layouts = [
            Layout(tuple((width, 2 * n + 1) for n in range(order + 1)))
            for width, order in zip(widths, orders, strict=True)
        ]
        paths = [Path((n, *triples[n]), table[None]) for n, table in enumerate(tables)]
        self.form = Form([Layout(((channels, 1),) * self.paths), *layouts], paths)
        # For plain torch, all paths are one table, with a row for each component of each path.
        dense = []
        for (a, b, _), table in zip(triples, tables, strict=True):
            dense.append(np.zeros((table.shape[2], *self.components[:2])))
            dense[-1][:, a**2 : (a + 1) ** 2, b**2 : (b + 1) ** 2] = table.transpose(2, 0, 1)
        self._table = torch.from_numpy(np.concatenate(dense))
        self._path = torch.tensor([n for n, c in enumerate(ends) for _ in range(2 * c + 1)])
        self._result = torch.tensor([c**2 + m for c in ends for m in range(2 * c + 1)])

    def convolve(
        self, radial: Tensor, matrix: Tensor, x: Tensor, harmonics: Tensor, edges: Edges
    ) -> Tensor:
        """Sum products of senders' x and harmonics, with the weights `radial @ matrixᵀ`."""
        operands = [radial, x, harmonics]
        if _has_kernel([x, harmonics]):
            indices = (None, edges.sender, None, edges.receiver)
            return contract(self.form, operands, indices, edges.nodes, matrix)
        weights = F.linear(radial, matrix)
        matrices = harmonics @ self._table.to(harmonics).flatten(0, 1).T
        sent = x.index_select(0, edges.sender).unflatten(1, (self.components[0], self.channels))
        terms = matrices.unflatten(1, self._table.shape[:2]) @ sent
        messages = self._weighted(terms, weights)
        total = messages.new_zeros(edges.nodes, messages.shape[1], dtype=x.dtype)
        return total.index_add(0, edges.receiver, messages.to(x.dtype))

    def multiply(self, weights: Tensor, x: Tensor, y: Tensor) -> Tensor:
        if _has_kernel([weights, x, y]):
            return contract(self.form, [weights, x, y], (None,) * 4, x.shape[0])
        x, y = (v.unflatten(1, (self.components[0], self.channels)) for v in (x, y))
        outer = (x[:, :, None] * y[:, None]).flatten(1, 2)
        table = self._table.to(outer).flatten(1)
        return self._weighted(table.expand(x.shape[0], *table.shape) @ outer, weights)

    def _weighted(self, terms: Tensor, weights: Tensor) -> Tensor:
        weights = weights.unflatten(1, (self.paths, self.channels))
        terms = terms * weights.index_select(1, self._path.to(terms.device))
        total = terms.new_zeros(terms.shape[0], self.components[2], self.channels)
        return total.index_add(1, self._result.to(terms.device), terms).flatten(1)


def _has_kernel(operands: list[Tensor]) -> bool:
    """Without one, a few large operations are faster than `contract`'s few for each path."""
    return find_obstacle(operands) is None or choose_kernel(operands)


class ManyBodyLayer(nn.Module):
    """With L a mixing of channels and ⊗ a product whose weights depend on the node's type,

    m = Σ_j radial(edge) h_j ⊗ Y(r / d)
    b = L m + L m ⊗ L m
    h <- L (b + L m ⊗ L b)
    """

    def __init__(
        self, in_order: int, max_order: int, out_order: int, channels: int, types: int
    ) -> None:
        super().__init__()
        self.convolution = Coupling((in_order, max_order, max_order), channels, convolves=True)
        self.square = Coupling((max_order,) * 3, channels, convolves=False)
        self.cube = Coupling((max_order, max_order, out_order), channels, convolves=False)
        self.radial = MatrixStack(self.convolution.paths, channels, channels)
        self.square_weights = MatrixStack(self.square.paths, types, channels, _PRODUCT_GAIN)
        self.cube_weights = MatrixStack(self.cube.paths, types, channels, _PRODUCT_GAIN)
        self.first, self.second, self.third = (ChannelMixing(max_order, channels) for _ in range(3))
        self.out = ChannelMixing(out_order, channels)

    def forward(
        self, h: Tensor, types: Tensor, radial: Tensor, harmonics: Tensor, edges: Edges
    ) -> Tensor:
        m = self.convolution.convolve(radial, self.radial.weight.flatten(0, 1), h, harmonics, edges)
        a = self.first(m)
        b = a + self.square.multiply(self.square_weights(types), a, self.second(m))
        cubed = self.cube.multiply(self.cube_weights(types), a, self.third(b))
        result: Tensor = self.out(cubed + b[:, : cubed.shape[1]])
        return result
