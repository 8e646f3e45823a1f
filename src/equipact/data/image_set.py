"""A collection of images, wherever they are stored, served in batches of one shape."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from equipact.data.images import Shape, channel_notes
from equipact.errors import InputError, suggest
from equipact.utils.notices import notify
from equipact.utils.progress import track

UNLABELLED = -1
SPLITS = ("train", "validation", "test")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainval", "unlabeled", "unlabelled"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
MAX_SIDE = 8192
CROPPED = "the ends of the longer side are cropped."


class Store(Protocol):
    """Where the pixels are."""

    def read(self, rows: np.ndarray, shape: Shape) -> Tensor: ...

    def fingerprint(self, row: int) -> bytes:
        """Return a hash of one image as it is stored, which a copy shares."""
        ...


@dataclass(frozen=True, eq=False, repr=False)
class ImageSet:
    """Images with their labels. `read_images` makes one.

    `labels` index `classes`, and are -1 where an image has none. `names` are paths within the
    folder, or positions in an array. `skipped` holds a message for each unreadable file.
    `spacings` are the (z, y, x) voxel sizes that the files of volumes state.
    """

    store: Store
    shape: Shape
    rows: np.ndarray
    names: np.ndarray
    splits: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]
    skipped: tuple[str, ...] = ()
    spacings: tuple[tuple[float, ...], ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: Sequence[int] | np.ndarray) -> dict[str, Tensor]:
        """Return "image", float32 (N, *shape), and "label", int64 (N,).

        Grey and colour images lie in [0, 1]. Volumes and other bands keep signed and real values.
        """
        return {
            "image": self.store.read(self.rows[indices], self.shape),
            "label": torch.from_numpy(self.labels[indices]),
        }

    def fingerprints(self) -> list[bytes]:
        return [self.store.fingerprint(row) for row in track(self.rows, "Comparing", len(self))]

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
        """Serve the images scaled and cropped about their centre to a side, or to all sides."""
        own = self.shape[1:]
        sides = (size,) * len(own) if isinstance(size, int) else tuple(size or own)
        if len(sides) != len(own):
            raise InputError(f"These images have {len(own)} sides, but the size is {size}.")
        if channels is not None and channels < 1:
            raise InputError(f"channels must be 1 or more, got {channels}.")
        if size is not None and not 1 <= min(sides) <= max(sides) <= MAX_SIDE:
            raise InputError(f"An image's side must be from 1 to {MAX_SIDE} pixels, got {size}.")
        notes = channel_notes(self.shape[0], channels or self.shape[0], "Each image")
        if is_cropped(own, sides):
            notes.append(CROPPED)
        for note in notes:
            notify(f"In images of {' x '.join(map(str, self.shape))}, {note}")
        return replace(self, shape=(channels or self.shape[0], *sides))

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


@dataclass(frozen=True)
class _Joined:
    parts: Sequence[ImageSet]

    def read(self, rows: np.ndarray, shape: Shape) -> Tensor:
        batch, start = torch.empty(len(rows), *shape), 0
        for part in self.parts:
            if (own := (rows >= start) & (rows < start + len(part))).any():
                batch[torch.from_numpy(own)] = part.store.read(part.rows[rows[own] - start], shape)
            start += len(part)
        return batch

    def fingerprint(self, row: int) -> bytes:
        for part in self.parts:
            if row < len(part):
                break
            row -= len(part)
        return part.store.fingerprint(part.rows[row])


def concatenate(parts: Sequence[ImageSet], classes: Sequence[str]) -> ImageSet:
    """Join sets into one, with its labels numbered by `classes`."""
    shape = common_shape([part.shape for part in parts])
    sets = [part.with_classes(classes).resized(shape[1:], shape[0]) for part in parts]
    names, splits, labels = (
        np.concatenate([getattr(part, key) for part in sets])
        for key in ("names", "splits", "labels")
    )
    skipped = tuple(dict.fromkeys(message for part in sets for message in part.skipped))
    rows = np.arange(len(names))
    spacings = tuple(spacing for part in sets for spacing in part.spacings)
    return ImageSet(
        _Joined(sets), shape, rows, names, splits, labels, tuple(classes), skipped, spacings
    )


def number_classes(names: Sequence[str | None]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return each image's label, and the classes: numbers in numeric order, then words."""
    # macOS and Windows spell accented letters with different code points.
    spelt = {name: unicodedata.normalize("NFC", name) for name in set(names) if name is not None}
    classes = sorted(set(spelt.values()), key=lambda n: (int(n) if n.isdecimal() else np.inf, n))
    numbers = {name: number for number, name in enumerate(classes)}
    labels = [UNLABELLED if name is None else numbers[spelt[name]] for name in names]
    return np.array(labels, dtype=np.int64), tuple(classes)


def common_shape(shapes: Sequence[Shape], channels: int | None = None) -> Shape:
    """The most channels of any image; the size that all share, or else the median shorter side."""
    if len({len(shape) for shape in shapes}) > 1:
        raise InputError("Some of these are images and some are volumes. Give one kind, or --dim.")
    table = np.array(shapes)
    channels = channels or int(table[:, 0].max())
    if (table[:, 1:] == table[0, 1:]).all():
        return channels, *shapes[0][1:]
    return channels, *[int(np.median(table[:, 1:].min(axis=1)))] * (table.shape[1] - 1)


def is_cropped(own: Sequence[int], sides: Sequence[int]) -> bool:
    """Whether the two have different proportions."""
    return any(a * sides[0] != b * own[0] for a, b in zip(own, sides, strict=True))
