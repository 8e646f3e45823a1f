"""Where a model gives an energy for each atom beside the total, the two must change together.

A constant difference is allowed: some models leave their reference energies out of the former.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from equipact.auditor.claims.judging import compare, conclude
from equipact.auditor.claims.potential import PotentialUnderTest, Undecidable, Values
from equipact.auditor.claims.structures import Structure
from equipact.auditor.report.records import Claim

SUM = "per-atom energies add up to the energy"
_REMEDY = "Give each atom its share of every term, and each pair's energy only once."


def check(potential: PotentialUnderTest) -> Iterator[Claim]:
    """It is no claim of its own, so only a failure is reported."""
    energy, energies = (potential.names.get(quantity) for quantity in ("energy", "energies"))
    if energy is None or energies in (None, energy) or potential.baseline.random:
        return
    pair = (potential.example, potential.reference)
    if len(pair[0]) != len(pair[1]):
        return
    try:
        errors = residuals(potential, pair)
        # The rounding of the total is at least that of a sum of its parts.
        found = compare(potential, pair[::-1], errors, "the sum of the per-atom energies", _REMEDY)
    except Undecidable:
        potential.untested.append(f"Whether {SUM}: they are not finite.")
        return
    if found[0].fails:
        yield conclude(potential, SUM, found)


def residuals(potential: PotentialUnderTest, structures: Sequence[Structure]) -> Values:
    parts = potential.names["energies"]
    first, second = (potential.values(s)[parts].sum() - potential.energy(s) for s in structures)
    return {potential.names["energy"]: np.array(second - first)}
