"""Two force fields that are both exactly E(3)-equivariant. Only one conserves energy.

Five particles are joined by springs that stiffen where it is crowded. One model states the forces
directly, as a network with a vector output does. The other takes the gradient of an energy.

    python examples/equivariant_but_not_conservative.py [--out FOLDER]
"""

import argparse
from pathlib import Path

import torch

from equipact.dynamics import ForceStep, rollout


def springs(x):
    """Return each pair's offset, length and stiffness."""
    offsets = x[:, None] - x
    lengths = (offsets.square().sum(-1) + torch.eye(len(x))).sqrt()
    crowding = torch.exp(-lengths.square()).sum(-1)
    return offsets, lengths, crowding[:, None] + crowding


def potential(x):
    _, lengths, stiffness = springs(x)
    return (stiffness * (lengths - 1).square()).sum() / 4


def direct_forces(x):
    """Hooke's law for each pair. It forgets that moving a particle changes the other springs."""
    offsets, lengths, stiffness = springs(x)
    return -((stiffness * (1 - 1 / lengths))[..., None] * offsets).sum(1)


def gradient_forces(x):
    return -torch.autograd.grad(potential(x.requires_grad_()), x)[0]


def compare(steps=2000):
    generator = torch.Generator().manual_seed(0)
    x, v = 0.5 * torch.randn(2, 5, 3, generator=generator, dtype=torch.float64)
    return {
        forces.__name__: rollout(
            ForceStep(forces, dt=0.02),
            x,
            v,
            steps=steps,
            energy=lambda x, v: potential(x) + v.square().sum() / 2,
        )
        for forces in (direct_forces, gradient_forces)
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, help="Write both reports here, with plots.")
    out = parser.parse_args().out
    for name, report in compare().items():
        print(
            f"{name:16} equivariance error {max(report.equivariance.values()):.0e}, "
            f"largest change of energy {report.drift['energy'].worst:.2g}, "
            f"of angular momentum {report.drift['angular momentum'].worst:.0e}"
        )
        if out:
            report.save(out / f"{name}.html")
