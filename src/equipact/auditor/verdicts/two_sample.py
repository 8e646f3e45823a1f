"""A test of whether two sets of arrays come from one distribution.

Every statistic gives each sample one score, and a rank-sum test compares the scores of the two
sets. A score is computed either without knowing the sets, or from other samples, so each test is
valid for any distribution. Bonferroni's bound joins them.

The sets have one shape, (samples, ...), and no ties.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special

Samples: TypeAlias = NDArray[np.float32]

_MOMENTS = ("mean", "spread", "shape", "shape")  # what the first four Hermite polynomials measure
_RANKED = 8  # of each batch of scores: only those that differ most are sorted
_MAX_LEARNED = 300  # samples of each set that a score is learned from, at a quadratic cost
_RIDGE = 0.01  # of the mean eigenvalue: so that a fault shows best where the noise is least
_NEIGHBOURS = 3
_PLANTINGS = 9  # a tenth fault is harder to find than these nine in one case out of ten
_LADDER = 1.2  # the step between planted faults
_LARGEST_PLANTED = 30.0  # times the noise: if this does not show, nothing will


@dataclass(frozen=True, order=True)
class Outcome:
    """An upper bound on the p-value, and the aspect in which the sets differ most clearly."""

    p: float
    aspect: str


def two_sample_test(first: Samples, second: Samples) -> Outcome:
    """Test single entries, entries pooled along each axis, and directions learned from half."""
    z = _standardised(np.concatenate([first, second]))
    entries, pooled = [], []
    for aspect, moment in zip(_MOMENTS, _hermite(z), strict=True):
        entries.append((aspect, _likeliest(moment.reshape(len(z), -1))))
        pooled += [(aspect, scores) for scores in _margins(moment)]
    pooled += [("covariance", scores) for scores in _neighbour_products(z)]
    learned = list(_learned_scores(z.reshape(len(z), -1)))
    families = (
        _least_p(entries, 2 * len(_MOMENTS) * z[0].size),
        _least_p(pooled, 2 * sum(scores.shape[1] for _, scores in pooled)),
        _least_p(learned, len(learned), one_sided=True),
    )
    least = min(families)
    return Outcome(min(1.0, len(families) * least.p), least.aspect)


def differs_in_shape(first: Samples, second: Samples, level: float) -> bool:
    """Whether a difference remains once every entry has the same mean and spread in both sets."""
    return two_sample_test(_standardised(first), _standardised(second)).p < level


def moment_distance(first: Samples, second: Samples) -> float:
    """Estimate `sqrt(|Δmean|² + |Δcov|² / 4σ²)`, where `σ² = tr(cov²) / tr(cov)`.

    For noise that is nearly isotropic this is the Fréchet distance, and without noise the norm of
    the difference. Both squares are estimated without bias, so that many entries add no error.
    """
    a, b = (samples.reshape(len(samples), -1) for samples in (first, second))
    variance = _total_variance(a) + _total_variance(b)
    squared = float(np.square(a.mean(0, np.float64) - b.mean(0, np.float64)).sum())
    squared -= variance / len(a)
    if variance:
        # Differences of pairs have mean zero and, at this scale, the covariance over its trace.
        half = min(len(a) // 2, _MAX_LEARNED)
        u, v = ((x[:half] - x[half : 2 * half]) / math.sqrt(variance) for x in (a, b))
        apart = ~np.eye(half, dtype=bool)
        uu, vv, uv = (float(np.square(x @ y.T)[apart].mean()) for x, y in ((u, u), (v, v), (u, v)))
        squared += variance * (uu + vv - 2 * uv) / (4 * (uu + vv) or 1.0)
    return math.sqrt(max(squared, 0.0))


def noise_norm(samples: Samples) -> float:
    """The root mean square distance of a sample from the mean."""
    return math.sqrt(_total_variance(samples))


def least_faults(
    first: Samples, second: Samples, level: float, rng: np.random.Generator
) -> tuple[float, float]:
    """The least shift of the mean, and change of spread, that the test finds nine times in ten.

    Both are relative to the noise, and are planted in these very samples. The shift runs along a
    draw of the noise, where it hides best. The spread of each entry grows or shrinks at random.
    """
    pooled = np.concatenate([first, second])
    pooled -= pooled.mean(0)

    def shifting() -> Callable[[Samples, float], Samples]:
        direction: Samples = np.tensordot(rng.standard_normal(len(pooled), np.float32), pooled, 1)
        direction *= noise_norm(pooled) / float(np.linalg.norm(direction))
        return lambda samples, size: samples + np.float32(size) * direction

    def spreading() -> Callable[[Samples, float], Samples]:
        signs = rng.choice(np.array([-1, 1], np.float32), pooled.shape[1:])
        return lambda samples, size: samples * (1 + size) ** signs

    found = []
    for planting in (shifting, spreading):
        size = 2 / math.sqrt(len(first)) / first[0].size ** 0.25  # about half of what can show
        for _ in range(_PLANTINGS):
            plant, (a, b) = planting(), np.split(rng.permutation(pooled), 2)
            while size < math.inf and two_sample_test(a, plant(b, size)).p >= level:
                size = size * _LADDER if size < _LARGEST_PLANTED else math.inf
        found.append(size)
    return found[0], found[1]


def _total_variance(samples: Samples) -> float:
    return float(samples.var(0, ddof=1).sum(dtype=np.float64))


def _standardised(samples: Samples) -> Samples:
    centred: Samples = samples - samples.mean(0)
    spread = np.sqrt(np.square(centred).mean(0))
    centred /= np.where(spread > 0, spread, np.float32(1))
    return centred


def _hermite(z: Samples) -> Iterator[Samples]:
    """For Gaussian noise each is uncorrelated with the others, so lower moments add no noise."""
    square = z * z
    yield z
    yield square
    yield z * (square - 3)
    yield square * (square - 6)


def _margins(values: Samples) -> Iterator[Samples]:
    """Sums over all entries, and over all with one index on an axis, such as every z component."""
    yield values.reshape(len(values), -1).sum(1, keepdims=True)
    axes = [axis for axis in range(1, values.ndim) if values.shape[axis] > 1]
    for axis in axes if len(axes) > 1 else ():
        yield values.sum(tuple(other for other in range(1, values.ndim) if other != axis))


def _neighbour_products(z: Samples) -> Iterator[Samples]:
    """How alike neighbours are along each axis, as where noise is blurred in one direction."""
    for axis in range(1, z.ndim):
        if z.shape[axis] > 1:
            along = np.moveaxis(z, axis, -1)
            products = along[..., 1:] * along[..., :-1]
            yield products.sum(tuple(range(1, z.ndim)))[:, None]


def _learned_scores(z: Samples) -> Iterator[tuple[str, Samples]]:
    """Learn from some samples of each set what marks the first, and score the others by it."""
    count = len(z) // 2
    known = np.arange(len(z)) % count < min(count // 2, _MAX_LEARNED)
    signs = np.where(np.arange(len(z)) < count, np.float32(1), np.float32(-1))[known]
    train, rest = z[known], z[~known]
    inner, gram = (train @ train.T).astype(np.float64), rest @ train.T
    ridge = _RIDGE * np.trace(inner) / min(train.shape) or 1.0
    discriminant = linalg.solve(inner + ridge * np.eye(len(inner)), signs, assume_a="sym")
    yield "mean", gram @ signs[:, None]
    yield "mean", gram @ discriminant.astype(np.float32)[:, None]
    yield "spread", (np.square(rest) - 1) @ (signs @ np.square(train))[:, None]
    # Without the trace, a score does not just measure how long the sample is.
    lengths = np.square(rest).sum(1) * (signs @ inner.diagonal()) / z.shape[1]
    yield "covariance", (np.square(gram) @ signs - lengths)[:, None]
    distances = inner.diagonal() - 2 * gram
    near, far = (np.sort(distances[:, signs == s])[:, :_NEIGHBOURS].sum(1) for s in (1, -1))
    yield "shape", (far - near)[:, None]


def _likeliest(scores: Samples) -> Samples:
    """The columns whose two halves differ most, beside their spread."""
    if scores.shape[1] <= _RANKED:
        return scores
    first, second = np.split(scores, 2)
    contrast = np.abs(first.mean(0) - second.mean(0)) / (scores.std(0) + np.finfo(np.float32).tiny)
    return scores[:, np.argpartition(contrast, -_RANKED)[-_RANKED:]]


def _least_p(batches: list[tuple[str, Samples]], tails: int, one_sided: bool = False) -> Outcome:
    """The rank sum has lighter tails than the normal law, which therefore bounds its p-value."""
    from scipy.stats import rankdata  # slow to import, and only random models need it

    columns = [(aspect, _likeliest(scores)) for aspect, scores in batches]
    aspects = [aspect for aspect, scores in columns for _ in range(scores.shape[1])]
    ranks = rankdata(np.concatenate([scores for _, scores in columns], 1), axis=0)
    n = len(ranks) // 2
    z = (ranks[:n].sum(0) - n * (n + 0.5)) / (n * math.sqrt((2 * n + 1) / 12))
    z = z if one_sided else np.abs(z)
    return Outcome(tails * float(special.ndtr(-z.max())), aspects[z.argmax()])
