"""Uniform draws from the rotations and mirrors of a group, many at a time."""

from dataclasses import dataclass

import numpy as np

from equipact.datacheck.samples.dataset import Samples
from equipact.groups import Group, Orthogonal, Polygon, generated, product
from equipact.groups.element import Array
from equipact.groups.rotations import plane_of
from equipact.laws import Image
from equipact.laws.rep import matrix_of


@dataclass(frozen=True)
class HaarSampler:
    """A compact group of matrices: `listed` (elements, d, d) if finite, else `continuous`.

    It is `partial` if images left out some elements of the contract's group.
    """

    listed: Array | None = None
    continuous: Orthogonal | None = None
    partial: bool = False

    @classmethod
    def of(cls, samples: Samples) -> "HaarSampler | None":
        """Return the elements that move these samples exactly, if they can be drawn uniformly."""
        linear = samples.group.linear
        images = [c for c in (*samples.inputs, *samples.targets) if isinstance(c.law.bare, Image)]
        if linear is None or not (images or linear.is_finite):
            return cls(continuous=linear) if isinstance(linear, Orthogonal) else None
        elements = product(map(_finite_part, linear.factors)).elements()
        sides = {value.shape[-(linear.dim or 2) :][::-1] for c in images for value in c.values}
        kept = [
            matrix_of(g)
            for g in elements
            if all(g.on_grid and np.allclose(np.abs(matrix_of(g)) @ side, side) for side in sides)
        ]
        return cls(np.array(kept), partial=not linear.is_finite or len(kept) < len(elements))

    @property
    def mirror(self) -> Array | None:
        """One element that reverses handedness, if there is any."""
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
        if self.listed is not None:
            return rng.choice(self.listed[np.linalg.det(self.listed) > 0], count)
        assert self.continuous is not None
        q, r = np.linalg.qr(rng.normal(size=(count, self.continuous.n, self.continuous.n)))
        q = q * np.sign(np.diagonal(r, axis1=1, axis2=2))[:, None]
        q[..., 0] *= np.sign(np.linalg.det(q))[:, None]
        return self.embed(q)

    def mirrors(self, flipped: Array) -> Array:
        """Return the mirror where `flipped`, and elsewhere the identity."""
        mirror = self.mirror
        assert mirror is not None
        return np.where(flipped[:, None, None], mirror, np.eye(len(mirror)))

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        turned = self.rotations(count, rng)
        return turned if self.mirror is None else turned @ self.mirrors(rng.random(count) < 0.5)

    @property
    def plane(self) -> Array:
        """Columns that span the space which a continuous group sampler."""
        assert self.continuous is not None
        axis = self.continuous.axis
        return np.eye(self.continuous.n) if axis is None else plane_of(axis)

    def embed(self, matrices: Array) -> Array:
        plane = self.plane
        return np.asarray(plane @ matrices @ plane.T + np.eye(len(plane)) - plane @ plane.T)


def _finite_part(linear: Group) -> Group:
    """A finite group itself, and of a continuous one the elements that swap and flip axes."""
    if not isinstance(linear, Orthogonal):
        return linear if linear.is_finite else generated(np.eye(linear.dim or 2))
    if linear.n == 2:
        return Polygon(4, linear.mirrors, linear.axis)
    identity = np.eye(linear.n)
    quarter = identity[[1, 0, *range(2, linear.n)]] * np.r_[-1, np.ones(linear.n - 1)]
    cycle = np.roll(identity, 1, 0)
    return generated(quarter, cycle, *[-identity] * linear.mirrors)
