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
    USUAL_TARGETS,
    FileKeys,
    by_name,
    holds_structures,
    known_key,
    nested,
    same_keys,
    structure_keys,
    structure_parts,
    structure_value,
)
from equipact.datacheck.report.results import DataReport
from equipact.errors import InputError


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


def read_data(
    path: Path, contract: Contract, names: FileKeys, *, as_atoms: bool, most_images: int, seed: int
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
        if is_classified and not has_numbers and names == FileKeys():
            return _images(path, most_images, seed, swaps=outputs[0].traits.classes)
    wants_atoms = isinstance(contract.inputs, dict) and "positions" in contract.inputs
    if not arrays or holds_structures(arrays, contract.inputs):
        return _structures(path, contract, names, as_atoms and wants_atoms)
    same = same_keys(by_name(contract.inputs), arrays)
    inputs = names.of_inputs(contract.inputs, list(arrays), same, path)
    targets = names.of_targets(contract.outputs, list(arrays), path)
    groups = None if names.groups is None else arrays[known_key(names.groups, list(arrays), path)]
    return DataFile(
        nested(contract.inputs, {name: arrays[key] for name, key in inputs.items()}),
        nested(contract.outputs, {name: arrays[key] for name, key in targets.items()}),
        groups,
    )


def _images(path: Path, most: int, seed: int, *, swaps: bool) -> DataFile:
    images = read_images(path).labelled()
    if not len(images):
        raise InputError(f"{path} has no labels. Put images in a folder for each class.")
    drawn = np.sort(np.random.default_rng(seed).permutation(len(images))[:most])
    batch = images.batch(drawn)
    labels = batch["label"].numpy()
    # FileKeys read better in a report, but a reflection swaps classes by their numbers.
    named = labels if swaps or not images.classes else np.array(images.classes)[labels]
    return DataFile(batch["image"], named, None, len(images), drawn.tolist())


def _structures(path: Path, contract: Contract, names: FileKeys, as_atoms: bool) -> DataFile:
    structures = list(read_structures(path))
    first = structures[0]
    labels = [*first.info, *first.arrays]
    defaults = structure_keys(contract.inputs, has_cell=any(s.pbc.any() for s in structures))
    defaults |= {name: name for name in by_name(contract.inputs) if name in labels}
    inputs = names.of_inputs(contract.inputs, structure_parts(first), defaults, path)
    targets = names.of_targets(contract.outputs, labels, path)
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
