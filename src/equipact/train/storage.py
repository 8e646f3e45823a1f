"""Files that are written whole or not at all."""

import json
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from equipact.errors import InputError
from equipact.render import to_json

FORMAT = 1
PARTIAL = ".partial-"
SIGNALLED = 128  # A shell reports death by a signal as this plus its number.


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds."""
    partial = path.with_name(f"{PARTIAL}{os.getpid()}-{path.name}")
    try:
        with _exiting_on_signals():
            yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(partial)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """By default SIGTERM and SIGHUP end the process without running any `finally` block."""

    def stop(number: int, _frame: object) -> None:
        raise SystemExit(SIGNALLED + number)

    in_main = threading.current_thread() is threading.main_thread()
    known = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP")] if in_main else []
    unhandled = [number for number in known if signal.getsignal(number) == signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, data: Mapping[str, Any]) -> None:
    write_text(path, to_json(data) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read one of a run's JSON files, and check its format version."""
    try:
        data: dict[str, Any] = json.loads(path.read_text(encoding="utf-8-sig"))
        version = data["format"]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: it is not JSON in UTF-8: {error}") from error
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} was not written by Equipact: it states no format.") from error
    check_format(version, path)
    return data


def check_format(version: object, path: Path) -> None:
    if version != FORMAT:
        raise InputError(
            f"{path} has format {version!r}, and this Equipact reads format {FORMAT}. "
            "Upgrade Equipact to read it."
        )
