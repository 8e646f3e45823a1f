"""Classify the user's own images."""

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from equipact.data import ImageSet
from equipact.data.image_sources import origins
from equipact.errors import InputError
from equipact.train.config import Share, SplitConfig
from equipact.train.recipe import Data
from equipact.train.recipes.classifier import Classifier, ClassifierConfig, labelled
from equipact.train.splits import at_most, check_apart

LARGEST_DEFAULT_SIDE = 64


class ClassifyConfig(ClassifierConfig, SplitConfig):
    size: PositiveInt | None = None
    """The side to which images are scaled and cropped. By default their own, up to 64."""
    shift: Share = 0.125
    epochs: PositiveInt | None = 30
    lr: PositiveFloat = 1e-2
    weight_decay: NonNegativeFloat = 0.05
    warmup: Share = 0.1


class Classify(Classifier[ClassifyConfig]):
    """Classify a folder or an npz file of images, invariantly to rotations and reflections."""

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
        metadata = cls.metadata_of(train)
        # A competition's test folder has no labels: it is for `equipact predict`.
        test = images.split("test").labelled().with_classes(classes)
        validation = images.split("validation").labelled().with_classes(classes)
        rng = np.random.default_rng(config.split_seed)
        counts = np.bincount(train.labels)
        given = config.test and cls(config, metadata).read_dataset(config.test)
        if config.data and config.test and given:
            used = origins(train, config.data) | origins(validation, config.data)
            check_apart(used, origins(given, config.test))
        if not (given or test):
            train, test = _hold_out(train, counts * config.test_share, rng)
        if not validation:
            train, validation = _hold_out(train, counts * config.validation_share, rng)
        train = train.subset(at_most(np.arange(len(train)), config))
        return Data(train, validation or None, given or test or None, metadata)


def _hold_out(
    images: ImageSet, wanted: np.ndarray, rng: np.random.Generator
) -> tuple[ImageSet, ImageSet]:
    """Split off about `wanted[label]` images of each class, leaving at least one to train on."""
    held = np.zeros(len(images), dtype=bool)
    for label, count in enumerate(wanted):
        members = rng.permutation(np.flatnonzero(images.labels == label))
        held[members[1:][: max(1, round(count)) if count else 0]] = True
    return images.subset(~held), images.subset(held)
