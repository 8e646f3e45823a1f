"""Which sample each row of a call belongs to, so that every sample can have its own pose."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from equipact.contracts.leaves import Leaf
from equipact.errors import ContractError
from equipact.groups import Group
from equipact.laws import BatchedElements, Law
from equipact.laws.arrays import to_tensor
from equipact.laws.base import COMPONENTS
from equipact.laws.rep import spatial_parts


class Layout:
    """One cloud, a stack of clouds on axis 0, or graphs joined along an axis with a `batch` law."""

    def __init__(self, leaves: Sequence[Leaf], group: Group, batched: bool | None) -> None:
        self.group = group
        self.graphs: dict[str, Tensor] = {
            axis: to_tensor(leaf.value).cpu().long()
            for leaf in leaves
            if (axis := leaf.law.traits.graphs_along)
        }
        for leaf in leaves:
            target, along = leaf.law.traits.index_into, leaf.law.traits.index_along
            if along and target in self.graphs:
                ends = to_tensor(leaf.value).cpu().long()
                self.graphs[along] = self.graphs[target][ends[0] if ends.ndim > 1 else ends]
        moved = [leaf for leaf in leaves if leaf.law.is_moved(group)] or list(leaves)
        if batched is None:
            batched = bool(moved) and all(map(_has_sample_axis, moved))
        self.stacked = batched and not self.graphs
        self.count = moved[0].shape[0] if self.stacked else 1
        if self.graphs:
            self.count = int(next(iter(self.graphs.values())).max()) + 1

    def rows(self, leaf: Leaf) -> tuple[Law, Tensor, Tensor]:
        """Return the leaf's law and value with rows on axis 0, and the sample of each row."""
        value, first = to_tensor(leaf.value), (*leaf.law.axes, "")[0]
        if self.count == 1:
            return leaf.law.with_sample_axis(), value[None], torch.zeros(1, dtype=torch.long)
        if first in self.graphs:
            return leaf.law, value, self.graphs[first]
        own_axes = leaf.law.bare.rank + leaf.law.traits.lattice
        if value.ndim > own_axes and first != COMPONENTS:
            for owner in (torch.arange(self.count), *self.graphs.values()):
                if len(value) == len(owner):
                    return leaf.law, value, owner
        remedy = "Put samples on axis 0, or pass batched=False for one sample."
        if leaf.side == "inputs" and value.shape[: value.ndim - own_axes] in ((), (1,)):
            remedy = "So they cannot share one value: repeat it along axis 0, once for each."
            remedy += " If there is only one sample, pass batched=False." * self.stacked
        elif self.graphs and value.ndim > own_axes and len(value) > self.count:
            remedy = "Graphs are counted from `batch`: leave out any empty ones after its last."
        raise ContractError(
            f"{leaf.name} has shape {leaf.shape}, but the call holds {self.count} samples and each "
            f"gets its own pose. {remedy}"
        )

    def move(self, gs: BatchedElements, leaf: Leaf) -> Leaf:
        if not leaf.law.is_moved(self.group):
            return leaf
        law, value, owner = self.rows(leaf)
        return replace(leaf, value=law.transform_batch(gs.take(owner), value).reshape(leaf.shape))

    def weigh(self, weights: Tensor, leaf: Leaf) -> Tensor:
        _, value, owner = self.rows(leaf)
        factor = weights[owner].to(value.dtype).to(value.device)
        return (factor.reshape(-1, *[1] * (value.ndim - 1)) * value).reshape(leaf.shape)

    def vectors(self, leaves: Sequence[Leaf]) -> list[tuple[Law, Tensor, Tensor]]:
        """Return (law, vectors (n, d) in float64, owner (n,)) for each field, without padding."""
        found: list[tuple[Law, Tensor, Tensor]] = []
        for leaf in leaves:
            if leaf.law.is_moved(self.group):
                law, value, owner = self.rows(leaf)
                if (real := leaf.real) is not None:
                    real = real.expand(leaf.shape).reshape(value.shape)
                for field, part, kept in spatial_parts(law, value.cpu().double(), real, self.group):
                    rows = part.flatten(0, -2)
                    owners = owner.repeat_interleave(len(rows) // len(owner))
                    chosen = slice(None) if kept is None else kept
                    found.append((field, rows[chosen], owners[chosen]))
        return found

    def mean(self, rows: Tensor, owner: Tensor) -> Tensor:
        """Average rows (n, d) within each sample."""
        totals = rows.new_zeros(self.count, rows.shape[1]).index_add(0, owner, rows)
        return totals / owner.bincount(minlength=self.count).clamp_min(1)[:, None]


def is_joinable(leaves: Sequence[Leaf], layout: Layout) -> bool:
    """Whether every array is known to hold independent samples on axis 0."""
    arrays = [leaf for leaf in leaves if leaf.shape]
    image_batch = (layout.group.dim or 2) + 2
    return all(
        isinstance(leaf.value, torch.Tensor)
        and (
            leaf.law.axes[:1] == ("_",)
            or (leaf.law.traits.pixels and not leaf.law.axes and len(leaf.shape) == image_batch)
        )
        for leaf in arrays
    ) and (len({leaf.shape[0] for leaf in arrays}) == 1)


def _has_sample_axis(leaf: Leaf) -> bool:
    """A leading `_` says so. With no names, so does an axis before (points, components)."""
    return leaf.law.axes[0] == "_" if leaf.law.axes else len(leaf.shape) > leaf.law.rank + 1
