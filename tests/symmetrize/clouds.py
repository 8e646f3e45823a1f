"""Clouds of every kind of symmetry, and a model that respects none."""

import numpy as np
import torch
from scipy.stats import ortho_group
from torch import nn


def _ring(radius):
    angles = np.arange(6) * np.pi / 3
    return radius * np.c_[np.cos(angles), np.sin(angles), np.zeros(6)]


_NOISE = np.random.default_rng(0).normal(size=(12, 3))
_METHANE = 0.63 * np.array([[0, 0, 0], [1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
_DIOXIDE = np.array([[0, 0, 0], [0, 0, 1.16], [0, 0, -1.16]])
CLOUDS = {
    name: torch.tensor(cloud, dtype=torch.float64)
    for name, cloud in {
        "generic": _NOISE[:6],
        "water": [[0, 0, 0.12], [0, 0.76, -0.48], [0, -0.76, -0.48]],
        "methane": _METHANE,
        "rattled methane": _METHANE + 5e-3 * _NOISE[:5],
        "benzene": np.r_[_ring(1.39), _ring(2.48)],
        "carbon dioxide": _DIOXIDE,
        "barely bent": _DIOXIDE + 1e-5 * _NOISE[:3],
        "slightly bent": _DIOXIDE + 4e-3 * _NOISE[:3],
        "cyanide": [[0, 0, -1.06], [0, 0, 0], [0, 0, 1.16]],
        "one atom": [[0.3, -0.2, 0.9]],
    }.items()
}


def orthogonal(seed, dim=3, det=-1):
    matrix = ortho_group.rvs(dim, random_state=seed)
    matrix[:, 0] *= det * np.sign(np.linalg.det(matrix))
    return torch.from_numpy(matrix)


class Plain(nn.Module):
    """An MLP on the flattened cloud: a number, a vector for each point, and a matrix."""

    def __init__(self, points, dim=3):
        super().__init__()
        self.dim = dim
        self.mlp = nn.Sequential(
            nn.Linear(points * dim, 32), nn.Tanh(), nn.Linear(32, 1 + points * dim + dim * dim)
        ).double()

    def forward(self, pos):
        out = self.mlp(pos.flatten(-2))
        matrix = out[..., -(self.dim**2) :].unflatten(-1, (self.dim, self.dim))
        return out[..., 0], out[..., 1 : -(self.dim**2)].reshape(pos.shape), matrix
