"""Typed features: plain tensors whose last axis is laid out field by field, as a law says."""

from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.errors import ContractError, InputError
from equipact.groups import Element, Group, parse_group
from equipact.groups.base import Domain
from equipact.laws import Law, Rep, Wigner, direct_sum, parse_rep
from equipact.laws.cartesian import Scalar, Vector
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
        self._fields = [(copies, field.size(self.group)) for copies, field in self.in_law.fields]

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
    widths = [copies * size for copies, size in fields]
    if x.ndim == 0 or x.shape[-1] != sum(widths):
        raise InputError(
            f"{name}: {law} needs a last axis of {sum(widths)}, got shape {tuple(x.shape)}."
        )
    blocks = zip(x.split(widths, dim=-1), fields, strict=True)
    return [block.unflatten(-1, shape) for block, shape in blocks]


def generators(group: Group) -> list[Element]:
    """Elements such that whatever commutes with them commutes with every matrix of the group."""
    rng = np.random.default_rng(0)
    found: list[Element] = []
    for factor in group.factors:
        if factor.kind == "linear" and factor.is_finite:
            found += factor.elements()
        elif factor.kind in ("linear", "scale"):
            found += [probe.element for probe in factor.probes(rng, Domain(), 4)]
    return [replace(g, group=group) for g in found]


def is_invariant(field: Rep, group: Group) -> bool:
    """Whether no element changes any component."""
    identity = np.eye(field.size(group))
    return all(np.allclose(field.matrix(g), identity, atol=1e-9) for g in generators(group))


def check_norm_is_invariant(law: Rep, group: Group, layer: str) -> None:
    for _, field in law.fields:
        matrices = (field.matrix(g) for g in generators(group))
        if not all(np.allclose(m @ m.T, np.eye(len(m)), atol=1e-9) for m in matrices):
            raise ContractError(
                f"{layer} reads the length of each field, but {group} changes the length of "
                f"{field}. Use Gate, or a law that keeps lengths (tensor(2) in place of voigt)."
            )


def spherical_fields(law: Rep, layer: str) -> list[tuple[int, int, int]]:
    """(copies, order, parity) of each field, as an irreducible law of O(3)."""
    found = []
    for copies, field in law.fields:
        if isinstance(field, Wigner):
            found.append((copies, field.order, field.parity))
        elif isinstance(field, Scalar | Vector):
            order = int(isinstance(field, Vector))
            found.append((copies, order, (-1) ** (order + field.odd)))
        else:
            raise ContractError(
                f"{layer} takes irreps(...), scalars and vectors, not {field}. Convert it with a "
                'TypedLinear; tensor(2), for one, is irreps("0e+1e+2e").'
            )
    return found
