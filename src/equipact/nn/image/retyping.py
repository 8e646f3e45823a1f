"""Layers that rearrange channels into fields of another type."""

import contextlib

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equipact.errors import ContractError
from equipact.groups import Group, Polygon
from equipact.laws import Rep, direct_sum
from equipact.laws.intertwiners import matrices
from equipact.nn.image.decomposition import Pieces, into_irreps, into_orbits
from equipact.nn.image.fields import Action, FieldType, Run, planar_group
from equipact.nn.image.layer import Constant, FieldLayer, plain_convolution


class _Rearrangement(FieldLayer):
    """A fixed 1x1 convolution that cuts each field into pieces, and gathers those of each kind."""

    _only_dim = 2

    def __init__(self, source: FieldType, group: Polygon, pieces_by_run: list[Pieces]) -> None:
        super().__init__(source.group, source.law)
        laws, blocks, start = [], [], 0
        for run, pieces in zip(source.runs, pieces_by_run, strict=True):
            for kind in dict.fromkeys(kind for kind, _ in pieces):
                readers = [rows for other, rows in pieces if other == kind]
                laws.append((run.count * len(readers), kind))
                block = np.kron(np.eye(run.count), np.concatenate(readers))
                margins = (start, source.channels - start - run.channels)
                blocks.append(np.pad(block, ((0, 0), margins)))
            start += run.channels
        self.out_type = FieldType.parse(group, direct_sum(laws))
        matrix = np.concatenate(blocks)
        unchanged = np.array_equal(matrix, np.eye(source.channels))
        self.matrix = None if unchanged else Constant(matrix[:, :, None, None])

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        return x if self.matrix is None else F.conv2d(x, self.matrix.value)

    def to_plain(self) -> nn.Module:
        return nn.Identity() if self.matrix is None else plain_convolution(self.matrix.value, None)


class ConcatReLU2d(_Rearrangement):
    """relu(x) and relu(-x) side by side: (N, C, H, W) to (N, 2C, H, W).

    It is equivariant where the group permutes channels and flips their signs, as it does in every
    irrep of D(4). The output's channels are only permuted; `.out_law` names their type.

    >>> layer = ConcatReLU2d("C(4)", "3*vector")
    >>> print(layer.out_law, layer(torch.randn(1, 6, 5, 5)).shape)
    3*regular torch.Size([1, 12, 5, 5])
    """

    def __init__(self, group: Group | str, law: Rep | str) -> None:
        source, polygon = FieldType.parse(group, law, 2), planar_group(group)
        super().__init__(source, polygon, [_signs(polygon, run) for run in source.runs])

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(super().forward(x))

    def to_plain(self) -> nn.Module:
        return nn.Sequential(super().to_plain(), nn.ReLU())


def _signs(group: Polygon, run: Run) -> Pieces:
    if run.action == Action.ROTATES:
        raise ContractError(
            f"ConcatReLU2d is not equivariant on {run.kind} fields, because {group} mixes their "
            "channels. Use NormActivation2d or Gate2d."
        )
    stack = matrices(group, run.kind)
    kept, flipped = stack.clip(min=0), (-stack).clip(min=0)
    both_signs = np.concatenate([np.eye(run.size), -np.eye(run.size)])
    orbits = into_orbits(group, np.block([[kept, flipped], [flipped, kept]]))
    return [(kind, rows @ both_signs) for kind, rows in orbits]


class Restrict2d(_Rearrangement):
    """Keep only a subgroup's symmetry from here on. (N, C, H, W) keeps its shape.

    Channels are reordered, or for an irrep that splits, rotated, into fields of the subgroup;
    `.out_law` names their type. Nothing is lost.

    >>> print(Restrict2d("D(4)", "8*regular + vector", "C(4)").out_law)
    16*regular + vector
    """

    def __init__(self, group: Group | str, law: Rep | str, subgroup: Group | str) -> None:
        larger, smaller = planar_group(group), planar_group(subgroup)
        source = FieldType.parse(larger, law)
        if larger.order % smaller.order or (smaller.mirrors and not larger.mirrors):
            orders = [n for n in range(1, larger.order + 1) if larger.order % n == 0]
            names = [f"{letter}({n})" for letter in "CD"[: 1 + larger.mirrors] for n in orders]
            raise ContractError(
                f"{smaller} is not a subgroup of {larger}. Choose from: {', '.join(names)}."
            )
        super().__init__(source, smaller, [_split(larger, smaller, run) for run in source.runs])


def _split(larger: Polygon, smaller: Polygon, run: Run) -> Pieces:
    step = larger.order // smaller.order
    stack = matrices(larger, run.kind)[::step][: len(smaller.elements())]
    if run.action == Action.PERMUTES:
        return into_orbits(smaller, stack)
    with contextlib.suppress(ContractError):  # The subgroup may have no kind of this name.
        if np.array_equal(matrices(smaller, run.kind).round(9), stack.round(9)):
            return [(run.kind, np.eye(run.size))]
    return into_irreps(smaller, stack)
