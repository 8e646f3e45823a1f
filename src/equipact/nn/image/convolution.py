"""Group and steerable convolution."""

import math
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from equipact.errors import ContractError, InputError
from equipact.groups import Group
from equipact.laws import Rep, scalar
from equipact.laws.intertwiners import intertwiners
from equipact.nn.image.basis import FilterBlock, filter_block
from equipact.nn.image.fields import join
from equipact.nn.image.fourier import LARGEST_INPUT, FourierBlock, fourier_block
from equipact.nn.image.layer import Constant, FieldLayer, plain_convolution
from equipact.nn.image.sampling import Padding, Windows, pad, size_text

MAX_KERNEL_SIZE = {2: 31, 3: 9}  # by the number of spatial axes

_LEAST_BLOCKWISE_WIDTH = 128
_MOST_BLOCKWISE_SHARE = 0.4


class _GroupConv(FieldLayer):
    """A convolution on as many axes as its group has."""

    def __init__(
        self,
        group: Group | str,
        in_law: Rep | str,
        out_law: Rep | str,
        kernel_size: int,
        *,
        stride: int = 1,
        padding: Padding = "same",
        dilation: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        super().__init__(group, in_law, out_law)
        self.windows = Windows.parse(self.dim, kernel_size, stride, padding, dilation, padding_mode)
        if self.kernel_size > (limit := MAX_KERNEL_SIZE[self.dim]):
            raise InputError(
                f"kernel_size={self.kernel_size} is past the limit of {limit}. "
                "For a wider view, use dilation or more layers."
            )
        self.blocks = nn.ModuleDict()
        for row, target in enumerate(self.out_type.runs):
            for column, source in enumerate(self.in_type.runs):
                block = filter_block(self.group, source, target, self.kernel_size)
                if block is not None:
                    self.blocks[f"{column}to{row}"] = block
        if not self.blocks:
            raise ContractError(
                f"Under {self.group}, the only legal {size_text(self.kernel_shape)} filter "
                f"from {self.in_law} to {self.out_law} is zero. Use a larger kernel, or go "
                "through regular fields, which connect to every type."
            )

        self.fourier = fourier_block(self.in_type, self.out_type, self.kernel_size)
        self.blockwise = self.kernel_size == 1 and self._is_block_sparse()

        invariants = [intertwiners(self.group, scalar, r.kind)[..., 0] for r in self.out_type.runs]
        self.bias_counts = [
            run.count * len(part) for run, part in zip(self.out_type.runs, invariants, strict=True)
        ]
        self.bias: nn.Parameter | None
        if bias and any(self.bias_counts):
            self.bias = nn.Parameter(torch.empty(sum(self.bias_counts)))
            self.invariants = nn.ModuleList(
                [
                    Constant(part / np.abs(part).max(1, keepdims=True, initial=0))
                    for part in invariants
                ]
            )
        else:
            self.register_parameter("bias", None)
        self.reset_parameters()

    @property
    def kernel_size(self) -> int:
        return self.windows.size

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return (self.kernel_size,) * self.dim

    @property
    def stride(self) -> int:
        return self.windows.stride

    def reset_parameters(self) -> None:
        """Draw He's weights, counting for each output only the inputs that can reach it."""
        for row in range(len(self.out_type.runs)):
            blocks = [block for block in self._row(row) if block is not None]
            fan_in = sum(block.shape[1] * block.shape[3] * block.shape[4] for block in blocks)
            for block in blocks:
                nn.init.normal_(block.weight, std=math.sqrt(2 / fan_in))
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        if self.blockwise and _is_eager_on_cpu(x):
            return self._forward_blockwise(x)
        if self.fourier is not None and _is_eager_on_cpu(x) and x.numel() <= LARGEST_INPUT:
            return self._forward_fourier(x, self.fourier)
        weight = self.filter()
        if x.is_contiguous() and x.stride(1) != 1:
            weight = weight.clone(memory_format=torch.contiguous_format)
        return self.convolve(x, weight, self.channel_bias())

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Apply any filter (C_out, C_in, k, ...) with this layer's symmetric stride and padding."""
        return self.windows.convolve(x, weight, bias)

    def filter(self) -> Tensor:
        """Return the filter (C_out, C_in, k, ...). It is built from the weights on every call."""
        shape, like = self.kernel_shape, cast(FilterBlock, next(iter(self.blocks.values()))).weight
        rows = []
        with _full_precision(like):
            for row, target in enumerate(self.out_type.runs):
                blocks = [
                    like.new_zeros(target.channels, math.prod(shape), source.channels)
                    if block is None
                    else block.filter()
                    for block, source in zip(self._row(row), self.in_type.runs, strict=True)
                ]
                rows.append(join(blocks, 2))
        return join(rows, 0).contiguous().view(self.out_channels, *shape, -1).movedim(-1, 1)

    def channel_bias(self) -> Tensor | None:
        """Return the bias (C_out,), which lies in the part of each field that nothing moves."""
        if self.bias is None:
            return None
        parts = []
        for run, values, invariant in zip(
            self.out_type.runs, self.bias.split(self.bias_counts), self.invariants, strict=True
        ):
            directions = cast(Constant, invariant).value
            parts.append((values.view(run.count, len(directions), 1) * directions).sum(1).flatten())
        return join(parts, 0)

    def to_plain(self, scale: Tensor | None = None, shift: Tensor | None = None) -> nn.Module:
        """Return the plain convolution, with its output times `scale` plus `shift` if given."""
        weight, bias, windows = self.filter(), self.channel_bias(), self.windows
        if scale is not None and shift is not None:
            weight = weight * self.over_pixels(scale[:, None])
            bias = shift if bias is None else bias * scale + shift
        if windows.fixed_padding is None:
            return fx.symbolic_trace(_CentredConvolution(windows, weight, bias))
        return plain_convolution(
            weight,
            bias,
            padding=windows.fixed_padding,
            dilation=windows.dilation,
            padding_mode=windows.padding_mode,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self.windows}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"

    def _forward_fourier(self, x: Tensor, fourier: FourierBlock) -> Tensor:
        centred, stride, padding = self.windows.centre(x)
        weight = cast(FilterBlock, self.blocks["0to0"]).weight
        return self._finish(fourier(centred, weight, stride, padding, self.windows.dilation), x)

    def _forward_blockwise(self, x: Tensor) -> Tensor:
        """Skip the blocks of a 1x1 filter that are zero: those between different irreps."""
        centred, stride, padding = self.windows.centre(x)
        if any(padding):
            centred = pad(centred, padding)
        steps = [slice(None, None, stride)] * self.dim
        pixels = centred[:, :, *steps].movedim(1, -1)
        parts = pixels.flatten(0, -2).split([run.channels for run in self.in_type.runs], 1)
        rows = []
        for row in range(len(self.out_type.runs)):
            pairs = zip(parts, self._row(row), strict=True)
            terms = [F.linear(part, b.filter()[:, 0]) for part, b in pairs if b is not None]
            rows.append(sum(terms[1:], terms[0]))
        return self._finish(join(rows).unflatten(0, pixels.shape[:-1]).movedim(-1, 1), x)

    def _finish(self, y: Tensor, x: Tensor) -> Tensor:
        """Add the bias, and answer in the memory layout of the input."""
        bias = self.channel_bias()
        y = y if bias is None else y + self.over_pixels(bias)
        return y.contiguous() if x.is_contiguous() else y

    def _is_block_sparse(self) -> bool:
        rows = [self._row(row) for row in range(len(self.out_type.runs))]
        entries = sum(math.prod(b.shape) for row in rows for b in row if b is not None)
        return (
            min(self.in_channels, self.out_channels) >= _LEAST_BLOCKWISE_WIDTH
            and entries <= _MOST_BLOCKWISE_SHARE * self.in_channels * self.out_channels
            and all(any(block is not None for block in row) for row in rows)
        )

    def _row(self, row: int) -> list[FilterBlock | None]:
        names = [f"{column}to{row}" for column in range(len(self.in_type.runs))]
        return [cast(FilterBlock, self.blocks[n]) if n in self.blocks else None for n in names]


class GroupConv2d(_GroupConv):
    """A convolution whose filter obeys K(g u) = rho_out(g) K(u) rho_in(g)^-1 for C(n) or D(n).

    It maps (N, C_in, H, W) to (N, C_out, ceil(H / stride), ceil(W / stride)). With
    `padding="valid"` or a number, the output is as large as `nn.Conv2d`'s. Flips and quarter turns
    are exact at every size and stride: where the windows would be off-centre, the map is first
    averaged over neighbouring pixels. If the group preserves the pixel grid, the weights span
    every legal filter; if not, those that the grid can rotate faithfully.

    >>> conv = GroupConv2d("D(4)", "3*scalar", "8*regular", 3, stride=2)
    >>> conv(torch.randn(1, 3, 28, 29)).shape
    torch.Size([1, 64, 14, 15])
    """

    _only_dim = 2


class GroupConv3d(_GroupConv):
    """`GroupConv2d` for volumes: (N, C_in, D, H, W) to (N, C_out, ceil(D / stride), ...).

    The group is Cube(24), Cube(48), a subgroup of those, or a planar group about x, y or z. The
    axes (D, H, W) are (z, y, x), and a vector's channels are (x, y, z). A regular field of
    Cube(48) has 48 channels; `quotient(D(4, axis=z))`, one for each face of the cube, has 6.

    >>> conv = GroupConv3d("Cube(48)", "scalar", "regular + 2*vector", 3, stride=2)
    >>> conv(torch.randn(1, 1, 8, 9, 6)).shape
    torch.Size([1, 54, 4, 5, 3])
    """

    _only_dim = 3


def _is_eager_on_cpu(x: Tensor) -> bool:
    """Whether this is the setting in which the irrep basis was measured to be faster."""
    return (
        not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        and x.device.type == "cpu"
        and x.dtype in (torch.float32, torch.float64)
        and not torch.is_autocast_enabled("cpu")
        and x.numel() > 0
    )


def _full_precision(like: Tensor) -> torch.autocast:
    """Suspend autocast: rounding the basis would break the symmetry, and saves nothing."""
    kind = like.device.type
    return torch.autocast("cpu" if kind == "meta" else kind, enabled=False)


class _CentredConvolution(nn.Module):
    def __init__(self, windows: Windows, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.windows = windows
        self.weight = nn.Parameter(weight.contiguous())
        self.bias = None if bias is None else nn.Parameter(bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.windows.convolve(x, self.weight, self.bias)
