"""Forcing a symmetry on a map that lacks it: W = diag(2, 1), mixed with its average over C(4).

On the unit circle the error is L²/4 and the quarter-turn defect (1 - L)², as mean squared lengths.

    python examples/mixing_sweep.py [--out sweep.png]
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import equipact as eq
from equipact.render import plots


def stretch(vectors):
    return vectors * torch.tensor([2.0, 1.0])


def sweep():
    angles = torch.arange(360, dtype=torch.float64).deg2rad()
    circle = torch.stack([angles.cos(), angles.sin()], 1)
    contract = eq.Contract("C(4)", "vector", "vector")
    return eq.datacheck.mixing_sweep(
        stretch, contract, circle, stretch(circle), np.linspace(0, 1, 11)
    )


def plot(points, path):
    drawn, fine = plots.figure(5, 3), np.linspace(0, 1, 200)
    axes, mixes = drawn.add_subplot(), [point.mix for point in points]
    axes.plot(fine, fine**2 / 4, "C0", fine, (1 - fine) ** 2, "C1", linewidth=1)
    axes.plot(mixes, [point.error for point in points], "C0o", label="error, on L²/4")
    axes.plot(mixes, [point.defect for point in points], "C1s", label="defect, on (1 - L)²")
    axes.set(xlabel="L, the weight of the average", ylabel="mean squared length")
    axes.legend(frameon=False)
    drawn.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, help="Write the plot to this PNG file.")
    out, points = parser.parse_args().out, sweep()
    for point in points:
        print(f"L {point.mix:.1f}   error {point.error:.4f}   defect {point.defect:.4f}")
    if out:
        plot(points, out)
