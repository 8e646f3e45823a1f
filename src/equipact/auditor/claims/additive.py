"""The energies of fragments that are far apart add up, and their forces stay as they are."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from equipact.auditor.claims.judging import Mismatch, compare, conclude
from equipact.auditor.claims.potential import NotApplicable, Outcome, PotentialUnderTest, Values
from equipact.auditor.claims.structures import Structure
from equipact.contracts.claims import CLAIMS

(FRAGMENTS,) = CLAIMS["additive"]
_REMEDY = (
    "Each atom's energy depends on atoms at any distance, as through a mean or a normalisation "
    "over the whole structure, or there is an offset for each structure. Sum local energies."
)
_SIZES, _STRETCH = (6, 3), 0.1  # fragments that differ, or a mean over both would equal each's
_DISTANCES = (40.0, 160.0)  # Å
_FADES = 2.5  # over these distances even the energy of two charges falls by more, fourfold


def check(potential: PotentialUnderTest) -> Iterator[Outcome]:
    potential.require_three_dimensions()
    potential.require_repeatable()
    if total := potential.layout.shared_total:
        yield NotApplicable(f"Whether {FRAGMENTS}: the {total} cannot be split between them.")
        return
    near = _at_distance(potential, _DISTANCES[0])
    if not any(mismatch.fails for mismatch in near):
        yield conclude(potential, FRAGMENTS, near)
        return
    far = _at_distance(potential, _DISTANCES[1])
    found = [
        replace(late, floor=max(late.floor, early.largest / _FADES))
        for early, late in zip(near, far, strict=True)
    ]
    passed = (
        f"The fragments interact at {_DISTANCES[0]:g} Å, and that fades with distance: at "
        f"{_DISTANCES[1]:g} Å their energy is {far[0].largest:.2g} eV."
    )
    yield conclude(potential, FRAGMENTS, found, passed)


def residuals(potential: PotentialUnderTest, structures: Sequence[Structure]) -> Values:
    *parts, both = structures
    excess = potential.energy(both) - sum(map(potential.energy, parts))
    found = {potential.require_energy(): np.array(excess)}
    if forces := potential.names.get("forces"):
        found[forces] = potential.forces(both) - np.concatenate([*map(potential.forces, parts)])
    return found


def _at_distance(potential: PotentialUnderTest, distance: float) -> list[Mismatch]:
    """Each fragment has the same place and box alone as together, and so the same rounding."""
    whole, species = potential.reference, potential.layout.species[potential.reference.source]
    rarest = int(np.bincount(species)[species].argmin())
    first = whole.cluster(_SIZES[0])
    second = whole.cluster(min(_SIZES[1], len(first) - 1 or 1), rarest)
    # Three atoms are flat. Across x, they lose nothing to the rounding of their large x.
    offsets = second.positions - second.positions.mean(0)
    flat = (1 + _STRETCH) * offsets @ np.linalg.svd(offsets)[2][::-1].T
    corner = np.array([first.positions[:, 0].max() + distance, 1, 1])
    second = replace(second, positions=flat - flat.min(0) + corner)
    side = (first + second).positions.max() + distance
    structures = [part.in_box(side) for part in (first, second, first + second)]
    test = f"two fragments {distance:g} Å apart"
    return compare(potential, structures, residuals(potential, structures), test, _REMEDY)
