"""What the image classifiers share: networks, metrics and predictions."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from equipact.data import ImageSet
from equipact.data.channel_statistics import ChannelStatistics
from equipact.data.image_sources import open_images
from equipact.data.paths import Sources, paths_of
from equipact.data.predictions import write_table
from equipact.errors import InputError
from equipact.groups import C, Element, Group
from equipact.groups.closure import close, fingerprint
from equipact.groups.element import matrix_of
from equipact.laws import image
from equipact.models.image import (
    P4CNN,
    Z2CNN,
    GroupResNet,
    SteerableCNN,
    SteerableResNet,
    StridedCNN,
)
from equipact.nn.image import Sequential
from equipact.nn.image.standardise import Standardise
from equipact.train.batches import InOrder, device_of
from equipact.train.configs.images import ClassifierConfig
from equipact.train.metrics import Means, by_class, confusion_matrix
from equipact.train.recipe import Batch, Metrics, Recipe
from equipact.train.recipes.image_augmentation import augmented
from equipact.train.recipes.spacing import check_spacing
from equipact.utils.equivariance_error import equivariance_error
from equipact.utils.notices import Notices, notify

CALIBRATION_BINS = 15


_RESNETS = {"resnet": GroupResNet, "steerable-resnet": SteerableResNet}
_SMALL: dict[str, type[SteerableCNN | StridedCNN | P4CNN]] = {
    "strided": StridedCNN,
    "steerable": SteerableCNN,
    "p4cnn": P4CNN,
    "z2cnn": Z2CNN,
}


ConfigT = TypeVar("ConfigT", bound=ClassifierConfig)


class Classifier(Recipe[ConfigT]):
    """Images or volumes, as they are read, to logits.

    The metadata holds "classes" and the images' "shape". Where they are no photographs it also has
    the statistics of their "channels", and for volumes the "group".
    """

    monitor = "error"
    drop_last = True

    @classmethod
    def extras(cls, settings: Mapping[str, Any]) -> tuple[str, ...]:
        return ("vision",) if settings.get("dataset") else ()

    @staticmethod
    def metadata_of(images: ImageSet) -> dict[str, Any]:
        return {"classes": list(images.classes), "shape": list(images.shape)}

    def build_model(self) -> nn.Module:
        network = self._network()
        if (own := ChannelStatistics.from_metadata(self.metadata)) is None:
            return network
        return Sequential(Standardise(network.group, own.mean, own.deviation), *network)

    def _network(self) -> Sequential:
        config = self.config
        given = {
            "group": self.metadata.get("group", config.group),
            "width": config.width,
            "dropout": config.dropout,
        }
        options: dict[str, Any] = {key: value for key, value in given.items() if value}
        options.update(in_channels=self.metadata["shape"][0], classes=len(self.metadata["classes"]))
        if config.model in _RESNETS:
            return _RESNETS[config.model](depth=config.depth or 8, **options)
        if len(self.metadata["shape"]) > 3:
            raise InputError(f"The model {config.model} takes no volumes. Use --model resnet.")
        network = _SMALL[config.model]
        if min(size := self.metadata["shape"][1:]) < network.least_side:
            raise InputError(
                f"The model {config.model} takes images from {network.least_side} pixels up, and "
                f"these are {size[0]}x{size[1]}. Use larger images, or --model resnet."
            )
        return network(**options)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        logits = model(augmented(batch["image"], self.config))
        return F.cross_entropy(logits, batch["label"], label_smoothing=self.config.label_smoothing)

    def calibrate(self, model: nn.Module, batches: Iterable[Batch]) -> None:
        """Recompute the batch-norm statistics: their running averages lag behind the weights."""
        update_bn((augmented(batch["image"], self.config) for batch in batches), model)

    def measure(self, model: nn.Module, batches: Iterable[Batch]) -> Metrics:
        pairs = [(model(batch["image"]).cpu(), batch["label"].cpu()) for batch in batches]
        return scores(*(torch.cat(part) for part in zip(*pairs, strict=True)))

    def evaluate(self, model: nn.Module, batches: Iterable[Batch]) -> Metrics:
        """Add the worst relative change of logits, the share of changed classes, and class results.

        The images are transformed by each generator of the subgroup that preserves the grid. A
        network with none gets a 90° rotation, for comparison.
        """
        elements = _generators(cast(Any, model).contract.group)
        means, defects, logits, labels = Means(), [], [], []
        for batch in batches:
            still = model(batch["image"])
            moved = torch.stack([model(image.transform(g, batch["image"])) for g in elements])
            size = torch.maximum(moved.norm(dim=2), still.norm(dim=1)).clamp(min=1e-30)
            defects.append(equivariance_error(moved, still, size, dim=2).max())
            means.add(changed=(moved.argmax(2) != still.argmax(1)).any(0))
            logits.append(still.cpu())
            labels.append(batch["label"].cpu())
        defect = torch.stack(defects).max().item()
        found, true, classes = torch.cat(logits), torch.cat(labels), self.metadata["classes"]
        each = by_class(classes, confusion_matrix(true, found.argmax(1), len(classes)), "images")
        return {**scores(found, true), "defect": defect, **means.result(), **each}

    def audit_example(self, batch: Batch) -> Any:
        return batch["image"]

    def read_dataset(self, path: Sources) -> ImageSet:
        images = self._read(path)
        return labelled(images.split("test") or images, paths_of(path)).with_classes(
            self.metadata["classes"]
        )

    def predict(self, model: nn.Module, source: Sources, out: Path) -> int:
        images, classes = self._read(source), self.metadata["classes"]
        names = iter(images.names)

        def records(batch: Batch) -> list[dict[str, Any]]:
            return [
                {"image": next(names), "class": classes[row.argmax()], "confidence": row.max()}
                | {f"p_{name}": p for name, p in zip(classes, row, strict=True)}
                for row in model(batch["image"]).softmax(1).cpu().numpy()
            ]

        write_table(out, map(records, InOrder(images, self.config, device_of(model), "Predicting")))
        return len(images)

    def _read(self, path: Sources) -> ImageSet:
        channels, *size = self.metadata["shape"]
        images = open_images(path, None, channels, len(size), legacy=self.config.legacy_reader)
        notices = Notices()
        for spacing in images.spacings:
            check_spacing(self.metadata, spacing, paths_of(path), notices)
        own = ChannelStatistics.from_metadata(self.metadata)
        return own.check_some(images.resized(size)) if own else images.resized(size)


def _generators(group: Group) -> list[Element]:
    """Return elements that generate the group's part on the grid, or else a quarter turn."""
    chosen: list[Element] = []
    reached = {fingerprint(matrix_of(group.elements()[0]))}
    for g in group.elements():
        if g.on_grid and fingerprint(matrix_of(g)) not in reached:
            chosen.append(g)
            reached = set(map(fingerprint, close(np.stack([matrix_of(h) for h in chosen]))))
    return chosen or [C(4, "z" if group.dim == 3 else None).elements()[1]]


def open_data(
    config: ClassifierConfig, dataset: str | None = None, dim: int | None = None
) -> ImageSet:
    """Open the data, or without any, the given torchvision set in torch's cache."""
    if config.data is not None:
        return open_images(config.data, config.dataset, None, dim, legacy=config.legacy_reader)
    if not (name := config.dataset or dataset):
        raise InputError(f"--data is required. {config.describe('data')}")
    return open_images(Path(torch.hub.get_dir()) / "datasets", name, None)


def scores(logits: Tensor, labels: Tensor) -> Metrics:
    """Return the error rate, the negative log-likelihood and the expected calibration error.

    ECE = sum over equal bins of confidence of (the bin's share) |accuracy - mean confidence|.
    """
    logits = logits.double()
    confidence, guess = logits.softmax(1).max(1)
    correct = (guess == labels).double()
    bins = (confidence.nan_to_num() * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    gaps = torch.bincount(bins, correct - confidence)
    return {
        "error": (1 - correct).mean().item() if logits.isfinite().all() else math.nan,
        "nll": F.cross_entropy(logits, labels).item(),
        "ece": gaps.abs().sum().item() / len(labels),
    }


def labelled(images: ImageSet, source: object) -> ImageSet:
    """Return the images that have a class. Say so if some have none, and refuse if none has."""
    found = images.labelled()
    if not found:
        raise InputError(
            f"{source} has no labelled images. Put each class in a sub-folder of its name, or in "
            "an npz file, give `labels` beside `images`."
        )
    if len(found) < len(images):
        first = images.names[images.labels < 0][0]
        notify(f"Skipped: {len(images) - len(found)} without a class, such as {first}.")
    return found
