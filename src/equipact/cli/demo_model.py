"""The model of `equipact demo`: a force field that limits its pulls to stay stable."""

import torch
from torch import Tensor, nn

from equipact.contracts import Contract

CONTRACT = Contract(
    "E(3) * S(atom)",
    inputs={"z": "scalar[atom]", "pos": "point[atom]"},
    outputs={"energy": "scalar", "forces": "vector[atom]"},
)
ETHANOL = {
    "z": torch.tensor([6, 6, 8, 1, 1, 1, 1, 1, 1]),
    "pos": torch.tensor(
        [
            [1.2, -0.3, 0.0],
            [0.0, 0.6, 0.0],
            [-1.2, -0.2, 0.0],
            [2.1, 0.3, 0.1],
            [1.2, -0.9, 0.9],
            [1.3, -0.9, -0.9],
            [0.0, 1.2, 0.9],
            [0.0, 1.3, -0.9],
            [-2.0, 0.4, 0.1],
        ]
    ),
}


class ClipComponents(nn.Module):
    def forward(self, pulls: Tensor) -> Tensor:
        # Keep close atoms from blowing up the forces.
        return pulls.clamp(-0.1, 0.1)


class ClipLength(nn.Module):
    def forward(self, pulls: Tensor) -> Tensor:
        lengths: Tensor = pulls.norm(dim=-1, keepdim=True)
        return pulls * (lengths / 0.1).clamp(min=1).reciprocal()


class ForceField(nn.Module):
    def __init__(self, mended: bool, width: int = 16) -> None:
        super().__init__()
        self.embed = nn.Embedding(10, width)
        self.pair = nn.Sequential(nn.Linear(width + 1, width), nn.SiLU(), nn.Linear(width, 2))
        self.limit = ClipLength() if mended else ClipComponents()

    def forward(self, z: Tensor, pos: Tensor) -> dict[str, Tensor]:
        offsets = pos[:, None] - pos[None]
        distances = offsets.norm(dim=-1, keepdim=True)
        kinds = self.embed(z)
        features = torch.cat([kinds[:, None] + kinds[None], distances], dim=-1)
        energies, strengths = self.pair(features).split(1, dim=-1)
        return {"energy": energies.sum(), "forces": self.limit(strengths * offsets).sum(1)}
