"""Learn an image encoder without labels: SimCLR, EquiMod, and STAR (arXiv 2510.27222)."""

import copy
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, cast

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from equipact.data import ImageSet, read_images
from equipact.data.image_set import UNLABELLED
from equipact.errors import InputError
from equipact.ssl.augment.views import Augment
from equipact.ssl.evaluation.classifiers import NEIGHBOURS, neighbour_accuracy
from equipact.ssl.model.backbones import RESNETS, build_encoder
from equipact.ssl.model.heads import Method
from equipact.ssl.model.learner import Learner, TrainedEncoder
from equipact.ssl.model.losses import TEMPERATURE, spread
from equipact.train.config import Config, Precision, Share
from equipact.train.metrics import Means
from equipact.train.recipe import Batch, Data, Dataset, Metrics, Recipe

FEWEST_IMAGES = 8
HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 1000
COLLAPSED_SPREAD = 0.1
_PAPER = {"optimizer": "sgd", "lr": 0.03, "batch_size": 256, "weight_decay": 5e-4, "warmup": 0}


class StarConfig(Config):
    factory_fields: ClassVar = ("encoder",)

    data: Path
    """A folder of images or an npz file; with --dataset, torchvision's root. No labels needed."""
    dataset: str | None = None
    """A torchvision data set, such as stl10 or cifar10."""
    method: Method = "star-mmoe"
    """The head and the losses."""
    encoder: str = "small"
    """small, resnet18, resnet50, timm:NAME, group:D(4), or file.py:factory."""
    width: PositiveInt | None = None
    """Channels in the first layer of the small encoder (32) or of a group encoder (16)."""
    experts: PositiveInt = 8
    """Experts of star-mmoe."""
    size: int | None = Field(None, ge=8)
    """Side of a view. By default the images' own, up to 32 for small and group encoders, or 224."""
    source_size: int | None = Field(None, ge=8)
    """Side of the square that views are cut from. By default the images' own, up to twice size."""
    temperature: PositiveFloat = TEMPERATURE
    """Temperature of both losses."""
    equivariant_weight: NonNegativeFloat = 1.0
    """Weight of the equivariant loss: the paper's lambda."""
    samples: int | None = Field(None, ge=2)
    epochs: PositiveInt | None = 20
    batch_size: int = Field(128, ge=2)
    lr: PositiveFloat = 5e-3
    weight_decay: NonNegativeFloat = 0.05
    warmup: Share = 0.05
    precision: Precision = "auto"


class Star(Recipe[StarConfig]):
    """Learn an image encoder without labels, by SimCLR, EquiMod or STAR."""

    config_type = StarConfig
    monitor = "loss"
    drop_last = True
    presets: ClassVar = {
        "stl10": {**_PAPER, "encoder": "resnet18", "size": 96, "experts": 16, "epochs": 200},
        "imagenet100": {
            **{**_PAPER, "encoder": "resnet50", "size": 224, "source_size": 256},
            **{"experts": 8, "epochs": 500},
        },
    }

    @classmethod
    def defaults(cls, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """AdamW's weight decay would be far too strong for SGD."""
        is_sgd = str(settings.get("optimizer")).casefold() == "sgd"
        return {key: _PAPER[key] for key in ("lr", "weight_decay")} if is_sgd else {}

    @classmethod
    def extras(cls, settings: Mapping[str, Any]) -> tuple[str, ...]:
        is_resnet = str(settings.get("encoder")).casefold() in RESNETS
        return ("vision",) if is_resnet or settings.get("dataset") else ()

    @classmethod
    def prepare(cls, config: StarConfig) -> Data:
        if config.batch_size < 2 * config.processes * config.nodes:
            raise InputError("batch_size must give each process at least 2 images.")
        images = read_images(config.data, channels=3, dataset=config.dataset)
        side = max(8, min(images.shape[1:]))
        is_small = config.encoder.casefold().partition(":")[0] in ("small", "group")
        size = config.size or min(side, 32 if is_small else 224)
        source_size = config.source_size or min(side, 2 * size)
        train, validation, test = _split(images.resized(source_size), config)
        metadata = {"size": size, "source_size": source_size, "units": {"knn": "%"}}
        return Data(train, validation, test, metadata)

    def build_model(self) -> nn.Module:
        config, side = self.config, self.metadata["source_size"]
        encoder = build_encoder(config.encoder, width=config.width)
        if config.encoder.casefold() in RESNETS:
            encoder.to(memory_format=torch.channels_last)
        learner = Learner(
            encoder,
            Augment(self.metadata["size"]),
            config.method,
            experts=config.experts,
            temperature=config.temperature,
            equivariant_weight=config.equivariant_weight,
            source=(3, side, side),
        )
        return TrainedEncoder(learner)

    def loss(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        losses: dict[str, Tensor] = cast(TrainedEncoder, model).learner(batch["image"])
        return losses

    def measure(self, model: nn.Module, batches: Iterable[Batch]) -> Metrics:
        learner = cast(TrainedEncoder, model).learner
        # Running statistics lag early in a run, which looks like collapse. A copy uses the batch's.
        judge = copy.deepcopy(learner).train()
        judge.gather = False
        means, features, labels = Means(), [], []
        for batch in batches:
            images, known = learner.augment.original(batch["image"]), batch["label"] != UNLABELLED
            if len(images) > 1:
                embeddings = judge.head(judge.features(images))
                tasks = [z for z in embeddings[:2] if z is not None]
                terms = judge(batch["image"]) | {"spread": torch.stack([*map(spread, tasks)]).min()}
                means.add(**{name: value.expand(len(images)) for name, value in terms.items()})
            if known.any():
                features.append(learner.features(images[known]))
                labels.append(batch["label"][known])
        metrics = means.result()
        if not metrics:
            raise InputError("A contrastive loss needs at least 2 held-out images.")
        # With one class, such as a folder `val/images`, every neighbour would be right.
        if sum(map(len, labels)) > NEIGHBOURS and len(torch.cat(labels).unique()) > 1:
            metrics["knn"] = neighbour_accuracy(torch.cat(features), torch.cat(labels))
        if metrics["spread"] < COLLAPSED_SPREAD:
            logging.getLogger(__name__).warning(
                "The embeddings have collapsed: their spread is %.2g, where a healthy run nears 1. "
                "Check that the images differ, and lower --lr or --weight-decay.",
                metrics["spread"],
            )
        return metrics

    def read_dataset(self, path: Path) -> Dataset:
        return read_images(path, size=self.metadata["source_size"], channels=3)

    def predict(self, model: nn.Module, source: Path, out: Path) -> int:
        raise InputError("This run is an encoder. To write its features, use: equipact embed")


def _split(images: ImageSet, config: StarConfig) -> tuple[ImageSet, ImageSet, ImageSet]:
    """Keep the data's own validation and test sets, and hold out those that it lacks."""
    pool = images.split("train")
    if len(pool) < FEWEST_IMAGES:
        raise InputError(
            f"{config.data} has {len(pool)} readable training image(s), and at least "
            f"{FEWEST_IMAGES} are needed. A useful encoder takes thousands."
        )
    rng = np.random.default_rng(config.split_seed)
    order = rng.permutation(len(pool))
    count = min(MOST_HELD_OUT, max(2, round(HELD_OUT_SHARE * len(pool))))
    # Labelled images are held out first, so that a few labels are enough to track accuracy.
    order = order[np.argsort(pool.labels[order] == UNLABELLED, kind="stable")]
    held_out = []
    for name in ("validation", "test"):
        own = images.split(name)
        if len(own) < 2:
            own, order = pool.subset(order[:count]), order[count:]
        # Shuffled, or a batch's negatives would all be of one class.
        held_out.append(own.subset(rng.permutation(len(own))))
    validation, test = held_out
    return pool.subset(np.sort(rng.permutation(order)[: config.samples])), validation, test
