"""Permutation tests of one factor: uniform poses, pose against shape, and label against pose."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from equipact.datacheck.samples.packing import Packed
from equipact.datacheck.stats.features import Reduction, normal
from equipact.datacheck.stats.permutation_test import (
    Outcome,
    needed_noncentrality,
    permutation_test,
)
from equipact.datacheck.stored.factors import Order, PoseFactor, View
from equipact.datacheck.stored.shapes import Shapes

_COPIES = 4
_MAX_BLOCKS = 160
_MAX_COMPONENTS = 10
_MAX_SCORES = 400  # In one family. Beyond that, the label's components are mixed into fewer.
_SAME_SHAPE = 3e-5  # The relative float32 rounding of a shape's features.
_MIN_REPEATS = 20  # Ten pairs give 1,024 swaps, enough for a p-value of 0.001.
_STILL = 1e-4  # A standardised feature with less variance over poses shows only rounding.
_POSE_SHARE = 0.2  # A feature tells of the pose if that causes this share of its variance.


@dataclass(frozen=True)
class Copies:
    """The real poses and other ones. Each run of `size` entries of `rows` is re-posed together."""

    rows: Tensor
    size: int
    poses: Sequence[Tensor]
    views: Sequence[View]

    def scores(self, lefts: Sequence[Tensor], rights: Sequence[Tensor]) -> Tensor:
        """Sum left ⊗ right, each (samples, nodes, k), into (blocks, copies, k · k)."""
        runs = len(self.rows) // self.size
        per_block = self.size * -(-runs // _MAX_BLOCKS)
        spare = -len(self.rows) % per_block
        rows = torch.cat([self.rows, self.rows[:spare]])
        real = (torch.arange(len(rows)) < len(self.rows))[:, None, None]
        blocks = len(rows) // per_block

        def split(part: Tensor) -> Tensor:
            return part.reshape(blocks, per_block * part.shape[1], part.shape[2])

        pairs = zip(lefts, rights, strict=True)
        sums = [split(left[rows] * real).mT @ split(right[rows]) for left, right in pairs]
        return torch.stack(sums, 1).flatten(2)

    def variances(self) -> Tensor:
        """How much each feature differs between the copies of a sample."""
        rows = self.rows[:400]
        features = torch.stack([torch.cat([f[rows] for f in v.families], 1) for v in self.views])
        return (features - features.mean(0)).square().sum(0).mean(0) / (len(features) - 1)


class FactorTests:
    """The tests of one factor. `uniform` are copies in uniform poses, if it has such poses."""

    def __init__(
        self,
        factor: PoseFactor,
        packed: Packed,
        shapes: Shapes,
        level: float,
        rng: np.random.Generator,
    ) -> None:
        self.factor, self.packed, self.shapes = factor, packed, shapes
        self.level, self.rng = level, rng
        self.real = factor.view(factor.poses)
        drawn = [poses for _ in range(_COPIES - 1) if (poses := factor.draw(rng)) is not None]
        self.uniform = self._copies(torch.arange(len(packed)), 1, drawn) if drawn else None

    def shuffled(self) -> Copies:
        """Permute the poses cyclically within random sets of samples."""
        if isinstance(self.factor, Order) and self.uniform is not None:
            return self.uniform
        return self._cycled(torch.arange(len(self.packed) // _COPIES * _COPIES), _COPIES)

    def repeats(self) -> Copies | None:
        """Swap the poses within pairs of equal shapes, if there are enough of those."""
        context = self.factor.context
        key = self.shapes.key + context @ normal(self.rng, context.shape[1], 4)
        order = key[:, 0].argsort()
        # Equal keys differ by rounding, and their order must not depend on it.
        breaks = key[order].diff(dim=0).abs().amax(1) > _SAME_SHAPE * (1 + key.abs().mean())
        kinds = torch.cat([breaks.new_zeros(1), breaks]).cumsum(0)
        sets = (part.sort().values for part in order.split(kinds.bincount().tolist()))
        rows = torch.cat([part[: len(part) // 2 * 2] for part in sets])
        return self._cycled(rows, 2) if len(rows) >= _MIN_REPEATS else None

    def pose(self) -> float:
        """Test the poses against uniform ones. A factor that has none passes."""
        if (copies := self.uniform) is None:
            return 1.0
        ones = [self.packed.mask[:, :1, None]] * len(copies.views)
        return self._test(self._against_families(copies, ones)).p

    def overlap(self) -> float:
        """The least share of its variance under uniform poses that any simple feature keeps."""
        assert self.uniform is not None
        real, uniform = (
            torch.cat([*view.bare[:2], view.whole[0], *view.whole[2:3]], 1)
            for view in self.uniform.views[:2]
        )
        moves = (real - uniform).square().mean(0) > _POSE_SHARE * uniform.var(0).clamp_min(_STILL)
        ratios = real.var(0)[moves] / uniform.var(0)[moves].clamp_min(1e-12)
        return min(1.0, float(ratios.min())) if moves.any() else 0.0

    def link(self, copies: Copies) -> float:
        """Test the pose against the shape, and above all against what it says of the labels."""
        families = self._against_labels(copies, self.shapes.predictions)
        summary = torch.cat([self.factor.context, self.shapes.summary], 1)[:, None]
        for degree, left in enumerate((summary, self.shapes.summary[:, None, :5])):
            rights = [view.bare[degree:][:1] for view in copies.views]
            if rights[0]:
                families.append(
                    copies.scores([left] * len(rights), [r[0][:, None] for r in rights])
                )
        return self._test(families).p

    def law(self, copies: Copies, level: float) -> tuple[float, float]:
        """Return the p-value, and the effect that a test at `level` finds four times in five."""
        residuals = self.residuals()
        outcome = self._test(self._against_labels(copies, residuals))
        if not outcome.freedoms:
            return outcome.p, np.inf
        noise = max(float(self.packed.pooled(r.square())[copies.rows].mean()) for r in residuals)
        information = len(copies.rows) * (1 - 1 / len(copies.views))
        if self.uniform is not None:
            seen, possible = copies.variances(), self.uniform.variances()
            moves = possible > _STILL
            information *= min(1.0, float((seen / possible)[moves].median())) if moves.any() else 0
        needed = needed_noncentrality(outcome.freedoms, level)
        return outcome.p, float(np.sqrt(noise * needed / information)) if information else np.inf

    def residuals(self) -> Sequence[Tensor]:
        # A model of the shape may have read the order of the nodes, so it cannot be used for that.
        if isinstance(self.factor, Order):
            return [label.values for label in self.packed.labels]
        return self.shapes.residuals

    def _against_labels(self, copies: Copies, parts: Sequence[Tensor]) -> list[Tensor]:
        families = []
        for label, part in zip(self.packed.labels, parts, strict=True):
            lengths = part.square().mean(2, keepdim=True)
            part = part * (lengths / (9 * lengths.mean() + 1e-12)).clamp_min(1).rsqrt()
            carried = [self.factor.carry(label, part, poses) for poses in copies.poses]
            # Fitted on all copies alike, so that it cannot favour the real one.
            narrow = Reduction.fit(torch.stack(carried, 1), _MAX_COMPONENTS)
            carried = [narrow(values) for values in carried]
            if part.shape[1] > 1:
                families.append(copies.scores(carried, [view.nodes for view in copies.views]))
            pooled = [self.packed.pooled(values)[:, None] for values in carried]
            families += self._against_families(copies, pooled)
        return families

    def _against_families(self, copies: Copies, lefts: Sequence[Tensor]) -> list[Tensor]:
        found = []
        for family in zip(*(view.families for view in copies.views), strict=True):
            few, room = lefts, max(1, _MAX_SCORES // max(1, family[0].shape[1]))
            if lefts[0].shape[2] > room:
                mix = normal(self.rng, lefts[0].shape[2], room)
                few = [left @ mix for left in lefts]
            found.append(copies.scores(few, [features[:, None] for features in family]))
        return found

    def _cycled(self, rows: Tensor, size: int) -> Copies:
        others = []
        for step in range(1, size):
            others.append(self.factor.poses.clone())
            others[-1][rows] = self.factor.poses[rows.view(-1, size).roll(step, 1).flatten()]
        return self._copies(rows, size, others)

    def _copies(self, rows: Tensor, size: int, others: Sequence[Tensor]) -> Copies:
        views = [self.real, *map(self.factor.view, others)]
        return Copies(rows, size, [self.factor.poses, *others], views)

    def _test(self, families: Sequence[Tensor]) -> Outcome:
        return permutation_test(families, self.rng, self.level)
