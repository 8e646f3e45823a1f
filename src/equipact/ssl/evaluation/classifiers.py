"""Classifiers on frozen features: the linear probe, few-shot episodes and nearest neighbours."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from equipact.errors import InputError
from equipact.utils.intervals import margin_of_error
from equipact.utils.regression import ZScore

PENALTIES = tuple(10.0**power for power in range(2, -7, -1))
WAYS, SHOTS, QUERIES, EPISODES = 5, (1, 5), 16, 2000
NEIGHBOURS = 20
_EPISODES_AT_ONCE = 250
_Labelled = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Accuracy:
    """An accuracy in percent, and half the width of its 95% interval."""

    percent: float
    interval: float

    @classmethod
    def of(cls, scores: Tensor) -> "Accuracy":
        """From independent scores in [0, 1]: one for each test image, or for each episode."""
        percent = 100 * scores.double()
        return cls(float(percent.mean()), margin_of_error(percent.cpu()))


def fit_logistic(x: Tensor, labels: Tensor, classes: int, penalty: float) -> tuple[Tensor, Tensor]:
    """Minimise `mean cross-entropy + penalty / 2 * |W|²`; the logits are `x @ W + b`.

    `x` is (..., n, d) and `labels` (..., n), for any number of separate problems at once.
    """
    mean = x.mean(-2, keepdim=True)
    x = x - mean
    # L-BFGS works in coordinates in which the curvature is about 1. The optimum stays the same.
    variances, axes = torch.linalg.eigh((x.mT @ x / x.shape[-2]).double())
    scales = (variances.clamp(min=0) / classes + penalty).rsqrt()[..., None].to(x)
    basis = axes.to(x) * scales.mT
    whitened = torch.cat([x @ basis, torch.full_like(x[..., :1], classes**0.5)], -1)
    decay = functional.pad(penalty * scales.square(), (0, 0, 0, 1))
    # Classes on the second last axis: softmax over a short last axis is slow.
    targets = functional.one_hot(labels, classes).mT.to(x).contiguous()
    weights = x.new_zeros(*decay.shape[:-1], classes)

    def loss() -> Tensor:
        logs = (weights.mT @ whitened.mT).log_softmax(-2)
        errors = logs.clamp(min=-40).exp() - targets
        weights.grad = (errors @ whitened).mT.contiguous() / x.shape[-2] + decay * weights
        fit = -(logs * targets).sum(-2).double().sum() / x.shape[-2]
        return fit + (decay * weights.square()).sum() / 2

    torch.optim.LBFGS(
        [weights], max_iter=200, tolerance_grad=1e-4, history_size=10, line_search_fn="strong_wolfe"
    ).step(loss)
    matrix = basis @ weights[..., :-1, :]
    return matrix, weights[..., -1:, :] * classes**0.5 - mean @ matrix


def linear_probe(
    train: _Labelled, validation: _Labelled, test: _Labelled
) -> tuple[Accuracy, float]:
    """Return the test accuracy of logistic regression on (features, labels), and its penalty.

    Features are z-scored. The penalty falls tenfold at a time until validation accuracy has twice
    failed to rise. The best one is then refitted on the training and validation sets together.
    """
    classes = 1 + max(int(labels.max()) for _, labels in (train, validation, test))

    def right(fitted: _Labelled, judged: _Labelled, penalty: float) -> Tensor:
        z_score = ZScore(fitted[0])
        matrix, bias = fit_logistic(z_score(fitted[0]), fitted[1], classes, penalty)
        return (z_score(judged[0]) @ matrix + bias).argmax(1) == judged[1]

    scores: list[int] = []
    for penalty in PENALTIES:
        scores.append(int(right(train, validation, penalty).sum()))
        # Above a penalty of 1 the scores are level, which says nothing about those to come.
        if penalty < 0.1 and max(scores[-2:]) <= max(scores[:-2]):
            break
    best = PENALTIES[scores.index(max(scores))]
    both = torch.cat([train[0], validation[0]]), torch.cat([train[1], validation[1]])
    return Accuracy.of(right(both, test, best)), best


def draw_episodes(labels: Tensor, shots: int, episodes: int, seed: int) -> Tensor:
    """Return (episodes, ways, shots + queries) rows, from the classes that have enough images."""
    generator, needed = torch.Generator().manual_seed(seed), shots + QUERIES
    members = [(labels == label).nonzero()[:, 0].cpu() for label in labels.unique()]
    members = [rows for rows in members if len(rows) >= needed]
    if len(members) < WAYS:
        raise InputError(
            f"{shots}-shot episodes need {WAYS} classes with {needed} images each, and there are "
            f"{len(members)}."
        )
    chosen = torch.rand(episodes, len(members), generator=generator).topk(WAYS).indices
    drawn = torch.empty(episodes, WAYS, needed, dtype=torch.int64)
    for number, rows in enumerate(members):
        places = chosen == number
        keys = torch.rand(int(places.sum()), len(rows), generator=generator)
        drawn[places] = rows[keys.topk(needed).indices]
    return drawn


def few_shot(features: Tensor, episodes: Tensor) -> Accuracy:
    """Fit each episode's first images and score its 16 last, on features of unit length.

    The classifier is scikit-learn's default logistic regression, C = 1, for all episodes at once.
    """
    features, shots = functional.normalize(features, dim=1), episodes.shape[2] - QUERIES
    ways = torch.arange(WAYS, device=features.device)
    scores = []
    for rows in episodes.split(_EPISODES_AT_ONCE):
        support, queries = (features[r.flatten(1)] for r in rows.split([shots, QUERIES], dim=2))
        # The weights lie in the span of the support, which has at most 25 dimensions.
        span = torch.linalg.qr(support.mT).Q
        labels = ways.repeat_interleave(shots).expand(len(rows), -1)
        matrix, bias = fit_logistic(support @ span, labels, WAYS, 1 / (WAYS * shots))
        guesses = (queries @ (span @ matrix) + bias).argmax(2)
        scores.append((guesses == ways.repeat_interleave(QUERIES)).double().mean(1))
    return Accuracy.of(torch.cat(scores))


def nearest(features: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the cosines and the indices of the `count` other samples nearest to each of `rows`."""
    unit = functional.normalize(features, dim=1)
    cosines = (unit[rows] @ unit.T).scatter_(1, rows[:, None], -math.inf)
    return cosines.topk(min(count, len(features) - 1))


def neighbour_accuracy(features: Tensor, labels: Tensor) -> float:
    """Leave-one-out 20-nearest-neighbour accuracy in percent, with cosine-weighted votes."""
    right, classes, centred = 0, int(labels.max()) + 1, features - features.mean(0)
    for rows in torch.arange(len(features), device=features.device).split(1024):
        cosines, others = nearest(centred, rows, NEIGHBOURS)
        votes = cosines.new_zeros(len(rows), classes)
        votes.scatter_add_(1, labels[others], (cosines / 0.1).exp())
        right += int((votes.argmax(1) == labels[rows]).sum())
    return 100 * right / len(features)
