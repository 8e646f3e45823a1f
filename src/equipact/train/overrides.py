"""What `evaluate` and `predict` may change of a run's settings, checked without torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from equipact.data.run_files import check_out
from equipact.errors import InputError, check_suffix
from equipact.train.run import Run


def with_overrides(run: Run, settings: Mapping[str, Any], *, has_data: bool) -> Run:
    """Return the run with the settings for reading other files, such as their keys and units."""
    config = run.config
    given = {name: value for name, value in settings.items() if value is not None}
    for name in given.keys() - {"batch_size"}:
        flag = f"--{name.replace('_', '-')}"
        if name not in config.file_fields:
            raise InputError(f"The recipe {run.recipe_name} takes no {flag}.")
        if not has_data:
            raise InputError(f"{flag} belongs to a file: give that with --data.")
    checked = config.from_layers(config.model_dump(), given)
    return replace(run, config=config.for_other_files({k: getattr(checked, k) for k in given}))


def check_prediction(run: Run, sources: Sequence[Path], out: Path, overwrite: bool) -> None:
    if not run.config.prediction_suffixes:
        raise InputError("This run is an encoder. To write its features, use: equipact embed")
    if not run.config.predicts_files:
        check_out(out, overwrite, sources)
        check_suffix(out, *run.config.prediction_suffixes)
