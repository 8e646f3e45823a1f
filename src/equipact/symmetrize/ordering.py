"""Canonicalize the order of a permuted axis, by sorting it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from equipact.contracts.leaves import Leaf, number_kind
from equipact.errors import ContractError, InputError
from equipact.groups import Element
from equipact.groups.element import Array
from equipact.laws import scalar
from equipact.laws.arrays import map_tensor, to_tensor
from equipact.symmetrize.layout import Layout
from equipact.symmetrize.wrapper import standardized

_SAME = 1e-13  # Between two keys, beside the largest: the rounding of the mix itself.


@dataclass(frozen=True)
class Ordering:
    """The order that sorts `axis` by a generic mix of the values along it.

    Items with equal values have no order, so they share the mean of their outputs. `kinds` numbers
    the distinct items of all samples, or is None where no two are equal.
    """

    axis: str
    order: Tensor
    kinds: Tensor | None

    def apply(self, leaves: Sequence[Leaf]) -> list[Leaf]:
        return [self._reordered(leaf, self.order) for leaf in leaves]

    def undo(self, leaves: Sequence[Leaf]) -> list[Leaf]:
        return [self._shared(self._reordered(leaf, self.order.argsort())) for leaf in leaves]

    def _reordered(self, leaf: Leaf, order: Tensor) -> Leaf:
        if order.ndim == 1:
            return replace(leaf, value=leaf.moved(Element(permutations={self.axis: order.numpy()})))
        if leaf.law.traits.index_into:
            raise ContractError(
                f"{leaf.name}: a stack of samples cannot share {leaf.law}, since each is sorted "
                "apart. Join them along one axis, with a `batch` input."
            )

        def gather(value: Tensor) -> Tensor:
            for place in self._places(leaf):
                shape = [len(value), *[1] * (value.ndim - 1)]
                shape[place] = -1
                value = value.take_along_dim(order.to(value.device).view(shape), place)
            return value

        return replace(leaf, value=map_tensor(gather, leaf.value)) if self._places(leaf) else leaf

    def _shared(self, leaf: Leaf) -> Leaf:
        if self.kinds is None:
            return leaf
        value, last = leaf.value, self.order.ndim - 1
        for place in self._places(leaf):
            items = to_tensor(value).movedim(place, last)
            kinds = self.kinds.to(items.device)
            rows = items.reshape(len(kinds), -1)
            means = torch.zeros_like(rows).index_add(0, kinds, rows / kinds.bincount()[kinds, None])
            value = means[kinds].reshape(items.shape).movedim(last, place)
        return replace(leaf, value=value)

    def _places(self, leaf: Leaf) -> list[int]:
        return [place for place, name in enumerate(leaf.law.axes) if name == self.axis]


def sort(
    leaves: Sequence[Leaf], layout: Layout, axes: Sequence[str]
) -> tuple[list[Leaf], list[Ordering]]:
    """Sort each axis in turn. Nodes come first, so that edges can be sorted by their ends."""
    targets = {leaf.law.traits.index_into for leaf in leaves}
    pending = sorted(axes, key=lambda axis: axis not in targets)
    orderings = []
    for at in range(len(pending)):
        leaves = standardized(leaves)
        orderings.append(_first_ordering(leaves, layout, pending[at:]))
        leaves = orderings[-1].apply(leaves)
    return list(leaves), orderings


def unsort(leaves: Sequence[Leaf], orderings: Sequence[Ordering]) -> list[Leaf]:
    for ordering in reversed(orderings):
        leaves = ordering.undo(leaves)
    return list(leaves)


def _first_ordering(leaves: Sequence[Leaf], layout: Layout, pending: Sequence[str]) -> Ordering:
    axis, rng = pending[0], np.random.default_rng(0)
    remedy = f"If the model already respects S({axis}), leave that factor out of this contract."
    keys, links = [], []
    # Sorted by name, so that the order of keyword arguments changes nothing.
    for leaf in sorted(leaves, key=lambda leaf: leaf.name):
        traits, names = leaf.law.traits, list(leaf.law.axes)
        if traits.index_into:
            names = [*names, *["_"] * (len(leaf.shape) - len(names) - 1), traits.index_along or "_"]
        unsorted = [name for name in (*names, traits.index_into) if name in pending]
        if unsorted == [axis] and axis in names and number_kind(leaf.value):
            if not traits.graphs_along:
                keys.append(_key(leaf, names.index(axis), layout.stacked, rng))
        elif axis in unsorted:
            links.append(leaf.name)
    if not keys:
        raise ContractError(f"No input has one value for each {axis} to sort by. {remedy}")
    key = np.sum(keys, 0)
    owner = np.arange(key.size) // max(1, key.shape[-1])
    if axis in layout.graphs:
        owner = layout.graphs[axis].numpy()
    real = leaves[0].context.real(scalar[(*["_"] * layout.stacked, axis)], key.shape)
    padded = np.zeros(key.size, bool) if real is None else ~real.expand(key.shape).numpy().ravel()
    flat = np.lexsort((key.ravel(), padded, owner))
    tied = np.diff(key.ravel()[flat]) <= _SAME * np.abs(key).max(initial=0)
    tied &= (np.diff(owner[flat]) == 0) & ~padded[flat][1:]
    if tied.any() and links:
        raise InputError(
            f"Two items along {axis} have equal values, so sorting cannot tell them apart, but "
            f"{links[0]} may. {remedy}"
        )
    order = flat[np.argsort(np.argsort(owner, kind="stable"))].reshape(key.shape) % key.shape[-1]
    kinds = torch.from_numpy(np.r_[0, np.cumsum(~tied)][np.argsort(flat)]) if tied.any() else None
    return Ordering(axis, torch.from_numpy(order), kinds)


def _key(leaf: Leaf, place: int, stacked: bool, rng: np.random.Generator) -> Array:
    if stacked and place == 0:
        raise ContractError(f"{leaf.name} needs the samples on axis 0, as the others have.")
    value = to_tensor(leaf.value).detach().cpu().double().movedim(place, int(stacked))
    rows = value[..., None].flatten(1 + stacked).numpy()
    return np.asarray(rows @ rng.normal(size=rows.shape[-1]))
