"""Padded batches with a mask, for networks that work on lists of nodes and edges."""

from typing import Any

import torch
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.errors import ContractError, InputError
from equipact.models.graph.heads import Output
from equipact.models.graph.network import GraphNetwork
from equipact.models.graph.potential import Potential
from equipact.nn.arguments import check_floats, check_tensor


class Dense(nn.Module):
    """Call a graph network on padded arrays. Padding is dropped first, so it costs nothing.

    pos and vel are (B, n, dim), `mask` and z are (B, n), and h is (B, n, node_features).
    `adjacency[b, i, j]` says whether i receives from j, and `edge_attr[b, i, j]` holds that edge's
    features; without `adjacency` the network builds its own graph. Outputs on nodes are
    (B, n, ...), with zero at padding, except that points stay where they were. A `Potential` may
    stand for the network, and adds its forces.

    >>> from equipact.models import EGNN
    >>> model = Dense(EGNN(outputs={"q": "scalar[atom]"}, species=0, features=8))
    >>> mask = torch.tensor([[True, True, True], [True, True, False]])
    >>> model(torch.randn(2, 3, 3), mask)["q"][1, 2].item()
    0.0
    """

    def __init__(self, network: GraphNetwork[Any] | Potential) -> None:
        super().__init__()
        self.network = network
        if not hasattr(self._core, "connect"):
            raise ContractError(
                f"Dense takes a graph network or a Potential, got {type(network).__name__}. "
                "Put other wrappers around it."
            )
        if isinstance(network, Potential) and network.stress:
            raise ContractError("Dense takes no cell, so it has no stress. Use stress=False.")

    @property
    def _core(self) -> GraphNetwork[Any]:
        return self.network.network if isinstance(self.network, Potential) else self.network

    @property
    def _forces(self) -> dict[str, str]:
        return {"forces": "vector[atom]"} if isinstance(self.network, Potential) else {}

    @property
    def contract(self) -> Contract:
        inputs = {
            "pos": "point[_, atom]",
            "vel": "vector[_, atom]",
            **dict.fromkeys(["mask", "z", "h"], "scalar[_, atom]"),
            **dict.fromkeys(["edge_attr", "adjacency"], "scalar[_, atom, atom]"),
        }
        laws = self._core.laws | self._forces
        outputs = {name: law.replace("[atom]", "[_, atom]") for name, law in laws.items()}
        return Contract(self._core.group, inputs=inputs, outputs=outputs)

    def forward(
        self,
        pos: Tensor,
        mask: Tensor | None = None,
        *,
        z: Tensor | None = None,
        h: Tensor | None = None,
        vel: Tensor | None = None,
        edge_attr: Tensor | None = None,
        adjacency: Tensor | None = None,
    ) -> dict[str, Tensor]:
        check_floats("pos", pos)
        if pos.ndim != 3:
            raise InputError(f"pos needs shape (graphs, nodes, dim), got {tuple(pos.shape)}.")
        graphs, width = pos.shape[:2]
        nodes = {"z": z, "h": h, "vel": vel}
        _check_leading((graphs, width), mask=mask, **nodes)
        _check_leading((graphs, width, width), edge_attr=edge_attr, adjacency=adjacency)
        real = pos.new_ones(graphs, width) if mask is None else mask.reshape(graphs, width)
        real = real.bool()
        batch, place = real.nonzero().unbind(1)
        points = pos[batch, place]
        if adjacency is None:
            edge_index, _ = self._core.connect(points, batch)
        else:
            number = real.flatten().cumsum(0).view(graphs, width) - 1
            graph, i, j = (adjacency.bool() & real[:, :, None] & real[:, None]).nonzero().unbind(1)
            edge_index = torch.stack([number[graph, j], number[graph, i]])
        sender, receiver = edge_index
        if edge_attr is not None:
            edge_attr = edge_attr[batch[receiver], place[receiver], place[sender]]
        results: dict[str, Tensor] = self.network(
            points,
            **{name: value[batch, place] for name, value in nodes.items() if value is not None},
            batch=batch,
            graphs=graphs,
            edge_index=edge_index,
            edge_attr=edge_attr,
        )
        forces = {name: Output("vector", 1, per_node=True) for name in self._forces}
        for name, output in (self._core.outputs | forces).items():
            if output.per_node:
                values = results[name]
                blank = values.new_zeros(graphs, width, *values.shape[1:])
                padding = pos if output.kind == "point" else blank
                results[name] = padding.index_put((batch, place), values)
        return results


def _check_leading(shape: tuple[int, ...], **values: Tensor | None) -> None:
    for name, value in values.items():
        if value is None:
            continue
        check_tensor(name, value)
        if value.shape[: len(shape)] != shape:
            raise InputError(
                f"{name} needs a shape that starts with {shape}, as pos does; "
                f"got {tuple(value.shape)}."
            )
