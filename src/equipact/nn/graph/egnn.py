"""The E(n)-equivariant graph layer, and the plain graph layer that shares its edge MLP."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.errors import InputError
from equipact.nn.arguments import check_floats
from equipact.nn.graph.checks import check_rows
from equipact.nn.graph.edge_mlp import edge_mlp
from equipact.nn.graph.edges import SOFTENING, Edges
from equipact.nn.graph.passing import (
    GraphLayer,
    init_basis_weights,
    mean_displacement,
    perceptron,
    scaled_with_max_norm,
)
from equipact.utils.arguments import check_counts, check_positive


class _EdgeMLPLayer(GraphLayer):
    """m = phi_e(h_i, h_j, e), with an optional gate, and h <- h + phi_h(h, Σ m / sum_divisor)."""

    def _build(self, features: int, edge_inputs: int, gate: bool, update_features: bool) -> None:
        check_counts(features=features)
        self.features = features
        self.phi_e = perceptron(2 * features + edge_inputs, features, features).append(nn.SiLU())
        self.gate = nn.Linear(features, 1) if gate else None
        self.phi_h = perceptron(2 * features, features, features) if update_features else None

    def _messages(
        self, h: Tensor, edges: Edges, inputs: Tensor, phi_x: nn.Sequential | None = None
    ) -> tuple[Tensor, Tensor]:
        width = self.features
        check_rows("h", h, edges.nodes, width, f"features={width}")
        w1, b1 = _parameters(self.phi_e[0])
        own, other, along = w1.split([width, width, inputs.shape[1]], dim=1)
        w2, b2 = _parameters(self.phi_e[2])
        weights = {"w1": along.T, "w2": w2.T, "b2": b2}
        if self.gate is not None:
            weights |= {"w_gate": self.gate.weight, "b_gate": self.gate.bias}
        if phi_x is not None:
            w3, b3 = _parameters(phi_x[0])
            weights |= {"w3": w3.T, "b3": b3, "w4": _parameters(phi_x[2])[0]}
        projected = F.linear(h, torch.cat([own, other]), F.pad(b1, (0, width)))
        return edge_mlp(edges, projected, inputs.to(w1.dtype), weights)

    def _update(self, h: Tensor, total: Tensor) -> Tensor:
        if self.phi_h is None:
            return h
        total = total if self.sum_divisor == 1 else total / self.sum_divisor
        updated: Tensor = h + self.phi_h(torch.cat([h, total.to(h.dtype)], dim=1))
        return updated


class EGNNLayer(_EdgeMLPLayer):
    """One E(n)-equivariant layer (Satorras, Hoogeboom and Welling, arXiv 2102.09844).

        m_ij = phi_e(h_i, h_j, d², a_ij), times sigmoid(gate(m_ij)) if `gate`
        x_i <- x_i + mean_j (x_i - x_j) phi_x(m_ij) + phi_v(h_i) v_i
        h_i <- h_i + phi_h(h_i, Σ_j m_ij / sum_divisor)

    h is (N, features), x and vel are (N, n) for any n, `edge_index` is (2, E) with senders in row
    0, in any order, and `edge_attr` is (E, edge_features). The result is (h, x); with `velocities`
    it is (h, x, v), where v is the step that x took. `offsets` (E, n) move senders to a periodic
    image. `radial` replaces d² by that many Gaussians of d, and `cutoff` fades edges out smoothly.
    No term of the step is longer than `max_step`. `dim` is the n in `.contract`.

    >>> layer = EGNNLayer(16, gate=True)
    >>> h, x = layer(torch.randn(3, 16), torch.randn(3, 5), torch.tensor([[0, 1], [1, 2]]))
    >>> tuple(h.shape), tuple(x.shape)
    ((3, 16), (3, 5))
    """

    def __init__(
        self,
        features: int,
        *,
        edge_features: int = 0,
        gate: bool = False,
        update_coordinates: bool = True,
        update_features: bool = True,
        velocities: bool = False,
        radial: int | None = None,
        cutoff: float | None = None,
        sum_divisor: float = 1.0,
        max_step: float = 100.0,
        dim: int = 3,
    ) -> None:
        super().__init__(edge_features, cutoff, sum_divisor, dim)
        check_counts(radial=radial)
        check_positive(max_step=max_step)
        if not update_coordinates and (velocities or not update_features):
            option = "velocities=True" if velocities else "update_features=False"
            raise InputError(f"{option} needs update_coordinates=True.")
        self.radial = radial
        self.max_step = max_step
        self._build(features, (radial or 1) + edge_features, gate, update_features)
        init_basis_weights(self.phi_e[0], 2 * features, radial or 0)
        self.phi_x = step_network(features, features) if update_coordinates else None
        self.phi_v = perceptron(features, features, 1) if velocities else None

    @property
    def contract(self) -> Contract:
        nodes = {"h": "scalar[atom]", "x": "point[atom]"}
        if self.phi_v is not None:
            nodes["vel"] = "vector[atom]"
        return self._contract(nodes, tuple(nodes.values()))

    def forward(
        self,
        h: Tensor,
        x: Tensor,
        edge_index: Tensor | Edges,
        edge_attr: Tensor | None = None,
        *,
        vel: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        edges = self._edges(x, edge_index, edge_attr, offsets)
        check_velocities(vel, x, self.phi_v is not None)
        distances = edges.squared() if self.radial is None else edges.basis(self.radial)
        total, strength = self._messages(h, edges, edges.with_attr(distances), self.phi_x)
        if self.phi_x is None:
            return self._update(h, total), x
        step = mean_displacement(edges, strength, self.max_step)
        if self.phi_v is None or vel is None:
            return self._update(h, total), x + step
        step = step + scaled_with_max_norm(vel, speed(vel), self.phi_v(h), self.max_step)
        return self._update(h, total), x + step, step


class GNNLayer(_EdgeMLPLayer):
    """A plain message-passing layer, equivariant only to permutations.

        m_ij = phi_e(h_i, h_j, a_ij),    h_i <- h_i + phi_h(h_i, Σ_j m_ij / sum_divisor)

    h is (N, features), `edge_index` (2, E) and `edge_attr` (E, edge_features).

    >>> tuple(GNNLayer(8)(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]])).shape)
    (3, 8)
    """

    def __init__(
        self, features: int, *, edge_features: int = 0, gate: bool = False, sum_divisor: float = 1.0
    ) -> None:
        super().__init__(edge_features, None, sum_divisor, 1)
        self._build(features, edge_features, gate, True)

    @property
    def contract(self) -> Contract:
        inputs = {
            "h": "scalar[atom]",
            "edge_index": "index(atom, edge)",
            "edge_attr": "scalar[edge]",
        }
        return Contract("S(atom)", inputs=inputs, outputs="scalar[atom]")

    def forward(
        self, h: Tensor, edge_index: Tensor | Edges, edge_attr: Tensor | None = None
    ) -> Tensor:
        check_floats("h", h)
        nowhere = h.new_zeros(len(h), 0)
        edges = self._edges(nowhere, edge_index, edge_attr, None)
        inputs = edges.with_attr(h.new_zeros(len(edges.sender), 0))
        return self._update(h, self._messages(h, edges, inputs)[0])


def step_network(inputs: int, hidden: int) -> nn.Sequential:
    """An MLP with one output and a small last layer, so that a fresh layer barely moves points."""
    last = nn.Linear(hidden, 1, bias=False)
    nn.init.xavier_uniform_(last.weight, gain=0.001)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), last)


def speed(vel: Tensor) -> Tensor:
    """|v| as (N, 1), with finite derivatives at rest."""
    return (vel.square().sum(1, keepdim=True) + SOFTENING).sqrt()


def check_velocities(vel: Tensor | None, x: Tensor, expected: bool) -> None:
    if vel is not None and not expected:
        raise InputError(
            "vel was given, but this module ignores it. Build it with velocities=True."
        )
    check_rows("vel", vel, x.shape[0], x.shape[1] if expected else 0, "velocities=True")


def _parameters(linear: nn.Module) -> tuple[Tensor, Tensor]:
    assert isinstance(linear, nn.Linear)
    return linear.weight, linear.bias
