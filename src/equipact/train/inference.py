"""Use a trained run: measure it on labelled data, audit it, and write its predictions."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from equipact.data.image_set import SPLITS
from equipact.data.paths import Sources, existing_paths, paths_of
from equipact.errors import InputError, explaining_memory_errors, suggest
from equipact.train.batches import InOrder, device_of, to_device
from equipact.train.overrides import check_prediction, with_overrides
from equipact.train.provenance import check_same_data, warn_if_trained_on
from equipact.train.recipe import Data, Dataset, Metrics
from equipact.train.run import Run, open_run
from equipact.train.settings import check_paths
from equipact.train.storage import FORMAT, replacing
from equipact.utils.notices import without_repeats
from equipact.utils.progress import showing_progress
from equipact.utils.seeding import seeded

AUDITED_SAMPLES = 2
_SMALLER = "Give a lower --batch-size, or fewer or smaller samples."


@without_repeats()
@explaining_memory_errors("evaluating", _SMALLER)
def evaluate(
    folder: str | Path,
    data: Sources | None = None,
    *,
    labels: Sources | None = None,
    split: Literal["train", "validation", "test"] | None = None,
    device: str = "cpu",
    audit: bool = True,
    progress: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Measure a run on all of some labelled files, or on a split of its own training data.

    The metrics are under "test", and the audit of the weights, a separate claim, under "audit".
    `labels` is a CSV file for `data`, for a recipe that takes one. `split` is by default "test".
    `settings` are `batch_size`, and the keys and units of `data`, such as `energy_key`.

    >>> evaluate("runs/ethanol", "hot_frames.xyz")["test"]["force_mae"]  # doctest: +SKIP
    """
    check_split(split, data)
    split = split or "test"
    run = open_run(folder)
    reading = with_overrides(run, {"labels": labels, **settings}, has_data=data is not None)
    model = run.load_model(device)
    with showing_progress(progress):
        if data is None:
            dataset = _own_split(run, split)
        else:
            dataset = reading.recipe.read_dataset(existing_paths(data))
            warn_if_trained_on(run, data)
        metrics = measure_test(reading, model, dataset)
    report = audit_model(run, dataset) if audit else None
    return {
        "format": FORMAT,
        "recipe": run.recipe_name,
        "data": f"the {split} split" if data is None else str(paths_of(data)),
        "samples": len(dataset),
        "units": run.metadata.get("units", {}),
        "test": metrics,
        "audit": summarise_audit(report, run.recipe.contract(model)) if report else None,
    }


def check_split(split: str | None, data: Sources | None) -> None:
    if split is not None and data is not None:
        raise InputError(
            "--split chooses from the data that a run was trained on. Leave out --data, or leave "
            f"out --split and give a file or folder with only the {split} samples."
        )


@without_repeats()
@explaining_memory_errors("predicting", _SMALLER)
def predict(
    folder: str | Path,
    data: Sources,
    out: str | Path,
    *,
    device: str = "cpu",
    overwrite: bool = False,
    progress: bool = False,
    **settings: Any,
) -> int:
    """Stream a run's predictions for `data` into `out`, and return their number.

    `out` appears only when it is complete. `settings` are as for `evaluate`.

    >>> predict("runs/ethanol", "frames.xyz", "predicted.csv")  # doctest: +SKIP
    """
    sources, out = existing_paths(data), Path(out).expanduser()
    run = open_run(folder)
    check_prediction(run, sources, out, overwrite)
    recipe = with_overrides(run, settings, has_data=True).recipe
    model = run.load_model(device)
    with showing_progress(progress), torch.no_grad(), seeded(run.config.seed, device_of(model)):
        if run.config.predicts_files:
            return recipe.predict_files(model, sources, out, overwrite)
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as partial:
            return recipe.predict(model, sources, partial)


def measure_test(run: Run, model: nn.Module, dataset: Dataset) -> Metrics:
    device = device_of(model)
    with torch.no_grad(), seeded(run.config.seed, device):
        return run.recipe.evaluate(model, InOrder(dataset, run.config, device, "Evaluating"))


def audit_model(run: Run, dataset: Dataset) -> Any:
    """Audit the stored weights on the first samples, if the recipe has something to audit."""
    recipe, model = run.recipe, run.load_model()
    batch = dataset.batch(np.arange(min(AUDITED_SAMPLES, len(dataset))))
    example = recipe.audit_example(to_device(batch, torch.device("cpu"), run.config))
    contract = recipe.contract(model)
    if example is None or contract is None:
        return None
    from equipact.auditor import audit

    return audit(model, contract, example, seed=run.config.seed)


def audit_physics(run: Run, dataset: Dataset) -> Any:
    """Audit the physical claims of the stored weights, if the recipe makes any."""
    model = run.load_model()
    if (found := run.recipe.physical_audit(model, dataset)) is None:
        return None
    from equipact.auditor import audit

    return audit(model, *found, seed=run.config.seed)


def summarise_audit(report: Any, contract: Any) -> dict[str, Any]:
    found = report.to_dict()
    return {"group": str(contract.group), **{k: found[k] for k in ("verdict", "defect", "cause")}}


def own_data(run: Run) -> Data:
    """Read and split again the data that a run was trained on, which must be as it was."""
    try:
        check_paths(run.config)
    except InputError as error:
        raise InputError(
            f"{error} The run was trained on it. Give other data with --data."
        ) from None
    data = run.recipe.prepare(run.config)
    check_same_data(run, run.config, data)
    return data


def _own_split(run: Run, split: str) -> Dataset:
    if split not in SPLITS:
        raise InputError(f"There is no split {split!r}. {suggest(split, SPLITS)}")
    dataset: Dataset | None = getattr(own_data(run), split)
    if dataset is None:
        raise InputError(f"{run.folder} has no {split} split. Give a labelled file with --data.")
    return dataset
