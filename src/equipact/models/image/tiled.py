"""A dense network on inputs too large for one call."""

import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn

from equipact.errors import InputError
from equipact.nn.arguments import check_floats
from equipact.utils.arguments import check_share, whole_number


class Tiled(nn.Module):
    """Run `model` on overlapping tiles and blend them: (N, C_in, ...) to (N, C_out, ...).

    `model` must keep its input's sides. Tiles have a side of `size`, or the input's where that is
    less, and share at least `overlap` of it. A tile's weight falls linearly towards its edges.
    Tiles that step from one corner would break the symmetry of any model. These lie symmetrically
    about the centre of each axis, so whatever flips and quarter turns `model` keeps are kept.

    Tiles go to the model's device one at a time, and the result stays on the input's.

    >>> from equipact.models import UNet
    >>> Tiled(UNet("D(4)", width=4, depth=1).eval(), 16)(torch.rand(1, 3, 40, 27)).shape
    torch.Size([1, 1, 40, 27])
    """

    def __init__(self, model: nn.Module, size: int, *, overlap: float = 0.25) -> None:
        super().__init__()
        check_share(overlap=overlap)
        self.model, self.size, self.overlap = model, whole_number("size", size, 2), overlap

    @property
    def contract(self) -> Any:
        return self.model.contract

    def forward(self, x: Tensor) -> Tensor:
        check_floats("x", x)
        if x.ndim < 3 or not x.numel():
            raise InputError(f"Tiled takes (N, C, ...) with spatial axes, got {tuple(x.shape)}.")
        device = next(self.model.parameters(), x).device
        sides = [min(side, self.size) for side in x.shape[2:]]
        ramps = [torch.arange(1, n + 1, dtype=x.dtype, device=x.device) for n in sides]
        ramps = [torch.minimum(ramp, ramp.flip(0)) / len(ramp) for ramp in ramps]
        weight = functools.reduce(lambda a, b: a[..., None] * b, ramps)
        total, weights = None, x.new_zeros(x.shape[2:])
        for starts in itertools.product(*map(self._starts, x.shape[2:])):
            box: Any = (..., *(slice(at, at + n) for at, n in zip(starts, sides, strict=True)))
            y = self.model(x[box].to(device)).to(x.device)
            if list(y.shape[2:]) != sides:
                raise InputError(
                    f"Tiled needs a model that keeps its input's sides, but this one turns a tile "
                    f"of {tuple(sides)} into {tuple(y.shape)}."
                )
            total = x.new_zeros(*y.shape[:2], *x.shape[2:]) if total is None else total
            total[box] += y * weight
            weights[box] += weight
        assert total is not None
        return total.div_(weights)

    def _starts(self, length: int) -> list[int]:
        """Return the tiles' first pixels, a set that reversing the axis maps to itself."""
        room = length - self.size
        if room <= 0:
            return [0]
        gaps = math.ceil(room / max(1, int(self.size * (1 - self.overlap))))
        # An even number of gaps has a middle tile, which only an even room can centre.
        gaps += gaps % 2 == 0 and room % 2
        first_half = [round(room * i / gaps) for i in range(gaps // 2 + 1)]
        return sorted({*first_half, *(room - start for start in first_half)})
