"""One example in many poses, reduced to mean squares for each output."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.model import NATIVE, ModelRunner
from equipact.auditor.runner.outputs import Outputs, move_outputs
from equipact.auditor.runner.tensors import as_tensor
from equipact.contracts.comparison import compare
from equipact.contracts.leaves import Leaf
from equipact.groups import Element, Factor
from equipact.groups.element import Array
from equipact.laws.arrays import like
from equipact.measurement import labels, orders
from equipact.measurement.entries import OutputErrors, within_disc
from equipact.measurement.estimates import Mean, Variance, mean_of, mean_square
from equipact.measurement.poses import Plan


class _Variances:
    """The spread of one output's moved-back values over one round."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.overall = Variance()
        self.by_coset: defaultdict[int, Variance] = defaultdict(Variance)
        self.within = {"overall": Mean(), "coset": Mean()}
        self.inner = [Variance() for _ in range(plan.redrawn)]
        self.means: defaultdict[int, list[Array]] = defaultdict(list)

    def add_draw(self, cosets: dict[int, Variance], keep: bool) -> None:
        """Take the listed elements' values under one draw, by the sign of their determinant."""
        means = Variance()
        for sign, values in cosets.items():
            means.add(mean := values.mean)
            self.by_coset[sign].add(mean)
            self.means[sign] += [mean] * keep
        self.overall.add(means.mean)
        within = sum(values.of_population for values in cosets.values()) / len(cosets)
        self.within["coset"].add(within)
        self.within["overall"].add(within + means.of_population)

    def parts(self) -> dict[Any, float]:
        """The variance, and what each factor adds to that under the factors before it."""
        total = self.within["overall"].value + self.overall.of_sample
        proper = self.within["coset"].value + np.mean([v.of_sample for v in self.by_coset.values()])
        factors = [group.label for group in self.plan.inner]
        factors += [Factor("rotation")] * self.plan.has_rotations
        nested = [*(values.of_sample for values in self.inner), proper][: len(factors)]
        if len(self.by_coset) > 1:
            factors, nested = [*factors, Factor("mirror")], [*nested, total]
        parts = np.diff([0.0, *nested]).tolist()
        return {"symmetry": total, **dict(zip(factors, parts, strict=True))}


class ExampleRun:
    """Calls the model on one example as the plan says. The result is `outputs`."""

    def __init__(
        self,
        runner: ModelRunner,
        plan: Plan,
        inputs: Inputs,
        name: str,
        rng: np.random.Generator,
    ) -> None:
        self.runner, self.plan, self.name, self.rng = runner, plan, name, rng
        self.disc = (plan.group.dim or 2) if plan.is_off_grid and inputs.images else None
        self.inputs = inputs.map(self._masked_to_disc) if self.disc else inputs
        self.domain = self.inputs.domain()
        self.given = runner.call(self.inputs, NATIVE, name)
        self.outputs = {key: OutputErrors(output, self.disc) for key, output in self.given.items()}
        self.targets: Outputs = {}
        self.was_moved = False

    def label(self, target: Any, classifier: bool | None) -> None:
        """Take the example's targets, and decide which outputs are a classifier's."""
        targets = labels.read_targets(target, self.given, self.name)
        numbers = {}
        for key, errors in self.outputs.items():
            output, own = errors.output, targets.get(key)
            axis = labels.class_axis(output, self.plan.group)
            is_classes = labels.holds_classes(output) and not errors.has_mean
            if axis is not None:
                guess = labels.looks_like_classifier(output, own, self.inputs)
                is_classes = guess if classifier is None else classifier
            if is_classes and not errors.is_set:
                truth = None if own is None else labels.true_classes(own, output, axis, self.name)
                errors.predictions = labels.Predictions(output.value, axis, truth, errors.compared)
            elif own is not None:
                numbers[key] = labels.as_output(own, output, self.name)
        self.targets = labels.with_masks(numbers, self.inputs, self.given, self.name)
        for key, error in self._errors(self.targets, self.given).items():
            self.outputs[key].means["given"].add(mean_square(error))
            self.outputs[key].means["offset"].add(mean_of(error.real))

    def run(self) -> None:
        for _ in range(self.plan.rounds):
            self._round()
            for apart in self.plan.apart:
                for _ in range(self.plan.apart_draws):
                    back = self._call(apart.draw(self.rng, self.domain))[1]
                    for key, change in self._changes(back).items():
                        self.outputs[key].means["apart", apart.factor].add(mean_square(change))

    def _round(self) -> None:
        plan = self.plan
        variances = {key: _Variances(plan) for key in self.outputs}
        draws = [plan.draw(self.rng, self.domain) for _ in range(plan.draws)]
        leader = plan.listed[self.rng.integers(len(plan.listed))]
        tested = set()
        for number, parts in enumerate(draws):
            cosets = {key: defaultdict[int, Variance](Variance) for key in self.outputs}
            for element in plan.listed:
                for key, value in self._haar_pose(_product([*parts, element])).items():
                    cosets[key][element.det].add(value)
                    for inner in variances[key].inner if (number, element) == (0, leader) else ():
                        inner.add(value)
            for key in self._measurable():
                variances[key].add_draw(cosets[key], self._rotation_dim() > 0)
                # A wide margin leaves pixels to compare only where nothing was shifted.
                is_shifted = all(part.shift != part.canvas for part in parts)
                if not plan.group.margin or (is_shifted and cosets[key][1].has_entries):
                    tested.add(key)
            for level in range(plan.redrawn if number else 0):
                g = _product([*parts[: level + 1], *draws[0][level + 1 :], leader])
                for key, value in self._changes(self._call(g)[1]).items():
                    variances[key].inner[level].add(value)
        for key in tested.intersection(self._measurable()):
            by_part, means = variances[key].parts(), self.outputs[key].means
            if dim := self._rotation_dim():
                rotations = [np.asarray(drawn[-1].matrix) for drawn in draws]
                by_coset = variances[key].means.values()
                split = np.mean([orders.variance_by_order(m, rotations, dim) for m in by_coset], 0)
                by_part |= dict(zip(orders.ORDERS, split.tolist(), strict=True))
            for name, part in by_part.items():
                means[name].add(part)

    def _haar_pose(self, g: Element) -> dict[str, Array]:
        """`g⁻¹·f(g·x) - f(x)` for each output. Labels and classes are scored on the way."""
        found, back = self._call(g)
        changes = self._changes(back)
        if self.targets:
            posed = move_outputs(self.targets, replace(g, group=self.plan.group))
            for name, pair in {"label": (posed, found), "back": (self.targets, back)}.items():
                for key, error in self._errors(*pair).items():
                    self.outputs[key].means[name].add(mean_square(error))
        for key, change in changes.items():
            if (predictions := self.outputs[key].predictions) is not None:
                predictions.add(change, back[key].value)
        return changes

    def _call(self, g: Element) -> tuple[Outputs, Outputs]:
        """`f(g·x)` and `g⁻¹·f(g·x)`."""
        if not g.to_dict():
            return self.given, self.given
        g = replace(g, group=self.plan.group)
        moved = self.inputs.moved(g)
        self.was_moved = self.was_moved or moved.differs_from(self.inputs)
        found = self.runner.call(moved, NATIVE, f"{self.name} in another pose")
        return found, move_outputs(found, g.inverse())

    def _changes(self, back: Outputs) -> dict[str, Array]:
        errors = self._errors(self.given, back)
        return {key: self.outputs[key].aligned(error) for key, error in errors.items()}

    def _errors(self, expected: Outputs, found: Outputs) -> dict[str, Array]:
        """`found - expected`, with NaN for what is not compared."""
        sides = (
            {key: replace(output.leaf, value=output.value) for key, output in side.items()}
            for side in (expected, found)
        )
        errors = {key: self.outputs[key].read(d) for key, d in compare(*sides).items()}
        return {key: error for key, error in errors.items() if error is not None}

    def _measurable(self) -> list[str]:
        return [key for key, errors in self.outputs.items() if not errors.problem]

    def _rotation_dim(self) -> int:
        """The n of SO(n) if the variance is to be split by order, or else 0."""
        rotations = self.plan.sampler and self.plan.sampler.continuous
        enough = self.plan.draws >= orders.MIN_DRAWS
        return rotations.n if rotations and rotations.n in (2, 3) and enough else 0

    def _masked_to_disc(self, leaf: Leaf) -> Any:
        """A rotation loses an image's corners, so no pose is shown them."""
        if not leaf.law.traits.pixels:
            return leaf.value
        value = as_tensor(leaf.value)
        return like(value * within_disc(leaf.law, value, self.plan.group.dim or 2, 1), leaf.value)


def _product(innermost_first: Sequence[Element]) -> Element:
    return reduce(operator.matmul, reversed(innermost_first))
