"""What the shape alone says of each label. The rest is where a pose could matter."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from equipact.datacheck.samples.packing import Packed
from equipact.datacheck.stats.features import (
    PENALTIES,
    Reduction,
    normal,
    ridge,
    squares,
    standardised,
)

_MAX_PAIRED_NODES = 128  # Pair features cost the square of this.
_PAIRS_AT_ONCE = 200_000
_CLEAR = 3  # Standard errors by which predictions must beat chance.
_DITHER = 1e-3  # Of the labels' spread: far above float32 rounding, and below any effect of note.
_RADII = (0.3, 0.5, 0.8, 1.2, 1.8, 2.7)


@dataclass(frozen=True)
class Shapes:
    """Everything here is moved back by the pose, so a true law makes it independent of the pose.

    `summary` (samples, k) describes the shapes, and `key` is equal for equal ones. Each label is
    the sum of its mean, a held-out `prediction` from the shape, and a `residual`.
    """

    rows: Tensor
    summary: Tensor
    key: Tensor
    predictions: Sequence[Tensor]
    residuals: Sequence[Tensor]

    @classmethod
    def of(cls, packed: Packed, poses: Tensor | None, rng: np.random.Generator) -> "Shapes":
        blocks = (packed.moving, *packed.labels)
        rows, *labels = (
            block.values if poses is None else block.transformed(packed.group, poses.inverse())
            for block in blocks
        )
        plain = torch.cat([rows, packed.scalars], 2)
        nodes = _node_features(packed, rows, plain, rng)
        whole = _sample_features(packed, plain, nodes, rng)
        predictions, residuals = [], []
        for label in labels:
            real = packed.mask[:, : label.shape[1]] > 0
            centred = (label - label[real].mean(0)) * real[..., None]
            predicted = torch.zeros_like(label)
            if label.shape[1] > 1:
                predicted[real] = _predicted(nodes[real], centred[real])
            if label.shape[1] == 1 or not (packed.is_ragged or packed.group.permuted_axes):
                rest = (centred - predicted).flatten(1)
                predicted += _predicted(whole, rest).view_as(label)
            predictions.append(predicted)
            # Where the shape explains all, only rounding is left, and that does depend on the pose.
            dither = _DITHER * torch.from_numpy(rng.normal(size=label.shape)).float()
            residuals.append(centred - predicted + dither * (real[..., None] & bool(label.any())))
        unit = standardised(whole).clamp(-5, 5)
        summary = standardised(Reduction.fit(unit, 16, always=True)(unit)).flip(1)
        return cls(rows, summary, whole @ normal(rng, whole.shape[1], 4), predictions, residuals)


def _predicted(features: Tensor, targets: Tensor) -> Tensor:
    """Return held-out predictions, or zero if they are no better than chance.

    Chance predictions are only other samples' labels. Where those depend on the pose, they would
    look like a tie between pose and shape, and hide a plain violation.
    """
    held_out = ridge(features, targets).leave_one_out(PENALTIES)[1]
    gains = (held_out * targets).sum(1)
    return held_out * bool(gains.sum() > _CLEAR * gains.norm())


def _node_features(packed: Packed, rows: Tensor, plain: Tensor, rng: np.random.Generator) -> Tensor:
    few = Reduction.fit(plain, 8)(plain)
    waves = few @ normal(rng, few.shape[-1], 32) + normal(rng, 1, 32)
    parts = [plain, squares(few), waves.sin()]
    columns = packed.moving.vectors(odd=False)
    if columns and 1 < rows.shape[1] <= _MAX_PAIRED_NODES:
        kinds = packed.scalars @ normal(rng, packed.scalars.shape[-1], 1)
        step = _PAIRS_AT_ONCE // rows.shape[1] ** 2
        chunks = (
            t.split(step) for t in (rows[..., columns[0]], packed.scalars, kinds, packed.mask)
        )
        parts.append(torch.cat([_neighbourhoods(*chunk) for chunk in zip(*chunks, strict=True)]))
    return torch.cat(parts, 2)


def _neighbourhoods(points: Tensor, scalars: Tensor, kinds: Tensor, mask: Tensor) -> Tensor:
    """Sum, over the other points, bumps of the distance times 1 and times the offset."""
    offsets = points[:, None] - points[:, :, None]
    bumps = (-offsets.square().sum(-1, keepdim=True) / points.new_tensor(_RADII) ** 2).exp()
    bumps = bumps * mask[:, None, :, None]
    if scalars.shape[-1]:
        couplings = (torch.ones_like(bumps[..., 0]), scalars @ scalars.mT, kinds + kinds.mT)
        bumps = torch.cat([bumps * coupling[..., None] for coupling in couplings], -1)
    return (bumps.mT @ torch.cat([torch.ones_like(offsets[..., :1]), offsets], -1)).flatten(2)


def _sample_features(
    packed: Packed, plain: Tensor, nodes: Tensor, rng: np.random.Generator
) -> Tensor:
    if plain.shape[1] == 1:
        return nodes[:, 0]
    if packed.is_ragged:
        sizes = packed.mask.sum(1, keepdim=True) / packed.mask.sum(1).mean()
        return torch.cat([packed.pooled(nodes), packed.pooled(nodes) * sizes, sizes], 1)
    flat = Reduction.fit(plain.flatten(1)[:, :1024], 96)(plain.flatten(1)[:, :1024])
    return torch.cat([packed.pooled(nodes), flat, squares(Reduction.fit(flat, 12)(flat))], 1)
