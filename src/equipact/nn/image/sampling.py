"""Where the windows of a convolution or a pool lie, so that they are symmetric at every size.

Windows that start at pixel 0 and step by s end at the last pixel only for some sizes. At the
others they lean to one side, and a flip or a turn moves them. Here the padding is always the
same on both sides, and each window widens by whatever is left over.

Nothing branches on a size except to save work, so that `torch.fx` can trace it for all sizes.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, fx

from equipact.errors import InputError
from equipact.utils.arguments import choice, whole_number

Padding = int | Literal["same", "valid"]
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


def _side(name: str, value: Any, least: int = 1) -> int:
    """Return a length in pixels. A pair is taken if it is square, as quarter turns demand."""
    if isinstance(value, tuple | list) and len(value) == 2 and value[0] == value[1]:
        value = value[0]
    return whole_number(name, value, least)


@dataclass(frozen=True)
class Windows:
    """Square windows of `size` taps. `padding` is None for an output of ceil(n / stride)."""

    size: int
    stride: int
    padding: int | None
    dilation: int = 1
    padding_mode: str = "zeros"

    @classmethod
    def parse(
        cls, size: int, stride: int, padding: Padding, dilation: int = 1, mode: str = "zeros"
    ) -> "Windows":
        named = {"same": None, "valid": 0}
        if isinstance(padding, str) and padding not in named:
            raise InputError(f"padding must be 'same', 'valid' or a number, got {padding!r}.")
        return cls(
            _side("kernel_size", size),
            _side("stride", stride),
            named[padding] if isinstance(padding, str) else _side("padding", padding, 0),
            _side("dilation", dilation),
            choice("padding_mode", mode, _PADDING_MODES),
        )

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    @property
    def fixed_padding(self) -> int | None:
        """The padding with which `nn.Conv2d` is exact at every size, if there is one."""
        if self.stride > 1 or (self.padding is None and self.span % 2 == 0):
            return None
        return self.span // 2 if self.padding is None else self.padding

    def fit(self, x: Tensor) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the padding of each side and the widening of each window, as (rows, columns)."""
        height, width = x.shape[-2], x.shape[-1]
        least = max(1, self.span - 2 * (self.span if self.padding is None else self.padding))
        if not isinstance(x, fx.Proxy) and (height < least or width < least):
            raise InputError(
                f"A window of {self.span} pixels with padding {self.padding or 0} needs a map of "
                f"at least {least}x{least}, got {height}x{width}. Use larger images, or padding."
            )
        (top, taller), (left, wider) = self._fit_axis(height), self._fit_axis(width)
        return (top, left), (taller, wider)

    def _fit_axis(self, length: int) -> tuple[int, int]:
        if self.padding is None:
            overhang = self.span - 1 - (length - 1) % self.stride
        else:
            overhang = 2 * self.padding - (length + 2 * self.padding - self.span) % self.stride
        padding = (overhang + 1) // 2
        if self.stride - 1 > (self.span if self.padding is None else 2 * self.padding + 1):
            padding = (padding + abs(padding)) // 2
        return padding, 2 * padding - overhang

    def centre(self, x: Tensor) -> tuple[Tensor, int, tuple[int, int]]:
        """Return a map, a stride and a zero padding with which a plain convolution is exact.

        The widening is a mean over neighbouring pixels, which for stride 2 has two taps.
        """
        (top, left), (taller, wider) = self.fit(x)
        # With these windows, a map of one pixel may have to be averaged over two.
        pad_first = self.span % 2 == 0 or (self.padding or 0) > self.span // 2
        if self.padding_mode != "zeros" or (pad_first and self.fixed_padding is None):
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            x = F.pad(x, (left, left, top, top), mode)
            top = left = 0
        if self.size == 1 and self.stride > 1 and not self.padding:
            return F.avg_pool2d(x, (1 + taller, 1 + wider), self.stride), 1, (0, 0)
        if self.fixed_padding is None and (isinstance(x, fx.Proxy) or taller + wider > 0):
            x = F.avg_pool2d(x, (1 + taller, 1 + wider), 1)
        return x, self.stride, (top, left)

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, groups: int = 1
    ) -> Tensor:
        x, stride, padding = self.centre(x)
        return F.conv2d(x, weight, bias, stride, padding, self.dilation, groups)

    def __str__(self) -> str:
        padding = "same" if self.padding is None else self.padding
        return f"kernel_size={self.size}, stride={self.stride}, padding={padding}"
