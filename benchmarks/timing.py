"""Interleaved timing and peak memory, shared by the benchmarks."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence

import torch

ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": "8000000000", "MALLOC_MMAP_THRESHOLD_": "8000000000"}


def keep_freed_memory() -> None:
    """Restart this script with glibc told to keep freed memory. Call it first.

    Otherwise page faults slow whichever side allocates most, by up to 4 times on a virtual machine.
    """
    if not ALLOCATOR.keys() <= os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, ALLOCATOR | dict(os.environ))


def interleaved(
    sides: Mapping[str, Callable[[], object]], rounds: int = 5, *, wall: bool = False
) -> dict[str, float]:
    """Median seconds of each side. Sides take turns, so that a busy spell slows them all.

    On one CPU thread the clock is the process's CPU time, to which other programs add little.
    """
    alone = torch.get_num_threads() == 1 and not (wall or torch.cuda.is_initialized())
    clock = time.process_time if alone else time.perf_counter
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + rounds):
        for name, side in sides.items():
            start = clock()
            side()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(clock() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def on_threads(side: Callable[[], object], rounds: int) -> tuple[float, float]:
    """Median seconds of wall time on one thread and on two, taking turns."""
    before = torch.get_num_threads()

    def run(threads: int) -> None:
        torch.set_num_threads(threads)
        side()

    seconds = interleaved({"one": lambda: run(1), "two": lambda: run(2)}, rounds, wall=True)
    torch.set_num_threads(before)
    return seconds["one"], seconds["two"]


def peak_bytes(side: Callable[[], object]) -> int:
    """The most CPU tensor memory that one call holds at once, beyond what was held before it."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        side()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table."""
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
