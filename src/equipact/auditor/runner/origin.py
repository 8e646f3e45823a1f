"""Where the running operation was written, when that is not on Python's stack."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """The names of the modules around an operation, and its (file, line)s from the innermost."""

    scopes: tuple[str, ...] = ()
    lines: tuple[tuple[str, int], ...] = ()


_RUNNING: ContextVar[Origin | None] = ContextVar("origin", default=None)


def running_origin() -> Origin | None:
    return _RUNNING.get()


@contextmanager
def running_from(origin: Origin) -> Iterator[None]:
    token = _RUNNING.set(origin)
    try:
        yield
    finally:
        _RUNNING.reset(token)
