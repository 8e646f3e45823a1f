"""The settings that the recipes on graph networks share."""

from typing import TYPE_CHECKING, Any, Literal

from pydantic import PositiveInt, ValidationInfo, field_validator

from equipact.train.config import SplitConfig

if TYPE_CHECKING:
    from equipact.models import GraphNetwork

MAX_FULL_GRAPH = 2000  # nodes, where every pair is an edge
STRUCTURE_SUFFIXES = (".xyz", ".extxyz", ".csv")
MAX_GENERATED = 1_000_000  # samples that a recipe makes up in memory


class NetworkConfig(SplitConfig):
    model: Literal["egnn", "schnet", "tfn", "many_body", "radial_field", "gnn"] = "egnn"
    """The graph network."""
    features: PositiveInt = 64
    """Width of each layer."""
    layers: PositiveInt = 4
    """Number of message-passing layers."""

    @field_validator("features", "layers")
    @classmethod
    def _within_limit(cls, value: int, info: ValidationInfo) -> int:
        if value > (limit := {"features": 2048, "layers": 64}[str(info.field_name)]):
            raise ValueError(f"the limit is {limit}")
        return value

    def network(self, **options: Any) -> "GraphNetwork[Any]":
        from equipact.models import graph_network

        return graph_network(self.model, features=self.features, layers=self.layers, **options)
