"""The names of a run's own files, which are neither read as data nor written over."""

from collections.abc import Sequence
from pathlib import Path

from equipact.errors import InputError

RECORD = "run.json"
CONFIG = "config.toml"
CONTRACT = "contract.toml"
WEIGHTS = "weights.safetensors"
CHECKPOINT = "checkpoint.safetensors"
HISTORY = "metrics.csv"
CURVE = "curve.png"
EXAMPLES = "examples.png"
METRICS = "metrics.json"
AUDIT = "audit.json"
AUDIT_PAGE = "audit.html"
PHYSICS_PAGE = "potential-md.html"
TENSORBOARD = "tensorboard"
RESULTS = (METRICS, AUDIT, AUDIT_PAGE, PHYSICS_PAGE, CURVE, EXAMPLES)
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


def check_out(out: Path, overwrite: bool, sources: Sequence[Path] = ()) -> None:
    """Refuse an output that would replace the input, a file of a run, or unasked any other."""
    if out.is_dir():
        raise InputError(f"--out must be a file, and {out} is a folder.")
    check_not_own(out)
    if out.exists() and any(source.exists() and out.samefile(source) for source in sources):
        raise InputError(f"--out would replace the input, {out}. Give another name.")
    if out.exists() and not overwrite:
        raise InputError(f"{out} exists. Replace it with --overwrite, or give another --out.")
