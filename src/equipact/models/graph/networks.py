"""Five graph networks of the literature, and all networks by name."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from equipact.errors import ContractError, InputError, suggest
from equipact.laws.coupling import couples
from equipact.models.graph.heads import Nodes
from equipact.models.graph.many_body import ManyBodyNetwork
from equipact.models.graph.network import GraphNetwork
from equipact.models.graph.options import (
    EGNNOptions,
    GNNOptions,
    Options,
    TensorFieldOptions,
    shows_options,
)
from equipact.nn.graph import EGNNLayer, GNNLayer, RadialFieldLayer, SchNetLayer, TensorFieldLayer
from equipact.nn.graph.edges import Edges
from equipact.nn.graph.egnn import speed


@shows_options
class EGNN(GraphNetwork[EGNNOptions]):
    """The E(n)-equivariant graph network: `EGNNLayer`s between an embedding and typed heads.

    pos is (N, dim) and z is (N,). Per-graph outputs have one row for each graph of `batch`.
    Coordinates are updated by default if there is a point output or `velocities`, and `gate` scales
    each message by a learned sigmoid. `GraphNetwork` describes the other options.

    >>> model = EGNN(outputs={"energy": "scalar", "dipole": "vector"}, features=16, cutoff=5.0)
    >>> out = model(torch.randn(3, 3), z=torch.tensor([8, 1, 1]))
    >>> tuple(out["energy"].shape), tuple(out["dipole"].shape)
    ((1,), (1, 3))
    """

    options_type = EGNNOptions

    def _build_layers(self) -> tuple[int, int]:
        o, kinds = self.options, self._kinds()
        self.moves = "point" in kinds or o.velocities
        if o.update_coordinates is not None:
            self.moves = o.update_coordinates
        self.layers = nn.ModuleList()
        for number in range(1, o.layers + 1):
            # The last layer leaves out whatever no head reads.
            last = number == o.layers
            moves = self.moves and not (last and kinds == {"scalar"})
            layer = EGNNLayer(
                o.features,
                edge_features=o.edge_features,
                gate=o.gate,
                update_coordinates=moves,
                update_features=not (last and moves and kinds == {"point"}),
                velocities=moves and o.velocities,
                radial=o.radial,
                cutoff=o.cutoff,
                sum_divisor=o.sum_divisor,
                dim=o.dim,
            )
            self.layers.append(layer)
        return o.features, self.moves + o.velocities * (1 + self.moves)

    def _run(self, scalars: Tensor, edges: Edges, vel: Tensor | None) -> Nodes:
        start = x = edges.pos
        step: list[Tensor] = []
        for layer in self.layers:
            given = None if layer.phi_v is None else vel
            scalars, x, *step = layer(scalars, x, edges, vel=given)
        return Nodes(scalars, _stacked(x - start if self.moves else None, vel, *step), x)


@shows_options
class SchNet(GraphNetwork[Options]):
    """SchNet: `SchNetLayer`s between an embedding and typed heads. Arguments are as for `EGNN`.

    >>> model = SchNet(features=16, cutoff=5.0)
    >>> tuple(model(torch.randn(3, 3), z=torch.tensor([8, 1, 1]))["y"].shape)
    (1,)
    """

    def _build_layers(self) -> tuple[int, int]:
        o = self.options
        shared = _shared(o, "edge_features", "radial", "cutoff", "sum_divisor", "dim")
        layers = [SchNetLayer(o.features, **shared) for _ in range(o.layers)]
        for layer in layers:
            # Every layer multiplies the size of the features, so a deep stack starts gently.
            layer.phi_h.get_parameter("2.weight").detach().mul_(min(1, 4 / o.layers))
        self.layers = nn.ModuleList(layers)
        return o.features, int(o.velocities)

    def _run(self, scalars: Tensor, edges: Edges, vel: Tensor | None) -> Nodes:
        for layer in self.layers:
            scalars = layer(scalars, edges.pos, edges)
        return Nodes(scalars, _stacked(vel))


@shows_options
class TensorFieldNetwork(GraphNetwork[TensorFieldOptions]):
    """A Tensor Field Network: `TensorFieldLayer`s between an embedding and typed heads.

    Hidden features are `features` scalars (0e), half as many 1o, a quarter as many 2e, and so on
    up to `max_order`; `pseudo` adds the other parity. Other arguments are as for `EGNN`.

    >>> model = TensorFieldNetwork(outputs={"alpha": "tensor(2)"}, features=8, layers=2)
    >>> tuple(model(torch.randn(3, 3), z=torch.tensor([8, 1, 1]))["alpha"].shape)
    (1, 3, 3)
    """

    options_type = TensorFieldOptions

    def _build_layers(self) -> tuple[int, int]:
        o = self.options
        if o.dim != 3 or o.max_order < 1:
            raise InputError(
                f"A Tensor Field Network needs dim=3 and max_order of 1 or more, got dim={o.dim} "
                f"and max_order={o.max_order}. EGNN and SchNet work in any dimension."
            )
        laws = [
            "+".join(
                f"{max(o.features >> order, 1)}x{order}{'e' if parity > 0 else 'o'}"
                for order, parity in stage
            )
            for stage in self._stages()
        ]
        laws[0] = f"{o.features}x0e" + "+1x1o" * o.velocities
        shared = _shared(o, "max_order", "edge_features", "radial", "cutoff", "sum_divisor")
        self.layers = nn.ModuleList(
            TensorFieldLayer(f'irreps("{laws[n]}")', f'irreps("{laws[n + 1]}")', **shared)
            for n in range(o.layers)
        )
        return o.features, max(o.features >> 1, 1) + o.velocities

    def _stages(self) -> list[list[tuple[int, int]]]:
        """The (order, parity) pairs between layers that the input reaches and a head needs."""
        o = self.options
        orders = range(o.max_order + 1)
        allowed = [(n, sign * (-1) ** n) for n in orders for sign in (1, -1)[: 1 + o.pseudo]]

        def linked(these: list[tuple[int, int]], those: list[tuple[int, int]]) -> list[Any]:
            return [
                (b, q)
                for b, q in these
                if any(couples(a, n, b) and p * (-1) ** n == q for a, p in those for n in orders)
            ]

        stages = [[(0, 1), (1, -1)][: 1 + o.velocities]]
        for _ in range(o.layers - 1):
            stages.append(linked(allowed, stages[-1]))
        stages.append([(0, 1)] if self._kinds() == {"scalar"} else [(0, 1), (1, -1)])
        for number in range(o.layers - 1, 0, -1):
            stages[number] = linked(stages[number], stages[number + 1])
        return stages

    def _run(self, scalars: Tensor, edges: Edges, vel: Tensor | None) -> Nodes:
        h = scalars if vel is None else torch.cat([scalars, vel], dim=1)
        for layer in self.layers:
            h = layer(h, edges.pos, edges)
        width = self.options.features
        vectors = h[:, width:] if vel is None else torch.cat([h[:, width:], vel], dim=1)
        return Nodes(h[:, :width], vectors.unflatten(1, (vectors.shape[1] // 3, 3)))


@shows_options
class RadialField(GraphNetwork[Options]):
    """The Radial Field network: `RadialFieldLayer`s that move points.

    It has no node features, so it ignores z and h, and gives only points and vectors.

    >>> tuple(RadialField(features=16, dim=2)(torch.randn(5, 2))["pos"].shape)
    (5, 2)
    """

    default_outputs: ClassVar = {"pos": "point[atom]"}

    def _build_embedding(self) -> None:
        pass

    def _embed(self, pos: Tensor, z: Tensor | None, h: Tensor | None, vel: Tensor | None) -> Tensor:
        return torch.ones_like(pos[:, :1]) if vel is None else speed(vel)

    def _build_layers(self) -> tuple[int, int]:
        o = self.options
        for name, output in self.outputs.items():
            if output.kind not in ("point", "vector"):
                raise ContractError(
                    f"outputs[{name!r}]: a Radial Field has no features to read a {output.kind} "
                    "from. It gives points and vectors; for this, use EGNN."
                )
        self.moves = True
        shared = _shared(o, "edge_features", "velocities", "radial", "cutoff", "dim")
        self.layers = nn.ModuleList(RadialFieldLayer(o.features, **shared) for _ in range(o.layers))
        return 1, 1 + 2 * o.velocities

    def _run(self, scalars: Tensor, edges: Edges, vel: Tensor | None) -> Nodes:
        x, step = edges.pos, None
        for layer in self.layers:
            x, step = (layer(x, edges), None) if vel is None else layer(x, edges, vel=vel)
        return Nodes(scalars, _stacked(x - edges.pos, vel, step), x)


@shows_options
class GNN(GraphNetwork[GNNOptions]):
    """The plain baseline: `GNNLayer`s on raw coordinates, equivariant only to permutations.

    With `coordinates=False` the nodes do not see pos or vel. Other arguments are as for `EGNN`.

    >>> str(GNN(features=16).contract.group)
    'S(atom)'
    """

    options_type = GNNOptions
    equivariant = False

    def _geometric_width(self) -> int:
        o = self.options
        return o.coordinates * o.dim * (1 + o.velocities)

    def _geometric_inputs(self, pos: Tensor, vel: Tensor | None) -> list[Tensor]:
        return [v for v in (pos, vel) if v is not None and self.options.coordinates]

    def _build_layers(self) -> tuple[int, int]:
        o = self.options
        shared = _shared(o, "edge_features", "gate", "sum_divisor")
        self.layers = nn.ModuleList(GNNLayer(o.features, **shared) for _ in range(o.layers))
        return o.features, 0

    def _run(self, scalars: Tensor, edges: Edges, vel: Tensor | None) -> Nodes:
        for layer in self.layers:
            scalars = layer(scalars, edges)
        return Nodes(scalars, pos=None if self.options.coordinates else torch.zeros_like(edges.pos))


GRAPH_NETWORKS: Mapping[str, type[GraphNetwork[Any]]] = MappingProxyType(
    {
        "egnn": EGNN,
        "schnet": SchNet,
        "tfn": TensorFieldNetwork,
        "many_body": ManyBodyNetwork,
        "radial_field": RadialField,
        "gnn": GNN,
    }
)


def graph_network(name: str, **options: Any) -> GraphNetwork[Any]:
    """Build a network by name: egnn, schnet, tfn, many_body, radial_field or gnn.

    >>> type(graph_network("schnet", cutoff=5.0)).__name__
    'SchNet'
    """
    key = name.strip().lower().replace("-", "_")
    if key not in GRAPH_NETWORKS:
        raise InputError(f"There is no graph network {name!r}. {suggest(key, GRAPH_NETWORKS)}")
    return GRAPH_NETWORKS[key](**options)


def _shared(options: Options, *names: str) -> dict[str, Any]:
    """The options that are set, to pass on to a layer, which has its own defaults for the rest."""
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _stacked(*vectors: Tensor | None) -> Tensor | None:
    given = [v for v in vectors if v is not None]
    return torch.stack(given, dim=1) if given else None
