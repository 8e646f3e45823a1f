"""The most general equivariant linear map between typed features."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from equipact.errors import ContractError
from equipact.groups import Group
from equipact.laws import Law, Rep, scalar
from equipact.laws.intertwiners import intertwiners
from equipact.nn.typed.fields import TypedLayer

MAX_UNKNOWNS = 4096


class TypedLinear(TypedLayer):
    """y = W x + b, over all W and b that commute with the group.

    x is (..., size of `in_law`). Copies of one irrep mix freely; a reducible representation, such
    as `tensor(2)`, also gives its irreps. An output that no input can reach is refused.

    >>> layer = TypedLinear("O(3)", "4*scalar + 2*vector", "scalar + 5*vector")
    >>> tuple(layer(torch.randn(7, 10)).shape)
    (7, 16)
    """

    def __init__(
        self, group: str | Group, in_law: str | Law, out_law: str | Law, *, bias: bool = True
    ) -> None:
        super().__init__(group, in_law, out_law)
        self.maps = nn.ModuleList()
        self._sources: list[list[int]] = []
        for copies, field in self.out_law.fields:
            bases = [_maps(self.group, source, field) for _, source in self.in_law.fields]
            sources = [number for number, basis in enumerate(bases) if len(basis)]
            if not sources:
                raise ContractError(
                    f"No linear map from {self.in_law} to {field} commutes with {self.group}, so "
                    f"that output could not depend on the input. Add {field} to the input, or "
                    "make it with a TensorProduct."
                )
            self._sources.append(sources)
            constants = _maps(self.group, scalar, field)[..., 0] if bias else np.zeros((0, 1))
            inputs = [(self.in_law.fields[number][0], bases[number]) for number in sources]
            self.maps.append(_FieldMap(copies, inputs, constants))

    def forward(self, x: Tensor) -> Tensor:
        blocks = self._split(x)
        parts = zip(self.maps, self._sources, strict=True)
        return torch.cat([to([blocks[number] for number in used]) for to, used in parts], dim=-1)


class _FieldMap(nn.Module):
    """Everything that reaches one output field."""

    def __init__(
        self,
        copies: int,
        inputs: list[tuple[int, NDArray[np.float64]]],
        constants: NDArray[np.float64],
    ) -> None:
        super().__init__()
        # Not buffers: .float() followed by .double() would lose their precision.
        self._bases = [None if _is_identity(b) else torch.from_numpy(b) for _, b in inputs]
        self._constants = torch.from_numpy(constants)
        fan_in = sum(count * len(basis) for count, basis in inputs)
        self.weight = nn.Parameter(torch.randn(copies, fan_in) / math.sqrt(fan_in))
        self.bias = nn.Parameter(torch.zeros(copies, len(constants))) if len(constants) else None

    def forward(self, blocks: list[Tensor]) -> Tensor:
        columns = [
            x.mT if basis is None else torch.einsum("koi,...ci->...ock", basis.to(x), x).flatten(-2)
            for x, basis in zip(blocks, self._bases, strict=True)
        ]
        y = (torch.cat(columns, dim=-1) @ self.weight.T).mT
        if self.bias is not None:
            y = y + self.bias @ self._constants.to(self.bias)
        return y.flatten(-2)


def _is_identity(basis: NDArray[np.float64]) -> bool:
    count, rows, columns = basis.shape
    return count == 1 and rows == columns and np.allclose(basis[0], np.eye(rows), 0, 1e-12)


def _maps(group: Group, source: Rep, target: Rep) -> NDArray[np.float64]:
    """A basis (n, size of target, size of source) of the matrices that commute with the group."""
    rows, columns = target.size(group), source.size(group)
    if rows * columns > MAX_UNKNOWNS:
        raise ContractError(
            f"A map from {source} to {target} has {rows * columns:,} entries, and the limit is "
            f"{MAX_UNKNOWNS:,}. Use smaller fields."
        )
    return np.asarray(intertwiners(group, source, target) * math.sqrt(rows))
