"""The stress is the energy's derivative by strain, over the volume, with ASE's sign."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from equipact.auditor.claims.derivatives import Derivative, DerivativeTest, integration_error
from equipact.auditor.claims.judging import Mismatch, conclude, is_beyond_tolerance
from equipact.auditor.claims.potential import (
    UNUSABLE,
    NotApplicable,
    Outcome,
    PotentialUnderTest,
    Undecidable,
    Values,
)
from equipact.auditor.claims.structures import Structure, random_strain
from equipact.contracts.claims import CLAIMS
from equipact.groups.element import Array

(STRESS,) = CLAIMS["stress"]
_STRETCH, _SHEAR = 0.05, 0.05  # a relaxed cell has no stress that could be wrong
_STRAIN_PER_LENGTH = 0.4  # this strain changes a bond by one length
_UNIT_SLACK = 1e-6  # conversions of units differ by this between editions of the constants
_SAME = 0.03  # how closely a known slip has to explain the stress to be named
_EV_PER_A3_IN_GPA = 160.2177
_COMPONENTS = {"xx": (0, 0), "yy": (1, 1), "zz": (2, 2), "yz": (1, 2), "xz": (0, 2), "xy": (0, 1)}


def _deformation(at: Structure, start: Structure, end: Structure) -> Array:
    assert at.cell is not None and start.cell is not None and end.cell is not None
    return np.linalg.solve(at.cell, end.cell - start.cell)


_VIRIAL = Derivative(
    lambda model, at, *ends: at.volume * np.vdot(model.stress(at), _deformation(at, *ends)),
    lambda start, end: start.volume * float(np.linalg.norm(_deformation(start, start, end))),
)


def check(potential: PotentialUnderTest) -> Iterator[Outcome]:
    if potential.layout.is_one_structure and not (
        potential.example.pbc.any() and potential.example.volume
    ):
        yield NotApplicable("The stress: the example has no periodic cell with a volume.")
        return
    potential.require_three_dimensions()
    if (name := potential.output("stress")) is None:
        yield NotApplicable("The stress: the model returns none for the example.")
        return
    potential.require_repeatable()
    rng = potential.baseline.rng("strain")
    stretched = potential.reference.strained(_STRETCH * np.eye(3) + _SHEAR * random_strain(3, rng))
    centre = max(potential.reference, stretched, key=lambda s: np.linalg.norm(potential.stress(s)))
    stress = potential.stress(centre)
    size = float(np.linalg.norm(stress)) or potential.size(name, centre)
    if not 0 < size < np.inf:
        raise Undecidable(UNUSABLE)
    test, found = DerivativeTest(potential, centre, name, size, _VIRIAL, _UNIT_SLACK), []
    own = (stress + stress.T) / (2 * size) if stress.any() else np.eye(3) / 3**0.5
    for strain in (own, random_strain(3, rng), random_strain(3, rng)):
        step = _STRAIN_PER_LENGTH * strain
        line = lambda place, step=step: centre.strained(place * step)  # noqa: E731
        found.append(test.along(line, "the energy's slope under a strain", ""))
        if is_beyond_tolerance(potential, found[-1]):
            found[-1] = replace(found[-1], remedy=_diagnosis(potential, centre, found[-1]))
            break
    yield conclude(potential, STRESS, found)


def residuals(potential: PotentialUnderTest, path: Sequence[Structure]) -> Values:
    return {potential.names["stress"]: np.array(integration_error(potential, path, _VIRIAL)[0])}


def _diagnosis(potential: PotentialUnderTest, centre: Structure, failure: Mismatch) -> str:
    """Compare each component with a central difference, and name the slip that explains them."""
    start, end = failure.structures[0], failure.structures[-1]
    step = float(np.linalg.norm(_deformation(start, start, end))) / 2
    numerical = np.zeros(6)
    for place, (i, j) in enumerate(_COMPONENTS.values()):
        strain = np.zeros((3, 3))
        strain[i, j] = strain[j, i] = step if i == j else step / 2
        rise = potential.energy(centre.strained(strain)) - potential.energy(
            centre.strained(-strain)
        )
        numerical[place] = rise / (2 * step * centre.volume)
    reported = np.array([potential.stress(centre)[place] for place in _COMPONENTS.values()])
    ratio = float(reported @ numerical / (numerical @ numerical or 1.0))
    slips = {
        "It has the opposite sign. In ASE a stretched cell has a positive stress.": -numerical,
        "It is in GPa. Multiply it by ase.units.GPa.": _EV_PER_A3_IN_GPA * numerical,
        "It is in kbar, with VASP's sign.": -10 * _EV_PER_A3_IN_GPA * numerical,
        "It is not divided by the volume.": centre.volume * numerical,
        "It is the virial. Divide it by minus the volume.": -centre.volume * numerical,
        "Its order is not ASE's: xx, yy, zz, yz, xz, xy.": numerical[[0, 1, 2, 5, 3, 4]],
        "Its shear components are reversed. ASE has yz, xz, xy.": numerical[[0, 1, 2, 5, 4, 3]],
        "Its shear components are twice too large.": numerical * [1, 1, 1, 2, 2, 2],
        f"It is {ratio:.3g} times the energy's derivative.": ratio * numerical,
    }
    for slip, expected in slips.items():
        if np.linalg.norm(reported - expected) < _SAME * np.linalg.norm(reported - numerical):
            return slip
    worst = int(np.abs(reported - numerical).argmax())
    return (
        f"Its {list(_COMPONENTS)[worst]} component is {reported[worst]:.3g} where the energy gives "
        f"{numerical[worst]:.3g}. Strain both the positions and the cell, in every term."
    )
