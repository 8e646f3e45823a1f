"""What the recipes that read structures share: their batches, and predictions for a file."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from equipact.data import Structure, read_structures
from equipact.data.elements import check_elements
from equipact.data.predictions import Row, write_predictions
from equipact.train.batches import device_of, to_device
from equipact.train.datasets import join_graphs
from equipact.train.recipe import Batch, ConfigT, Recipe

INPUTS = ("pos", "z", "batch", "cell", "pbc")


class StructureRecipe(Recipe[ConfigT]):
    """The metadata holds "elements", and "periodic" if the model's results need a cell."""

    @classmethod
    def extras(cls, settings: Mapping[str, Any]) -> tuple[str, ...]:
        return ("atoms",)

    def length_unit(self) -> float:
        """Return what to multiply a file's lengths by, to get the model's."""
        return 1.0

    @abstractmethod
    def rows(self, model: nn.Module, batch: Batch, frames: Sequence[Structure]) -> Iterator[Row]:
        """Yield the predictions for each frame of a batch."""

    def geometry(self, structure: Structure) -> Batch:
        check_elements(structure, self.metadata["elements"])
        length = self.length_unit()
        return {
            "z": torch.from_numpy(structure.z),
            "pos": torch.tensor(structure.pos * length, dtype=self.dtype),
            "cell": torch.tensor(structure.cell[None] * length, dtype=self.dtype),
            "pbc": torch.from_numpy(structure.pbc[None]),
        }

    def audit_example(self, batch: Batch) -> Any:
        periodic = self.metadata.get("periodic") or batch["pbc"].any()
        return {key: batch[key] for key in (INPUTS if periodic else INPUTS[:3])}

    def predict(self, model: nn.Module, source: Path, out: Path) -> int:
        def stream(frames: Iterator[Structure]) -> Iterator[Row]:
            while chunk := list(itertools.islice(frames, self.config.batch_size)):
                batch = join_graphs([self.geometry(frame) for frame in chunk])
                yield from self.rows(model, to_device(batch, device_of(model), self.config), chunk)

        return write_predictions(out, stream(read_structures(source)))
