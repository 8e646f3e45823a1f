"""One example, taken apart into leaves that can be moved, cast and copied."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.auditor.runner.tensors import ULPS, as_tensor, constrained, finite
from equipact.contracts import Contract, presets
from equipact.contracts.containers import Path, replace_leaves
from equipact.contracts.context import REWRITES
from equipact.contracts.leaves import Laws, Leaf, in_context, number_kind
from equipact.errors import ContractError, InputError, suggest
from equipact.groups import Domain, Element, Factor, Probe
from equipact.groups.factor import FactorKind
from equipact.laws import Law
from equipact.laws.arrays import (
    EPS32,
    centred,
    difference,
    epsilon,
    in_float64,
    like,
    norm,
)
from equipact.laws.rep import spatial_parts

_CLUSTERED = 10  # a cloud that seems this much thinner than its nearest neighbors is clustered
_SAME_POINT = 10 * EPS32  # of the distance from the origin
_SAMPLED_POINTS = 32


@dataclass(frozen=True)
class Inputs:
    """With `moving`, a flag for each place along some named axes, an element moves only the
    flagged rows: those of some graphs in a batch."""

    contract: Contract
    nesting: Any
    leaves: tuple[Leaf, ...]
    needing_gradients: frozenset[Path]
    moving: Mapping[str, Tensor] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "leaves", tuple(in_context(self.leaves)))

    @classmethod
    def read(cls, contract: Contract, example: Any) -> Inputs:
        example = as_arguments(contract.inputs, example)
        leaves = tuple(contract.leaves("inputs", example))
        tracked = (leaf.path for leaf in leaves if getattr(leaf.value, "requires_grad", False))
        return cls(contract, example, leaves, frozenset(tracked))

    def map(self, change: Callable[[Leaf], Any]) -> Inputs:
        """Give each leaf the value `change(leaf)`."""
        with torch.no_grad():
            leaves = tuple(replace(leaf, value=change(leaf)) for leaf in self.leaves)
        return replace(self, leaves=leaves)

    def moved(self, g: Element) -> Inputs:
        g = replace(g, group=self.contract.group)
        return self.map(lambda leaf: self.in_moving_rows(leaf.law, leaf.moved(g), leaf.value))

    def in_moving_rows(self, law: Law, moved: Any, still: Any) -> Any:
        """`moved` in the rows that an element moves, and `still` in the others."""
        axis = next((i for i, name in enumerate(law.axes) if name in (self.moving or ())), None)
        if self.moving is None or axis is None or not law.is_moved(self.contract.group):
            return moved
        after, before = as_tensor(moved), as_tensor(still)
        rows = self.moving[law.axes[axis]].view(-1, *[1] * (after.ndim - axis - 1))
        return like(torch.where(rows, after, before), moved)

    def in_float64(self) -> Inputs:
        group = self.contract.group
        return self.map(lambda leaf: constrained(leaf, in_float64(leaf.value), group))

    def fresh(self) -> Any:
        """The example as the model takes it, sharing no memory with this one."""
        values = {}
        for leaf in self.leaves:
            values[leaf.path] = _copied(leaf)
            if leaf.path in self.needing_gradients:
                values[leaf.path].requires_grad_()
        return replace_leaves(self.nesting, values)

    def differs_from(self, other: Inputs) -> bool:
        """Whether any leaf differs by more than rounding."""
        for ours, theirs in zip(self.leaves, other.leaves, strict=True):
            if ours.value is theirs.value:
                continue
            a, b = (as_tensor(leaf.value) for leaf in (ours, theirs))
            if a.shape != b.shape or not torch.equal(a.isfinite(), b.isfinite()):
                return True
            a, b = finite(a), finite(b)
            if norm(difference(a, b)) > ULPS * epsilon(a) * norm(a):
                return True
        return False

    @property
    def arrays(self) -> list[Leaf]:
        """The numeric leaves that have a law other than `fixed` or `ignore`."""
        moving = (leaf for leaf in self.leaves if not leaf.law.is_inert)
        return [leaf for leaf in moving if number_kind(leaf.value) and 0 not in leaf.shape]

    @property
    def images(self) -> list[Leaf]:
        return [leaf for leaf in self.arrays if leaf.law.traits.pixels]

    @cached_property
    def _clouds(self) -> list[Tensor]:
        """The real points of each input, as (clouds, points, dimensions)."""
        clouds = []
        for leaf in self.arrays:
            if any(field.traits.position or field.traits.manifold for field in leaf.law.primitives):
                value, group = finite(as_tensor(leaf.value)).double(), self.contract.group
                for law, part, real in spatial_parts(leaf.law, value, leaf.real, group):
                    part = part if real is None else part.reshape(len(real), -1)[real]
                    if law.traits.position and part.numel():
                        clouds.append(torch.atleast_2d(part).unsqueeze(0).flatten(0, -3))
        return clouds

    @cached_property
    def points(self) -> Tensor | None:
        """Every point of the example, one to a row."""
        return (
            torch.cat([clouds.flatten(0, 1) for clouds in self._clouds]) if self._clouds else None
        )

    @cached_property
    def length(self) -> float:
        """The root mean square distance of the points from their centre, or 1."""
        if self.points is None:
            return 1.0
        return norm(centred(self.points)) / len(self.points) ** 0.5 or 1.0

    @cached_property
    def spacing(self) -> float:
        """About the distance between neighbouring points."""
        if self.points is None:
            return 1.0
        count, dim = self.points.shape
        even = float(self.length / count ** (1 / dim))
        # Far padding, or a second molecule far off, makes the cloud seem much thinner than it is.
        return min(even, _CLUSTERED * self.neighbour_distance or even)

    @cached_property
    def neighbour_distance(self) -> float:
        """The usual distance from a point to its nearest neighbour; 0 with fewer than two."""
        if self.points is None:
            return 0.0
        return max(map(_neighbour_distance, self._clouds)) or _neighbour_distance(self.points[None])

    def domain(self) -> Domain:
        centre = None if self.points is None else self.points.mean(0).numpy()
        graphs = {axis: self.graphs_along(axis) for axis in self.contract.group.permuted_axes}
        return Domain(graphs, self.length, centre, self.canvas)

    @property
    def canvas(self) -> tuple[int, ...] | None:
        """The (width, height, ...) of the first image."""
        return next((leaf.context.canvas for leaf in self.images), None)

    def rewrites(self) -> list[Probe]:
        """Other ways to write the example, which must change no output."""
        kinds: list[FactorKind] = []
        if any(leaf.real is not None and not leaf.real.all() for leaf in self.arrays):
            kinds.append("padding")
        if any(field.traits.unsigned for leaf in self.arrays for field in leaf.law.primitives):
            kinds.append("quaternion sign")
        return [Probe(Factor(k), Element(rewrite=(k, i))) for k in kinds for i in range(REWRITES)]

    def axis_lengths(self) -> dict[str, int]:
        """The length of each named axis, which every leaf that names it must share."""
        first: dict[str, tuple[int, str]] = {}
        for leaf in self.leaves:
            if leaf.law.is_inert or (leaf.law.traits.opaque and not leaf.law.axes):
                continue
            for axis, length in leaf.law.sizes(leaf.shape):
                known, owner = first.setdefault(axis, (length, leaf.name))
                if known != length:
                    raise ContractError(
                        f"{leaf.name}: the axis {axis} has length {length} here, but {known} in "
                        f"{owner}.\nName a batch axis `_`, as in scalar[_, {axis}]."
                    )
        return {axis: length for axis, (length, _) in first.items()}

    def graphs_along(self, axis: str) -> np.ndarray:
        """The graph of each place along an axis."""
        lengths = self.axis_lengths()
        for leaf in self.leaves:
            if leaf.law.traits.graphs_along == axis:
                return as_tensor(leaf.value).numpy()
        for leaf in self.arrays:
            target, along = leaf.law.traits.index_into, leaf.law.traits.index_along
            if target and along == axis != target and leaf.shape:
                # An edge belongs to the graph of its first end.
                ends = as_tensor(leaf.value).reshape(-1, leaf.shape[-1])[0].long().numpy()
                if any(other.law.traits.graphs_along == target for other in self.leaves):
                    return self.graphs_along(target).take(ends, mode="clip")
        if axis in lengths:
            return np.zeros(lengths[axis], dtype=int)
        for leaf in self.arrays:
            if leaf.law.traits.index_into == axis:
                return np.zeros(int(as_tensor(leaf.value).max()) + 1, dtype=int)
        raise ContractError(
            f"The group permutes the axis {axis}, but no input names it. "
            + (suggest(axis, lengths) if lengths else f"Write laws such as point[{axis}].")
        )


def read_examples(contract: Contract | str, example: Any) -> list[Inputs]:
    examples = example if isinstance(example, list) else [example]
    if not examples:
        raise InputError("The list of examples is empty. Give at least one.")
    found = read_contract(contract, examples[0])
    return [Inputs.read(found, one) for one in examples]


def read_contract(contract: Contract | str, example: Any) -> Contract:
    """A contract, or that of a preset's name or a .toml file."""
    if isinstance(contract, str):
        is_file = contract.lower().endswith(".toml")
        return Contract.load(contract) if is_file else presets.named(contract, example)
    if not isinstance(contract, Contract):
        raise ContractError(f"Give a Contract or a preset's name, not a {type(contract).__name__}.")
    return contract


def as_arguments(laws: Laws, example: Any) -> Any:
    """A lone value stands for a tuple of one positional argument."""
    lone = isinstance(laws, tuple) and not isinstance(example, tuple | dict)
    return (example,) if lone else example


def _neighbour_distance(clouds: Tensor) -> float:
    """The median over a sample of distinct points. Those within rounding count as one."""
    count = clouds.shape[1]
    nearest = {}
    for place in np.random.default_rng(0).permutation(len(clouds) * count)[:_SAMPLED_POINTS]:
        cloud = clouds[place // count]
        centre = cloud[place % count]
        distances = (cloud - centre).norm(dim=1)
        if len(apart := distances[distances > _SAME_POINT * norm(centre)]):
            nearest[tuple(centre.tolist())] = float(apart.min())
    return statistics.median_low(nearest.values()) if nearest else 0.0


def _copied(leaf: Leaf) -> Any:
    if isinstance(leaf.value, Tensor):
        return leaf.value.detach().clone()
    if isinstance(leaf.value, np.ndarray | list) or leaf.law.traits.opaque:
        return copy.deepcopy(leaf.value)
    return leaf.value
