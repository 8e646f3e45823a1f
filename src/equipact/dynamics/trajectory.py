"""Run a dynamics for many steps, and record what it conserves and when it blows up."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from equipact.dynamics.integrators import Array

Step = Callable[[Array, Array], tuple[Array, Array]]
Observable = Callable[[Array, Array], Array]
Condition = Callable[[Array, Array, int], NDArray[np.bool_]]  # Of x, v and the step's number.

_MAX_RECORDS = 2000


@dataclass(frozen=True)
class System:
    """What is needed to run and watch states `x` and `v` of shape (systems, particles, dim)."""

    step: Step
    conserved: dict[str, Observable]
    failures: dict[str, Condition]
    reference: Step | None = None


@dataclass(frozen=True)
class Trajectory:
    """Records over `steps`; each array is (records, systems), and NaN once a system blew up."""

    steps: NDArray[np.int_]
    changes: dict[str, Array]
    error: Array | None
    failed_at: Array
    reasons: tuple[str, ...]


def momentum(masses: Array) -> Observable:
    return lambda _, v: np.einsum("p,spi->si", masses, v)


def angular_momentum(masses: Array) -> Observable:
    """Return the independent components of sum m x ∧ v, about the centre of mass."""

    def observe(x: Array, v: Array) -> Array:
        # About the origin, a momentum error far from it would be counted a second time here.
        centred = x - np.einsum("p,spi->si", masses / masses.sum(), x)[:, None]
        outer = np.einsum("p,spi,spj->sij", masses, centred, v)
        i, j = np.triu_indices(x.shape[-1], 1)
        components: Array = outer[:, i, j] - outer[:, j, i]
        return components

    return observe


def run(
    system: System, x: Array, v: Array, steps: int, progress: Callable[[int], Any] | None = None
) -> Trajectory:
    """Advance every system until it fails, or `steps` are done."""
    stride = -(-steps // _MAX_RECORDS)
    start = {name: observe(x, v) for name, observe in system.conserved.items()}
    failed_at = np.full(len(x), np.inf)
    reasons: dict[str, None] = {}
    recorded = [0]
    changes = {name: [np.zeros(len(x))] for name in start}
    errors = [np.zeros(len(x))]
    truth = x, v
    for number in range(1, steps + 1):
        next_x, next_v = system.step(x, v)
        for reason, failed in _failures(system, next_x, next_v, number).items():
            if (fresh := failed & np.isinf(failed_at)).any():
                failed_at[fresh] = number
                reasons[reason] = None
        alive = np.isinf(failed_at)
        if not alive.any():
            break
        # A failed system keeps its last good state, so that no NaN reaches the user's model.
        x, v = (np.where(alive[:, None, None], *pair) for pair in ((next_x, x), (next_v, v)))
        if system.reference is not None:
            truth = system.reference(*truth)
        if number % stride == 0 or number == steps:
            recorded.append(number)
            for name, observe in system.conserved.items():
                change = observe(x, v) - start[name]
                size = change if change.ndim == 1 else np.linalg.norm(change, axis=-1)
                changes[name].append(np.where(alive, size, np.nan))
            distance = np.sqrt(np.square(x - truth[0]).sum(-1).mean(-1))
            errors.append(np.where(alive, distance, np.nan))
        if progress is not None:
            progress(number)
    return Trajectory(
        steps=np.array(recorded),
        changes={name: np.array(rows) for name, rows in changes.items()},
        error=None if system.reference is None else np.array(errors),
        failed_at=failed_at,
        reasons=tuple(reasons),
    )


def _failures(system: System, x: Array, v: Array, number: int) -> dict[str, NDArray[np.bool_]]:
    finite = np.isfinite(x).all((1, 2)) & np.isfinite(v).all((1, 2))
    with np.errstate(invalid="ignore", over="ignore"):
        stated = {reason: failed(x, v, number) for reason, failed in system.failures.items()}
    return {"the state is not finite": ~np.asarray(finite), **stated}
