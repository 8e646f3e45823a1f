"""Confidence intervals of a mean."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

_NORMAL_95 = 1.96


def margin_of_error(values: ArrayLike, *, student: bool = False) -> float:
    """Half the width of the 95% interval of the mean of independent values. NaN for only one.

    It is `1.96 std / sqrt(n)`, or with `student` the t quantile in place of 1.96, for few values.
    """
    array = np.asarray(values, dtype=float)
    if len(array) < 2:
        return math.nan
    quantile = special.stdtrit(len(array) - 1, 0.975) if student else _NORMAL_95
    return float(quantile * array.std(ddof=1) / math.sqrt(len(array)))


@dataclass(frozen=True)
class Interval:
    """A mean with its 95% interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: ArrayLike) -> "Interval":
        """Student's interval, from independent values."""
        mean, margin = float(np.asarray(values).mean()), margin_of_error(values, student=True)
        return cls(mean, mean - margin, mean + margin)

    def __str__(self) -> str:
        return f"{self.mean:.3g} ({self.low:.3g} to {self.high:.3g})"
