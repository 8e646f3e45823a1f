"""Looking for a failure where the probes found none.

Each experiment costs a call or two. Only one that shows a clear error is measured in full.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from equipact.auditor.runner.dispatch import Watch
from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.outputs import residuals
from equipact.auditor.search import batches, poses
from equipact.auditor.search.coverage import Coverage, Site
from equipact.auditor.search.variations import SOME_GRAPHS, VARIATIONS, vary
from equipact.auditor.verdicts.baseline import Baseline
from equipact.auditor.verdicts.example import ExampleResult
from equipact.auditor.verdicts.findings import (
    PLAIN_FAILURE,
    Finding,
    by_factor,
    examine_in_one_setting,
)
from equipact.auditor.verdicts.offgrid import is_off_grid
from equipact.auditor.verdicts.rounding import Rounding
from equipact.errors import EquipactError, ModelError
from equipact.groups import Element, Factor, Probe
from equipact.groups.factor import FactorKind
from equipact.laws.arrays import EPS64, norm

_SHARE_OF_CALLS = 0.45  # of what the example has cost so far
_CUSP_MARGIN = 10  # at a pole of its coordinates, sound code loses half of its digits
_VERY_FAR = 1e4  # times the cloud's size; float64 then keeps twelve digits of its shape
_MAX_AIMED = 3  # elements of each kind that are aimed at thresholds


def search(example: ExampleResult, coverage: Coverage, calls_so_far: int) -> None:
    """Add to `example` the failures that are found, and to `coverage` all that is seen."""
    if all(f.verdict != "broken" for f in example.findings):
        _Search(example, coverage, calls_so_far).run()


class _Search:
    def __init__(self, example: ExampleResult, coverage: Coverage, calls_so_far: int) -> None:
        self.example, self.coverage, self.number = example, coverage, example.findings[0].example
        self.baseline = baseline = example.most_precise()
        self.runner, self.inputs = baseline.runner, baseline.inputs
        self.last_call = self.runner.calls + int(_SHARE_OF_CALLS * calls_so_far)
        self.probes = [p for p in example.probes if not is_off_grid(self.inputs, p.element)]
        self.probes = [p for p in self.probes if not p.element.rewrite]
        known = [f for f in example.findings if not f.factor.off_grid and not f.vacuous]
        undecided = {f.output for f in known if f.verdict == "inconclusive"}
        self.outputs = {f.output for f in known} - undecided
        # These are within the user's tolerance, which was set for inputs like the example.
        self.inexact = {f.output for f in known if f.verdict == "approximate"} - undecided
        self.watch: Watch | None = coverage.watch

    def run(self) -> None:
        if not self.outputs:
            return
        idle = self._idle_thresholds()
        skipped = []
        for what, calls, experiment in self._experiments(idle):
            if self.runner.calls + calls > self.last_call:
                skipped.append(what)
                continue
            try:
                found = experiment()
            except EquipactError as error:  # our input may be outside the model's domain
                self.example.untested.append(f"{what.capitalize()}: {_raised(error)}.")
                continue
            self.example.findings += found
            if any(finding.verdict != "approximate" for finding in found):
                return
            self.inexact |= {finding.output for finding in found}
        if skipped:
            self.example.untested.append(f"To spare calls: {'; '.join(dict.fromkeys(skipped))}.")

    def _idle_thresholds(self) -> poses.Thresholds:
        """Those that never switch, though their margin depends on the pose."""
        try:
            idle = self._observe()
        except ModelError:  # it does not run under a watch
            self.watch = None
            return {}
        moved: poses.Thresholds = {}
        with suppress(ModelError):
            moved = self._observe(self.probes[-1].element) if idle else {}
        self.coverage.pose_dependent |= {
            site for site in idle.keys() & moved.keys() if not idle[site].is_like(moved[site])
        }
        return {
            site: threshold
            for site, threshold in idle.items()
            if site in self.coverage.pose_dependent or site not in moved
        }

    def _experiments(
        self, idle: poses.Thresholds
    ) -> Iterator[tuple[str, int, Callable[[], list[Finding]]]]:
        """(what it tries, its calls, the experiment), the likeliest to find a fault first."""
        inputs, seed = self.inputs, self.runner.seed
        translates = inputs.contract.group.translates and inputs.points is not None
        step = inputs.length * self.baseline.rng("far").normal(size=inputs.contract.group.dim or 1)
        if idle:
            aimed = poses.rotating_past(inputs, idle, self._observe)
            yield "rotations past thresholds", 4, partial(self._try_aimed, aimed, "rotation")
        if idle and translates:
            aimed = poses.translating_past(step, idle, self._observe)
            yield "translations past thresholds", 2, partial(self._try_aimed, aimed, "translation")
        for g in poses.aligning(inputs):
            yield "a bond on an axis", 1, partial(self._try_element, g, "rotation")
        for name in VARIATIONS:
            exact = self.outputs - self.inexact
            applies = self._can_move_graphs_apart() if name == SOME_GRAPHS else exact
            if applies and (varied := vary(inputs, name, seed)) is not None:
                yield f"the example {name}", 2, partial(self._try_variation, varied, name)
        if translates and max(self.baseline.eps.values()) <= EPS64:
            far = Element(translation=_VERY_FAR * step)
            yield "a very far translation", 1, partial(self._try_element, far, "translation")
        if self._spatial_probes() and (partly := batches.every_other_entry(self.baseline)):
            yield "leaks along the first axis", 1, partial(self._note_mixing, partly)

    def _can_move_graphs_apart(self) -> bool:
        if not (batches.batched_axis(self.inputs) and self._spatial_probes()):
            return False
        if why := batches.obstacle(self.baseline):
            self.example.untested.append(f"Leaks between the graphs of the batch: {why}.")
        return why is None

    def _note_mixing(self, partly: Inputs) -> list[Finding]:
        line = batches.describe_mixing(self.baseline, partly, self._spatial_probes())
        self.example.untested += [line] if line else []
        return []

    def _try_aimed(self, aimed: Iterator[tuple[Site, Element]], kind: FactorKind) -> list[Finding]:
        tried = 0
        for site, g in aimed:
            if tried and (tried >= _MAX_AIMED or self.runner.calls >= self.last_call):
                break
            if not (tried and self.coverage.has_switched(site)):
                tried += 1
                if found := self._try_element(g, kind):
                    return found
        return []

    def _try_element(self, g: Element, kind: FactorKind) -> list[Finding]:
        probe = Probe(Factor(kind), replace(g, group=self.baseline.group))
        try:
            errors = self.baseline.trial(probe.element, probe.factor, self.watch).errors
        except ModelError as error:
            if kind != "rotation":  # a far translation may leave the model's box
                raise
            reason = f"After a {probe.element.describe()}, {_raised(error)}."
            found = Finding(probe.factor, "", "inconclusive", Rounding(self.baseline), ())
            found = replace(found, cause="degenerate", reason=reason, example=self.number)
            return [replace(found, output=name) for name in sorted(self.outputs)]
        if all(self._passes(n, errors[n].defect, errors[n].largest, g) for n in self.outputs):
            for name in sorted(self.outputs - self.inexact):
                if kind == "rotation" and errors[name].defect > math.sqrt(self.baseline.eps[name]):
                    self.example.untested.append(
                        f"Whether an error of {errors[name].defect:.0e} in {name}, with a vector "
                        "on an axis, is a fault: at this precision, rounding can give that there."
                    )
            return []
        return self._confirmed(self.baseline, [probe], ("broken", "inconclusive", "approximate"))

    def _try_variation(self, varied: Inputs, name: str) -> list[Finding]:
        probes = self._spatial_probes() if varied.moving else self._probes_for(varied)
        g = probes[-1].element
        if padding := [p for p in varied.rewrites() if p.factor.kind == "padding"]:
            g, probes = g @ padding[0].element, probes + padding
        baseline = self.baseline
        before = baseline.call(varied, f"the example {name}", self.watch)
        after = baseline.call(varied.moved(g), f"the example {name}", self.watch)
        errors = residuals(baseline.expected(g, before, varied), after)

        def is_clear(output: str) -> bool:
            if (error := errors[output]) is None or not error.numel():
                return error is None
            if not error.isfinite().all():
                self.example.untested.append(f"The example {name}: {output} is not finite there.")
                return False
            size = max(self.baseline.size[output], before[output].size(baseline.group))
            return not self._passes(output, norm(error) / (size or 1), float(error.abs().max()), g)

        outputs = (self.outputs if varied.moving else self.outputs - self.inexact) & errors.keys()
        if not (failing := set(filter(is_clear, sorted(outputs)))):
            return []
        few = [p for ours in by_factor(probes).values() for p in (*ours[:1], *ours[1:][-2:])]
        baseline = Baseline(self.runner, varied, self.baseline.setting)
        found = self._confirmed(baseline, few, ("broken", "approximate"))
        found = [finding for finding in found if finding.output in failing]
        if found:
            self.example.notes.append(f"The example itself passes, but not the example {name}.")
        return [replace(finding, nearby=True, variation=name) for finding in found]

    def _confirmed(
        self, baseline: Baseline, probes: Sequence[Probe], verdicts: Sequence[str]
    ) -> list[Finding]:
        """The failures that rounding does not explain, and that are too large for a cusp."""
        return [
            replace(f, example=self.number)
            for f in self.example.tolerated(examine_in_one_setting(baseline, probes))
            if f.output in self.outputs and f.verdict in verdicts and not f.vacuous
            if f.cause != "rounding" and not f.defect <= self._least(f.output, f.trials[-1].element)
        ]

    def _passes(self, output: str, defect: float, largest: float, g: Element) -> bool:
        tolerance = self.example.tolerances.get(output) if output in self.inexact else None
        tolerated = tolerance is not None and tolerance.accepts(defect, largest)
        return tolerated or defect <= self._least(output, g)

    def _least(self, output: str, g: Element) -> float:
        """The smallest defect that counts on an input or in a pose of our own making."""
        far = (
            g.translation is not None
            and np.abs(g.translation).max() > _CUSP_MARGIN * self.inputs.length
        )
        return max(_CUSP_MARGIN * math.sqrt(self.baseline.eps[output]), far * PLAIN_FAILURE)

    def _observe(self, g: Element | None = None) -> poses.Thresholds:
        self.baseline.call(self.inputs.moved(g) if g else self.inputs, "the example", self.watch)
        return self.coverage.thresholds

    def _probes_for(self, varied: Inputs) -> list[Probe]:
        probes = self.baseline.group.probes(self.baseline.rng("variations"), varied.domain(), 2)
        return [probe for probe in probes if not is_off_grid(varied, probe.element)]

    def _spatial_probes(self) -> list[Probe]:
        """The probes that move space, and last the product of the most generic ones."""
        found = [p for p in self.probes if p.element.moves_space and p.factor.kind != "combined"]
        last = [ours[-1].element for ours in by_factor(found).values()]
        if len(last) > 1:
            found.append(Probe(Factor("combined"), reduce(operator.matmul, last)))
        return found


def _raised(error: EquipactError) -> str:
    return f"the model raised {error.__cause__ or error!r:.80}"
