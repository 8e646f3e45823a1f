"""Classify the user's own images or volumes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from equipact.data import ImageSet
from equipact.data.channel_statistics import ChannelStatistics
from equipact.data.overlap import check_apart
from equipact.data.paths import paths_of
from equipact.errors import InputError
from equipact.groups import parse_group
from equipact.nn.image.fields import planar_group
from equipact.symmetrize import GroupAverage
from equipact.train.configs.images import ClassifyConfig
from equipact.train.recipe import Batch, Data
from equipact.train.recipes.classifier import Classifier, labelled, open_data
from equipact.train.recipes.image_augmentation import randomly_posed
from equipact.train.recipes.pretrained import averaged_classifier, encoder_of, load_pretrained
from equipact.train.recipes.spacing import choose_group, spacing_metadata
from equipact.train.splits import at_most

LARGEST_DEFAULT_SIDE = {2: 64, 3: 32}  # by the number of spatial axes
PRETRAINED_SIDE = 224


class Classify(Classifier[ClassifyConfig]):
    config_type = ClassifyConfig

    @classmethod
    def defaults(cls, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """The usual rate would wipe out what a backbone has learnt."""
        if not settings.get("backbone"):
            return {}
        return {"epochs": 10} | ({} if settings.get("freeze") else {"lr": 5e-4})

    @classmethod
    def extras(cls, settings: Mapping[str, Any]) -> tuple[str, ...]:
        return ("vision",) if settings.get("backbone") else super().extras(settings)

    @classmethod
    def prepare(cls, config: ClassifyConfig) -> Data:
        of_volumes = config.group and parse_group(config.group).dim == 3
        images = open_data(config, dim=config.dim or (3 if of_volumes else None))
        dim = len(images.shape) - 1
        if config.backbone and dim == 3:
            raise InputError("A pretrained backbone takes images, not volumes. Leave it out.")
        largest = PRETRAINED_SIDE if config.backbone else LARGEST_DEFAULT_SIDE[dim]
        sides = images.shape[1:]
        if dim == 3 and (config.size or max(sides) > largest):
            # The central cube of a scan with few slices would be a sliver of it.
            share = (config.size or largest) / max(sides)
            images = images.resized(tuple(max(round(share * side), 1) for side in sides))
        elif config.size or max(sides) > largest:
            images = images.resized(config.size or min(largest, *sides))
        source = config.data or config.dataset
        train = labelled(images.split("train"), f"The training split of {source}")
        classes = [train.classes[label] for label in np.unique(train.labels)]
        if len(classes) < 2:
            raise InputError(
                f"{source} has one class, {classes[0]!r}. Give the folder whose sub-folders are "
                "the classes."
            )
        train = train.with_classes(classes)
        metadata = cls.metadata_of(train) | spacing_metadata(dim, images.spacings)
        if dim == 3 or config.spacing or images.spacings:
            metadata["group"] = str(
                choose_group(config.group, dim, config.spacing, images.spacings)
            )
        # A competition's test folder has no labels: it is for `equipact predict`.
        test = images.split("test").labelled().with_classes(classes)
        validation = images.split("validation").labelled().with_classes(classes)
        rng = np.random.default_rng(config.split_seed)
        counts = np.bincount(train.labels)
        given = cls(config, metadata).read_dataset(config.test) if config.test else None
        if given:
            used = train.fingerprints() + validation.fingerprints()
            folders = paths_of(config.test or ())
            is_folder = len(folders) == 1 and folders[0].is_dir()
            names = [str(folders[0] / name) if is_folder else name for name in given.names]
            check_apart(used, given.fingerprints(), names, refuse=not config.legacy_reader)
        if not (given or test):
            train, test = _hold_out(train, counts * config.test_share, rng)
        if not validation:
            train, validation = _hold_out(train, counts * config.validation_share, rng)
        train = train.subset(at_most(np.arange(len(train)), config))
        if own := ChannelStatistics.unless_photos(train):
            metadata |= own.to_metadata()
        return Data(train, validation or None, given or test or None, metadata)

    def build_model(self) -> nn.Module:
        if not (name := self.config.backbone):
            return super().build_model()
        facts, own = self.metadata, ChannelStatistics.from_metadata(self.metadata)
        group = planar_group(facts.get("group") or self.config.group or "D(4)")
        return averaged_classifier(name, group, facts["shape"], len(facts["classes"]), own)

    def initialise(self, model: nn.Module) -> None:
        if self.config.backbone:
            load_pretrained(model, self.config.backbone, self.config.weights)
            encoder_of(model).requires_grad_(not self.config.freeze)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """A backbone learns from one random pose of each image, at 1 / |G| of the cost."""
        if not isinstance(model, GroupAverage):
            return super().loss(model, batch)
        encoder_of(model).train(not self.config.freeze)
        posed = randomly_posed(model.elements, batch["image"])[0]
        return super().loss(model.get_submodule("model"), {**batch, "image": posed})

    def calibrate(self, model: nn.Module, batches: Iterable[Batch]) -> None:
        if not isinstance(model, GroupAverage):
            super().calibrate(model, batches)
        elif not self.config.freeze:
            posed = ({"image": randomly_posed(model.elements, b["image"])[0]} for b in batches)
            super().calibrate(encoder_of(model), posed)


def _hold_out(
    images: ImageSet, wanted: np.ndarray, rng: np.random.Generator
) -> tuple[ImageSet, ImageSet]:
    """Split off about `wanted[label]` images of each class, leaving at least one to train on."""
    held = np.zeros(len(images), dtype=bool)
    for label, count in enumerate(wanted):
        members = rng.permutation(np.flatnonzero(images.labels == label))
        held[members[1:][: max(1, round(count)) if count else 0]] = True
    return images.subset(~held), images.subset(held)
