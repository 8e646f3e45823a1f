"""Read a data file into the inputs and targets that a contract names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from equipact.contracts import Contract
from equipact.contracts.leaves import Laws, flatten
from equipact.data import read_images, read_structures
from equipact.data.arrays import ARRAY_SUFFIXES, read_arrays
from equipact.data.keys import (
    USUAL_INPUTS,
    USUAL_TARGETS,
    by_name,
    known_key,
    match_keys,
    nested,
    same_keys,
    structure_keys,
    structure_parts,
    structure_value,
)
from equipact.datacheck.report.results import DataReport
from equipact.errors import InputError


@dataclass(frozen=True)
class Names:
    """What the user calls things in the file: `KEY`, or `NAME=KEY` for a name in the contract."""

    inputs: Sequence[str] = ()
    targets: Sequence[str] = ()
    groups: str | None = None

    def input_keys(
        self, laws: Laws, stored: Sequence[str], defaults: Mapping[Any, str], path: Path
    ) -> dict[Any, str]:
        return match_keys(laws, stored, self.inputs, USUAL_INPUTS, defaults, "--input-key", path)

    def target_keys(self, laws: Laws, stored: Sequence[str], path: Path) -> dict[Any, str]:
        # Named targets are the only ones, so that one label of many can be checked.
        defaults = {} if self.targets else same_keys(by_name(laws), stored)
        return match_keys(laws, stored, self.targets, USUAL_TARGETS, defaults, "--target-key", path)


@dataclass(frozen=True)
class DataFile:
    """Of a large set of images only some are read: those at the places `drawn`, out of `count`."""

    inputs: Any
    targets: Any
    groups: Any
    count: int = 0
    drawn: Sequence[int] = ()

    def renumbered(self, report: DataReport) -> DataReport:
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
    labels = {*USUAL_TARGETS, *(key.rpartition("=")[2] for key in names.targets), names.groups}
    return {key: a[0] for key, a in arrays.items() if key not in labels and a.ndim and len(a)}


def read_data(
    path: Path, contract: Contract, names: Names, *, as_atoms: bool, most_images: int, seed: int
) -> DataFile:
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    arrays = read_arrays(path) if path.suffix.lower() in ARRAY_SUFFIXES else {}
    laws = list(flatten(contract.inputs).values())
    if len(laws) == 1 and laws[0].traits.pixels:
        outputs = [law.bare for law in flatten(contract.outputs).values()]
        is_classified = len(outputs) == 1 and (
            outputs[0].traits.invariant or outputs[0].traits.classes
        )
        has_numbers = any(arrays[k].dtype.kind == "f" for k in USUAL_TARGETS if k in arrays)
        if is_classified and not has_numbers and names == Names():
            return _images(path, most_images, seed, swaps=outputs[0].traits.classes)
    wants_atoms = isinstance(contract.inputs, dict) and "positions" in contract.inputs
    if not arrays or _holds_structures(arrays) or (wants_atoms and {"z", "pos"} <= arrays.keys()):
        return _structures(path, contract, names, as_atoms and wants_atoms)
    same = same_keys(by_name(contract.inputs), arrays)
    inputs = names.input_keys(contract.inputs, list(arrays), same, path)
    targets = names.target_keys(contract.outputs, list(arrays), path)
    groups = None if names.groups is None else arrays[known_key(names.groups, list(arrays), path)]
    return DataFile(
        nested(contract.inputs, {name: arrays[key] for name, key in inputs.items()}),
        nested(contract.outputs, {name: arrays[key] for name, key in targets.items()}),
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
    # Names read better in a report, but a reflection swaps classes by their numbers.
    named = labels if swaps or not images.classes else np.array(images.classes)[labels]
    return DataFile(batch["image"], named, None, len(images), drawn.tolist())


def _structures(path: Path, contract: Contract, names: Names, as_atoms: bool) -> DataFile:
    structures = list(read_structures(path))
    first = structures[0]
    labels = [*first.info, *first.arrays]
    defaults = structure_keys(contract.inputs, has_cell=any(s.pbc.any() for s in structures))
    defaults |= {name: name for name in by_name(contract.inputs) if name in labels}
    inputs = names.input_keys(contract.inputs, structure_parts(first), defaults, path)
    targets = names.target_keys(contract.outputs, labels, path)
    # A box round a molecule is no part of its pose.
    boxless = [replace(s, cell=s.cell * s.pbc.any()) for s in structures]

    def columns(laws: Laws, keys: Mapping[Any, str]) -> Any:
        return nested(laws, {n: [structure_value(s, k) for s in boxless] for n, k in keys.items()})

    groups = names.groups and [
        s.info.get(known_key(names.groups, list(s.info), s.source)) for s in structures
    ]
    return DataFile(
        [s.to_atoms() for s in structures] if as_atoms else columns(contract.inputs, inputs),
        columns(contract.outputs, targets),
        groups,
    )
