"""The keyword arguments of the graph networks."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from equipact.errors import InputError
from equipact.models.graph.pooling import POOLS
from equipact.utils.arguments import check_counts, check_positive, choice, whole_number

Network = TypeVar("Network", bound=type[Any])


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments that every network takes. docs/graph-networks.md describes them."""

    outputs: Mapping[str, Any] | None = None
    features: int = 64
    layers: int = 4
    dim: int = 3
    species: int | None = None
    node_features: int = 0
    edge_features: int = 0
    velocities: bool = False
    cutoff: float | None = None
    neighbours: int | None = None
    radial: int | None = None
    sum_divisor: float = 1.0
    pool: str = "sum"

    def __post_init__(self) -> None:
        sizes = ("features", "layers", "dim", "neighbours", "radial")
        check_counts(**{name: getattr(self, name) for name in sizes})
        check_positive(cutoff=self.cutoff, sum_divisor=self.sum_divisor)
        for name in ("species", "node_features", "edge_features"):
            whole_number(name, getattr(self, name) or 0, 0)
        choice("pool", self.pool, POOLS)
        if self.outputs is not None and not (isinstance(self.outputs, Mapping) and self.outputs):
            raise InputError(
                f"outputs maps names to laws, as in {{'energy': 'scalar'}}; got {self.outputs!r}."
            )


@dataclass(frozen=True, kw_only=True)
class EGNNOptions(Options):
    gate: bool = False
    update_coordinates: bool | None = None


@dataclass(frozen=True, kw_only=True)
class TensorFieldOptions(Options):
    max_order: int = 2
    pseudo: bool = False


@dataclass(frozen=True, kw_only=True)
class ManyBodyOptions(Options):
    features: int = 32
    layers: int = 2
    max_order: int = 3


@dataclass(frozen=True, kw_only=True)
class GNNOptions(Options):
    gate: bool = False
    coordinates: bool = True


def shows_options(network: Network) -> Network:
    """Make `help` and `inspect.signature` list a network's options in place of `**options`."""
    build = network.__init__

    def __init__(self: Any, **options: Any) -> None:
        build(self, **options)

    __init__.__signature__ = inspect.signature(network.options_type.__init__)  # type: ignore[attr-defined]
    network.__init__ = __init__
    return network
