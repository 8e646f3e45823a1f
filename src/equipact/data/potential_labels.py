"""Energies, forces and stress under a file's own keys and units, converted to eV and Å."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from equipact.data.structure import Structure
from equipact.data.units import KNOWN, QUANTITIES, Assumed, compose, quantity_of, size_of, unit_name
from equipact.data.voigt import from_voigt
from equipact.errors import InputError
from equipact.utils.notices import Notices

LABELS = ("energy", "forces", "stress")
_SPELLINGS = {
    "energy": ("energy",),
    "forces": ("forces", "force"),
    "stress": ("stress", "stresses"),
    "virial": ("virial", "virials"),
}
# In free_energy and the like, the first word does not name a level of theory.
_KINDS_OF_ENERGY = re.compile(r"(free|tot|total|pot|potential)[_-]?$")
_Affixes = tuple[str, str]
_USUAL: tuple[_Affixes, ...] = (("", ""), ("ref_", ""))


def _setting(label: str, kind: str) -> str:
    return f"{label.removesuffix('s') if label == 'forces' else label}_{kind}"


def _flag(label: str, kind: str) -> str:
    return f"--{_setting(label, kind).replace('_', '-')}"


@dataclass(frozen=True)
class PotentialLabels:
    """Finds a frame's labels and their units, and logs each choice once.

    A unit that the file states always counts, and a different one here is an error, unless that is
    `Assumed`. Such a default also yields to the convention of a format, without `over_convention`.
    Without `by_prefix`, a label is any of the usual keys, whichever the energy's key is.
    `legacy` is for a run of release 0.1, which took a gradient for forces.

    >>> info, units = {"dft_energy": -1.0}, {"energy": "Ha"}
    >>> atom = Structure(np.array([1]), np.zeros((1, 3)), info=info, units=units)
    >>> round(PotentialLabels(energy_key="dft_energy").convert(atom).info["energy"], 2)
    -27.21
    """

    energy_key: str | None = None
    force_key: str | None = None
    stress_key: str | None = None
    virial_key: str | None = None
    energy_unit: str = "auto"
    length_unit: str = "auto"
    force_unit: str = "auto"
    stress_unit: str = "auto"
    over_convention: bool = True
    by_prefix: bool = True
    legacy: bool = False
    notices: Notices = field(default_factory=Notices, compare=False, repr=False)

    @classmethod
    def from_flags(cls, flags: Mapping[str, str]) -> Self:
        """Take keys and units by the names of the fields, with the units in any spelling."""
        settings: dict[str, Any] = dict(flags)
        for quantity in QUANTITIES:
            if (unit := flags.get(name := _setting(quantity, "unit"), "auto")) != "auto":
                settings[name] = unit_name(unit, quantity)
                if settings[name] is None:
                    flag = _flag(quantity, "unit")
                    raise InputError(f"{flag} cannot be {unit!r}. Give {KNOWN[quantity]}.")
        return cls(**settings)

    def has_key_for(self, label: str) -> bool:
        return bool(getattr(self, _setting(label, "key")))

    def convert(
        self, structure: Structure, wanted: Collection[str] = LABELS, needed: Collection[str] = ()
    ) -> Structure:
        """Return the frame in Å, with "energy", "forces" (n, 3) and "stress" (3, 3) in eV and Å.

        It has those of `wanted` that the file has. One of `needed` that it lacks is an error.
        """
        frame, keys = self.in_angstrom(structure), self.keys(structure, wanted)
        for label in (label for label in needed if label not in keys):
            raise InputError(
                f"{structure.lacks(getattr(self, _setting(label, 'key')) or label)} "
                f"Name the key with {_flag(label, 'key')}."
            )
        units = {label: self.unit(structure, label, key) for label, key in keys.items()}
        values = {
            label: _value(structure, key, label) * size_of(units[label])
            for label, key in keys.items()
        }
        if "grad" in (key := keys.get("forces", "")).casefold():
            values["forces"] = values["forces"] * (1 if self.legacy else -1)
            how = "this earlier run reads it as forces" if self.legacy else "its sign is changed"
            self.notices.add(structure.path, f"{key!r} is named as a gradient, and {how}.")
        if "virial" in values:
            values["stress"] = -values.pop("virial") / abs(np.linalg.det(frame.cell))
        self._describe(structure, keys, units, wanted)
        info = {k: v for k, v in frame.info.items() if not quantity_of(k)}
        arrays = {k: v for k, v in frame.arrays.items() if not quantity_of(k)}
        for label, value in values.items():
            (arrays if label == "forces" else info)[label] = (
                value.item() if value.size == 1 else value
            )
        own = {quantity: compose("eV", "angstrom", quantity) for quantity in (*LABELS, "length")}
        return replace(frame, info=info, arrays=arrays, units=own)

    def in_angstrom(self, structure: Structure) -> Structure:
        """Apply `length_unit`. A unit that the file states was applied in reading it."""
        if (size := size_of(self.unit(structure, "length"))) == 1 or "length" in structure.units:
            return structure
        return replace(structure, pos=structure.pos * size, cell=structure.cell * size)

    def keys(self, structure: Structure, wanted: Collection[str] = LABELS) -> dict[str, str]:
        """Return the frame's keys for "energy", "forces", and "stress" or "virial".

        The others have the energy's prefix or suffix, so `dft_energy` goes with `dft_virial`.
        """
        energy = self._find(structure, "energy", _USUAL, ambiguous="energy" in wanted)
        theory = _affixes(energy, "(?:energy|(?<![a-z])e(?![a-z]))") if self.by_prefix else []
        forces = self._find(structure, "forces", theory, ambiguous="forces" in wanted)
        forces = forces or self._find(structure, "forces", _USUAL, ambiguous="forces" in wanted)
        if self.by_prefix and not theory:
            theory = _affixes(forces, "forces?")
        found = {"energy": energy, "forces": forces}
        if "stress" in wanted and structure.pbc.any() and np.linalg.det(structure.cell):
            named = [label for label in ("stress", "virial") if getattr(self, f"{label}_key")]
            for label in named or ("stress", "virial"):
                if key := self._find(structure, label, theory or _USUAL):
                    found[label] = key
                    break
        return {k: key for k, key in found.items() if key and (k in wanted or k == "virial")}

    def named(self, structure: Structure) -> dict[str, str]:
        """Return the label of each key that was given by name and that the frame has."""
        keys = {getattr(self, _setting(label, "key")): label for label in _SPELLINGS}
        return {key: label for key, label in keys.items() if key and structure.has(key)}

    def _find(
        self,
        structure: Structure,
        label: str,
        affixes: Collection[_Affixes],
        ambiguous: bool = True,
    ) -> str | None:
        if given := getattr(self, _setting(label, "key")):
            return str(given) if structure.has(given) else None
        names = {f"{a}{word}{b}" for a, b in affixes for word in _SPELLINGS[label]}
        found = [key for key in (*structure.info, *structure.arrays) if key.casefold() in names]
        if len(found) > 1 and ambiguous:
            raise InputError(
                f"{structure.source} has both {found[0]!r} and {found[1]!r}. "
                f"Say which to learn with {_flag(label, 'key')}."
            )
        return found[0] if len(found) == 1 else None

    def unit(self, structure: Structure, label: str, key: str = "") -> str:
        """Return the name of the unit of a label or of "length", as `Assumed` if it is a guess."""
        quantity = "energy" if label == "virial" else label
        given: str = getattr(self, _setting(quantity, "unit"))
        stated = structure.units.get(key) or structure.units.get(quantity)
        is_flag = given != "auto" and not isinstance(given, Assumed)
        if stated and not isinstance(stated, Assumed):
            name = unit_name(stated, quantity)
            if name is None and given == "auto":
                raise InputError(
                    f"{structure.source} is in {stated!r}, which is no known unit of {quantity}. "
                    f"Name it with {_flag(quantity, 'unit')}: {KNOWN[quantity]}."
                )
            if name and is_flag and name != given:
                raise InputError(
                    f"{_flag(quantity, 'unit')} is {given}, but {structure.source} gives its "
                    f"{quantity} in {stated}. Leave the flag out, or correct the file."
                )
            return name or given
        if quantity == "energy" and stated and not (is_flag or self._overrides(given)):
            return stated
        if given != "auto":
            return given
        if quantity in ("energy", "length"):
            return Assumed(compose("eV", "angstrom", quantity))
        energy = self._find(structure, "energy", _USUAL, ambiguous=False) or ""
        return compose(
            self.unit(structure, "energy", energy), self.unit(structure, "length"), quantity
        )

    def _overrides(self, given: str) -> bool:
        return given != "auto" and self.over_convention

    def describe_assumptions(self, structure: Structure, units: dict[str, str]) -> None:
        for label, unit in {**units, "length": self.unit(structure, "length")}.items():
            if isinstance(unit, Assumed):
                quantity = "energy" if label == "virial" else label
                found = "read" if self.legacy else "stated"
                text = f"no unit of {quantity} is {found}, so {unit} is assumed."
                self.notices.add(structure.path, f"{text} {_flag(quantity, 'unit')} sets another.")

    def _describe(
        self,
        structure: Structure,
        keys: dict[str, str],
        units: dict[str, str],
        wanted: Collection[str],
    ) -> None:
        if used := [f"{label} from {key!r} ({units[label]})" for label, key in keys.items()]:
            self.notices.add(structure.path, f"reading {', '.join(used)}.")
        self.describe_assumptions(structure, units)
        for key, label in label_like(structure).items():
            if key not in keys.values() and label.replace("virial", "stress") in wanted:
                is_molecule = label in ("stress", "virial") and not structure.pbc.any()
                why = "it needs a periodic cell" if is_molecule else f"see {_flag(label, 'key')}"
                self.notices.add(structure.path, f"the label {key!r} is not used; {why}.")


def label_like(structure: Structure) -> dict[str, str]:
    """Return the keys whose name and shape are those of an energy, forces, a stress or a virial."""
    return {
        key: label
        for key, value in {**structure.arrays, **structure.info}.items()
        if (label := quantity_of(key))
        and np.asarray(value).dtype.kind in "iuf"
        and np.atleast_1d(value).shape in _shapes(structure, label)
    }


def _affixes(key: str | None, word: str) -> list[_Affixes]:
    """Return what stands around the word in a key, and for free_energy also that without "free"."""
    if not (match := re.fullmatch(f"(.*?){word}(.*)", (key or "").casefold())):
        return []
    prefixes = dict.fromkeys((match[1], _KINDS_OF_ENERGY.sub("", match[1])))
    return [(prefix, match[2]) for prefix in prefixes]


def _shapes(structure: Structure, label: str) -> list[tuple[int, ...]]:
    shapes = {"energy": [(1,)], "forces": [(len(structure.z), 3)]}
    return shapes.get(label, [(6,), (9,), (3, 3)])  # type: ignore[return-value]


def _value(structure: Structure, key: str, label: str) -> np.ndarray:
    value, shapes = np.atleast_1d(structure.label(key)), _shapes(structure, label)
    if value.shape not in shapes:
        raise InputError(
            f"{structure.source}: label {key!r} has shape {value.shape}, but the "
            f"{_setting(label, '')[:-1]} needs {' or '.join(map(str, shapes))}. "
            f"Name another key with {_flag(label, 'key')}."
        )
    if label in ("energy", "forces"):
        return value
    full = from_voigt(value) if value.size == 6 else value.reshape(3, 3)
    return np.asarray((full + full.T) / 2)
