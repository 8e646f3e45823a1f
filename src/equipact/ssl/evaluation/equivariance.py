"""R-equivariance and P-equivariance: two linear probes of an encoder on augmented views."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity

from equipact.data import ImageSet
from equipact.errors import InputError
from equipact.ssl.augment.views import PARAMETERS, Augment
from equipact.ssl.evaluation.features import encode, image_batches
from equipact.utils.regression import Ridge

FEWEST_IMAGES = 10
# Few images get more views each, up to this many pairs in all.
PAIRS, MOST_VIEWS = 10_000, 16
PENALTIES = tuple(10.0**power for power in range(-5, 4))


@dataclass(frozen=True)
class Equivariance:
    """Held-out scores of ridge regressions, for an image x and a view T(x; a).

    R is the cosine of f(T(x; a)) with its prediction from f(x) and a; higher is better. Features
    that all point one way give a high raw R, so `r_centred` first takes their mean off. Its control
    is not told a. P is the squared error of z-scored a, predicted from f(x) and f(T(x; a)); lower
    is better. Its control is not shown the view, and so scores about 1.
    """

    r: float
    r_centred: float
    r_centred_control: float
    p: float
    p_control: float
    p_by_parameter: dict[str, float]


def measure_equivariance(
    encoder: nn.Module, images: ImageSet, seed: int = 0, like: Augment | None = None
) -> Equivariance:
    """Draw views of square, shuffled images, and probe the encoder's features of them.

    The views are drawn as by `like`, or else as by default.
    """
    if len(images) < FEWEST_IMAGES:
        raise InputError(f"R and P need at least {FEWEST_IMAGES} images, got {len(images)}.")
    size, generator = images.shape[1], torch.Generator().manual_seed(seed)
    augment = like.resized(size) if like else Augment(size)
    count = max(1, min(MOST_VIEWS, PAIRS // len(images)))
    originals, views, parameters = [], [], []
    for batch in image_batches(images, encoder):
        drawn = [augment(batch, generator) for _ in range(count)]
        originals.append(encode(encoder, batch)[:, None].expand(-1, count, -1).cpu())
        views.append(torch.stack([encode(encoder, view) for view, _ in drawn], 1).cpu())
        parameters.append(torch.stack([values for _, values in drawn], 1).float().cpu())
    mean, deviation = augment.statistics(size, size)
    scores = (torch.cat(parameters) - mean) / deviation
    # A parameter that never varies would count as perfectly predicted.
    varies = scores.flatten(0, 1).std(0) > 0
    names = [name for name, kept in zip(augment.names, varies, strict=True) if kept]
    return probe_equivariance(torch.cat(originals), torch.cat(views), scores[..., varies], names)


def probe_equivariance(
    originals: Tensor, views: Tensor, scores: Tensor, names: Sequence[str] = PARAMETERS
) -> Equivariance:
    """Each argument is (images, views of each, columns). No image is in two splits."""
    predicted, truth, mean = _held_out(torch.cat([originals, scores], 2), views)
    untold = _held_out(originals, views)[0]
    guessed, true_scores, _ = _held_out(torch.cat([originals, views], 2), scores)
    errors = (guessed - true_scores).square().mean(0)
    return Equivariance(
        r=float(cosine_similarity(predicted, truth).mean()),
        r_centred=float(cosine_similarity(predicted - mean, truth - mean).mean()),
        r_centred_control=float(cosine_similarity(untold - mean, truth - mean).mean()),
        p=float(errors.mean()),
        p_control=float((_held_out(originals, scores)[0] - true_scores).square().mean()),
        p_by_parameter=dict(zip(names, errors.tolist(), strict=True)),
    )


def _held_out(inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the predictions and the targets of the last fifth, and the mean of the other targets.

    The penalty is chosen on the fourth fifth, and the regression is then refitted on four.
    """
    fifth = len(inputs) // 5 * inputs.shape[1]
    x, y = inputs.flatten(0, 1).double(), targets.flatten(0, 1).double()
    trial, rows = Ridge(x[: -2 * fifth], y[: -2 * fifth]), slice(-2 * fifth, -fifth)
    best = min(PENALTIES, key=lambda p: (trial.predictor(p)(x[rows]) - y[rows]).norm().item())
    ridge = Ridge(x[:-fifth], y[:-fifth])
    return ridge.predictor(best)(x[-fifth:]), y[-fifth:], ridge.mean
