"""One training loop, the recipes that run on it, and the run folders that it writes.

Names resolve on first use, so that the command line can list the recipes without importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from equipact.train.inference import evaluate, predict
    from equipact.train.pipeline import train
    from equipact.train.run import Run, load, open_run

__all__ = ["Run", "evaluate", "load", "open_run", "predict", "train"]

_HOME = {"train": "pipeline", "evaluate": "inference", "predict": "inference"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOME.get(name, 'run')}"), name)
