"""Named rules that advance positions and velocities, given an acceleration."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from equipact.errors import InputError, suggest

Array = NDArray[np.floating[Any]]
Acceleration = Callable[[Array], Array]
Integrator = Callable[[Acceleration, Array, Array, float, int], tuple[Array, Array]]


def velocity_verlet(
    accelerate: Acceleration, x: Array, v: Array, dt: float, steps: int
) -> tuple[Array, Array]:
    """Half kick, drift, half kick: second order, symplectic and reversible."""
    half_kick = 0.5 * dt * accelerate(x)
    for _ in range(steps):
        v = v + half_kick
        x = x + dt * v
        half_kick = 0.5 * dt * accelerate(x)
        v = v + half_kick
    return x, v


def kick_drift(
    accelerate: Acceleration, x: Array, v: Array, dt: float, steps: int
) -> tuple[Array, Array]:
    """Kick, then drift (symplectic Euler): first order, with a bounded energy error."""
    for _ in range(steps):
        v = v + dt * accelerate(x)
        x = x + dt * v
    return x, v


def euler(
    accelerate: Acceleration, x: Array, v: Array, dt: float, steps: int
) -> tuple[Array, Array]:
    """Explicit Euler: first order, and it pumps energy into every oscillation."""
    for _ in range(steps):
        x, v = x + dt * v, v + dt * accelerate(x)
    return x, v


def runge_kutta(
    accelerate: Acceleration, x: Array, v: Array, dt: float, steps: int
) -> tuple[Array, Array]:
    """The classical fourth-order rule: accurate per step, but it slowly loses energy."""
    for _ in range(steps):
        a1 = accelerate(x)
        a2 = accelerate(x + dt / 2 * v)
        a3 = accelerate(x + dt / 2 * v + dt**2 / 4 * a1)
        a4 = accelerate(x + dt * v + dt**2 / 2 * a2)
        x, v = x + dt * v + dt**2 / 6 * (a1 + a2 + a3), v + dt / 6 * (a1 + 2 * a2 + 2 * a3 + a4)
    return x, v


INTEGRATORS: dict[str, Integrator] = {
    "velocity-verlet": velocity_verlet,
    "kick-drift": kick_drift,
    "euler": euler,
    "rk4": runge_kutta,
}


def integrator_named(name: str) -> Integrator:
    try:
        return INTEGRATORS[name.lower()]
    except KeyError:
        raise InputError(f"Unknown integrator {name!r}. {suggest(name, INTEGRATORS)}") from None
