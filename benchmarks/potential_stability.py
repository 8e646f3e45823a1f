"""Hold a molecule at a high temperature with a trained potential, and watch its bonds.

python benchmarks/potential_stability.py runs/ethanol ethanol/test_MD.xyz
"""

import argparse

import ase.io
import numpy as np
from ase import units
from ase.data import covalent_radii
from ase.md.langevin import Langevin

from equipact.interop import EquipactCalculator

STEP_FS, FRICTION_PER_FS = 0.5, 0.01
BONDED = 1.3  # in sums of covalent radii


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("start", help="its first frame is used")
    parser.add_argument("--temperature", type=float, default=1000)
    parser.add_argument("--picoseconds", type=float, default=50)
    args = parser.parse_args()
    atoms = ase.io.read(args.start, 0)
    atoms.calc = EquipactCalculator(args.run)
    pairs, radii = np.triu_indices(len(atoms), 1), covalent_radii[atoms.numbers]
    bonds = (atoms.get_all_distances() < BONDED * (radii[:, None] + radii))[pairs]
    thermostat = {"temperature_K": args.temperature, "friction": FRICTION_PER_FS / units.fs}
    dynamics = Langevin(
        atoms, STEP_FS * units.fs, **thermostat, fixcm=False, rng=np.random.default_rng(0)
    )
    distances, temperatures = [], []
    for _ in dynamics.irun(round(1000 * args.picoseconds / STEP_FS)):
        distances.append(atoms.get_all_distances()[pairs])
        temperatures.append(atoms.get_temperature())
    bonded, apart = np.array(distances)[:, bonds], np.array(distances)[:, ~bonds]
    print(f"{len(distances) - 1:,} steps at a mean of {np.mean(temperatures):,.0f} K")
    print(f"bonds from {bonded.min():.2f} to {bonded.max():.2f} Å")
    print(f"other pairs no closer than {apart.min():.2f} Å")


if __name__ == "__main__":
    main()
