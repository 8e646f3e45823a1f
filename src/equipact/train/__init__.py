"""One training loop, the recipes that run on it, and the run folders that it writes.

Names resolve on first use, so that the command line can list the recipes without importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from equipact.train.run import Run, load, open_run
    from equipact.train.start import train
    from equipact.train.use import evaluate, predict

__all__ = ["Run", "evaluate", "load", "open_run", "predict", "train"]

_HOME = {"train": "start", "evaluate": "use", "predict": "use"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOME.get(name, 'run')}"), name)
