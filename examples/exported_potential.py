"""Drive ASE dynamics with an exported potential. It needs torch and ASE, and no Equipact.

equipact export runs/mine --out potential.pt2
python examples/exported_potential.py potential.pt2 start.xyz 200
"""

import json
import sys

import ase.io
import numpy as np
import torch
from ase import units
from ase.calculators.calculator import Calculator
from ase.md.verlet import VelocityVerlet
from ase.neighborlist import neighbor_list
from ase.stress import full_3x3_to_voigt_6_stress


class ExportedPotential(Calculator):
    implemented_properties = ("energy", "energies", "forces", "stress")

    def __init__(self, path):
        super().__init__()
        files = {"equipact.json": ""}
        self.program = torch.export.load(path, extra_files=files).module()
        self.cutoff = json.loads(files["equipact.json"])["cutoff"]

    def calculate(self, atoms, properties=("energy",), system_changes=()):
        super().calculate(atoms, properties, system_changes)
        receiver, sender, shifts = neighbor_list("ijS", atoms, self.cutoff)
        edge_index = np.stack([sender, receiver])
        arrays = atoms.positions, atoms.numbers, atoms.cell.array, edge_index, shifts
        found = self.program(*map(torch.tensor, arrays))
        self.results = {name: value.numpy() for name, value in found.items()}
        self.results["energy"] = found["energy"].item()
        self.results["stress"] = full_3x3_to_voigt_6_stress(self.results["stress"])


def main(potential, start, steps="200"):
    atoms = ase.io.read(start, 0)
    atoms.calc = ExportedPotential(potential)
    spread = np.sqrt(units.kB * 300 / atoms.get_masses())
    atoms.set_velocities(spread[:, None] * np.random.default_rng(0).normal(size=(len(atoms), 3)))
    potential_energy, total = atoms.get_potential_energy(), atoms.get_total_energy()
    VelocityVerlet(atoms, 0.5 * units.fs).run(int(steps))
    print(f"potential energy changed by {atoms.get_potential_energy() - potential_energy:.6f} eV")
    print(f"total energy changed by {atoms.get_total_energy() - total:.6f} eV")


if __name__ == "__main__":
    main(*sys.argv[1:])
