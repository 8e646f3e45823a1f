"""Crops, flips and blurs. Each is linear and separable: two matrix products per image."""

import torch
from torch import Tensor


def crop_and_flip(images: Tensor, boxes: Tensor, flips: Tensor, size: int) -> Tensor:
    """Resize each image's (top, left, height, width) box to `size`, then mirror where `flips`."""
    top, left, height, width = boxes[:, :, None].unbind(1)
    centres = _pixel_centres(size, boxes) / size
    mirrored = torch.where(flips[:, None] > 0, centres.flip(0), centres)
    rows = _resampling(top, height, centres, images.shape[2])
    return _multiply(rows, images, _resampling(left, width, mirrored, images.shape[3]))


def flip_and_turn(views: Tensor, flips: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Flip square views up-down where `flips`, then turn each anticlockwise by quarter turns."""
    views = torch.where(flips[:, None, None, None] > 0, views.flip(2), views)
    quarters = (torch.atan2(sin, cos) * 2 / torch.pi).round() % 4
    for count in (1, 2, 3):
        rows = (quarters == count).nonzero()[:, 0]
        views[rows] = views[rows].rot90(count, (2, 3))
    return views


def blur(images: Tensor, sigma: Tensor, kernel_size: int) -> Tensor:
    """Blur each square image with a Gaussian of its own width, reflecting at the edges."""
    count, size = len(images), images.shape[-1]
    offsets = torch.arange(kernel_size, device=images.device) - kernel_size // 2
    kernels = (-0.5 * (offsets / sigma[:, None]).square()).softmax(1)
    # Tails too small to change a sum would become denormal numbers, which a CPU multiplies slowly.
    kernels.masked_fill_(kernels < torch.finfo(kernels.dtype).eps / 8, 0)
    reach = (torch.arange(size, device=images.device) + offsets[:, None]).abs()
    reflected = size - 1 - (size - 1 - reach).abs()
    matrices = images.new_zeros(count, size, size).scatter_add_(
        1, reflected.expand(count, -1, -1), kernels[:, :, None].expand(-1, -1, size)
    )
    return _multiply(matrices, images, matrices)


def _pixel_centres(count: int, like: Tensor) -> Tensor:
    return torch.arange(0.5, count, dtype=like.dtype, device=like.device)


def _resampling(start: Tensor, length: Tensor, centres: Tensor, source: int) -> Tensor:
    """(N, source, size) weights that sample a span of pixels at these shares of its length.

    A column is a triangle, as wide as an output pixel when shrinking, cut off at the span's ends:
    bilinear interpolation with antialiasing.
    """
    support = (length / centres.shape[-1]).clamp(min=1)
    pixels = _pixel_centres(source, start) - start
    # A pixel outside the span is infinitely far away, so it gets no weight.
    pixels = torch.where((pixels > 0) & (pixels < length), pixels / support, torch.inf)
    distances = (pixels[:, :, None] - (centres * (length / support))[:, None]).abs_()
    weights = distances.clamp_(max=1).sub_(1)  # Normalising puts their sign right.
    return weights.mul_(weights.sum(1, keepdim=True).reciprocal_())


def _multiply(rows: Tensor, images: Tensor, columns: Tensor) -> Tensor:
    """`rows.T @ image @ columns` for every channel of every image."""
    across = torch.bmm(images.flatten(1, 2), columns).unflatten(1, images.shape[1:3])
    # A product for each channel, because broadcasting would copy `rows` three times.
    result = images.new_empty(images.shape[1], len(images), rows.shape[2], columns.shape[2])
    for channel, plane in zip(across.unbind(1), result, strict=True):
        torch.bmm(rows.mT, channel, out=plane)
    return result.transpose(0, 1)
