"""A permutation test of the real data against copies of them in other poses.

Samples come in blocks, and each block in several copies: copy 0 is real, and in the others the same
shapes have other poses. Under the null hypothesis the copies of a block are exchangeable, so
choosing one at random for each block draws a whole data set from the null distribution. That needs
no new features, and so a thousand draws cost one matrix product.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

_MIN_DRAWS = 999
_FLAT = 1e-9  # A score whose variance over copies is this small beside its size is only rounding.
_SHRINKAGE = 0.1  # Keeps the correlation matrix invertible when scores outnumber blocks.
_TIE = 1e-4  # Statistics this close are equal up to float32 rounding, and count against rejection.


@dataclass(frozen=True)
class Outcome:
    """A p-value, and the degrees of freedom of each family of scores that could vary."""

    p: float
    freedoms: tuple[int, ...]


def permutation_test(families: Sequence[Tensor], rng: np.random.Generator, level: float) -> Outcome:
    """Test whether the sum of any family's scores, (blocks, copies, scores), singles out copy 0.

    Each family gives two statistics, one for an effect spread over its scores and one for an effect
    in a single score. The largest standardised statistic is compared with its own null draws, so
    that trying many costs no validity.
    """
    blocks, copies, _ = families[0].shape
    # Enough draws that the smallest p-value lies well below any level that it is compared with.
    draws = max(_MIN_DRAWS, min(round(50 / level) - 1, 50_000))
    chosen = torch.from_numpy(rng.integers(copies, size=(draws + 1, blocks, 1)))
    chosen[0] = 0
    selection = (chosen == torch.arange(copies)).flatten(1).float()
    statistics, freedoms = [], []
    for family in (family for family in families if family.shape[2]):
        scores = _standardised(family)
        if scores.shape[1]:
            sums = selection @ scores
            statistics += [_whitened_size(sums, scores, copies), sums.abs().amax(1)]
            freedoms.append(scores.shape[1])
    if not statistics:
        return Outcome(1.0, ())
    table = torch.stack(statistics, 1).double()
    spread = table.std(0).clamp_min(1e-4 * table.mean(0)).clamp_min(1e-30)
    extreme = ((table - table.mean(0)) / spread).amax(1)
    return Outcome(int((extreme >= extreme[0] - _TIE).sum()) / len(extreme), tuple(freedoms))


def needed_noncentrality(freedoms: Sequence[int], level: float, power: float = 0.8) -> float:
    """Return N·effect²/noise² at which the widest family finds an effect with this power."""
    threshold = stats.chi2.isf(level / (2 * len(freedoms)), max(freedoms))
    return float(special.chndtrinc(threshold, max(freedoms), 1 - power))


def holm(p_values: dict[str, float]) -> dict[str, float]:
    """Return p-values adjusted so that any false rejection is as rare as each level says."""
    adjusted, running = {}, 0.0
    for rank, name in enumerate(sorted(p_values, key=p_values.__getitem__)):
        running = max(running, min(1.0, (len(p_values) - rank) * p_values[name]))
        adjusted[name] = running
    return adjusted


def _standardised(family: Tensor) -> Tensor:
    """Return (blocks · copies, scores), scaled so that each null sum has mean 0 and variance 1."""
    centred = family - family.mean(1, keepdim=True)
    variance = centred.square().mean(1).sum(0)
    size = family.square().mean(1).sum(0)
    varies = variance > _FLAT * size.clamp_min(1e-3 * size.max())
    return (centred[..., varies] / variance[varies].sqrt()).flatten(0, 1).float()


def _whitened_size(sums: Tensor, scores: Tensor, copies: int) -> Tensor:
    """Return the cube root of Hotelling's statistic, which is close to normal."""
    correlation = scores.T @ scores / copies
    correlation.diagonal().add_(_SHRINKAGE)
    whitened = torch.linalg.solve_triangular(
        torch.linalg.cholesky(correlation), sums.T, upper=False
    )
    size: Tensor = whitened.square().sum(0) ** (1 / 3)
    return size
