"""What the recipes that read structures share: their batches, and predictions for a file."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from equipact.data import Structure, read_structures
from equipact.data.elements import check_elements
from equipact.data.legacy import had_other_atoms, read_legacy
from equipact.data.paths import Sources, paths_of
from equipact.data.predictions import Row, write_predictions
from equipact.data.structures import structure_files
from equipact.data.units import conversion
from equipact.errors import InputError
from equipact.train.batches import device_of, to_device
from equipact.train.config import Config
from equipact.train.datasets import NEIGHBOR_LIST, join_graphs
from equipact.train.recipe import Batch, ConfigT, Recipe
from equipact.utils.notices import notify, without_repeats
from equipact.utils.progress import track

INPUTS = ("pos", "z", "batch", "cell", "pbc")
_FILES_COMPARED = 10


class StructureRecipe(Recipe[ConfigT]):
    """The metadata holds "elements", and "periodic" if the model's results need a cell."""

    @classmethod
    def extras(cls, settings: Mapping[str, Any]) -> tuple[str, ...]:
        return ("atoms",)

    @classmethod
    def read_own(cls, sources: Sources, config: Config) -> list[Structure]:
        """Read a run's training or test files."""
        read = read_legacy if config.legacy_reader else read_structures
        return list(track(read(sources), "Reading frames"))

    def read_other(self, sources: Sources) -> Iterator[Structure]:
        """Read files for a trained model, which needs misread units to be misread again."""
        if not self.config.legacy_reader:
            return read_structures(sources)
        if self.misread_units(self.own_files()):
            return read_legacy(sources)
        if not self.own_files() and (misreading := self.misread_units(sources)):
            notify(
                f"This run is from an earlier release, which misread such files: {misreading} "
                "They are now read as they state. If its training files, which are gone, were like "
                "them, the model learnt in the wrong units: train a new run."
            )
        return read_structures(sources)

    def own_files(self) -> list[Path]:
        """Return the training files that are still there."""
        return [path for path in paths_of(self.config.model_dump()["data"]) if path.exists()]

    def misreading(self) -> str | None:
        files = [file for path in self.own_files() for file in structure_files(path)]
        file = None
        with without_repeats(shown=False), suppress(InputError):
            file = next(filter(had_other_atoms, files[:_FILES_COMPARED]), None)
        if file:
            notify(
                f"This run is from an earlier release, which misread the atoms of {file}. They are "
                "now read correctly, so the model learnt other structures: train a new run."
            )
        return self.misread_units(self.own_files())

    def misread_units(self, sources: Sources) -> str | None:
        """Compare the first frames of the first files, as they are read now and as they were."""
        files = (
            [file for path in paths_of(sources) for file in structure_files(path)]
            if sources
            else []
        )
        with without_repeats(shown=False), suppress(InputError):
            for file in files[:_FILES_COMPARED]:
                new, old = next(read_structures(file)), next(read_legacy(file))
                if new.pbc.any() and not old.pbc.any():
                    return f"it ignored the cell of {file}."
                for quantity, (now, then) in self.units_now_and_then(new, old).items():
                    if conversion(now, then) != 1:
                        return f"it took the {quantity} in {file} as {then}, not as {now}."
        return None

    def units_now_and_then(self, new: Structure, old: Structure) -> dict[str, tuple[str, str]]:
        return {"length": (new.units.get("length", "angstrom"), "angstrom")}

    @abstractmethod
    def rows(self, model: nn.Module, batch: Batch, frames: Sequence[Structure]) -> Iterator[Row]:
        """Yield the predictions for each frame of a batch."""

    def geometry(self, structure: Structure) -> Batch:
        check_elements(structure, self.metadata["elements"])
        return {
            "z": torch.from_numpy(structure.z),
            "pos": torch.tensor(structure.pos, dtype=self.dtype),
            "cell": torch.tensor(structure.cell[None], dtype=self.dtype),
            "pbc": torch.from_numpy(structure.pbc[None]),
        }

    def inputs(self, batch: Batch) -> Batch:
        """The model's arguments, with the neighbor list if the data set has kept one."""
        return {key: batch[key] for key in (*INPUTS, *NEIGHBOR_LIST) if key in batch}

    def audit_example(self, batch: Batch) -> Any:
        periodic = self.metadata.get("periodic") or batch["pbc"].any()
        return {key: batch[key] for key in (INPUTS if periodic else INPUTS[:3])}

    def predict(self, model: nn.Module, source: Sources, out: Path) -> int:
        def stream(frames: Iterator[Structure]) -> Iterator[Row]:
            while chunk := list(itertools.islice(frames, self.config.batch_size)):
                batch = join_graphs([self.geometry(frame) for frame in chunk])
                yield from self.rows(model, to_device(batch, device_of(model), self.config), chunk)

        return write_predictions(out, track(stream(self.read_inputs(source)), "Predicting"))

    def read_inputs(self, sources: Sources) -> Iterator[Structure]:
        """Read frames to predict for."""
        return self.read_other(sources)
