"""`measure` against closed forms: its bias, its intervals' coverage, and its memory.

python -m benchmarks.measure_calibration [--trials 100]

Clouds of 4 points are drawn from N(0, 1). The model's forces are exact but for a constant vector,
a term that a reflection negates, and a term for the first slot. The labels are the exact forces
plus noise. Each trial draws new data. Memory is that of the command, on a file of labelled frames.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import equipact as eq

ATOMS, NOISE = 4, 0.1
BIAS, CHIRAL, SLOT, STRETCH = np.array([0.03, 0.04, 0.12]), 0.04, 0.08, 0.2
CONTRACT = eq.Contract(
    "E(3) * S(atom)", "point[atom]", {"energy": "scalar", "forces": "vector[atom]"}
)


def exact(x):
    r = x - x.mean(0)
    return {"energy": (r**2).sum() / 2, "forces": -r}


def model(x):
    r, result = x - x.mean(0), exact(x)
    result["energy"] += STRETCH * (r[:, 2] ** 2 - (r**2).sum(1) / 3).sum()
    # The handedness of the three points nearest the centre does not depend on their order.
    lengths = (r**2).sum(1)
    hand = np.sign(np.linalg.det(r[np.argsort(lengths)[:3]]))
    result["forces"] += BIAS + CHIRAL * hand * r
    result["forces"][0] += SLOT * r[0]
    return result


def closed_forms():
    """Each entry of a centred cloud has the variance (n - 1) / n."""
    entry = (ATOMS - 1) / ATOMS
    parts = {
        "rotation": BIAS @ BIAS / 3,
        "mirror": CHIRAL**2 * entry,
        "permutation of atom": SLOT**2 * entry * (ATOMS - 1) / ATOMS**2,
    }
    symmetry, averaged = sum(parts.values()), NOISE**2 + (SLOT / ATOMS) ** 2 * entry
    squares = {"symmetry": symmetry, "averaged": averaged, "label": symmetry + averaged, **parts}
    # Σ z² - r²/3 has n - 1 independent terms, each of variance 2 (4/9 + 2/9).
    squares["energy"] = STRETCH**2 * (ATOMS - 1) * 4 / 3
    return {name: value**0.5 for name, value in squares.items()} | {
        "share": symmetry / squares["label"]
    }


def frames(count, seed):
    rng = np.random.default_rng(seed)
    return (rng.normal(size=(ATOMS, 3)) for _ in range(count))


def labels(count, seed):
    rng = np.random.default_rng([seed, 1])
    for x in frames(count, seed):
        yield {"forces": exact(x)["forces"] + NOISE * rng.normal(size=x.shape)}


def estimates(count, budget, seed):
    """Each quantity of `closed_forms`, with its interval."""
    data = list(frames(count, seed)), list(labels(count, seed))
    energy, forces = eq.measure(model, CONTRACT, *data, budget=budget, seed=seed).outputs.values()
    found = {
        name: (getattr(forces, f"{name}_rmse"), getattr(forces, f"{name}_interval"))
        for name in ("symmetry", "averaged", "label")
    }
    found |= {name: (part.rmse, part.interval) for name, part in forces.factors.items()}
    found["energy"] = energy.symmetry_rmse, energy.symmetry_interval
    return found | {"share": (forces.share, forces.share_interval)}


def build():
    """A model that logs the resident memory of its process, on Linux, at every hundredth call."""
    calls = itertools.count()

    def logging(pos):
        if next(calls) % 100 == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            print("resident", pages * os.sysconf("SC_PAGE_SIZE"), file=sys.stderr)
        return {"forces": exact(pos)["forces"] + BIAS}

    return logging


def peak_memory(count):
    """In bytes, while the model is called. The process's own peak is that of importing torch."""
    with tempfile.TemporaryDirectory() as folder:
        data, contract = Path(folder, "frames.xyz"), Path(folder, "contract.toml")
        with data.open("w") as file:
            for x in np.random.default_rng(0).normal(size=(count, 30, 3)):
                header = "30\nProperties=species:S:1:pos:R:3:forces:R:3"
                np.savetxt(file, np.c_[x, -x], "H" + " %.6f" * 6, header=header, comments="")
        eq.Contract("C(2, axis=z)", {"pos": "point[atom]"}, {"forces": "vector[atom]"}).save(
            contract
        )
        command = [sys.executable, "-m", "equipact", "measure", f"{__file__}:build", "--numpy"]
        command += ["--contract", contract, "--data", data, "--json", f"--budget={2 * count + 1}"]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["used"] == count
    return max(map(int, re.findall(r"resident (\d+)", done.stderr)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--examples", type=int, default=50)
    parser.add_argument("--budget", type=int, default=400)
    parser.add_argument("--no-memory", action="store_true")
    options = parser.parse_args()
    trials = [estimates(options.examples, options.budget, seed) for seed in range(options.trials)]
    print(f"{'':22}closed form   RMS of the estimates   covered")
    for name, true in closed_forms().items() if trials else ():
        values = np.array([trial[name][0] for trial in trials])
        covered = sum(trial[name][1][0] <= true <= trial[name][1][1] for trial in trials)
        print(f"{name:22}{true:<14.4f}{np.sqrt(np.mean(values**2)):<23.4f}{covered}/{len(trials)}")
    for count in () if options.no_memory else (1000, 10_000):
        print(f"{count:,} frames: peak {peak_memory(count) / 1e6:.1f} MB")
