"""Pooling over the group and over pixels."""

import functools
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from equipact.errors import ContractError
from equipact.groups import Group
from equipact.laws import Rep, scalar
from equipact.nn.image.fields import Action, FieldType, join
from equipact.nn.image.layer import Constant, FieldLayer
from equipact.nn.image.sampling import Sides, Windows, at_least_float32, window_means
from equipact.utils.arguments import check_positive, choice, whole_number


def _require_permutations(layer: FieldLayer, instead: str) -> None:
    for run in layer.in_type.runs:
        if run.action != Action.PERMUTES:
            raise ContractError(
                f"{type(layer).__name__} is not equivariant on {run.kind} fields, because "
                f"{layer.group} does more than permute their channels. Use {instead}."
            )


class _GroupPool(FieldLayer):
    def __init__(
        self, group: Group | str, law: Rep | str, *, reduce: Literal["max", "mean"] = "max"
    ) -> None:
        super().__init__(group, law, FieldType.parse(group, law, self._only_dim).fields * scalar)
        _require_permutations(self, f"NormPool{self.dim}d")
        self.reduce = choice("reduction", reduce, ("max", "mean"))

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        parts = self.in_type.split(x)
        return join([part.amax(2) if self.reduce == "max" else part.mean(2) for part in parts])


class GroupPool2d(_GroupPool):
    """The maximum or mean over each field's channels: (N, C, H, W) to (N, fields, H, W) scalars.

    >>> GroupPool2d("C(4)", "2*regular")(torch.arange(8.0).view(1, 8, 1, 1)).flatten()
    tensor([3., 7.])
    """

    _only_dim = 2


class GroupPool3d(_GroupPool):
    """`GroupPool2d` for volumes: (N, C, D, H, W) to (N, fields, D, H, W) scalars.

    >>> GroupPool3d("Cube(24)", "2*regular")(torch.arange(48.0).view(1, 48, 1, 1, 1)).flatten()
    tensor([23., 47.])
    """

    _only_dim = 3


class _NormPool(FieldLayer):
    def __init__(self, group: Group | str, law: Rep | str) -> None:
        super().__init__(group, law, FieldType.parse(group, law, self._only_dim).fields * scalar)

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        return join([_lengths(part) for part in self.in_type.split(x)])


class NormPool2d(_NormPool):
    """The length of each field, which drops its direction: (N, C, H, W) to (N, fields, H, W).

    >>> NormPool2d("C(8)", "vector")(torch.tensor([3.0, 4.0]).view(1, 2, 1, 1)).item()
    5.0
    """

    _only_dim = 2


class NormPool3d(_NormPool):
    """`NormPool2d` for volumes: (N, C, D, H, W) to (N, fields, D, H, W) lengths.

    >>> NormPool3d("Cube(48)", "vector")(torch.tensor([1.0, 2, 2]).view(1, 3, 1, 1, 1)).item()
    3.0
    """

    _only_dim = 3


def _lengths(fields: Tensor) -> Tensor:
    """Unlike `vector_norm`, this has finite second derivatives where a field is zero."""
    squared = at_least_float32(fields).square().sum(2)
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
        self.windows = Windows.parse(self.dim, kernel_size, step, padding)
        if not self._linear:
            _require_permutations(self, f"AvgPool{self.dim}d or BlurPool{self.dim}d")

    def _arguments(self, x: Tensor) -> tuple[Sides, int, Sides]:
        self.check(x)
        padding, extra = self.windows.fit(x)
        return tuple([self.windows.size + n for n in extra]), self.windows.stride, padding

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.windows}"


class _MaxPool(_WindowPool):
    _linear = False

    def forward(self, x: Tensor) -> Tensor:
        pool = F.max_pool2d if self.dim == 2 else F.max_pool3d
        return pool(x, *self._arguments(x))


class MaxPool2d(_MaxPool):
    """The maximum over each window: (N, C, H, W) to (N, C, ceil(H / stride), ceil(W / stride)).

    A window widens on any axis where it would be off-centre: from 2 to 3 at odd sizes.
    `padding="valid"` gives the output size of `nn.MaxPool2d`.

    >>> MaxPool2d("D(4)", "regular")(torch.randn(1, 8, 28, 29)).shape
    torch.Size([1, 8, 14, 15])
    """

    _only_dim = 2


class MaxPool3d(_MaxPool):
    """`MaxPool2d` for volumes: each of the sides D, H and W becomes ceil(side / stride).

    >>> MaxPool3d("Cube(48)", "scalar")(torch.randn(1, 1, 8, 9, 6)).shape
    torch.Size([1, 1, 4, 5, 3])
    """

    _only_dim = 3


class _AvgPool(_WindowPool):
    def forward(self, x: Tensor) -> Tensor:
        return window_means(x, *self._arguments(x))


class AvgPool2d(_AvgPool):
    """The mean over each window, for fields of any type. Windows and shapes are `MaxPool2d`'s.

    >>> AvgPool2d("D(4)", "vector")(torch.ones(1, 2, 3, 4))[0, 0]
    tensor([[1., 1.],
            [1., 1.]])
    """

    _only_dim = 2


class AvgPool3d(_AvgPool):
    """`AvgPool2d` for volumes. Windows and shapes are `MaxPool3d`'s.

    >>> AvgPool3d("Cube(48)", "vector")(torch.randn(1, 3, 8, 9, 1)).shape
    torch.Size([1, 3, 4, 5, 1])
    """

    _only_dim = 3


class _BlurPool(FieldLayer):
    def __init__(
        self, group: Group | str, law: Rep | str, *, stride: int = 2, sigma: float | None = None
    ) -> None:
        super().__init__(group, law)
        sigma = 0.4 * whole_number("stride", stride) if sigma is None else sigma
        check_positive(sigma=sigma)
        radius = int(np.ceil(2.5 * sigma))
        self.windows = Windows.parse(self.dim, 2 * radius + 1, stride, "same")
        taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
        blur = functools.reduce(np.multiply.outer, [taps] * self.dim) / taps.sum() ** self.dim
        self.blur = Constant(np.repeat(blur[None, None], self.in_channels, 0))

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        if isinstance(x, fx.Proxy) or not torch.is_autocast_enabled("cpu"):
            return self.windows.convolve(x, self.blur.value, groups=self.in_channels)
        # In bfloat16, a CPU takes 35 times as long over a depthwise convolution's gradient.
        with torch.autocast("cpu", enabled=False):
            return self.forward(x.to(self.blur.value.dtype)).to(x.dtype)


class BlurPool2d(_BlurPool):
    """A Gaussian blur, then a stride: (N, C, H, W) to (N, C, ceil(H / stride), ceil(W / stride)).

    Its window is round, so it keeps rotations off the grid better than a square one. `sigma` is in
    pixels, and is 0.4 times the stride by default.

    >>> BlurPool2d("C(8)", "regular")(torch.randn(1, 8, 28, 29)).shape
    torch.Size([1, 8, 14, 15])
    """

    _only_dim = 2


class BlurPool3d(_BlurPool):
    """`BlurPool2d` for volumes: each of the sides D, H and W becomes ceil(side / stride).

    >>> BlurPool3d("C(8, axis=z)", "regular")(torch.randn(1, 8, 8, 9, 6)).shape
    torch.Size([1, 8, 4, 5, 3])
    """

    _only_dim = 3


class _GlobalAvgPool(FieldLayer):
    pooled = True

    def __init__(self, group: Group | str, law: Rep | str) -> None:
        super().__init__(group, law)

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        pool = F.adaptive_avg_pool2d if self.dim == 2 else F.adaptive_avg_pool3d
        return pool(x, 1).flatten(1)

    def to_plain(self) -> nn.Module:
        pool = nn.AdaptiveAvgPool2d if self.dim == 2 else nn.AdaptiveAvgPool3d
        return nn.Sequential(pool(1), nn.Flatten())


class GlobalAvgPool2d(_GlobalAvgPool):
    """The mean over all pixels: (N, C, H, W) to (N, C). The channels keep their type.

    >>> GlobalAvgPool2d("D(4)", "3*scalar")(torch.randn(5, 3, 9, 8)).shape
    torch.Size([5, 3])
    """

    _only_dim = 2


class GlobalAvgPool3d(_GlobalAvgPool):
    """The mean over all voxels: (N, C, D, H, W) to (N, C). The channels keep their type.

    >>> GlobalAvgPool3d("Cube(48)", "3*scalar")(torch.randn(5, 3, 4, 9, 8)).shape
    torch.Size([5, 3])
    """

    _only_dim = 3
