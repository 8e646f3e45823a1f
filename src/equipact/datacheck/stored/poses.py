"""Split each sample into a pose and a shape.

Every sample is first rotated at random, and its frame is found there. So a frame is equivariant in
distribution even where it is ambiguous (methane, a line, a blank image), and anything that is
fitted on the way knows nothing of the real poses.
"""

import numpy as np
import torch
from torch import Tensor

from equipact.datacheck.samples.packing import Packed
from equipact.datacheck.stats.features import Reduction, normal
from equipact.groups import HaarSampler

_ROUNDS = 6
_MAX_CANDIDATES = 64
_ALIKE = 0.8  # The share of variance that one template must explain if points have no fixed order.


def find_poses(packed: Packed, sampler: HaarSampler, rng: np.random.Generator) -> Tensor:
    """Return matrices F (samples, d, d) such that F⁻¹·x is the shape of x."""
    scramble = torch.from_numpy(sampler.draw(len(packed), rng))
    rows = packed.moving.transformed(packed.group, scramble.inverse())
    columns = packed.moving.vectors(odd=sampler.mirror is None)
    if sampler.continuous is None or not columns:
        return scramble @ _best_of_orbit(packed, rows, sampler, rng)
    vectors = torch.stack([rows[..., part] for part in columns], 2).double()
    vectors = vectors @ torch.from_numpy(sampler.plane)
    frames, explained = _aligned(vectors.flatten(1, 2), sampler.continuous.mirrors)
    if packed.is_ragged or (packed.axis in packed.group.permuted_axes and explained < _ALIKE):
        frames = _principal_axes(vectors, packed.scalars, sampler.continuous.mirrors, rng)
    return scramble @ torch.from_numpy(sampler.embed(frames.numpy()))


def _aligned(vectors: Tensor, mirrors: bool) -> tuple[Tensor, float]:
    """Generalised Procrustes analysis: the frames that best match all clouds to their mean."""
    template = vectors[0]
    for count in (*[256] * _ROUNDS, len(vectors)):
        u, _, vh = torch.linalg.svd(vectors[:count].mT @ template)
        if not mirrors:
            u[..., -1] *= torch.linalg.det(u @ vh).sign()[:, None]
        frames = u @ vh
        template = (vectors[:count] @ frames).mean(0)
    return frames, float(template.square().mean() / vectors.square().mean().clamp_min(1e-30))


def _principal_axes(
    vectors: Tensor, scalars: Tensor, mirrors: bool, rng: np.random.Generator
) -> Tensor:
    flat = vectors.flatten(1, 2)
    axes: Tensor = torch.linalg.eigh(flat.mT @ flat)[1]
    kinds = (scalars @ normal(rng, scalars.shape[-1], 1))[..., None]
    along = vectors @ axes[:, None]
    skew = (along * (along.square() + kinds)).sum((1, 2))
    axes = axes * torch.where(skew < 0, -1.0, 1.0)[:, None]
    if not mirrors:
        axes[..., 0] *= torch.linalg.det(axes).sign()[:, None]
    return axes


def _best_of_orbit(
    packed: Packed, rows: Tensor, sampler: HaarSampler, rng: np.random.Generator
) -> Tensor:
    """Try many elements, and keep the one under which the sample is most like the others."""
    listed = sampler.listed
    if listed is None or len(listed) > _MAX_CANDIDATES:
        listed = sampler.draw(_MAX_CANDIDATES, rng)
    candidates = torch.from_numpy(listed)
    waves = normal(rng, rows.shape[-1], 32)

    def described(rows: Tensor) -> Tensor:
        return packed.pooled((rows @ waves + 1).sin()) if packed.is_ragged else rows.flatten(1)

    reduction = Reduction.fit(described(rows), 48)
    backs = (g.inverse().expand(len(rows), -1, -1) for g in candidates)
    orbit = torch.stack(
        [reduction(described(packed.moving.transformed(packed.group, g, rows))) for g in backs], 1
    )
    orbit = orbit - orbit.mean(1, keepdim=True)
    template = orbit[orbit[:, 0].norm(dim=1).argmax(), 0]
    for _ in range(_ROUNDS):
        best = (orbit @ template).argmax(1)
        template = orbit[torch.arange(len(orbit)), best].mean(0)
    return candidates[best]
