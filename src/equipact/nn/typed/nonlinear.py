"""Equivariant nonlinearities and normalisation: each scales whole fields."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equipact.groups import Group, parse_group
from equipact.laws import Law, scalar
from equipact.nn.typed.fields import TypedLayer, check_norm_is_invariant, is_invariant, packed
from equipact.utils.arguments import check_positive

Activation = Callable[[Tensor], Tensor]


class Gate(TypedLayer):
    """Invariant fields become activation(s); every other field v becomes sigmoid(g) · v.

    The input is `law` followed by one scalar g for each gated field; `.in_law` spells that out.

    >>> gate = Gate("O(3)", "4*scalar + 2*vector")
    >>> gate.in_law
    4*scalar + 2*vector + 2*scalar
    >>> tuple(gate(torch.randn(5, 12)).shape)
    (5, 10)
    """

    def __init__(
        self, group: str | Group, law: str | Law, *, activation: Activation = F.silu
    ) -> None:
        out_law = packed(law)
        gates = [0 if is_invariant(field, parse_group(group)) else n for n, field in out_law.fields]
        super().__init__(group, out_law + sum(gates) * scalar if any(gates) else out_law, out_law)
        self.activation = activation
        self._gates = gates
        # Not taken from in_law, where the gates may have merged with scalars before them.
        self._fields = [*out_law.layout(self.group), (sum(gates), 1)]

    def forward(self, x: Tensor) -> Tensor:
        *blocks, logits = self._split(x)
        gates = logits.sigmoid().split(self._gates, dim=-2)
        parts = [
            (block * gate if count else self.activation(block)).flatten(-2)
            for block, gate, count in zip(blocks, gates, self._gates, strict=True)
        ]
        return torch.cat(parts, dim=-1)


class NormActivation(TypedLayer):
    """v -> v · activation(|v| + b) for each field, with a learned b. The shape is unchanged.

    >>> tuple(NormActivation("O(3)", "2*vector + tensor(2)")(torch.zeros(5, 15)).shape)
    (5, 15)
    """

    def __init__(
        self, group: str | Group, law: str | Law, *, activation: Activation = torch.sigmoid
    ) -> None:
        super().__init__(group, law, law)
        check_norm_is_invariant(self.in_law, self.group, "NormActivation")
        self.activation = activation
        self.bias = nn.ParameterList(torch.zeros(copies, 1) for copies, _ in self._fields)

    def forward(self, x: Tensor) -> Tensor:
        parts = []
        for block, bias in zip(self._split(x), self.bias, strict=True):
            length = (block.square().sum(-1, keepdim=True) + 1e-6).sqrt()
            parts.append((block * self.activation(length + bias)).flatten(-2))
        return torch.cat(parts, dim=-1)


class TypedLayerNorm(TypedLayer):
    """v -> w · v / sqrt(mean |v|² + eps), the mean being over the copies and components of a field.

    Only invariant fields get a bias. Rows are independent, so training and evaluation agree.

    >>> y = TypedLayerNorm("O(3)", "4*vector")(50 * torch.randn(5, 12))
    >>> round(y.square().mean().item(), 3)
    1.0
    """

    def __init__(self, group: str | Group, law: str | Law, *, eps: float = 1e-5) -> None:
        super().__init__(group, law, law)
        check_norm_is_invariant(self.in_law, self.group, "TypedLayerNorm")
        check_positive(eps=eps)
        self.eps = eps
        self.weight = nn.ParameterList(torch.ones(copies, 1) for copies, _ in self._fields)
        self.bias = nn.ParameterDict()
        for number, (_, field) in enumerate(self.in_law.fields):
            if is_invariant(field, self.group):
                self.bias[str(number)] = nn.Parameter(torch.zeros(self._fields[number]))

    def forward(self, x: Tensor) -> Tensor:
        parts = []
        for number, block in enumerate(self._split(x)):
            power = block.square().mean((-2, -1), keepdim=True)
            y = block * (power + self.eps).rsqrt() * self.weight[number]
            parts.append(
                (y + self.bias[str(number)] if str(number) in self.bias else y).flatten(-2)
            )
        return torch.cat(parts, dim=-1)
