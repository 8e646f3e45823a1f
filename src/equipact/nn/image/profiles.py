"""Sets of spatial patterns on a square or cubic grid of side k that a group maps to themselves.

A legal filter is a sum of such patterns times maps between channels. Where the group preserves
the grid, the patterns are single pixels, and nothing is left out. Elsewhere they are the circular
harmonics that the grid can turn faithfully.
"""

import functools
import itertools
from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from equipact.groups import Group, Polygon
from equipact.groups.rotations import plane_of
from equipact.nn.image.fields import preserves_grid

# Saved weights are coordinates in these patterns, so a change to a constant changes their meaning.
_BLUR = 1.0  # Feature maps are taken to have the power spectrum exp(-(_BLUR * frequency)^2)...
_NOISE = 1e-4  # ...plus this share of white noise, which no rotation preserves.
_WORST_STEERING = 0.2  # The largest relative error of a harmonic's turned response.
_QUADRATURE = 64


@dataclass(frozen=True, eq=False)
class Profiles:
    """Copies of one representation: values[copy](g u) = action[g] values[copy](u)."""

    action: np.ndarray  # (group order, d, d)
    values: np.ndarray  # (copies, d, taps)
    gain: float  # The mean square response to a feature map of unit variance, summed over copies.


@functools.lru_cache(maxsize=64)
def spatial_profiles(group: Group, size: int) -> tuple[Profiles, ...]:
    """Return the patterns of a filter of side `size`. Its axes are (y, x) or (z, y, x)."""
    turns = np.stack([np.asarray(g.matrix) for g in group.elements()])
    if size == 1 or preserves_grid(group):
        return _pixel_orbits(turns, size)
    assert isinstance(group, Polygon)
    if group.axis is None:
        return _harmonics(turns, size)
    plane = plane_of(group.axis)
    in_plane = _harmonics(plane.T @ turns @ plane, size)
    return tuple(_in_each_slice(p, np.c_[plane, group.axis], size) for p in in_plane)


def _grid(size: int) -> np.ndarray:
    """Return the offset x + iy of each pixel from the centre, row by row."""
    offsets = np.arange(size) - (size - 1) / 2
    return np.ravel(offsets + 1j * offsets[:, None])


def pixel_permutations(turns: np.ndarray, size: int) -> np.ndarray:
    """Return the (elements, taps) indices of the pixel to which each element sends each pixel."""
    shape, centre = (size,) * turns.shape[1], (size - 1) / 2
    offsets = np.indices(shape).reshape(len(shape), -1)[::-1] - centre
    moved = np.rint(turns @ offsets + centre).astype(int)
    return np.asarray(np.ravel_multi_index(tuple(moved.swapaxes(0, 1)[::-1]), shape))


def _in_each_slice(planar: Profiles, frame: np.ndarray, size: int) -> Profiles:
    """Copy planar patterns into each slice across the last column of `frame`."""
    stacked = np.einsum("st,cdu->scdtu", np.eye(size), planar.values)
    values = stacked.reshape(-1, planar.values.shape[1], size**3)
    in_frame = pixel_permutations(frame.T[None], size)[0]
    return Profiles(planar.action, values[..., in_frame], size * planar.gain)


def _pixel_orbits(turns: np.ndarray, size: int) -> tuple[Profiles, ...]:
    destination = pixel_permutations(turns, size)
    pixels = np.eye(destination.shape[1])
    found: dict[bytes, tuple[np.ndarray, list[np.ndarray]]] = {}
    for first in np.unique(destination.min(axis=0)):
        orbit = np.array(list(dict.fromkeys(destination[:, first])))
        action = (orbit[:, None] == destination[:, None, orbit]).astype(float)
        found.setdefault(action.tobytes(), (action, []))[1].append(pixels[orbit])
    return tuple(
        Profiles(action, np.stack(copies), len(copies)) for action, copies in found.values()
    )


def _harmonics(turns: np.ndarray, size: int) -> tuple[Profiles, ...]:
    angles = np.arctan2(turns[:, 1, 0], turns[:, 0, 0])
    mirrors = np.sign(np.linalg.det(turns))
    profiles = []
    for frequency in itertools.count():
        patterns, gain = _steerable_patterns(size, frequency)
        if not len(patterns):
            break
        if frequency == 0:
            profiles.append(Profiles(np.ones((len(turns), 1, 1)), patterns.real[:, None], gain))
            continue
        cos, sin = np.cos(frequency * angles), np.sin(frequency * angles)
        action = np.array([[cos, -sin * mirrors], [sin, cos * mirrors]]).transpose(2, 0, 1)
        values = np.stack([patterns.real, patterns.imag], axis=1)
        profiles.append(Profiles(action, values, gain / 2))
    return tuple(profiles)


def _steerable_patterns(size: int, frequency: int) -> tuple[np.ndarray, float]:
    """Return the filters a(u) exp(i m angle(u)) whose response is nearly the m-th harmonic.

    Both the power of a filter's response and the part of it in that harmonic are quadratic forms
    in a, so the best filters are generalised eigenvectors. Each is then scaled by its own
    response: the sharp ones, which suffer most from resampling, start small.
    """
    grid = _grid(size)
    wavenumbers = (np.arange(_QUADRATURE) + 0.5) * np.pi / _QUADRATURE
    spectrum = wavenumbers * np.exp(-((_BLUR * wavenumbers) ** 2))
    spectrum /= spectrum.sum()

    # One amplitude for each orbit of D(4) keeps the quarter turns and the flips exact.
    ring = np.maximum(abs(grid.real), abs(grid.imag)) * size + np.minimum(
        abs(grid.real), abs(grid.imag)
    )
    members = ring == np.unique(ring[(ring > 0) | (frequency == 0)])[:, None]
    members = members / np.sqrt(members.sum(axis=1, keepdims=True))
    candidates = members * np.exp(1j * frequency * np.angle(grid))

    distances, pairs = np.unique(abs(grid[:, None] - grid).ravel(), return_inverse=True)
    correlation = (special.j0(distances[:, None] * wavenumbers) @ spectrum)[pairs]
    correlation = correlation.reshape(len(grid), -1)
    power = (candidates.conj() @ correlation @ candidates.T).real + _NOISE * np.eye(len(members))
    harmonic = members @ special.jv(frequency, abs(grid)[:, None] * wavenumbers)
    shares, amplitudes = linalg.eigh((harmonic * spectrum) @ harmonic.T, power)
    kept = amplitudes[:, shares > 1 - _WORST_STEERING**2]
    if not kept.size:
        return candidates[:0], 0.0

    gains, rotation = linalg.eigh(kept.T @ power @ kept, kept.T @ kept)
    amplitudes = (kept @ rotation * np.sqrt(gains)).T
    largest = np.take_along_axis(amplitudes, abs(amplitudes).argmax(axis=1)[:, None], axis=1)
    return (amplitudes * np.sign(largest)) @ candidates, float(np.sum(gains**2))
