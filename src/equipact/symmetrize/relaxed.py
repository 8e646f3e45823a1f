"""Let a model depart from its symmetry, by no more than a stated amount."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from equipact.contracts import Contract
from equipact.contracts.leaves import Leaf, flatten
from equipact.errors import ContractError
from equipact.groups import Orthogonal
from equipact.laws.arrays import to_tensor
from equipact.laws.intertwiners import keeps_lengths
from equipact.symmetrize.frame_average import FrameAverage
from equipact.symmetrize.group_average import GroupAverage
from equipact.symmetrize.relaxation import Relaxation, Weight
from equipact.symmetrize.wrapper import Call, Wrapper, added


def average(model: Callable[..., Any], contract: Contract) -> FrameAverage | GroupAverage:
    """Average over frames where the inputs have some, and otherwise over the group."""
    fields = [field for law in flatten(contract.inputs).values() for field in law.primitives]
    has_frames = any(field.traits.spatial or field.traits.manifold for field in fields)
    if has_frames and isinstance(contract.group.linear, Orthogonal):
        return FrameAverage(model, contract)
    return GroupAverage(model, contract)


class Relaxed(Wrapper):
    """`strict(x) + weight · clip(free(x))`: a module that is called like `model`.

    `strict` is the average of `model` over the group, and `free` is what averaging removed, so
    weight 0 is exactly equivariant and weight 1 is `model` itself. If `model` meets the contract
    already, give a `residual`: any module with the same inputs and outputs, as the free path.

    `weight` is a number, a function of the count of `step()` calls, or "learnt"; add a multiple of
    `.weight` to the loss to keep a learnt one small. `cap` is in the outputs' units, and limits the
    length of each scalar, vector or pixel of the free path. Then none of them has a defect
    `|f(g·x) - g·f(x)|` above `bound = 2 · weight · cap`, on any input, whatever is learnt.

    >>> stretch = lambda v: v * torch.tensor([2.0, 1.0])
    >>> model = Relaxed(stretch, Contract("C(4)", "vector", "vector"), weight=0.5, cap=0.1)
    >>> model(torch.tensor([1.0, 0.0])), model.bound
    (tensor([1.5500, 0.0000]), 0.1)
    """

    def __init__(
        self,
        model: Callable[..., Any],
        contract: Contract,
        *,
        weight: Weight = "learnt",
        cap: float | None = None,
        residual: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, contract)
        self.relaxation = Relaxation(weight, cap)
        self.residual = residual
        for law in flatten(contract.outputs).values():
            if any(field.traits.manifold for field in law.primitives):
                raise ContractError(
                    f"A {law} plus a free part is no rotation. Relax a vector that it is made of."
                )
        if residual is None:
            self.model = average(model, contract)
        for law in flatten(contract.outputs).values() if cap is not None else ():
            if not keeps_lengths(law, contract.group):
                raise ContractError(
                    f"{contract.group} changes the length of {law}, so a cap would bound nothing. "
                    "Use a law that keeps lengths (tensor(2) for voigt), and leave out Scale."
                )

    @property
    def weight(self) -> Tensor:
        """The present weight of the free path. It has a gradient if it is learnt."""
        return self.relaxation.weight()

    @property
    def bound(self) -> float:
        """The largest absolute defect, rounding aside. Infinite where nothing is guaranteed."""
        weight = self.weight.item()
        if not getattr(self.model, "exact", True):
            return math.inf
        return 2 * weight * (self.relaxation.cap or math.inf) if weight else 0.0

    def step(self) -> None:
        """Advance a scheduled weight. The count is saved in the state dict."""
        self.relaxation.steps += 1

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        call = Call.of(self, args, kwargs)
        leaves = call.leaves()
        strict = call.with_leaves(leaves)
        if self.residual is not None:
            free = replace(call, model=self.residual).with_leaves(leaves).leaves
        else:
            assert isinstance(self.model, Wrapper)
            whole = replace(call, model=self.model.model).with_leaves(leaves).leaves
            free = added(whole, [replace(leaf, value=-leaf.value) for leaf in strict.leaves])
        scaled = [replace(leaf, value=self._scaled(leaf)) for leaf in free]
        return strict.with_leaves(added(strict.leaves, scaled))

    def _scaled(self, leaf: Leaf) -> Tensor:
        value = to_tensor(leaf.value)
        axes = leaf.law.component_axes(self.contract.group)
        size = value.abs()
        if axes and (cap := self.relaxation.cap) is not None:
            # Short vectors are left as they are, and a length has no second derivative at zero.
            short = size.detach().sum(axes, keepdim=True) < cap
            size = torch.linalg.vector_norm(value.masked_fill(short, cap), dim=axes, keepdim=True)
            size = size.masked_fill(short, 0)
        return self.weight.to(value.dtype) * self.relaxation.limit(size) * value
