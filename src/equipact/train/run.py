"""The run folder: what training writes, and how a model is rebuilt from it."""

import hashlib
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
import tomli_w
import torch
from torch import nn

from equipact.data.run_files import CONFIG, RECORD, WEIGHTS
from equipact.errors import InputError
from equipact.train.config import Config
from equipact.train.recipe import Data, Dataset, Recipe
from equipact.train.recipes import find_recipe
from equipact.train.storage import (
    FORMAT,
    PARTIAL,
    checksum,
    read_json,
    read_tensors,
    write_json,
    write_text,
)
from equipact.utils.seeding import seeded


@dataclass(frozen=True)
class Run:
    """A run folder. `data` holds the split sizes, and the SHA-256 of each file that was read."""

    folder: Path
    recipe_name: str
    config: Config
    metadata: Mapping[str, Any]
    data: Mapping[str, Any]

    @classmethod
    def describe(cls, folder: Path, recipe_name: str, config: Config, data: Data) -> Self:
        if not len(data.train):
            raise InputError("The training set is empty.")
        splits = {"train": data.train, "validation": data.validation, "test": data.test}
        sizes = {name: len(split) for name, split in splits.items() if split is not None}
        paths = {name: getattr(config, name) for name in config.path_fields()}
        digests = {
            name: _digest(path, splits.get(name) or data.train)
            for name, path in paths.items()
            if path
        }
        return cls(folder, recipe_name, config, data.metadata, {"sizes": sizes, "sha256": digests})

    @property
    def recipe(self) -> Recipe[Any]:
        return find_recipe(self.recipe_name)(self.config, self.metadata)

    def write_record(self) -> None:
        settings = self.config.model_dump(mode="json")
        record = {
            "format": FORMAT,
            "versions": {"equipact": version("equipact"), "torch": str(torch.__version__)},
            "recipe": self.recipe_name,
            "config": settings,
            "metadata": self.metadata,
            "data": self.data,
        }
        write_json(self.folder / RECORD, record)
        given = {key: value for key, value in settings.items() if value is not None}
        write_text(self.folder / CONFIG, tomli_w.dumps({"recipe": self.recipe_name, **given}))

    def check_same_data(self, other: "Run") -> None:
        """Refuse data that would split differently from this run's."""
        if other.data == self.data:
            return
        changed = [
            str(getattr(other.config, name))
            for name, digest in other.data["sha256"].items()
            if self.data["sha256"].get(name) != digest
        ]
        raise InputError(
            f"{', '.join(changed) or 'The data'} is not what {self.folder} was trained on: its "
            "contents have changed. Give the original, or train on this in a new folder."
        )

    def new_model(self) -> nn.Module:
        """Build the model with the first weights that the seed gives."""
        with seeded(self.config.seed):
            model = self.recipe.build_model()
        return model.double() if self.config.precision == "64" else model

    def load_model(self, device: str | torch.device = "cpu") -> nn.Module:
        """Return the model with its best weights, in eval mode."""
        path = self.folder / WEIGHTS
        remedy = f"To write it from the checkpoint, run: {resume_command(self.folder)}"
        if not path.is_file():
            raise InputError(f"{path} does not exist. {remedy}")
        weights, _ = read_tensors(path, remedy)
        try:
            model = self.new_model()
        except (KeyError, TypeError) as error:
            raise InputError(
                f"{self.folder / RECORD} is damaged or was edited: {error!r}"
            ) from error
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(
                f"{path} does not fit the model that {self.folder / RECORD} describes. {error}"
            ) from error
        return model.to(usable_device(device)).eval()


def open_run(folder: str | Path) -> Run:
    """Read a run folder's record. The data that it was trained on is not needed."""
    path = Path(folder).expanduser() / RECORD
    if not path.is_file():
        raise InputError(
            f"{folder} is not a run folder: it has no {RECORD}. "
            "Give the folder that `equipact train` was given as --out."
        )
    record = read_json(path)
    try:
        config = find_recipe(record["recipe"]).config_type.from_layers(record["config"])
        return Run(path.parent, record["recipe"], config, record["metadata"], record["data"])
    except (KeyError, TypeError, AttributeError, InputError) as error:
        raise InputError(f"{path} is damaged or was edited: {error}") from error


def load(folder: str | Path, *, device: str | torch.device = "cpu") -> nn.Module:
    """Return the trained model of a run folder: in eval mode, in physical units, with `.contract`.

    Nothing in the folder is unpickled or run.

    >>> model = load("runs/nbody")  # doctest: +SKIP
    """
    return open_run(folder).load_model(device)


def resume_command(folder: Path) -> str:
    return f"equipact train --resume --out {shlex.quote(str(folder))}"


def remove_files(folder: Path, names: tuple[str, ...]) -> None:
    """Remove these files of a run, and whatever a killed process left half written."""
    for path in [*(folder / name for name in names), *folder.glob(f"{PARTIAL}*")]:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _digest(path: Path, samples: Dataset) -> str:
    """Hash a file. A folder may be huge, or hold other things, so samples from it stand in."""
    if path.is_dir():
        batch = samples.batch(np.unique(np.linspace(0, len(samples) - 1, 16).astype(int)))
        return checksum(batch, "")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def usable_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Device {device!r} cannot be used: {error}") from error
