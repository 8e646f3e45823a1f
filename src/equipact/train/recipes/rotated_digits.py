"""Rotated MNIST: the experiment of arXiv 1602.07576."""

from collections.abc import Mapping
from typing import Any, ClassVar, get_args

import numpy as np
import torch

from equipact.data import ImageSet
from equipact.errors import InputError
from equipact.train.configs.images import ModelName, RotatedDigitsConfig
from equipact.train.datasets import Subset, TensorSet
from equipact.train.recipe import Data
from equipact.train.recipes.classifier import Classifier, labelled, open_data
from equipact.train.recipes.image_augmentation import rotated

_UNAUGMENTED = {"epochs": 13, "optimizer": "adamw", "lr": 1e-2, "rotate": False}


class RotatedDigits(Classifier[RotatedDigitsConfig]):
    config_type = RotatedDigitsConfig
    # The config's own default of distort is what a stored run without that setting gets.
    model_defaults: ClassVar = {
        **dict.fromkeys(get_args(ModelName), _UNAUGMENTED),
        "steerable": {**_UNAUGMENTED, "dropout": 0.1},
        "strided": {"dropout": 0.1, "distort": 0.08},
    }

    @classmethod
    def extras(cls, settings: Mapping[str, Any]) -> tuple[str, ...]:
        return super().extras(settings) if settings.get("data") else ("vision",)

    @classmethod
    def prepare(cls, config: RotatedDigitsConfig) -> Data:
        images = open_data(config, "mnist")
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
