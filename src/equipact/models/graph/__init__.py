"""Complete graph networks with typed heads."""

from equipact.models.graph.dense import Dense
from equipact.models.graph.many_body import ManyBodyNetwork
from equipact.models.graph.network import GraphNetwork
from equipact.models.graph.networks import (
    EGNN,
    GNN,
    RadialField,
    SchNet,
    TensorFieldNetwork,
    graph_network,
)
from equipact.models.graph.potential import Potential

__all__ = [
    "EGNN",
    "GNN",
    "Dense",
    "GraphNetwork",
    "ManyBodyNetwork",
    "Potential",
    "RadialField",
    "SchNet",
    "TensorFieldNetwork",
    "graph_network",
]
