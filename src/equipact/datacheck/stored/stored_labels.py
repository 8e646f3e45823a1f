"""Answer the three questions from stored samples alone."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from equipact.datacheck.report.results import (
    MIRROR,
    ROTATION,
    WORST_SHOWN,
    FactorVerdict,
    LawResults,
    Overlap,
    PoseResult,
    WorstSample,
)
from equipact.datacheck.samples.columns import Column
from equipact.datacheck.samples.dataset import Samples
from equipact.datacheck.samples.fields import Pixels
from equipact.datacheck.samples.packing import Packed
from equipact.datacheck.stats.permutation_test import holm
from equipact.datacheck.stored.factor_tests import Copies, FactorTests
from equipact.datacheck.stored.factors import Offset, Order, Orientation, PoseFactor
from equipact.datacheck.stored.pose_term import PoseTerm
from equipact.datacheck.stored.poses import find_poses
from equipact.datacheck.stored.shapes import Shapes
from equipact.groups import Group, Orthogonal

_NO_VARIATION = 0.01  # Of the variance under uniform poses: angles within a few degrees.
_TOO_COARSE = 1.0  # A test that would miss an effect as large as the labels' spread shows nothing.
_MIN_OFFSET = 1e-3  # Of a cloud's size. Less is the rounding of data that were centred or scaled.
# Multiples of the level. Several tests can each say "posed", so each is strict. A missed tie makes
# a false alarm, so in data that are posed a hint of one is enough.
_POSED, _TIED, _TIED_IF_POSED = 0.1, 0.2, 2


@dataclass(frozen=True)
class _Case:
    """One factor, with the copies on which its law is tested and why they may be of no use."""

    evidence: FactorTests
    copies: Copies
    posing: PoseResult
    obstacle: str = ""


class StoredLabelTest:
    """The samples split into shapes and poses, and what is known of the poses."""

    def __init__(self, samples: Samples, level: float, rng: np.random.Generator) -> None:
        self.samples, self.level = samples, level
        self.sampler = samples.sampler
        self.packed = packed = Packed.of(samples, rng)
        self.frames = None
        if self.sampler is not None and packed.moving.fields:
            self.frames = find_poses(packed, self.sampler, rng)
        self.shapes = Shapes.of(packed, self.frames, rng)
        self.rng = rng
        self.orientations = [self._case(factor) for factor in self._orientations()]

    @property
    def poses(self) -> tuple[PoseResult, ...]:
        return tuple(case.posing for case in self.orientations)

    def law(self, *, explain: bool) -> LawResults:
        cases = [*self.orientations, *map(self._case, self._other_factors())]
        # Translation and order are tested where the data allow, and are otherwise factored out.
        decisive = self.orientations if self.samples.group.linear else cases
        names = {case.posing.factor for case in decisive}
        tested = [case for case in cases if not case.obstacle or case.posing.factor in names]
        level = self.level / max(1, len(tested))
        outcomes = {case.posing.factor: case.evidence.law(case.copies, level) for case in tested}
        adjusted = holm({name: p for name, (p, _) in outcomes.items()})
        findings, worst, axis = [], list[WorstSample](), None
        for case in cases:
            name = case.posing.factor
            if name not in outcomes:
                findings.append(FactorVerdict(name, "not tested", case.obstacle))
                continue
            finding = self._judge(case, adjusted[name], outcomes[name][1], name in names)
            if finding.law == "violated" and explain:
                term = PoseTerm(case.evidence)
                effect, sizes = term.sizes(case.evidence.uniform or case.copies)
                finding = replace(finding, effect=effect)
                worst += self._witnesses(sizes, name)
                linear = self.samples.group.linear
                if name == ROTATION and isinstance(linear, Orthogonal) and linear.n == 3:
                    axis = term.axis()
            findings.append(finding)
        return LawResults(
            tuple(findings),
            len(self.samples),
            self._assumptions(tested),
            tuple(sorted(worst, key=lambda witness: -witness.size)[:WORST_SHOWN]),
            axis=axis,
        )

    def _judge(self, case: _Case, p: float, detectable: float, decisive: bool) -> FactorVerdict:
        name = case.posing.factor
        if case.obstacle:
            return FactorVerdict(name, "undetermined", case.obstacle, p)
        route = "on repeated shapes" if case.copies.size == 2 else ""
        if p <= self.level:
            return FactorVerdict(name, "violated", route, p)
        if detectable > _TOO_COARSE:
            reason = "too few samples, or labels that do not vary"
            return FactorVerdict(name, "undetermined" if decisive else "not tested", reason, p)
        return FactorVerdict(name, "consistent", route, p, detectable=detectable)

    def _case(self, factor: PoseFactor) -> _Case:
        evidence = FactorTests(factor, self.packed, self.shapes, self.level, self.rng)
        copies, uniform_p = evidence.shuffled(), evidence.pose()
        link_p = uniform_p if isinstance(factor, Order) else evidence.link(copies)
        uneven = uniform_p <= _POSED * self.level
        suspect = uneven or not isinstance(factor, Orientation)
        tied = link_p <= self.level * (_TIED_IF_POSED if suspect else _TIED)
        variation = evidence.overlap() if uneven else 1.0
        overlap: Overlap = "tied" if tied else "partial" if uneven else "full"
        obstacle = "pose and shape are correlated" if tied else ""
        if isinstance(factor, Order):
            obstacle = "the order is not random" if tied else ""
        elif variation < _NO_VARIATION:
            overlap, obstacle = "none", "the pose hardly varies"
        if obstacle and not isinstance(factor, Order) and (repeats := evidence.repeats()):
            copies, obstacle = repeats, ""
            overlap = "partial"
        posed = uneven or link_p <= _POSED * self.level
        posing = PoseResult(factor.name, posed, overlap, uniform_p, link_p, variation)
        return _Case(evidence, copies, posing, obstacle)

    def _orientations(self) -> list[PoseFactor]:
        if self.sampler is None or self.frames is None:
            return []
        present = {
            ROTATION: self.sampler.has_rotations,
            MIRROR: self.sampler.mirror is not None,
        }
        return [
            Orientation(name, self.packed, self.shapes, self.sampler, self.frames, self.rng)
            for name in present
            if present[name]
        ]

    def _other_factors(self) -> list[PoseFactor]:
        packed, factors = self.packed, list[PoseFactor]()
        for name, offsets in (("translation", packed.centre), ("scale", packed.log_size)):
            if offsets is not None and offsets.std(0).max() > _MIN_OFFSET:
                factors.append(Offset(name, packed, offsets, self.frames))
        # Edges are not in the features, so an order that only they reveal would go unseen.
        has_edges = any(_links_nodes(column, packed.group) for column in self.samples.inputs)
        if packed.axis in packed.group.permuted_axes and packed.mask.shape[1] > 1 and not has_edges:
            factors.append(Order(packed))
        return factors

    def _witnesses(self, sizes: Tensor, under: str) -> list[WorstSample]:
        rows = torch.topk(sizes, WORST_SHOWN).indices.tolist()
        return [
            WorstSample(int(self.samples.numbers[row]), float(sizes[row]), under) for row in rows
        ]

    def _assumptions(self, tested: list[_Case]) -> tuple[str, ...]:
        usable = [case for case in tested if not case.obstacle]
        notes = ["Samples are independent. For frames of one trajectory or molecule, give groups."]
        if any(case.copies.size != 2 for case in usable):
            notes.append(
                "Poses were shuffled between samples, which assumes that they are independent of "
                "the shapes. That was tested, but a tie to something that no input shows is missed."
            )
        if any(case.copies.size == 2 for case in usable):
            notes.append(
                "Repeated shapes were compared in the poses that occur, which assumes that each "
                "was labelled afresh and not copied."
            )
        if usable and any(isinstance(f.kind, Pixels) for f in self.packed.moving.fields):
            notes.append("Large images were shrunk, so an effect of fine detail is missed.")
        if usable:
            notes.append(
                f"A true law is called violated with probability {self.level:g}. The test sees "
                "smooth effects of the pose on the mean label, and can miss rare or rough ones."
            )
        return tuple(notes)


def _links_nodes(column: Column, group: Group) -> bool:
    permuted = [name for name in column.law.axes if name in group.permuted_axes]
    return bool(column.law.traits.index_into) or len(permuted) > 1
