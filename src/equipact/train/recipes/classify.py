"""Classify the user's own images."""

from pathlib import Path

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from equipact.data import ImageSet, read_images
from equipact.errors import InputError
from equipact.train.recipe import Data
from equipact.train.recipes.classifier import Classifier, ClassifierConfig, labelled

LARGEST_DEFAULT_SIDE = 64


class ClassifyConfig(ClassifierConfig):
    test_data: Path | None = None
    """A second folder or npz file, for the test."""
    size: PositiveInt | None = None
    """The side to which images are scaled and cropped. By default their own, up to 64."""
    validation_share: float = Field(0.1, ge=0, lt=1)
    """The share of each class that is held out for validation, if the data has no such split."""
    test_share: float = Field(0.1, ge=0, lt=1)
    """Likewise for the test."""
    shift: float = Field(0.125, ge=0, lt=1)
    epochs: PositiveInt | None = 30
    lr: PositiveFloat = 1e-2
    weight_decay: NonNegativeFloat = 0.05
    warmup: NonNegativeFloat = 0.1


class Classify(Classifier[ClassifyConfig]):
    """Classify a folder or an npz file of images, with answers that no flip or turn changes."""

    config_type = ClassifyConfig

    @classmethod
    def prepare(cls, config: ClassifyConfig) -> Data:
        images = config.read()
        if config.size or max(images.shape[1:]) > LARGEST_DEFAULT_SIDE:
            images = images.resized(config.size or min(LARGEST_DEFAULT_SIDE, *images.shape[1:]))
        source = config.data or config.dataset
        train = labelled(images.split("train"), f"The training split of {source}")
        classes = [train.classes[label] for label in np.unique(train.labels)]
        if len(classes) < 2:
            raise InputError(
                f"{source} has one class, {classes[0]!r}. Give the folder whose sub-folders are "
                "the classes."
            )
        train = train.with_classes(classes)
        test = images.split("test")
        if config.test_data is not None:
            test = read_images(config.test_data, size=images.shape[1:], channels=images.shape[0])
            test = labelled(test.split("test") or test, config.test_data)
        # A competition's test folder has no labels: it is for `equipact predict`.
        test = test.labelled().with_classes(classes)
        validation = images.split("validation").labelled().with_classes(classes)
        rng = np.random.default_rng(config.split_seed)
        counts = np.bincount(train.labels)
        if not test:
            train, test = _hold_out(train, counts * config.test_share, rng)
        if not validation:
            train, validation = _hold_out(train, counts * config.validation_share, rng)
        return Data(train, validation or None, test or None, cls.metadata_of(train))


def _hold_out(
    images: ImageSet, wanted: np.ndarray, rng: np.random.Generator
) -> tuple[ImageSet, ImageSet]:
    """Split off about `wanted[label]` images of each class, leaving at least one to train on."""
    held = np.zeros(len(images), dtype=bool)
    for label, count in enumerate(wanted):
        members = rng.permutation(np.flatnonzero(images.labels == label))
        held[members[1:][: max(1, round(count)) if count else 0]] = True
    return images.subset(~held), images.subset(held)
