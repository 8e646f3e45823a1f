"""Turning command-line arguments into a model, a contract and examples."""

from __future__ import annotations

import importlib
import importlib.machinery
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from equipact.errors import ContractError, InputError, ModelError, suggest

if TYPE_CHECKING:
    from equipact.contracts import Contract


def load_object(reference: str) -> Any:
    """The object that `file.py:name` or `module:name` names."""
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise InputError(f"Write {reference!r} as file.py:factory or module:factory.")
    module = _import(source)
    if not hasattr(module, name):
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise InputError(f"{source} has no {name!r}. {suggest(name, public)}")
    return getattr(module, name)


def load_model(reference: str, weights: Path | None = None) -> Any:
    """Call the factory that `reference` names, and load the state dict in `weights` into it."""
    from torch import nn

    model = load_object(reference)
    if callable(model) and not isinstance(model, nn.Module):
        try:
            model = model()
        except Exception as error:
            raise ModelError(
                f"Your factory {reference} raised {type(error).__name__}: {error}\n"
                "It is called with no arguments, and returns the model."
            ) from error
    if weights is not None:
        if not isinstance(model, nn.Module):
            raise InputError(f"--weights needs a torch module, and {reference} returns none.")
        try:
            model.load_state_dict(read_state(weights))
        except RuntimeError as error:
            raise InputError(f"{weights} does not fit the model. {error}") from None
    return model


def load_contract(reference: str | Path, example: Any = None) -> Contract:
    """A contract from a TOML file, from `file.py:name`, or a preset by name."""
    from equipact.contracts import Contract, presets

    text = str(reference)
    if Path(text).is_file() or Path(text).suffix.lower() == ".toml":
        return Contract.load(text)
    if ":" not in text:
        return presets.named(text, example)
    found = load_object(text)
    found = found() if callable(found) else found
    if not isinstance(found, Contract):
        raise ContractError(f"{text} is a {type(found).__name__}, not a Contract.")
    return found


def users_frames(error: BaseException) -> str:
    """The last lines of the user's own code that an exception passed through."""
    package = str(Path(__file__).parents[1])
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((package, "<frozen"))
        and "torch" not in Path(frame.filename).parts[-5:-1]
    ]
    return "".join(f"\n  at {f.filename}:{f.lineno}: {f.line}" for f in frames[-3:])


def _import(source: str) -> ModuleType:
    file = Path(source)
    is_file = file.suffix.lower() == ".py"
    if is_file and not file.is_file():
        raise InputError(f"There is no file {file}. Check the path.")
    # As for a script, the modules beside it can be imported.
    sys.path.insert(0, str(file.resolve().parent if is_file else Path.cwd()))
    try:
        if not is_file:
            return importlib.import_module(source)
        loader = importlib.machinery.SourceFileLoader(f"_user_{file.stem}", str(file))
        module = sys.modules[loader.name] = ModuleType(loader.name)
        module.__file__ = str(file)
        loader.exec_module(module)
    except Exception as error:
        raise ModelError(f"Importing {source} raised {type(error).__name__}: {error}") from error
    return module


def read_state(path: Path) -> dict[str, Any]:
    import torch

    from equipact.data.arrays import read_arrays

    if path.suffix.lower() not in (".safetensors", ".npz"):
        raise InputError(
            f"--weights reads .safetensors and .npz, not {path.name}: torch.save writes a pickle, "
            "which Equipact never opens.\nSave the model with "
            'safetensors.torch.save_file(model.state_dict(), "weights.safetensors"), '
            "or load the file in your factory."
        )
    return {name: torch.from_numpy(array) for name, array in read_arrays(path).items()}
