"""Take out what cannot be averaged over: a cloud's place, its size and the order of its points."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from equipact.contracts.leaves import Leaf, number_kind
from equipact.errors import ContractError
from equipact.groups import Element
from equipact.laws.cartesian import Graded, Point
from equipact.laws.structure import Batch, Index
from equipact.symmetrize.layout import Layout
from equipact.symmetrize.motions import Motions


@dataclass(frozen=True)
class Placement:
    """The centre and the size of each sample, where the group has translations or scaling."""

    layout: Layout
    centre: Tensor | None = None
    size: Tensor | None = None

    @classmethod
    def of(cls, leaves: Sequence[Leaf], layout: Layout) -> "Placement":
        found = cls(layout)
        if layout.group.translates:
            found = cls(layout, _centre(leaves, layout))
        if layout.group.has("scale"):
            found = replace(found, size=_size(found.remove(leaves), layout))
        return found

    def remove(self, leaves: Sequence[Leaf]) -> list[Leaf]:
        if self.centre is not None:
            back = Motions(self.layout.group, translation=-self.centre)
            leaves = [self.layout.move(back, leaf) for leaf in leaves]
        if self.size is not None:
            shrink = Motions(self.layout.group, scale=1 / self.size)
            leaves = [self.layout.move(shrink, leaf) for leaf in leaves]
        return list(leaves)

    def restore(self, leaves: Sequence[Leaf]) -> list[Leaf]:
        if self.centre is None and self.size is None:
            return list(leaves)
        forth = Motions(self.layout.group, translation=self.centre, scale=self.size)
        return [self.layout.move(forth, leaf) for leaf in leaves]


@dataclass(frozen=True)
class Ordering:
    """The order that sorts each permuted axis by a generic mix of the values along it."""

    layout: Layout
    orders: dict[str, Tensor]

    @classmethod
    def of(cls, leaves: Sequence[Leaf], layout: Layout, axes: Sequence[str]) -> "Ordering":
        return cls(layout, {axis: _order(leaves, layout, axis) for axis in axes})

    def inverse(self) -> "Ordering":
        return Ordering(self.layout, {axis: o.argsort() for axis, o in self.orders.items()})

    def apply(self, leaves: Sequence[Leaf]) -> list[Leaf]:
        if not self.orders:
            return list(leaves)
        if not self.layout.stacked:
            g = Element(permutations={axis: order.numpy() for axis, order in self.orders.items()})
            return [replace(leaf, value=leaf.moved(g)) for leaf in leaves]
        return [self._apply_to_stack(leaf) for leaf in leaves]

    def _apply_to_stack(self, leaf: Leaf) -> Leaf:
        if isinstance(leaf.law.bare, Index):
            raise ContractError(
                f"{leaf.name}: a stack of samples cannot share {leaf.law}, since each is sorted "
                "apart. Join them along one axis, with a `batch` input."
            )
        value = leaf.value
        for axis, name in enumerate(leaf.law.axes):
            if name in self.orders:
                value = torch.as_tensor(value)
                shape = [len(value), *[1] * (value.ndim - 1)]
                shape[axis] = -1
                value = value.take_along_dim(self.orders[name].to(value.device).view(shape), axis)
        return replace(leaf, value=value)


def _centre(leaves: Sequence[Leaf], layout: Layout) -> Tensor | None:
    points = [found for field, *found in layout.vectors(leaves) if isinstance(field, Point)]
    if not points:
        return None
    rows, owner = (torch.cat(parts) for parts in zip(*points, strict=True))
    # The second pass makes the centre of coincident points exact, so rounding gives no direction.
    rough = layout.mean(rows, owner)
    return rough + layout.mean(rows - rough[owner], owner)


def _size(leaves: Sequence[Leaf], layout: Layout) -> Tensor:
    for field, rows, owner in sorted(layout.vectors(leaves), key=lambda f: f[0] != Point()):
        if degree := field.degree if isinstance(field, Graded) else 1:
            squared = layout.mean(rows.square().sum(1, keepdim=True), owner)[:, 0]
            return torch.where(squared > 0, squared, 1.0) ** (0.5 / degree)
    raise ContractError("Scale needs an input that gives the size: a point or a vector.")


def _order(leaves: Sequence[Leaf], layout: Layout, axis: str) -> Tensor:
    rng = np.random.default_rng(0)
    keys = []
    # Sorted by name, so that the order of keyword arguments changes nothing.
    for leaf in sorted(leaves, key=lambda leaf: leaf.name):
        permuted = [name for name in leaf.law.axes if name in layout.group.permuted_axes]
        if permuted == [axis] and number_kind(leaf.value) and not isinstance(leaf.law.bare, Batch):
            if layout.stacked and leaf.law.axes[0] == axis:
                raise ContractError(f"{leaf.name} needs the samples on axis 0, as the others have.")
            value = torch.as_tensor(leaf.value).detach().cpu().double()
            value = value.movedim(leaf.law.axes.index(axis), int(layout.stacked))[..., None]
            rows = value.flatten(1 + layout.stacked)
            keys.append(rows @ torch.from_numpy(rng.normal(size=rows.shape[-1])))
    if not keys:
        raise ContractError(
            f"No input has one value for each {axis} to sort by. "
            f"If the model already respects S({axis}), leave that factor out of this contract."
        )
    order = torch.stack(keys).sum(0).argsort(stable=True)
    if axis in layout.graphs:
        graphs = layout.graphs[axis]
        by_graph = order[graphs[order].argsort(stable=True)]
        order = by_graph[graphs.argsort(stable=True).argsort()]
    return order
