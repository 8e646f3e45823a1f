"""Moving the pixels of an image, or the voxels of a volume, about its centre."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.errors import ContractError
from equipact.groups import Element, Group
from equipact.groups.element import Array

INTERPOLATION = "cubic (four-point Lagrange on each axis), zero outside the image"


def move_pixels(g: Element, value: Tensor) -> Tensor:
    """`new(p) = old(A⁻¹ p)`, then the cyclic shift. x is the last axis and y the one before."""
    if g.matrix is not None:
        value = _rearrange(g.matrix, value) if g.on_grid else _resample(g.matrix, value)
    for coordinate, pixels in enumerate(g.shift):
        if pixels:
            axis = -1 - coordinate
            share = value.shape[axis] / g.canvas[coordinate] if g.canvas else 1
            value = _roll(value, pixels * share, axis)
    return value


def check_pixel_group(group: Group) -> None:
    if group.translates or group.has("scale"):
        raise ContractError(
            "pixels cannot follow translations or scaling. Use a group like SO(2) * Shift(1)."
        )


def is_clear(place: Tensor, reach: Tensor | float, shift: Tensor | float, side: Any) -> Tensor:
    """Whether a place is at least `reach` from the edges, and was so before a cyclic shift."""
    before: Tensor = (place - shift) % side
    return place.minimum(before).ge(reach) & place.maximum(before).le(side - reach)


def _rearrange(matrix: Array, value: Tensor) -> Tensor:
    sources = np.abs(matrix).argmax(axis=1).tolist()
    value = value.movedim([-1 - j for j in sources], [-1 - i for i in range(len(sources))])
    reversed_axes = [-1 - i for i, j in enumerate(sources) if matrix[i, j] < 0]
    return value.flip(reversed_axes).contiguous()


def _roll(value: Tensor, pixels: float, axis: int) -> Tensor:
    if math.isclose(pixels, round(pixels)) or not value.is_floating_point():
        return value.roll(round(pixels), axis)
    whole = math.floor(pixels)
    return torch.lerp(value.roll(whole, axis), value.roll(whole + 1, axis), pixels - whole)


def _resample(matrix: Array, value: Tensor) -> Tensor:
    dim = len(matrix)
    shape = value.shape[-dim:]
    centre = (np.array(shape)[:, None] - 1) / 2
    targets = np.indices(shape).reshape(dim, -1) - centre
    sources = np.linalg.inv(matrix)[::-1, ::-1] @ targets + centre

    # Bytes are brightness; other whole numbers are classes, which must not be mixed.
    smooth = value.is_floating_point() or value.is_complex() or value.dtype == torch.uint8
    flat = (value.float() if value.dtype == torch.uint8 else value).flatten(-dim)
    per_axis = [_taps(place, size, smooth) for place, size in zip(sources, shape, strict=True)]
    result = torch.zeros_like(flat)
    for taps in itertools.product(*per_axis):
        places, weights = zip(*taps, strict=True)
        picked = flat[..., torch.as_tensor(np.ravel_multi_index(places, shape), device=flat.device)]
        result = result + picked * torch.as_tensor(math.prod(weights)).to(flat)
    if value.dtype == torch.uint8:
        result = result.round().clamp(0, 255).to(torch.uint8)
    return result.reshape(value.shape)


def _taps(place: Array, size: int, smooth: bool) -> list[tuple[Array, Array]]:
    """The (pixel, weight) pairs that interpolate along one axis."""
    offsets = (-1, 0, 1, 2) if smooth else (0,)
    start = np.floor(place if smooth else place + 0.5).astype(int)
    taps = []
    for offset in offsets:
        weight = math.prod((place - start - k) / (offset - k) for k in offsets if k != offset)
        pixel = start + offset
        taps.append((pixel.clip(0, size - 1), weight * ((pixel >= 0) & (pixel < size))))
    return taps
