"""Use a trained run: measure it on labelled data, audit it, and write its predictions."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from equipact.data.image_set import SPLITS
from equipact.data.run_files import check_not_own
from equipact.errors import InputError, suggest
from equipact.train.batches import InOrder, device_of, to_device
from equipact.train.recipe import Data, Dataset, Metrics
from equipact.train.run import Run, open_run
from equipact.train.settings import check_paths
from equipact.train.storage import FORMAT, replacing
from equipact.utils.seeding import seeded

AUDITED_SAMPLES = 2


def evaluate(
    folder: str | Path,
    data: str | Path | None = None,
    *,
    labels: str | Path | None = None,
    split: Literal["train", "validation", "test"] | None = None,
    device: str = "cpu",
    audit: bool = True,
) -> dict[str, Any]:
    """Measure a run on all of a labelled file, or on a split of the data that it was trained on.

    The metrics are under "test", and the audit of the weights, a separate claim, under "audit".
    `labels` is a CSV file for `data`, for a recipe that takes one. `split` is by default "test".

    >>> evaluate("runs/ethanol", "hot_frames.xyz")["test"]["force_mae"]  # doctest: +SKIP
    """
    check_split(split, data)
    split = split or "test"
    run = open_run(folder)
    model = run.load_model(device)
    if data is None and labels is not None:
        raise InputError("--labels belongs to a file: give that with --data.")
    dataset = _own_split(run, split) if data is None else _read(run, data, labels)
    metrics = measure_test(run, model, dataset)
    report = audit_model(run, dataset) if audit else None
    return {
        "format": FORMAT,
        "recipe": run.recipe_name,
        "data": f"the {split} split" if data is None else str(data),
        "samples": len(dataset),
        "units": run.metadata.get("units", {}),
        "test": metrics,
        "audit": summarise_audit(report, run.recipe.contract(model)) if report else None,
    }


def check_split(split: str | None, data: str | Path | None) -> None:
    if split is not None and data is not None:
        raise InputError(
            "--split chooses from the data that a run was trained on. Leave out --data, or leave "
            f"out --split and give a file or folder with only the {split} samples."
        )


def check_out(out: Path, overwrite: bool, source: Path | None = None) -> None:
    """Refuse an output that would replace the input, a file of a run, or unasked any other."""
    if out.is_dir():
        raise InputError(f"--out must be a file, and {out} is a folder.")
    check_not_own(out)
    if out.exists() and source is not None and source.exists() and out.samefile(source):
        raise InputError(f"--out would replace the input, {source}. Give another name.")
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists. Replace it with --overwrite, or give another --out.")


def predict(
    folder: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    device: str = "cpu",
    overwrite: bool = False,
) -> int:
    """Stream a run's predictions for `data` into `out`, and return their number.

    `out` appears only when it is complete.

    >>> predict("runs/ethanol", "frames.xyz", "predicted.csv")  # doctest: +SKIP
    """
    source, out = Path(data).expanduser(), Path(out).expanduser()
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    run = open_run(folder)
    check_out(out, overwrite, source)
    model = run.load_model(device)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial, torch.no_grad(), seeded(run.config.seed, device_of(model)):
        return run.recipe.predict(model, source, partial)


def measure_test(run: Run, model: nn.Module, dataset: Dataset) -> Metrics:
    device = device_of(model)
    with torch.no_grad(), seeded(run.config.seed, device):
        return run.recipe.evaluate(model, InOrder(dataset, run.config, device))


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


def summarise_audit(report: Any, contract: Any) -> dict[str, Any]:
    found = report.to_dict()
    return {"group": str(contract.group), **{k: found[k] for k in ("verdict", "defect", "cause")}}


def _read(run: Run, data: str | Path, labels: str | Path | None) -> Dataset:
    if "labels" in run.config.path_fields():
        # The table that the run was trained with says nothing about other data.
        config = run.config.model_copy(update={"labels": labels and Path(labels).expanduser()})
        run = replace(run, config=config)
    elif labels is not None:
        raise InputError(f"The recipe {run.recipe_name} takes no --labels.")
    return run.recipe.read_dataset(Path(data).expanduser())


def own_data(run: Run) -> Data:
    """Read and split again the data that a run was trained on, which must be as it was."""
    try:
        check_paths(run.config)
    except InputError as error:
        raise InputError(
            f"{error} The run was trained on it. Give other data with --data."
        ) from None
    data = run.recipe.prepare(run.config)
    run.check_same_data(Run.describe(run.folder, run.recipe_name, run.config, data))
    return data


def _own_split(run: Run, split: str) -> Dataset:
    if split not in SPLITS:
        raise InputError(f"There is no split {split!r}. {suggest(split, SPLITS)}")
    dataset: Dataset | None = getattr(own_data(run), split)
    if dataset is None:
        raise InputError(f"{run.folder} has no {split} split. Give a labelled file with --data.")
    return dataset
