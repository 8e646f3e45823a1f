"""Permutations of a named axis."""

import itertools
from dataclasses import dataclass
from typing import final

import numpy as np

from equipact.errors import ContractError
from equipact.groups.base import Domain, Group, Probe
from equipact.groups.element import Array, Element

_EXHAUSTIVE = 4  # up to this many items, every order is tried


def axis_name(name: object) -> str:
    """Return the name if it can name an axis."""
    if isinstance(name, str) and name.isidentifier() and name not in ("_", "xyz"):
        return name
    raise ContractError(f"An axis needs a plain name such as atom or node, got {name!r}.")


@final
@dataclass(frozen=True, repr=False)
class S(Group):
    """Permutations of every axis with this name, within each graph of a batch."""

    axis: str
    kind = "permutation"

    def __post_init__(self) -> None:
        axis_name(self.axis)

    @property
    def permuted_axes(self) -> tuple[str, ...]:
        return (self.axis,)

    def probes(self, rng: np.random.Generator, domain: Domain, trials: int) -> list[Probe]:
        graphs = domain.graphs.get(self.axis, np.zeros(0, dtype=int))
        return [
            Probe(self.label, Element(permutations={self.axis: p}, group=self))
            for p in _orders(graphs, rng, trials)
        ]

    def __str__(self) -> str:
        return f"S({self.axis})"


def _orders(graphs: Array, rng: np.random.Generator, trials: int) -> list[Array]:
    places = np.arange(len(graphs))
    if len(graphs) <= _EXHAUSTIVE:
        every = (np.array(order, dtype=int) for order in itertools.permutations(places))
        legal = [order for order in every if (graphs[order] == graphs).all()]
        return sorted(legal[1:], key=lambda order: int((order != places).sum())) or legal
    slots = np.argsort(graphs, kind="stable")

    def sorted_within_graphs(keys: Array) -> Array:
        order = np.empty_like(places)
        order[slots] = np.lexsort((keys, graphs))
        return order

    # A swap and a cycle generate all permutations.
    swap = places.copy()
    for first in np.flatnonzero(np.diff(graphs[slots]) == 0)[:1]:
        swap[slots[[first, first + 1]]] = slots[[first + 1, first]]
    leaders = np.isin(places, np.unique(graphs, return_index=True)[1])
    keys = [-places, leaders, *rng.random((max(1, trials // 2), len(graphs)))]
    return [swap, *map(sorted_within_graphs, keys)]
