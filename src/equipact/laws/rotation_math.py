"""Batched, differentiable conversions and means of rotations. Quaternions are (w, x, y, z)."""

import torch
from torch import Tensor

from equipact.errors import InputError

_LEAST_GAP = 1e-4  # between the two largest eigenvalues, as a share: below it rounding decides
_SQUARINGS = 20  # (1 - _LEAST_GAP) ** 2**20 is far below float64's rounding


def left_product(q: Tensor) -> Tensor:
    """The (..., 4, 4) matrix of p -> q p."""
    w, x, y, z = q.unbind(-1)
    return _matrix([[w, -x, -y, -z], [x, w, -z, y], [y, z, w, -x], [z, -y, x, w]])


def to_matrix(q: Tensor) -> Tensor:
    w, x, y, z = q.unbind(-1)
    return _matrix(
        [
            [w * w + x * x - y * y - z * z, 2 * (x * y - w * z), 2 * (x * z + w * y)],
            [2 * (x * y + w * z), w * w - x * x + y * y - z * z, 2 * (y * z - w * x)],
            [2 * (x * z - w * y), 2 * (y * z + w * x), w * w - x * x - y * y + z * z],
        ]
    )


def to_quaternion(matrix: Tensor) -> Tensor:
    """Each column of q qᵀ is a multiple of q, and the largest loses the least to rounding."""
    outer = _outer(matrix)
    column = outer.diagonal(dim1=-2, dim2=-1).argmax(-1)[..., None, None]
    return torch.nn.functional.normalize(outer.take_along_dim(column, -1)[..., 0], dim=-1)


def nearest_rotation(matrix: Tensor) -> Tensor:
    """A rotation that is nearest in the Frobenius norm. For gradients use `mean_rotation`."""
    left, _, right = torch.linalg.svd(matrix)
    last = left[..., -1:] * torch.linalg.det(left @ right)[..., None, None].sign()
    return torch.as_tensor(torch.cat([left[..., :-1], last], -1) @ right)


def mean_rotation(mean: Tensor) -> Tensor:
    """The chordal mean of rotations, from the mean of their 2x2 or 3x3 matrices."""
    if mean.shape[-1] == 3:
        return to_matrix(top_eigenvector(_outer(mean)))
    cos, sin = mean[..., 0, 0] + mean[..., 1, 1], mean[..., 1, 0] - mean[..., 0, 1]
    length = torch.hypot(cos, sin)
    _refuse_ties(length)
    return _matrix([[cos, -sin], [sin, cos]]) / length[..., None, None]


def top_eigenvector(symmetric: Tensor) -> Tensor:
    """By repeated squaring, since the gradient of `eigh` is NaN where the other values tie."""
    wide = symmetric.cpu().double()
    values, vectors = torch.linalg.eigh(wide.detach())
    _refuse_ties((values[..., -1] - values[..., -2]) / values.abs().amax(-1))
    power = wide - torch.diag_embed(values[..., :1].expand_as(values))
    for _ in range(_SQUARINGS):
        power = power / power.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None]
        power = power @ power
    return torch.nn.functional.normalize((power @ vectors[..., -1:])[..., 0], dim=-1).to(symmetric)


def _outer(matrix: Tensor) -> Tensor:
    """q qᵀ, which is linear in the rotation matrix."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = (row.unbind(-1) for row in matrix.unbind(-2))
    rows = [
        [1 + xx + yy + zz, zy - yz, xz - zx, yx - xy],
        [zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx],
        [xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy],
        [yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz],
    ]
    return _matrix(rows) / 4


def _matrix(rows: list[list[Tensor]]) -> Tensor:
    return torch.stack([torch.stack(row, -1) for row in rows], -2)


def _refuse_ties(gaps: Tensor) -> None:
    if not (gaps > _LEAST_GAP).all():
        raise InputError(
            "The orientations that the model gives in each pose cancel, so they have no mean. "
            "That happens for a symmetric input, or where the model ignores its input's "
            "orientation. Predict the orientation relative to that of an input."
        )
