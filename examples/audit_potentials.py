"""Run `potential-md` on trained potentials, and confirm each failure with ASE alone.

pip install chgnet sevenn torchani==2.2.4 "setuptools<80"  # the wheels hold the weights
equipact train forces --data silicon/train.xyz --out runs/silicon
python examples/audit_potentials.py --run runs/silicon --out reports
"""

import argparse
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import numpy as np
from ase.build import bulk, molecule
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress

import equipact as eq


def chgnet():
    from chgnet.model import CHGNetCalculator

    return CHGNetCalculator(use_device="cpu", on_isolated_atoms="ignore")


def sevennet():
    from sevenn.calculator import SevenNetCalculator

    return SevenNetCalculator("7net-0", device="cpu")


def ani():
    """ANI-1x from the wheel's own files. `torchani.models.ANI1x()` would download them again."""
    import torchani
    from torchani import neurochem

    folder = files(torchani) / "resources" / "ani-1x_8x"
    constants = neurochem.Constants(str(folder / "rHCNO-5.2R_16-3.5A_a4-8.params"))
    model = torchani.nn.Sequential(
        torchani.AEVComputer(**constants),
        neurochem.load_model_ensemble(constants.species, str(folder / "train"), 8),
        neurochem.load_sae(str(folder / "sae_linfit.dat")),
    )
    return torchani.ase.Calculator(constants.species, model)


def emt():
    from ase.calculators.emt import EMT

    return EMT()


def ours():
    from equipact.interop import EquipactCalculator

    return EquipactCalculator(options.run)


salt = bulk("NaCl", "rocksalt", a=5.64)
alloy = bulk("Cu", a=3.75, cubic=True) * (2, 2, 4)
alloy.symbols[::4] = "Au"
POTENTIALS = {  # the package, the calculator and the example
    "CHGNet": ("chgnet", chgnet, salt),
    "SevenNet-0": ("sevenn", sevennet, salt),
    "ANI-1x": ("torchani", ani, molecule("CH3CH2OH", vacuum=1.5, pbc=True)),
    "EMT": ("ase", emt, alloy),
    "ours": ("equipact", ours, bulk("Si", cubic=True) * 2),
}


def directly(claim, calculator):
    """The failure once more, from the witness's structures and ASE's own calls."""
    frames = [structure.to_atoms() for structure in claim.witness.structures]
    quantity = claim.witness.output.split('"')[1]

    def value(atoms, fresh=True):
        if fresh:
            calculator.reset()
        return np.array(calculator.get_property(quantity, atoms))

    middle = frames[len(frames) // 2]
    middle.calc = calculator
    match claim.claim:
        case "conservative":
            error = middle.get_forces() - calculate_numerical_forces(middle, 1e-3)
        case "stress":
            error = middle.get_stress() - calculate_numerical_stress(middle, 1e-3)
        case "additive":
            first, second, both = map(value, frames)
            error = both - (np.concatenate([first, second]) if both.ndim else first + second)
        case "stateless":
            calculator.reset()
            error = [value(atoms, fresh=False) for atoms in frames][-1] - value(frames[-1])
        case _:  # two structures that should agree, or the two ends of a fall
            before, after = map(value, frames)
            copies = len(frames[1]) // len(frames[0]) if quantity == "energy" else 1
            error = after - copies * np.resize(before, after.shape)
    return float(np.abs(error).max())


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("names", nargs="*", help=f"some of {', '.join(POTENTIALS)}; by default all")
parser.add_argument("--run", help="a run of `equipact train forces` on silicon, for 'ours'")
parser.add_argument("--out", type=Path, help="a folder for each report's page and structures")
options = parser.parse_args()
if unknown := set(options.names) - set(POTENTIALS):
    parser.error(f"no potential is called {', '.join(unknown)}")
names = options.names or list(POTENTIALS)
if "ours" in names and not options.run:
    parser.error("'ours' needs --run. Give it, or name the other potentials")

rows = []
for name in names:
    package, build, atoms = POTENTIALS[name]
    calculator, atoms = build(), atoms.copy()
    atoms.rattle(0.05, seed=0)
    # SevenNet-0 is built with no parity, so its contract has no mirrors.
    report = eq.audit(calculator, eq.presets.potential_md(mirrors=name != "SevenNet-0"), atoms)
    print(f"== {name} ==\n{report}\n", flush=True)
    failures = [claim for claim in report.claims if claim.witness]
    head = f"| {name} | {version(package)} | {len(atoms)} | {report.method['model calls']} |"
    for claim in failures:
        found = f"{claim.absolute:.3g} {claim.unit}"
        found += f", and {directly(claim, calculator):.3g} by direct calls"
        print(f"{claim.claim}, for {claim.witness.description}: {found}\n", flush=True)
        rows.append(f"{head} {claim.claim} | {found} |")
    if not failures:
        rows.append(f"{head} none | {report.verdict} |")
    if options.out:
        report.save(options.out / f"{name}.html")
        if failures:
            report.save(options.out / f"{name}.xyz")

print("| potential | version | atoms | calls | failed claim | error |", "|---" * 6 + "|", sep="\n")
print(*rows, sep="\n")
