"""A few numbers for a hidden tensor, which an element leaves unchanged if the tensor is sound.

Nobody has said how a hidden tensor transforms, but rotations, mirrors, permutations and shifts
keep its norm whatever its layout.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from equipact.groups import Element
from equipact.laws.arrays import (
    epsilon,
    is_real,
)

_SAMPLES = 256
_ROWS, _EQUAL_ROWS = 64, 1e-2  # a normalisation's epsilon leaves rows this far from one length
_SMALL_DRIFT = 0.01  # a larger change of the entries may be a sound rotation
_SECOND_ORDER, _FLOAT64_NORM = 10, 1e-14  # a drift that cancels changes the norm by its square


@dataclass
class Fingerprint:
    """`distance` is to the same tensor for another input: it sees `abs`, which keeps the norm.

    `moment` is the spread of an image's energy about its centre: it sees one-sided padding.
    A `normalised` tensor has the same norm whatever went into it. `checksum` sees the order of
    whole numbers.
    """

    norm: float
    count: int
    eps: float
    samples: Tensor | None = None
    distance: float | None = None
    moment: float | None = None
    normalised: bool = False
    checksum: int | None = None


def magnitude(tensor: Tensor) -> float:
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    total = float(torch.linalg.vector_norm(tensor, dtype=wide))
    # Masks are often filled with infinity.
    return total if math.isfinite(total) else magnitude(tensor.nan_to_num(0, 0, 0).clamp(-1e9, 1e9))


def take(tensor: Tensor, g: Element, reorders: bool) -> Fingerprint:
    """With `reorders`, whole numbers may be places that g relabels, so only their counts count."""
    if not is_real(tensor):
        whole = tensor.flatten().long()
        if reorders and tensor.dtype not in (torch.bool, torch.uint8):
            whole = whole.unique(return_counts=True)[1]
        found = Fingerprint(magnitude(whole.double()), tensor.numel(), 0.0)
        if not reorders:
            found.checksum = int((whole * torch.arange(len(whole), device=whole.device)).sum())
        return found
    found = Fingerprint(magnitude(tensor), tensor.numel(), epsilon(tensor))
    if (g.translation is not None or g.matrix is not None) and not tensor.is_complex():
        places = torch.arange(min(_SAMPLES, tensor.numel()), device=tensor.device)
        if tensor.numel() > _SAMPLES:
            places = places * 2_654_435_761 % tensor.numel()
        found.samples = tensor.take(places).double().nan_to_num(0, 0, 0).cpu()
    return found


def moment(image: Tensor) -> float:
    energy = image.abs().double().square().reshape(-1, *image.shape[-2:]).sum(0).cpu().numpy()
    offsets = np.indices(energy.shape).T - (np.array(energy.shape) - 1) / 2
    return float(np.sqrt((energy.T * (offsets**2).sum(-1)).sum()))


def is_normalised(op: str, tensor: Tensor) -> bool:
    if op.endswith("_norm") and op != "linalg_vector_norm":
        return True
    if op not in ("div", "mul") or tensor.ndim < 2 or not tensor.is_floating_point():
        return False
    rows = tensor[(0,) * (tensor.ndim - 2)][:_ROWS].float().norm(dim=-1)
    return len(rows) > 1 and bool(rows.max() - rows.min() < _EQUAL_ROWS * rows.max())


def signed_change(before: Fingerprint, after: Fingerprint, g: Element) -> float:
    """The relative change of the norm. Under scaling, what no half-integer degree explains."""
    if not before.norm or not after.norm:
        return float(before.norm != after.norm)
    change = math.log(after.norm / before.norm)
    if g.scale != 1:
        half_degree = math.log(g.scale) / 2
        change -= half_degree * round(change / half_degree)
    return math.tanh(change)


def mismatch(before: Fingerprint, after: Fingerprint, g: Element) -> float:
    """0 for a tensor that may be sound, and up to 1."""
    found = abs(signed_change(before, after, g))
    scale = max(before.norm, after.norm)
    if g.translation is not None:
        return min(found, _unlike_points(before, after, g.translation))
    if g.scale == 1 and before.distance is not None and after.distance is not None:
        spread = max(scale, before.distance, after.distance) or 1.0
        found = max(found, abs(before.distance - after.distance) / spread)
    return found


def norm_mismatch(before: Fingerprint, after: Fingerprint, g: Element) -> float:
    """As `mismatch`, but blind to a frame or an order of rows that depends on the input."""
    return mismatch(replace(before, distance=None), after, g)


def hidden_drift(before: Fingerprint, after: Fingerprint, g: Element) -> float:
    """A small change of the entries that cancels in the norm, or 0.

    An epsilon added to offsets does that to distances: what (i, j) gains, (j, i) loses.
    """
    a, b = before.samples, after.samples
    if a is None or b is None or a.shape != b.shape or g.translation is not None:
        return 0.0
    drift = float((b - a).norm() / (a.norm() or 1.0))
    cancels = abs(signed_change(before, after, g)) < max(_SECOND_ORDER * drift**2, _FLOAT64_NORM)
    return drift if cancels and drift < _SMALL_DRIFT else 0.0


def _unlike_points(before: Fingerprint, after: Fingerprint, translation: np.ndarray) -> float:
    """Under a translation each entry of a sound tensor stays, or gains one of its components."""
    a, b = before.samples, after.samples
    if a is None or b is None or a.shape != b.shape:
        return 1.0
    allowed = torch.tensor([0.0, *translation], dtype=torch.float64)
    unexplained = ((b - a)[:, None] - allowed).abs().amin(1)
    return float(unexplained.norm() / (max(a.norm(), b.norm()) or 1.0))
