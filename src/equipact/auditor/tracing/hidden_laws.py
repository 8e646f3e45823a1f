"""How a hidden tensor transforms, found by trying the usual laws on its entries.

Fingerprints cannot see components in another order, a scrambled reshape, a sign that follows
handedness, or a flip that is undone on the wrong axis. Each leaves a tensor that follows none of
the usual laws, or follows one with the other sign.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import TypeAlias

import torch
from torch import Tensor

from equipact.auditor.tracing.comparison import Comparison
from equipact.auditor.tracing.fingerprints import magnitude
from equipact.auditor.tracing.pair import Pair, within_memory
from equipact.auditor.tracing.trace import Node
from equipact.errors import EquipactError
from equipact.laws import Image, vector

Action: TypeAlias = Callable[[Tensor], Tensor]

INVARIANT, DECLARED, UNKNOWN = "invariant", "declared", "unknown"
_FITS_ULPS, _LEAST_FIT = 1000, 1e-6  # entries are rounded more than a norm, and so are constants
_MAX_FIT = 0.1  # in half precision; a wrong law is off by about 1
_MAX_TWINS = 4


@dataclass(frozen=True)
class HiddenLaw:
    """A law by name. An `odd` tensor also changes sign with handedness."""

    name: str
    odd: bool = False

    @property
    def is_usual(self) -> bool:
        return self.name != UNKNOWN and not self.odd


class HiddenLaws:
    """The laws of as many of `nodes` as fit in memory, from one more trace of each call."""

    def __init__(self, comparison: Comparison, nodes: Sequence[Node]) -> None:
        self.pair = comparison.pair
        nodes = within_memory(nodes)
        twins = {
            node: comparison.swapped.get(node, [comparison.twin(node)])[-_MAX_TWINS:]
            for node in nodes
        }
        self.before = self.pair.values(self.pair.first, {node.key for node in nodes})
        keys = {twin.key for found in twins.values() for twin in found if twin}
        self.after = after = self.pair.values(self.pair.second, keys)
        self.laws: dict[Node, HiddenLaw] = {
            node: self._fit(node, [after[t.key] for t in twins[node] if t and t.key in after])
            for node in nodes
            if node.key in self.before and node.is_real and not comparison.is_flagged(node)
        }

    def usual_values(self, node: Node) -> list[tuple[str, Tensor]]:
        """What the second call would hold here under each usual law that fits the shape."""
        found = []
        for name, act in _usual_laws(self.pair, node.shape):
            with suppress(EquipactError):  # such as a shift by part of a coarser pixel
                found.append((name, act(self.before[node.key])))
        return found

    def _fit(self, node: Node, twins: list[Tensor]) -> HiddenLaw:
        share = min(max(_FITS_ULPS * node.fingerprint.eps, _LEAST_FIT), _MAX_FIT)
        usual = self.usual_values(node)
        for sign in (1, -1)[: 1 + self.pair.flips_signs]:
            for name, moved in usual:
                gaps = (magnitude(t - sign * moved) for t in twins if t.shape == moved.shape)
                if any(gap <= share * node.fingerprint.norm for gap in gaps):
                    return HiddenLaw(name, odd=sign < 0)
        image = dict(usual).get("image")
        if image is not None and any(_permutes_channels(self.pair, image, t, share) for t in twins):
            return HiddenLaw("fields")
        return HiddenLaw(UNKNOWN)


def _permutes_channels(pair: Pair, moved: Tensor, twin: Tensor, share: float) -> bool:
    """Whether the twin holds the same channels in another order, as a group convolution's does."""
    if twin.shape != moved.shape or moved.is_complex():
        return False
    first_axis = -len(pair.first.canvas or ())
    probe = torch.from_numpy(pair.baseline.rng("channels").normal(size=moved.shape[first_axis:]))
    a, b = ((x * probe).flatten(first_axis).sum(-1).flatten().sort().values for x in (moved, twin))
    return magnitude(a - b) <= share * magnitude(a)


def _usual_laws(pair: Pair, shape: tuple[int, ...]) -> Iterator[tuple[str, Action]]:
    g = replace(pair.g, group=pair.baseline.group)
    yield INVARIANT, lambda value: value
    if pair.other is not None:
        return
    leaf = pair.baseline.base[pair.output].leaf
    if leaf.shape == shape and not leaf.law.traits.opaque:
        yield DECLARED, lambda value: replace(leaf, value=value).moved(g)
    if (canvas := pair.first.canvas) and len(shape) >= len(canvas):
        yield "image", partial(Image().transform, g)
        if g.matrix is not None and shape[: -len(canvas)][-1:] == (len(canvas),):
            yield "flow", partial(Image(vector).transform, g)
    axes = [axis for axis, length in enumerate(shape) if length == g.dim][::-1]
    if g.matrix is not None and g.translation is None:
        matrix = torch.from_numpy(g.matrix)
        for turned in (*combinations(axes, 1), *combinations(axes, 2)):
            yield "vector" if len(turned) == 1 else "matrix", partial(_rotated, matrix, turned)
    if g.translation is not None and g.matrix is None:
        for axis in axes:
            yield "point", partial(_translated, torch.from_numpy(g.translation), axis)
    if not g.moves_space:
        orders = {len(order): torch.from_numpy(order) for order in g.permutations.values()}
        every = {axis: orders[length] for axis, length in enumerate(shape) if length in orders}
        alone = [{axis: order} for axis, order in every.items()]
        for moved in alone + [every] * (len(every) > 1):
            yield "items", partial(_reordered, moved)


def _rotated(matrix: Tensor, axes: tuple[int, ...], value: Tensor) -> Tensor:
    for axis in axes:
        value = (value.movedim(axis, -1) @ matrix.T.to(value.dtype)).movedim(-1, axis)
    return value


def _translated(translation: Tensor, axis: int, value: Tensor) -> Tensor:
    return (value.movedim(axis, -1) + translation.to(value.dtype)).movedim(-1, axis)


def _reordered(orders: Mapping[int, Tensor], value: Tensor) -> Tensor:
    for axis, order in orders.items():
        value = value.index_select(axis, order)
    return value
