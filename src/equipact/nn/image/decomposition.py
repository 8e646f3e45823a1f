"""Names for representations that are known only as matrices."""

from collections.abc import Iterator

import numpy as np

from equipact.groups import C, D, Polygon
from equipact.laws import Rep, irrep, pseudoscalar, quotient, regular, scalar
from equipact.laws.intertwiners import commuting_maps, matrices

Pieces = list[tuple[Rep, np.ndarray]]
"""Kinds of field, each with the orthonormal rows (size, d) that read one such field."""


def into_orbits(group: Polygon, stack: np.ndarray) -> Pieces:
    """Split permutation matrices (order, d, d) into scalar, regular and quotient fields."""
    destination = stack.argmax(axis=1)
    pieces = []
    for first in np.unique(destination.min(axis=0)):
        orbit = np.unique(destination[:, first])
        pieces.append(_name_orbit(group, destination, orbit))
    return pieces


def _name_orbit(
    group: Polygon, destination: np.ndarray, orbit: np.ndarray
) -> tuple[Rep, np.ndarray]:
    for kind in _transitive_kinds(group):
        if kind.size(group) != len(orbit):
            continue
        reached = matrices(group, kind)[:, :, 0].argmax(axis=1)
        for origin in orbit:
            rows = np.zeros((len(orbit), destination.shape[1]))
            rows[reached, destination[:, origin]] = 1
            if rows.sum() == len(orbit):  # The two have the same stabiliser.
                return kind, rows
    raise AssertionError("Every orbit is a quotient by one of the subgroups.")


def _transitive_kinds(group: Polygon) -> Iterator[Rep]:
    yield from (scalar, regular)
    for order in range(1, group.order + 1):
        if group.order % order == 0:
            yield quotient(C(order))
            if group.mirrors:
                yield from (quotient(D(order)), quotient(D(order), mirror=1))


def into_irreps(group: Polygon, stack: np.ndarray) -> Pieces:
    """Split orthogonal matrices (order, d, d) into irreducible fields."""
    pieces = []
    remaining = np.eye(stack.shape[1])
    for kind in _irreducible_kinds(group):
        for reader in commuting_maps(stack, matrices(group, kind)):
            rows = reader @ remaining
            length = np.linalg.norm(rows[0])
            if length > 1e-6:
                rows = rows / length
                pieces.append((kind, rows))
                remaining = remaining - rows.T @ rows
    return pieces


def _irreducible_kinds(group: Polygon) -> Iterator[Rep]:
    yield scalar
    if group.mirrors:
        yield pseudoscalar
    for frequency in range(1, group.order // 2 + 1):
        yield irrep(frequency)
        if group.mirrors and 2 * frequency == group.order:
            yield irrep(frequency, parity=-1)
