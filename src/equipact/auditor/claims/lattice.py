"""The same lattice in another basis, and any cell along a direction that is not periodic."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from equipact.auditor.claims.judging import (
    Mismatch,
    compare,
    conclude,
    differences,
    list_uncompared,
)
from equipact.auditor.claims.potential import NotApplicable, Outcome, PotentialUnderTest, Values
from equipact.auditor.claims.structures import Structure
from equipact.contracts.claims import CLAIMS
from equipact.groups.element import Array

BASIS, OPEN_CELL = CLAIMS["lattice"]
_SKEW = 3  # beyond a search of the nearest one or two images
_LONGER = 3
_HANDEDNESS = "The result depends on the cell's handedness."
_SIGNED_VOLUME = (
    "The stress changes sign with the cell's handedness: its volume is a signed determinant. "
    "Take the absolute value."
)
_HEIGHTS = "Count the images to search from the cell's heights, or reduce the cell first."
_OPEN = "Search no images along a direction that is not periodic, and divide by the whole volume."


def check(potential: PotentialUnderTest) -> Iterator[Outcome]:
    if potential.layout.cell is None:
        yield NotApplicable("Other bases of the lattice: the example has no cell.")
        return
    potential.require_three_dimensions()
    potential.require_repeatable()
    potential.require_energy()
    given = potential.reference
    if given.pbc.any():
        list_uncompared(potential, BASIS, in_bases := _in_other_bases(potential, given))
        yield conclude(potential, BASIS, in_bases)
    else:
        yield NotApplicable(
            "Other bases of the lattice: the example has no periodic cell.", statement=BASIS
        )
    if potential.layout.stated_pbc is not None and not given.pbc.all():
        found = (_compare(potential, *test, _OPEN) for test in _open_cells(potential, given))
        yield conclude(potential, OPEN_CELL, (mismatch for test in found for mismatch in test))
    elif not given.pbc.all():
        yield NotApplicable("The cell along an open direction: the example has no input pbc.", True)
    else:
        yield NotApplicable(
            "The cell along an open direction: the example has none.", statement=OPEN_CELL
        )


def residuals(potential: PotentialUnderTest, structures: Sequence[Structure]) -> Values:
    given, other = structures
    known = potential.names.values()
    expected = {name: value for name, value in potential.values(given).items() if name in known}
    found = dict(potential.values(other))
    if (stress := potential.names.get("stress", "")) in found and given.volume:
        found[stress] = found[stress] * other.volume / given.volume
    elif not given.volume:
        expected.pop(stress, None)
    return differences(expected, found)


def _in_other_bases(potential: PotentialUnderTest, given: Structure) -> list[Mismatch]:
    assert given.cell is not None
    axes = np.flatnonzero(given.pbc)
    mirrored, skewed = given.cell.copy(), given.cell.copy()
    mirrored[axes[:2]] = given.cell[axes[1::-1]] if len(axes) > 1 else -given.cell[axes]
    skewed[axes[1:]] += _SKEW * given.cell[axes[:-1]]
    hand = "right" if np.linalg.det(mirrored) > 0 else "left"
    found = _compare(potential, mirrored, f"a {hand}-handed basis of the lattice", _HANDEDNESS)
    stress, other = (potential.stress(structure) for structure in found[0].structures)
    if np.linalg.norm(stress + other) < np.linalg.norm(stress - other) / 100:
        found = [replace(mismatch, remedy=_SIGNED_VOLUME) for mismatch in found]
    if len(axes) > 1:
        found += _compare(potential, skewed, "a skewed basis of the lattice", _HEIGHTS)
    return found


def _open_cells(potential: PotentialUnderTest, given: Structure) -> Iterator[tuple[Array, str]]:
    """One cell so tight that images would touch if there were any, and one long and tilted."""
    assert given.cell is not None
    periodic = len(given.lattice)
    normals = np.linalg.svd(given.lattice)[2][periodic:] if periodic else np.eye(3)
    tight, long = given.cell.copy(), given.cell.copy()
    widths = (
        np.ptp(given.positions @ normals.T, axis=0)
        + given.nearest.clip(max=potential.bond * 2).max()
    )
    tight[~given.pbc] = widths[:, None] * normals
    if np.linalg.det(tight) * (np.linalg.det(given.cell) or 1.0) < 0:  # handedness is tested apart
        tight[np.flatnonzero(~given.pbc)[0]] *= -1
    long[~given.pbc] = _LONGER * tight[~given.pbc] + given.lattice.sum(0) / 2
    yield tight, "a cell with little vacuum along the open directions"
    yield long, "a cell with more vacuum along the open directions"


def _compare(potential: PotentialUnderTest, cell: Array, test: str, remedy: str) -> list[Mismatch]:
    pair = (potential.reference, replace(potential.reference, cell=cell))
    return compare(potential, pair, residuals(potential, pair), test, remedy)
