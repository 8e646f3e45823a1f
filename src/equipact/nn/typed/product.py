"""Tensor product of two typed features, with learned path weights."""

import math

import torch
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.errors import ContractError
from equipact.laws import Law, Wigner
from equipact.laws.coupling import clebsch_gordan, couples
from equipact.nn.typed.fields import packed, spherical_fields, split_fields


class TensorProduct(nn.Module):
    """z[w, c] = Σ W[u, v, w] C[a, b, c] x[u, a] y[v, b], over every path that O(3) allows.

    x is (..., size of `left`) and y is (..., size of `right`); leading axes broadcast. A path
    needs |l₁ - l₂| ≤ l ≤ l₁ + l₂ and parity p₁p₂. An output that has no path is refused.

    >>> cross = TensorProduct("vector", "vector", "pseudovector")
    >>> tuple(cross(torch.randn(4, 3), torch.randn(4, 3)).shape)
    (4, 3)
    """

    def __init__(self, left: str | Law, right: str | Law, out_law: str | Law) -> None:
        super().__init__()
        self.left, self.right, self.out_law = packed(left), packed(right), packed(out_law)
        lefts, rights, outs = (
            spherical_fields(law, "TensorProduct") for law in (self.left, self.right, self.out_law)
        )
        self._shapes = [[(n, 2 * order + 1) for n, order, _ in side] for side in (lefts, rights)]
        self._paths: list[tuple[int, int, int, Tensor]] = []
        self.weight = nn.ParameterList()
        for k, (copies, order, parity) in enumerate(outs):
            paths = [
                (i, j, a, b, (u, v, copies))
                for i, (u, a, p) in enumerate(lefts)
                for j, (v, b, q) in enumerate(rights)
                if couples(a, b, order) and p * q == parity
            ]
            if not paths:
                raise ContractError(
                    f"No product of {self.left} and {self.right} is a {self.out_law.fields[k][1]}"
                    f"{_other_parity(lefts, rights, order, parity)}."
                )
            fan_in = sum(u * v for *_, (u, v, _) in paths)
            for i, j, a, b, shape in paths:
                table = clebsch_gordan(a, b, order) * math.sqrt(2 * order + 1)
                self._paths.append((i, j, k, torch.from_numpy(table)))
                self.weight.append(torch.randn(shape) / math.sqrt(fan_in))

    @property
    def contract(self) -> Contract:
        return Contract("O(3)", inputs=(self.left, self.right), outputs=self.out_law)

    def extra_repr(self) -> str:
        return f"({self.left}) x ({self.right}) -> {self.out_law}"

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        xs = split_fields("x", x, self._shapes[0], self.left)
        ys = split_fields("y", y, self._shapes[1], self.right)
        fields: dict[int, Tensor] = {}
        for (i, j, k, table), weight in zip(self._paths, self.weight, strict=True):
            coupled = torch.einsum("abc,...vb->...avc", table.to(y), ys[j])
            pairs = torch.einsum("...ua,...avc->...uvc", xs[i], coupled)
            term = torch.einsum("...uvc,uvw->...wc", pairs, weight).flatten(-2)
            fields[k] = fields[k] + term if k in fields else term
        return torch.cat(list(fields.values()), dim=-1)


def _other_parity(
    lefts: list[tuple[int, int, int]], rights: list[tuple[int, int, int]], order: int, parity: int
) -> str:
    if any(couples(a, b, order) for _, a, _ in lefts for _, b, _ in rights):
        return f": parities multiply, so at this order they give only {Wigner(order, -parity)}"
    return ": orders l₁ and l₂ give only |l₁ - l₂| to l₁ + l₂"
