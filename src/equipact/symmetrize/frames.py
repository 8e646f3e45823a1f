"""Weighted frames: sets of rotations that rotate with a cloud, whatever its symmetry.

Principal axes serve where the cloud has three distinct widths. Where it has not (methane, benzene),
the axes point at its farthest points. Where the points leave directions open (a line, one atom), a
quadrature covers every way to complete the frame. Weights pass smoothly between these cases: a hard
switch would let rounding choose differently for a cloud and for its rotated copy.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from scipy.linalg import block_diag
from scipy.special import roots_jacobi
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from equipact.errors import InputError
from equipact.groups.element import Array

MOST_FRAMES = 4096

_GAP = (3e-3, 1e-2)  # Between two widths, relative to the largest: from untrusted to trusted.
_REACH = (1e-3, 1e-2)  # Out of the axes chosen so far, relative to the cloud: from flat to solid.
_TIE = (0.95, 0.999)  # Limits on how near to the farthest point another must be to share its role.
_PIVOTS = 9


@dataclass(frozen=True)
class Frames:
    """`weights` (samples, frames) sum to 1, and the columns of `axes` (samples, frames, d, d) are
    orthonormal. `spanned` (samples, frames, d) is 0 for an axis that the points did not fix."""

    weights: Tensor
    axes: Tensor
    spanned: Tensor


def frames_of(rows: Tensor, owner: Tensor, count: int, mirrors: bool, degree: int) -> Frames:
    """Return the frames of `count` clouds, whose vectors `rows` (n, d) belong to `owner` (n,).

    Averages over them are exact for outputs that are tensors of at most `degree` indices.
    """
    dim = rows.shape[1]
    moments = rows.new_zeros(count, dim, dim).index_add(0, owner, rows[:, :, None] * rows[:, None])
    # Eigenvectors have no gradient where widths tie, so such clouds never enter the graph.
    distinct = _trust(moments.detach()) > 0
    trust = rows.new_zeros(count).index_put((distinct,), _trust(moments[distinct]))
    identity = torch.eye(dim, dtype=rows.dtype).repeat(count, 1, 1)
    principal = identity.index_put((distinct,), torch.linalg.eigh(moments[distinct])[1])
    axes = _sign_choices(principal, mirrors)
    weights = trust[:, None].expand(axes.shape[:2]) / axes.shape[1]
    regular = (weights, axes, torch.ones(axes.shape[:-1], dtype=rows.dtype))
    if bool((trust == 1).all()):
        return Frames(*regular)
    clouds = [[part[sample] for part in regular] for sample in range(count)]
    for sample in (trust < 1).nonzero().flatten().tolist():
        own = rows[owner == sample]
        # An empty graph leaves every direction open, as one point at the origin does.
        own = own if len(own) else rows.new_zeros(1, dim)
        weights, axes, spanned = _pivot_frames(own, mirrors, degree)
        kept = slice(None) if distinct[sample] else slice(0)
        extra = ((1 - trust[sample]) * weights, axes, spanned)
        clouds[sample] = [
            torch.cat([a[kept], b]) for a, b in zip(clouds[sample], extra, strict=True)
        ]
    most = max(len(cloud[0]) for cloud in clouds)
    # A cloud with fewer frames repeats its own, at weight 0.
    filled = [[part[torch.arange(most) % len(part)] for part in cloud[1:]] for cloud in clouds]
    return Frames(
        pad_sequence([cloud[0] for cloud in clouds], batch_first=True),
        *(torch.stack(parts) for parts in zip(*filled, strict=True)),
    )


def _ramp(value: Tensor, low: float | Tensor, high: float) -> Tensor:
    """Rise from 0 at `low` to 1 at `high`, with two continuous derivatives."""
    t = ((value - low) / (high - low)).clamp(0, 1)
    return t**3 * (10 - 15 * t + 6 * t**2)


def _trust(moments: Tensor) -> Tensor:
    if moments.shape[-1] == 1:
        return moments.new_ones(len(moments))
    squares = torch.linalg.eigvalsh(moments)
    widths = (squares + 1e-12 * squares[:, -1:] + 1e-300).sqrt()
    return _ramp(widths.diff(dim=1).amin(1) / widths[:, -1], *_GAP)


def _sign_choices(axes: Tensor, mirrors: bool) -> Tensor:
    dim = axes.shape[-1]
    _refuse_beyond_limit(2**dim)
    signs = torch.tensor(list(itertools.product((1.0, -1.0), repeat=dim)), dtype=axes.dtype)
    choices = axes[:, None] * signs[:, None]
    if mirrors:
        return choices
    return torch.unflatten(choices[torch.linalg.det(choices.detach()) > 0], 0, (len(axes), -1))


def _pivot_frames(rows: Tensor, mirrors: bool, degree: int) -> tuple[Tensor, Tensor, Tensor]:
    dim = rows.shape[1]
    weights, axes, spanned = [], [], []
    for weight, chosen in _pivots(rows, rows.new_zeros(dim, 0), _lengths(rows).max()):
        fixed = chosen.shape[1]
        shares, turns = (rows.new_tensor(part) for part in _quadrature(dim - fixed, degree))
        frames = torch.cat([chosen.expand(len(turns), -1, -1), _complement(chosen) @ turns], -1)
        if not mirrors:
            proper = torch.linalg.det(frames.detach()) > 0
            shares, frames = 2 * shares[proper], frames[proper]
        weights.append(weight * shares)
        axes.append(frames)
        # One open axis is fixed by the others, up to its sign.
        known = torch.arange(dim) < (dim if fixed == dim - 1 else fixed)
        spanned.append(known.to(rows.dtype).expand(len(frames), -1))
        _refuse_beyond_limit(sum(map(len, weights)))
    return torch.cat(weights), torch.cat(axes), torch.cat(spanned)


def _pivots(rest: Tensor, chosen: Tensor, size: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (weight, axes) by Gram-Schmidt on the farthest points, taking every tie."""
    lengths = _lengths(rest)
    one_left = chosen.shape[1] == len(chosen) - 1
    reach = _ramp(lengths.max() / size, *_REACH) * (not one_left and bool(rest.any()))
    if reach < 1:
        yield 1 - reach, chosen
    if reach > 0:
        ratios = lengths / lengths.max()
        crowded = (
            ratios.topk(_PIVOTS).values[-1] if len(ratios) >= _PIVOTS else ratios.new_zeros(())
        )
        scores = _ramp(ratios, crowded.clamp(*_TIE), 1.0)
        for row in scores.nonzero().flatten().tolist():
            axis = rest[row] / lengths[row]
            deeper = rest - (rest @ axis)[:, None] * axis
            for weight, axes in _pivots(deeper, torch.cat([chosen, axis[:, None]], 1), size):
                yield reach * scores[row] / scores.sum() * weight, axes


def _lengths(rows: Tensor) -> Tensor:
    return rows.square().sum(1).clamp_min(1e-100).sqrt()


def _complement(axes: Tensor) -> Tensor:
    """Return orthonormal columns normal to `axes`, which follow them under differentiation."""
    start = torch.linalg.qr(axes.detach(), mode="complete")[0][:, axes.shape[1] :]
    columns: Tensor = torch.linalg.qr(start - axes @ (axes.T @ start))[0]
    return columns


@cache
def _quadrature(dim: int, degree: int) -> tuple[Array, Array]:
    """Weights and matrices that integrate polynomials of this degree over O(dim) exactly.

    A matrix is a choice of its first column on the sphere, times a matrix of O(dim - 1).
    """
    if dim == 0:
        return np.ones(1), np.zeros((1, 0, 0))
    weights, points = _sphere(dim, degree)
    inner_weights, inner = _quadrature(dim - 1, degree)
    _refuse_beyond_limit(len(weights) * len(inner_weights))
    completions = (np.linalg.qr(point[:, None], mode="complete") for point in points)
    matrices = [q @ block_diag(r[0, 0], matrix) for q, r in completions for matrix in inner]
    return np.outer(weights, inner_weights).ravel(), np.array(matrices)


def _sphere(dim: int, degree: int) -> tuple[Array, Array]:
    if dim == 1:
        return np.full(2, 0.5), np.array([[1.0], [-1.0]])
    heights, weights = roots_jacobi(degree // 2 + 1, (dim - 3) / 2, (dim - 3) / 2)
    ring_weights, ring = _sphere(dim - 1, degree)
    points = [np.r_[height, np.sqrt(1 - height**2) * point] for height in heights for point in ring]
    return np.outer(weights / weights.sum(), ring_weights).ravel(), np.array(points)


def _refuse_beyond_limit(count: int) -> None:
    if count > MOST_FRAMES:
        raise InputError(
            f"This input needs more than {MOST_FRAMES:,} frames, the limit: it is too symmetric, "
            "or has too many dimensions. Use GroupAverage, which samples the group."
        )
