"""Redundancy between a head's experts, by canonical correlation, and their routing weights."""

import itertools
import statistics
from dataclasses import dataclass

import torch
from torch import Tensor

from equipact.ssl.model.heads import Embeddings

_RANK_TOLERANCE = 1e-5  # Below this share of the largest singular value, float32 is only rounding.


@dataclass(frozen=True)
class Correlation:
    """A mean canonical correlation, and its null: the same after shuffling one side's rows."""

    mean: float
    null: float


@dataclass(frozen=True)
class Specialisation:
    """`routing` is each task's mean weight on each expert: invariant, then equivariant.

    `router_distance` is the share of an image's weight that the two tasks place differently, from
    0 to 1, averaged over the images.
    """

    between_experts: Correlation
    between_embeddings: Correlation
    routing: list[list[float]]
    router_distance: float


def measure_specialisation(embeddings: Embeddings, seed: int = 0) -> Specialisation | None:
    """Return None for a head with one expert, which has nothing to compare."""
    if embeddings.equivariant is None or embeddings.experts.shape[1] < 2:
        return None
    shares = embeddings.routes / embeddings.routes.sum(2, keepdim=True)
    return Specialisation(
        canonical_correlation(*embeddings.experts.unbind(1), seed=seed),
        canonical_correlation(embeddings.invariant, embeddings.equivariant, seed=seed),
        embeddings.routes.mean(0).tolist(),
        float((shares[:, 0] - shares[:, 1]).abs().sum(1).mean() / 2),
    )


def canonical_correlation(*outputs: Tensor, seed: int = 0) -> Correlation:
    """Average the canonical correlations of (N, D) outputs, over all pairs of them.

    They are the singular values of `U.T @ V`, for orthonormal bases of the centred columns.
    """
    generator = torch.Generator().manual_seed(seed)
    shuffle = torch.randperm(len(outputs[0]), generator=generator)
    pairs = list(itertools.combinations(map(_basis, outputs), 2))

    def mean(rows: Tensor | slice) -> float:
        return statistics.fmean(float(torch.linalg.svdvals(u.T @ v[rows]).mean()) for u, v in pairs)

    return Correlation(mean(slice(None)), mean(shuffle))


def _basis(output: Tensor) -> Tensor:
    wide = output.cpu().double()
    left, values, _ = torch.linalg.svd(wide - wide.mean(0), full_matrices=False)
    basis: Tensor = left[:, values > _RANK_TOLERANCE * values[0]].float()
    return basis
