"""Classify the user's own images."""

import numpy as np

from equipact.data import ImageSet
from equipact.data.overlap import check_apart
from equipact.errors import InputError
from equipact.train.configs.images import ClassifyConfig
from equipact.train.recipe import Data
from equipact.train.recipes.classifier import Classifier, labelled, open_data
from equipact.train.splits import at_most

LARGEST_DEFAULT_SIDE = 64


class Classify(Classifier[ClassifyConfig]):
    config_type = ClassifyConfig

    @classmethod
    def prepare(cls, config: ClassifyConfig) -> Data:
        images = open_data(config)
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
        given = cls(config, metadata).read_dataset(config.test) if config.test else None
        if given:
            used = train.fingerprints() + validation.fingerprints()
            check_apart(used, given.fingerprints(), given.names, refuse=not config.legacy_reader)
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
