"""The feature types of group CNNs, and class labels that a reflection swaps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import final

import numpy as np
import torch
from torch import Tensor

from equipact.errors import ContractError
from equipact.groups import C, Element, Group, Orthogonal, Polygon, parse_group
from equipact.utils.arguments import whole_number

__all__ = ["irrep", "labels", "quotient", "regular"]
from equipact.groups.closure import fingerprint
from equipact.groups.element import Array, matrix_of
from equipact.groups.rotations import MAX_ORDER, PLANAR_MIRROR, planar_rotation, plane_of
from equipact.laws.base import Shape
from equipact.laws.batched import BatchedElements
from equipact.laws.cartesian import scalar
from equipact.laws.rep import Rep
from equipact.laws.traits import Traits


@final
@dataclass(frozen=True, repr=False)
class Quotient(Rep):
    """One channel per coset `h·subgroup`, in the order of the group's elements.

    g moves the channel of h to that of g·h. With no subgroup this is `regular`.
    """

    subgroup: Group | None = None
    mirror: int = 0

    def size(self, group: Group) -> int:
        return len(_cosets(group.linear or C(1), self.subgroup, self.mirror)[0])

    def matrix(self, g: Element) -> Array:
        if g.group is None or g.group.linear is None:
            raise ContractError(f"{self} needs an element from `group.elements()`.")
        leaders, channel_of = _cosets(g.group.linear, self.subgroup, self.mirror)
        try:
            targets = [channel_of[fingerprint(matrix_of(g) @ leader)] for leader in leaders]
        except KeyError:
            raise ContractError(f"{g.describe()} is not in {g.group}.") from None
        return np.eye(len(leaders))[:, targets]

    def __str__(self) -> str:
        mirror = f", mirror={self.mirror}" if self.mirror else ""
        return "regular" if self.subgroup is None else f"quotient({self.subgroup}{mirror})"


@lru_cache(maxsize=64)
def _cosets(
    group: Group, subgroup: Group | None, mirror: int
) -> tuple[list[Array], dict[bytes, int]]:
    if not group.is_finite:
        raise ContractError(f"regular and quotient need a finite group such as D(4), not {group}.")
    members = [matrix_of(g) for g in group.elements()]
    inner = members[:1] if subgroup is None else [matrix_of(g) for g in subgroup.elements()]
    if not {fingerprint(m) for m in inner} <= {fingerprint(m) for m in members}:
        raise ContractError(f"{subgroup} is not a subgroup of {group}.")
    if mirror:
        if not isinstance(group, Polygon):
            raise ContractError(f"mirror={mirror} counts the mirrors of D(n), not of {group}.")
        inner = [h if np.linalg.det(h) > 0 else members[mirror % group.order] @ h for h in inner]
    leaders: list[Array] = []
    channel_of: dict[bytes, int] = {}
    for member in members:
        if fingerprint(member) not in channel_of:
            channel_of.update({fingerprint(member @ h): len(leaders) for h in inner})
            leaders.append(member)
    return leaders, channel_of


@final
@dataclass(frozen=True, repr=False)
class PlanarIrrep(Rep):
    """Rotates k times as fast as the plane; a reflection reverses x and multiplies by `parity`.

    It has one component where k is 0 or half the number of rotations, and otherwise two.
    """

    frequency: int
    parity: int = 1

    def size(self, group: Group) -> int:
        linear = _planar(group)
        if isinstance(linear, Orthogonal):
            return 2 if self.frequency else 1
        if 2 * self.frequency > linear.order:
            raise ContractError(f"{linear} has irreps of frequency 0 to {linear.order // 2} only.")
        return 2 if 2 * self.frequency % linear.order else 1

    def matrix(self, g: Element) -> Array:
        group = g.group or Orthogonal(2, True)
        planar, axis = matrix_of(g), _planar(group).axis
        if axis is not None:
            planar = plane_of(axis).T @ planar @ plane_of(axis)
        angle = np.arctan2(-planar[0, 1], planar[1, 1])  # the mirror leaves this column alone
        turn = planar_rotation(self.frequency * angle)
        if self.size(group) == 1:
            return turn[:1, :1] * (self.parity if g.det < 0 else 1)
        return turn @ (self.parity * PLANAR_MIRROR) if g.det < 0 else turn

    @property
    def polynomial_degree(self) -> int:
        return self.frequency

    def __str__(self) -> str:
        return f"irrep({self.frequency}{', parity=-1' if self.parity < 0 else ''})"


def _planar(group: Group) -> Polygon | Orthogonal:
    linear = group.linear
    if isinstance(linear, Polygon) or (isinstance(linear, Orthogonal) and linear.n == 2):
        return linear
    raise ContractError(f'irrep(k) needs a planar group, not {group}. In 3-D use irreps("1x1o").')


@final
@dataclass(frozen=True, repr=False)
class Restricted(Rep):
    """Each element acts as it does in the larger group `parent`."""

    law: Rep
    parent: Group

    def size(self, group: Group) -> int:
        return self.law.size(self.parent)

    def matrix(self, g: Element) -> Array:
        return self.law.matrix(replace(g, group=self.parent))

    def __str__(self) -> str:
        return f"restricted({self.law}, {self.parent})"


@final
@dataclass(frozen=True, repr=False)
class Labels(Rep):
    """A reflection turns class i into class `flip[i]`, in scores and in whole-number targets."""

    flip: tuple[int, ...]

    @property
    def rank(self) -> int:
        return 0

    def size(self, group: Group) -> int:
        return len(self.flip)

    def matrix(self, g: Element) -> Array:
        identity = np.eye(len(self.flip))
        return identity[list(self.flip)] if g.det < 0 else identity

    def transform(self, g: Element, value: Tensor) -> Tensor:
        if value.is_floating_point():
            return super().transform(g, value)
        if g.det > 0:
            return value
        flip = torch.tensor(self.flip, device=value.device)
        # Targets outside the classes, such as -100 for "ignore", stay.
        known = (value >= 0) & (value < len(flip))
        return torch.where(known, flip[value.long().clamp(0, len(flip) - 1)].to(value.dtype), value)

    def transform_batch(self, gs: BatchedElements, value: Tensor) -> Tensor:
        if gs.det is None:
            return value
        reflected = gs.det.to(value.device).reshape(-1, *[1] * (value.ndim - 1)) < 0
        return torch.where(reflected, self.transform(Element(-np.eye(1)), value), value)

    @property
    def traits(self) -> Traits:
        return Traits(classes=True)

    def without_parity(self) -> Rep:
        return scalar

    def step_size(self, value: Tensor, spacing: float | None, codes_too: bool) -> Tensor | float:
        return scalar.step_size(value, spacing, codes_too)

    def check(self, group: Group, shape: Shape) -> None:
        return

    def __str__(self) -> str:
        return f"labels(flip={list(self.flip)})"


def quotient(subgroup: str | Group, mirror: int = 0) -> Quotient:
    """Functions on the group that `subgroup` leaves unchanged: |group| / |subgroup| channels.

    With `mirror=j` the subgroup holds the group's mirror r^j·m in place of m. In D(4),
    `quotient(D(1), mirror=1)` is the quotient by a diagonal mirror.
    """
    return Quotient(
        parse_group(subgroup), whole_number("mirror", mirror, 0, MAX_ORDER, ContractError)
    )


def irrep(k: int, parity: int = 1) -> PlanarIrrep:
    """The irreducible representation of frequency k of C(n), D(n), SO(2) or O(2).

    For D(4): A1 is `irrep(0)`, A2 `irrep(0, parity=-1)`, B1 `irrep(2)`, B2 `irrep(2, parity=-1)`
    and E `irrep(1)`, which equals `vector`.
    """
    if parity not in (1, -1):
        raise ContractError(f"parity must be 1 or -1, got {parity!r}.")
    return PlanarIrrep(whole_number("The frequency", k, 0, MAX_ORDER, ContractError), int(parity))


def labels(flip: Sequence[int]) -> Labels:
    """Classes that a reflection swaps, such as left and right hand: `labels(flip=[1, 0])`."""
    swaps = tuple(
        whole_number("Each class in flip", i, 0, len(flip) - 1, ContractError) for i in flip
    )
    if not swaps or any(swaps[target] != source for source, target in enumerate(swaps)):
        raise ContractError(f"flip must swap classes in pairs, as [1, 0, 2] does; got {flip}.")
    return Labels(swaps)


regular = Quotient()
