"""Pooling over the group and over pixels, and up-sampling."""

from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equipact.errors import ContractError, InputError
from equipact.groups import Group
from equipact.laws import Rep, scalar
from equipact.nn.image.fields import Action, FieldType, join
from equipact.nn.image.layer import Constant, FieldLayer
from equipact.nn.image.sampling import Windows
from equipact.utils.arguments import check_positive, choice, whole_number


def _require_permutations(layer: FieldLayer, instead: str) -> None:
    for run in layer.in_type.runs:
        if run.action != Action.PERMUTES:
            raise ContractError(
                f"{type(layer).__name__} is not equivariant on {run.kind} fields, because "
                f"{layer.group} does more than permute their channels. Use {instead}."
            )


class GroupPool2d(FieldLayer):
    """The maximum or mean over each field's channels: (N, C, H, W) to (N, fields, H, W) scalars.

    >>> GroupPool2d("C(4)", "2*regular")(torch.arange(8.0).view(1, 8, 1, 1)).flatten()
    tensor([3., 7.])
    """

    def __init__(
        self, group: Group | str, law: Rep | str, *, reduce: Literal["max", "mean"] = "max"
    ) -> None:
        super().__init__(group, law, FieldType.parse(group, law).fields * scalar)
        _require_permutations(self, "NormPool2d")
        self.reduce = choice("reduction", reduce, ("max", "mean"))

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        parts = self.in_type.split(x)
        return join([part.amax(2) if self.reduce == "max" else part.mean(2) for part in parts])


class NormPool2d(FieldLayer):
    """The length of each field, which drops its direction: (N, C, H, W) to (N, fields, H, W).

    >>> NormPool2d("C(8)", "vector")(torch.tensor([3.0, 4.0]).view(1, 2, 1, 1)).item()
    5.0
    """

    def __init__(self, group: Group | str, law: Rep | str) -> None:
        super().__init__(group, law, FieldType.parse(group, law).fields * scalar)

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        return join([_lengths(part) for part in self.in_type.split(x)])


def _lengths(fields: Tensor) -> Tensor:
    """Unlike `vector_norm`, this has finite second derivatives where a field is zero."""
    squared = fields.to(torch.promote_types(fields.dtype, torch.float32)).square().sum(2)
    return (F.threshold(squared, 0.0, 1.0).sqrt() * squared.detach().sign()).to(fields.dtype)


class _WindowPool(FieldLayer):
    _linear = True

    def __init__(
        self,
        group: Group | str,
        law: Rep | str,
        kernel_size: int = 2,
        *,
        stride: int | None = None,
        padding: Literal["same", "valid"] = "same",
    ) -> None:
        super().__init__(group, law)
        choice("padding", padding, ("same", "valid"))
        step = kernel_size if stride is None else stride
        self.windows = Windows.parse(kernel_size, step, padding)
        if not self._linear:
            _require_permutations(self, "AvgPool2d or BlurPool2d")

    def _arguments(self, x: Tensor) -> tuple[tuple[int, int], int, tuple[int, int]]:
        self.check(x)
        size, (padding, (taller, wider)) = self.windows.size, self.windows.fit(x)
        return (size + taller, size + wider), self.windows.stride, padding

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.windows}"


class MaxPool2d(_WindowPool):
    """The maximum over each window: (N, C, H, W) to (N, C, ceil(H / stride), ceil(W / stride)).

    A window widens on any axis where it would be off-centre: from 2 to 3 at odd sizes.
    `padding="valid"` gives the output size of `nn.MaxPool2d`.

    >>> MaxPool2d("D(4)", "regular")(torch.randn(1, 8, 28, 29)).shape
    torch.Size([1, 8, 14, 15])
    """

    _linear = False

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, *self._arguments(x))


class AvgPool2d(_WindowPool):
    """The mean over each window, for fields of any type. Windows and shapes are `MaxPool2d`'s.

    >>> AvgPool2d("D(4)", "vector")(torch.ones(1, 2, 3, 4))[0, 0]
    tensor([[1., 1.],
            [1., 1.]])
    """

    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(x, *self._arguments(x), count_include_pad=False)


class BlurPool2d(FieldLayer):
    """A Gaussian blur, then a stride: (N, C, H, W) to (N, C, ceil(H / stride), ceil(W / stride)).

    Its window is round, so it keeps rotations off the grid better than a square one. `sigma` is in
    pixels, and is 0.4 times the stride by default.

    >>> BlurPool2d("C(8)", "regular")(torch.randn(1, 8, 28, 29)).shape
    torch.Size([1, 8, 14, 15])
    """

    def __init__(
        self, group: Group | str, law: Rep | str, *, stride: int = 2, sigma: float | None = None
    ) -> None:
        super().__init__(group, law)
        sigma = 0.4 * whole_number("stride", stride) if sigma is None else sigma
        check_positive(sigma=sigma)
        radius = int(np.ceil(2.5 * sigma))
        self.windows = Windows.parse(2 * radius + 1, stride, "same")
        taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
        blur = np.outer(taps, taps) / taps.sum() ** 2
        self.blur = Constant(np.tile(blur, (self.in_channels, 1, 1, 1)))

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        return self.windows.convolve(x, self.blur.value, groups=self.in_channels)


class GlobalAvgPool2d(FieldLayer):
    """The mean over all pixels: (N, C, H, W) to (N, C). The channels keep their type.

    >>> GlobalAvgPool2d("D(4)", "3*scalar")(torch.randn(5, 3, 9, 8)).shape
    torch.Size([5, 3])
    """

    pooled = True

    def __init__(self, group: Group | str, law: Rep | str) -> None:
        super().__init__(group, law)

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        return F.adaptive_avg_pool2d(x, 1).flatten(1)

    def to_plain(self) -> nn.Module:
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Upsample2d(FieldLayer):
    """Interpolation about the centre: (N, C, H, W) to (N, C, scale H, scale W), or to `size`.

    Pass `size` when calling, to meet a skip connection whose side is odd.

    >>> Upsample2d("D(4)", "vector")(torch.randn(1, 2, 4, 4), size=(7, 8)).shape
    torch.Size([1, 2, 7, 8])
    """

    _traced_by_parent = True

    def __init__(
        self,
        group: Group | str,
        law: Rep | str,
        scale: int = 2,
        *,
        mode: Literal["bilinear", "bicubic", "nearest"] = "bilinear",
    ) -> None:
        super().__init__(group, law)
        self.scale = whole_number("scale", scale)
        self.mode = choice("mode", mode, ("bilinear", "bicubic", "nearest"))

    def forward(self, x: Tensor, size: tuple[int, int] | None = None) -> Tensor:
        self.check(x)
        if size is None:
            return F.interpolate(x, scale_factor=self.scale, mode=self.mode)
        if self.mode == "nearest":
            raise InputError(
                "Nearest-pixel up-sampling to a given size breaks ties to one side. "
                "Use mode='bilinear', or leave out size."
            )
        return F.interpolate(x, size=size, mode=self.mode)

    def to_plain(self) -> nn.Module:
        return nn.Upsample(scale_factor=self.scale, mode=self.mode)
