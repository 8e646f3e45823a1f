"""From `file.py:name` or `module:name` to the user's own object."""

import filecmp
import importlib
import importlib.machinery
import logging
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from equipact.errors import InputError, ModelError, suggest, users_code

# Under its own name, a file such as `random.py` or `torch.py` would hide a library.
_PREFIX = "_user_"
_log = logging.getLogger(__name__)


def names_file(reference: str) -> bool:
    return reference.rpartition(":")[0].casefold().endswith(".py")


def load_object(reference: str) -> Any:
    """Import and return what `reference` names. Call it only on text that the user has typed."""
    source, _, name = reference.rpartition(":")
    if not source or not name.isidentifier():
        raise InputError(f"Write {reference!r} as file.py:factory or module:factory.")
    if names_file(reference):
        return member(_import_file(file_in(reference)), reference)
    _search_first(Path.cwd())
    with users_code(f"Importing {source}"):
        return member(importlib.import_module(source), reference)


def file_in(reference: str) -> Path:
    return Path(reference.rpartition(":")[0]).expanduser()


def with_file(reference: str, file: Path | str) -> str:
    return f"{file}:{reference.rpartition(':')[2]}"


def _matches(file: Path, recorded: Path) -> bool:
    """Say whether a file may be the one that a run recorded: itself, a copy, or moved."""
    if file.name != recorded.name:
        return False
    if not recorded.is_file():
        return True
    return file.is_file() and filecmp.cmp(file, recorded, shallow=False)


def is_same_factory(reference: str, recorded: str) -> bool:
    return (
        names_file(reference)
        and with_file(reference, "") == with_file(recorded, "")
        and _matches(file_in(reference).resolve(), file_in(recorded).resolve())
    )


def imported_file(recorded: Path) -> ModuleType | None:
    """The module, among those already imported, that matches this file. Nothing is run."""
    wanted = recorded.resolve()
    modules = _users_modules()
    if wanted.stem not in sys.stdlib_module_names and wanted.stem in sys.modules:
        modules.setdefault(_file_of(sys.modules[wanted.stem]), sys.modules[wanted.stem])

    def shared_suffix(file: Path) -> list[bool]:
        """A project that was moved keeps the ends of its paths."""
        return [a == b for a, b in zip(file.parts[::-1], wanted.parts[::-1], strict=False)]

    files = [file for file in modules if _matches(file, wanted)]
    if not files:
        return None
    file = max(reversed(files), key=shared_suffix)
    if recorded.is_absolute() and file != wanted:
        _log.warning("%s is used in place of %s. Check that it is the same code.", file, wanted)
    if modules[file].__name__.startswith(_PREFIX):
        _search_first(file.parent)  # A factory may import its neighbours only when it is called.
    return modules[file]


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
    real = file.resolve()
    if real in (known := _users_modules()):
        return known[real]
    if _file_of(sys.modules.get(file.stem)) == real:
        return sys.modules[file.stem]
    _search_first(real.parent)
    name = _PREFIX + file.stem
    while name in sys.modules:  # Files of one name, in other folders.
        name += "_"
    loader = importlib.machinery.SourceFileLoader(name, str(real))
    module = sys.modules[loader.name] = ModuleType(loader.name)
    module.__file__ = loader.path
    try:
        with users_code(f"Importing {file}"):
            loader.exec_module(module)
    except BaseException:
        del sys.modules[loader.name]
        raise
    return module


def _users_modules() -> dict[Path, ModuleType]:
    return {_file_of(m): m for name, m in sys.modules.copy().items() if name.startswith(_PREFIX)}


def _file_of(module: ModuleType | None) -> Path:
    return Path(getattr(module, "__file__", None) or "").resolve()


def _search_first(folder: Path) -> None:
    """As for a script, the modules beside the user's file can be imported."""
    if sys.path[:1] != [str(folder)]:
        sys.path.insert(0, str(folder))
    # Two projects may each have a `layers.py`, and one must not be given the other's.
    others = {file.parent for file in _users_modules()} - {folder}
    for file in (*folder.glob("*.py"), *folder.glob("*/__init__.py")) if others else ():
        place = file.relative_to(folder)
        top = place.parts[0].removesuffix(".py")
        if _file_of(sys.modules.get(top)) in {other / place for other in others}:
            for name in [name for name in sys.modules if name.partition(".")[0] == top]:
                del sys.modules[name]
