"""The type of a feature map: a finite group, and how it acts on each run of channels."""

import enum
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor

from equipact.errors import ContractError
from equipact.groups import Group, Polygon, parse_group
from equipact.laws import Rep, direct_sum, parse_rep
from equipact.laws.intertwiners import is_orthogonal, matrices
from equipact.laws.rep import unpack

MAX_ELEMENTS = 64


class Action(enum.IntEnum):
    """What a group does to a field's channels. Each kind is a special case of the next."""

    PERMUTES = 0
    PERMUTES_AND_FLIPS = 1
    ROTATES = 2


@dataclass(frozen=True)
class Run:
    """`count` consecutive fields of one kind, each of `size` channels."""

    kind: Rep
    count: int
    size: int
    action: Action

    @property
    def channels(self) -> int:
        return self.count * self.size


@dataclass(frozen=True)
class FieldType:
    """Two feature maps can be summed exactly when their types are equal."""

    group: Group
    runs: tuple[Run, ...]

    @classmethod
    def parse(cls, group: Group | str, law: Rep | str, dim: int | None = None) -> Self:
        finite = grid_group(group, dim)
        runs = [
            Run(kind, count, kind.size(finite), _action(finite, kind))
            for count, kind in parse_rep(law).fields
        ]
        return cls(finite, tuple(runs))

    @property
    def dim(self) -> int:
        """The number of spatial axes."""
        return self.group.dim or 2

    @property
    def law(self) -> Rep:
        if self.fields == 1:
            return self.runs[0].kind
        return direct_sum((run.count, run.kind) for run in self.runs)

    @property
    def layout(self) -> list[tuple[int, int]]:
        return [(run.count, run.size) for run in self.runs]

    @property
    def channels(self) -> int:
        return sum([run.channels for run in self.runs])

    @property
    def fields(self) -> int:
        return sum([run.count for run in self.runs])

    @property
    def invariant(self) -> bool:
        """Whether every element leaves every channel as it is."""
        return all(run.size == 1 and run.action == Action.PERMUTES for run in self.runs)

    def acts_like(self, other: "FieldType") -> bool:
        """Whether the channels transform alike, as `vector` and `irrep(1)` do."""
        if self.group != other.group or self.channels != other.channels:
            return False
        return self == other or np.allclose(
            matrices(self.group, self.law), matrices(other.group, other.law)
        )

    def split(self, x: Tensor, axis: int = 1) -> list[Tensor]:
        """Return one view per run, with the channel axis unfolded to (field, component)."""
        return unpack(x, self.layout, axis)

    def __str__(self) -> str:
        return f"{self.law} under {self.group}"


def join(parts: list[Tensor], axis: int = 1) -> Tensor:
    """Concatenate, without the copy when there is one part."""
    return torch.cat(parts, axis) if len(parts) > 1 else parts[0]


def planar_group(group: Group | str) -> Polygon:
    """Parse C(n) or D(n), and refuse any other group."""
    return cast(Polygon, grid_group(group, 2))


def grid_group(group: Group | str, dim: int | None = None) -> Group:
    """Parse a group that layers on a grid of `dim` axes can keep, by default of the group's own."""
    parsed = parse_group(group)
    if (dim or parsed.dim) == 3:
        _check_volume_group(parsed)
    elif not isinstance(parsed, Polygon) or parsed.dim != 2:
        other = " For volumes, use the 3d layers." if parsed.dim == 3 else ""
        raise ContractError(
            f"Image layers need a planar group C(n) or D(n), got {parsed}. C(4) and D(4) are "
            f"exact on the pixel grid; C(8), C(16) or D(8) stand in for SO(2) or O(2).{other}"
        )
    if len(parsed.elements()) > MAX_ELEMENTS:
        raise ContractError(
            f"{parsed} is past the limit of {MAX_ELEMENTS} elements for image layers. "
            "Use a coarser group, such as C(16) or D(16)."
        )
    return parsed


def preserves_grid(group: Group) -> bool:
    """Whether every element of a finite group sends pixels to pixels."""
    return all(g.on_grid for g in group.elements())


def _check_volume_group(group: Group) -> None:
    is_finite = group.dim == 3 and group.linear == group and group.is_finite
    is_axial = isinstance(group, Polygon) and np.count_nonzero(group.axis or ()) == 1
    if not (is_finite and (is_axial or preserves_grid(group))):
        raise ContractError(
            f"Volume layers need Cube(24), Cube(48), a subgroup of those, or a planar group about "
            f"x, y or z, such as D(4, axis=z); got {group}. C(1, axis=z) has no symmetry."
        )


def _action(group: Group, kind: Rep) -> Action:
    stack = matrices(group, kind)
    if not is_orthogonal(group, kind):
        raise ContractError(
            f"{kind} is not orthogonal under {group}, so it has no invariant norm and cannot "
            "be a feature type. Use tensor(2), or a sum of scalar and irrep(k)."
        )
    if not np.array_equal(stack, np.round(stack)):
        return Action.ROTATES
    return Action.PERMUTES if (stack >= 0).all() else Action.PERMUTES_AND_FLIPS
