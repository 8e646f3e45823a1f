"""Telling the user what was assumed, dropped or converted, once each."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

_log = logging.getLogger("equipact.notices")


def notify(message: str) -> None:
    _log.warning("%s", message)


class Notices:
    """Logs each text once, for the first file or frame that it applies to."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def add(self, place: object, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            notify(f"{place}: {text}")


@contextmanager
def without_repeats(*, shown: bool = True) -> Iterator[None]:
    """Drop repeated notices within the block, which may read a file more than once."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(said)
        said.add(record.getMessage())
        return shown and len(said) > count

    _log.filters.insert(0, is_new)  # First, or an outer block would count what this one hides.
    try:
        yield
    finally:
        _log.removeFilter(is_new)
