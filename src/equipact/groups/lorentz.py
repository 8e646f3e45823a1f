"""The Lorentz group: boosts and rotations of four-vectors (t, x, y, z), with c = 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import numpy as np
from scipy.linalg import block_diag

from equipact.groups.base import Domain, Group, Probe
from equipact.groups.element import Array, Element
from equipact.groups.factor import Factor
from equipact.groups.rotations import SO, random_rotations
from equipact.groups.wording import describe_direction, describe_matrix

# Components grow by e^rapidity, and the cancellation in a Minkowski product by its square.
_RAPIDITIES = (0.01, 2.0)
_AT_REST = 1e-12


@final
@dataclass(frozen=True, repr=False)
class LorentzGroup(Group):
    """SO⁺(1, 3), which keeps t² - x² - y² - z². It has neither parity nor time reversal."""

    kind = "linear"

    @property
    def dim(self) -> int:
        return 4

    def boost(self, rapidity: float, direction: Sequence[float] | Array = (0, 0, 1)) -> Element:
        """The boost that gives a body at rest the velocity tanh(rapidity) along `direction`.

        >>> Lorentz.boost(0.5).describe()
        'boost of rapidity 0.5 along z'
        """
        unit = np.asarray(direction) / np.linalg.norm(direction)
        matrix = block_diag(np.cosh(rapidity), np.eye(3))
        matrix[1:, 1:] += (np.cosh(rapidity) - 1) * np.outer(unit, unit)
        matrix[0, 1:] = matrix[1:, 0] = np.sinh(rapidity) * unit
        return Element(matrix, group=self)

    def probes(self, rng: np.random.Generator, domain: Domain, trials: int) -> list[Probe]:
        rotations = [self._rotation(p.element.matrix) for p in SO(3).probes(rng, domain, trials)]
        boosts = [self.boost(1.0, axis) for axis in np.eye(3)[::-1]]
        sizes = (*_RAPIDITIES, *rng.uniform(*_RAPIDITIES, max(1, trials // 2)))
        boosts += [self.boost(size, rng.normal(size=3)) for size in sizes]
        both = boosts[-1] @ self._rotation(random_rotations(3, 1, rng)[0])
        parts = {Factor("rotation"): rotations, Factor("boost"): boosts, Factor("combined"): [both]}
        return [Probe(factor, g) for factor, elements in parts.items() for g in elements]

    def describe(self, matrix: Array) -> str:
        speed = float(np.linalg.norm(velocity := matrix[1:, 0]))
        if speed < _AT_REST:
            return describe_matrix(matrix[1:, 1:])
        rapidity = float(np.arcsinh(speed))
        rest = self.boost(-rapidity, velocity) @ Element(matrix)
        assert rest.matrix is not None
        boost = f"boost of rapidity {rapidity:.3g} along {describe_direction(velocity / speed)}"
        return ", then ".join(filter(None, (describe_matrix(rest.matrix[1:, 1:]), boost)))

    def __str__(self) -> str:
        return "Lorentz"

    def _rotation(self, matrix: Array | None) -> Element:
        return Element(block_diag(1.0, matrix), group=self)


Lorentz = LorentzGroup()
