"""A collection of images, wherever they are stored, served in batches of one shape."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from equipact.data.images import Shape
from equipact.errors import InputError, suggest

UNLABELLED = -1
SPLITS = ("train", "validation", "test")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainval", "unlabeled", "unlabelled"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
MAX_SIDE = 8192


class Store(Protocol):
    """Where the pixels are."""

    def read(self, rows: np.ndarray, shape: Shape) -> Tensor: ...


@dataclass(frozen=True, eq=False, repr=False)
class ImageSet:
    """Images with their labels. `read_images` makes one.

    `labels` index `classes`, and are -1 where an image has none. `names` are paths within the
    folder, or positions in an array. `skipped` holds a message for each unreadable file.
    """

    store: Store
    shape: Shape
    rows: np.ndarray
    names: np.ndarray
    splits: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]
    skipped: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: Sequence[int] | np.ndarray) -> dict[str, Tensor]:
        """Return "image", float32 (N, *shape) in [0, 1], and "label", int64 (N,)."""
        return {
            "image": self.store.read(self.rows[indices], self.shape),
            "label": torch.from_numpy(self.labels[indices]),
        }

    def subset(self, chosen: Sequence[int] | np.ndarray) -> Self:
        """Return the images at these indices, or where this mask is true."""
        return replace(
            self,
            rows=self.rows[chosen],
            names=self.names[chosen],
            splits=self.splits[chosen],
            labels=self.labels[chosen],
        )

    def split(self, name: str) -> Self:
        """Return the "train", "validation" or "test" images, of which there may be none."""
        if name not in SPLITS:
            raise InputError(f"There is no split {name!r}. {suggest(name, SPLITS)}")
        return self.subset(self.splits == name)

    def labelled(self) -> Self:
        """Return the images that have a label."""
        return self.subset(self.labels != UNLABELLED)

    def resized(self, size: int | Sequence[int] | None = None, channels: int | None = None) -> Self:
        """Serve the images scaled and cropped about their centre to a side, or (height, width)."""
        height, width = (size, size) if isinstance(size, int) else size or self.shape[1:]
        if channels not in (None, 1, 3):
            raise InputError(f"channels must be 1 (grey) or 3 (colour), got {channels}.")
        if size is not None and not 1 <= min(height, width) <= max(height, width) <= MAX_SIDE:
            raise InputError(f"An image's side must be from 1 to {MAX_SIDE} pixels, got {size}.")
        return replace(self, shape=(channels or self.shape[0], height, width))

    def with_classes(self, classes: Sequence[str]) -> Self:
        """Number the labels by another list of classes, such as a trained model's."""
        numbers = {name: number for number, name in enumerate(classes)}
        for label in np.unique(self.labels[self.labels != UNLABELLED]):
            if (name := self.classes[label]) not in numbers:
                raise InputError(
                    f"{self.names[self.labels == label][0]} has the class {name!r}, which is not "
                    f"one of the training classes. {suggest(name, classes)}"
                )
        table = np.array([*(numbers.get(name, UNLABELLED) for name in self.classes), UNLABELLED])
        return replace(self, labels=table[self.labels], classes=tuple(classes))

    def __repr__(self) -> str:
        counts = ", ".join(f"{n:,} {s}" for s in SPLITS if (n := int((self.splits == s).sum())))
        return f"ImageSet({counts or 'empty'}; shape {self.shape}; {len(self.classes)} classes)"


def number_classes(names: Sequence[str | None]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each image's label, and the classes: numbers in numeric order, then words."""
    # macOS and Windows spell accented letters with different code points.
    spelt = {name: unicodedata.normalize("NFC", name) for name in set(names) if name is not None}
    classes = sorted(set(spelt.values()), key=lambda n: (int(n) if n.isdecimal() else np.inf, n))
    numbers = {name: number for number, name in enumerate(classes)}
    labels = [UNLABELLED if name is None else numbers[spelt[name]] for name in names]
    return np.array(labels, dtype=np.int64), tuple(classes)


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """Colour if any image has it; the size that all share, or else the median shorter side."""
    table = np.array(shapes)
    channels = int(table[:, 0].max())
    if (table[:, 1:] == table[0, 1:]).all():
        return channels, shapes[0][1], shapes[0][2]
    side = int(np.median(table[:, 1:].min(axis=1)))
    return channels, side, side
