"""The exceptions that Equipact raises, and the wording that its messages share."""

import difflib
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class EquipactError(Exception):
    """A problem that the user can mend. The command line prints it and exits with status 2."""


class ContractError(EquipactError, ValueError):
    """A group, law or contract is malformed, or does not fit the values that it is given."""


class InputError(EquipactError, ValueError):
    """A file, option or argument cannot be used."""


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


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the nearest choice, or all of them when none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return f"Choose from: {', '.join(by_folded.values()) or '(none)'}."


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {error.name}. In your copy of Equipact, run: pip install '.[{extra}]'"
        ) from error
