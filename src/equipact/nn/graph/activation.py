"""SiLU with a cheap second derivative."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from equipact.nn.autograd import plain_autograd


def silu(z: Tensor) -> Tensor:
    """z · sigmoid(z). Training on forces takes half the passes over z that `F.silu` needs."""
    fast = z.requires_grad and plain_autograd(z)
    result: Tensor = _Silu.apply(z) if fast else F.silu(z)
    return result


def _times_slope(grad: Tensor, z: Tensor) -> Tensor:
    if plain_autograd(grad):
        product: Tensor = _TimesSlope.apply(grad, z)
        return product
    s = z.sigmoid()
    return grad * s * (1 + z * (1 - s))


class _Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        ctx.save_for_backward(z)
        return F.silu(z)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _times_slope(grad, *ctx.saved_tensors)


class _TimesSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grad: Tensor, z: Tensor) -> Any:
        ctx.save_for_backward(grad, z)
        return torch.ops.aten.silu_backward(grad, z)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, Tensor]:
        grad, z = ctx.saved_tensors
        s = z.sigmoid()
        # silu'' = s (1 - s) (2 + z - 2 z s)
        curvature = torch.ops.aten.sigmoid_backward((z + 2).addcmul_(z, s, value=-2), s)
        return _times_slope(outer, z), (outer * grad).mul_(curvature)
