"""The elements that the direct test tries: for each factor, passes of one element per chunk."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from equipact.contracts.context import REWRITES, rewrite_kinds
from equipact.datacheck.report.results import MIRROR, ROTATION
from equipact.datacheck.samples.dataset import Samples
from equipact.groups import Element, Group, HaarSampler, Lorentz
from equipact.groups.base import Domain
from equipact.groups.element import Array

_LINEAR_PASSES = 4
_OTHER_PASSES = 2
_RAPIDITIES = (0.1, 1.0)  # Faster boosts would magnify the rounding of the inputs.
_MAX_LISTED = 16  # Each listed element costs a pass of the labeller, so larger groups are sampled.

Passes = list[list[Element]]


class TestElements:
    def __init__(self, samples: Samples, chunks: Sequence[Array], rng: np.random.Generator) -> None:
        self.samples, self.chunks, self.rng = samples, chunks, rng
        self.sampler = samples.sampler
        self.listed = None if self.sampler is None else self.sampler.listed
        self.is_exhaustive = self.listed is not None and len(self.listed) <= _MAX_LISTED

    def by_factor(self) -> dict[str, Passes]:
        group = self.samples.group
        found = {} if self.sampler is None else self._linear(self.sampler)
        for factor in group.factors:
            if factor.kind != "linear" or self.sampler is None or factor == Lorentz:
                for name, passes in self._other(factor).items():
                    found[name] = [*found.get(name, ()), *passes]
        for kind in rewrite_kinds(column.law for column in self.samples.inputs):
            found[kind] = [[Element(rewrite=(kind, n))] * len(self.chunks) for n in range(REWRITES)]
        return {
            name: [[replace(g, group=group) for g in elements] for elements in passes]
            for name, passes in found.items()
            if passes
        }

    def _linear(self, sampler: HaarSampler) -> dict[str, Passes]:
        count = len(self.chunks)
        if self.is_exhaustive and self.listed is not None:
            elements = [Element(matrix) for matrix in self.listed[1:]]
            return {
                name: [[g] * count for g in elements if g.det == det]
                for name, det in ((ROTATION, 1), (MIRROR, -1))
            }
        cosets = {ROTATION: np.eye(len(sampler.draw(1, self.rng)[0])), MIRROR: sampler.mirror}
        return {
            name: [
                [Element(matrix @ leader) for matrix in sampler.rotations(count, self.rng)]
                for _ in range(_LINEAR_PASSES)
            ]
            for name, leader in cosets.items()
            if leader is not None and (name == MIRROR or sampler.has_rotations)
        }

    def _other(self, factor: Group) -> dict[str, Passes]:
        if factor.kind == "translation":
            # Not far: a long way off, rounding the coordinates would itself change the labels.
            points = [c for c in self.samples.inputs if c.law.traits.position]
            size = float(np.mean([np.std(v) for c in points for v in c.values[:100]] or 1)) or 1.0
            return self._passes(
                "translation",
                lambda _: Element(translation=size * self.rng.normal(size=factor.dim)),
            )
        if factor == Lorentz:
            return self._passes(
                "boost",
                lambda _: Lorentz.boost(self.rng.uniform(*_RAPIDITIES), self.rng.normal(size=3)),
            )
        if factor.kind == "scale":
            return self._passes("scale", lambda _: Element(scale=2 ** self.rng.uniform(-1, 1)))
        if factor.kind == "permutation":
            (axis,) = factor.permuted_axes
            if self._length(axis, 0) is None:
                return {}
            return self._passes(str(factor.label), lambda row: self._reordering(axis, row))
        if factor.kind == "shift" and not self.samples.canvas(0):
            return {}

        def probe(row: int) -> Element:
            probes = factor.probes(self.rng, Domain(canvas=self.samples.canvas(row)), 2)
            return probes[self.rng.integers(len(probes))].element

        return self._passes(str(factor.label), probe)

    def _passes(self, name: str, draw: Callable[[int], Element]) -> dict[str, Passes]:
        return {name: [[draw(rows[0]) for rows in self.chunks] for _ in range(_OTHER_PASSES)]}

    def _reordering(self, axis: str, row: int) -> Element:
        order = self.rng.permutation(self._length(axis, row) or 0)
        is_identity = (order == np.arange(len(order))).all()
        return Element(permutations={axis: np.roll(order, 1) if is_identity else order})

    def _length(self, axis: str, row: int) -> int | None:
        sizes = (pair for c in self.samples.inputs for pair in c.law.sizes(c.values[row].shape))
        return dict(sizes).get(axis)
