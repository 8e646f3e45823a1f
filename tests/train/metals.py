"""Small structures labelled by ASE's EMT, and a tiny potential to train on them."""

import ase.io
import numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

from equipact.train import train

TINY = {"features": 8, "layers": 1, "max_order": 1, "cutoff": 3.2, "radial": 6}
TINY |= {"validations": 1, "audit": False}
OFFSETS = {"Cu": -44_000.25, "Ni": -41_000.5}  # as large as all-electron energies


def alloys(count, *, periodic=True, seed=0):
    rng, frames = np.random.default_rng(seed), []
    for _ in range(count):
        atoms = bulk("Cu", a=3.55, cubic=True)
        atoms.symbols[: rng.integers(1, 4)] = "Ni"
        atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.02, (3, 3))), scale_atoms=True)
        atoms.rattle(0.1, rng=rng)
        atoms.pbc, atoms.calc = periodic, EMT()
        energy = atoms.get_potential_energy() + sum(OFFSETS[symbol] for symbol in atoms.symbols)
        stress = atoms.get_stress() if periodic else None
        results = {"energy": energy, "forces": atoms.get_forces(), "stress": stress}
        atoms.calc = SinglePointCalculator(atoms, **results)
        frames.append(atoms)
    return frames


def written(path, frames):
    ase.io.write(path, frames, format="extxyz")
    return path


def train_potential(folder, frames, **settings):
    data = written(folder / "frames.xyz", frames)
    return train("forces", folder / "run", data=data, progress=False, **TINY | settings)
