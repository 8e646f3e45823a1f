"""`equipact rollout`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from equipact.cli.flags import Files, LabelOptions, Switch, check_saves, given_options, show
from equipact.cli.loading import load_model
from equipact.errors import InputError

if TYPE_CHECKING:
    from equipact.dynamics import RolloutReport
    from equipact.train import Run


def rollout(
    model: str,
    *,
    input: Path | None = None,
    steps: int | None = None,
    timestep: float | None = None,
    temperature: float | None = None,
    integrator: str | None = None,
    reference: str | None = None,
    seed: int = 0,
    device: str | None = None,
    json: Switch = False,
    save: Files = (),
    reading: LabelOptions | None = None,
) -> None:
    """Run a learnt dynamics, and measure equivariance, accuracy, conservation and stability apart.

    Parameters
    ----------
    model
        A run folder of the forces or nbody recipe, or file.py:factory that returns an ASE
        calculator or a function step(x, v) -> (x, v).
    input
        Where to start: a structure file, or an .npz with x and v. Forces in a structure file give
        the one-step error. An nbody run draws fresh systems by default.
    steps
        By default 2000 for atoms, 10 for an nbody run and 100 for a step function.
    timestep
        For atoms, in fs (0.5). For a step function, the time that one call covers.
    temperature
        For atoms without velocities, in kelvin (300).
    integrator
        For atoms: velocity-verlet (the default), kick-drift, euler or rk4.
    reference
        file.py:factory that returns the true calculator or step function.
    seed
        Seeds the velocities, the systems and the test elements.
    device
        Where the model runs, such as cuda.
    json
        Print JSON in place of the tables.
    save
        Also write the report here: .html (with plots), .json or .md. May be repeated.
    """
    check_saves(save)
    from equipact.train import open_run
    from equipact.train.rollouts import rollout_particles

    run = open_run(model) if Path(model).is_dir() or ":" not in model else None
    with redirect_stdout(sys.stderr):
        truth = None if reference is None else load_model(reference)
        given = {"timestep_fs": timestep, "temperature": temperature, "integrator": integrator}
        options = {name: value for name, value in given.items() if value is not None}
        loaded = _trained(run, device or "cpu") if run else load_model(model, device=device)
        if hasattr(loaded, "get_forces"):
            report = _atoms(
                run,
                loaded,
                input,
                _or(steps, 2000),
                reading=given_options(reading),
                reference=truth,
                seed=seed,
                **options,
            )
        elif temperature is not None or integrator is not None:
            raise InputError(
                "--temperature and --integrator are for potentials. This model takes its own steps."
            )
        elif given_options(reading):
            raise InputError("Keys and units are for potentials. Leave them out for this model.")
        elif run:
            report = rollout_particles(run, loaded, input, _or(steps, 10), timestep, truth, seed)
        else:
            report = _function(
                loaded, input, _or(steps, 100), dt=timestep, reference=truth, seed=seed
            )
    show(report, json, save)


def _or(steps: int | None, default: int) -> int:
    return default if steps is None else steps


def _trained(run: "Run", device: str) -> Any:
    if run.recipe_name == "forces":
        from equipact.interop import EquipactCalculator

        return EquipactCalculator(run.folder, device=device)
    if run.recipe_name != "nbody":
        raise InputError(
            f"{run.folder} is a run of {run.recipe_name}, which has no dynamics. "
            "Roll out a run of forces or nbody."
        )
    if not run.metadata["velocities"]:
        raise InputError(
            f"{run.folder} predicts no velocities, so it cannot take a second step. "
            "Train it with --velocity-weight above 0, on data with y_velocity."
        )
    return run.load_model(device)


def _atoms(
    run: "Run | None", calculator: Any, file: Path | None, steps: int, **options: Any
) -> "RolloutReport":
    from rich.console import Console
    from rich.progress import Progress

    from equipact.train.rollouts import rollout_file

    if file is None:
        raise InputError("A potential needs a structure to start from. Give --input FILE.")
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Rolling out", total=steps)
        return rollout_file(
            run, calculator, file, steps=steps, progress=lambda _: bar.advance(task), **options
        )


def _function(step: Any, file: Path | None, steps: int, **options: Any) -> "RolloutReport":
    import torch

    from equipact import dynamics
    from equipact.data.arrays import read_arrays

    arrays: dict[str, Any] = {} if file is None else read_arrays(file)
    if not {"x", "v"} <= arrays.keys():
        raise InputError(
            "A step function needs --input FILE.npz with the arrays x and v"
            + (f"; {file} has {', '.join(arrays) or 'none'}." if file else ".")
        )
    x, v = arrays["x"], arrays["v"]
    if isinstance(step, torch.nn.Module):
        weight = next(step.eval().parameters(), torch.tensor(x))
        x, v = weight.new_tensor(x), weight.new_tensor(v)
    energy, masses = getattr(step, "energy", None), arrays.get("masses")
    return dynamics.rollout(step, x, v, steps=steps, energy=energy, masses=masses, **options)
