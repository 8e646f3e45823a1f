"""`evaluate`: every measure of a frozen encoder, for any number of encoders side by side."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from equipact.data import ImageSet
from equipact.errors import InputError, require
from equipact.ssl.augment.views import PARAMETERS, Augment
from equipact.ssl.evaluation import classifiers
from equipact.ssl.evaluation.datasets import Splits
from equipact.ssl.evaluation.detection import EPOCHS, SIDE, measure_detection
from equipact.ssl.evaluation.equivariance import measure_equivariance
from equipact.ssl.evaluation.feature_maps import find_stage
from equipact.ssl.evaluation.features import embed
from equipact.ssl.evaluation.results import Evaluation, Scores
from equipact.ssl.evaluation.specialisation import measure_specialisation
from equipact.ssl.evaluation.voc import read_voc
from equipact.ssl.model.encoders import feature_width, frozen, like_weights
from equipact.ssl.model.heads import Head
from equipact.ssl.model.learner import Learner, TrainedEncoder, channels_of

MOST_IMAGES = 5000
QUERIES, RETRIEVED = 3, 4
_Episodes = tuple[ImageSet, dict[int, Tensor]]


def evaluate(
    encoders: nn.Module | Mapping[str, nn.Module],
    images: ImageSet | None = None,
    *,
    size: int | None = None,
    transfer: Mapping[str, ImageSet] | None = None,
    few_shot: Mapping[str, ImageSet] | None = None,
    detection: str | os.PathLike[str] | None = None,
    detection_size: int = SIDE,
    detection_epochs: int = EPOCHS,
    seed: int = 0,
    progress: Callable[[str], object] = lambda _: None,
) -> Evaluation:
    """Measure frozen encoders, each on its own device, on the same images, views and episodes.

    An encoder is any module from (B, 3, size, size) images in [0, 1] to features, a `Learner`, or a
    loaded run. `size` defaults to the first one's own. Up to 5,000 of `images`, which need no
    labels, give R and P, retrieval, and a head's redundancy and routing. `transfer` and `few_shot`
    are labelled sets by name, and `detection` is a folder in Pascal VOC's layout.

    A `Learner`, an `Encoder` or a run may take other channels. If the first `Learner` does, or
    learns vertical flips or turns, all views are drawn as its own are.

    >>> from equipact.data import read_images
    >>> pets = read_images("pets")  # doctest: +SKIP
    >>> evaluate({"ours": model}, pets, transfer={"pets": pets}).save("r.html")  # doctest: +SKIP
    """
    named = {"encoder": encoders} if isinstance(encoders, nn.Module) else dict(encoders)
    named = {n: m.learner if isinstance(m, TrainedEncoder) else m for n, m in named.items()}
    first = next((module for module in named.values() if isinstance(module, Learner)), None)
    size = first.augment.size if first and size is None else size
    if not named or size is None or size < 8:
        raise InputError("Give at least one encoder, and the size of its images: 8 pixels or more.")
    if not (images or transfer or few_shot or detection):
        raise InputError(
            "There is nothing to evaluate on. Give images (--data), transfer, few-shot or "
            "detection data."
        )
    # All input is checked before the first long computation.
    limits = {
        "seed": (seed, 0, 2**63 - 1),
        "detection_size": (detection_size, 32, 2048),
        "detection_epochs": (detection_epochs, 1, 1000),
    }
    for option, (value, least, most) in limits.items():
        if not least <= value <= most:
            raise InputError(f"{option} must be from {least} to {most:,}, got {value}.")
    channels = {name: channels_of(module) for name, module in named.items()}
    most = max(channels.values())
    is_usual = first is None or (first.augment.names == PARAMETERS and first.source[0] in (1, 3))
    views = first.augment if first and not is_usual else None
    if detection is not None and set(channels.values()) != {3}:
        raise InputError("Detection data are colour images, so every encoder must take 3 channels.")
    probes = {name: Splits.of(name, s.resized(size, most)) for name, s in (transfer or {}).items()}
    episodes = {n: _episodes(n, s.resized(size, most), seed) for n, s in (few_shot or {}).items()}
    scenes = None if detection is None else read_voc(Path(detection))
    if images:
        chosen = np.random.default_rng(seed).permutation(len(images))[:MOST_IMAGES]
        images = images.resized(size, most).subset(chosen)
    bare = {n: m.encoder if isinstance(m, Learner) else m for n, m in named.items()}
    results = {name: Scores(feature_width(e, channels[name], size)) for name, e in bare.items()}
    for name, module in named.items():
        if images and isinstance(module, Learner) and module.augment.size != size:
            own = module.augment.size
            if feature_width(module.encoder, channels[name], own) != results[name].features:
                raise InputError(
                    f"The number of {name}'s features depends on the size of the images, so its "
                    f"head cannot take them at {size} pixels. Give --size {own}."
                )
    for encoder in bare.values() if scenes else ():
        require("pycocotools", "vision")
        find_stage(encoder)

    for name, encoder in bare.items():
        module, scores = named[name], results[name]
        fitted = partial(ImageSet.resized, channels=channels[name])
        if images:
            progress(f"{name}: equivariance and retrieval")
            head = module.head if isinstance(module, Learner) else None
            scores = _without_labels(scores, encoder, head, fitted(images), seed, views)
        for task, splits in probes.items():
            progress(f"{name}: linear probe on {task}")
            parts = [_labelled(encoder, fitted(part)) for part in vars(splits).values()]
            scores.transfer[task], scores.penalties[task] = classifiers.linear_probe(*parts)
        for task, (pool, drawn) in episodes.items():
            progress(f"{name}: few-shot on {task}")
            features = embed(encoder, fitted(pool))
            scores.few_shot[task] = {k: classifiers.few_shot(features, e) for k, e in drawn.items()}
        if scenes:
            progress(f"{name}: detection")
            options = {"side": detection_size, "epochs": detection_epochs, "seed": seed}
            scores = replace(scores, detection=measure_detection(encoder, scenes, **options))
        results[name] = scores
    thumbnails = _thumbnails(images, results) if images else {}
    return Evaluation(results, size, seed, len(images or ()), thumbnails=thumbnails)


def _labelled(encoder: nn.Module, images: ImageSet) -> tuple[Tensor, Tensor]:
    features = embed(encoder, images)
    return features, torch.from_numpy(images.labels).to(features.device)


def _episodes(name: str, images: ImageSet, seed: int) -> _Episodes:
    pool = images.labelled().split("test") or images.labelled()
    labels = torch.from_numpy(pool.labels)
    try:
        return pool, {
            shots: classifiers.draw_episodes(labels, shots, classifiers.EPISODES, seed)
            for shots in classifiers.SHOTS
        }
    except InputError as error:
        raise InputError(f"{name}: {error} Only its test split is used, if it has one.") from None


def _without_labels(
    scores: Scores,
    encoder: nn.Module,
    head: Head | None,
    images: ImageSet,
    seed: int,
    views: Augment | None,
) -> Scores:
    scores = replace(scores, equivariance=measure_equivariance(encoder, images, seed, views))
    spaces = {"encoder": embed(encoder, images)}
    if head is not None:
        with frozen(head):
            embeddings = head(like_weights(spaces["encoder"], head))
        scores = replace(scores, specialisation=measure_specialisation(embeddings, seed))
        spaces |= {f"expert {k}": x for k, x in enumerate(embeddings.experts.unbind(1), start=1)}
    for space, values in spaces.items():
        queries = torch.arange(QUERIES, device=values.device)
        neighbours = classifiers.nearest(values - values.mean(0), queries, RETRIEVED)[1]
        rows = torch.cat([queries[:, None], neighbours], dim=1).cpu().numpy()
        scores.retrieval[space] = images.names[rows].tolist()
    return scores


def _thumbnails(images: ImageSet, results: Mapping[str, Scores]) -> dict[str, Tensor]:
    grids = [grid for scores in results.values() for grid in scores.retrieval.values()]
    shown = {name for grid in grids for row in grid for name in row}
    rows = [row for row, name in enumerate(images.names) if name in shown]
    pixels = images.resized(min(64, images.shape[1])).batch(rows)["image"]
    if images.shape[0] != 3:  # Show the first three bands, or the first, at full contrast.
        pixels = pixels[:, :3] if images.shape[0] > 3 else pixels[:, [0, 0, 0]]
        low, high = pixels.amin((0, 2, 3), True), pixels.amax((0, 2, 3), True)
        pixels = (pixels - low) / (high - low).where(high > low, 1)
    return dict(zip(images.names[rows], pixels, strict=True))
