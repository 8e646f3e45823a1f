"""Judging a random model in distribution: are `f(g·x)` and `g·f(x)` drawn from the same law?

One set of samples of `f(x)` is moved by each element in turn, and compared with fresh samples of
`f(g·x)`.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.outputs import Outputs, residuals
from equipact.auditor.verdicts.baseline import Baseline, OutputError, Trial
from equipact.auditor.verdicts.example import ExampleResult
from equipact.auditor.verdicts.findings import Finding
from equipact.auditor.verdicts.rounding import Rounding
from equipact.auditor.verdicts.tolerance import Tolerance
from equipact.auditor.verdicts.two_sample import (
    Outcome,
    Samples,
    differs_in_shape,
    least_faults,
    moment_distance,
    noise_norm,
    two_sample_test,
)
from equipact.errors import InputError
from equipact.groups import Element, Factor
from equipact.laws.arrays import EPS32
from equipact.utils.seeding import devices_in_use, reseed

LEVEL = 1e-3  # the chance that a sound model is called broken, over all elements and outputs
MIN_SAMPLES = 30  # with fewer, no rank sum is rare enough for that level
MAX_SAMPLES = 100_000
_MAX_NUMBERS = 10**8  # in one set of samples: a comparison then needs about 5 GB
_BLUR = 0.05  # of the noise: above rounding even in half precision, and costs next to no power
_ALIKE = 0.5  # the share of samples that must be comparable, for their values to count as tested
_REMEDY_FOR_NOISE = (
    "Use noise that the group leaves unchanged: one Gaussian scale for all components, and dropout "
    "of whole vectors. To find a fault in the network itself, audit it with the noise off."
)


@dataclass(frozen=True)
class _Sets:
    """One output's samples of g·f(x) and f(g·x), less a common origin and in units of `unit`.

    `counts` holds each sample's number of entries, (2, samples). One that cannot be compared entry
    by entry is a row of zeros, and `compared` is the share of the others.
    """

    expected: Samples
    found: Samples
    counts: Samples
    compared: float
    unit: float

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.expected).all() and np.isfinite(self.found).all())

    @property
    def size(self) -> float:
        """The output's size in these units. For a lone invariant number that is its noise."""
        return max(1.0, noise_norm(self.expected))

    def error(self) -> OutputError:
        """It has no largest entry, since that would mostly show the noise."""
        if not self.is_finite:
            return OutputError(math.nan, math.nan, self.unit, 0.0)
        distance = moment_distance(self.expected, self.found)
        return OutputError(distance * self.unit, math.nan, self.size * self.unit, 0.0)

    def blurred(self, rounding: float, rng: np.random.Generator) -> _Sets:
        """Dropout repeats values, and ranks would tell two sets apart by their rounding alone."""
        shape = self.expected.shape
        blur = max(rounding / self.unit, _BLUR * noise_norm(self.expected), EPS32)
        blur /= math.sqrt(math.prod(shape[1:]) or 1)
        expected, found = (
            samples + blur * rng.standard_normal(shape, np.float32)
            for samples in (self.expected, self.found)
        )
        return replace(self, expected=expected, found=found)

    def test(self) -> Outcome:
        outcomes = [two_sample_test(self.expected, self.found)] if self.found.size else []
        if np.ptp(self.counts) or not outcomes:
            counted = two_sample_test(*self.counts[..., None])
            outcomes.insert(0, replace(counted, aspect="number of entries"))
        least = min(outcomes)
        return replace(least, p=len(outcomes) * least.p)


class _Sampler:
    """Draws a model's random outputs. The draws depend on the audit's seed and the element."""

    def __init__(self, baseline: Baseline, names: Iterable[str], samples: int) -> None:
        if max(baseline.eps.values()) > EPS32:  # half precision rounds as coarsely as noise is wide
            setting = baseline.runner.best_precision(baseline.inputs)
            baseline = Baseline(baseline.runner, baseline.inputs, setting)
        self.baseline, self.names, self.samples = baseline, list(names), samples
        entries = sum(baseline.base[name].value.numel() for name in self.names)
        if samples * entries > _MAX_NUMBERS:
            raise InputError(
                f"{samples:,} samples of {entries:,} entries are more than the limit of "
                f"{_MAX_NUMBERS:,} numbers. Use a smaller example, or fewer samples."
            )
        self.reference = list(self._draw(baseline.inputs, "the example", spare=1))
        self.origin = {name: baseline.base[name] for name in self.names} | self.reference.pop()

    def sets(self, g: Element) -> dict[str, _Sets]:
        """Each sample enters as its residual from one more, which settles masks and matchings."""
        baseline = self.baseline
        origin = _as_numbers(baseline.expected(g, self.origin))
        zeros = {n: _real(r) for n, r in residuals(origin, origin).items() if r is not None}
        units = {name: self._unit(origin, name) for name in zeros}
        rows = {n: np.zeros((2, self.samples, *r.shape), np.float32) for n, r in zeros.items()}
        counts = {name: np.zeros((2, self.samples), np.float32) for name in zeros}
        compared = dict.fromkeys(zeros, 0.0)
        sides = (
            (baseline.expected(g, outputs) for outputs in self.reference),
            self._draw(baseline.inputs.moved(g), f"the example after a {g.describe()}"),
        )
        for side, draws in enumerate(sides):
            for place, outputs in enumerate(draws):
                for name, residual in residuals(origin, _as_numbers(outputs)).items():
                    counts[name][side, place] = name in outputs and outputs[name].value.numel()
                    if residual is not None and residual.numel() and zeros[name].numel():
                        # Items of an unordered axis that found no partner come last.
                        shared = tuple(
                            map(slice, map(min, zeros[name].shape, _real(residual).shape))
                        )
                        row = _real(residual)[shared].numpy() / units[name]
                        rows[name][side, place][shared] = row
                        compared[name] += 0.5 / self.samples
        return {n: _Sets(rows[n][0], rows[n][1], counts[n], compared[n], units[n]) for n in zeros}

    def _unit(self, origin: Outputs, name: str) -> float:
        if size := origin[name].size(self.baseline.group):
            return size
        values = [outputs[name].value.flatten() for outputs in self.reference if name in outputs]
        return float(torch.cat(values).real.double().std().nan_to_num(0)) or 1.0

    def _draw(self, inputs: Inputs, occasion: str, spare: int = 0) -> Iterator[Outputs]:
        seed = int(self.baseline.rng(f"samples of {occasion}").integers(2**32))
        random.seed(seed)
        np.random.seed(seed ^ 1)  # these three share one algorithm, so each gets its own seed
        for device in (torch.device("cpu"), *devices_in_use()):
            reseed(seed ^ 2, device)
        for _ in range(self.samples + spare):
            outputs = self.baseline.call(inputs, occasion)
            yield {name: outputs[name] for name in self.names if name in outputs}


def judge_in_distribution(results: Sequence[ExampleResult], samples: int) -> None:
    """Replace each finding that a random output left inconclusive."""
    tests = sum(len(f.trials) for result in results for f in result.findings if _is_open(f))
    for result in results:
        if pending := list(filter(_is_open, result.findings)):
            judged = _Judge(result, pending, samples, LEVEL / tests).findings()
            result.untested += _untested(result, pending)
        result.findings = [judged[f.cell] if _is_open(f) else _off_grid(f) for f in result.findings]


def defect_in_distribution(baseline: Baseline, g: Element, output: str, samples: int) -> float:
    return _Sampler(baseline, [output], samples).sets(g)[output].error().defect


class _Judge:
    """Judges the random outputs of one example. `level` is that of one element and one output."""

    def __init__(
        self, result: ExampleResult, pending: Sequence[Finding], samples: int, level: float
    ) -> None:
        self.pending, self.samples, self.level = pending, samples, level
        self.tolerances, baseline = result.tolerances, result.native
        names = dict.fromkeys(finding.output for finding in pending)
        self.sampler = _Sampler(baseline, names, samples)
        self.baseline, self.rounding = self.sampler.baseline, Rounding(self.sampler.baseline)
        self._least: dict[str, tuple[float, float]] = {}

    def findings(self) -> dict[tuple[Factor, str], Finding]:
        factors = dict.fromkeys(finding.factor for finding in self.pending)
        return {found.cell: found for factor in factors for found in self._factor(factor)}

    def _factor(self, factor: Factor) -> list[Finding]:
        """Try the elements in turn, simplest first, until every output has failed."""
        own = {finding.output: finding for finding in self.pending if finding.factor == factor}
        trials: list[Trial] = []
        settled: dict[str, Finding] = {}
        excused = factor.kind == "translation" and len(self.baseline.group.factors) > 1
        moves = dict.fromkeys(own, excused)
        for g in (trial.element for trial in next(iter(own.values())).trials):
            single, sets = self.baseline.trial(g, factor), self.sampler.sets(g)
            trials.append(replace(single, errors={n: s.error() for n, s in sets.items()}))
            for name in sorted(own.keys() - settled.keys()):
                moves[name] |= single.moves_input or self._moves_output(g, name)
                found = replace(own[name], rounding=self.rounding, trials=tuple(trials))
                if failure := self._failure(found, sets[name], self.rounding.ceiling(name, single)):
                    settled[name] = failure
            if len(settled) == len(own):
                break
        for name in own.keys() - settled.keys():
            found = replace(own[name], rounding=self.rounding, trials=tuple(trials))
            reason = f"No {factor} moves the example, so the test could not fail."
            idle = replace(found, cause="degenerate", reason=reason, vacuous=True)
            settled[name] = self._passed(found) if moves[name] else idle
        return [replace(found, samples=self.samples) for found in settled.values()]

    def _moves_output(self, g: Element, name: str) -> bool:
        origin = self.sampler.origin
        residual = residuals(origin, self.baseline.expected(g, origin))[name]
        return residual is None or bool(residual.any())

    def _failure(self, found: Finding, sets: _Sets, rounding: float) -> Finding | None:
        """The finding, if the last of its trials settles it."""
        name, trial = found.output, found.trials[-1]
        if not sets.is_finite:
            reason = f"Some samples of {name} hold NaN or infinity."
            return replace(found, cause="degenerate", reason=reason)
        rng = self.baseline.rng(f"blur {trial.element.describe()}")
        sets = sets.blurred(rounding, rng)
        outcome = sets.test()
        if outcome.p < self.level:
            half = self.samples // 2
            early, late = sets.expected[:half], sets.expected[-half:]
            if early.size and two_sample_test(early, late).p < LEVEL:
                return replace(
                    found,
                    reason=f"{name} drifts from call to call, so its samples are not independent.",
                    remedy="Reset the model's state before each call.",
                )
            if not self._is_tolerated(found, sets):
                return self._broken(found, outcome)
        if name not in self._least and sets.compared >= _ALIKE:
            shift, spread = least_faults(sets.expected, sets.found, self.level, rng)
            noise = noise_norm(sets.expected) / sets.size
            self._least[name] = max(shift, spread) * noise, spread
        return None

    def _is_tolerated(self, found: Finding, sets: _Sets) -> bool:
        """The defect measures means and covariances, so it can excuse no other difference."""
        tolerance, error = self.tolerances.get(found.output), found.trials[-1].errors[found.output]
        if not _accepts(tolerance, error.defect, error.size) or np.ptp(sets.counts):
            return False
        return not differs_in_shape(sets.expected, sets.found, self.level)

    def _broken(self, found: Finding, outcome: Outcome) -> Finding:
        p = outcome.p * LEVEL / self.level
        return replace(
            found,
            verdict="broken",
            witness=found.trials[-1],
            cause="operation",
            reason=(
                f"In {self.samples} samples, f(g·x) and g·f(x) differ in their {outcome.aspect} "
                f"(p < {10 ** math.ceil(math.log10(max(p, 1e-99))):.0e} over all tests)."
            ),
            remedy=_REMEDY_FOR_NOISE,
        )

    def _passed(self, found: Finding) -> Finding:
        name = found.output
        if name not in self._least:
            return replace(
                found,
                reason=f"The samples of {name} differ in shape, so only their sizes were tested.",
                remedy="Return a summary of one shape, such as a mean or a padded array.",
            )
        (least, spread), tolerance = self._least[name], self.tolerances.get(name)
        more = "Raise `samples`: four times as many show a fault of half the size."
        if not math.isfinite(least):
            reason = f"With {self.samples} samples, no fault in {name} could have shown."
            return replace(found, reason=reason, remedy=more)
        beyond = "" if tolerance is None else " beyond the tolerance"
        reason = (
            f"No difference{beyond} showed in {self.samples} samples of {name}. Nine times in ten, "
            f"a defect of {least:.2g} would have, as would noise {spread:.0%} wider or narrower."
        )
        found = replace(found, floor=least, reason=reason, remedy=more)
        if tolerance is None:
            return replace(
                found, verdict="approximate", remedy=f"Accept that with a tolerance. {more}"
            )
        bound = max(least, found.defect)
        if _accepts(tolerance, bound, found.trials[0].errors[name].size):
            return replace(found, verdict="approximate", remedy=more)
        reason = f"With {self.samples} samples, a defect of {bound:.2g} in {name} can go unseen."
        return replace(found, reason=f"{reason} That is more than the tolerance.")


def _is_open(finding: Finding) -> bool:
    return finding.cause == "random" and not finding.factor.off_grid


def _off_grid(finding: Finding) -> Finding:
    if finding.cause != "random":
        return finding
    return replace(
        finding,
        reason=f"{finding.output} is random, and off the grid interpolation smooths its noise.",
        remedy="Claim the grid's own group, such as D(4), or audit the model with the noise off.",
    )


def _untested(result: ExampleResult, pending: Sequence[Finding]) -> Iterator[str]:
    if len({finding.output for finding in pending}) > 1:
        yield "How the random outputs depend on each other: each was tested alone."
    if zero_init := result.native.runner.weights.zero_init_names():
        yield f"Other weights of a random model. Zeros ({zero_init[-1]}) can hide a fault."


def _accepts(tolerance: Tolerance | None, defect: float, size: float) -> bool:
    """No entry's error exceeds the norm of all."""
    return tolerance is not None and tolerance.accepts(defect, defect * size)


def _as_numbers(outputs: Outputs) -> Outputs:
    """Classes and counts are compared by value here, and not as right or wrong."""
    return {
        name: output if output.eps else replace(output, value=output.value.double())
        for name, output in outputs.items()
    }


def _real(value: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(value) if value.is_complex() else torch.atleast_1d(value)
