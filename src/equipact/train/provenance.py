"""Which data a run was trained on, and whether they are still the same."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from equipact.data.paths import Sources, paths_of
from equipact.data.run_files import WEIGHTS
from equipact.errors import InputError
from equipact.train.config import Config
from equipact.train.datasets import NEIGHBOR_LIST
from equipact.train.recipe import Data, Dataset
from equipact.train.run import Run
from equipact.train.tensor_files import checksum
from equipact.utils.notices import notify

_SAMPLES_HASHED = 16


def describe_data(config: Config, data: Data) -> dict[str, Any]:
    """Return `Run.data`: the sizes of the splits, and a hash for each setting that holds paths."""
    if not len(data.train):
        raise InputError("The training set is empty.")
    splits = {"train": data.train, "validation": data.validation, "test": data.test}
    sizes = {name: len(split) for name, split in splits.items() if split is not None}
    digests = {
        name: _digest(paths / WEIGHTS)
        if name in config.run_fields
        else _digest(paths, splits.get(name) or data.train)
        for name in config.path_fields()
        if (paths := getattr(config, name))
    }
    return {"sizes": sizes, "sha256": digests}


def check_same_data(run: Run, config: Config, data: Data) -> None:
    """Refuse data that would split differently from the run's. `config` says where they are now."""
    found = describe_data(config, data)
    hashes = found["sha256"].items()
    changed = [getattr(config, name) for name, d in hashes if run.data["sha256"].get(name) != d]
    same_files = found["sha256"] == run.data["sha256"]
    differences = _differences({**run.metadata, **run.data}, {**data.metadata, **found})
    if config.legacy_reader and same_files and differences:
        notify(
            f"{run.folder} was trained by an earlier release, which misread its data: read now, "
            f"the same files give other {' and '.join(differences)}. Train a new run to correct it."
        )
    elif found != run.data:
        or_misread = ", or the earlier release that began the run misread them"
        raise InputError(
            f"{', '.join(map(str, changed)) or 'The data'} is not what {run.folder} was trained "
            f"on: its contents have changed{or_misread * config.legacy_reader}. Give the original, "
            "or train on this in a new folder."
        )


def warn_if_trained_on(run: Run, paths: Sources) -> None:
    files = paths_of(paths)
    if all(map(Path.is_file, files)) and _digest(files) == run.data["sha256"].get("data"):
        notify(f"{files}: the run was trained on these samples, so this is no test error.")


def _differences(stored: Mapping[str, Any], found: Mapping[str, Any]) -> list[str]:
    """Name the exact facts that a corrected reader changes."""
    names = {"sizes": "split sizes", "elements": "elements", "periodic": "cells"}
    return [name for key, name in names.items() if stored.get(key) != found.get(key)]


def _digest(sources: Sources, samples: Dataset | None = None) -> str:
    """Hash files. A folder may be huge, or hold other things, so samples from it stand in."""
    digests = []
    for path in paths_of(sources):
        if samples is not None and path.is_dir():
            rows = np.linspace(0, len(samples) - 1, _SAMPLES_HASHED).astype(int)
            batch = samples.batch(np.unique(rows))
            digests.append(checksum({k: batch[k] for k in batch.keys() - NEIGHBOR_LIST}, ""))
            continue
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        if samples is not None and digests[-1] in digests[:-1]:
            raise InputError(f"{path} is a copy of another file in the same list. Leave it out.")
    return (
        digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
    )
