"""Charged particles of unit mass, simulated for many systems at once."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from equipact.dynamics.integrators import Acceleration, Array, integrator_named
from equipact.errors import InputError
from equipact.utils.arguments import whole_number

# Systems simulated together: few enough that the arrays of pairs stay in cache.
_CHUNK = 1024


@dataclass(frozen=True, kw_only=True)
class NBody:
    """F_i = q_i E + sum_j q_i q_j r_ij / (|r_ij|² + softening²)^(3/2), with r_ij = x_i - x_j.

    The default is clean: E(3)-equivariant, and it conserves energy, momentum and angular momentum.
    A `field` E leaves only the rotations and mirrors that keep its axis. `NBody.published()` is the
    simulator of the EGNN paper, which clips each component of the force and so is neither.

    `x` and `v` are (..., particles, 3) and `charge` is (..., particles). Results are float64.

    >>> simulator = NBody()
    >>> data = simulator.sample(4, warmup=0, horizon=100)
    >>> x, v = simulator.advance(data["x"], data["v"], data["charge"], steps=100)
    >>> bool(np.allclose(x, data["y"]))
    True
    """

    dt: float = 1e-3
    softening: float = 0.1
    clip: float | None = None
    field: tuple[float, float, float] | None = None
    integrator: str = "velocity-verlet"

    def __post_init__(self) -> None:
        integrator_named(self.integrator)
        if not self.dt > 0:
            raise InputError(f"dt must be positive, got {self.dt}.")
        if self.field is not None and np.shape(self.field) != (3,):
            raise InputError(f"field must have three components, got {self.field!r}.")

    @classmethod
    def published(cls) -> "NBody":
        """Return the simulator behind the N-body benchmark of arXiv 2102.09844."""
        return cls(softening=0.0, clip=100.0, integrator="kick-drift")

    def advance(
        self, x: ArrayLike, v: ArrayLike, charge: ArrayLike, steps: int = 1000
    ) -> tuple[Array, Array]:
        """Return the positions and velocities `steps` steps of `dt` later."""
        whole_number("steps", steps, 0)
        positions, velocities, charges = _as_state(x, v, charge)
        shape = positions.shape
        positions, velocities = (a.reshape(-1, *shape[-2:]) for a in (positions, velocities))
        charges = charges.reshape(-1, shape[-2])
        integrate = integrator_named(self.integrator)
        for start in range(0, len(positions), _CHUNK):
            part = slice(start, start + _CHUNK)
            # With systems on the last axis, every operation runs over long contiguous rows.
            moved = integrate(
                self._acceleration(charges[part].T),
                np.ascontiguousarray(positions[part].T),
                np.ascontiguousarray(velocities[part].T),
                self.dt,
                steps,
            )
            positions[part], velocities[part] = moved[0].T, moved[1].T
        return positions.reshape(shape), velocities.reshape(shape)

    def forces(self, x: ArrayLike, charge: ArrayLike) -> Array:
        """Return the force on each particle, shaped like `x`."""
        positions, _, charges = _as_state(x, x, charge)
        count = positions.shape[-2]
        accelerate = self._acceleration(charges.reshape(-1, count).T)
        return accelerate(positions.reshape(-1, count, 3).T).T.reshape(positions.shape)

    def energy(self, x: ArrayLike, v: ArrayLike, charge: ArrayLike) -> Array:
        """Return the kinetic plus potential energy of each system."""
        positions, velocities, charges = _as_state(x, v, charge)
        i, j = np.triu_indices(positions.shape[-2], 1)
        squared = np.square(positions[..., i, :] - positions[..., j, :]).sum(-1)
        pairs = charges[..., i] * charges[..., j] / np.sqrt(squared + self.softening**2)
        total: Array = 0.5 * np.square(velocities).sum((-1, -2)) + pairs.sum(-1)
        if self.field is not None:
            total = total - (charges * (positions @ np.asarray(self.field))).sum(-1)
        return total

    def sample(
        self,
        count: int,
        *,
        particles: int = 5,
        warmup: int = 3100,
        horizon: int = 1000,
        seed: int = 0,
    ) -> dict[str, NDArray[Any]]:
        """Draw systems by the EGNN paper's protocol, run `warmup` steps, and label them.

        Returns `x`, `v` and `charge`, and the positions `y` and velocities `y_velocity` that lie
        `horizon` steps on. Charges are ±1, speeds start at 0.5, and positions are normal, at the
        density of five particles with unit variance.
        """
        if count < 1 or particles < 2:
            raise InputError(
                f"Need at least 1 system of 2 particles, got {count} of {particles} particles."
            )
        counts = {"count": count, "particles": particles, "warmup": warmup, "horizon": horizon}
        for name, value in counts.items():
            whole_number(name, value, 0)
        rng = np.random.default_rng(seed)
        charge = rng.choice([-1.0, 1.0], (count, particles))
        start = rng.normal(0, (particles / 5) ** (1 / 3), (count, particles, 3))
        heading = rng.normal(size=start.shape)
        heading /= np.linalg.norm(heading, axis=-1, keepdims=True)
        x, v = self.advance(start, 0.5 * heading, charge, warmup)
        y, y_velocity = self.advance(x, v, charge, horizon)
        return {"x": x, "v": v, "charge": charge, "y": y, "y_velocity": y_velocity}

    def _acceleration(self, charge: Array) -> Acceleration:
        """For charges (particles, systems), map positions (3, particles, systems) to forces."""
        i, j = np.triu_indices(len(charge), 1)
        identity = np.eye(len(charge))
        # Row p has +1 at particle i and -1 at j: it takes differences, and its transpose applies
        # each pair's force to both particles.
        incidence = identity[i] - identity[j]
        coupling = charge[i] * charge[j]
        external = 0.0 if self.field is None else np.reshape(self.field, (3, 1, 1)) * charge

        def accelerate(x: Array) -> Array:
            r = incidence @ x
            squared = np.einsum("kps,kps->ps", r, r) + self.softening**2
            r *= coupling / (squared * np.sqrt(squared))
            force: Array = incidence.T @ r
            if self.clip is not None:
                np.clip(force, -self.clip, self.clip, out=force)
            force += external
            return force

        return accelerate


def _as_state(x: ArrayLike, v: ArrayLike, charge: ArrayLike) -> tuple[Array, Array, Array]:
    """Return checked float64 copies."""
    positions, velocities, charges = (np.asarray(a).astype(np.float64) for a in (x, v, charge))
    if positions.ndim < 2 or positions.shape[-1] != 3 or velocities.shape != positions.shape:
        raise InputError(
            "x and v must both have shape (..., particles, 3), "
            f"got {positions.shape} and {velocities.shape}."
        )
    if charges.shape not in (positions.shape[:-1], (*positions.shape[:-1], 1)):
        raise InputError(f"charge must have shape {positions.shape[:-1]}, got {charges.shape}.")
    return positions, velocities, charges.reshape(positions.shape[:-1])
