"""Running estimates, whose memory does not grow with the number of values."""

import math
from collections import Counter
from typing import TypeAlias

import numpy as np
from scipy import special

from equipact.groups.element import Array

BINS_PER_DECADE = 20

Bounds: TypeAlias = tuple[float, float] | None
"""A 95% interval, or None where there is only one value."""


def mean_of(entries: Array) -> float:
    """NaN marks what is not compared, here and in the classes below. With nothing else, NaN."""
    known = entries[~np.isnan(entries)]
    return float(known.mean()) if known.size else math.nan


def mean_square(entries: Array) -> float:
    return mean_of(np.abs(entries) ** 2)


def grown(entries: Array, shape: tuple[int, ...], fill: float = 0) -> Array:
    """Padded at the end of each axis, to at least this shape."""
    if entries.shape == shape or entries.ndim != len(shape):
        return entries
    extra = np.maximum(0, np.subtract(shape, entries.shape))
    return np.pad(entries, [(0, n) for n in extra], constant_values=fill)


class Mean:
    def __init__(self) -> None:
        self.count, self.total = 0, 0.0

    def add(self, value: float) -> None:
        if not math.isnan(value):
            self.count, self.total = self.count + 1, self.total + value

    @property
    def value(self) -> float:
        return self.total / self.count if self.count else math.nan


class Variance:
    """Welford's running variance of each entry of arrays. The results are means over entries.

    A larger array brings new entries, which were zero in all arrays before it.
    """

    def __init__(self) -> None:
        self.arrays = 0
        self._counts = self._mean = self._squares = np.zeros(())

    def add(self, value: Array) -> None:
        self._counts = grown(self._counts, value.shape, self.arrays)
        self._mean, self._squares = (grown(a, value.shape) for a in (self._mean, self._squares))
        value = grown(value, self._mean.shape)
        is_known = ~np.isnan(value)
        step = np.where(is_known, value - self._mean, 0)
        self.arrays, self._counts = self.arrays + 1, np.asarray(self._counts + is_known)
        weight = 1 / np.maximum(1, self._counts)
        self._mean = np.asarray(self._mean + weight * step)
        self._squares = np.asarray(self._squares + (1 - weight) * np.abs(step) ** 2)

    @property
    def has_entries(self) -> bool:
        return bool(self._counts.any())

    @property
    def mean(self) -> Array:
        return np.where(self._counts > 0, self._mean, np.nan)

    @property
    def of_population(self) -> float:
        return self._per(self._counts)

    @property
    def of_sample(self) -> float:
        """Unbiased for independent draws. A lone array stands for a factor with one element."""
        return self._per(self._counts - (self.arrays > 1))

    def _per(self, counts: Array) -> float:
        return mean_of(self._squares[counts > 0] / counts[counts > 0])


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
