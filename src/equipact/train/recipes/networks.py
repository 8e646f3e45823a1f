"""The settings that the recipes on graph networks share."""

from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt
from torch import nn

from equipact.models import graph_network
from equipact.train.config import Config


class NetworkConfig(Config):
    model: Literal["egnn", "schnet", "tfn", "radial_field", "gnn"] = "egnn"
    """The graph network."""
    features: PositiveInt = 64
    """Width of each layer."""
    layers: PositiveInt = 4
    """Number of message-passing layers."""
    split_seed: NonNegativeInt = 0
    """Decides the held-out samples and generated data, so that runs of any seed share them."""

    def network(self, **options: Any) -> nn.Module:
        return graph_network(self.model, features=self.features, layers=self.layers, **options)
