"""Progress of long loops on standard error: a bar on a terminal, and elsewhere a few lines."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich import progress as bars
from rich.console import Console

T = TypeVar("T")

# A loop that ends sooner shows nothing.
SECONDS_BEFORE_BAR, SECONDS_BETWEEN_LINES = 0.5, 5.0

_display: ContextVar[bars.Progress | None] = ContextVar("display", default=None)


@contextmanager
def showing_progress(shown: bool = True) -> Iterator[None]:
    """Within this block `track` reports. Elsewhere it is silent, as a library should be."""
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True, markup=False, highlight=False),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    token = _display.set(display if shown else None)
    try:
        yield
    finally:
        display.live.stop()
        _display.reset(token)


def track(
    items: Iterable[T], doing: str, total: int | None = None, size: Callable[[T], int] = lambda _: 1
) -> Iterator[T]:
    """Yield the items, and report as in "Reading frames: 1,200". `size` counts a batch."""
    if (display := _display.get()) is None:
        yield from items
        return
    live = display.console.is_terminal
    task, done = display.add_task(doing, total=total, visible=False), 0
    due = time.monotonic() + (SECONDS_BEFORE_BAR if live else SECONDS_BETWEEN_LINES)
    try:
        for item in items:
            yield item
            done += size(item)
            if (now := time.monotonic()) < due:
                continue
            text = f"{doing}: {done:,}" + (f" of {total:,}" if total else "")
            if live:
                display.update(task, completed=done, description=text, visible=True)
                display.live.start(refresh=True)
            else:
                display.console.print(text, soft_wrap=True)
                due = now + SECONDS_BETWEEN_LINES
    finally:
        display.remove_task(task)
        if not display.tasks:
            display.live.stop()
