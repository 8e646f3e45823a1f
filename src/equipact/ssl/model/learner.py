"""An encoder with its augmentation, projection head, predictor and losses."""

from contextlib import nullcontext

import torch
from torch import Tensor, nn

from equipact.errors import InputError
from equipact.ssl.augment.views import Augment
from equipact.ssl.model import distributed
from equipact.ssl.model.encoders import Encoder, feature_width, pooled
from equipact.ssl.model.heads import Head, Predictor
from equipact.ssl.model.losses import TEMPERATURE, info_nce


class Learner(nn.Module):
    """Trains any encoder without labels. Called on (B, C, H, W) images, it gives their losses.

    `loss = invariant + equivariant_weight * equivariant`. The first pairs two views' invariant
    embeddings. The second pairs the views' equivariant embeddings with their predictions from the
    original's. Batch norm runs on each view alone. With `gather`, processes in training mode share
    their negatives and batch norm, so `DistributedDataParallel` around this is all that they need.

    `encoder` maps images in [0, 1] to (B, d), or to a map, which is averaged. `source` is the
    (channels, height, width) of the images, by default 3 channels at the size of a view.

    >>> from equipact.ssl import SmallEncoder
    >>> learner = Learner(SmallEncoder(8), Augment(16), "star-mmoe", experts=4)
    >>> list(learner(torch.rand(6, 3, 16, 16)))
    ['loss', 'invariant', 'equivariant']
    """

    parameter_mean: Tensor
    parameter_deviation: Tensor

    def __init__(
        self,
        encoder: nn.Module,
        augment: Augment,
        method: str = "star-mmoe",
        *,
        experts: int = 8,
        temperature: float = TEMPERATURE,
        equivariant_weight: float = 1.0,
        source: tuple[int, int, int] | None = None,
        gather: bool = True,
    ) -> None:
        super().__init__()
        self.encoder, self.augment = encoder, augment
        self.method, self.gather = method, gather
        self.temperature, self.equivariant_weight = temperature, equivariant_weight
        self.source = tuple(source or (3, augment.size, augment.size))
        features = feature_width(encoder, self.source[0], augment.size)
        self.head = Head(method, features, experts=experts)
        residual = method != "equimod-published"
        self.predictor = (
            None
            if method == "simclr"
            else Predictor(parameters=len(augment.names), residual=residual)
        )
        mean, deviation = augment.statistics(*self.source[1:])
        self.register_buffer("parameter_mean", mean)
        self.register_buffer("parameter_deviation", deviation)

    def features(self, images: Tensor) -> Tensor:
        """Return the encoder's (B, d) features of images, at the size that they have."""
        return pooled(self.encoder(images))

    def forward(self, images: Tensor, parameters: Tensor | None = None) -> dict[str, Tensor]:
        """`parameters`, (2, B, columns) and raw, replaces the random draw of the two views."""
        if images.shape[1:] != self.source:
            raise InputError(
                f"This Learner z-scores its crops for batches of {self.source} images, got shape "
                f"{tuple(images.shape)}. Give source=(channels, height, width) when you build it. "
                "For the encoder's output, call .features(images)."
            )
        if parameters is None:
            parameters = self._draw(images)
        views = [self.augment.replay(images, drawn) for drawn in parameters]
        with distributed.synchronised_batch_norm() if self._is_distributed else nullcontext():
            first, second = (self.head(self.features(view)) for view in views)
            invariant = self._contrast(first.invariant, second.invariant)
            if self.predictor is None:
                return {"loss": invariant, "invariant": invariant}
            original = self.head(self.features(self.augment.original(images))).equivariant
            scores = (parameters.to(images) - self.parameter_mean) / self.parameter_deviation
            predicted = torch.cat([self.predictor(original, score) for score in scores])
        equivariant = self._contrast(torch.cat([first.equivariant, second.equivariant]), predicted)
        loss = invariant + self.equivariant_weight * equivariant
        return {"loss": loss, "invariant": invariant, "equivariant": equivariant}

    def _contrast(self, first: Tensor, second: Tensor) -> Tensor:
        return info_nce(first, second, self.temperature, gather=self._is_distributed)

    @property
    def _is_distributed(self) -> bool:
        return self.gather and self.training and distributed.processes() > 1

    def _draw(self, images: Tensor) -> Tensor:
        own, total = slice(None), len(images)
        if self._is_distributed:
            own, total = distributed.own_rows(total, images.device)
        drawn = self.augment.sample(2 * total, *self.source[1:]).to(images.device)
        if self._is_distributed:
            # The first process draws for all, so that the views do not depend on their number.
            torch.distributed.broadcast(drawn, 0)
        return drawn.view(2, total, -1)[:, own]


class TrainedEncoder(nn.Module):
    """What `eq.load` returns: (B, C, H, W) images, as they are read, to (B, d) features.

    It was trained on sides of `.size`. `.learner` also holds the head and the predictor.
    """

    def __init__(self, learner: Learner) -> None:
        super().__init__()
        self.learner = learner
        self.size = learner.augment.size

    def forward(self, images: Tensor) -> Tensor:
        return self.learner.features(images)


def channels_of(encoder: nn.Module) -> int:
    """Return how many channels an encoder's images have: 3, unless it says otherwise."""
    if isinstance(encoder, TrainedEncoder):
        encoder = encoder.learner
    if isinstance(encoder, Learner):
        return encoder.source[0]
    return encoder.channels if isinstance(encoder, Encoder) else 3
