"""Random and principal features, for the regressions and the tests."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from equipact.utils.regression import Ridge, ZScore, principal_axes

PENALTIES = (1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)
# Columns are of order 1 here, so a smaller spread is the rounding of a constant.
_CONSTANT = {"rtol": 1e-4, "floor": 0.1}
_MAX_FITTED_ROWS = 4000  # Enough for the leading components, and it bounds the time.


def normal(rng: np.random.Generator, inputs: int, outputs: int) -> Tensor:
    """Return random weights that keep the size of standardised inputs."""
    weights = rng.normal(size=(inputs, outputs)) / np.sqrt(max(1, inputs))
    return torch.from_numpy(weights).float()


def outer(left: Tensor, right: Tensor) -> Tensor:
    return (left[..., None] * right[..., None, :]).flatten(-2)


def squares(values: Tensor) -> Tensor:
    """Return each product of two columns once."""
    products = (values[..., at : at + 1] * values[..., at:] for at in range(values.shape[-1]))
    return torch.cat([values[..., :0], *products], -1)


def standardised(rows: Tensor) -> Tensor:
    """Give the columns that vary mean 0 and variance 1, and make the others 0."""
    return ZScore(rows, **_CONSTANT)(rows)


def ridge(features: Tensor, targets: Tensor) -> Ridge:
    return Ridge(features, targets, ZScore(features, **_CONSTANT))


@dataclass(frozen=True)
class Reduction:
    """The projection on the first principal components, if there are too many columns."""

    basis: Tensor | None

    @classmethod
    def fit(cls, rows: Tensor, most: int, *, always: bool = False) -> "Reduction":
        if rows.shape[-1] <= most and not always:
            return cls(None)
        rows = rows.flatten(0, -2)[:_MAX_FITTED_ROWS]
        centred = rows - rows.mean(0)
        _, axes = principal_axes(centred)
        basis = axes[:, -most:]
        return cls(basis / (centred @ basis).square().mean().sqrt().clamp_min(1e-12))

    def __call__(self, rows: Tensor) -> Tensor:
        return rows if self.basis is None else rows @ self.basis
