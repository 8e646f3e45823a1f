"""Data sets that live in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from equipact.nn import periodic_graph, radius_graph
from equipact.train.recipe import Batch, Dataset

NEIGHBOR_LIST = ("edge_index", "shifts")
_MOST_STORED_EDGES = 10_000_000  # at up to 28 bytes each
_GRAPHS_SIZED = 20


@dataclass(frozen=True)
class TensorSet:
    """Tensors that hold their samples on axis 0."""

    tensors: Mapping[str, Tensor]

    def __len__(self) -> int:
        return len(next(iter(self.tensors.values())))

    def batch(self, indices: np.ndarray) -> Batch:
        chosen = torch.as_tensor(indices)
        return {key: value[chosen] for key, value in self.tensors.items()}


@dataclass(frozen=True)
class GraphSet:
    """Graphs of mixed size, batched by `join_graphs`."""

    graphs: Sequence[Mapping[str, Tensor]]
    nodes: str = "z"

    def __len__(self) -> int:
        return len(self.graphs)

    def batch(self, indices: np.ndarray) -> Batch:
        return join_graphs([self.graphs[i] for i in indices], self.nodes)


@dataclass(frozen=True)
class Subset:
    """Some samples of another data set."""

    dataset: Dataset
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def batch(self, indices: np.ndarray) -> Batch:
        return self.dataset.batch(self.indices[indices])


def neighbor_list(graph: Mapping[str, Tensor], cutoff: float, *, periodic: bool) -> Batch:
    """`edge_index` of one structure, and `shifts` too if `periodic`."""
    if not periodic:
        return {"edge_index": radius_graph(graph["pos"], cutoff)}
    edges, shifts = periodic_graph(graph["pos"], graph["cell"], cutoff=cutoff, pbc=graph["pbc"])
    return {"edge_index": edges, "shifts": shifts.int()}


def with_neighbor_lists(graphs: Sequence[Batch], cutoff: float) -> GraphSet:
    """Search once for the neighbors in each structure, unless the lists would be too large."""
    if not (graphs and cutoff):
        return GraphSet(graphs)
    search = partial(neighbor_list, cutoff=cutoff, periodic=any(g["pbc"].any() for g in graphs))
    sample = graphs[:: len(graphs) // _GRAPHS_SIZED + 1]
    if (
        np.mean([search(g)["edge_index"].shape[1] for g in sample]) * len(graphs)
        > _MOST_STORED_EDGES
    ):
        return GraphSet(graphs)
    return GraphSet([graph | search(graph) for graph in graphs])


def join_graphs(graphs: Sequence[Mapping[str, Tensor]], nodes: str = "z") -> Batch:
    """Join graphs into one without padding, and add `batch`, the graph of each node.

    Every value is concatenated on axis 0, so a per-graph value needs a leading axis of 1.
    `edge_index` is renumbered and joined on axis 1. `nodes` names any per-node value.
    """
    sizes = torch.tensor([len(graph[nodes]) for graph in graphs])
    batch = {k: torch.cat([graph[k] for graph in graphs]) for k in graphs[0] if k != "edge_index"}
    batch["batch"] = torch.repeat_interleave(sizes)
    if "edge_index" in graphs[0]:
        starts = (sizes.cumsum(0) - sizes).tolist()
        edges = [graph["edge_index"] + start for graph, start in zip(graphs, starts, strict=True)]
        batch["edge_index"] = torch.cat(edges, dim=1)
    return batch
