"""The names of a run's own files, which are neither read as data nor written over."""

from pathlib import Path

from equipact.errors import InputError

RECORD = "run.json"
CONFIG = "config.toml"
CONTRACT = "contract.toml"
WEIGHTS = "weights.safetensors"
CHECKPOINT = "checkpoint.safetensors"
HISTORY = "metrics.csv"
CURVE = "curve.png"
METRICS = "metrics.json"
AUDIT = "audit.json"
AUDIT_PAGE = "audit.html"
TENSORBOARD = "tensorboard"
RESULTS = (METRICS, AUDIT, AUDIT_PAGE, CURVE)
# The record comes last, so that a folder that is cleared halfway is still known as a run.
FILES = (CHECKPOINT, WEIGHTS, *RESULTS, HISTORY, TENSORBOARD, CONTRACT, CONFIG, RECORD)


def belongs_to_run(path: Path) -> bool:
    """Say whether training writes this file. Other programs have a run.json too, but not both."""
    return (
        path.name in FILES
        and path.with_name(RECORD).is_file()
        and any(path.with_name(name).is_file() for name in (CONFIG, WEIGHTS))
    )


def check_not_own(path: Path) -> None:
    """Refuse to write a result over a file of any run."""
    if belongs_to_run(path) or belongs_to_run(path.resolve()):
        raise InputError(f"{path} is one of a run's own files. Give another name.")
