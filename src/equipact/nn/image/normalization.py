"""Batch norm and dropout, which treat the channels of a field as one."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from equipact.errors import InputError
from equipact.groups import Group
from equipact.laws import Rep
from equipact.nn.autograd import plain_autograd
from equipact.nn.image.fields import Action, FieldType, join
from equipact.nn.image.layer import Constant, FieldLayer
from equipact.utils.arguments import check_positive, check_share


def _field_of_each_channel(field_type: FieldType) -> Constant:
    sizes = [run.size for run in field_type.runs for _ in range(run.count)]
    return Constant(np.repeat(np.arange(len(sizes)), sizes))


class _FieldBatchNorm(FieldLayer, _BatchNorm):
    # The torch base class lets tools such as `swa_utils.update_bn` find this layer.
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self, group: Group | str, law: Rep | str, *, eps: float = 1e-5, momentum: float | None = 0.1
    ) -> None:
        FieldLayer.__init__(self, group, law)
        check_positive(eps=eps)
        check_share(momentum=momentum)
        _BatchNorm.__init__(self, self.in_type.fields, eps, momentum)
        runs = self.in_type.runs
        self.field = _field_of_each_channel(self.in_type)
        self.centred = Constant(
            np.array([float(r.action == Action.PERMUTES) for r in runs for _ in range(r.count)])
        )

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        if not self.training:
            return F.batch_norm(x, *self._channel_state(), eps=self.eps)
        dtype = torch.promote_types(x.dtype, torch.float32)
        weight, bias = self.weight.to(dtype), (self.bias * self.centred.value).to(dtype)
        # A torch function mode, such as one that pools statistics over processes, must see them.
        watched = torch.overrides.has_torch_function((x,))
        if not plain_autograd(x, weight, bias) or watched or x.device.type not in ("cpu", "cuda"):
            y, mean, var = self._normalise(x, weight, bias)
        else:
            y, mean, var = _FusedNorm.apply(x, weight, bias, self)
        self._track(mean.detach(), var.detach(), x.numel() // x.shape[1])
        return y

    def scale_and_shift(self) -> tuple[Tensor, Tensor]:
        """Return the scale and the shift of each channel in eval mode."""
        mean, var, weight, bias = self._channel_state()
        scale = weight * torch.rsqrt(var + self.eps)
        return scale, bias - mean * scale

    def to_plain(self) -> nn.Module:
        kind = nn.BatchNorm2d if self.dim == 2 else nn.BatchNorm3d
        norm = kind(self.in_channels, self.eps).to(self.weight)
        norm.running_mean, norm.running_var, weight, bias = self._channel_state()
        norm.weight, norm.bias = nn.Parameter(weight), nn.Parameter(bias)
        return norm

    def _channel_state(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        centred, spread = self.centred.value, self._spread
        mean, bias = self.running_mean * centred, self.bias * centred
        return spread(mean), spread(self.running_var), spread(self.weight), spread(bias)

    def _spread(self, per_field: Tensor) -> Tensor:
        return per_field.index_select(0, self.field.value)

    def _field_mean(self, per_channel: Tensor) -> Tensor:
        return join([part.mean(1) for part in self.in_type.split(per_channel, 0)], 0)

    def _pool(self, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """Turn the moments of channels into those of fields."""
        centre = self._field_mean(mean) * self.centred.value
        return centre, self._field_mean(var + (mean - self._spread(centre)).square())

    def _normalise(self, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The definition, in operations that every device, compiler and derivative supports."""
        precise = x.to(weight.dtype)
        var, mean = torch.var_mean(precise, (0, *range(2, x.ndim)), correction=0)
        mean, var = self._pool(mean, var)
        scale = weight * torch.rsqrt(var + self.eps)
        centre, scale, bias = (self.over_pixels(self._spread(v)) for v in (mean, scale, bias))
        return ((precise - centre) * scale + bias).to(x.dtype), mean, var

    def _track(self, mean: Tensor, var: Tensor, pixels: int) -> None:
        sizes = [run.size for run in self.in_type.runs]
        if pixels * min(sizes) < 2:
            raise InputError(
                f"{type(self).__name__} needs more than one value per field to train, but got "
                "one image of one pixel. Use a larger batch, or call eval()."
            )
        self.num_batches_tracked.add_(1)
        rate = 1 / self.num_batches_tracked.to(mean.dtype)
        if self.momentum is not None:
            rate = rate.clamp(min=self.momentum) * (self.momentum > 0)
        parts = var.split([run.count for run in self.in_type.runs])
        unbiased = [v * (pixels * n / (pixels * n - 1)) for v, n in zip(parts, sizes, strict=True)]
        self.running_mean.add_((mean - self.running_mean) * rate)
        self.running_var.add_((join(unbiased, 0) - self.running_var) * rate)


class FieldBatchNorm2d(_FieldBatchNorm):
    """Batch norm with one scale per field: y = weight (x - mean) / sqrt(var + eps) + bias.

    The statistics run over the batch, the pixels and the field's channels. Only fields whose
    channels are permuted (scalar, regular, quotient) have a mean and a bias; the others are
    divided by their root mean square. (N, C, H, W) keeps its shape. The running statistics weigh
    the first 1 / momentum batches alike, so they are usable after a short run.

    >>> norm = FieldBatchNorm2d("C(4)", "2*regular + vector")
    >>> norm(torch.randn(5, 10, 8, 8)).shape, norm.weight.shape
    (torch.Size([5, 10, 8, 8]), torch.Size([3]))
    """

    _only_dim = 2


class FieldBatchNorm3d(_FieldBatchNorm):
    """`FieldBatchNorm2d` for volumes. (N, C, D, H, W) keeps its shape.

    >>> FieldBatchNorm3d("Cube(24)", "regular + vector")(torch.randn(2, 27, 3, 4, 5)).shape
    torch.Size([2, 27, 3, 4, 5])
    """

    _only_dim = 3


class _FusedNorm(torch.autograd.Function):
    """`_FieldBatchNorm._normalise` on torch's much faster batch-norm kernels."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: _FieldBatchNorm
    ) -> tuple[Tensor, Tensor, Tensor]:
        # The scratch statistics make the kernel answer in float32 when x is bfloat16.
        scratch = weight.new_zeros(2, x.shape[1])
        mean, var = norm._pool(*torch.batch_norm_update_stats(x, scratch[0], scratch[1], 0.0))
        ctx.norm = norm
        ctx.save_for_backward(x, weight, bias, mean, var)
        ctx.mark_non_differentiable(mean, var)
        spread = norm._spread
        y = F.batch_norm(x, spread(mean), spread(var), spread(weight), spread(bias), eps=norm.eps)
        return y, mean, var

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, mean, var = ctx.saved_tensors
        norm: _FieldBatchNorm = ctx.norm
        if torch.is_grad_enabled() or not plain_autograd(grad):  # A higher or batched derivative.
            _, pull_back = torch.func.vjp(lambda *v: norm._normalise(*v)[0], x, weight, bias)[:2]
            return *pull_back(grad), None
        if grad.stride() != x.stride():
            grad = torch.empty_like(x).copy_(grad)
        spread = norm._spread
        mean, var = spread(mean), spread(var)
        inverse_std = torch.rsqrt(var + norm.eps)
        scale = spread(weight) * inverse_std
        _, along_x, along_one = torch.ops.aten.native_batch_norm_backward(
            grad, x, scale, None, None, mean, inverse_std, True, norm.eps, [False, True, True]
        )
        # dx = scale (dy - mean(dy) - x_hat mean(dy x_hat)), with means over each field.
        factor = -scale * x.shape[1] / x.numel()
        slope = spread(norm._field_mean(along_x)) * factor
        offset = spread(norm._field_mean(along_one) * norm.centred.value) * factor
        grad_x = F.batch_norm(x, mean, var, slope, offset, eps=norm.eps)
        grad_x.addcmul_(grad, norm.over_pixels(scale.to(x.dtype)))
        sums = [join([p.sum(1) for p in norm.in_type.split(v, 0)], 0) for v in (along_x, along_one)]
        return grad_x, *sums, None


class _FieldDropout(FieldLayer):
    def __init__(self, group: Group | str, law: Rep | str, p: float = 0.5) -> None:
        super().__init__(group, law)
        check_share(p=p)
        self.p = p
        self.field = _field_of_each_channel(self.in_type)

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        if not self.training or self.p == 0:
            return x
        kept = F.dropout(x.new_ones(x.shape[0], self.in_type.fields), self.p)
        return x * self.over_pixels(kept.index_select(1, self.field.value))

    def to_plain(self) -> nn.Module:
        return nn.Identity()


class FieldDropout2d(_FieldDropout):
    """Zero each whole field of each image with probability p, and scale the rest by 1 / (1 - p).

    (N, C, H, W) keeps its shape. Every single draw is equivariant.

    >>> FieldDropout2d("C(4)", "regular", 1.0)(torch.ones(1, 4, 1, 1)).flatten()
    tensor([0., 0., 0., 0.])
    """

    _only_dim = 2


class FieldDropout3d(_FieldDropout):
    """`FieldDropout2d` for volumes. (N, C, D, H, W) keeps its shape.

    >>> FieldDropout3d("Cube(24)", "vector", 1.0)(torch.ones(1, 3, 1, 1, 1)).flatten()
    tensor([0., 0., 0.])
    """

    _only_dim = 3
