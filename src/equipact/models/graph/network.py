"""What the graph networks share: inputs, the graph, typed heads and the contract."""

import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.errors import InputError, suggest
from equipact.laws import parse_law
from equipact.models.graph.heads import DirectionalHead, Nodes, Output, PlainHead
from equipact.models.graph.options import Options
from equipact.models.graph.pooling import Pool
from equipact.nn.arguments import check_tensor
from equipact.nn.graph import checks, neighbours
from equipact.nn.graph.edges import Edges, check_edge_index
from equipact.nn.graph.egnn import check_velocities, speed

ELEMENTS = 119  # atomic numbers 0 to 118


Settings = TypeVar("Settings", bound=Options)


class GraphNetwork(nn.Module, Generic[Settings]):
    """What the graph networks share: an embedding, layers and typed heads, called as

        model(pos, *, z, h, vel, batch, edge_index, edge_attr, cell, pbc, shifts, graphs)

    `outputs` maps the names in the resulting dict to laws. `species` is how many values z takes,
    and `node_features` and `edge_features` are the widths of h and `edge_attr`. Without
    `edge_index`, nodes are joined within `cutoff`, to their nearest `neighbours`, or else all to
    all. Distances are read as `radial` Gaussians, summed messages are divided by `sum_divisor`, and
    `pool` ("sum", "mean", "attention" or "mlp") turns nodes into one value for each graph.
    """

    options_type: ClassVar[type[Options]] = Options
    default_outputs: ClassVar[Mapping[str, str]] = {"y": "scalar"}
    equivariant: ClassVar[bool] = True
    options: Settings
    layers: nn.ModuleList

    def __init__(self, **options: Any) -> None:
        super().__init__()
        known = [field.name for field in fields(self.options_type)]
        for name in options.keys() - known:
            raise InputError(
                f"{type(self).__name__} has no option {name!r}. {suggest(name, known)}"
            )
        self.options = o = self.options_type(**options)  # type: ignore[assignment]
        declared = o.outputs or self.default_outputs
        self.laws = {name: str(parse_law(law)) for name, law in declared.items()}
        self.outputs = {name: Output.parse(name, law, o.dim) for name, law in self.laws.items()}
        self.species = o.species if o.species is not None else 0 if o.node_features else ELEMENTS
        self.moves = False  # whether the layers themselves give the first point output
        self._build_embedding()
        features, vectors = self._build_layers()
        # Lists, because a ModuleDict refuses names such as "forward" and "a.b".
        self.heads, self.pools = nn.ModuleList(), nn.ModuleList()
        for output in self.outputs.values():
            self._add_head(output, features, vectors)

    def _build_layers(self) -> tuple[int, int]:
        """Set `self.layers`; return how many scalars and vectors they leave on each node."""
        raise NotImplementedError

    def _run(self, scalars: Tensor, edges: Edges, vel: Tensor | None) -> Nodes:
        raise NotImplementedError

    def _kinds(self) -> set[str]:
        return {output.kind for output in self.outputs.values()}

    def _build_embedding(self) -> None:
        o = self.options
        self.embed_z = nn.Embedding(self.species, o.features) if self.species else None
        width = o.node_features + self._geometric_width()
        # With no input at all, nodes start from one learned vector.
        wanted = width or not self.species
        self.embed_h = nn.Linear(width or 1, o.features) if wanted else None

    def _geometric_width(self) -> int:
        return int(self.options.velocities)

    def _geometric_inputs(self, pos: Tensor, vel: Tensor | None) -> list[Tensor]:
        return [] if vel is None else [speed(vel)]

    def _embed(self, pos: Tensor, z: Tensor | None, h: Tensor | None, vel: Tensor | None) -> Tensor:
        width = self.options.node_features
        checks.check_rows("h", h, pos.shape[0], width, f"node_features={width}")
        parts = []
        if self.embed_z is not None:
            if z is not None:
                check_tensor("z", z)
            if z is None or z.shape != pos.shape[:1]:
                raise InputError(
                    f"z needs one integer type for each of {len(pos)} nodes, got "
                    f"{z if z is None else tuple(z.shape)}. If there are none, use species=0."
                )
            remedy = f"This network was built with species={self.species}."
            parts.append(self.embed_z(checks.check_range("z", z, self.species, remedy)))
        elif z is not None:
            raise InputError("z was given, but this network ignores it. Build it with species=119.")
        if self.embed_h is not None:
            columns = ([] if h is None else [h.to(pos.dtype)]) + self._geometric_inputs(pos, vel)
            parts.append(self.embed_h(torch.cat(columns or [torch.ones_like(pos[:, :1])], dim=1)))
        return sum(parts[1:], parts[0]).to(pos.dtype)  # type: ignore[no-any-return]

    def _add_head(self, output: Output, features: int, vectors: int) -> None:
        o = self.options
        size = math.prod(output.shape(o.dim))
        plain = output.kind == "scalar" or not self.equivariant
        # An MLP after the sum is equivariant only for scalars.
        pool = "sum" if output.per_node or (o.pool == "mlp" and not plain) else o.pool
        head: nn.Module
        taken = any(isinstance(other, nn.Identity) for other in self.heads)
        if output.kind == "point" and self.moves and not taken:
            head = nn.Identity()
        elif plain:
            head = PlainHead(features, features if pool == "mlp" else size)
        else:
            head = DirectionalHead(output, features, vectors, o.edge_features, o.sum_divisor, o.dim)
        self.heads.append(head)
        self.pools.append(Pool(pool, features, size))

    @property
    def group(self) -> str:
        return f"E({self.options.dim}) * S(atom)" if self.equivariant else "S(atom)"

    @property
    def input_laws(self) -> dict[str, str]:
        return {
            "pos": "point[atom]",
            "z": "scalar[atom]",
            "h": "scalar[atom]",
            "vel": "vector[atom]",
            "batch": "batch(atom)",
            "edge_index": "index(atom, edge)",
            "edge_attr": "scalar[edge]",
            "cell": "cell",
            "pbc": "fixed",
            "shifts": "scalar[edge]",
            "graphs": "fixed",
        }

    @property
    def contract(self) -> Contract:
        return Contract(self.group, inputs=self.input_laws, outputs=dict(self.laws))

    def forward(
        self,
        pos: Tensor,
        *,
        z: Tensor | None = None,
        h: Tensor | None = None,
        vel: Tensor | None = None,
        batch: Tensor | None = None,
        edge_index: Tensor | None = None,
        edge_attr: Tensor | None = None,
        cell: Tensor | None = None,
        pbc: Tensor | bool | None = None,
        shifts: Tensor | None = None,
        graphs: int | None = None,
    ) -> dict[str, Tensor]:
        checks.check_positions("pos", pos, self.options.dim)
        check_velocities(vel, pos, self.options.velocities)
        numbers, graphs = graph_numbers(pos, batch, graphs)
        edges = build_edges(self, pos, batch, graphs, edge_index, edge_attr, cell, pbc, shifts)
        return run_on_edges(self, edges, z, h, vel, (numbers, graphs))

    def connect(
        self,
        pos: Tensor,
        batch: Tensor | None = None,
        cell: Tensor | None = None,
        pbc: Tensor | bool | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the (edge_index, shifts) that a call without `edge_index` would use."""
        # Not a decorator, which would import torch's compiler and add a second to every start.
        compiling = torch.compiler.is_compiling()
        search = torch.compiler.disable(self._search) if compiling else self._search
        found: tuple[Tensor, Tensor | None] = search(pos, batch, cell, pbc)
        return found

    def _search(
        self, pos: Tensor, batch: Tensor | None, cell: Tensor | None, pbc: Tensor | bool | None
    ) -> tuple[Tensor, Tensor | None]:
        cutoff, k = self.options.cutoff, self.options.neighbours
        if _is_periodic(cell, pbc):
            assert cell is not None
            return neighbours.periodic_graph(pos, cell, cutoff=cutoff, k=k, batch=batch, pbc=pbc)
        if k is not None:
            return neighbours.knn_graph(pos, k, batch), None
        if cutoff is not None:
            return neighbours.radius_graph(pos, cutoff, batch), None
        return neighbours.full_graph(len(pos) if batch is None else batch).to(pos.device), None

    def _check_dtype(self, pos: Tensor) -> None:
        dtype = next(self.parameters()).dtype
        if pos.dtype != dtype and not torch.is_autocast_enabled(pos.device.type):
            raise InputError(
                f"pos is {pos.dtype} but the weights are {dtype}. Convert one, as in "
                f"pos.to({dtype}) or model.to({pos.dtype})."
            )


def build_edges(
    network: GraphNetwork[Any],
    pos: Tensor,
    batch: Tensor | None,
    graphs: int,
    edge_index: Tensor | None = None,
    edge_attr: Tensor | None = None,
    cell: Tensor | None = None,
    pbc: Tensor | bool | None = None,
    shifts: Tensor | None = None,
) -> Edges:
    """The first half of a network's call: find or check the edges. `batch` has been checked."""
    o = network.options
    network._check_dtype(pos)
    is_batch = batch is not None
    batch = pos.new_zeros(pos.shape[0], dtype=torch.long) if batch is None else batch.long()
    if edge_index is None:
        if edge_attr is not None or shifts is not None or o.edge_features:
            raise InputError("edge_attr and shifts belong to edges, so pass edge_index too.")
        edge_index, shifts = network.connect(pos, batch, cell, pbc)
    elif is_batch:
        ends = torch.stack(check_edge_index(edge_index, pos.shape[0]))
        edge_index = checks.check_within_graphs(ends, batch)
    offsets = _offsets(pos, batch, graphs, edge_index, cell, pbc, shifts)
    forces = network.training and pos.requires_grad
    edges = Edges.build(
        pos, edge_index, edge_attr, offsets, o.cutoff, second_order=forces, from_cell=True
    )
    built_with = f"edge_features={o.edge_features}"
    checks.check_rows("edge_attr", edge_attr, len(edges.sender), o.edge_features, built_with)
    return edges


def run_on_edges(
    network: GraphNetwork[Any],
    edges: Edges,
    z: Tensor | None,
    h: Tensor | None = None,
    vel: Tensor | None = None,
    graphs: tuple[Tensor, int] | None = None,
) -> dict[str, Tensor]:
    """The second half. Outputs on nodes need no `graphs`, which `graph_numbers` gives."""
    o, pos = network.options, edges.pos
    nodes = network._run(network._embed(pos, z, h, vel), edges, vel)
    results = {}
    for (name, output), head, pool in zip(
        network.outputs.items(), network.heads, network.pools, strict=True
    ):
        if output.kind == "point":
            start = pos if nodes.pos is None else nodes.pos
            results[name] = start if isinstance(head, nn.Identity) else start + head(nodes, edges)
            continue
        values = head(nodes, edges).to(pos.dtype)
        if not output.per_node:
            assert graphs is not None
            values = pool(values, nodes.scalars, *graphs).to(pos.dtype)
        results[name] = values.reshape(values.shape[0], *output.shape(o.dim))
    return results


def graph_numbers(pos: Tensor, batch: Tensor | None, graphs: int | None) -> tuple[Tensor, int]:
    """Return each node's graph, and how many graphs there are."""
    if batch is None:
        return pos.new_zeros(pos.shape[0], dtype=torch.long), graphs or 1
    batch = checks.check_batch(batch, pos.shape[0])
    if graphs is None:
        return batch, int(batch.max()) + 1 if len(batch) else 0
    return checks.check_range("batch", batch, graphs, "Raise `graphs`."), graphs


def _is_periodic(cell: Tensor | None, pbc: Tensor | bool | None) -> bool:
    if pbc is None:
        return cell is not None
    periodic = bool(torch.as_tensor(pbc).any())
    if periodic and cell is None:
        raise InputError("pbc marks a periodic direction, so pass cell too.")
    return periodic


def _offsets(
    pos: Tensor,
    batch: Tensor,
    graphs: int,
    edge_index: Tensor,
    cell: Tensor | None,
    pbc: Tensor | bool | None,
    shifts: Tensor | None,
) -> Tensor | None:
    """The lattice translation of each edge's sender."""
    if shifts is None:
        if _is_periodic(cell, pbc):
            raise InputError(
                "A periodic edge_index needs shifts. Take both from periodic_graph, or pass "
                "neither."
            )
        return None
    sender, _ = check_edge_index(edge_index, pos.shape[0])
    if cell is None or shifts.shape != (len(sender), 3):
        raise InputError(
            f"shifts needs a cell, and shape ({len(sender)}, 3); got {tuple(shifts.shape)}."
        )
    cells = neighbours.per_graph("cell", cell, graphs, (3, 3)).to(pos.dtype)
    if graphs > 1:
        cells = cells.index_select(0, batch.index_select(0, sender))
    # Not a matrix product, which autocast would round to bfloat16.
    a, b, c = (
        shift * row
        for shift, row in zip(shifts.to(pos.dtype).split(1, 1), cells.unbind(1), strict=True)
    )
    offsets: Tensor = a + b + c
    return offsets
