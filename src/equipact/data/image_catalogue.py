"""The public data sets that torchvision fetches and reads."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.data.image_set import SPLIT_NAMES, UNLABELLED, ImageSet, common_shape, number_classes
from equipact.data.images import Shape, as_pixels, fit
from equipact.data.overlap import fingerprint
from equipact.errors import InputError, require, suggest

_FLAG = ({"train": True}, {"train": False})
_TWO = ({"split": "train"}, {"split": "test"})
_THREE = (*_TWO, {"split": "val"})

# name: torchvision's class, its attribute that lists the labels, and the arguments of each split
DATASETS: dict[str, tuple[str, str, tuple[dict[str, Any], ...]]] = {
    "mnist": ("MNIST", "targets", _FLAG),
    "fashion-mnist": ("FashionMNIST", "targets", _FLAG),
    "cifar10": ("CIFAR10", "targets", _FLAG),
    "cifar100": ("CIFAR100", "targets", _FLAG),
    "svhn": ("SVHN", "labels", _TWO),
    "stl10": ("STL10", "labels", (*_TWO, {"split": "unlabeled"})),
    "food101": ("Food101", "_labels", _TWO),
    "pets": ("OxfordIIITPet", "_labels", ({"split": "trainval"}, {"split": "test"})),
    "aircraft": ("FGVCAircraft", "_labels", _THREE),
    "dtd": ("DTD", "_labels", _THREE),
    "flowers102": ("Flowers102", "_labels", _THREE),
    "caltech101": ("Caltech101", "y", ({},)),
    "sun397": ("SUN397", "_labels", ({},)),
    "eurosat": ("EuroSAT", "targets", ({},)),
}
_SHAPES_SAMPLED = 32


@dataclass(frozen=True)
class _Samples:
    samples: Any  # Indexing gives (Pillow image, label).

    def read(self, rows: np.ndarray, shape: Shape) -> Tensor:
        return torch.stack([fit(self.pixels(row), shape) for row in rows])

    def fingerprint(self, row: int) -> bytes:
        return fingerprint(self.pixels(row).numpy())

    def pixels(self, row: int) -> Tensor:
        return as_pixels(self.samples[int(row)][0])


def read_catalogue(name: str, root: Path) -> ImageSet:
    """Open one of `DATASETS` in `root`. Torchvision downloads it there if it is missing."""
    if name.casefold() not in DATASETS:
        raise InputError(f"There is no data set {name!r}. {suggest(name, DATASETS)}")
    kind, attribute, arguments = DATASETS[name.casefold()]
    opener = getattr(require("torchvision.datasets", "vision"), kind)
    try:
        parts = [opener(str(root), download=True, **options) for options in arguments]
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Torchvision could not find or download {kind} in {root}: {error}\n"
            "Put its files there, or give the images as a folder or an npz file."
        ) from None
    labels, names, splits = [], [], []
    for part, options in zip(parts, arguments, strict=True):
        word = options.get("split", "train" if options.get("train", True) else "test")
        labels += np.asarray(getattr(part, attribute)).tolist()
        names += [f"{word}[{row}]" for row in range(len(part))]
        splits += [SPLIT_NAMES[word]] * len(part)
    store = _Samples(torch.utils.data.ConcatDataset(parts))
    sampled = (store.pixels(row) for row in np.linspace(0, len(names) - 1, _SHAPES_SAMPLED))
    images = ImageSet(
        store,
        common_shape([(len(x), x.shape[1], x.shape[2]) for x in sampled]),
        np.arange(len(names)),
        np.array(names, dtype=object),
        np.array(splits),
        *number_classes([None if label == UNLABELLED else str(label) for label in labels]),
    )
    listed = getattr(parts[0], "classes", None) or getattr(parts[0], "categories", ())
    return replace(images, classes=tuple(listed)) if len(listed) == len(images.classes) else images
