"""Where the windows of a convolution or a pool lie, so that they are symmetric at every size.

Windows that start at pixel 0 and step by s end at the last pixel only for some sizes. At the
others they lean to one side, and a flip or a turn moves them. Here the padding is always the
same on both sides, and each window widens by whatever is left over.

Nothing branches on a size except to save work, so that `torch.fx` can trace it for all sizes.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from equipact.errors import InputError
from equipact.utils.arguments import choice, whole_number

Padding = int | Literal["same", "valid"]
Sides = tuple[int, ...]  # one length for each spatial axis
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


def _side(name: str, value: Any, dim: int, least: int = 1) -> int:
    """Return a length in pixels. One for each axis is taken if they agree, as rotations demand."""
    if isinstance(value, tuple | list) and list(value) == list(value[:1]) * dim:
        value = value[0] if value else value
    return whole_number(name, value, least)


@dataclass(frozen=True)
class Windows:
    """Windows of `size` taps on each of `dim` axes. `padding` None gives ceil(n / stride)."""

    size: int
    stride: int
    padding: int | None
    dilation: int = 1
    padding_mode: str = "zeros"
    dim: int = 2

    @classmethod
    def parse(
        cls,
        dim: int,
        size: int,
        stride: int,
        padding: Padding,
        dilation: int = 1,
        mode: str = "zeros",
    ) -> "Windows":
        named = {"same": None, "valid": 0}
        if isinstance(padding, str) and padding not in named:
            raise InputError(f"padding must be 'same', 'valid' or a number, got {padding!r}.")
        return cls(
            _side("kernel_size", size, dim),
            _side("stride", stride, dim),
            named[padding] if isinstance(padding, str) else _side("padding", padding, dim, 0),
            _side("dilation", dilation, dim),
            choice("padding_mode", mode, _PADDING_MODES),
            dim,
        )

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    @property
    def fixed_padding(self) -> int | None:
        """The padding with which a plain convolution is exact at every size, if there is one."""
        if self.stride > 1 or (self.padding is None and self.span % 2 == 0):
            return None
        return self.span // 2 if self.padding is None else self.padding

    def fit(self, x: Tensor) -> tuple[Sides, Sides]:
        """Return, for each spatial axis, the padding of both ends and the widening of a window."""
        sides = [x.shape[axis] for axis in range(-self.dim, 0)]
        least = max(1, self.span - 2 * (self.span if self.padding is None else self.padding))
        if not isinstance(x, fx.Proxy) and any(side < least for side in sides):
            raise InputError(
                f"A window of {self.span} pixels with padding {self.padding or 0} needs a map of "
                f"at least {size_text([least] * self.dim)}, got {size_text(sides)}. Use larger "
                "images, or padding."
            )
        fits = [self._fit_axis(side) for side in sides]
        return tuple([padding for padding, _ in fits]), tuple([extra for _, extra in fits])

    def _fit_axis(self, length: int) -> tuple[int, int]:
        if self.padding is None:
            overhang = self.span - 1 - (length - 1) % self.stride
        else:
            overhang = 2 * self.padding - (length + 2 * self.padding - self.span) % self.stride
        padding = (overhang + 1) // 2
        if self.stride - 1 > (self.span if self.padding is None else 2 * self.padding + 1):
            padding = (padding + abs(padding)) // 2
        return padding, 2 * padding - overhang

    def centre(self, x: Tensor) -> tuple[Tensor, int, Sides]:
        """Return a map, a stride and a zero padding with which a plain convolution is exact.

        The widening is a mean over neighbouring pixels, which for stride 2 has two taps.
        """
        padding, extra = self.fit(x)
        taps, no_padding = tuple([1 + n for n in extra]), (0,) * self.dim
        # With these windows, a map of one pixel may have to be averaged over two.
        pad_first = self.span % 2 == 0 or (self.padding or 0) > self.span // 2
        if self.padding_mode != "zeros" or (pad_first and self.fixed_padding is None):
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            x, padding = pad(x, padding, mode), no_padding
        if self.size == 1 and self.stride > 1 and not self.padding:
            return window_means(x, taps, self.stride), 1, no_padding
        if self.fixed_padding is None and (isinstance(x, fx.Proxy) or sum(extra) > 0):
            x = window_means(x, taps, 1)
        return x, self.stride, padding

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, groups: int = 1
    ) -> Tensor:
        x, stride, padding = self.centre(x)
        convolve = F.conv2d if self.dim == 2 else F.conv3d
        return convolve(x, weight, bias, stride, padding, self.dilation, groups)

    def __str__(self) -> str:
        padding = "same" if self.padding is None else self.padding
        return f"kernel_size={self.size}, stride={self.stride}, padding={padding}"


def pad(x: Tensor, padding: Sides, mode: str = "constant") -> Tensor:
    """Pad both ends of each spatial axis."""
    return F.pad(x, [n for n in reversed(padding) for _ in range(2)], mode)


def window_means(x: Tensor, size: Sides, stride: int, padding: Sides | None = None) -> Tensor:
    """The mean over the part of each window that lies inside the map."""
    if len(size) == 2:
        return F.avg_pool2d(x, size, stride, padding or 0, count_include_pad=False)
    if padding is not None:
        # avg_pool3d refuses a window that is larger than the map before padding.
        ones = x[:1, :1].new_ones(x[:1, :1].shape)
        inside = window_means(pad(ones, padding), size, stride)
        return window_means(pad(x, padding), size, stride) / inside
    # avg_pool3d has no half-precision kernel on a CPU.
    return F.avg_pool3d(at_least_float32(x), size, stride).to(x.dtype)


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def size_text(sides: Iterable[int]) -> str:
    return "x".join(map(str, sides))
