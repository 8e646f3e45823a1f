"""Canonicalize translation and scale, which have no uniform distribution to average over."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from equipact.contracts.leaves import Leaf
from equipact.errors import ContractError
from equipact.groups import Element
from equipact.laws import BatchedElements
from equipact.laws.arrays import to_tensor
from equipact.symmetrize.layout import Layout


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
        self._refuse_uncentred(leaves)
        if self.centre is not None:
            back = BatchedElements(self.layout.group, translation=-self.centre)
            leaves = [self.layout.move(back, leaf) for leaf in leaves]
        if self.size is not None:
            shrink = BatchedElements(self.layout.group, scale=1 / self.size)
            leaves = [self.layout.move(shrink, leaf) for leaf in leaves]
        return list(leaves)

    def _refuse_uncentred(self, leaves: Sequence[Leaf]) -> None:
        group = self.layout.group
        if self.centre is None and group.translates:
            step = Element(translation=np.ones(group.dim or 1), group=group)
            for leaf in (leaf for leaf in leaves if leaf.law.is_moved(group)):
                before, after = (to_tensor(v).nan_to_num() for v in (leaf.value, leaf.moved(step)))
                if not torch.equal(before, after):
                    raise ContractError(
                        f"{leaf.name} follows translations, but no input is a point, so nothing "
                        "can carry it along with one. Declare the input positions `point`."
                    )

    def restore(self, leaves: Sequence[Leaf]) -> list[Leaf]:
        self._refuse_uncentred(leaves)
        if self.centre is None and self.size is None:
            return list(leaves)
        forth = BatchedElements(self.layout.group, translation=self.centre, scale=self.size)
        return [self.layout.move(forth, leaf) for leaf in leaves]


def _centre(leaves: Sequence[Leaf], layout: Layout) -> Tensor | None:
    points = [found for field, *found in layout.vectors(leaves) if field.traits.position]
    if not points:
        return None
    rows, owner = (torch.cat(parts) for parts in zip(*points, strict=True))
    # The second pass makes the centre of coincident points exact, so rounding gives no direction.
    rough = layout.mean(rows, owner)
    return rough + layout.mean(rows - rough[owner], owner)


def _size(leaves: Sequence[Leaf], layout: Layout) -> Tensor:
    """Return each sample's size by the first field that has one there, points first."""
    sizes = []
    for field, rows, owner in sorted(
        layout.vectors(leaves), key=lambda f: not f[0].traits.position
    ):
        if degree := field.scale_degree:
            squared = layout.mean(rows.square().sum(1, keepdim=True), owner)[:, 0]
            sizes.append((squared > 0, torch.where(squared > 0, squared, 1.0) ** (0.5 / degree)))
    if not sizes:
        raise ContractError("Scale needs an input that gives the size: a point or a vector.")
    size = sizes[-1][1]
    for known, own in reversed(sizes[:-1]):
        size = torch.where(known, own, size)
    return size
