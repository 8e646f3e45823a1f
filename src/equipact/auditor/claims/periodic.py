"""Periodic boundaries: wrapping atoms and doubling the cell describe the same crystal."""

from collections.abc import Iterator, Sequence

import numpy as np

from equipact.auditor.claims.judging import compare, conclude, differences, list_uncompared
from equipact.auditor.claims.potential import (
    NotApplicable,
    Outcome,
    PotentialUnderTest,
    Undecidable,
    Values,
)
from equipact.auditor.claims.structures import Structure
from equipact.contracts.claims import CLAIMS
from equipact.contracts.leaves import flatten

WRAPPING, DOUBLING = CLAIMS["periodic"]
_WRAP = "Wrap the positions first, or use the minimum-image convention."
_SEARCH = "Search every periodic image within the cutoff, and sum atomic energies."
_FARTHEST_IMAGE = 3  # cells; beyond a search of the nearest one or two images


def check(potential: PotentialUnderTest) -> Iterator[Outcome]:
    if not any(
        law.traits.lattice for law in flatten(potential.baseline.inputs.contract.inputs).values()
    ):
        raise Undecidable("Declare the input that holds the lattice vectors as `cell`.")
    layout = potential.layout
    if layout.cell is None or (layout.is_one_structure and not potential.example.pbc.any()):
        yield NotApplicable("Wrapping and doubling: the example has no periodic cell.")
        return
    potential.require_any_structure()
    potential.require_repeatable()
    potential.output("energy")  # raises where it is in doubt which output has to double
    given, rng = potential.reference, potential.baseline.rng("wrapping")
    jumps = rng.integers(1 - _FARTHEST_IMAGE, _FARTHEST_IMAGE, (len(given), len(given.lattice)))
    jumps[0] = _FARTHEST_IMAGE
    for statement, other, test, remedy in (
        (WRAPPING, given.displaced(jumps @ given.lattice), "atoms moved by lattice vectors", _WRAP),
        (DOUBLING, given.doubled(), "a doubled cell", _SEARCH),
    ):
        if statement == DOUBLING and (total := layout.shared_total):
            yield NotApplicable(f"Whether {DOUBLING}: the {total} is not zero.", statement=DOUBLING)
            return
        pair = (given, other)
        found = compare(potential, pair, residuals(potential, pair), test, remedy)
        list_uncompared(potential, statement, found)
        yield conclude(potential, statement, found)


def residuals(potential: PotentialUnderTest, structures: Sequence[Structure]) -> Values:
    given, other = structures
    copies, atom = len(other) // len(given), potential.layout.atom_axis
    expected = {}
    for name, value in potential.values(given).items():
        law = potential.baseline.base[name].law
        if law.traits.position or law.traits.lattice or law.traits.structural:
            continue  # these describe the structure, which did change
        if atom in law.axes:
            expected[name] = np.concatenate([value] * copies, law.axes.index(atom))
        elif copies == 1 or name in potential.names.values():  # others may or may not double
            expected[name] = value * (copies if name == potential.names.get("energy") else 1)
    return differences(expected, potential.values(other))
