"""The mean, deviation and range of each channel of a data set."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from equipact.data.image_set import ImageSet
from equipact.data.images import is_photo
from equipact.utils.notices import Notices

# Another bit depth or unit scales values by 255 or more. Images of one kind differ far less.
_OTHER_SCALE = 30
# Photographs deviate by 0.2 to 0.3. Far below that, batch norm's epsilon swamps the signal.
_LEAST_PHOTO_DEVIATION = 0.05
_IMAGES_SAMPLED, _IMAGES_CHECKED = 256, 16


@dataclass(frozen=True)
class ChannelStatistics:
    """One number for each channel. A constant channel's deviation is 1."""

    mean: list[float]
    deviation: list[float]
    low: list[float]
    high: list[float]

    @classmethod
    def of(cls, images: Iterable[Tensor]) -> Self:
        """Pool the pixels of (C, ...) images."""
        rows = []
        for image in images:
            pixels = image.flatten(1)
            moments = (*torch.var_mean(pixels, 1, correction=0), *pixels.aminmax(dim=1))
            rows.append(torch.stack([torch.full_like(moments[0], pixels.shape[1]), *moments]))
        counts, variances, means, lows, highs = torch.stack(rows).double().unbind(1)
        shares, low, high = counts / counts.sum(0), lows.amin(0), highs.amax(0)
        mean = (shares * means).sum(0)
        deviation = (shares * (variances + (means - mean).square())).sum(0).sqrt()
        return cls(*(v.tolist() for v in (mean, deviation.where(high > low, 1), low, high)))

    @classmethod
    def unless_photos(cls, images: ImageSet) -> Self | None:
        """Sample a set, and return None if it needs no scaling of its own."""
        rows = np.unique(np.linspace(0, len(images) - 1, _IMAGES_SAMPLED).astype(int))
        found = cls.of(images.batch([row])["image"][0] for row in rows)
        fills_the_range = min(found.deviation) >= _LEAST_PHOTO_DEVIATION
        return None if is_photo(images.shape) and fills_the_range else found

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self | None:
        return cls(**metadata["channels"]) if "channels" in metadata else None

    def to_metadata(self) -> dict[str, Any]:
        return {"channels": asdict(self)}

    def check(self, images: Tensor, place: object, notices: Notices) -> None:
        """Warn of values on another scale than these, as after a change of bit depth."""
        usual = max(abs(m) + d for m, d in zip(self.mean, self.deviation, strict=True))
        largest, own = max(map(abs, self.low + self.high)), images.abs().max().item()
        if own and not min(usual, largest) / _OTHER_SCALE < own < _OTHER_SCALE * largest:
            notices.add(
                place,
                "its values are on another scale than those of the training images, which reach "
                f"from {min(self.low):.4g} to {max(self.high):.4g} as read. Save it in their "
                "units and number type.",
            )

    def check_some(self, images: ImageSet) -> ImageSet:
        """`check` a few images of a set, and return it."""
        notices = Notices()
        for row in np.unique(np.linspace(0, len(images) - 1, _IMAGES_CHECKED).astype(int)):
            self.check(images.batch([row])["image"], images.names[row], notices)
        return images
