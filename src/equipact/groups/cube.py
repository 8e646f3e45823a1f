"""The symmetries of the cube, which are those of a grid of voxels."""

import itertools
from dataclasses import dataclass
from functools import cache
from typing import final

import numpy as np

from equipact.errors import ContractError
from equipact.groups.base import Domain, Group, Probe
from equipact.groups.element import Array, Element
from equipact.groups.rotations import finite_probes


@final
@dataclass(frozen=True, repr=False)
class Cube(Group):
    """The 24 rotations of the cube, or with reflections its 48 symmetries (the octahedral groups).

    An `image` is then a volume, (..., C, D, H, W). The elements are the rotations, then each of
    them times the reflection that reverses x.

    >>> len(Cube(48).elements())
    48
    """

    order: int
    kind = "linear"

    def __post_init__(self) -> None:
        if not isinstance(self.order, int) or self.order not in (24, 48):
            raise ContractError(
                f"Write Cube(24) for rotations, or Cube(48) with reflections; got {self.order!r}."
            )

    @property
    def dim(self) -> int:
        return 3

    @property
    def is_finite(self) -> bool:
        return True

    @property
    def mirrors(self) -> bool:
        return self.order == 48

    def elements(self) -> tuple[Element, ...]:
        return _elements(self)

    def generators(self) -> list[Array]:
        about_z, cycle = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]]), np.roll(np.eye(3), 1, 0)
        return [about_z, cycle, *[_REVERSE_X] * self.mirrors]

    def probes(self, rng: np.random.Generator, domain: Domain, trials: int) -> list[Probe]:
        return finite_probes(self.elements(), rng, trials)

    def __str__(self) -> str:
        return f"Cube({self.order})"


_REVERSE_X = np.diag([-1.0, 1.0, 1.0])


@cache
def _elements(cube: Cube) -> tuple[Element, ...]:
    # Stored weights of regular fields depend on this order.
    orders, signs = itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)
    every = (
        np.eye(3)[list(order)] * sign + 0.0 for order, sign in itertools.product(orders, signs)
    )
    matrices = [matrix for matrix in every if np.linalg.det(matrix) > 0]
    matrices += [matrix @ _REVERSE_X for matrix in matrices] * cube.mirrors
    return tuple(Element(matrix, group=cube) for matrix in matrices)
