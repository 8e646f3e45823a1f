"""Learn an image encoder without labels: SimCLR, EquiMod, and STAR (arXiv 2510.27222)."""

import copy
import logging
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from equipact.data import ImageSet
from equipact.data.channel_statistics import ChannelStatistics
from equipact.data.image_set import UNLABELLED
from equipact.data.image_sources import open_images
from equipact.data.paths import Sources
from equipact.errors import InputError
from equipact.ssl.augment.views import Augment
from equipact.ssl.evaluation.classifiers import NEIGHBOURS, neighbour_accuracy
from equipact.ssl.model.backbones import RESNETS, build_encoder
from equipact.ssl.model.learner import Learner, TrainedEncoder
from equipact.ssl.model.losses import spread
from equipact.train.configs.images import STAR_PAPER, StarConfig
from equipact.train.metrics import Means
from equipact.train.recipe import Batch, Data, Dataset, Metrics, Recipe
from equipact.utils.notices import notify

FEWEST_IMAGES = 8
HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 1000
COLLAPSED_SPREAD = 0.1


class Star(Recipe[StarConfig]):
    config_type = StarConfig
    monitor = "loss"
    drop_last = True

    @classmethod
    def defaults(cls, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """AdamW's weight decay would be far too strong for SGD."""
        is_sgd = str(settings.get("optimizer")).casefold() == "sgd"
        return {key: STAR_PAPER[key] for key in ("lr", "weight_decay")} if is_sgd else {}

    @classmethod
    def extras(cls, settings: Mapping[str, Any]) -> tuple[str, ...]:
        is_resnet = str(settings.get("encoder")).casefold() in RESNETS
        return ("vision",) if is_resnet or settings.get("dataset") else ()

    @classmethod
    def prepare(cls, config: StarConfig) -> Data:
        if config.batch_size < 2 * config.processes * config.nodes:
            raise InputError("batch_size must give each process at least 2 images.")
        channels = 3 if config.legacy_reader else None
        images = open_images(config.data, config.dataset, channels, legacy=config.legacy_reader)
        if len(images.shape) > 3:
            raise InputError(f"{config.data} holds volumes, and star takes images. Give slices.")
        if images.shape[0] == 1:
            images = images.resized(channels=3)
        if images.shape[0] != 3 and any(config.strengths[3:]):
            notify("Bands have no hue, so the last of --strengths is taken as 0.")
        side = max(8, min(images.shape[1:]))
        is_small = config.encoder.casefold().partition(":")[0] in ("small", "group")
        size = config.size or min(side, 32 if is_small else 224)
        source_size = config.source_size or min(side, 2 * size)
        train, validation, test = _split(images.resized(source_size), config)
        metadata = {"size": size, "source_size": source_size, "units": {"knn": "%"}}
        if own := ChannelStatistics.unless_photos(train):
            metadata |= own.to_metadata()
        return Data(train, validation, test, metadata)

    def build_model(self) -> nn.Module:
        config, side = self.config, self.metadata["source_size"]
        own = ChannelStatistics.from_metadata(self.metadata)
        scaling: dict[str, Any] = {"mean": own.mean, "deviation": own.deviation} if own else {}
        encoder = build_encoder(
            config.encoder, width=config.width, channels=self._channels, **scaling
        )
        if config.encoder.casefold() in RESNETS:
            encoder.to(memory_format=torch.channels_last)
        learner = Learner(
            encoder,
            self._augment(),
            config.method,
            experts=config.experts,
            temperature=config.temperature,
            equivariant_weight=config.equivariant_weight,
            source=(self._channels, side, side),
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

    def read_dataset(self, path: Sources) -> Dataset:
        images = open_images(path, None, self._channels, 2, legacy=self.config.legacy_reader)
        return images.resized(self.metadata["source_size"])

    @property
    def _channels(self) -> int:
        own = ChannelStatistics.from_metadata(self.metadata)
        return len(own.mean) if own else 3

    def _augment(self) -> Augment:
        """Bands other than colours are told apart by their ratios, which stay unless asked."""
        config = self.config
        options = config.model_dump(include={"flip", "vertical_flip", "turn", "jitter", "blur"})
        options |= {"strengths": config.strengths} if config.strengths else {}
        if self._channels != 3:
            options |= {"strengths": (*(config.strengths or (0.4, 0.4, 0))[:3], 0), "grey": 0}
        options |= {} if config.grey is None else {"grey": config.grey}
        return Augment(self.metadata["size"], area=(config.least_area, 1.0), **options)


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
