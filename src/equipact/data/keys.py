"""Matching a file's keys to the inputs and outputs of a contract."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from equipact.contracts.leaves import Laws
from equipact.data.arrays import ARRAY_SUFFIXES, read_arrays
from equipact.data.structure import Structure
from equipact.errors import InputError, suggest
from equipact.laws import Law, cell, ignore, point

USUAL_INPUTS = ("x", "inputs", "pos", "positions", "points", "images")
USUAL_TARGETS = ("y", "targets", "target", "labels", "label", "energy")
_PARTS = {"pos": "pos", "positions": "pos", "cell": "cell", "pbc": "pbc", "batch": "batch"}
_PARTS |= dict.fromkeys(("z", "numbers", "atomic_numbers", "species"), "z")


@dataclass(frozen=True)
class FileKeys:
    """What the user calls things in the file: `KEY`, or `NAME=KEY` for a name in the contract."""

    inputs: Sequence[str] = ()
    targets: Sequence[str] = ()
    groups: str | None = None
    reading: Mapping[str, str] = field(default_factory=dict)
    """The keys and units of a potential's labels, such as `energy_unit`."""

    def refuse_reading(self, purpose: str, but: str = "") -> None:
        for name in sorted(self.reading.keys() - {but}):
            raise InputError(f"--{name.replace('_', '-')} is for {purpose}. Leave it out here.")

    def of_inputs(
        self, laws: Laws, stored: Sequence[str], defaults: Mapping[Any, str], path: object
    ) -> dict[Any, str]:
        return match_keys(laws, stored, self.inputs, USUAL_INPUTS, defaults, "--input-key", path)

    def of_targets(self, laws: Laws, stored: Sequence[str], path: object) -> dict[Any, str]:
        # Named targets are the only ones, so that one label of many can be checked.
        defaults = {} if self.targets else same_keys(by_name(laws), stored)
        return match_keys(laws, stored, self.targets, USUAL_TARGETS, defaults, "--target-key", path)


def holds_structures(arrays: Collection[str], laws: Laws = ()) -> bool:
    """Whether an array file has a layout of molecules, such as MD17's."""
    positions = ("R", "pos") if "positions" in by_name(laws) else ("R",)
    is_packed = "n_atoms" in arrays or "nuclear_charges" in arrays
    return is_packed or ("z" in arrays and any(key in arrays for key in positions))


def takes_atoms(laws: Laws) -> bool:
    """Whether a contract's inputs are those of `ase.Atoms`."""
    return isinstance(laws, dict) and {"positions", "numbers", "masses"} <= set(laws)


def preset_example(preset: str, path: Path, keys: FileKeys) -> dict[str, Any] | None:
    """The inputs of an array file's first sample, for a preset that takes its layout from one."""
    name = preset.casefold().replace("_", "-")
    if name not in ("point-cloud", "segmentation"):
        return None
    first = 0 if name == "point-cloud" else slice(1)  # a volume is known by its five axes
    if path.suffix.lower() not in ARRAY_SUFFIXES or holds_structures(arrays := read_arrays(path)):
        return None
    labels = {*USUAL_TARGETS, *(key.rpartition("=")[2] for key in keys.targets), keys.groups}
    return {key: a[first] for key, a in arrays.items() if key not in labels and a.ndim and len(a)}


def by_name(laws: Laws) -> dict[Any, Laws]:
    """The top level of nested laws, by name or by position."""
    if isinstance(laws, dict):
        return laws
    return dict(enumerate(laws if isinstance(laws, tuple) else [laws]))


def nested(laws: Laws, values: dict[Any, Any]) -> Any:
    """Undo `by_name`, for values."""
    if isinstance(laws, Law):
        return values[0]
    return values if isinstance(laws, dict) else tuple(values.get(at) for at in range(len(laws)))


def same_keys(names: Collection[Any], stored: Collection[str]) -> dict[Any, str]:
    """The stored key of each name that has one: the name itself, or else in another case."""
    folded = {key.casefold(): key for key in stored if key not in names}
    keys = {name: name if name in stored else folded.get(str(name).casefold()) for name in names}
    return {name: key for name, key in keys.items() if key is not None}


def match_keys(
    laws: Laws,
    stored: Sequence[str],
    given: Sequence[str],
    usual: Sequence[str],
    defaults: Mapping[Any, str],
    flag: str,
    place: object,
) -> dict[Any, str]:
    """The file's key for each name or position of the contract that the file has.

    What the user has `given` with `flag`, as KEY or NAME=KEY, overrides the `defaults`. A lone
    name that has neither takes the first stored key of the `usual` ones.
    """
    if not all(isinstance(law, Law) for law in by_name(laws).values()):
        raise InputError("A file cannot hold nested laws. Flatten the contract, or use Python.")
    names = [name for name, law in by_name(laws).items() if law != ignore]
    found: dict[Any, str] = {}
    for item in given:
        name, _, key = item.rpartition("=")
        free = [key] if key in names else [n for n in names if n not in found]
        if (name and name not in names) or not free:
            raise InputError(f"{flag} {item} fits nothing in the contract, which has {names}.")
        found[name or free[0]] = known_key(key, stored, place)
    found = {name: defaults[name] for name in names if name in defaults} | found
    if not found and len(names) == 1:
        found = dict(zip(names, (key for key in usual if key in stored), strict=False))
    if not found or (isinstance(laws, tuple) and len(found) < len(names)):
        raise InputError(
            f"Say with {flag} which keys of {place} the contract means. "
            f"It has: {', '.join(stored) or '(none)'}."
        )
    return found


def known_key(key: str, stored: Sequence[str], place: object) -> str:
    if key not in stored:
        raise InputError(f"{place} has no {key!r}. {suggest(key, stored)}")
    return key


def structure_keys(laws: Laws, *, has_cell: bool) -> dict[Any, str]:
    """The part of a structure for each input that its law or its name shows to be one."""
    found = {}
    for name, law in by_name(laws).items():
        if not isinstance(law, Law):
            continue
        if law.bare in (point, cell):
            found[name] = "pos" if law.bare == point else "cell"
        elif law.traits.graphs_along:
            found[name] = "batch"
        elif name in _PARTS or (isinstance(name, int) and law.axes):
            found[name] = _PARTS.get(name, "z")
    return {name: key for name, key in found.items() if has_cell or key != "cell"}


def structure_parts(structure: Structure) -> list[str]:
    """Every key that `structure_value` knows."""
    return [*_PARTS, *structure.info, *structure.arrays]


def structure_value(structure: Structure, key: str) -> Any:
    if key == "batch":
        return np.zeros(len(structure.z), dtype=np.int64)
    if key in _PARTS:
        return getattr(structure, _PARTS[key])
    stored = structure.info.get(key)
    return np.asarray(stored) if isinstance(stored, str) else structure.label(key)
