"""`train`: from a request to a finished run folder."""

import json
import math
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from equipact.data import run_files as files
from equipact.errors import InputError, explaining_memory_errors, require, users_code
from equipact.train.card import describe_classes
from equipact.train.config import Config
from equipact.train.engine import TrainingError, launch, on_all, on_leader
from equipact.train.logger import TrainingLogger
from equipact.train.loop import Loop
from equipact.train.provenance import check_same_data, describe_data
from equipact.train.recipes import find_recipe
from equipact.train.results import write_results
from equipact.train.run import Run, remove_files
from equipact.train.settings import check_request, check_unused
from equipact.train.storage import replacing
from equipact.user_code import file_in, load_object
from equipact.utils.notices import without_repeats
from equipact.utils.progress import showing_progress

if TYPE_CHECKING:
    from lightning_fabric import Fabric

LOCK = ".lock"


def train(
    recipe: str | Path | None,
    out: str | Path,
    *,
    preset: str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Train a recipe, or what a TOML file describes, and return what `metrics.json` holds.

    `settings` override the file, which overrides the preset. With `resume`, a run in `out` resumes
    from its checkpoint, and `recipe` may be None. A run in `out` is replaced only with `overwrite`.

    >>> train("nbody", "runs/nbody", epochs=2)["test"]["mse"]  # doctest: +SKIP
    """
    started = time.monotonic()
    folder = Path(out).expanduser()
    request, resumed = check_request(
        recipe, folder, preset=preset, resume=resume, overwrite=overwrite, **settings
    )
    with without_repeats(shown=False):  # Some defaults depend on the data, which is read again.
        config = request.config(preset, settings, resumed)
    fabric = launch(config)
    leads = fabric.is_global_zero
    shown, tensorboard = progress and leads, config.tensorboard and leads
    logger = TrainingLogger(folder, shown=shown, tensorboard=tensorboard)
    try:
        with without_repeats(shown=leads), showing_progress(shown), ExitStack() as held:
            if not (resumed or overwrite):
                on_leader(fabric, lambda: check_unused(folder))
            loop = on_all(
                fabric, lambda: _prepare(fabric, request.recipe_name, config, resumed, logger)
            )
            on_leader(fabric, lambda: _start_run(loop, held, resumed is not None, overwrite))
            if factories := ", ".join(config.factories().values()):
                held.enter_context(users_code(f"Training {factories}"))
            loop.fit(started + 60 * (config.max_minutes or math.inf))
            return on_leader(fabric, lambda: write_results(loop))
    except TrainingError:
        if leads:
            raise
        # The first process reports it. Fabric would kill that one if another ended in failure.
        raise SystemExit(0) from None


@explaining_memory_errors("reading the data and building the model", "Use less of either.")
def _prepare(
    fabric: "Fabric", name: str, config: Config, resumed: Run | None, logger: TrainingLogger
) -> Loop:
    """Do all that can fail on the user's input, before anything in the folder is touched."""
    # Not in the recipe, whose `prepare` also reads the data of runs that the user has not trusted.
    for setting, factory in config.factories().items():
        if not (file := file_in(factory)).is_file():
            raise InputError(f"--{setting}: {file} does not exist. Give the place where it is.")
        load_object(factory)
    for setting in config.run_fields:
        if getattr(config, setting) == logger.folder.resolve():
            raise InputError(f"--out would replace the run of --{setting}. Give another folder.")
    data = find_recipe(name).prepare(config)
    run = Run(logger.folder, name, config, data.metadata, describe_data(config, data))
    if resumed is not None:
        check_same_data(resumed, config, data)
        run = replace(run, data=resumed.data)
    # The model is built from the metadata as it will be read back.
    metadata = resumed.metadata if resumed else json.loads(json.dumps(run.metadata))
    loop = Loop(fabric, replace(run, metadata=metadata), data, logger)
    if resumed is not None:
        loop.restore()
        loop.run.warn_if_misread()
    if loop.state.progress.step > loop.plan.steps:
        raise InputError(
            f"{run.folder} is at step {loop.state.progress.step}, past the {loop.plan.steps} steps "
            "that you ask for. Ask for a longer run, or leave the length out."
        )
    return loop


def _start_run(loop: Loop, held: ExitStack, resuming: bool, overwrite: bool) -> None:
    """Lock the folder against a second run, and write what is known before training."""
    run, folder = loop.run, loop.run.folder
    filelock = require("filelock", "train")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held.enter_context(filelock.FileLock(folder / LOCK, timeout=0))
    except filelock.Timeout:
        raise InputError(f"Another process is training in {folder}. Stop it first.") from None
    if not (resuming or overwrite):
        check_unused(folder)  # Another run may have finished here while the data was read.
    if resuming and not loop.checkpoint.exists() and (folder / files.WEIGHTS).exists():
        raise InputError(
            f"{loop.checkpoint} is missing, so this run cannot resume. Its weights still load. "
            "Restore the checkpoint, or start again with --overwrite."
        )
    remove_files(folder, files.RESULTS if resuming else files.FILES)
    run.write_record()
    if (contract := loop.recipe.contract(loop.state.model)) is not None:
        with replacing(folder / files.CONTRACT) as partial:
            contract.save(partial)
    sizes = ", ".join(f"{count:,} {split}" for split, count in run.data["sizes"].items())
    if classes := run.metadata.get("classes"):
        sizes += f"; {describe_classes(classes)}"
    step = loop.state.progress.step
    loop.logger.say(
        f"{run.recipe_name}: {sizes}; {loop.plan.steps:,} steps on {loop.fabric.world_size} "
        f"{loop.fabric.device.type} process(es)"
        + (f"; resuming after step {step:,}" if step else "")
    )
