"""What all image layers share: their types, their contract, and export to plain torch."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, fx, nn

from equipact.contracts import Contract
from equipact.errors import InputError
from equipact.groups import Group
from equipact.laws import Law, Rep, direct_sum, image, restricted, scalar
from equipact.nn.arguments import check_floats
from equipact.nn.image.fields import FieldType


class FieldLayer(nn.Module):
    """A map between feature maps, (N, C, H, W) or (N, C, D, H, W), with typed channels."""

    pooled = False
    """Whether the output is (N, C), without pixels."""

    _only_dim: ClassVar[int | None] = None  # None takes the group's number of spatial axes
    _traced_by_parent = False  # for a forward whose other arguments `to_plain` would lose

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # An inherited `to_plain` would export the parent's forward, so a new one is traced.
        if "forward" in vars(cls) and "to_plain" not in vars(cls):
            cls.to_plain = FieldLayer.to_plain  # type: ignore[method-assign]

    def __init__(
        self, group: Group | str, in_law: Rep | str, out_law: Rep | str | None = None
    ) -> None:
        nn.Module.__init__(self)
        self.in_type = FieldType.parse(group, in_law, self._only_dim)
        self.out_type = self.in_type if out_law is None else FieldType.parse(group, out_law)

    @property
    def group(self) -> Group:
        """The group that the layer commutes with: after a restriction, the subgroup."""
        return self.out_type.group

    @property
    def dim(self) -> int:
        """The number of spatial axes."""
        return self.in_type.dim

    @property
    def in_law(self) -> Rep:
        return self.in_type.law

    @property
    def out_law(self) -> Rep:
        return self.out_type.law

    @property
    def in_channels(self) -> int:
        return self.in_type.channels

    @property
    def out_channels(self) -> int:
        return self.out_type.channels

    @property
    def contract(self) -> Contract:
        source = self.in_law
        if self.in_type.group != self.group and not self.in_type.invariant:
            source = restricted(source, self.in_type.group)
        target: Law = image(self.out_law)
        if self.pooled:
            # As a sum, since a lone tensor(2) would mean (N, 2, 2).
            target = scalar if self.out_type.invariant else direct_sum(self.out_law.fields)
        return Contract(self.group, inputs=image(source), outputs=target)

    def check(self, x: Tensor) -> None:
        """Refuse a tensor that is not a batch of maps of the input type."""
        if isinstance(x, fx.Proxy):
            return
        check_floats("x", x)
        if x.ndim != 2 + self.dim or x.shape[1] != self.in_channels:
            axes = ", ".join("DHW"[-self.dim :])
            raise InputError(
                f"{type(self).__name__} takes {self.in_type}, which has shape "
                f"(N, {self.in_channels}, {axes}), but got {tuple(x.shape)}. "
                "Put the batch on axis 0 and the channels on axis 1."
            )

    def over_pixels(self, values: Tensor) -> Tensor:
        """Give (..., C) values an axis of length 1 for each spatial axis."""
        return values[(..., *[None] * self.dim)]

    def export(self) -> nn.Module:
        """Return a copy for inference, made of torch's own modules, with batch norm folded.

        It computes what this layer does in eval mode, at any image size, and runs and unpickles
        without Equipact. Training it further would lose the symmetry.
        """
        with torch.no_grad():
            return copy.deepcopy(self).eval().to_plain().eval()

    def to_plain(self) -> nn.Module:
        """Do the work of `export` on a copy in eval mode, which this may use up."""
        _make_children_plain(self)
        return fx.symbolic_trace(self)

    def extra_repr(self) -> str:
        types = [self.in_law] if self.in_type == self.out_type else [self.in_law, self.out_law]
        return f"{self.group}: {' -> '.join(map(str, types))}"


def _make_children_plain(module: nn.Module) -> None:
    """Replace our layers at any depth, such as those in an `nn.ModuleList`."""
    for name, child in module._modules.items():
        if isinstance(child, FieldLayer):
            module._modules[name] = child if child._traced_by_parent else child.to_plain()
        elif child is not None:
            _make_children_plain(child)


def plain_convolution(weight: Tensor, bias: Tensor | None, **options: Any) -> nn.Module:
    """Return an `nn.Conv2d` or `nn.Conv3d` with these values, drawing no random numbers."""
    rows, columns, size, *others = weight.shape
    kind = nn.Conv2d if len(others) == 1 else nn.Conv3d
    layer = kind(columns, rows, size, bias=bias is not None, device="meta", **options)
    layer.weight = nn.Parameter(weight.contiguous())
    if bias is not None:
        layer.bias = nn.Parameter(bias)
    return layer


class Constant(nn.Module):
    """A fixed array that follows the model's device and dtype, and stays out of its state dict."""

    value: Tensor

    def __init__(self, exact: np.ndarray) -> None:
        super().__init__()
        self.exact = exact
        dtype = torch.get_default_dtype() if exact.dtype.kind == "f" else None
        self.register_buffer("value", torch.tensor(exact, dtype=dtype), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Cast from the original: `.double()` must not inherit the rounding of float32.
        moved = fn(self.value)
        if moved is not self.value:
            self.value = torch.tensor(self.exact, dtype=moved.dtype, device=moved.device)
        return self
