"""Arrangements of an example's atoms, on which the physical claims are tested."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.spatial import KDTree

from equipact.groups.element import Array

_IMAGES = 2  # cells each way, which finds the neighbours in all but very skewed cells
_CONTACT = 0.8  # of an atom's distance to its nearest neighbour: how close a cut may bring another


@dataclass(frozen=True, eq=False)
class Structure:
    """Atom i is a copy of the example's atom `source[i]`, with its species and other fields.

    Attributes:
        positions: (atoms, dimensions).
        source: (atoms,).
        cell: Lattice vectors as rows, or None where the example has no single cell.
        pbc: Whether each lattice vector is periodic.
    """

    positions: Array
    source: Array
    cell: Array | None
    pbc: Array

    def __len__(self) -> int:
        return len(self.positions)

    def __add__(self, other: Structure) -> Structure:
        """The atoms of both, in the cell of the first."""
        positions = np.concatenate([self.positions, other.positions])
        return replace(self, positions=positions, source=np.append(self.source, other.source))

    def select(self, atoms: Array | list[int]) -> Structure:
        return replace(self, positions=self.positions[atoms], source=self.source[atoms])

    def displaced(self, shift: Array) -> Structure:
        return replace(self, positions=self.positions + shift)

    def strained(self, strain: Array) -> Structure:
        """The atoms and the cell, deformed by `1 + strain`."""
        cell = None if self.cell is None else self.cell + self.cell @ strain
        return replace(self, positions=self.positions + self.positions @ strain, cell=cell)

    def doubled(self) -> Structure:
        """Twice the cell, along its shortest periodic vector."""
        assert self.cell is not None
        axis = int(np.where(self.pbc, np.linalg.norm(self.cell, axis=1), np.inf).argmin())
        cell = self.cell.copy()
        cell[axis] *= 2
        return replace(self + self.displaced(self.cell[axis]), cell=cell)

    def in_box(self, sides: Array | float) -> Structure:
        """In a rectangular cell, along the directions that have a lattice vector at all."""
        if self.cell is None:
            return self
        return replace(self, cell=np.diag(sides * self.cell.any(1).astype(float)))

    @property
    def volume(self) -> float:
        return 0.0 if self.cell is None else float(abs(np.linalg.det(self.cell)))

    @property
    def lattice(self) -> Array:
        """The periodic vectors alone."""
        return self.positions[:0] if self.cell is None else self.cell[self.pbc]

    @cached_property
    def nearest(self) -> Array:
        """Each atom's distance to its nearest neighbour, infinite where it has none."""
        points = self._with_images().positions
        return np.asarray(KDTree(points).query(points[: len(self)], k=2)[0][:, 1])

    def cluster(self, size: int, centre: int = 0) -> Structure:
        """The atoms nearest to one, images included, with every coordinate from 1 upwards."""
        every = self._with_images()
        distances = np.linalg.norm(every.positions - every.positions[centre], axis=1)
        chosen = every.select(distances.argsort(kind="stable")[:size])
        return chosen.displaced(1 - chosen.positions.min(0))

    def corner(self, size: int) -> Structure:
        """A whole fraction of the cell with about `size` atoms, as a periodic cell of its own.

        An atom is left out where the new boundaries would bring it too close to another.
        """
        assert self.cell is not None
        bond = float(np.median(self.nearest))
        heights = 1 / np.linalg.norm(np.linalg.pinv(self.lattice), axis=0)
        parts = np.ones(len(heights))
        while len(self) > size * parts.prod() and (heights / (parts + 1)).max() > bond:
            parts[(heights / (parts + 1)).argmax()] += 1
        # The cut runs between a crystal's planes of atoms, and not through one.
        fractions = (self.positions - self.positions[0]) @ np.linalg.pinv(self.lattice)
        fractions += bond / 3 / heights
        wrapped = self.displaced(-np.floor(fractions) @ self.lattice)
        cell = self.cell.copy()
        cell[self.pbc] /= parts[:, None]
        kept: list[int] = []
        for atom in np.flatnonzero((fractions % 1 < 1 / parts).all(1))[: 2 * size]:
            trial = replace(wrapped.select([*kept, atom]), cell=cell)
            if (trial.nearest > _CONTACT * self.nearest[[*kept, atom]]).all():
                kept.append(atom)
        return replace(wrapped.select(kept), cell=cell)

    def _with_images(self) -> Structure:
        """The atoms wrapped into the cell, followed by their images around it."""
        lattice = self.lattice
        if not len(lattice):
            return self
        wrapped = self.positions - np.floor(self.positions @ np.linalg.pinv(lattice)) @ lattice
        steps = sorted(range(-_IMAGES, _IMAGES + 1), key=abs)
        shifts = np.array(list(itertools.product(steps, repeat=len(lattice)))) @ lattice
        positions = (shifts[:, None] + wrapped).reshape(-1, wrapped.shape[1])
        return replace(self, positions=positions, source=np.tile(self.source, len(shifts)))


def random_displacement(structure: Structure, rng: np.random.Generator) -> Array:
    """A displacement of every atom, the longest of which is 1."""
    return with_longest_one(rng.standard_normal(structure.positions.shape))


def with_longest_one(vectors: Array) -> Array:
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=1).max() or 1.0))


def random_strain(dim: int, rng: np.random.Generator) -> Array:
    """A symmetric matrix of norm 1."""
    matrix = rng.standard_normal((dim, dim))
    return np.asarray((matrix + matrix.T) / np.linalg.norm(matrix + matrix.T))
