"""Finding a jump of the energy or forces along a path, with no knowledge of where it might be.

The most suspect interval is halved, again and again: a jump keeps its size, and anything
continuous fades.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from equipact.auditor.claims.edges import jump_estimates, unexplained_rises
from equipact.auditor.claims.judging import Mismatch
from equipact.auditor.claims.noise import (
    MARGIN,
    deviations,
    is_single_precision,
    scatter,
    storage_error,
)
from equipact.auditor.claims.potential import NotFinite, PotentialUnderTest, Values
from equipact.auditor.claims.structures import Structure
from equipact.auditor.report.records import Curve, Scan
from equipact.groups.element import Array
from equipact.laws.arrays import EPS32, EPS64

_STENCILS = (6, 10)  # points. The longer sees through a steep wall, the shorter past a nearby kink
_SHORT_STENCIL, _CROWDED = 3, 0.02  # a coarser estimate and its weight, for jumps close together
_WIDTHS = {False: 1e-6, True: 2e-5}  # Å: the narrowest interval, in double and single precision
_FADED = 12  # a kink's estimate halves with its interval; that of many jumps stops at one's size
_TRAIL, _MOST_HALVINGS = 3, 32
_STEEP_ULPS = 50  # a steep wall multiplies the rounding of a distance
_AROUND = np.array([-3.7, -2.5, -1.4, -0.5, 0.5, 1.4, 2.5, 3.7])  # in widths, to confirm a jump
_FOLLOWED = 2  # places. The roughest holds the largest jump, so the second is a margin


class PathScan:
    """The energy and forces along `path`, a function of a distance in Å.

    `typical` is a structure like those on the path, with forces, where noise is measured.
    """

    def __init__(
        self,
        potential: PotentialUnderTest,
        path: Callable[[float], Structure],
        typical: Structure,
        fixed_cell: bool = True,
    ) -> None:
        self.potential, self.path, self.typical = potential, path, typical
        self.structures: dict[float, Structure] = {}
        self.settled: list[float] = []
        self.outputs = [potential.require_energy(), *filter(None, [potential.names.get("forces")])]
        self.has_gradient = fixed_cell and "conservative" in potential.verified
        self.single = is_single_precision(potential, typical)
        self.width = _WIDTHS[self.single]
        self.sizes = [potential.size(name, typical) for name in self.outputs]
        self.floors = [
            storage_error(potential, name, typical) + MARGIN * scatter(potential, name, typical)
            for name in self.outputs
        ]

    def sample(self, place: float) -> Array:
        """The energy, followed by every component of the forces."""
        if place not in self.structures:
            self.structures[place] = self.path(place)
        structure = self.structures[place]
        row = np.append(self.potential.energy(structure), self.potential.forces(structure))
        if not np.isfinite(row).all():
            raise NotFinite(f"The energy or forces are not finite at {place:.3f} Å of a scan.")
        return row

    def jumps(self, grid: Iterable[float], budget: int) -> Iterator[tuple[float, list[Mismatch]]]:
        """Each jump's place and size. `budget` calls first refine the grid where it looks rough."""
        for point in grid:
            self.sample(float(point))
        for _ in range(budget):
            score, low, high = self._roughest()
            if not score or high - low <= self.width:
                break
            self.sample((low + high) / 2)
        for _ in range(_FOLLOWED):
            if (place := self._follow()) is None:
                continue
            self.settled.append(place)
            if found := [mismatch for mismatch in self._confirm(place) if mismatch.fails]:
                yield place, found

    def no_jump(self) -> list[Mismatch]:
        """What a scan that found nothing has shown."""
        parts = zip(self.outputs, self.sizes, self.floors, strict=True)
        return [Mismatch(name, np.zeros(1), size, floor, (), "") for name, size, floor in parts]

    def plot(self, title: str, axis: str, marks: list[float], end: float) -> Scan:
        places = sorted(place for place in self.structures if place <= max([end, *marks]))
        rows = np.array([self.sample(place) for place in places])
        forces = np.linalg.norm(rows[:, 1:].reshape(len(rows), -1, 3), axis=2).max(1)
        shown = forces.tolist() if len(self.outputs) > 1 else None
        curve = Curve("", places, (rows[:, 0] - rows[-1, 0]).tolist(), shown)
        return Scan(title, axis, (curve,), tuple(marks))

    def _follow(self) -> float | None:
        """The place on which the roughest interval closes in, unless its roughness fades.

        The search stays within its last few intervals, or among many jumps it would follow none.
        """
        peak, low, high = self._roughest()
        score, trail = peak, deque[tuple[float, float]](maxlen=_TRAIL)
        for _ in range(_MOST_HALVINGS):
            if score <= peak / _FADED:
                return None
            if high - low <= self.width:
                break
            self.sample((low + high) / 2)
            trail.append((low, high))
            within = np.min(trail), np.max(trail)
            score, low, high = self._roughest(within)
            if score <= peak / _FADED:  # the long stencils see nothing among close jumps
                score, low, high = self._roughest(within, crowded=True)
                peak = max(peak, score)
        return (low + high) / 2

    def _roughest(
        self, within: tuple[float, float] = (-np.inf, np.inf), crowded: bool = False
    ) -> tuple[float, float, float]:
        """The score and the ends of the interval that looks most like a jump, within a range."""
        places = np.array(sorted(self.structures))
        inside = (places[:-1] >= within[0]) & (places[1:] <= within[1])
        if crowded:  # the jump may lie next door, even at an end of the scan
            inside = (places[1:] >= within[0]) & (places[:-1] <= within[1])
        scores = np.where(inside, self._scores(places, crowded), -1)
        for place in self.settled:
            scores[np.abs(places[:-1] - place) < 8 * _AROUND[-1] * self.width] = -1
        i = int(scores.argmax())
        return max(float(scores[i]), 0.0), float(places[i]), float(places[i + 1])

    def _scores(self, places: Array, crowded: bool) -> Array:
        """For each interval, the jump that it seems to hold, relative to the output's size."""
        rows = np.array([self.sample(place) for place in places])
        output = np.arange(rows.shape[1]).clip(max=len(self.outputs) - 1)
        varying = np.abs(rows - np.append(rows[-1, 0], 0 * rows[-1, 1:]))
        noise = np.take(self.floors, output) / 4
        noise = noise + _STEEP_ULPS * (EPS32 if self.single else EPS64) * varying
        found = jump_estimates(places, rows, noise, _SHORT_STENCIL)
        if not crowded:
            longer = [jump_estimates(places, rows, noise, stencil) for stencil in _STENCILS]
            found = np.max([_CROWDED * found, *longer], 0)
            found[[0, -1]] = 0
        if self.has_gradient:
            first, last = (self.structures[place] for place in places[[0, -1]])
            velocity = (last.positions - first.positions).flatten() / np.ptp(places)
            slopes = -rows[:, 1:] @ velocity
            work = np.max([unexplained_rises(places, rows[:, 0], slopes, n) for n in _STENCILS], 0)
            found[:, 0] = np.maximum(found[:, 0], work - noise[1:, 0] - noise[:-1, 0])
        return np.asarray((found / np.take(self.sizes, output).clip(EPS64)).max(1))

    def _confirm(self, place: float) -> Iterator[Mismatch]:
        """A jump stands far out from the steps just beside it. Rounding and a cusp do not."""
        places = place + 2 * self.width * _AROUND
        rows, middle = np.array([self.sample(float(at)) for at in places]), len(places) // 2
        sides = [self.structures[float(at)] for at in places[middle - 1 : middle + 1]]
        found = across(self.potential, sides)
        for name, size, floor, part in zip(
            self.outputs, self.sizes, self.floors, (rows[:, :1], rows[:, 1:]), strict=False
        ):
            steps = deviations(places, part)
            floor = max(floor, MARGIN / 2 * np.delete(steps, middle - 1).max())
            if steps[middle - 1] > floor + storage_error(self.potential, name, sides[0]):
                yield Mismatch(name, found[name], size, floor, sides, "", kind="jump")


def across(potential: PotentialUnderTest, sides: Iterable[Structure]) -> Values:
    """The change of the energy and forces from one side of a jump to the other."""
    before, after = sides
    found = {
        potential.require_energy(): np.array(potential.energy(after) - potential.energy(before))
    }
    if forces := potential.names.get("forces"):
        found[forces] = potential.forces(after) - potential.forces(before)
    return found
