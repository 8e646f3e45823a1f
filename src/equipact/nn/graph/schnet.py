"""SchNet's continuous-filter convolution."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.nn.graph.activation import silu
from equipact.nn.graph.checks import check_rows
from equipact.nn.graph.convolution import convolution_form, coupling_table
from equipact.nn.graph.edges import Edges
from equipact.nn.graph.passing import GraphLayer, init_basis_weights, perceptron
from equipact.nn.kernels.dense import MAX_WIDTH
from equipact.nn.kernels.multilinear import contract
from equipact.nn.kernels.perceptron import fused_perceptron
from equipact.nn.kernels.selection import find_obstacle
from equipact.utils.arguments import check_counts


class SchNetLayer(GraphLayer):
    """One SchNet interaction (Schütt et al.), with SiLU for the shifted softplus.

        h_i <- h_i + phi_h(Σ_j filter(d, a_ij) * phi_s(h_j) / sum_divisor)

    h is (N, features) and x is (N, n); the result is h. The filter reads `radial` Gaussians of d,
    and is computed once for the two directions of a pair. The other options are those of
    `EGNNLayer`.

    >>> layer = SchNetLayer(8, cutoff=5.0)
    >>> tuple(layer(torch.randn(3, 8), torch.randn(3, 3), torch.tensor([[0, 1], [1, 0]])).shape)
    (3, 8)
    """

    def __init__(
        self,
        features: int,
        *,
        edge_features: int = 0,
        radial: int = 32,
        cutoff: float | None = None,
        sum_divisor: float = 1.0,
        dim: int = 3,
    ) -> None:
        super().__init__(edge_features, cutoff, sum_divisor, dim)
        check_counts(features=features, radial=radial)
        self.features = features
        self.radial = radial
        # A tensor product convolution of order 0, with the envelope as its harmonic.
        scalars, coupling = [(features, 0, 1)], (0, 0, 0, coupling_table(0, 0, 0))
        self._form = convolution_form(
            [scalars, [(1, 0, 1)], scalars], [coupling], channels_last=True
        )
        self.filter = perceptron(radial + edge_features, features, features)
        self.phi_s = nn.Linear(features, features, bias=False)
        self.phi_h = perceptron(features, features, features)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        init_basis_weights(self.filter[0], 0, radial)

    @property
    def contract(self) -> Contract:
        return self._contract({"h": "scalar[atom]", "x": "point[atom]"}, "scalar[atom]")

    def forward(
        self,
        h: Tensor,
        x: Tensor,
        edge_index: Tensor | Edges,
        edge_attr: Tensor | None = None,
        *,
        offsets: Tensor | None = None,
    ) -> Tensor:
        edges = self._edges(x, edge_index, edge_attr, offsets)
        check_rows("h", h, edges.nodes, self.features, f"features={self.features}")
        inputs, pair = edges.filter_inputs(self.radial)
        weights = _filter(self.filter, inputs)
        envelope = (
            x.new_ones(edges.sender.shape[0], 1) if edges.envelope is None else edges.envelope
        )
        indices = (pair, edges.sender, None, edges.receiver)
        total = contract(self._form, [weights, self.phi_s(h), envelope], indices, edges.nodes)
        updated: Tensor = h + self.phi_h(total / self.sum_divisor)
        return updated


def _filter(network: Any, inputs: Tensor) -> Tensor:
    first, _, last = network
    if (
        torch.is_grad_enabled()
        or torch.compiler.is_compiling()
        or torch.is_autocast_enabled("cpu")
        or max(first.weight.shape) > MAX_WIDTH
        or find_obstacle([inputs, first.weight, first.bias, last.weight, last.bias])
    ):
        return F.linear(silu(F.linear(inputs, first.weight, first.bias)), last.weight, last.bias)
    weights: Tensor = fused_perceptron(inputs, first.weight.T, first.bias, last.weight.T, last.bias)
    return weights
