"""Random flips, shifts, rotations and distortions for training on images and volumes."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from equipact.groups import Element
from equipact.laws import image
from equipact.train.configs.images import ClassifierConfig


def augmented(images: Tensor, config: ClassifierConfig) -> Tensor:
    """Move each image of a batch. All slices of a volume move alike, within their plane."""
    count, shape, images = len(images), images.shape, images.flatten(1, -3)
    if config.flip:
        flipped = torch.rand(count, 1, 1, 1, device=images.device) < 0.5
        images = torch.where(flipped, images.flip(3), images)
    if not (config.rotate or config.distort or config.shift):
        return images.reshape(shape)
    reach = config.shift * min(images.shape[2:])
    matrices = _rotations(2 * math.pi * torch.rand(count) * config.rotate)
    if not config.distort:
        shifts = torch.randint(-round(reach), round(reach) + 1, (count, 2))
        return _resampled(images, matrices, shifts, "bilinear", "reflection").reshape(shape)
    stretches = torch.eye(2) + config.distort * (2 * torch.rand(count, 2, 2) - 1)
    matrices = (matrices[..., None] * stretches[:, None]).sum(2)  # `@` would be autocast.
    # Bicubic sampling blurs less, so training images stay as sharp as test images.
    moved = _resampled(
        images, matrices, reach * (2 * torch.rand(count, 2) - 1), "bicubic", "reflection"
    )
    return moved.clamp(images.amin((2, 3), True), images.amax((2, 3), True)).reshape(shape)


def randomly_posed(elements: Sequence[Element], *batches: Tensor) -> list[Tensor]:
    """Move each sample by a random element, the same in each of the batches."""
    drawn = torch.randint(len(elements), (len(batches[0]),)).tolist()
    if len(set(batches[0].shape[2:])) > 1:  # A turn changes the shape, which a batch must share.
        drawn = drawn[:1] * len(drawn)
    return [
        torch.stack([image.transform(elements[n], x) for n, x in zip(drawn, batch, strict=True)])
        for batch in batches
    ]


def rotated(images: Tensor, angles: Tensor) -> Tensor:
    """Rotate each image about its centre, in radians; bilinear, with black corners."""
    return _resampled(images, _rotations(angles), torch.zeros(len(angles), 2), "bilinear", "zeros")


def _rotations(angles: Tensor) -> Tensor:
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([cos, sin, -sin, cos], 1).view(-1, 2, 2)


def _resampled(images: Tensor, matrices: Tensor, shifts: Tensor, mode: str, fill: str) -> Tensor:
    """new(p) = old(matrix p - shift), with p = (x, y) in pixels from the centre."""
    (xx, xy), (yx, yy) = matrices.permute(1, 2, 0)
    (x, y), (height, width) = -shifts.T, images.shape[2:]
    rows = [xx, xy * height / width, 2 * x / width, yx * width / height, yy, 2 * y / height]
    with torch.autocast(images.device.type, enabled=False):
        sources = torch.stack(rows, 1).view(-1, 2, 3).to(images)
        grid = F.affine_grid(sources, list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, mode, fill, align_corners=False)
