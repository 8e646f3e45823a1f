"""Measure SevenNet-0's reflection error. It is built with no parity, so it has only learnt that.

pip install sevenn  # the wheel holds the weights
python examples/measure_sevennet.py ethanol.xyz [--budget 700] [--save report.html]

The frames can be any with forces, such as rMD17's ethanol in davkovacs/BOTNet-datasets.
"""

import argparse

import numpy as np
from ase.io import iread
from sevenn.calculator import SevenNetCalculator

import equipact as eq

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("frames")
parser.add_argument("--budget", type=int, default=700)
parser.add_argument("--save")
options = parser.parse_args()

calculator = SevenNetCalculator("7net-0", device="cpu")
report = eq.measure(calculator, "potential", options.frames, budget=options.budget)
print(report)
if options.save:
    report.save(options.save)

# The model is exact under rotations, so its mean over O(3) lies halfway to its inverted image.
halves = []
for atoms in iread(options.frames, "::20"):
    inverted = atoms.copy()
    inverted.positions *= -1
    halves.append((calculator.get_forces(atoms) + calculator.get_forces(inverted)) / 2)
error = np.sqrt(np.mean(np.concatenate(halves) ** 2))
print(f"\nBy direct calls on {len(halves)} frames, the forces' error is {error:.3g} eV/Å.")
