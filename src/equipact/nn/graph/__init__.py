"""Message-passing layers, and the graphs that they run on."""

from equipact.nn.graph.egnn import EGNNLayer, GNNLayer
from equipact.nn.graph.neighbours import full_graph, knn_graph, periodic_graph, radius_graph
from equipact.nn.graph.radial_field import RadialFieldLayer
from equipact.nn.graph.schnet import SchNetLayer
from equipact.nn.graph.tensor_field import TensorFieldLayer

__all__ = [
    "EGNNLayer",
    "GNNLayer",
    "RadialFieldLayer",
    "SchNetLayer",
    "TensorFieldLayer",
    "full_graph",
    "knn_graph",
    "periodic_graph",
    "radius_graph",
]
