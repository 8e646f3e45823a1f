"""Running estimates, whose memory does not grow with the number of values."""

import math
from collections import Counter
from typing import TypeAlias

import numpy as np
from scipy import special
from torch import Tensor

BINS_PER_DECADE = 20

Bounds: TypeAlias = tuple[float, float] | None
"""A 95% interval, or None where there is only one value."""


class Variance:
    """Welford's running mean of arrays, and their squared deviations summed over all entries."""

    def __init__(self) -> None:
        self.count, self.squares = 0, 0.0
        self.mean: Tensor | float = 0.0

    def add(self, value: Tensor) -> None:
        self.count += 1
        step = value - self.mean
        self.mean = self.mean + step / self.count
        self.squares += squared(step) * (self.count - 1) / self.count

    @property
    def of_population(self) -> float:
        return self.squares / self.count

    @property
    def of_sample(self) -> float:
        """Unbiased for independent draws. A lone value stands for a factor with one element."""
        return self.squares / max(1, self.count - 1)


def squared(values: Tensor) -> float:
    return float(values.abs().square().sum())


class Ratio:
    """`sum(a) / sum(b)` over independent pairs, with a 95% interval by the delta method."""

    def __init__(self) -> None:
        self.moments = np.zeros((3, 3))
        self.is_signed = False

    def add(self, numerator: float, denominator: float) -> None:
        row = np.array([1.0, numerator, denominator])
        self.moments += np.outer(row, row)
        self.is_signed |= numerator < 0

    @property
    def value(self) -> float:
        _, numerator, denominator = self.moments[0].tolist()
        return float(numerator / denominator) if denominator else 0.0

    def bounds(self) -> Bounds:
        count, _, denominator = self.moments[0].tolist()
        if count < 2 or not denominator:
            return None
        weights = np.array([0.0, 1.0, -self.value])
        error = math.sqrt(max(0.0, weights @ self.moments @ weights) * count / (count - 1))
        margin = float(special.stdtrit(count - 1, 0.975)) * error / denominator
        if self.is_signed or not self.value:
            return max(0.0, self.value - margin), max(0.0, self.value + margin)
        # Squared errors are skewed, and their logarithm is much nearer to normal.
        factor = math.exp(margin / self.value)
        return self.value / factor, self.value * factor

    def root(self) -> tuple[float, Bounds]:
        """The square root and its interval. An unbiased estimate below zero gives zero."""
        bounds = self.bounds()
        return math.sqrt(max(0.0, self.value)), bounds and (bounds[0] ** 0.5, bounds[1] ** 0.5)

    def proportion(self) -> tuple[float, Bounds]:
        """A share of predictions, with Wilson's interval, which stays wide at 0 and at 1."""
        count, share = float(self.moments[0, 0]), self.value
        if count < 2:
            return share, None
        weights = np.array([0.0, 1.0, -share])
        variance = weights @ self.moments @ weights / self.moments[0, 2] ** 2
        # An example with many predictions, such as a mask, counts for as many as its variance says.
        if variance > 0 and 0 < share < 1:
            count = share * (1 - share) / float(variance)
        pull = float(special.ndtri(0.975)) ** 2 / count
        centre = (share + pull / 2) / (1 + pull)
        margin = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
        return share, (max(0.0, centre - margin), min(1.0, centre + margin))


class Histogram:
    """Counts of values in bins of equal width in the logarithm. Zeros are counted apart."""

    def __init__(self) -> None:
        self.counts: Counter[float] = Counter()

    def add(self, value: float) -> None:
        step = math.floor(BINS_PER_DECADE * math.log10(value)) if value else -math.inf
        self.counts[10 ** (step / BINS_PER_DECADE)] += 1

    def bins(self) -> tuple[tuple[float, int], ...]:
        """Each bin's lower edge and count."""
        return tuple(sorted(self.counts.items()))
