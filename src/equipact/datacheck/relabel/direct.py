"""Test the law directly, by labelling the same inputs again in other poses."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from scipy import stats

from equipact.datacheck.relabel.elements import TestElements
from equipact.datacheck.relabel.labeller import Labelling, Relabeller
from equipact.datacheck.relabel.scales import Scales
from equipact.datacheck.report.results import (
    MIRROR,
    ROTATION,
    WORST_SHOWN,
    FactorVerdict,
    Floor,
    LawResults,
    WorstSample,
)
from equipact.datacheck.stats.permutation_test import holm
from equipact.datacheck.stats.robust import EXACT_ANGLE, NOISY_ANGLE, symmetry_axis
from equipact.groups import Element, Orthogonal
from equipact.groups.element import Array
from equipact.utils.intervals import margin_of_error

_CONTROLS = 3
_MARGIN = 20  # A defect counts when it is this many times what rounding the inputs does.
_MISMATCH = 0.1  # Of the labels' spread. Stored labels that differ by more came from other code.
_FEW_SAMPLES = 300  # Fewer miss a violation in 1% of inputs more than one time in twenty.


@dataclass(frozen=True)
class _Draw:
    """The labels of one pass over the samples, moved back. `elements` has one for each chunk."""

    elements: Sequence[Element]
    labels: Labelling


class DirectTest:
    """Compares `g⁻¹ · relabel(g · x)` with `relabel(x)`.

    The control is `relabel` on inputs that differ from x only as rounding would make them, which
    shows each sample's sensitivity (a chaotic orbit, a tie), and any noise of the labeller itself.
    """

    def __init__(
        self, relabel: Relabeller, level: float, tolerance: float, rng: np.random.Generator
    ) -> None:
        self.relabel, self.level, self.tolerance = relabel, level, tolerance
        self.elements = TestElements(relabel.samples, relabel.chunks, rng)
        self.base = relabel.base
        self.controls = [relabel.jittered(rng) for _ in range(_CONTROLS)]
        noise = np.mean([control.distances(self.base) for control in self.controls], 0)
        self.scales = Scales.of(self.base, np.sqrt(noise), relabel.input_size())
        self.units = self.scales.units
        self.noise = np.mean([self._squared(control) for control in self.controls], 0)
        self.is_noisy = self._differ(relabel.unmoved(), self.base)

    def law(self, *, explain: bool) -> LawResults:
        draws = {
            name: [_Draw(elements, self.relabel.moved_back(elements)) for elements in passes]
            for name, passes in self.elements.by_factor().items()
        }
        defects = {n: np.array([self._squared(d.labels) for d in draws[n]]) for n in draws}
        rounding = (self.base.rounding() + self.scales.floor) / self.units
        limit = (_MARGIN * np.sqrt(self.noise) + self.tolerance + rounding) ** 2
        broken = {name: (squared > limit).any((0, 2)) for name, squared in defects.items()}
        suspects = (
            draw
            for name in draws
            for draw, squared in zip(draws[name], defects[name], strict=True)
            if (squared > limit).any()
        )
        # A labeller with rare random errors can pass one repeat, so the defect must repeat too.
        if not self.is_noisy and (suspect := next(suspects, None)):
            self.is_noisy = self._differ(self.relabel.moved_back(suspect.elements), suspect.labels)
        adjusted = holm({n: self._p(d) for n, d in defects.items()}) if self.is_noisy else {}
        findings = [
            self._judge(name, defects[name], broken[name], adjusted.get(name), limit)
            for name in draws
        ]
        failed = [finding.factor for finding in findings if finding.law == "violated"]
        worst = [w for name in failed for w in self._worst(draws[name], defects[name], limit)]
        worst.sort(key=lambda witness: witness.size)
        # A label that is zero only in the stored poses does break the law, and is not set aside.
        changed = np.any([(squared > limit).any((0, 1)) for squared in defects.values()], 0)
        aside = self.scales.is_only_rounding & ~changed
        return LawResults(
            tuple(findings),
            len(self.relabel.samples),
            self._assumptions(aside),
            tuple(
                sorted({w.sample: w for w in worst}.values(), key=lambda w: -w.size)[:WORST_SHOWN]
            ),
            self._floors([draws[name] for name in (ROTATION, MIRROR) if name in draws]),
            None if self.is_noisy or not draws else float(np.any([*broken.values()], 0).mean()),
            self._axis(aside) if explain and ROTATION in failed else None,
        )

    def _judge(
        self, name: str, squared: Array, broken: Array, p: float | None, limit: Array
    ) -> FactorVerdict:
        effect = float(np.sqrt(np.maximum(0, (squared.mean(0) - self.noise).mean(0) / 2).max()))
        if broken.any() if p is None else p <= self.level:
            affected = float(broken.mean()) if p is None else None
            return FactorVerdict(name, "violated", "", p, effect, affected=affected)
        if name == "shift" and self.relabel.alignment and self.relabel.alignment.is_blind:
            return FactorVerdict(name, "undetermined", "the margin leaves nothing to compare", p)
        judged = ~self.scales.is_only_rounding
        detectable = float(np.sqrt(np.median(limit, 0)[judged].max(initial=0)))
        if p is not None:
            excess = squared.mean(0) - self.noise
            detectable = float(np.sqrt(1.5 * excess.std(0).max() / np.sqrt(len(excess))))
        if not self.scales.varies.any() or detectable > 1:
            return FactorVerdict(
                name, "undetermined", "the labels are constant, or mostly noise", p
            )
        return FactorVerdict(
            name, "consistent", "", p, effect, detectable, 0.0 if p is None else None
        )

    def _p(self, squared: Array) -> float:
        """Under the law, moved copies lie no farther from the first labels than controls do."""
        passes = min(len(squared), _CONTROLS)
        controls = np.mean([self._squared(control) for control in self.controls[:passes]], 0)
        excess = squared[:passes].mean(0) - controls
        weights = (self.units / self.units.min(0)) ** 2
        if (weights == 1).all():
            return self._p_of_excess(excess.sum(1))
        # In one unit an outlier's noise hides the rest. In its own, their noise hides its change.
        return min(1.0, 2 * min(self._p_of_excess((excess * w).sum(1)) for w in (1, weights)))

    def _p_of_excess(self, excess: Array) -> float:
        excess = excess[np.abs(excess) > self.tolerance**2]
        if not len(excess):
            return 1.0
        by_rank = stats.wilcoxon(excess, alternative="greater").pvalue
        # Ranks miss a large change in few samples. This is Hoeffding's bound for random signs.
        by_size = np.exp(-(max(0.0, excess.sum()) ** 2) / (2 * np.square(excess).sum()))
        return float(min(1.0, 2 * by_rank, 2 * by_size))

    def _squared(self, labels: Labelling) -> Array:
        """Return (samples, labels): mean squared changes, in units of each label's spread."""
        return self._between(labels, self.base)

    def _differ(self, left: Labelling, right: Labelling) -> bool:
        return bool((self._between(left, right) > self.tolerance**2).any())

    def _between(self, left: Labelling, right: Labelling) -> Array:
        squared = left.distances(right)
        is_real = squared > self.scales.floor**2 * self.scales.is_rounding
        return np.asarray(squared * is_real / self.units**2)

    def _worst(self, draws: Sequence[_Draw], squared: Array, limit: Array) -> list[WorstSample]:
        sizes = np.where(self.is_noisy | (squared > limit), squared, 0).max(2)
        chunk_of = {int(row): at for at, rows in enumerate(self.relabel.chunks) for row in rows}
        return [
            WorstSample(
                int(self.relabel.samples.numbers[row]),
                float(np.sqrt(sizes[:, row].max())),
                draws[sizes[:, row].argmax()].elements[chunk_of[row]].describe(),
            )
            for row in np.argsort(-sizes.max(0))[:WORST_SHOWN].tolist()
            if sizes[:, row].any()
        ]

    def _floors(self, cosets: Sequence[Sequence[_Draw]]) -> dict[str, Floor]:
        """The best equivariant model gives the mean, or the commonest, of the moved-back labels."""
        if not cosets:
            return {}
        labellings = [[draw.labels for draw in coset] for coset in cosets]
        if self.elements.is_exhaustive:
            labellings = [[self.base, *(labels for coset in labellings for labels in coset)]]
        everything = [labels for coset in labellings for labels in coset]
        variance = _variance(labellings, self.elements.is_exhaustive)
        noise = self.noise * self.units**2 / 2 * self.is_noisy
        floors = {}
        for at, column in enumerate(self.base.columns):
            errors = variance[:, at] - noise[:, at]
            if not column.is_float:
                errors = self.base.minority_share(at, everything)
            mean, margin = errors.mean(), margin_of_error(errors)
            value, low, high = (max(0.0, float(mean + side * margin)) for side in (0, -1, 1))
            floors[column.name] = Floor(
                value, low, high, "mean squared error" if column.is_float else "error rate"
            )
        return floors

    def _axis(self, aside: Array) -> tuple[float, ...] | None:
        group = self.relabel.samples.group
        if not isinstance(group.linear, Orthogonal) or group.linear.n != 3:
            return None

        units = np.where(aside, np.inf, self.units)

        def rotated(matrix: Array) -> Array:
            elements = [Element(matrix, group=group)] * len(self.relabel.chunks)
            return self.relabel.moved_back(elements).flat(units)

        return symmetry_axis(rotated, NOISY_ANGLE if self.is_noisy else EXACT_ANGLE)

    def _assumptions(self, aside: Array) -> tuple[str, ...]:
        notes = ["relabel is the process that made the labels, or has the same symmetry."]
        stored = self.relabel.stored()
        if stored is None or (np.median(self._squared(stored), 0) > _MISMATCH**2).any():
            notes.insert(
                0, "relabel does not reproduce the stored labels: the verdict is about relabel."
            )
        if len(self.relabel.first) < len(self.relabel.samples.targets):
            names = ", ".join(column.name for column in self.relabel.first)
            notes.insert(0, f"relabel gives only {names}: the other labels were not tested.")
        if aside.any():
            names = ", ".join(column.name for column in compress(self.base.columns, aside))
            notes.insert(0, f"Set aside, as zero or constant up to rounding: {names}.")
        if self.is_noisy:
            notes.append(
                f"relabel is random, so changes were tested against repeats, at {self.level:g}."
            )
        else:
            notes.append(
                f"A change counts if it exceeds {self.tolerance:g} of the labels' spread, and "
                f"{_MARGIN} times what rounding that sample's inputs does."
            )
        if (count := len(self.relabel.samples)) < _FEW_SAMPLES:
            notes.append(f"With {count} samples, a violation in rarer inputs can be missed.")
        return tuple(notes)


def _variance(cosets: Sequence[Sequence[Labelling]], exhaustive: bool) -> Array:
    """Return (samples, labels): the variance over the group, from equal draws in each coset."""

    def mean_distance(left: Sequence[Labelling], right: Sequence[Labelling]) -> Array:
        pairs = [a.distances(b) for a in left for b in right if exhaustive or a is not b]
        return np.asarray(np.mean(pairs, 0))

    halves = [mean_distance(left, right) / 2 for left in cosets for right in cosets]
    return np.asarray(np.mean(halves, 0))
