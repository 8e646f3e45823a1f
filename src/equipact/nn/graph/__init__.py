"""Message-passing layers, and neighbor lists."""

from equipact.nn.graph.convolution import TensorProductConv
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
    "TensorProductConv",
    "full_graph",
    "knn_graph",
    "periodic_graph",
    "radius_graph",
]
