"""Energies, forces and stress under a file's own keys and units, as eV and Å."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import constants

from equipact.data import Structure
from equipact.data.voigt import from_voigt
from equipact.errors import InputError
from equipact.train.recipes.forces_config import ForcesConfig

_PER_MOLE = 1e3 / (constants.e * constants.Avogadro)
_HARTREE = constants.value("Hartree energy in eV")
_PASCAL = 1e-30 / constants.e
UNITS = {
    **{"eV": 1.0, "meV": 1e-3, "hartree": _HARTREE, "rydberg": _HARTREE / 2},
    **{"kJ/mol": _PER_MOLE, "kcal/mol": constants.calorie * _PER_MOLE},
    **{"angstrom": 1.0, "nm": 10.0, "bohr": constants.value("Bohr radius") * 1e10},
    **{"eV/angstrom^3": 1.0, "GPa": 1e9 * _PASCAL, "kbar": 1e8 * _PASCAL, "bar": 1e5 * _PASCAL},
}
# In lower case. A file's keys are matched whatever their case.
_USUAL_KEYS = {
    "energy": ("energy", "ref_energy"),
    "force": ("forces", "force", "ref_forces"),
    "stress": ("stress", "ref_stress"),
    "virial": ("virial", "virials", "ref_virials"),
}


@dataclass(frozen=True)
class Units:
    """What to multiply a file's numbers by, to get eV and Å."""

    length: float
    energy: float
    forces: float
    stress: float

    @classmethod
    def of(cls, structure: Structure, config: ForcesConfig) -> Self:
        stated = structure.units.get("energy", "eV")
        energy = UNITS.get(stated if config.energy_unit == "auto" else config.energy_unit)
        if energy is None:
            raise InputError(f"{structure.source} is in {stated!r}. Name that with --energy-unit.")
        length = UNITS[config.length_unit]
        forces = energy / length
        if config.force_unit != "auto":
            above, below = config.force_unit.split("/")
            forces = UNITS[above] / UNITS[below]
        return cls(length, energy, forces, UNITS.get(config.stress_unit, energy / length**3))


def read_labels(structure: Structure, config: ForcesConfig) -> dict[str, np.ndarray]:
    """Return energy (1,), forces (n, 3) and stress (1, 3, 3). NaN marks one that is not used."""
    units, atoms = Units.of(structure, config), len(structure.z)
    labels = {"energy": np.full(1, np.nan), "forces": np.full((atoms, 3), np.nan)}
    for label, name in (("energy", "energy"), ("forces", "force")):
        if getattr(config, f"{name}_weight"):
            key = find_key(structure, config, name) or getattr(config, f"{name}_key") or label
            value = _label(structure, key, name, labels[label].shape)
            labels[label] = value * getattr(units, label)
    return {**labels, "stress": _stress(structure, config, units)[None]}


def find_key(structure: Structure, config: ForcesConfig, name: str) -> str | None:
    """The frame's key for a label, if it has one."""
    if given := getattr(config, f"{name}_key"):
        return given if structure.has(given) else None
    keys = [*structure.info, *structure.arrays]
    found = [key for key in keys if key.casefold() in _USUAL_KEYS[name]]
    if len(found) > 1:
        raise InputError(
            f"{structure.source} has both {found[0]!r} and {found[1]!r}. "
            f"Say which to learn with --{name}-key."
        )
    return found[0] if found else None


def _label(structure: Structure, key: str, name: str, *shapes: tuple[int, ...]) -> np.ndarray:
    try:
        value = np.atleast_1d(structure.label(key))
    except InputError as error:
        if structure.has(key):
            raise
        raise InputError(f"{error} Name the key with --{name}-key.") from None
    if value.shape not in shapes:
        raise InputError(
            f"{structure.source}: label {key!r} has shape {value.shape}, but the {name} needs "
            f"{' or '.join(map(str, shapes))}. Name another key with --{name}-key."
        )
    return value


def _stress(structure: Structure, config: ForcesConfig, units: Units) -> np.ndarray:
    volume = abs(np.linalg.det(structure.cell * units.length))
    if config.stress_weight and structure.pbc.any() and volume > 0:
        factors = {"stress": units.stress, "virial": -units.energy / volume}
        named = [name for name in factors if getattr(config, f"{name}_key")]
        for name in named or factors:
            if key := find_key(structure, config, name):
                value = _label(structure, key, name, (6,), (9,), (3, 3))
                full = from_voigt(value) if value.size == 6 else value.reshape(3, 3)
                return np.asarray(factors[name] * (full + full.T) / 2)
    return np.full((3, 3), np.nan)
