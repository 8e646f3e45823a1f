"""What `segment` trains on: the classes in the masks, patches, and whole images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F

from equipact.data.masks import label_text
from equipact.data.segmentation import Case
from equipact.errors import InputError
from equipact.train.recipe import Batch
from equipact.utils.notices import notify

IGNORED = -100
# More labels than this, unless they are named, are the ids of objects or the greys of soft edges.
MOST_UNNAMED_CLASSES = 32
# An epoch's patches cover each image this many times, so that few of them repeat.
_COVER = 16
# The share of patches that are centred on a class, as in nnU-Net, so that rare ones are seen.
_AIMED = 1 / 3
_USUAL_IGNORE = 255


def find_labels(cases: Sequence[Case], ignored: Sequence[int], names: Sequence[str]) -> list[int]:
    """Return the labels in the masks that are classes, in rising order."""
    _check_palettes(cases)
    found = np.unique(np.concatenate([case.mask.labels for case in cases]))
    labels: list[int] = np.setdiff1d(found, ignored).tolist()
    listed = ", ".join(map(label_text, labels[:8])) + ", ..." * (len(labels) > 8)
    if len(labels) < 2:
        raise InputError(f"The masks have only the label {listed or 'to ignore'}. Two are needed.")
    if len(labels) > MOST_UNNAMED_CLASSES and not names:
        busiest = max(cases, key=lambda case: len(case.mask.labels)).mask.place
        raise InputError(
            f"The masks, such as {busiest}, have {len(labels):,} labels ({listed}). If they number "
            "objects, or have smoothed edges, save one label for each class. If all are classes, "
            "name them with --classes."
        )
    if names and len(names) != len(labels):
        raise InputError(
            f"--classes gives {len(names)} name(s), but the masks have {len(labels)} labels "
            f"({listed}). Name each in that order, the background too, or leave one out with "
            "--ignore."
        )
    if absent := [label for label in ignored if label not in found]:
        notify(f"--ignore: no mask has the label {label_text(absent[0])}. They have {listed}.")
    if not names and labels[-1] == _USUAL_IGNORE and 1 in labels:
        notify(
            f"The label {_USUAL_IGNORE} is trained as a class. If it marks pixels without a "
            f"label, give --ignore {_USUAL_IGNORE}."
        )
    return labels


def _check_palettes(cases: Sequence[Case]) -> None:
    """Programs that shrink PNG files renumber their palettes, each file in its own way."""
    seen: dict[int, tuple[tuple[int, ...], str]] = {}
    for mask in (case.mask for case in cases):
        for label, colour in mask.palette.items():
            if (first := seen.setdefault(label, (colour, mask.place)))[0] != colour:
                raise InputError(
                    f"The label {label} has one colour in {first[1]} and another in {mask.place}. "
                    "Save the masks with one palette, or as RGB."
                )


def with_channels(cases: Sequence[Case], dim: int, channels: int) -> list[Case]:
    return [
        replace(case, values=case.raster.with_channels(dim, channels, case.mask.index.shape))
        for case in cases
    ]


def class_table(case: Case, labels: Sequence[int], ignored: Sequence[int]) -> np.ndarray:
    """Return the class of each of a mask's labels."""
    classes = {label: n for n, label in enumerate(labels)} | dict.fromkeys(ignored, IGNORED)
    if strays := [label for label in case.mask.labels.tolist() if label not in classes]:
        raise InputError(
            f"{case.mask.place} has the label {label_text(strays[0])}, which no training mask "
            f"has. Theirs are {', '.join(map(label_text, labels))}."
        )
    return np.array([classes[label] for label in case.mask.labels.tolist()])


@dataclass(frozen=True)
class WholeImages:
    """Sizes differ, so a batch holds "image 0", "mask 0", "image 1" and so on."""

    cases: Sequence[Case]
    tables: Sequence[np.ndarray]

    def __len__(self) -> int:
        return len(self.cases)

    def batch(self, indices: np.ndarray) -> Batch:
        batch = {}
        for place, index in enumerate(indices):
            batch[f"image {place}"], batch[f"mask {place}"] = self.crop(index, ())
        return batch

    def crop(self, index: int, box: tuple[slice, ...]) -> tuple[torch.Tensor, torch.Tensor]:
        case = self.cases[index]
        image = case.raster.tensor(case.values[:, *box])
        return image, torch.from_numpy(self.tables[index][case.mask.index[box]])


def pairs_in(batch: Batch) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Return the (image, mask) pairs of a batch of `WholeImages` or of `Patches`."""
    if "image" in batch:
        return list(zip(batch["image"], batch["mask"], strict=True))
    return [(batch[f"image {place}"], batch[f"mask {place}"]) for place in range(len(batch) // 2)]


class Patches:
    """Boxes of one size, at places that are drawn once. Padding has the ignored class."""

    def __init__(self, images: WholeImages, sides: Sequence[int], seed: int) -> None:
        self.images, self.sides = images, np.array(sides)
        rng = np.random.default_rng(seed)
        corners = [self._corners(index, rng) for index in range(len(images))]
        self.owners = np.repeat(np.arange(len(images)), [len(part) for part in corners])
        self.corners = np.concatenate(corners)

    def __len__(self) -> int:
        return len(self.owners)

    def batch(self, indices: np.ndarray) -> Batch:
        images, masks = [], []
        for owner, corner in zip(self.owners[indices], self.corners[indices], strict=True):
            image, mask = self.images.crop(owner, tuple(map(slice, corner, corner + self.sides)))
            padding = [int(n) for short in (self.sides - mask.shape)[::-1] for n in (0, short)]
            images.append(F.pad(image, padding, "replicate"))
            masks.append(F.pad(mask, padding, value=IGNORED))
        return {"image": torch.stack(images), "mask": torch.stack(masks)}

    def _corners(self, index: int, rng: np.random.Generator) -> np.ndarray:
        mask, table = self.images.cases[index].mask.index, self.images.tables[index]
        room = np.maximum(mask.shape - self.sides, 0)
        count = min(math.prod(room + 1), math.ceil(_COVER * mask.size / math.prod(self.sides)))
        corners = rng.integers(room + 1, size=(count, len(room)))
        present = np.flatnonzero(table != IGNORED)
        aims = rng.choice(present, int(_AIMED * count)) if len(present) else present
        for label in np.unique(aims):
            rows = np.flatnonzero(aims == label)
            centres = rng.choice(np.flatnonzero(mask == label), len(rows))
            corners[rows] = np.transpose(np.unravel_index(centres, mask.shape)) - self.sides // 2
        return np.asarray(corners.clip(0, room))
