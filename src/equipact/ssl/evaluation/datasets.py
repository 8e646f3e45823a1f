"""Labelled images for the linear probe and for few-shot episodes, and the paper's suites."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from equipact.data import ImageSet, read_images
from equipact.data.image_catalogue import DATASETS
from equipact.data.image_set import concatenate
from equipact.data.overlap import check_apart
from equipact.errors import InputError

TRANSFER_SUITE = (
    *("cifar10", "cifar100", "food101", "mit67", "pets", "flowers102"),
    *("caltech101", "cars", "aircraft", "dtd", "sun397"),
)
FEW_SHOT_SUITE = ("fc100", "cub200", "plant-disease")
HELD_OUT_EVERY = 5


@dataclass(frozen=True)
class Splits:
    """The labelled images of a linear probe."""

    train: ImageSet
    validation: ImageSet
    test: ImageSet

    @classmethod
    def of(cls, name: str, images: ImageSet) -> Self:
        """Keep the set's own splits. One that it lacks is a fifth of each training class."""
        images = images.labelled()
        train, held_out = images.split("train"), {}
        for split in ("test", "validation"):
            held_out[split] = images.split(split)
            if not held_out[split]:
                chosen = _every_fifth(train.labels)
                train, held_out[split] = train.subset(~chosen), train.subset(chosen)
        learnt = [images.classes[label] for label in np.unique(train.labels)]
        if len(learnt) < 2 or not all(held_out.values()):
            raise InputError(
                f"A linear probe needs 2 classes of 6 labelled images or more, and {name} has "
                f"{len(images.split('train'))} labelled training image(s) in {len(learnt)} "
                "class(es). Put each class in a sub-folder, or save an array called labels."
            )
        for split, part in held_out.items():
            try:
                part.with_classes(learnt)
            except InputError as error:
                reason = textwrap.shorten(str(error), 300)  # It may list a thousand classes.
                raise InputError(
                    f"A linear probe cannot use the {split} split of {name}: {reason} "
                    "Name its classes as in training, or take it out."
                ) from None
        return cls(train, **held_out)


def _every_fifth(labels: np.ndarray) -> np.ndarray:
    chosen, rng = np.zeros(len(labels), bool), np.random.default_rng(0)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        chosen[members[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY]] = True
    return chosen


def with_splits(*parts: tuple[str, ImageSet]) -> ImageSet:
    """Join (split, images) parts into one set, numbering the classes as the first part does."""
    classes = list(dict.fromkeys(c for split, p in parts if split != "test" for c in p.classes))
    return concatenate([replace(p, splits=np.full(len(p), split)) for split, p in parts], classes)


def read_task(source: str, channels: int = 3) -> tuple[str, ImageSet]:
    """Read "PATH", or "TRAIN,TEST" with any number of training files, and name the set."""
    pieces = [source] if Path(source).expanduser().exists() else source.split(",")
    paths = [Path(piece.strip()).expanduser().resolve() for piece in pieces]
    if len(set(paths)) < len(paths):
        raise InputError(f"{source} names a file twice, so it would be tested on what it learnt.")
    sets = [read_images(path, channels=channels, dim=2) for path in paths]
    if len(sets) == 1:
        return paths[0].stem, sets[0]
    learnt = [key for part in sets[:-1] for key in part.fingerprints()]
    check_apart(learnt, sets[-1].fingerprints(), sets[-1].names, sides=f"sides of {source}")
    first, last = (re.split(r"[-_. ]", path.stem) for path in (paths[0], paths[-1]))
    name = "_".join(word for word in first if word in last)
    training = (("train", part) for part in sets[:-1])
    return name or paths[0].parent.name, with_splits(*training, ("test", sets[-1]))


def read_suite(root: Path, names: Sequence[str]) -> tuple[dict[str, ImageSet], list[str]]:
    """Return the sets that can be had, and why each of the others cannot.

    A set is the image folder `root/NAME` or the file `root/NAME.npz`. Without those, torchvision
    reads the ones that it knows from `root/torchvision`, and downloads them first.
    """
    if not root.is_dir():
        raise InputError(f"There is no folder {root}. Create it to hold the suite's data sets.")
    found, missing = {}, []
    for name in names:
        own = next((p for p in (root / name, root / f"{name}.npz") if p.exists()), None)
        if own is not None:
            found[name] = read_images(own, channels=3)
        elif name not in DATASETS:
            missing.append(f"{name}: put its images in {root / name}, a sub-folder for each class.")
        else:
            try:
                found[name] = read_images(root / "torchvision", dataset=name)
            except InputError as error:
                missing.append(f"{name}: {error}")
    return found, missing
