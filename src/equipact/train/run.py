"""The run folder: what training writes, and how a model is rebuilt from it."""

from __future__ import annotations

import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from equipact.data.run_files import CONFIG, RECORD, WEIGHTS
from equipact.errors import InputError
from equipact.train.config import Config
from equipact.train.recipes import find_config, find_recipe
from equipact.train.storage import FORMAT, PARTIAL, read_json, write_json, write_text
from equipact.utils.notices import notify

# Torch is imported only to build a model, so that a command can check a run's record at once.
if TYPE_CHECKING:
    import torch
    from torch import nn

    from equipact.train.recipe import Recipe

# Readers of version 1, in release 0.1, ignored some of the units, keys and bands that files state.
READER = 2


@dataclass(frozen=True)
class Run:
    """A run folder. `data` holds the split sizes, and the SHA-256 of each file that was read."""

    folder: Path
    recipe_name: str
    config: Config
    metadata: Mapping[str, Any]
    data: Mapping[str, Any]

    @property
    def recipe(self) -> Recipe[Any]:
        return find_recipe(self.recipe_name)(self.config, self.metadata)

    def write_record(self) -> None:
        settings = self.config.model_dump(mode="json")
        record = {
            "format": FORMAT,
            "versions": {"equipact": version("equipact"), "torch": version("torch")},
            "reader": 1 if self.config.legacy_reader else READER,
            "recipe": self.recipe_name,
            "config": settings,
            "metadata": self.metadata,
            "data": self.data,
        }
        write_json(self.folder / RECORD, record)
        given = {key: value for key, value in settings.items() if value is not None}
        write_text(self.folder / CONFIG, tomli_w.dumps({"recipe": self.recipe_name, **given}))

    def new_model(self) -> nn.Module:
        """Build the model with the first weights that the seed gives."""
        from equipact.utils.seeding import seeded

        with seeded(self.config.seed):
            model = self.recipe.build_model()
        return model.double() if self.config.precision == "64" else model

    def load_model(self, device: str | torch.device = "cpu") -> nn.Module:
        """Return the model with its best weights, in eval mode."""
        from equipact.train.tensor_files import read_tensors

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
        self.warn_if_misread()
        return model.to(usable_device(device)).eval()

    def warn_if_misread(self) -> None:
        if self.config.legacy_reader and (misreading := self.recipe.misreading()):
            notify(
                f"{self.folder} was trained by an earlier release, which misread its data: "
                f"{misreading} The run keeps that reading. Train a new run to correct it."
            )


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
        config_type = find_config(record["recipe"])
        config = config_type.from_layers(config_type.before_added, record["config"])
        config = config.with_reader(legacy=record.get("reader", 1) == 1)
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


def usable_device(device: str | torch.device) -> torch.device:
    import torch

    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"Device {device!r} cannot be used: {error}") from error
