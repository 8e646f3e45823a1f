"""Plain, augmented, group and steerable networks of equal size on rotated digits.

python benchmarks/image_accuracy.py MNIST_NPZ OUT [--samples N] [--steps N] [--seeds N]

Finished runs in OUT are reused. The training loss of the last tenth shows whether a run converged.
"""

import argparse
import csv
import json
from pathlib import Path

import numpy as np
from timing import keep_freed_memory, print_table

from equipact.train import train

# name: settings, and how many times the steps it takes. Augmentation needs more.
NETWORKS = {
    "plain": ({"model": "z2cnn"}, 1),
    "plain, augmented": ({"model": "z2cnn", "rotate": True}, 4),
    "group, C(4)": ({"model": "p4cnn"}, 1),
    "steerable, C(8)": ({"model": "steerable", "group": "C(8)", "width": 4, "dropout": 0}, 1),
}
SHARED = {"batch_size": 32, "label_smoothing": 0, "validations": 10, "audit": False}


def result(folder, **settings):
    if not (folder / "metrics.json").exists():
        train("rotated-digits", folder, resume=True, progress=False, **SHARED, **settings)
    *_, last = csv.DictReader((folder / "metrics.csv").read_text().splitlines())
    return json.loads((folder / "metrics.json").read_text()) | {"loss": float(last["train_loss"])}


def row(name, runs):
    errors = [100 * run["test"]["error"] for run in runs]
    return [
        name,
        *(
            f"{np.mean([run[k] for run in runs]):,.0f}"
            for k in ("parameters", "steps", "cpu_seconds")
        ),
        f"{np.mean([run['loss'] for run in runs]):.3f}",
        f"{np.mean(errors):.1f} ± {np.std(errors, ddof=len(errors) > 1):.1f}",
    ]


def main():
    keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    for flag, default in {"samples": 1000, "steps": 800, "seeds": 3, "test-samples": 2000}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    options = parser.parse_args()
    data = {key: getattr(options, key) for key in ("data", "samples", "test_samples")}
    sizes = f"{options.samples}-{options.steps}-{options.test_samples}"
    runs = {name: [] for name in NETWORKS}
    for seed in range(options.seeds):
        for number, (name, (network, factor)) in enumerate(NETWORKS.items()):
            folder, steps = options.out / f"net{number}-{sizes}-{seed}", factor * options.steps
            runs[name].append(result(folder, seed=seed, steps=steps, **data, **network))
    header = ["network", "weights", "steps", "CPU s", "last training loss", "test error, %"]
    print_table(header, [row(*pair) for pair in runs.items()])


if __name__ == "__main__":
    main()
