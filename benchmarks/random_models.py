"""How often the audit of a random model raises a false alarm, and how often it finds a fault.

    python benchmarks/random_models.py statistic [--repeats 20000]
    python benchmarks/random_models.py audits [--repeats 40] [--samples 200]

`statistic` draws both sets from one law, and counts the p-values below each level. `audits` runs
the public function on sound and faulty models, each time with new weights, inputs and seed.
"""

import argparse
from collections import Counter
from functools import partial
from statistics import median

import numpy as np
import torch
from torch import nn

import equipact as eq
from equipact.auditor.verdicts.two_sample import two_sample_test

LEVELS = (0.1, 0.01, 1e-3, 1e-4)
CLOUD = eq.Contract("O(3)", "vector[atom]", "vector[atom]")
IMAGE = eq.Contract("D(4)", "image", "image")
NULL_LAWS = {
    "Gaussian, 7 x 3": lambda rng, n: rng.standard_normal((n, 7, 3)),
    "Cauchy, 1": lambda rng, n: rng.standard_cauchy((n, 1)),
    "dropout at 0.05, 8": lambda rng, n: (rng.random((n, 8)) < 0.05) + rng.normal(0, 0.01, (n, 8)),
    "log-normal of rank 2, 4 x 4": lambda rng, n: np.exp(
        rng.standard_normal((n, 4, 1)) + rng.standard_normal((n, 1, 1)) * np.arange(4)
    ),
}


def noisy(atoms, shift=0.0, width=1.0, draw=torch.randn_like):
    """Noise of 0.3 on each entry. `shift` is in units of that, and both faults are along z."""
    widths, bias = torch.tensor([1, 1, width]), torch.tensor([0, 0, shift])
    return lambda v: v + 0.3 * (draw(v) * widths + bias), CLOUD, torch.randn(atoms, 3)


def diffusion(width=1.0):
    """Ten Langevin steps from pure noise, towards springs between 8 points and to the input."""
    widths = torch.tensor([1, 1, width])

    def sample(anchors):
        x = torch.randn_like(anchors)
        for _ in range(10):
            offsets = x[:, None] - x
            springs = (offsets * (offsets.norm(dim=-1, keepdim=True) - 1).tanh()).mean(1)
            x = x - 0.2 * (springs + x - anchors) + 0.3 * torch.randn_like(x) * widths
        return x

    return sample, CLOUD, torch.randn(8, 3)


def dropout(leak=0.0):
    """Pointwise layers with dropout. `leak` adds that share of each pixel's left neighbour."""
    net = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Tanh(), nn.Dropout(0.1), nn.Conv2d(8, 3, 1))
    return lambda x: net(x + leak * x.roll(1, -1)), IMAGE, torch.randn(1, 3, 16, 16)


MODELS = {
    "sound: 7 noisy vectors": partial(noisy, 7),
    "sound: diffusion": diffusion,
    "sound: dropout": dropout,
    "7 vectors, mean off by 0.1 sd": partial(noisy, 7, shift=0.1),
    "7 vectors, mean off by 0.2 sd": partial(noisy, 7, shift=0.2),
    "7 vectors, noise 10% wider": partial(noisy, 7, width=1.1),
    "7 vectors, noise 20% wider": partial(noisy, 7, width=1.2),
    "7 vectors, uniform noise": partial(noisy, 7, draw=lambda v: 2 * torch.rand_like(v) - 1),
    "500 vectors, mean off by 0.02 sd": partial(noisy, 500, shift=0.02),
    "500 vectors, noise 2% wider": partial(noisy, 500, width=1.02),
    "diffusion, noise 20% wider": partial(diffusion, 1.2),
    "dropout, 3% leak": partial(dropout, 0.03),
}


def statistic(repeats, samples):
    print(f"{'share of p-values below':32}" + "".join(f"{level:>10g}" for level in LEVELS))
    for name, draw in NULL_LAWS.items():
        rng = np.random.default_rng(0)
        sets = (np.split(draw(rng, 2 * samples).astype(np.float32), 2) for _ in range(repeats))
        p = np.array([two_sample_test(*pair).p for pair in sets])
        print(f"{name:32}" + "".join(f"{(p < level).mean():10.5f}" for level in LEVELS), flush=True)


def audits(repeats, samples):
    for name, build in MODELS.items():
        verdicts, floors = Counter(), []
        for seed in range(repeats):
            torch.manual_seed(seed)
            report = eq.audit(*build(), samples=samples, trials=1, seed=seed)
            verdicts[report.verdict] += 1
            floors += [report.results[0].floor] * (report.verdict == "approximate")
        least = f", least defect {median(floors):.2g}" if floors else ""
        print(f"{name:36}{dict(verdicts)}{least}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["statistic", "audits"])
    parser.add_argument("--repeats", type=int)
    parser.add_argument("--samples", type=int, default=200)
    given = parser.parse_args()
    run, repeats = (statistic, 20_000) if given.what == "statistic" else (audits, 40)
    run(given.repeats or repeats, given.samples)
