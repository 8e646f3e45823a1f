"""A network of many-body layers."""

import math

import torch
from torch import Tensor, nn

from equipact.errors import InputError
from equipact.models.graph.heads import Nodes
from equipact.models.graph.network import GraphNetwork
from equipact.models.graph.options import ManyBodyOptions, shows_options
from equipact.nn.graph.activation import silu
from equipact.nn.graph.edges import OPEN_RANGE, Edges
from equipact.nn.graph.harmonics import EdgeHarmonics
from equipact.nn.graph.many_body import ManyBodyLayer, MatrixStack

_RADIAL = 12
_DAMPING = 0.3  # of each further cosine, so that the radial functions start and stay smooth
_FEWEST_TYPES = 4  # features of a node's type, from which its products' weights are made
_MAX_ORDER = 5  # The number of terms in a product grows as the fifth power of the order.


@shows_options
class ManyBodyNetwork(GraphNetwork[ManyBodyOptions]):
    """Convolutions, each followed by products of up to three summed messages, as in MACE.

    One layer so sees angles and dihedrals about a node, and two layers usually suffice. Messages
    have `features` channels of each order up to `max_order`, and layers pass on one order fewer.
    Distances are read as `radial` cosines. Heads read the scalars of every layer and the vectors of
    the last. Other arguments are as for `EGNN`.

    >>> model = ManyBodyNetwork(outputs={"dipole": "vector"}, features=8, max_order=1, cutoff=5.0)
    >>> tuple(model(torch.randn(3, 3), z=torch.tensor([8, 1, 1]))["dipole"].shape)
    (1, 3)
    """

    options_type = ManyBodyOptions

    def _build_layers(self) -> tuple[int, int]:
        o = self.options
        if o.dim != 3 or not 1 <= o.max_order <= _MAX_ORDER:
            raise InputError(
                f"A many-body network needs dim=3 and max_order from 1 to {_MAX_ORDER}, got "
                f"dim={o.dim} and max_order={o.max_order}. EGNN and SchNet work in any dimension."
            )
        has_vectors = self._kinds() != {"scalar"}
        hidden = max(o.max_order - 1, 1)
        orders = [int(o.velocities), *[hidden] * (o.layers - 1), int(has_vectors)]
        types = max(o.features // 4, _FEWEST_TYPES)
        self.types = MatrixStack(1, o.features, types)
        self.layers = nn.ModuleList(
            ManyBodyLayer(orders[n], o.max_order, orders[n + 1], o.features, types)
            for n in range(o.layers)
        )
        self.harmonics = EdgeHarmonics(o.max_order)
        self.waves = o.radial or _RADIAL
        self.basis = nn.Linear(self.waves + o.edge_features, o.features)
        self.ends = nn.Linear(o.features, 2 * o.features, bias=False)
        nn.init.normal_(self.basis.weight, std=2 / math.sqrt(self.waves))
        return o.features * o.layers, o.features * has_vectors + o.velocities

    def _run(self, scalars: Tensor, edges: Edges, vel: Tensor | None) -> Nodes:
        width = self.options.features
        radial = self._radial_features(scalars, edges)
        harmonics = self.harmonics(edges.directions(), self._envelope(edges))
        h = scalars
        if vel is not None:
            h = torch.cat([h, (vel[:, :, None] * scalars[:, None]).flatten(1)], dim=1)
        read: list[Tensor] = []
        types = self.types(scalars)
        for layer in self.layers:
            if read:  # Each layer cubes its input, which would soon overflow.
                h = h * (1 + (h * h).mean(1, keepdim=True)).rsqrt()
            h = layer(h, types, radial, harmonics, edges).to(scalars.dtype)
            read.append(h[:, :width])
        vectors = [] if vel is None else [vel[:, None]]
        if h.shape[1] > width:
            vectors.append(h[:, width:].unflatten(1, (3, width)).mT)
        return Nodes(torch.cat(read, dim=1), torch.cat(vectors, dim=1) if vectors else None)

    def _envelope(self, edges: Edges) -> Tensor:
        """(1 - (d / cutoff)²)³ / sum_divisor. It falls early, since near neighbors matter most."""
        o, squared = self.options, edges.squared()
        if o.cutoff is None:
            return torch.full_like(squared, 1 / o.sum_divisor)
        return (1 - squared / o.cutoff**2).clamp(min=0) ** 3 / o.sum_divisor

    def _radial_features(self, scalars: Tensor, edges: Edges) -> Tensor:
        """Features of a distance and of its two ends' types.

        Opposite edges do not share them, since what H sends to C differs from what C sends to H.
        """
        lengths, reach = edges.lengths(), self.options.cutoff or OPEN_RANGE
        numbers = torch.arange(self.waves, dtype=lengths.dtype, device=lengths.device)
        waves = (lengths.clamp(max=reach) * (numbers * (math.pi / reach))).cos()
        waves = waves / (1 + _DAMPING * numbers)
        sending, receiving = (self.ends(scalars) / 2).chunk(2, dim=1)
        types = sending.index_select(0, edges.sender) + receiving.index_select(0, edges.receiver)
        return silu(self.basis(edges.with_attr(waves)) + types)
