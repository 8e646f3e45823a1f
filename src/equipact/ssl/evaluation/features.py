"""An encoder's features for a whole set of images."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from equipact.data import ImageSet
from equipact.data.predictions import write_table
from equipact.errors import ModelError, users_code
from equipact.ssl.model.encoders import frozen, like_weights, pooled
from equipact.utils.progress import track

_PIXELS_AT_ONCE = 2**19


def image_batches(images: ImageSet, encoder: nn.Module) -> Iterator[Tensor]:
    """Yield all images in order, on the encoder's device."""
    step = max(16, _PIXELS_AT_ONCE // (images.shape[1] * images.shape[2]))
    parts = np.split(np.arange(len(images)), range(step, len(images), step))
    for rows in track(parts, "Encoding images", len(images), len):
        yield like_weights(images.batch(rows)["image"], encoder)


def encode(encoder: nn.Module, images: Tensor) -> Tensor:
    """Return the frozen encoder's (B, d) float32 features of one batch."""
    with frozen(encoder), users_code("The encoder"):
        features = pooled(encoder(images)).float()
    if not features.isfinite().all():
        raise ModelError("The encoder returned NaN or infinity. Check its weights.")
    return features


def embed(encoder: nn.Module, images: ImageSet) -> Tensor:
    """Return the (N, d) features of all images, which are read a batch at a time.

    >>> from equipact.data import read_images
    >>> embed(model, read_images("photos", size=model.size, channels=3))  # doctest: +SKIP
    """
    return torch.cat([encode(encoder, batch) for batch in image_batches(images, encoder)])


def write_features(path: Path, features: Tensor, images: ImageSet) -> None:
    """Write .csv, .npy, or .npz with features, names, labels (-1 for none) and classes."""
    values = features.cpu().numpy()
    if path.suffix.lower() == ".csv":
        classes = [*images.classes, ""]
        rows = (
            [
                {"name": name, "class": classes[label]}
                | {f"feature_{k}": x for k, x in enumerate(row)}
            ]
            for name, label, row in zip(images.names, images.labels, values, strict=True)
        )
        write_table(path, rows)
        return
    with path.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, values)
        else:
            names, known = images.names.astype(str), np.array(images.classes, dtype=str)
            np.savez(file, features=values, names=names, labels=images.labels, classes=known)
