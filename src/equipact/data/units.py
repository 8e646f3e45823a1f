"""Units of energy, length, force and stress, as files and users spell them."""

import functools
import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

from scipy import constants

_PER_MOLE = 1e3 / (constants.e * constants.Avogadro)
_HARTREE = constants.value("Hartree energy in eV")
_PASCAL = 1e-30 / constants.e
# name: its size in eV and Å, and its spellings in lower case without spaces or punctuation
_ENERGIES = {
    "eV": (1.0, "ev|electronvolts?"),
    "meV": (1e-3, "mev"),
    "kcal/mol": (constants.calorie * _PER_MOLE, "kcal/?mole?(?:-1)?"),
    "kJ/mol": (_PER_MOLE, "kj/?mole?(?:-1)?"),
    "hartree": (_HARTREE, "hartrees?|ha|eh"),
    "rydberg": (_HARTREE / 2, "rydbergs?|ry"),
}
_LENGTHS = {
    "angstrom": (1.0, "[aå]ngstr(?:o|oe|ö)ms?|angs?|aa?|å"),
    "bohr": (constants.value("Bohr radius") * 1e10, "bohrs?|a0"),
    "nm": (10.0, "nm|nanomet(?:er|re)s?"),
    "pm": (0.01, "pm"),
}
_PRESSURES = {
    "GPa": (1e9 * _PASCAL, "gpa"),
    "MPa": (1e6 * _PASCAL, "mpa"),
    "kbar": (1e8 * _PASCAL, "kbar|kb"),
    "bar": (1e5 * _PASCAL, "bar"),
}
_SIZES = {name: size for name, (size, _) in (_ENERGIES | _LENGTHS | _PRESSURES).items()}
QUANTITIES = ("energy", "length", "forces", "stress")
KNOWN = {
    "energy": ", ".join(_ENERGIES),
    "length": ", ".join(_LENGTHS),
    "forces": "an energy per length, such as eV/angstrom or hartree/bohr",
    "stress": f"an energy per volume, such as eV/angstrom^3, or {', '.join(_PRESSURES)}",
}
_ATOMIC = "au|atomic(?:units?)?"
# Whole systems of units: atomic units, and two of LAMMPS.
_SYSTEMS = {_ATOMIC: "hartree bohr", "metal": "eV angstrom", "real": "kcal/mol angstrom"}
_UNIT_KEY = re.compile(r"_?(?:(.*?)[_\-. ]?units?|units?[_\-. ](.+))", re.IGNORECASE)
_SUBJECTS = {
    **dict.fromkeys(("e", "energy", "energies", "total_energy", "potential_energy"), "energy"),
    **dict.fromkeys(("f", "force", "forces"), "forces"),
    **dict.fromkeys(("stress", "stresses", "pressure"), "stress"),
    **dict.fromkeys(("r", "pos", "position", "positions", "length", "lengths"), "length"),
    **dict.fromkeys(("distance", "distances", "coord", "coords", "coordinates"), "length"),
    **dict.fromkeys(("coordinate", "xyz", "geometry"), "length"),
    **dict.fromkeys(("cell", "lattice", "box"), "cell"),
}
_PAIR = re.compile(r"""(?<!\w)(\w+)["']?\s*[:=]\s*["']?([^\s,;"'}]+(?: (?!\w+[:=])[^\s,;"'}]+)*)""")
_UNIT_IN_NAME = re.compile(r"(?:energ[a-z]*|forces?|stress(?:es)?|virials?)([_\-.(\[].*)", re.I)
_NOT_STATED = ("", "none", "unknown", "n/a")


class Assumed(str):
    """A unit that the file does not state: its format's convention, or a default."""


@functools.lru_cache(maxsize=256)
def unit_name(text: str, quantity: str) -> str | None:
    """Return our name for a unit of one of `QUANTITIES`, or None if it is not one.

    >>> unit_name("kcal mol^-1 Å^-1", "forces"), unit_name("a.u.", "length")
    ('kcal/mol/angstrom', 'bohr')
    """
    plain = _plain(text)
    if re.fullmatch(_ATOMIC, plain):
        return compose("hartree", "bohr", quantity)
    table = {"energy": _ENERGIES, "length": _LENGTHS, "stress": _PRESSURES}.get(quantity, {})
    names = {spellings: name for name, (_, spellings) in table.items()}
    if power := {"forces": "(?:-?1)?", "stress": "-?3"}.get(quantity):
        for energy, (_, above) in _ENERGIES.items():
            for length, (_, below) in _LENGTHS.items():
                names[f"(?:{above})/?(?:{below}){power}"] = compose(energy, length, quantity)
    return next((name for spellings, name in names.items() if re.fullmatch(spellings, plain)), None)


def _plain(text: str) -> str:
    folded = unicodedata.normalize("NFKC", text).casefold().replace("−", "-")
    return re.sub(r"[\s*·⋅()\[\]{}^_.]", "", re.sub(r"[_ ]per[_ ]", "/", folded))


def compose(energy: str, length: str, quantity: str) -> str:
    """Return the unit of a quantity in the system of this energy and this length."""
    derived = {"forces": f"{energy}/{length}", "stress": f"{energy}/{length}^3"}
    return derived.get(quantity, length if quantity == "length" else energy)


def size_of(name: str) -> float:
    """Return the size in eV and Å of a unit that `unit_name` or `compose` gave."""
    if name in _SIZES:
        return float(_SIZES[name])
    above, _, below = name.rpartition("/")
    return float(_SIZES[above] / _SIZES[below.removesuffix("^3")] ** (3 if "^" in below else 1))


def conversion(source: str, target: str) -> float | None:
    """Return what turns numbers in one unit into the other, or None if that is unknown."""
    if _plain(source) == _plain(target):
        return 1.0
    for quantity in QUANTITIES:
        if (old := unit_name(source, quantity)) and (new := unit_name(target, quantity)):
            return size_of(old) / size_of(new)
    return None


def quantity_of(key: str) -> str | None:
    """Return what a label seems to be by its name: "energy", "forces", "stress" or "virial"."""
    stems = {"virial": "virial", "stress": "stress", "force": "forces", "energ": "energy"}
    return next((name for stem, name in stems.items() if stem in key.casefold()), None)


@functools.lru_cache(maxsize=256)
def unit_in_name(key: str) -> str | None:
    """Return the unit with which a label's name ends.

    >>> unit_in_name("dft_energy_Ha"), unit_in_name("forces(eV/A)"), unit_in_name("energy_dft")
    ('hartree', 'eV/angstrom', None)
    """
    match, quantity = _UNIT_IN_NAME.search(key), str(quantity_of(key))
    if not match or match[1][1:] == "Au":  # Gold.
        return None
    return unit_name(match[1].removeprefix("-"), quantity.replace("virial", "energy"))


def is_unit_key(key: str) -> bool:
    return "unit" in key.casefold() and _UNIT_KEY.fullmatch(key) is not None


def stated_units(key: str, value: Any, labels: Collection[str]) -> dict[str, str]:
    """Return the units that a header's entry states, by quantity, "cell" or label.

    >>> stated_units("energy-unit", "Ha", []), stated_units("units", "eV,bohr", [])
    ({'energy': 'Ha'}, {'energy': 'eV', 'length': 'bohr'})
    """
    if not is_unit_key(key):
        return {}
    if isinstance(value, Mapping):
        found = [stated_units(f"{name}_unit", unit, labels) for name, unit in value.items()]
        return {subject: unit for units in found for subject, unit in units.items()}
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    if not isinstance(text, str) or text.strip().casefold() in _NOT_STATED:
        return {}
    if word := _UNIT_KEY.sub(r"\1\2", key).casefold():
        own = next((label for label in labels if label.casefold() == word), None)
        subject = _SUBJECTS.get(word, own)
        return {subject: text.strip()} if subject else {}
    if pairs := _PAIR.findall(text):  # A dictionary that was saved as text.
        return stated_units(key, dict(pairs), labels)
    text = next((s for name, s in _SYSTEMS.items() if re.fullmatch(name, _plain(text))), text)
    words = re.split(r"[,;\s]+", text.strip())
    units = {quantity: w for w in words for quantity in QUANTITIES if unit_name(w, quantity)}
    # An unknown unit may be the energy's. It is refused if the energy is used.
    return units or {"energy": text.strip()}
