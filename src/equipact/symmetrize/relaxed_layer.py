"""A free linear path beside one of our equivariant layers."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.errors import ContractError
from equipact.laws.intertwiners import keeps_lengths
from equipact.symmetrize.relaxation import Relaxation, Weight


class RelaxedLayer(nn.Module):
    """`layer(x) + weight · W x`, for a `TypedLinear` or a group convolution, and a free W.

    W starts at zero, and its gain (the operator norm, or for a filter an upper limit of it) is
    held to `cap`. The layer's defect is then at most `bound · |x|`, where `bound` is
    `2 · weight · gain` and |x| is the length of one row or one image. `weight` is as in `Relaxed`.

    Bounds of layers do not multiply to a useful one for a network: use `Relaxed` for that.

    >>> from equipact.nn import TypedLinear
    >>> layer = RelaxedLayer(TypedLinear("O(3)", "2*vector", "vector"), weight=0.1, cap=1.0)
    >>> tuple(layer(torch.randn(4, 6)).shape), layer.bound
    ((4, 3), 0.0)
    """

    def __init__(
        self, layer: nn.Module, *, weight: Weight = "learnt", cap: float | None = None
    ) -> None:
        super().__init__()
        self.layer: Any = layer
        self.relaxation = Relaxation(weight, cap)
        self.free = nn.Parameter(next(layer.parameters(), torch.empty(0)).new_zeros(self._shape()))
        typed: Any = layer
        for law in (typed.in_law, typed.out_law):
            if not keeps_lengths(law, typed.group):
                raise ContractError(
                    f"{self.layer.group} changes the length of {law}, so the defect has no bound. "
                    "Use a law that keeps lengths (tensor(2) for voigt), and leave out Scale."
                )

    @property
    def contract(self) -> Contract:
        contract: Contract = self.layer.contract
        return contract

    @property
    def weight(self) -> Tensor:
        """The present weight of the free path. It has a gradient if it is learnt."""
        return self.relaxation.weight()

    @property
    def bound(self) -> float:
        """The largest absolute defect for an input of unit length, with the present W."""
        return 2 * self.weight.item() * min(self._gain().item(), self.relaxation.cap or math.inf)

    def step(self) -> None:
        """Advance a scheduled weight. The count is saved in the state dict."""
        self.relaxation.steps += 1

    def forward(self, x: Tensor) -> Tensor:
        strict: Tensor = self.layer(x)
        free = self.weight * self.free
        if self.relaxation.cap is not None:
            free = free * self.relaxation.limit(self._gain()).to(free.dtype)
        path: Tensor = self.layer.convolve(x, free) if free.ndim > 2 else x @ free.T
        return strict + path

    def _gain(self) -> Tensor:
        matrix = self.free.flatten(1).to(torch.promote_types(self.free.dtype, torch.float32))
        # A pixel lies in one window for each tap, which bounds the patches' length against x's.
        overlap = math.sqrt(self.free[0, 0].numel())
        if (cap := self.relaxation.cap) is not None:
            # Well below the cap the gain has no effect, and at W = 0 it has no second derivative.
            matrix = torch.where(overlap * matrix.detach().norm() < cap, matrix.detach(), matrix)
        gain: Tensor = overlap * torch.linalg.matrix_norm(matrix, 2)
        return gain

    def _shape(self) -> tuple[int, ...]:
        layer = self.layer
        if hasattr(layer, "convolve") and hasattr(layer, "in_law"):
            if layer.windows.padding_mode != "zeros":
                raise ContractError(
                    'The bound needs padding_mode="zeros": other modes count some pixels twice.'
                )
            return layer.out_channels, layer.in_channels, *layer.kernel_shape
        if hasattr(layer, "in_features") and hasattr(layer, "in_law"):
            return layer.out_features, layer.in_features
        raise ContractError(
            f"RelaxedLayer takes a TypedLinear, a GroupConv2d or a GroupConv3d, got "
            f"{type(layer).__name__}. For any other model, use eq.Relaxed."
        )
