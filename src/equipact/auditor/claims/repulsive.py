"""A pair's energy keeps rising as it is pressed from its minimum to 0.2 Å."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from equipact.auditor.claims.judging import Mismatch, compare, conclude
from equipact.auditor.claims.noise import storage_error
from equipact.auditor.claims.pairs import Pair, apart, new_pairs, pair_name
from equipact.auditor.claims.potential import Outcome, PotentialUnderTest, Values
from equipact.auditor.claims.structures import Structure
from equipact.auditor.report.records import Curve, Scan
from equipact.contracts.claims import CLAIMS

(RISING,) = CLAIMS["repulsive"]
_REMEDY = (
    "Atoms that come this close in a hot or badly started run will collapse onto each other. "
    "Add a repulsive core, such as ZBL's, or train on close pairs."
)
_CLOSEST, _OUTERMOST = 0.2, 3.2  # Å; the second lies beyond the minimum of most bonded pairs
_BEYOND_A_BOND = 1.3
_CALLS, _FEWEST, _MOST = 90, 8, 30  # for all pairs together, and the limits for one
_CORE, _WIDEST_CORE = 0.7, 1.5  # in bonds and in Å: a deeper minimum within it is a hole
_TIGHTEST_BOND = 0.5  # Å; a minimum within it is no bond
_PRESS = 0.01  # Å further in, where the force points inwards between two samples
_LEAST_SLOPE = 1e-3  # eV/Å; a core that is flat falls short by this


def check(potential: PotentialUnderTest) -> Iterator[Outcome]:
    potential.require_three_dimensions()
    potential.require_repeatable()
    pairs, left_out = new_pairs(potential, "repulsive")
    yield from left_out
    if not pairs:
        return
    points = int(np.clip(_CALLS // len(pairs), _FEWEST, _MOST))
    scans = [_PairScan(potential, pair, points) for pair in pairs]
    found = [scan.worst_fall() for scan in scans]
    order = np.argsort([-fall.largest * fall.fails for fall in found], kind="stable")
    claim = conclude(potential, RISING, [found[place] for place in order])
    if len(failing := [scans[place].name for place in order if found[place].fails]) > 1:
        claim = replace(claim, detail=f"{claim.detail} It falls for {', '.join(failing)}.")
    marks = tuple(map(_distance, found[order[0]].structures)) if failing else ()
    curves = tuple(scans[place].curve() for place in order)
    yield replace(claim, scans=(Scan("Lone pairs, pressed", "distance (Å)", curves, marks),))


def residuals(potential: PotentialUnderTest, structures: Sequence[Structure]) -> Values:
    """By how much the energy fails to rise from the first structure to the second."""
    outer, inner = structures
    least = _LEAST_SLOPE * (_distance(outer) - _distance(inner))
    shortfall = potential.energy(outer) + least - potential.energy(inner)
    return {potential.require_energy(): np.array(max(shortfall, 0.0))}


class _PairScan:
    def __init__(self, potential: PotentialUnderTest, pair: Pair, points: int) -> None:
        self.potential, self.pair, self.name = potential, pair, pair_name(potential, pair)
        nearest = potential.example.nearest
        bonds = [nearest[potential.layout.species == atom].min() for atom in pair]
        bond = min(float(np.mean(bonds)), 2 * potential.bond)
        self.core = min(_CORE * bond, _WIDEST_CORE)
        roots = np.linspace(max(_OUTERMOST, _BEYOND_A_BOND * bond) ** 0.5, _CLOSEST**0.5, points)
        self.structures = [apart(potential, [pair], root**2) for root in roots]  # inwards

    def worst_fall(self) -> Mismatch:
        """The largest fall within the minimum, or else a flat stretch, or else no error."""
        potential, inner = self.potential, self._within_the_minimum()
        energies = np.array([potential.energy(structure) for structure in inner])
        falls = np.maximum.accumulate(energies) - energies.clip(max=np.finfo(float).max)
        end = int(np.where(np.isfinite(falls) | (energies < 0), falls, 0).argmax())
        candidates = [(inner[int(energies[: end + 1].argmax())], inner[end])] if end else []
        candidates += [
            (structure, apart(potential, [self.pair], _distance(structure) - _PRESS))
            for structure in inner[1:-1]
            if self._push(structure) < 0
        ][:2]
        for pair in candidates:
            if (fall := self._mismatch(pair, "fall")).fails:
                return fall
        name, last = potential.require_energy(), inner[-2:]
        # Coarse rounding can make a gentle rise look flat, but it leaves the force as it is.
        if energies[-1] == energies[-2] < np.inf and not self._push(last[-1]):
            return replace(self._mismatch(last, "missing rise"), floor=0.0)
        size = float(np.ptp(energies[np.isfinite(energies)]))
        return Mismatch(name, np.zeros(1), size, storage_error(potential, name, inner[0]), (), "")

    def curve(self) -> Curve:
        energies = np.array([self.potential.energy(structure) for structure in self.structures])
        shown = np.isfinite(energies)
        distances = np.array([*map(_distance, self.structures)])[shown]
        return Curve(self.name, distances.tolist(), (energies - energies[0])[shown].tolist())

    def _within_the_minimum(self) -> list[Structure]:
        """From the lowest point outside the core, and further in while the energy still falls."""
        distances = np.array([*map(_distance, self.structures)])
        energies = np.array([*map(self.potential.energy, self.structures)])
        outside = np.where(distances >= self.core, energies, np.inf)
        lowest = bottom = int(np.flatnonzero(outside == outside.min())[-1])
        while bottom + 1 < len(energies) and energies[bottom + 1] < energies[bottom]:
            bottom += 1
        return self.structures[lowest if distances[bottom] < _TIGHTEST_BOND else bottom :]

    def _push(self, structure: Structure) -> float:
        """The force that drives the two apart."""
        forces = self.potential.forces(structure)
        return float(forces[1, 0] - forces[0, 0]) / 2

    def _mismatch(self, pair: Sequence[Structure], kind: str) -> Mismatch:
        start, end = map(_distance, pair)
        test = f"{self.name} pressed from {start:.2f} to {end:.2f} Å"
        fall = self.potential.energy(pair[0]) - self.potential.energy(pair[1])
        name = self.potential.require_energy()
        (found,) = compare(self.potential, pair, {name: np.array(max(fall, 0))}, test, _REMEDY)
        shortfall = residuals(self.potential, pair)[name]
        size = max(
            found.size,
            abs(self.potential.energy(pair[0]) - self.potential.energy(self.structures[0])),
        )
        return replace(
            found,
            residual=shortfall if fall > found.floor or not fall else 0 * shortfall,
            size=size,
            kind=kind,
        )


def _distance(pair: Structure) -> float:
    return float(np.linalg.norm(pair.positions[1] - pair.positions[0]))
