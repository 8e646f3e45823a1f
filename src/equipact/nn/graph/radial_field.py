"""The Radial Field layer, which moves points and has no node features."""

from torch import Tensor

from equipact.contracts import Contract
from equipact.nn.graph.edges import Edges
from equipact.nn.graph.egnn import check_velocities, speed, step_network
from equipact.nn.graph.passing import (
    GraphLayer,
    init_basis_weights,
    mean_displacement,
    perceptron,
    scaled_with_max_norm,
)
from equipact.utils.arguments import check_counts, check_positive


class RadialFieldLayer(GraphLayer):
    """One Radial Field layer (Köhler, Klein and Noé).

        x_i <- x_i + mean_j (x_i - x_j) phi(d, a_ij) + phi_v(|v_i|) v_i

    x and vel are (N, n) for any n, and `features` is the hidden width of phi. The result is x, or
    with `velocities` (x, v). The other options are those of `EGNNLayer`.

    >>> import torch
    >>> tuple(RadialFieldLayer(8)(torch.randn(3, 2), torch.tensor([[0, 1], [1, 2]])).shape)
    (3, 2)
    """

    def __init__(
        self,
        features: int,
        *,
        edge_features: int = 0,
        velocities: bool = False,
        radial: int | None = None,
        cutoff: float | None = None,
        max_step: float = 100.0,
        dim: int = 3,
    ) -> None:
        super().__init__(edge_features, cutoff, 1.0, dim)
        check_counts(features=features, radial=radial)
        check_positive(max_step=max_step)
        self.radial = radial
        self.max_step = max_step
        self.phi = step_network((radial or 1) + edge_features, features)
        init_basis_weights(self.phi[0], 0, radial or 0)
        self.phi_v = perceptron(1, features, 1) if velocities else None

    @property
    def contract(self) -> Contract:
        if self.phi_v is None:
            return self._contract({"x": "point[atom]"}, "point[atom]")
        nodes = {"x": "point[atom]", "vel": "vector[atom]"}
        return self._contract(nodes, tuple(nodes.values()))

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor | Edges,
        edge_attr: Tensor | None = None,
        *,
        vel: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        edges = self._edges(x, edge_index, edge_attr, offsets)
        check_velocities(vel, x, self.phi_v is not None)
        distances = edges.lengths() if self.radial is None else edges.basis(self.radial)
        step = mean_displacement(edges, self.phi(edges.with_attr(distances)), self.max_step)
        if self.phi_v is None or vel is None:
            return x + step
        step = step + scaled_with_max_norm(vel, speed(vel), self.phi_v(speed(vel)), self.max_step)
        return x + step, step
