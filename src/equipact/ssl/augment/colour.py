"""Colour changes with one factor per image. They work in place on (N, C, H, W).

Grey and colour images stay in [0, 1]. Other numbers of bands have no white, and are not clipped.
"""

import torch
from torch import Tensor


def has_white(images: Tensor) -> bool:
    return images.shape[1] in (1, 3)


def luminance(images: Tensor) -> Tensor:
    """(N, 1, H, W) grey levels, with the weights of ITU-R 601, or the mean of other bands."""
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    red, green, blue = torch.split(images, 1, dim=1)
    return red.mul(0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def jitter_(images: Tensor, factors: Tensor) -> Tensor:
    """Change brightness, contrast, saturation and hue, in that order, by the (N, 4) factors."""
    brightness, contrast, saturation, hue = factors[:, :, None, None, None].unbind(1)
    low, high = (0, 1) if has_white(images) else (-torch.inf, torch.inf)
    images.mul_(brightness).clamp_(low, high)
    mean = images.mean((2, 3), keepdim=True)
    mean = luminance(mean) if has_white(images) else mean
    images.mul_(contrast).add_(mean * (1 - contrast)).clamp_(low, high)
    if images.shape[1] == 1:
        return images
    grey = luminance(images).mul_(1 - saturation)
    images.mul_(saturation).add_(grey).clamp_(low, high)
    return _shift_hue_(images, hue) if has_white(images) else images


def _shift_hue_(images: Tensor, turns: Tensor) -> Tensor:
    """Shift the hue as a conversion to HSV and back would, with no division, remainder or branch.

    A shift keeps a pixel's largest and smallest channel, so the pixel moves along a hexagon whose
    sides are one chroma long. A channel is at its largest within one side of its own corner, and
    falls to its smallest over the next side.
    """
    red, green, blue = images.split(1, dim=1)
    most = torch.maximum(red, green).clamp_min_(blue)
    least = torch.minimum(red, green).clamp_max_(blue)
    chroma = most - least
    from_red = (green + blue).sub_(red).add_(chroma).sub_(least).copysign_(green - blue)
    corners = images.new_tensor([0, 2, -2]).view(3, 1, 1)
    half_way = 3 * chroma
    images.copy_(chroma).mul_(6 * turns - corners).add_(from_red)
    distance = images.abs_().sub_(half_way).abs_().sub_(half_way).abs_()
    return torch.sub(chroma.add_(most), distance, out=images).clamp_min_(least).clamp_max_(most)
