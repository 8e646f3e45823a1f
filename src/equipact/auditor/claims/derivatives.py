"""Whether a reported derivative is the energy's: the rise along a path against its integral."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from equipact.auditor.claims.judging import Mismatch
from equipact.auditor.claims.noise import MARGIN, scatter, storage_error
from equipact.auditor.claims.potential import UNUSABLE, NotFinite, PotentialUnderTest
from equipact.auditor.claims.structures import Structure

Line = Callable[[float], Structure]
"""Structures along a straight path. From 0 to 1 no atom moves by more than about one length."""


@dataclass(frozen=True)
class Derivative:
    """A kind of derivative, on a path from one structure to another.

    Attributes:
        slope: The reported dE/ds at a structure, where s runs from 0 to 1 between the two ends.
        extent: What an energy is divided by to give the derivative: a length, or a volume.
    """

    slope: Callable[[PotentialUnderTest, Structure, Structure, Structure], float]
    extent: Callable[[Structure, Structure], float]


_SHORTEST, _LONGEST = 1e-5, 0.3  # half of a path; rounding spoils short ones, truncation long ones
_COARSE = 2e-3  # a relative floor above this is worth the two calls of a higher order
# (centre, half length) in units of the first half length. A jump lies on few of these paths.
_OTHER_PATHS = ((3, 1), (-3, 1), (6, 1 / 4), (-6, 1 / 16), (7, 1 / 256), (0, 30), (0, 1000))


@dataclass(frozen=True)
class DerivativeTest:
    """Tests `output` around `centre`. `slack` is a relative error that is never a fault."""

    potential: PotentialUnderTest
    centre: Structure
    output: str
    size: float
    derivative: Derivative
    slack: float

    def along(self, line: Line, test: str, remedy: str) -> Mismatch:
        """The mismatch on the most telling path. A failure has to show on every path.

        A jump in the energy, as at a hard cutoff, spoils only the paths that cross it, and is
        left to the claim `smooth`. A coarsely rounded part of the energy spoils only short ones.
        """
        noise = self._energy_noise() / (self.size * self.derivative.extent(line(-0.5), line(0.5)))
        half = float(np.clip(noise ** (1 / 3) / 4, _SHORTEST, _LONGEST))
        coarse = noise / (2 * half) > _COARSE
        half = min(noise ** (1 / 5) / 2, _LONGEST) if coarse else half
        worst = self._on_path(line, 0.0, half, coarse)
        for centre, share in _OTHER_PATHS if worst.fails else ():
            if (abs(centre) + share) * half > 2 * _LONGEST:
                centre, share = np.sign(centre) * _LONGEST / 2 / half, min(share, _LONGEST / half)
            other = self._on_path(line, centre * half, share * half, coarse or share > 1)
            if not other.fails and other.floor < worst.largest:
                return replace(other, test=test)
            if other.fails and other.largest < worst.largest / 2:
                worst = other
        return replace(worst, test=test, remedy=remedy)

    def _on_path(self, line: Line, centre: float, half: float, five_points: bool) -> Mismatch:
        places = centre + half * np.linspace(-1, 1, 5 if five_points else 3)
        path = [line(place) if place else self.centre for place in places]
        error, truncation = integration_error(self.potential, path, self.derivative)
        if not np.isfinite(error):
            raise NotFinite(UNUSABLE)
        own = storage_error(self.potential, self.output, self.centre)
        own += MARGIN / 2 * scatter(self.potential, self.output, self.centre)
        floor = self._energy_noise() / self.derivative.extent(path[0], path[-1])
        floor += truncation + own + self.slack * self.size
        return Mismatch(self.output, np.array(error), self.size, floor, path, "")

    def _energy_noise(self) -> float:
        """With half the usual margins, since a failure is confirmed on other paths."""
        name = self.potential.require_energy()
        stored = storage_error(self.potential, name, self.centre)
        entries = self.potential.values(self.centre)[name].size
        measured = MARGIN * scatter(self.potential, name, self.centre)
        return float(max(stored, measured) * entries**0.5 / 2)


def integration_error(
    potential: PotentialUnderTest, path: Sequence[Structure], derivative: Derivative
) -> tuple[float, float]:
    """The energy's rise minus the integral of its reported slope, by Simpson's rule on three or
    five structures, and a bound on that rule's own error. Both are in the derivative's units."""
    slope = np.array([derivative.slope(potential, at, path[0], path[-1]) for at in path])
    extent = derivative.extent(path[0], path[-1])
    simpson = (slope[0] + 4 * slope[len(path) // 2] + slope[-1]) / 6
    if len(path) == 3:
        integral, truncation = simpson, 3 * abs(simpson - slope[1])
    else:
        finer = slope @ [1, 4, 2, 4, 1] / 12
        integral, truncation = finer + (finer - simpson) / 15, abs(finer - simpson)
    rise = potential.energy(path[-1]) - potential.energy(path[0])
    return float(rise - integral) / extent, float(truncation) / extent
