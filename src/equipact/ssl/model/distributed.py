"""Differentiable all-gather of negatives, and synchronised batch norm on any device."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_PIXEL_AXES = (((0, 2, 3),), ((0, 2, 3, 4),))


def processes() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class _Sum(torch.autograd.Function):
    """The sum over processes. Every process's loss depends on it, so gradients are summed too."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        total = value.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _sum(gradient)


_sum: Callable[[Tensor], Tensor] = _Sum.apply


def own_rows(count: int, device: torch.device) -> tuple[slice, int]:
    """Return where this process's `count` rows lie among those of all, and how many those are."""
    if processes() == 1:
        return slice(0, count), count
    counts = torch.zeros(processes(), dtype=torch.int64, device=device)
    counts[dist.get_rank()] = count
    dist.all_reduce(counts)
    start = int(counts[: dist.get_rank()].sum())
    return slice(start, start + count), int(counts.sum())


def gather(rows: Tensor) -> tuple[Tensor, slice]:
    """Return the rows of all processes, with gradients, and where this one's lie among them."""
    own, total = own_rows(len(rows), rows.device)
    if processes() == 1:
        return rows, own
    return _sum(functional.pad(rows, (0, 0, own.start, total - own.stop))), own


def synchronised_batch_norm() -> AbstractContextManager[Any]:
    """Within this block, batch norm in training uses the batches of all processes, on any device.

    No module is replaced, so it covers subclasses, our group layers and whatever calls
    `F.batch_norm`. With one process it does nothing.

    >>> with synchronised_batch_norm():
    ...     torch.nn.BatchNorm1d(3)(torch.randn(4, 3)).shape
    torch.Size([4, 3])
    """
    return _Synchronised() if processes() > 1 else nullcontext()


class _Synchronised(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is torch.var_mean and args[1:] in _PIXEL_AXES and kwargs == {"correction": 0}:
            # This is how our field batch norms take their statistics.
            return tuple(moment.to(args[0]) for moment in _moments(args[0])[:2])
        return (_batch_norm if func is functional.batch_norm else func)(*args, **kwargs or {})


def _moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each channel's variance, mean and number of values, over all processes."""
    variance, mean = torch.var_mean(x, (0, *range(2, x.ndim)), correction=0)
    # In float64, subtracting the squared mean from the mean square loses nothing that matters.
    variance, mean = variance.double(), mean.double()
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
    count, total, squares = _sum(moments * (x.numel() // x.shape[1]))
    mean = total / count
    return (squares / count - mean.square()).clamp(min=0), mean, count


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not training:
        return functional.batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean, count = _moments(wide)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = (-1, *[1] * (x.ndim - 2))
    return torch.addcmul(shift.to(wide).view(shape), wide, scale.to(wide).view(shape)).to(x.dtype)
