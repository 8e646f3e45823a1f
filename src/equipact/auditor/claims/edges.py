"""Estimating, from samples of a curve, how far it jumps between each sample and the next."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from equipact.groups.element import Array


def jump_estimates(places: Array, values: Array, noise: Array, stencil: int) -> Array:
    """The size of a jump in each interval, (samples - 1, entries), by polynomial annihilation.

    A divided difference of `stencil` samples, scaled so that a unit step in one interval gives 1,
    estimates the jump there. On a smooth curve the stencils that hold an interval give estimates
    of both signs, and the result is zero. Where they agree it is the smallest, less the noise.

    >>> places = np.arange(12.0)
    >>> values = (places**2 + 0.5 * (places > 5))[:, None]
    >>> jump_estimates(places, values, 0 * values, 4).round(6).nonzero()[0]
    array([5])
    """
    estimates: list[list[Array]] = [[] for _ in places[1:]]
    for start in range(len(places) - stencil + 1):
        window = slice(start, start + stencil)
        weights = 1 / (places[window, None] - places[window] + np.eye(stencil)).prod(1)
        difference = weights @ (values[window] - values[start + stencil // 2])
        clear = np.sign(difference) * (np.abs(difference) - np.abs(weights) @ noise[window]).clip(0)
        for i in range(stencil - 1):
            estimates[start + i].append(clear / weights[i + 1 :].sum())
    agreed = np.zeros((len(estimates), values.shape[1]))
    for i, found in enumerate(estimates):
        if len(found) > 1:
            agreed[i] = np.min(found, 0).clip(0) - np.max(found, 0).clip(max=0)
    return agreed


def unexplained_rises(places: Array, values: Array, slopes: Array) -> Array:
    """How far each interval's rise is from the integral of the slopes, (samples - 1,).

    The slopes are interpolated through six samples, and the difference from four is taken off as
    the rule's own error. This shows far smaller jumps than the values alone do.
    """
    found = np.zeros(len(places) - 1)
    for start, window in enumerate(sliding_window_view(places, 6) if len(places) >= 6 else ()):
        i = start + 2
        fine = _integral(window, slopes[start : start + 6])
        coarse = _integral(window[1:-1], slopes[start + 1 : start + 5])
        found[i] = abs(values[i + 1] - values[i] - fine) - 2 * abs(fine - coarse)
    return found.clip(0)


def _integral(places: Array, slopes: Array) -> float:
    """Over the middle interval, of the polynomial through all samples, by Gauss's rule."""
    low, high = places[len(places) // 2 - 1 : len(places) // 2 + 1]
    nodes = (low + high) / 2 + (high - low) / 2 * np.array([-(0.6**0.5), 0, 0.6**0.5])
    others = ~np.eye(len(places), dtype=bool)
    above = np.where(others, (nodes[:, None] - places)[:, None], 1).prod(2)
    basis = above / np.where(others, places[:, None] - places, 1).prod(1)
    return float((high - low) * np.array([5, 8, 5]) / 18 @ basis @ slopes)
