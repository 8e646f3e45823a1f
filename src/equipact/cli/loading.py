"""Turning command-line arguments into a model, a contract and examples."""

from __future__ import annotations

import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from equipact.errors import ContractError, InputError
from equipact.user_code import call_factory, load_object

if TYPE_CHECKING:
    from equipact.contracts import Contract


def load_model(reference: str, weights: Path | None = None, device: str | None = None) -> Any:
    """Call the factory that `reference` names, load `weights` into the model, and move it."""
    from torch import nn

    from equipact.data.arrays import read_state_dict

    model = load_object(reference)
    if callable(model) and not isinstance(model, nn.Module):
        model = call_factory(model, reference)
    if weights is not None:
        if not isinstance(model, nn.Module):
            raise InputError(f"--weights needs a torch module, and {reference} returns none.")
        try:
            model.load_state_dict(read_state_dict(weights))
        except RuntimeError as error:
            raise InputError(f"{weights} does not fit the model. {error}") from None
    if device is None:
        return model
    if not hasattr(model, "to"):
        raise InputError(f"--device cannot move what {reference} returns. Do so in the factory.")
    try:
        return model.to(device)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"--device {device} cannot be used: {error}") from None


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
        if not frame.filename.startswith((package, "<"))
        and "torch" not in Path(frame.filename).parts[-5:-1]
    ]
    return "".join(f"\n  at {f.filename}:{f.lineno}: {f.line}" for f in frames[-3:])
