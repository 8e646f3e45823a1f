"""Haar-distributed rotations and reflections, many at a time."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from equipact.groups.base import Group, product
from equipact.groups.element import Array, matrix_of
from equipact.groups.generated import generated
from equipact.groups.lorentz import Lorentz
from equipact.groups.rotations import Orthogonal, Polygon, plane_of, random_rotations


@dataclass(frozen=True)
class HaarSampler:
    """A compact group of matrices: `listed` (elements, d, d) if finite, else `continuous`.

    It is `partial` if some elements of the group are left out: those that images cannot follow,
    or the boosts of `Lorentz`, whose rotations act after `fixed_axes` = 1 axis of time.

    >>> HaarSampler.of(Orthogonal(3, True)).draw(5, np.random.default_rng(0)).shape
    (5, 3, 3)
    """

    listed: Array | None = None
    continuous: Orthogonal | None = None
    partial: bool = False
    fixed_axes: int = 0

    @classmethod
    def of(cls, group: Group, canvases: Collection[tuple[int, ...]] = ()) -> "HaarSampler | None":
        """The group's matrices, or None if it has none with a uniform distribution.

        Given the (width, height, ...) of images, only the elements that map each grid to itself.
        """
        linear = group.linear
        if linear == Lorentz:
            return cls(continuous=Orthogonal(3, False), partial=True, fixed_axes=1)
        if linear is None or not (canvases or linear.is_finite):
            return cls(continuous=linear) if isinstance(linear, Orthogonal) else None
        elements = product(map(_finite_part, linear.factors)).elements()
        kept = [
            matrix_of(g)
            for g in elements
            if all(g.on_grid and np.allclose(abs(matrix_of(g)) @ side, side) for side in canvases)
        ]
        return cls(np.array(kept), partial=not linear.is_finite or len(kept) < len(elements))

    @property
    def mirror(self) -> Array | None:
        """One reflection, if there is any."""
        if self.listed is not None:
            return next((m for m in self.listed if np.linalg.det(m) < 0), None)
        assert self.continuous is not None
        flip = np.diag([1.0] * (self.continuous.n - 1) + [-1.0])
        return self.embed(flip) if self.continuous.mirrors else None

    @property
    def has_rotations(self) -> bool:
        if self.listed is not None:
            return int((np.linalg.det(self.listed) > 0).sum()) > 1
        return self.continuous is not None and self.continuous.n > 1

    def rotations(self, count: int, rng: np.random.Generator) -> Array:
        if self.continuous is not None:
            return self.embed(random_rotations(self.continuous.n, count, rng))
        assert self.listed is not None
        return rng.choice(self.listed[np.linalg.det(self.listed) > 0], count)

    def mirrors(self, flipped: Array) -> Array:
        """The reflection where `flipped`, and elsewhere the identity."""
        mirror = self.mirror
        assert mirror is not None
        return np.where(flipped[:, None, None], mirror, np.eye(len(mirror)))

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        turned = self.rotations(count, rng)
        return turned if self.mirror is None else turned @ self.mirrors(rng.random(count) < 0.5)

    @property
    def plane(self) -> Array:
        """Columns that span the space which a continuous group rotates."""
        assert self.continuous is not None
        axis, whole = self.continuous.axis, np.eye(self.fixed_axes + self.continuous.n)
        return whole[:, self.fixed_axes :] if axis is None else plane_of(axis)

    def embed(self, matrices: Array) -> Array:
        """Matrices on `plane`, as matrices on the whole space."""
        plane = self.plane
        return np.asarray(plane @ matrices @ plane.T + (np.eye(len(plane)) - plane @ plane.T))


def _finite_part(linear: Group) -> Group:
    """A finite group itself, and of a continuous one the elements that swap and flip axes."""
    if not isinstance(linear, Orthogonal):
        return linear if linear.is_finite else generated(np.eye(linear.dim or 2))
    if linear.n == 1:
        return generated([[-1 if linear.mirrors else 1]])
    if linear.n == 2:
        return Polygon(4, linear.mirrors, linear.axis)
    identity = np.eye(linear.n)
    quarter = identity[[1, 0, *range(2, linear.n)]] * np.r_[-1, np.ones(linear.n - 1)]
    cycle = np.roll(identity, 1, 0)
    return generated(quarter, cycle, *[-identity] * linear.mirrors)
