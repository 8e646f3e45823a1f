"""Estimating, from samples of a curve, how far it jumps between each sample and the next."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from equipact.groups.element import Array


def jump_estimates(places: Array, values: Array, noise: Array, stencil: int) -> Array:
    """The size of a jump in each interval, (samples - 1, entries), by polynomial annihilation.

    A divided difference of `stencil` samples, scaled so that a unit step in one interval gives 1,
    estimates the jump there. On a smooth curve the stencils that hold an interval give estimates
    of both signs, and the result is zero. Where they agree it is the smallest, less the noise.
    Only one stencil holds the first and the last interval, so curvature shows there too.

    >>> places = np.arange(12.0)
    >>> values = (places**2 + 0.5 * (places > 5))[:, None]
    >>> jump_estimates(places, values, 0 * values, 4).round(6).nonzero()[0]
    array([5])
    """
    if len(places) <= stencil:
        return np.zeros((len(places) - 1, values.shape[1]))
    at, rows, errors = (sliding_window_view(part, stencil, 0) for part in (places, values, noise))
    weights = 1 / (at[:, :, None] - at[:, None] + np.eye(stencil)).prod(2)
    difference = np.einsum("wk,wek->we", weights, rows - rows[:, :, stencil // 2, None])
    blur = np.einsum("wk,wek->we", np.abs(weights), errors)
    clear = np.sign(difference) * (np.abs(difference) - blur).clip(0)
    unit_steps = weights[:, :0:-1].cumsum(1)[:, ::-1]
    lowest = np.full((len(places) - 1, values.shape[1]), np.inf)
    highest = -lowest
    for offset in range(stencil - 1):
        found, held = clear / unit_steps[:, offset, None], slice(offset, offset + len(at))
        lowest[held], highest[held] = np.fmin(lowest[held], found), np.fmax(highest[held], found)
    return np.asarray(lowest.clip(0) - highest.clip(max=0))


def unexplained_rises(places: Array, values: Array, slopes: Array, stencil: int) -> Array:
    """How far each interval's rise is from the integral of the slopes, (samples - 1,).

    The slopes are interpolated through `stencil` samples, and the difference from two fewer is
    taken off as the rule's own error. This shows far smaller jumps than the values alone do.

    >>> places = np.arange(12.0)
    >>> unexplained_rises(places, places**3 + 0.5 * (places > 5), 3 * places**2, 6).round(6)[4:7]
    array([0. , 0.5, 0. ])
    """
    if len(places) < stencil:
        return np.zeros(len(places) - 1)
    fine, coarse = (_integrals(places, slopes, points) for points in (stencil, stencil - 2))
    return np.asarray((np.abs(np.diff(values) - fine) - 2 * np.abs(fine - coarse)).clip(0))


def _integrals(places: Array, slopes: Array, stencil: int) -> Array:
    """Over each interval, of the polynomial through the samples around it, by Gauss's rule."""
    starts = (np.arange(len(places) - 1) - stencil // 2 + 1).clip(0, len(places) - stencil)
    at, known = (sliding_window_view(part, stencil)[starts] for part in (places, slopes))
    roots, weights = np.polynomial.legendre.leggauss(stencil // 2)
    halves, others = np.diff(places)[:, None] / 2, ~np.eye(stencil, dtype=bool)
    nodes = places[:-1, None] + halves * (1 + roots)
    above = np.where(others, (nodes[:, :, None] - at[:, None])[:, :, None], 1).prod(3)
    basis = above / np.where(others, at[:, :, None] - at[:, None], 1).prod(2)[:, None]
    return np.asarray(np.einsum("ig,igk,ik->i", halves * weights, basis, known))
