"""The exceptions that Equipact raises, and the wording that its messages share."""

import difflib
import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

# The modules by which each extra is known to be installed.
_EXTRAS = {
    "train": ("lightning_fabric", "filelock"),
    "atoms": ("ase", "vesin"),
    "vision": ("torchvision",),
    "onnx": ("onnx", "onnxscript", "onnxruntime"),
}


class EquipactError(Exception):
    """A problem that the user can fix. The command line prints it and exits with status 2."""


class ContractError(EquipactError, ValueError):
    """A group, law or contract is malformed, or does not fit the values that it is given."""


class InputError(EquipactError, ValueError):
    """A file, option or argument cannot be used."""


class MemoryLimitError(InputError):
    """The work needs more memory than there is."""


class MissingExtraError(EquipactError, ImportError):
    """An optional dependency is not installed."""


class ModelError(EquipactError):
    """The user's own code raised. Their exception is the `__cause__`."""


@contextmanager
def users_code(name: str) -> Iterator[None]:
    """Turn what the user's own code raises into a `ModelError` that says whose code it was."""
    try:
        yield
    except EquipactError:
        raise
    except Exception as error:
        raise ModelError(f"{name} raised {type(error).__name__}: {error}") from error


def is_out_of_memory(error: BaseException | None) -> bool:
    """Torch raises a plain RuntimeError on the CPU, and this module must not import torch."""
    signs = ("CPUAllocator", "bad_alloc", "out of memory")
    if isinstance(error, RuntimeError):
        return type(error).__name__ == "OutOfMemoryError" or any(s in str(error) for s in signs)
    return isinstance(error, MemoryError)


@contextmanager
def explaining_memory_errors(doing: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # A reader or `users_code` may have taken it for a fault of the file or of the model.
        cause = error.__cause__ if isinstance(error, InputError | ModelError) else None
        if is_out_of_memory(error) or is_out_of_memory(cause):
            raise MemoryLimitError(f"Out of memory while {doing}. {remedy}") from None
        raise


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the nearest choice, or all of them when none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from: {', '.join(by_folded.values()) or '(none)'}."


def check_suffix(out: Path, *suffixes: str) -> None:
    if out.suffix.lower() not in suffixes:
        raise InputError(f"--out must end in {', '.join(suffixes)}, not {out.suffix!r}.")


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise _missing({error.name or module: extra}) from error


def require_extras(*extras: str) -> None:
    """Name all of these extras that are missing, in one message and without importing any."""
    needed = {module: extra for extra in extras for module in _EXTRAS[extra]}
    if missing := {m: extra for m, extra in needed.items() if not importlib.util.find_spec(m)}:
        raise _missing(missing)


def _missing(extra_of: dict[str, str]) -> MissingExtraError:
    extras = ",".join(dict.fromkeys(extra_of.values()))
    return MissingExtraError(
        f"This needs {', '.join(extra_of)}. Run: pip install 'equipact[{extras}]'"
    )
