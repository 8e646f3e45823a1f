"""From `file.py:name` or `module:name` to the user's own object."""

import importlib
import importlib.machinery
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from equipact.errors import InputError, ModelError, suggest, users_code

# Under its own name, a file such as `random.py` or `torch.py` would hide a library.
_PREFIX = "_user_"


def names_file(reference: str) -> bool:
    return reference.rpartition(":")[0].casefold().endswith(".py")


def load_object(reference: str) -> Any:
    """Import and return what `reference` names. Call it only on text that the user has typed."""
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise InputError(f"Write {reference!r} as file.py:factory or module:factory.")
    if names_file(reference):
        return member(_import_file(Path(source).expanduser()), reference)
    _search_first(Path.cwd())
    with users_code(f"Importing {source}"):
        return member(importlib.import_module(source), reference)


def imported_file(file: Path) -> ModuleType | None:
    """The module that a file of this name was imported as, from any folder. Nothing is run."""
    if _PREFIX + file.stem in sys.modules:
        return sys.modules[_PREFIX + file.stem]
    module = None if file.stem in sys.stdlib_module_names else sys.modules.get(file.stem)
    return module if _file_of(module).name == file.name else None


def member(module: ModuleType, reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    if not hasattr(module, name):
        public = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise InputError(f"{source} has no {name!r}. {suggest(name, public)}")
    return getattr(module, name)


def call_factory(factory: Any, reference: str) -> Any:
    try:
        return factory()
    except Exception as error:
        raise ModelError(
            f"Your factory {reference} raised {type(error).__name__}: {error}\n"
            "It is called with no arguments, and returns the model."
        ) from error


def _import_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise InputError(f"There is no file {file}. Check the path.")
    known = imported_file(file)
    if known and _file_of(known) == file.resolve():
        return known
    _search_first(file.resolve().parent)
    loader = importlib.machinery.SourceFileLoader(_PREFIX + file.stem, str(file.resolve()))
    module = sys.modules[loader.name] = ModuleType(loader.name)
    module.__file__ = loader.path
    try:
        with users_code(f"Importing {file}"):
            loader.exec_module(module)
    except BaseException:
        del sys.modules[loader.name]
        raise
    return module


def _file_of(module: ModuleType | None) -> Path:
    return Path(getattr(module, "__file__", None) or "")


def _search_first(folder: Path) -> None:
    """As for a script, the modules beside the user's file can be imported."""
    if sys.path[:1] != [str(folder)]:
        sys.path.insert(0, str(folder))
