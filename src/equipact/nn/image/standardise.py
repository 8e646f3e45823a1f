"""The scaling of an input by fixed statistics."""

from collections.abc import Sequence

import torch
from torch import Tensor

from equipact.groups import Group
from equipact.laws import scalar
from equipact.nn.image.layer import FieldLayer


class Standardise(FieldLayer):
    """(x - mean) / deviation, for scalar channels."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, group: Group, mean: Sequence[float], deviation: Sequence[float]) -> None:
        super().__init__(group, len(mean) * scalar)
        self.register_buffer("mean", self.over_pixels(torch.tensor(mean)))
        self.register_buffer("deviation", self.over_pixels(torch.tensor(deviation)))

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        return (x - self.mean) / self.deviation
