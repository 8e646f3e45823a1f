"""The equivariant part of a linear map or of a convolution filter."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.errors import ContractError
from equipact.groups import Element, Group, parse_group
from equipact.laws import Rep, parse_rep
from equipact.laws.pixels import move_pixels

# Each step halves, on average, the squared norm of what is left to remove.
_HALVINGS = 160


def project_linear(
    weight: Any, group: str | Group, in_law: str | Rep, out_law: str | Rep
) -> Tensor:
    """Return the mean of `out(g) @ weight @ in(g)⁻¹` over a finite or compact group.

    `weight` is (outputs, inputs), as in `torch.nn.Linear`. For orthogonal laws the result is the
    nearest equivariant map. It is differentiable. A bias is a map from `"scalar"`.

    >>> project_linear(torch.tensor([[2.0, 0.0], [0.0, 1.0]]), "C(4)", "vector", "vector")
    tensor([[1.5000, 0.0000],
            [0.0000, 1.5000]])
    """
    linear = _linear_part(group)
    tensor = torch.as_tensor(weight)
    return _average(tensor, linear, _channel_action(tensor, linear, in_law, out_law, 0))


def project_filter(
    weight: Any, group: str | Group, in_law: str | Rep, out_law: str | Rep
) -> Tensor:
    """Return the mean of `out(g) @ K(g⁻¹u) @ in(g)⁻¹` over a group that keeps the pixel grid.

    `weight` is (outputs, inputs, height, width), as in `torch.nn.Conv2d`, with a depth before the
    height under a 3-D group. A convolution with the result is equivariant between `image(in_law)`
    and `image(out_law)`.

    >>> corner = torch.tensor([[[[4.0, 0.0], [0.0, 0.0]]]])
    >>> project_filter(corner, "C(4)", "scalar", "scalar")[0, 0]
    tensor([[1., 1.],
            [1., 1.]])
    """
    linear = _linear_part(group)
    if not (linear.is_finite and all(g.on_grid for g in linear.elements())):
        raise ContractError(
            f"{linear} rotates pixels off their grid, where no filter is exactly equivariant. "
            "Project onto C(4) or D(4), or use eq.nn.GroupConv2d, whose basis is band-limited."
        )
    tensor = torch.as_tensor(weight)
    on_channels = _channel_action(tensor, linear, in_law, out_law, linear.dim or 2)
    if any(move_pixels(g, tensor).shape != tensor.shape for g in linear.elements()):
        raise ContractError(f"{linear} needs a square filter, got shape {tuple(tensor.shape)}.")
    return _average(tensor, linear, lambda g, kernel: on_channels(g, move_pixels(g, kernel)))


def _linear_part(group: str | Group) -> Group:
    whole = parse_group(group)
    if (linear := whole.linear) is None or whole.has("scale"):
        raise ContractError(
            f"Cannot project onto {group}. Give rotations or reflections, and no Scale."
        )
    return linear


def _channel_action(
    weight: Tensor, group: Group, in_law: str | Rep, out_law: str | Rep, pixel_axes: int
) -> Callable[[Element, Tensor], Tensor]:
    source, target = parse_rep(in_law), parse_rep(out_law)
    channels = (target.size(group), source.size(group))
    if not (source.is_linear and target.is_linear):
        raise ContractError("A linear map cannot follow translations. Use vector for point.")
    if weight.shape[:2] != channels or weight.ndim != 2 + pixel_axes:
        raise ContractError(
            f"A map from {source} to {target} under {group} needs {2 + pixel_axes} axes that start "
            f"with (outputs, inputs) = {channels}, got shape {tuple(weight.shape)}."
        )

    def act(g: Element, value: Tensor) -> Tensor:
        left, right = (value.new_tensor(m) for m in (target.matrix(g), source.matrix(g.inverse())))
        return torch.einsum("ab,bc...,cd->ad...", left, value, right)

    return act


def _average(weight: Tensor, group: Group, act: Callable[[Element, Tensor], Tensor]) -> Tensor:
    mean = weight.cpu().double()
    if group.is_finite:
        elements = group.elements()
        mean = sum((act(g, mean) for g in elements), torch.zeros_like(mean)) / len(elements)
    else:
        rng = np.random.default_rng(0)
        for _ in range(_HALVINGS):
            mean = (mean + act(group.sample(rng), mean)) / 2
    return mean.to(weight.dtype if weight.is_floating_point() else mean.dtype).to(weight.device)
