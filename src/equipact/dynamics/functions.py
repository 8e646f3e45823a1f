"""Roll out any function that advances positions and velocities."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from equipact.dynamics import trajectory
from equipact.dynamics.integrators import Array, integrator_named
from equipact.dynamics.probes import probes, worst_errors
from equipact.dynamics.report import RolloutReport, summarise
from equipact.errors import InputError, users_code
from equipact.utils.arguments import whole_number

UserStep = Callable[[Any, Any], Any]

_RUNAWAY = 100  # Times the first speeds: 10,000 times the kinetic energy.
_PUSHES = 10  # Times the speed that the first step's acceleration, kept up, would give.
_ROUNDINGS = 16  # In units of the state's last bit: what one step's arithmetic may lose.


@dataclass(frozen=True)
class ForceStep:
    """A step function that integrates `forces(x)`, shaped like `x`, by a named rule.

    One call makes `substeps` steps of `dt`. The rules are `velocity-verlet`, `kick-drift`, `euler`
    and `rk4`. `masses` has one entry for each particle.

    >>> step = ForceStep(lambda x: -x, dt=0.01, substeps=157)
    >>> x, v = step(np.ones((1, 2)), np.zeros((1, 2)))
    >>> v.round(3)
    array([[-1., -1.]])
    """

    forces: Callable[[Any], Any]
    dt: float
    _: KW_ONLY
    integrator: str = "velocity-verlet"
    substeps: int = 1
    masses: ArrayLike = 1.0

    def __post_init__(self) -> None:
        integrator_named(self.integrator)
        if not (self.dt > 0 and self.substeps >= 1):
            raise InputError(
                f"dt and substeps must be positive, got {self.dt} and {self.substeps}."
            )
        whole_number("substeps", self.substeps)

    def __call__(self, x: Any, v: Any) -> tuple[Any, Any]:
        shape = tuple(np.shape(x))
        given = _numpy(self.masses)
        if given.ndim == 1 and len(shape) > 1 and given.shape != (1,):
            _checked_masses(given, shape[-2])
        masses = _like(given[..., None], x)

        def accelerate(positions: Any) -> Any:
            forces = _numpy(self.forces(_like(_numpy(positions), x)))
            if forces.shape != shape:
                raise InputError(
                    f"ForceStep: forces(x) must have the shape of x, {shape}, got {forces.shape}. "
                    "For a model of the energy, return minus its gradient."
                )
            return _like(forces, x) / masses

        return integrator_named(self.integrator)(accelerate, x, v, self.dt, self.substeps)


def rollout(
    step: UserStep,
    x: Any,
    v: Any,
    *,
    steps: int = 100,
    dt: float | None = None,
    reference: UserStep | None = None,
    energy: Callable[[Any, Any], Any] | None = None,
    masses: ArrayLike | None = None,
    seed: int = 0,
    progress: Callable[[int], Any] | None = None,
) -> RolloutReport:
    """Apply `step(x, v) -> (x, v)` again and again, and judge it on four separate claims.

    `x` and `v` are (particles, dim) or (systems, particles, dim), and the user's functions get
    the same shape, type and dtype. `reference` is the true step, `energy(x, v)` gives each system's
    total energy, and one step covers the time `dt`. `progress` gets each step's number.

    >>> spring = ForceStep(lambda x: x.mean(0) - x, dt=0.1)
    >>> report = rollout(spring, np.eye(3), np.eye(3)[::-1], steps=50)
    >>> report.blow_up.time is None and report.drift["momentum"].worst < 1e-12
    True
    """
    if steps < 1 or not (dt is None or dt > 0):
        raise InputError(f"steps and the time step must be positive, got {steps} and {dt}.")
    whole_number("steps", steps)
    start = _checked_state(x, v)
    integrator = "the function's own step"
    if isinstance(step, ForceStep):
        integrator = f"{step.integrator}, {step.substeps} × {step.dt:g} a step"
        dt = step.dt * step.substeps if dt is None else dt
        masses = step.masses if masses is None else masses
    weights = _checked_masses(1.0 if masses is None else masses, start[0].shape[1])
    advance = _on_arrays(step, x, "step")
    truth = None if reference is None else _on_arrays(reference, x, "reference")
    conserved = {
        "momentum": trajectory.momentum(weights),
        "angular momentum": trajectory.angular_momentum(weights),
    }
    if energy is not None:
        conserved = {"energy": _energy_on_arrays(energy, x), **conserved}
    first = advance(*start)
    true_first = first if truth is None else truth(*start)
    failures = _runaway(start[1], true_first[1])
    system = trajectory.System(advance, conserved, failures, truth)
    precision = torch.finfo(torch.as_tensor(_like(np.zeros(1), x)).dtype).eps
    equivariance = _equivariance(advance, start, first, precision, seed)
    notes = {
        "Equivariance was not measured: a step changes this state only by rounding. "
        "Start away from rest, or take a longer step.": not equivariance,
        "Energy was not measured: pass energy=.": energy is None,
        "Accuracy was not measured: pass the true step as reference=.": reference is None,
    }
    return summarise(
        trajectory.run(system, *start, steps, progress),
        criteria=tuple(failures),
        units={},
        dt=1.0 if dt is None else dt,
        integrator=integrator,
        steps=steps,
        equivariance=equivariance,
        one_step={} if truth is None else _one_step(first, true_first),
        notes=tuple(note for note, applies in notes.items() if applies),
    )


def _equivariance(
    step: trajectory.Step,
    start: tuple[Array, Array],
    first: tuple[Array, Array],
    precision: float,
    seed: int,
) -> dict[str, float]:
    """Compare with the change that a step makes: against the state, a short step looks exact."""
    x, v = start
    change = np.stack(first) - np.stack(start)
    results = []
    for kind, matrix, shift in probes(x, seed):
        moved = x @ matrix.T + shift, v @ matrix.T
        results.append((kind, np.stack(step(*moved)) - np.stack(moved), change @ matrix.T))
    return worst_errors(results, _ROUNDINGS * precision * float(np.abs(start).max()))


def _one_step(predicted: tuple[Array, Array], true: tuple[Array, Array]) -> dict[str, float]:
    position, velocity = np.square(np.stack(predicted) - np.stack(true)).mean((1, 2, 3)).tolist()
    return {"position MSE": position, "velocity MSE": velocity}


def _runaway(before: Array, after: Array) -> dict[str, trajectory.Condition]:
    def fastest(v: Array) -> Array:
        return np.asarray(np.linalg.norm(v, axis=-1).max(-1))

    after = np.where(np.isfinite(after), after, 0.0)
    limit = _RUNAWAY * max(fastest(before).max(), fastest(after).max())
    # From rest, short steps of a steady force pass any multiple of the first speed.
    push = _PUSHES * fastest(after - before).max()
    reason = f"a speed passed {_RUNAWAY} times the largest at the start"
    return {reason: lambda _, v, number: fastest(v) > max(limit, number * push)}


def _on_arrays(step: UserStep, template: Any, name: str) -> trajectory.Step:
    shape = np.shape(template)

    def advance(x: Array, v: Array) -> tuple[Array, Array]:
        with users_code(f"{name}(x, v)"):
            result = step(_like(x.reshape(shape), template), _like(v.reshape(shape), template))
        if not isinstance(result, tuple | list) or [np.shape(a) for a in result] != [shape] * 2:
            raise InputError(
                f"{name}(x, v) must return the next (x, v), both of shape {tuple(shape)}. "
                "For a model of forces, wrap it in ForceStep."
            )
        return _numpy(result[0]).reshape(x.shape), _numpy(result[1]).reshape(x.shape)

    return advance


def _energy_on_arrays(energy: Callable[[Any, Any], Any], template: Any) -> trajectory.Observable:
    shape = np.shape(template)

    def observe(x: Array, v: Array) -> Array:
        with users_code("energy(x, v)"):
            total = _numpy(energy(*(_like(part.reshape(shape), template) for part in (x, v))))
        if total.size != len(x):
            raise InputError(
                f"energy(x, v) must return one number for each of the {len(x)} systems, "
                f"got shape {total.shape}."
            )
        return total.reshape(len(x))

    return observe


def _checked_state(x: Any, v: Any) -> tuple[Array, Array]:
    positions, velocities = _numpy(x), _numpy(v)
    if positions.ndim not in (2, 3) or positions.shape != velocities.shape or not positions.size:
        raise InputError(
            "x and v must both be (particles, dim) or (systems, particles, dim), "
            f"got {positions.shape} and {velocities.shape}."
        )
    if not (np.isfinite(positions).all() and np.isfinite(velocities).all()):
        raise InputError("The first state holds NaN or infinity.")
    shape = (-1, *positions.shape[-2:])
    return positions.reshape(shape), velocities.reshape(shape)


def _checked_masses(masses: ArrayLike, particles: int) -> Array:
    weights = _numpy(masses)
    if weights.shape not in ((), (particles,)) or not (weights > 0).all():
        raise InputError(f"masses must be one positive number or {particles}, got {masses!r}.")
    return weights * np.ones(particles)


def _numpy(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    return np.array(value, dtype=np.float64)


def _like(value: Array, template: Any) -> Any:
    """Return a copy, since step functions often update their arguments in place."""
    if isinstance(template, torch.Tensor):
        dtype = template.dtype if template.is_floating_point() else torch.get_default_dtype()
        return torch.tensor(value, dtype=dtype, device=template.device)
    return value.astype(np.result_type(np.asarray(template).dtype, np.float32))
