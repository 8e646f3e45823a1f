"""Z-scores and ridge regression."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_ROUNDING_ULPS = 10  # A constant column's standard deviation is within this many of its last bits.
_MAX_LEVERAGE = 0.999  # A row that only it can predict would divide its residual by zero.


class ZScore:
    """`(x - mean) / std` by the columns of `rows`. A column that is constant there becomes zero.

    Constant means `std <= rtol * max(|mean|, floor)`. By default that is the dtype's rounding.
    """

    def __init__(self, rows: Tensor, rtol: float | None = None, floor: float = 0.0) -> None:
        self.mean = rows.mean(0)
        deviation = (rows - self.mean).square().mean(0).sqrt()
        rtol = _ROUNDING_ULPS * torch.finfo(rows.dtype).eps if rtol is None else rtol
        varies = deviation > rtol * self.mean.abs().clamp_min(floor)
        self.scale = torch.where(varies, 1 / deviation, 0.0)

    def __call__(self, rows: Tensor) -> Tensor:
        return (rows - self.mean) * self.scale


class Ridge:
    """Minimise `mean |y - z W - b|² + penalty |W|²` over z-scored features z, for any penalty.

    `features` is (n, d) and `targets` (n, k). One eigendecomposition serves every penalty.

    >>> x = torch.arange(4.0)[:, None]
    >>> Ridge(x, 2 * x).predictor(0.0)(torch.tensor([[5.0]])).round()
    tensor([[10.]])
    """

    def __init__(self, features: Tensor, targets: Tensor, z_score: ZScore | None = None) -> None:
        self.z_score, self.mean = z_score or ZScore(features), targets.mean(0)
        rows, self.centred = self.z_score(features), targets - self.mean
        self.variances, self.axes = principal_axes(rows)
        self.rows = rows @ self.axes
        self.moments = self.rows.T @ self.centred

    def predictor(self, penalty: float) -> Callable[[Tensor], Tensor]:
        weights = self.z_score.scale[:, None] * (
            self.axes @ (self._gains([penalty]) * self.moments)
        )
        intercept = self.mean - self.z_score.mean @ weights
        return lambda features: features @ weights + intercept

    def leave_one_out(self, penalties: Sequence[float]) -> tuple[float, Tensor]:
        """The best penalty, and each row's prediction from the other rows, without the mean."""
        gains = self._gains(penalties)
        leverages = (self.rows.square() @ gains).clamp_max(_MAX_LEVERAGE)
        fits = (self.rows @ (gains.T[..., None] * self.moments)).movedim(0, 1)
        errors = (self.centred[:, None] - fits) / (1 - leverages[..., None])
        best = int(errors.square().sum((0, 2)).argmin())
        return penalties[best], self.centred - errors[:, best]

    def _gains(self, penalties: Sequence[float]) -> Tensor:
        return 1 / (self.variances[:, None] + len(self.rows) * self.rows.new_tensor(penalties))


def principal_axes(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues of `rows.T @ rows`, ascending, and its eigenvectors as columns."""
    variances, axes = torch.linalg.eigh((rows.T @ rows).double())
    return variances.clamp_min(0).to(rows), axes.to(rows)
