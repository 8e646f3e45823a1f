"""The difference between two calls' outputs, without padding, margins or an arbitrary order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from equipact.contracts.leaves import Leaf
from equipact.errors import ContractError
from equipact.groups import Element
from equipact.laws.arrays import is_real, norm
from equipact.laws.rep import fields_of

MAX_MATCHED = 5_000  # matching takes up to the cube of this many steps
_LEAST_SPREAD = 1e-2  # of an output's size


@dataclass(frozen=True)
class Difference:
    """`found - expected` in double precision. It is zero where `counted`, if given, is false.

    Along an unordered axis it follows the order of `expected`. An item that has no partner counts
    as wrong by the root mean square of all entries.
    """

    residual: Tensor
    counted: Tensor | None = None


@dataclass(frozen=True)
class _Side:
    """One call's value of an output, and which of its entries count, in the same shape."""

    leaf: Leaf
    value: Tensor
    counted: Tensor | None

    def take(self, order: Tensor, batch: Sequence[int], places: Sequence[int]) -> _Side:
        """Reorder by (*batch, items). The place -1 gives an item that does not count."""
        value = self.value
        counted = torch.ones_like(value, dtype=torch.bool) if self.counted is None else self.counted
        for place in places:
            shape = [size if axis in batch else 1 for axis, size in enumerate(value.shape)]
            shape[place], padding = order.shape[-1], [0, 0] * (value.ndim - place - 1) + [0, 1]
            index = order.reshape(shape) % (value.shape[place] + 1)
            value, counted = (
                torch.nn.functional.pad(part, padding).take_along_dim(index, place)
                for part in (value, counted)
            )
        return _Side(self.leaf, value, counted)


def compare(
    expected: Mapping[str, Leaf], found: Mapping[str, Leaf]
) -> dict[str, Difference | None]:
    """Compare leaves of CPU tensors by name; None where one is missing or has another shape.

    Move a leaf with `Leaf.after`, so that its masks and margins move with it.
    """
    names = [name for name in expected if name in found]
    wanted = _in_edge_order(expected)
    got = _in_edge_order({name: _declared_as(expected[name], found[name]) for name in names})
    pairs = {}
    for name in names:
        shift = expected[name].context.shifted_by or found[name].context.shifted_by
        pairs[name] = (_side(wanted[name], shift), _side(got[name], shift))
    matched = _match_unordered(pairs)
    result: dict[str, Difference | None] = dict.fromkeys(expected)
    for name, (a, b) in pairs.items():
        if a.value.shape != b.value.shape:
            continue
        residual = a.leaf.law.residual(b.value, a.value, a.leaf.context.group)
        masks = [side.counted for side in (a, b) if side.counted is not None]
        counted = masks[0] & masks[-1] if masks else None
        if counted is not None:
            residual = torch.where(counted, residual, 0)
        if name in matched and (is_alone := masks[0] ^ masks[-1]).any():
            entries = torch.cat([a.value[masks[0]], b.value[masks[-1]]])
            size = norm(entries) / len(entries) ** 0.5 if is_real(entries) else 1.0
            residual, counted = residual.masked_fill(is_alone, size or 1.0), masks[0] | masks[-1]
        result[name] = Difference(residual, counted)
    return result


def _declared_as(model: Leaf, leaf: Leaf) -> Leaf:
    """A search for the right law declares only the expected side anew."""
    if leaf.law is model.law or len(leaf.shape) != len(model.shape):
        return leaf
    context = replace(leaf.context, unordered=model.context.unordered)
    return replace(leaf, law=model.law, context=context)


def _side(leaf: Leaf, shift: Element | None) -> _Side:
    counted, group = leaf.real, leaf.context.group
    if shift is not None and group is not None and not leaf.law.traits.opaque:
        clear = torch.ones(leaf.shape, dtype=torch.bool)
        blocks = (fields_of(leaf.law, part, group) for part in (leaf.value, clear))
        for (field, block), (_, target) in zip(*blocks, strict=True):
            if (own := field.clear_of_edges(shift, block, group.margin)) is not None:
                target &= own
        if len({field.traits.on_canvas for field in leaf.law.primitives}) > 1:
            clear = clear.all(-1, keepdim=True)  # a box takes the columns beside it along
        counted = clear if counted is None else counted & clear
    return _Side(leaf, leaf.value, None if counted is None else counted.expand(leaf.shape))


def _match_unordered(pairs: dict[str, tuple[_Side, _Side]]) -> set[str]:
    """Put the outputs that share an unordered axis in the order of their best matching."""
    sets: dict[tuple[str, tuple[int, ...]], list[str]] = {}
    for name, (a, b) in pairs.items():
        for axis in a.leaf.context.unordered:
            if _places(a, axis) and not a.leaf.law.traits.opaque:
                # No detections may come as an empty list, which has lost its other axes.
                pairs[name] = (a, b) = (_as_empty(a, b, axis), _as_empty(b, a, axis))
                if _other_axes(a) == _other_axes(b):
                    sets.setdefault((axis, a.leaf.context.sample), []).append(name)
    for (axis, _), names in sets.items():
        places = {n: _places(pairs[n][0], axis) for n in names}
        batches = _batch_axes({n: pairs[n][0].value.shape[: places[n][0]] for n in names})
        items = [[_items(pairs[n][side], batches[n], axis) for n in names] for side in (0, 1)]
        for side, own in enumerate(items):
            if len(counts := {features.shape[1] for features, _ in own}) > 1:
                shapes = ", ".join(f"{n} {tuple(pairs[n][side].value.shape)}" for n in names)
                raise ContractError(f"The unordered axis {axis} has several lengths: {shapes}.")
            if (count := counts.pop()) > MAX_MATCHED:
                raise ContractError(
                    f"The unordered axis {axis} has {count:,} items, and the limit is "
                    f"{MAX_MATCHED:,}. Return only those with the highest scores."
                )
        orders = _best_orders(*items)
        for n in names:
            a, b = (s.take(o, batches[n], places[n]) for s, o in zip(pairs[n], orders, strict=True))
            pairs[n] = (a, b)
    return {name for names in sets.values() for name in names}


def _places(side: _Side, axis: str) -> list[int]:
    names = side.leaf.law.axis_names(side.value.ndim)
    return [place for place, name in enumerate(names) if name == axis]


def _other_axes(side: _Side) -> list[int]:
    sizes = zip(side.value.shape, side.leaf.law.axis_names(side.value.ndim), strict=True)
    return [-1 if name in side.leaf.context.unordered else size for size, name in sizes]


def _as_empty(side: _Side, other: _Side, axis: str) -> _Side:
    if side.value.shape != (0,) or _places(side, axis) != [0]:
        return side
    return _Side(side.leaf, other.value[:0], None)


def _batch_axes(leading: Mapping[str, Sequence[int]]) -> dict[str, range]:
    """The axes before the unordered one that all outputs share. Each sample is matched apart."""
    shared = min(leading.values(), key=len)
    found = {}
    for name, shape in leading.items():
        starts = [i for i in (0, len(shape) - len(shared)) if shape[i : i + len(shared)] == shared]
        if not starts:
            return dict.fromkeys(leading, range(0))
        found[name] = range(starts[0], starts[0] + len(shared))
    return found


def _items(side: _Side, batch: range, axis: str) -> tuple[Tensor, Tensor]:
    """(samples, items, features) to measure distances in, and which (samples, items) count."""
    leaf, (place, *_) = side.leaf, _places(side, axis)
    counted = (
        torch.ones_like(side.value, dtype=torch.bool) if side.counted is None else side.counted
    )
    features = torch.where(counted, side.value, 0)
    if leaf.context.group is not None and features.numel():
        features = leaf.law.embedding(features, leaf.context.group)
    features = torch.view_as_real(features) if features.is_complex() else features
    for other, name in enumerate(leaf.law.axes):
        if other != place and name in leaf.context.unordered:
            features = features.sum(other, keepdim=True)  # it is not matched yet

    def rows(tensor: Tensor) -> Tensor:
        front = tensor.movedim([*batch, place], list(range(len(batch) + 1)))
        return front[None, ..., None].flatten(len(batch) + 2).flatten(0, len(batch))

    return rows(features), rows(counted).any(-1)


def _best_orders(
    expected: Sequence[tuple[Tensor, Tensor]], found: Sequence[tuple[Tensor, Tensor]]
) -> list[Tensor]:
    """For each side (samples, places): the item at each place, or -1 where it has none."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and seldom needed

    lists: list[list[Tensor]] = [[], []]
    for sample in range(len(expected[0][0])):
        ours, theirs = (
            torch.stack([counts[sample] for _, counts in side]).all(0).nonzero()[:, 0]
            for side in (expected, found)
        )
        cost = torch.zeros(len(ours), len(theirs), dtype=torch.float64)
        for (a, _), (b, _) in zip(expected, found, strict=True) if cost.numel() else ():
            cost += _distances(a[sample, ours], b[sample, theirs])
        rows, columns = map(torch.from_numpy, linear_sum_assignment(cost.numpy()))
        partners = torch.full_like(ours, -1).index_put((rows,), theirs[columns])
        spare = theirs[~torch.isin(theirs, partners)]
        lists[0].append(torch.cat([ours, torch.full_like(spare, -1)]))
        lists[1].append(torch.cat([partners, spare]))
    return [torch.nn.utils.rnn.pad_sequence(side, True, -1) for side in lists]


def _distances(a: Tensor, b: Tensor) -> Tensor:
    """Between rows, in units of their spread, so that no output decides by its units.

    They are not squared, so one wrong item cannot pull the right ones from their partners.
    """
    if not a.is_floating_point():
        return torch.cdist(a.double(), b.double(), p=0) / max(1, a.shape[1])
    a, b = a.double().nan_to_num(0, 0, 0), b.double().nan_to_num(0, 0, 0)
    both = torch.cat([a, b])
    # A constant output has no spread but its rounding, which must not decide either.
    unit = max(norm(both - both.mean(0)), _LEAST_SPREAD * norm(both)) / len(both) ** 0.5
    return torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist") / (unit or 1.0)


def _in_edge_order(leaves: Mapping[str, Leaf]) -> dict[str, Leaf]:
    """Sort each set of indices, and the values that belong to its members with it."""
    values = {name: leaf.value for name, leaf in leaves.items()}
    for name, leaf in leaves.items():
        traits, value = leaf.law.traits, leaf.value
        if not traits.index_into or not value.ndim or not value.numel():
            continue
        along, axis = traits.index_along, value.ndim - 1
        ordered = {"_", traits.index_into, *leaf.context.given_axes, *leaf.context.unordered}
        if along in ordered:
            continue
        if along is None and not ordered.issuperset(leaf.law.axes[-1:]):
            along, axis = leaf.law.axes[-1], len(leaf.law.axes) - 1
        elif along is None and leaf.law.axes:
            if value.ndim > len(leaf.law.axes):  # a table of neighbours, a set to each row
                values[name] = value.sort(-1).values
            continue
        count = value.shape[axis]
        partners = {
            other: partner.law.axes.index(along)
            for other, partner in leaves.items()
            if other != name and along in partner.law.axes
            if partner.value.shape[partner.law.axes.index(along)] == count
        }
        keys = list(values[name].movedim(axis, -1).reshape(-1, count).numpy()[::-1])
        # A periodic graph repeats an edge, and only its partners tell the copies apart.
        blends = [_blend(values[other].movedim(i, 0)) for other, i in partners.items()]
        order = torch.from_numpy(np.lexsort([sum(blends, np.zeros(count)), *keys]))
        for other, i in {name: axis, **partners}.items():
            values[other] = values[other].index_select(i, order)
    return {
        name: leaf if values[name] is leaf.value else replace(leaf, value=values[name])
        for name, leaf in leaves.items()
    }


def _blend(rows: Tensor) -> np.ndarray:
    flat = rows.reshape(len(rows), -1).real.double().numpy()
    return np.asarray(flat @ np.sin(1.0 + np.arange(flat.shape[1]) ** 2))
