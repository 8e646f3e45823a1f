"""Rolling out a trained run, on data that are read as they were for its training."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from equipact.data import Structure, read_structures
from equipact.data.particles import read_particles
from equipact.data.potential_labels import PotentialLabels
from equipact.dynamics import NBody, RolloutReport, rollout, rollout_atoms
from equipact.dynamics.atoms import MAX_LABELLED_FRAMES
from equipact.errors import InputError
from equipact.train.configs.forces import ForcesConfig
from equipact.train.configs.networks import MAX_FULL_GRAPH
from equipact.train.recipes.forces import Forces
from equipact.train.run import Run

_SYSTEMS = 100
_USUAL_UNITS = ("auto", "angstrom")


def rollout_file(
    run: Run | None, calculator: Any, file: Path, reading: Mapping[str, str], **options: Any
) -> RolloutReport:
    """Run a calculator from a file's first frame. `options` are those of `rollout_atoms`."""
    config = run.config if run else ForcesConfig(data=file)
    assert isinstance(config, ForcesConfig)
    checked = config.from_layers(config.model_dump(), reading)
    labels = config.for_other_files({name: getattr(checked, name) for name in reading}).labels()
    read = run.recipe.read_other if run and isinstance(run.recipe, Forces) else read_structures
    frames = [_in_ase_units(s, labels) for s in islice(read(file), MAX_LABELLED_FRAMES)]
    report = rollout_atoms(calculator, frames, **options)
    given = config.model_dump(include={"length_unit", "energy_unit", "force_unit"} - {*reading})
    stated = [f"{k.replace('_', ' ')} {u}" for k, u in given.items() if u not in _USUAL_UNITS]
    if not stated:
        return report
    note = f"Where it states no unit, {file} was read like the run's data: {', '.join(stated)}."
    return replace(report, notes=(*report.notes, note))


def _in_ase_units(structure: Structure, labels: PotentialLabels) -> Any:
    frame = labels.convert(structure, ["forces"])
    atoms = frame.to_atoms()
    for key in {"forces", "momenta", "masses"} & frame.arrays.keys():
        atoms.arrays[key] = frame.label(key)
    return atoms


def rollout_particles(
    run: Run, model: Any, file: Path | None, steps: int, dt: float | None, truth: Any, seed: int
) -> RolloutReport:
    """Run an nbody model from a file's test systems, or from fresh ones."""
    facts, horizon = run.metadata, run.config.model_dump()["horizon"]
    simulator = NBody(**facts["simulator"]) if facts["simulator"] else None
    if file is not None:
        start = read_particles(file, MAX_FULL_GRAPH, labelled=False)
        if "split" in start and (start["split"] == 2).any():
            start = {key: value[start["split"] == 2] for key, value in start.items()}
    elif simulator is not None:
        # Not the seed that made the training set.
        fresh = seed + 1 + run.config.model_dump()["split_seed"]
        start = simulator.sample(_SYSTEMS, particles=facts["particles"], horizon=0, seed=fresh)
    else:
        raise InputError(f"{run.folder} was trained on your own data. Give --input FILE.npz.")
    x, v, charge = (start[key][:_SYSTEMS].astype(float) for key in ("x", "v", "charge"))
    weight = next(model.parameters())

    @torch.no_grad()
    def step(x: Any, v: Any) -> Any:
        return [part.cpu() for part in model(*map(weight.new_tensor, (x, v, charge)))]

    if simulator is None:
        return rollout(step, x, v, steps=steps, dt=dt, reference=truth, seed=seed)
    return rollout(
        step,
        x,
        v,
        steps=steps,
        dt=horizon * simulator.dt,
        reference=truth or (lambda x, v: simulator.advance(x, v, charge, horizon)),
        energy=lambda x, v: simulator.energy(x, v, charge),
        seed=seed,
    )
