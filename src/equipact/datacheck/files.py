"""Read a data file into the inputs and targets that a contract names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from equipact.contracts import Contract
from equipact.contracts.leaves import Laws, flatten
from equipact.data import Structure, read_images, read_structures
from equipact.data.arrays import ARRAY_SUFFIXES, read_arrays
from equipact.datacheck.report import DataReport
from equipact.errors import InputError, suggest
from equipact.laws import Image, Law, ignore, scalar
from equipact.laws.finite import Labels

_STRUCTURE_FIELDS = {"positions": "pos", "pos": "pos", "numbers": "z", "z": "z", "cell": "cell"}
_USUAL_INPUTS = ("x", "inputs", "pos", "positions", "points", "images")
_USUAL_TARGETS = ("y", "targets", "target", "labels", "label", "energy")


@dataclass(frozen=True)
class Names:
    """What the user calls things in the file: `KEY`, or `NAME=KEY` for a name in the contract."""

    inputs: Sequence[str] = ()
    targets: Sequence[str] = ()
    groups: str | None = None


@dataclass(frozen=True)
class DataFile:
    """Of a large set of images only some are read: those at the places `drawn`, out of `count`."""

    inputs: Any
    targets: Any
    groups: Any
    count: int = 0
    drawn: Sequence[int] = ()

    def in_its_own_numbers(self, report: DataReport) -> DataReport:
        """Count and number the samples as the file does."""
        if len(self.drawn) == self.count:
            return report
        worst = tuple(replace(found, sample=self.drawn[found.sample]) for found in report.worst)
        note = f"{len(self.drawn):,} of the {self.count:,} images were read, drawn at random."
        return replace(
            report, samples=self.count, worst=worst, assumptions=(*report.assumptions, note)
        )


def first_example(path: Path, names: Names) -> Any:
    """Return the inputs of one sample, from which a preset may take its layout."""
    if path.suffix.lower() not in ARRAY_SUFFIXES or _holds_structures(arrays := read_arrays(path)):
        return {"pos": np.zeros((1, 3)), "z": np.ones(1)}
    labels = {*_USUAL_TARGETS, *(key.rpartition("=")[2] for key in names.targets), names.groups}
    return {key: a[0] for key, a in arrays.items() if key not in labels and a.ndim and len(a)}


def read_data(
    path: Path, contract: Contract, names: Names, *, as_atoms: bool, most_images: int, seed: int
) -> DataFile:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    arrays = read_arrays(path) if path.suffix.lower() in ARRAY_SUFFIXES else {}
    laws = list(flatten(contract.inputs).values())
    if len(laws) == 1 and isinstance(laws[0].bare, Image):
        outputs = [law.bare for law in flatten(contract.outputs).values()]
        is_classified = len(outputs) == 1 and (
            outputs[0] == scalar or isinstance(outputs[0], Labels)
        )
        has_numbers = any(arrays[k].dtype.kind == "f" for k in _USUAL_TARGETS if k in arrays)
        if is_classified and not has_numbers and names == Names():
            return _images(path, most_images, seed, swaps=outputs[0] != scalar)
    wants_atoms = isinstance(contract.inputs, dict) and "positions" in contract.inputs
    if not arrays or _holds_structures(arrays) or (wants_atoms and {"z", "pos"} <= arrays.keys()):
        return _structures(path, contract, names, as_atoms and wants_atoms)
    inputs = _keys(contract.inputs, names.inputs, _USUAL_INPUTS, list(arrays), "--input-key", path)
    targets = _keys(
        contract.outputs, names.targets, _USUAL_TARGETS, list(arrays), "--target-key", path
    )
    groups = None if names.groups is None else arrays[_known(names.groups, list(arrays), path)]
    return DataFile(
        _nested(contract.inputs, {name: arrays[key] for name, key in inputs.items()}),
        _nested(contract.outputs, {name: arrays[key] for name, key in targets.items()}),
        groups,
    )


def _holds_structures(arrays: Mapping[str, Any]) -> bool:
    return bool({"n_atoms", "nuclear_charges"} & arrays.keys()) or {"z", "R"} <= arrays.keys()


def _images(path: Path, most: int, seed: int, *, swaps: bool) -> DataFile:
    images = read_images(path).labelled()
    if not len(images):
        raise InputError(f"{path} has no labels. Put images in a folder for each class.")
    drawn = np.sort(np.random.default_rng(seed).permutation(len(images))[:most])
    batch = images.batch(drawn)
    labels = batch["label"].numpy()
    # Names read better in a report, but a mirror swaps classes by their numbers.
    named = labels if swaps or not images.classes else np.array(images.classes)[labels]
    return DataFile(batch["image"], named, None, len(images), drawn.tolist())


def _structures(path: Path, contract: Contract, names: Names, as_atoms: bool) -> DataFile:
    structures = list(read_structures(path))
    first = structures[0]
    labels = [*first.info, *first.arrays]
    fields = [
        key for key in _STRUCTURE_FIELDS if key != "cell" or any(s.pbc.any() for s in structures)
    ]
    inputs = _keys(
        contract.inputs, names.inputs, _USUAL_INPUTS, [*fields, *labels], "--input-key", path
    )
    targets = _keys(contract.outputs, names.targets, _USUAL_TARGETS, labels, "--target-key", path)

    def columns(laws: Laws, keys: Mapping[Any, str]) -> Any:
        return _nested(laws, {n: [_value(s, key) for s in structures] for n, key in keys.items()})

    groups = names.groups and [
        s.info.get(_known(names.groups, list(s.info), s.source)) for s in structures
    ]
    return DataFile(
        [s.to_atoms() for s in structures] if as_atoms else columns(contract.inputs, inputs),
        columns(contract.outputs, targets),
        groups,
    )


def _value(structure: Structure, key: str) -> Any:
    if key == "cell":
        return structure.cell * structure.pbc.any()
    if key in _STRUCTURE_FIELDS:
        return getattr(structure, _STRUCTURE_FIELDS[key])
    stored = structure.info.get(key)
    return np.asarray(stored) if isinstance(stored, str) else structure.label(key)


def _keys(
    laws: Laws,
    given: Sequence[str],
    usual: Sequence[str],
    stored: Sequence[str],
    flag: str,
    path: Path,
) -> dict[Any, str]:
    """Return the file's key for each name or place of the contract that the file has."""
    parts = (
        {0: laws}
        if isinstance(laws, Law)
        else dict(laws if isinstance(laws, dict) else enumerate(laws))
    )
    if not all(isinstance(law, Law) for law in parts.values()):
        raise InputError("A file cannot hold nested laws. Flatten the contract, or use check_data.")
    names = [name for name, law in parts.items() if law != ignore]
    found: dict[Any, str] = {}
    for item in given:
        name, _, key = item.rpartition("=")
        free = [key] if key in names else [n for n in names if n not in found]
        if (name and name not in names) or not free:
            raise InputError(f"{flag} {item} fits nothing in the contract, which has {names}.")
        found[name or free[0]] = _known(key, stored, path)
    # Named targets are the only ones, so that one label of many can be checked.
    if flag == "--input-key" or not given:
        found = {name: str(name) for name in names if name in stored} | found
    if not found and len(names) == 1:
        found = dict(zip(names, (key for key in usual if key in stored), strict=False))
    if not found or (isinstance(laws, tuple) and len(found) < len(names)):
        raise InputError(
            f"Say with {flag} which keys of {path} the contract means. "
            f"It has: {', '.join(stored) or '(none)'}."
        )
    return found


def _known(key: str, stored: Sequence[str], place: object) -> str:
    if key not in stored:
        raise InputError(f"{place} has no {key!r}. {suggest(key, stored)}")
    return key


def _nested(laws: Laws, values: dict[Any, Any]) -> Any:
    if isinstance(laws, Law):
        return values[0]
    return values if isinstance(laws, dict) else tuple(values.get(at) for at in range(len(laws)))
