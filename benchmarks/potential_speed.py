"""Time an MD step of trained potentials against mace-torch, both through their ASE calculators.

    python benchmarks/potential_speed.py runs/ethanol runs/silicon

A step is one call for forces, with its neighbor search. Time does not depend on the weights, so
MACE's are fresh: 32x0e + 32x1o, harmonics to l = 3, correlation 3, two layers, 5 Å, float32.
"""

import argparse

import mace.calculators  # before e3nn, whose constants it lets torch load
import numpy as np
import torch
from ase.build import bulk, molecule
from e3nn import o3
from mace import modules
from timing import interleaved, keep_freed_memory, print_table

from equipact.interop import EquipactCalculator


def mace_calculator(atoms):
    numbers = sorted(set(atoms.numbers.tolist()))
    model = modules.ScaleShiftMACE(
        atomic_inter_scale=1.0,
        atomic_inter_shift=0.0,
        r_max=5.0,
        num_bessel=8,
        num_polynomial_cutoff=5,
        max_ell=3,
        interaction_cls=modules.RealAgnosticResidualInteractionBlock,
        interaction_cls_first=modules.RealAgnosticInteractionBlock,
        num_interactions=2,
        num_elements=len(numbers),
        hidden_irreps=o3.Irreps("32x0e+32x1o"),
        MLP_irreps=o3.Irreps("16x0e"),
        atomic_energies=np.zeros(len(numbers)),
        avg_num_neighbors=20.0,
        atomic_numbers=numbers,
        correlation=3,
        gate=torch.nn.functional.silu,
    )
    return mace.calculators.MACECalculator(models=[model], default_dtype="float32")


def stepper(atoms, calculator):
    atoms, rng = atoms.copy(), np.random.default_rng(0)
    atoms.calc = calculator

    def step():
        atoms.rattle(0.005, rng=rng)
        atoms.get_forces()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("molecule_run", help="a run that knows H, C and O")
    parser.add_argument("silicon_run")
    parser.add_argument("--atoms", type=int, nargs="+", default=[9, 216, 10_000])
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    cell = bulk("Si", cubic=True)
    cases = {  # the structure, its run, and how many rounds to time
        9: (molecule("CH3CH2OH"), args.molecule_run, 30),
        216: (cell * 3, args.silicon_run, 5),
        10_000: (cell * (25, 10, 5), args.silicon_run, 1),
    }
    rows = []
    for size in args.atoms:
        atoms, run, rounds = cases[size]
        calculators = {"ours": EquipactCalculator(run), "mace": mace_calculator(atoms)}
        for calculator in calculators.values():  # Both compile on their first calls.
            warm = stepper(atoms if size == 9 else cell, calculator)
            for _ in range(4):
                warm()
        seconds = interleaved({k: stepper(atoms, c) for k, c in calculators.items()}, rounds)
        ours, theirs = (1e3 * seconds[side] for side in calculators)
        rows.append((f"{size:,}", f"{ours:,.1f}", f"{theirs:,.1f}", f"{theirs / ours:.1f}x"))
    print_table(("atoms", "Equipact, ms", "mace-torch, ms", "ratio"), rows)


if __name__ == "__main__":
    keep_freed_memory()
    main()
