"""A chain of typed layers, checked for matching types when it is built."""

import numpy as np
from torch import Tensor, nn

from equipact.errors import ContractError
from equipact.groups import Group
from equipact.laws import Rep
from equipact.laws.intertwiners import matrices
from equipact.nn.typed.fields import TypedLayer, is_invariant


class TypedSequential(TypedLayer):
    """Apply layers in turn. Each must take what the one before gives, under the same group.

    A plain torch module is allowed only where every feature is invariant and the width is kept.

    >>> import torch
    >>> from equipact.nn import Gate, TypedLinear
    >>> gate = Gate("O(3)", "8*scalar + 4*vector")
    >>> block = TypedSequential(TypedLinear("O(3)", "scalar + vector", gate.in_law), gate)
    >>> tuple(block(torch.randn(5, 4)).shape)
    (5, 20)
    """

    def __init__(self, *layers: nn.Module) -> None:
        if not layers or not isinstance(layers[0], TypedLayer):
            raise ContractError("A TypedSequential starts with a typed layer, such as TypedLinear.")
        group, law = layers[0].group, layers[0].out_law
        for number, layer in enumerate(layers[1:], start=1):
            place = f"Layer {number} ({type(layer).__name__})"
            if not isinstance(layer, TypedLayer):
                if type(layer) is not nn.Identity:
                    _check_plain(place, layer, law, group)
                continue
            if layer.group != group:
                raise ContractError(f"{place} is built for {layer.group}, and layer 0 for {group}.")
            if not _same(law, layer.in_law, group):
                raise ContractError(
                    f"{place} takes {layer.in_law}, but is given {law}. "
                    "Put a TypedLinear between them."
                )
            law = layer.out_law
        super().__init__(group, layers[0].in_law, law)
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layers(x)
        return y


def _check_plain(place: str, layer: nn.Module, law: Rep, group: Group) -> None:
    for _, field in law.fields:
        if not is_invariant(field, group):
            raise ContractError(
                f"{place} is elementwise, which is not equivariant on {field}. "
                "Use Gate, NormActivation, TypedLayerNorm or TypedLinear."
            )
    size = law.size(group)
    if isinstance(layer, nn.Linear) and layer.weight.shape != (size, size):
        raise ContractError(f"{place} changes the width from {size}. Use a TypedLinear.")


def _same(given: Rep, taken: Rep, group: Group) -> bool:
    """Whether two laws act alike, as `vector` and `irreps("1o")` do."""
    if given == taken or given.size(group) != taken.size(group):
        return given == taken
    return np.allclose(matrices(group, given), matrices(group, taken))
