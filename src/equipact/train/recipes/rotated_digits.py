"""Rotated MNIST: the experiment of arXiv 1602.07576."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from equipact.data import ImageSet
from equipact.errors import InputError
from equipact.train.config import Share
from equipact.train.datasets import Subset, TensorSet
from equipact.train.recipe import Data
from equipact.train.recipes.classifier import (
    Classifier,
    ClassifierConfig,
    ModelName,
    labelled,
    rotated,
)


class RotatedDigitsConfig(ClassifierConfig):
    data: Path | None = None
    """Upright digits: an npz file with x_train, y_train, x_test, y_test. Else download MNIST."""
    model: ModelName = "steerable"
    samples: PositiveInt = 12_000
    """Train on at most this many samples: the first training digits."""
    validation_samples: NonNegativeInt = 0
    """Validate on this many of the digits that follow. With none, the last weights are kept."""
    test_samples: NonNegativeInt = 10_000
    """Test on at most this many samples: the first test digits."""
    label_smoothing: Share = 0.03
    epochs: PositiveInt | None = 13
    batch_size: PositiveInt = 64
    lr: PositiveFloat = 1e-2
    weight_decay: NonNegativeFloat = 0.05
    warmup: Share = 0.1


class RotatedDigits(Classifier[RotatedDigitsConfig]):
    """Classify MNIST digits, each rotated once by a random angle."""

    config_type = RotatedDigitsConfig
    model_defaults: ClassVar = {"steerable": {"dropout": 0.1}}

    @classmethod
    def extras(cls, settings: Mapping[str, Any]) -> tuple[str, ...]:
        return super().extras(settings) if settings.get("data") else ("vision",)

    @classmethod
    def prepare(cls, config: RotatedDigitsConfig) -> Data:
        images = config.read("mnist")
        images = labelled(images, config.data)
        if not (images.split("train") and images.split("test")):
            raise InputError(
                f"{config.data} needs training and test digits, such as the arrays x_train, "
                "y_train, x_test and y_test. For other images, use the recipe classify."
            )
        count = config.samples + config.validation_samples
        digits = _rotated_once(images.split("train"), count, [config.split_seed, 0])
        if config.validation_samples >= len(digits):
            raise InputError(
                f"Holding out {config.validation_samples:,} of {len(digits):,} digits leaves none "
                "to train on. Give fewer --validation-samples."
            )
        parts = np.split(np.arange(len(digits)), [len(digits) - config.validation_samples])
        train, validation = (Subset(digits, part) for part in parts)
        test = None
        if config.test_samples:
            test = _rotated_once(images.split("test"), config.test_samples, [config.split_seed, 1])
        return Data(train, validation or None, test, cls.metadata_of(images))


def _rotated_once(images: ImageSet, count: int, seed: list[int]) -> TensorSet:
    batch = images.batch(np.arange(min(count, len(images))))
    angles = np.random.default_rng(seed).uniform(0, 2 * np.pi, len(batch["image"]))
    return TensorSet({**batch, "image": rotated(batch["image"], torch.from_numpy(angles))})
