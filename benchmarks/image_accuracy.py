"""Plain, augmented, group and steerable networks of equal size on rotated digits.

python benchmarks/image_accuracy.py MNIST_NPZ OUT [--samples N ...] [--steps N] [--seeds N]

Finished runs in OUT are reused. It prints a table and draws OUT/rotated-digits.png.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from timing import print_table

from equipact.render.plots import figure
from equipact.train import train

NETWORKS = {
    "plain": {"model": "z2cnn"},
    "plain, augmented": {"model": "z2cnn", "rotate": True},
    "group, C(4)": {"model": "p4cnn"},
    "steerable, C(8)": {"model": "steerable", "group": "C(8)", "width": 4, "dropout": 0},
}


def result(folder, **settings):
    if (folder / "metrics.json").exists():
        return json.loads((folder / "metrics.json").read_text())
    common = {"batch_size": 32, "validations": 1, "audit": False, "progress": False}
    return train("rotated-digits", folder, resume=True, **common, **settings)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--samples", type=int, nargs="+", default=[250, 1000, 6400])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--test-samples", type=int, default=2000)
    options = parser.parse_args()
    shared = {"data": options.data, "steps": options.steps, "test_samples": options.test_samples}
    errors = np.zeros((len(NETWORKS), len(options.samples), options.seeds))
    weights = {}
    for seed, column, row in np.ndindex(*errors.shape[::-1]):
        (name, network), samples = list(NETWORKS.items())[row], options.samples[column]
        folder = options.out / f"net{row}-{samples}-{options.steps}-{options.test_samples}-{seed}"
        metrics = result(folder, samples=samples, seed=seed, **shared, **network)
        errors[row, column, seed], weights[name] = (
            100 * metrics["test"]["error"],
            metrics["parameters"],
        )

    drawn, rows = figure(), []
    axes = drawn.subplots()
    for name, table in zip(NETWORKS, errors, strict=True):
        means, spreads = table.mean(1), table.std(1, ddof=options.seeds > 1)
        cells = (f"{mean:.1f} ± {spread:.1f}" for mean, spread in zip(means, spreads, strict=True))
        rows.append([name, f"{weights[name]:,}", *cells])
        axes.errorbar(options.samples, means, spreads, marker="o", capsize=3, label=name)
    axes.set(xscale="log", yscale="log", xlabel="training digits", ylabel="test error, %")
    axes.minorticks_off()
    axes.set_xticks(options.samples, [f"{n:,}" for n in options.samples])
    ticks = [n for n in (1, 2, 3, 5, 10, 20, 30, 50) if errors.min() / 1.5 < n < errors.max() * 1.5]
    axes.set_yticks(ticks, map(str, ticks))
    drawn.legend(loc="outside right center", frameon=False)
    drawn.savefig(options.out / "rotated-digits.png", dpi=100)
    print_table(["network", "weights", *(f"{n:,} digits" for n in options.samples)], rows)


if __name__ == "__main__":
    main()
