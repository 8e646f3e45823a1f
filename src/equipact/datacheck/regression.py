"""The linear algebra that the data check rests on: ridge regression and principal components."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_PENALTIES = (1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0, 100.0)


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
    return (rows - rows.mean(0)) * _inverse_spread(rows)


@dataclass(frozen=True)
class Reduction:
    """The projection on the first principal components, if there are too many columns."""

    basis: Tensor | None

    @classmethod
    def fit(cls, rows: Tensor, most: int, *, always: bool = False) -> "Reduction":
        if rows.shape[-1] <= most and not always:
            return cls(None)
        rows = rows.flatten(0, -2)[:4000]
        centred = rows - rows.mean(0)
        _, axes = _eigen(centred)
        basis = axes[:, -most:]
        return cls(basis / (centred @ basis).square().mean().sqrt().clamp_min(1e-12))

    def __call__(self, rows: Tensor) -> Tensor:
        return rows if self.basis is None else rows @ self.basis


@dataclass(frozen=True)
class Ridge:
    """Ridge regression, with the penalty that is best when each row is left out in turn.

    `held_out` is each row's prediction from the other rows, without the mean.
    """

    weights: Tensor
    intercept: Tensor
    held_out: Tensor

    @classmethod
    def fit(cls, features: Tensor, targets: Tensor) -> "Ridge":
        scale, mean = _inverse_spread(features), features.mean(0)
        rows, centred = (features - mean) * scale, targets - targets.mean(0)
        variances, axes = _eigen(rows)
        rotated = rows @ axes
        moments = rotated.T @ centred
        gains = 1 / (variances[:, None] + len(rows) * rows.new_tensor(_PENALTIES))
        leverages = (rotated.square() @ gains).clamp_max(0.999)
        fits = (rotated @ (gains.T[..., None] * moments)).movedim(0, 1)
        errors = (centred[:, None] - fits) / (1 - leverages[..., None])
        best = int(errors.square().sum((0, 2)).argmin())
        weights = scale[:, None] * (axes @ (gains[:, best, None] * moments))
        return cls(weights, targets.mean(0) - mean @ weights, centred - errors[:, best])

    def __call__(self, features: Tensor) -> Tensor:
        return features @ self.weights + self.intercept


def _eigen(rows: Tensor) -> tuple[Tensor, Tensor]:
    variances, axes = torch.linalg.eigh((rows.T @ rows).double())
    return variances.clamp_min(0).float(), axes.float()


def _inverse_spread(rows: Tensor) -> Tensor:
    # Columns are of order 1 here, so a smaller spread is the rounding of a constant.
    spread = (rows - rows.mean(0)).square().mean(0).sqrt()
    return torch.where(spread > 1e-4 * rows.abs().mean(0).clamp_min(0.1), 1 / spread, 0.0)
