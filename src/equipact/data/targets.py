"""The labels of structures under the names of a contract's outputs, in one unit each."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from equipact.contracts.leaves import Laws
from equipact.data.keys import USUAL_TARGETS, FileKeys, by_name, same_keys, structure_value
from equipact.data.potential_labels import LABELS, PotentialLabels
from equipact.data.structure import Structure
from equipact.data.units import Assumed, conversion, quantity_of, unit_name
from equipact.data.voigt import to_voigt
from equipact.errors import InputError
from equipact.laws import Law, voigt


class StructureTargets:
    """Reads frames for `measure` and `check-data`.

    With `in_ev`, as for an ASE calculator, the energy, forces and stress are found and converted as
    for training. Any other label keeps the first unit that a file states for it.
    """

    def __init__(self, laws: Laws, keys: FileKeys, *, in_ev: bool) -> None:
        self._laws, self._keys = laws, keys
        self._potential = [name for name in LABELS if in_ev and name in by_name(laws)]
        self._labels = PotentialLabels.from_flags(keys.reading)
        self._units: dict[Any, str] = {}
        if not self._potential:
            keys.refuse_reading("the labels of a potential", but="length_unit")

    def in_angstrom(self, structure: Structure) -> Structure:
        if conversion(unit := structure.units.get("length", "Å"), "Å") != 1:
            self._labels.notices.add(structure.path, f"lengths are converted from {unit} to Å.")
        return self._labels.in_angstrom(structure)

    def of(self, structure: Structure, *, required: bool = False) -> dict[Any, Any]:
        """Return the labels that a frame has. Those that the user named must be there."""
        laws, stored = by_name(self._laws), [*structure.info, *structure.arrays]
        keys = same_keys([name for name in laws if name not in self._potential], stored)
        is_usual = len(laws) == 1 and not self._potential and set(USUAL_TARGETS) & set(stored)
        if self._keys.targets or is_usual:
            keys = self._keys.of_targets(self._laws, stored, structure.source)
        named = {
            name: keys.pop(name)
            for name in self._potential
            if name in keys and _fits(structure, name, keys[name])
        }
        found = self._converted(structure, named)
        if required and not (found or keys):
            keys = self._keys.of_targets(self._laws, stored, structure.source)
        return found | {name: self._in_one_unit(structure, name, key) for name, key in keys.items()}

    def _converted(self, structure: Structure, named: Mapping[str, str]) -> dict[Any, Any]:
        if not (wanted := [*named] if self._keys.targets else self._potential):
            return {}
        settings: dict[str, Any] = {}
        for name, key in named.items():
            is_virial = name == "stress" and quantity_of(key) == "virial"
            settings["virial_key" if is_virial else f"{name.replace('forces', 'force')}_key"] = key
        labels = replace(self._labels, **settings)
        needed = [label for label in wanted if label != "stress" and labels.has_key_for(label)]
        frame = labels.convert(structure, wanted, needed)
        found = {name: frame.label(name) for name in wanted if frame.has(name)}
        law = by_name(self._laws).get("stress")
        if "stress" in found and isinstance(law, Law) and law.bare == voigt:
            found["stress"] = to_voigt(found["stress"])
        return found

    def _in_one_unit(self, structure: Structure, name: Any, key: str) -> Any:
        value = structure_value(structure, key)
        if not (unit := structure.unit_of(key)) or np.asarray(value).dtype.kind != "f":
            return value
        first = self._units.setdefault(name, unit)
        if (factor := conversion(unit, first)) is None:
            raise InputError(
                f"{structure.source} gives {key} in {unit}, and an earlier frame in {first}. "
                "Write them in one unit."
            )
        by_convention = ", by its format's convention," * isinstance(unit, Assumed)
        how = "is used as it is" if factor == 1 else f"is converted to {first}"
        self._labels.notices.add(structure.path, f"{key} is{by_convention} in {unit}, and {how}.")
        return value * factor


def _fits(structure: Structure, label: str, key: str) -> bool:
    """Any scalar, such as a dipole's length, may be given the energy's law. It is no energy."""
    unit, is_real = (
        structure.units.get(key),
        np.asarray(structure_value(structure, key)).dtype.kind == "f",
    )
    return bool(quantity_of(key)) or (is_real and not (unit and unit_name(unit, label) is None))
