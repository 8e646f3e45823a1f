"""Audit the trained SevenNet-0 potential through its ASE calculator.

pip install sevenn  # the wheel holds the weights
python examples/audit_sevennet.py
"""

import numpy as np
from ase.build import bulk, molecule
from sevenn.calculator import SevenNetCalculator

import equipact as eq

calculator = SevenNetCalculator("7net-0", device="cpu")
ethanol = molecule("CH3CH2OH")

# SevenNet-0 is built with no parity, so its contract is SE(3). In perfect silicon the forces are
# zero, and their relative error would be noise over noise.
for name, atoms in {"ethanol": ethanol, "perfect silicon": bulk("Si")}.items():
    report = eq.audit(calculator, eq.presets.potential(mirrors=False), atoms, trials=4)
    print(f"== {name} ==\n{report}\n", flush=True)

# Mirror symmetry it has only learnt, so here we state the error that we accept: 20 meV, or meV/Å.
tolerance = eq.Tolerance(absolute=0.02)
report = eq.audit(calculator, "potential", ethanol, trials=4, tolerance=tolerance, explain=False)
print(f"== ethanol, with mirrors ==\n{report}\n")

inverted = ethanol.copy()
inverted.positions *= -1
error = np.abs(calculator.get_forces(inverted) + calculator.get_forces(ethanol)).max()
print(f"Without the auditor: inversion changes a force by {1000 * error:.1f} meV/Å.")
