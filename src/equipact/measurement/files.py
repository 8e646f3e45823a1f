"""Files of structures, images or arrays as a data set for `measure`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from equipact.contracts import Contract
from equipact.contracts.containers import is_from
from equipact.contracts.leaves import flatten
from equipact.data import Structure, read_images, read_structures
from equipact.data.arrays import ARRAY_SUFFIXES, read_arrays
from equipact.data.examples import arrange
from equipact.data.image_set import UNLABELLED
from equipact.data.keys import (
    USUAL_TARGETS,
    FileKeys,
    by_name,
    holds_structures,
    nested,
    same_keys,
    takes_atoms,
)
from equipact.data.targets import StructureTargets
from equipact.errors import InputError
from equipact.measurement.dataset import Dataset, Item, chosen, with_batch_axis
from equipact.utils.progress import track


@dataclass(frozen=True)
class Reader:
    """Reads examples as the model takes them, as `audit` does, and their labels if `labelled`."""

    contract: Contract
    model: Any
    keys: FileKeys = field(default_factory=FileKeys)
    size: int | None = None
    numpy: bool = False
    labelled: bool = True

    def read(self, paths: Sequence[Path]) -> Dataset:
        parts = [self._file(path) for path in dict.fromkeys(paths)]
        ends = np.cumsum([part.count or 0 for part in parts])

        def read(rows: Iterable[int]) -> Iterator[Item]:
            places = np.fromiter(rows, int)
            shares = np.split(places, np.searchsorted(places, ends[:-1]))
            for part, share, start in zip(parts, shares, [0, *ends], strict=False):
                yield from part.read(share - start)

        if len(classes := {part.classes for part in parts} - {()}) > 1:
            raise InputError("These image sets have different classes. Measure each one apart.")
        notes = dict.fromkeys(note for part in parts for note in part.notes)
        return Dataset(parts[0].first, int(ends[-1]), read, list(notes), next(iter(classes), ()))

    def _file(self, path: Path) -> Dataset:
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        arrays = read_arrays(path) if path.suffix.lower() in ARRAY_SUFFIXES else {}
        laws = flatten(self.contract.inputs).values()
        # Bytes are pictures, to be scaled to [0, 1]. Other arrays reach the model as they are.
        is_pictures = not arrays or (
            any(array.dtype == np.uint8 and array.ndim > 2 for array in arrays.values())
            and not any(law.traits.pixels for law in flatten(self.contract.outputs).values())
            and self.keys == FileKeys()
        )
        if len(laws) == 1 and all(law.traits.pixels for law in laws) and is_pictures:
            return self._images(path)
        if self.size is not None:
            raise InputError(f"--size resizes pictures, and {path} is not read as pictures.")
        if not arrays or holds_structures(arrays, self.contract.inputs):
            return self._structures(path)
        return self._arrays(path, arrays)

    @cached_property
    def _targets(self) -> StructureTargets:
        kinds = (("ase", "BaseCalculator"), ("equipact", "ForceField"))
        in_ev = takes_atoms(self.contract.inputs) or any(is_from(self.model, *k) for k in kinds)
        return StructureTargets(self.contract.outputs, self.keys, in_ev=in_ev)

    def _example(self, content: Any) -> Any:
        return arrange(content, self.contract.inputs, self.model, self.numpy)

    def _target(self, labels: dict[Any, Any]) -> Any:
        return nested(self.contract.outputs, labels) if labels else None

    def _images(self, path: Path) -> Dataset:
        everything = read_images(path, size=self.size)
        images = everything.split("test") or everything
        notes = [f"Of {path}, the test split was used."] * (len(images) < len(everything))
        notes += [f"{len(images.skipped):,} files could not be read."] * bool(images.skipped)
        is_numbered = all(name.isdecimal() for name in images.classes)
        (law,) = flatten(self.contract.inputs).values()
        output, *more = flatten(self.contract.outputs).values()
        is_scores = not more and (output.traits.invariant or output.traits.classes)
        has_classes = self.labelled and is_scores and not self.contract.unordered

        def at(row: int) -> Item:
            label = int(images.labels[row])
            target = None if label == UNLABELLED or not has_classes else label
            if target is not None and images.classes and is_numbered:
                target = int(images.classes[label])
            name = (
                f"{path / images.names[row]}" if path.is_dir() else f"{path}: {images.names[row]}"
            )
            picture = law.channels_back(images.batch([row])["image"], self.contract.group.dim or 2)
            return Item(self._example(picture), target, name)

        classes = images.classes if has_classes and not is_numbered else ()
        return Dataset(at(0), len(images), lambda rows: map(at, rows), notes, classes)

    def _structures(self, path: Path) -> Dataset:
        if self.keys.inputs:
            raise InputError("--input-key is for arrays. A structure's parts go by their laws.")

        def item(structure: Structure) -> Item:
            labels = self._targets.of(structure) if self.labelled else {}
            atoms = self._targets.in_angstrom(structure).to_atoms()
            return Item(self._example(atoms), self._target(labels), structure.source)

        frames = read_structures(path)
        first = item(next(frames))
        # A pass of its own, so that frames can be drawn at random and none be kept in memory.
        count = 1 + sum(1 for _ in track(frames, "Reading frames"))
        return Dataset(first, count, lambda rows: map(item, chosen(read_structures(path), rows)))

    def _arrays(self, path: Path, arrays: Mapping[str, Any]) -> Dataset:
        self.keys.refuse_reading("structure files")
        laws = self.contract.inputs
        inputs = self.keys.of_inputs(laws, list(arrays), same_keys(by_name(laws), arrays), path)
        targets = self._target_keys([key for key in arrays if key not in inputs.values()], path)
        counts = {key: arrays[key].shape[:1] for key in chain(inputs.values(), targets.values())}
        if len(set(counts.values())) > 1 or (count := min(counts.values())) in ((), (0,)):
            shapes = ", ".join(f"{key} {arrays[key].shape}" for key in counts)
            raise InputError(f"{path} needs its examples on axis 0 of each array. It has {shapes}.")

        def at(row: int) -> Item:
            rows = {
                str(name): with_batch_axis(arrays[key][row], by_name(laws)[name], self.contract)
                for name, key in sorted(inputs.items())
            }
            target = self._target({name: arrays[key][row] for name, key in targets.items()})
            return Item(self._example(rows), target, f"{path}, row {row}")

        notes = [f"Labels of {path}: {', '.join(targets.values())}."] * bool(targets)
        return Dataset(at(0), count[0], lambda rows: map(at, rows), notes)

    def _target_keys(self, stored: Sequence[str], place: object) -> dict[Any, str]:
        """Labels are optional, unless the user names some."""
        laws = self.contract.outputs
        usual = len(by_name(laws)) == 1 and set(USUAL_TARGETS) & set(stored)
        if self.labelled and (self.keys.targets or usual or same_keys(by_name(laws), stored)):
            return self.keys.of_targets(laws, stored, place)
        return {}
