"""Roll out any ASE calculator at constant energy (NVE)."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from equipact.dynamics import trajectory
from equipact.dynamics.integrators import Array, integrator_named
from equipact.dynamics.probes import probes, worst_errors
from equipact.dynamics.report import RolloutReport, summarise
from equipact.errors import InputError, require, users_code
from equipact.utils.arguments import whole_number

_BOND_SLACK = 1.2  # Atoms closer than this many times their covalent radii start out bonded.
_BROKEN_BOND = 0.6  # Å: several times a bond's thermal vibration.
_OVERHEATED = 10_000.0  # K: above every boiling point.
_NO_FORCE = 1e-4  # eV/Å: little more than the rounding of forces that cancel in single precision.
_RATTLE = 0.02  # Å. The forces on a relaxed or perfect structure are nothing but rounding.
MAX_LABELLED_FRAMES = 100
_UNITS = {
    "time": "ps",
    "energy": "eV/atom",
    "momentum": "amu Å/fs",
    "angular momentum": "amu Å²/fs",
    "position error": "Å",
}


class _Surface:
    """A calculator on a private copy of a structure, as functions of the positions."""

    def __init__(self, calculator: Any, atoms: Any) -> None:
        self.atoms = atoms.copy()
        self.atoms.calc = calculator

    def forces(self, x: Array) -> Array:
        # ASE keeps the last result, so an integrator that asks twice pays once.
        self.atoms.positions = x[0]
        with users_code("The calculator"):
            return np.asarray(self.atoms.get_forces(), dtype=np.float64)[None]

    def energy(self, x: Array) -> float:
        self.atoms.positions = x[0]
        with users_code("The calculator"):
            return float(self.atoms.get_potential_energy())


def rollout_atoms(
    calculator: Any,
    atoms: Any,
    *,
    steps: int = 2000,
    timestep_fs: float = 0.5,
    temperature: float = 300.0,
    integrator: str = "velocity-verlet",
    reference: Any = None,
    seed: int = 0,
    progress: Callable[[int], Any] | None = None,
) -> RolloutReport:
    """Integrate m a = F(x) with an ASE calculator, and judge it on four separate claims.

    `atoms` is an `ase.Atoms`, or a list of which the first is run. It is not changed. Unless it has
    velocities, they are drawn at `temperature` kelvin. The one-step error is measured against the
    forces stored on the frames, or against a `reference` calculator, which also gives the error
    over the whole run.

    >>> from ase.calculators.emt import EMT
    >>> from ase.cluster import Icosahedron
    >>> report = rollout_atoms(EMT(), Icosahedron("Cu", 2), steps=20, timestep_fs=1.0)
    >>> report.drift["energy"].worst < 1e-4
    True
    """
    ase = require("ase", "atoms")
    frames = [atoms] if isinstance(atoms, ase.Atoms) else list(atoms)
    _check(frames, steps, timestep_fs, temperature)
    start, integrate = frames[0], integrator_named(integrator)
    # Velocities are in Å/fs, so these masses turn eV/Å into Å/fs² and speeds into eV.
    inertia = start.get_masses()[:, None] / ase.units.fs**2

    def stepper(surface: _Surface) -> trajectory.Step:
        return lambda x, v: integrate(lambda x: surface.forces(x) / inertia, x, v, timestep_fs, 1)

    def kinetic(v: Array) -> Array:
        return np.asarray(0.5 * (inertia * v**2).sum((1, 2)) / len(start))

    surface = _Surface(calculator, start)
    conserved: dict[str, trajectory.Observable] = {
        "energy": lambda x, v: surface.energy(x) / len(start) + kinetic(v),
        "momentum": trajectory.momentum(start.get_masses()),
    }
    hottest = max(_OVERHEATED, 10 * temperature, 10 * start.get_temperature())
    failures: dict[str, trajectory.Condition] = {
        f"the temperature passed {hottest:.0f} K": (
            lambda x, v, number: kinetic(v) > 1.5 * ase.units.kB * hottest
        )
    }
    notes = []
    if start.pbc.any():
        notes.append("Angular momentum is not conserved in a periodic cell, and was not measured.")
    else:
        conserved["angular momentum"] = trajectory.angular_momentum(start.get_masses())
        failures[f"a bond changed its length by {_BROKEN_BOND} Å"] = _broken_bond(start)
    if start.constraints:
        notes.append("Fixed atoms take up momentum, so its drift is no fault of the model.")
    one_step = _one_step(calculator, reference, frames[:MAX_LABELLED_FRAMES], timestep_fs)
    if not one_step:
        notes.append("Accuracy was not measured: give frames with forces, or a reference.")
    elif reference is None:
        notes.append("The error over the whole run was not measured: give a reference calculator.")
    rng = np.random.default_rng(seed)
    truth = None if reference is None else stepper(_Surface(reference, start))
    system = trajectory.System(stepper(surface), conserved, failures, truth)
    equivariance = _equivariance(calculator, start, rng, seed)
    if not equivariance:
        notes.append(
            f"Equivariance was not measured: no force exceeds {_NO_FORCE:g} eV/Å even with the "
            "atoms rattled, as in a cell of one atom. Use a larger one: atoms.repeat(2)."
        )
    return summarise(
        equivariance=equivariance,
        trajectory=trajectory.run(
            system, start.positions[None], _velocities(start, temperature, rng), steps, progress
        ),
        criteria=tuple(failures),
        units=_UNITS,
        dt=timestep_fs / 1000,
        integrator=f"{integrator}, {timestep_fs:g} fs a step",
        steps=steps,
        one_step=one_step,
        notes=tuple(notes),
    )


def _check(frames: Sequence[Any], steps: int, timestep_fs: float, temperature: float) -> None:
    from ase import Atoms
    from ase.constraints import FixAtoms

    if not frames or not all(isinstance(frame, Atoms) and len(frame) for frame in frames):
        raise InputError("atoms must be an ase.Atoms with at least one atom, or a list of them.")
    if not (steps >= 1 and timestep_fs > 0 and temperature >= 0):
        raise InputError(
            "steps and the time step must be positive, and the temperature at least 0; "
            f"got {steps}, {timestep_fs} fs and {temperature} K."
        )
    whole_number("steps", steps)
    if not all(isinstance(constraint, FixAtoms) for constraint in frames[0].constraints):
        raise InputError("The integrators honour only FixAtoms. Remove the other constraints.")


def _velocities(atoms: Any, temperature: float, rng: np.random.Generator) -> Array:
    from ase import units

    atoms = atoms.copy()
    if not atoms.get_momenta().any():
        masses = atoms.get_masses()[:, None]
        momenta = rng.normal(size=(len(atoms), 3)) * np.sqrt(masses * units.kB * temperature)
        atoms.set_momenta(momenta - masses * momenta.sum(0) / masses.sum())
    return np.asarray(atoms.get_velocities()[None] * units.fs)


def _broken_bond(atoms: Any) -> trajectory.Condition:
    from ase.neighborlist import natural_cutoffs, neighbor_list

    i, j, length = neighbor_list("ijd", atoms, natural_cutoffs(atoms, _BOND_SLACK))

    def broken(x: Array, v: Array, number: int) -> Any:
        change = np.linalg.norm(x[:, i] - x[:, j], axis=-1) - length
        return (np.abs(change) > _BROKEN_BOND).any(-1)

    return broken


def _equivariance(
    calculator: Any, atoms: Any, rng: np.random.Generator, seed: int
) -> dict[str, float]:
    x = (atoms.positions + rng.normal(0, _RATTLE, (len(atoms), 3)))[None]
    forces = _Surface(calculator, atoms).forces(x)
    results = []
    for kind, matrix, shift in probes(x, seed):
        moved = _Surface(calculator, atoms)
        moved.atoms.cell = atoms.cell.array @ matrix.T
        results.append((kind, moved.forces(x @ matrix.T + shift), forces @ matrix.T))
    return worst_errors(results, _NO_FORCE)


def _stored_forces(frame: Any, calculator: Any) -> Any:
    """A calculator's results count only if they are of this very structure."""
    results = {} if frame.calc is calculator else getattr(frame.calc, "results", {})
    if "forces" in results and not frame.calc.check_state(frame):
        return results["forces"]
    return frame.arrays.get("forces")


def _one_step(
    calculator: Any, reference: Any, frames: Sequence[Any], timestep_fs: float
) -> dict[str, float]:
    from ase import units

    force_errors, position_errors = [], []
    for given in frames:
        stored = _stored_forces(given, calculator)
        # Stored forces are those on fixed atoms too, which a constraint would set to zero.
        frame, x = given.copy(), given.positions[None]
        frame.set_constraint()
        true = stored if reference is None else _Surface(reference, frame).forces(x)[0]
        if true is not None:
            error = _Surface(calculator, frame).forces(x)[0] - true
            force_errors.append(error)
            reach = 0.5 * (timestep_fs * units.fs) ** 2 / frame.get_masses()
            position_errors.append(error * reach[:, None])
    if not force_errors:
        return {}
    return {
        "force MAE (eV/Å)": float(np.abs(np.concatenate(force_errors)).mean()),
        "position RMSE (Å)": float(np.sqrt(np.square(np.concatenate(position_errors)).mean())),
    }
