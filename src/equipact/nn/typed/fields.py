"""Typed features: plain tensors whose last axis is laid out field by field, as a law says."""

import numpy as np
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.errors import ContractError, InputError
from equipact.groups import Group, parse_group
from equipact.laws import Law, Rep, direct_sum, parse_rep
from equipact.laws.intertwiners import is_orthogonal, matrices
from equipact.laws.rep import unpack
from equipact.nn.arguments import check_floats


class TypedLayer(nn.Module):
    """A map from (..., size of `in_law`) to (..., size of `out_law`) that commutes with `group`."""

    def __init__(self, group: str | Group, in_law: str | Law, out_law: str | Law) -> None:
        super().__init__()
        self.group = parse_group(group)
        if self.group.dim is None:
            raise ContractError(f"Typed features need a group that moves space; got {self.group}.")
        self.in_law, self.out_law = packed(in_law), packed(out_law)
        self.in_features = self.in_law.size(self.group)
        self.out_features = self.out_law.size(self.group)
        self._fields = self.in_law.layout(self.group)

    @property
    def contract(self) -> Contract:
        return Contract(self.group, inputs=self.in_law, outputs=self.out_law)

    def extra_repr(self) -> str:
        return f"{self.group}, {self.in_law} -> {self.out_law}"

    def _split(self, x: Tensor) -> list[Tensor]:
        return split_fields("x", x, self._fields, self.in_law)


def packed(law: str | Law) -> Rep:
    """The law as columns, so that `tensor(2)` is 9 of them and `scalar` exactly one."""
    return direct_sum(parse_rep(law).fields)


def split_fields(name: str, x: Tensor, fields: list[tuple[int, int]], law: Rep) -> list[Tensor]:
    """Split the last axis into one (..., copies, size) block for each field."""
    check_floats(name, x)
    if x.shape[-1:] != (width := sum([copies * size for copies, size in fields]),):
        raise InputError(f"{name}: {law} needs a last axis of {width}, got shape {tuple(x.shape)}.")
    return unpack(x, fields)


def is_invariant(field: Rep, group: Group) -> bool:
    """Whether no element changes any component."""
    return np.allclose(matrices(group, field), np.eye(field.size(group)), atol=1e-9)


def check_norm_is_invariant(law: Rep, group: Group, layer: str) -> None:
    for field in law.primitives:
        if not is_orthogonal(group, field):
            raise ContractError(
                f"{layer} reads the length of each field, but {group} changes the length of "
                f"{field}. Use Gate, or a law that keeps lengths (tensor(2) in place of voigt)."
            )


def spherical_fields(law: Rep, layer: str) -> list[tuple[int, int, int]]:
    """(copies, order, parity) of each field, as an irrep of O(3)."""
    found = []
    for copies, field in law.fields:
        if field.spherical is None:
            raise ContractError(
                f"{layer} takes irreps(...), scalars and vectors, not {field}. Convert it with a "
                'TypedLinear; tensor(2), for one, is irreps("0e+1e+2e").'
            )
        found.append((copies, *field.spherical))
    return found
