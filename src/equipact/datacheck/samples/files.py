"""Read a data file into the inputs and targets that a contract names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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
    takes_atoms,
)
from equipact.data.paths import PathList, Sources, existing_paths
from equipact.data.targets import StructureTargets
from equipact.datacheck.report.results import DataReport
from equipact.errors import InputError
from equipact.utils.notices import notify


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
    sources: Sources,
    contract: Contract,
    names: FileKeys,
    *,
    as_atoms: bool,
    most_images: int,
    seed: int,
) -> DataFile:
    paths = existing_paths(sources)
    parts = [read_arrays(p) if p.suffix.lower() in ARRAY_SUFFIXES else {} for p in paths]
    arrays = parts[0]
    laws = list(flatten(contract.inputs).values())
    if len(laws) == 1 and laws[0].traits.pixels:
        outputs = [law.bare for law in flatten(contract.outputs).values()]
        is_classified = len(outputs) == 1 and (
            outputs[0].traits.invariant or outputs[0].traits.classes
        )
        has_numbers = any(arrays[k].dtype.kind == "f" for k in USUAL_TARGETS if k in arrays)
        if is_classified and not has_numbers and names == FileKeys():
            return _images(paths, most_images, seed, swaps=outputs[0].traits.classes)
    wants_atoms = isinstance(contract.inputs, dict) and "positions" in contract.inputs
    if all(not part or holds_structures(part, contract.inputs) for part in parts):
        return _structures(paths, contract, names, as_atoms and wants_atoms)
    names.refuse_reading("structure files")
    same = same_keys(by_name(contract.inputs), arrays)
    inputs = names.of_inputs(contract.inputs, list(arrays), same, paths[0])
    targets = names.of_targets(contract.outputs, list(arrays), paths[0])

    def joined(key: str) -> Any:
        found = [part[known_key(key, list(part), p)] for p, part in zip(paths, parts, strict=True)]
        if len(found) == 1:
            return found[0]
        if len({array.shape[1:] for array in found}) > 1 or not found[0].ndim:
            shapes = ", ".join(str(array.shape) for array in found)
            raise InputError(f"{key!r} of {paths} cannot be joined on axis 0: it has {shapes}.")
        return np.concatenate(found)

    return DataFile(
        nested(contract.inputs, {name: joined(key) for name, key in inputs.items()}),
        nested(contract.outputs, {name: joined(key) for name, key in targets.items()}),
        None if names.groups is None else joined(names.groups),
    )


def _images(path: PathList, most: int, seed: int, *, swaps: bool) -> DataFile:
    images = read_images(path).labelled()
    if not len(images):
        raise InputError(f"{path} has no labels. Put images in a folder for each class.")
    drawn = np.sort(np.random.default_rng(seed).permutation(len(images))[:most])
    batch = images.batch(drawn)
    labels = batch["label"].numpy()
    # FileKeys read better in a report, but a reflection swaps classes by their numbers.
    named = labels if swaps or not images.classes else np.array(images.classes)[labels]
    return DataFile(batch["image"], named, None, len(images), drawn.tolist())


def _structures(path: PathList, contract: Contract, names: FileKeys, as_atoms: bool) -> DataFile:
    reader = StructureTargets(contract.outputs, names, in_ev=takes_atoms(contract.inputs))
    stored = list(read_structures(path))
    structures = list(map(reader.in_angstrom, stored))
    first = structures[0]
    labels = [*first.info, *first.arrays]
    defaults = structure_keys(contract.inputs, has_cell=any(s.pbc.any() for s in structures))
    defaults |= {name: name for name in by_name(contract.inputs) if name in labels}
    inputs = names.of_inputs(contract.inputs, structure_parts(first), defaults, path)
    rows = [reader.of(structure, required=True) for structure in stored]
    targets = {name: [row[name] for row in rows if name in row] for name in rows[0]}
    for name in {name for row in rows for name in row}:
        if lacking := [s for s, row in zip(stored, rows, strict=True) if name not in row]:
            if name != "stress" or len(targets) == 1:  # Molecules among cells have no stress.
                raise InputError(lacking[0].lacks(str(name)))
            notify(f"{lacking[0].source} has no stress, so no frame's stress is checked.")
            targets.pop(name, None)
    # A box round a molecule is no part of its pose.
    boxless = [replace(s, cell=s.cell * s.pbc.any()) for s in structures]

    def columns(laws: Laws, keys: Mapping[Any, str]) -> Any:
        return nested(laws, {n: [structure_value(s, k) for s in boxless] for n, k in keys.items()})

    groups = names.groups and [
        s.info.get(known_key(names.groups, list(s.info), s.source)) for s in structures
    ]
    return DataFile(
        [s.to_atoms() for s in structures] if as_atoms else columns(contract.inputs, inputs),
        nested(contract.outputs, targets),
        groups,
    )
