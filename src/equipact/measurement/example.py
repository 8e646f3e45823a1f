"""One example in many poses, reduced to sums of squares for each output."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.model import NATIVE, ModelRunner
from equipact.auditor.runner.outputs import Output, Outputs, move_outputs, radius, residuals
from equipact.auditor.runner.tensors import as_tensor
from equipact.contracts.leaves import Leaf
from equipact.groups import Element, Factor, Group
from equipact.laws.arrays import is_real, like, norm
from equipact.measurement import labels, orders
from equipact.measurement.estimates import Variance, squared
from equipact.measurement.poses import Plan

COMPARED_DISC = 0.7  # Of the radius: clear of the edge that masking the image to its disc makes.


class OutputSums:
    """One output of one example. `sums` are over entries, and are means over poses and rounds.

    Its keys are "symmetry", "label", "averaged", "given" and "offset", each `Factor`, each order
    as a number, and ("apart", factor). `problem` says why the output could not be measured.
    """

    def __init__(self, output: Output, compared: Tensor) -> None:
        self.output, self.compared = output, compared
        self.entries = int(compared.sum())
        self.sums: defaultdict[Any, float] = defaultdict(float)
        self.predictions: labels.Predictions | None = None
        self.problem = ""

    @property
    def has_mean(self) -> bool:
        return is_real(self.output.value) or self.output.value.dtype == torch.uint8

    def size(self, group: Group) -> float:
        """The norm of the entries that are compared, less any offset of scalars or points."""
        value = self.output.value
        if self.output.law.traits.invariant and self.has_mean:
            value = value[self.compared].to(torch.promote_types(value.dtype, torch.float64))
            return norm(value - value.mean())
        return replace(self.output, value=value.where(self.compared, 0)).size(group)


class _Variances:
    """The spread of one output's moved-back values over one round."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.overall = Variance()
        self.by_coset: defaultdict[int, Variance] = defaultdict(Variance)
        self.within = {"overall": 0.0, "coset": 0.0}
        self.inner = [Variance() for _ in range(plan.redrawn)]
        self.means: defaultdict[int, list[Tensor]] = defaultdict(list)

    def add_draw(self, cosets: dict[int, Variance], keep: bool) -> None:
        """Take the listed elements' values under one draw, by the sign of their determinant."""
        means = Variance()
        for sign, values in cosets.items():
            assert isinstance(values.mean, Tensor)
            means.add(values.mean)
            self.by_coset[sign].add(values.mean)
            self.means[sign] += [values.mean] * keep
        assert isinstance(means.mean, Tensor)
        self.overall.add(means.mean)
        within = float(np.mean([values.of_population for values in cosets.values()]))
        self.within["coset"] += within / self.plan.draws
        self.within["overall"] += (within + means.of_population) / self.plan.draws

    def sums(self) -> dict[Any, float]:
        """The variance, and what each factor adds to that under the factors before it."""
        total = self.within["overall"] + self.overall.of_sample
        proper = self.within["coset"] + np.mean([v.of_sample for v in self.by_coset.values()])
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
        self.disc = None
        if plan.is_off_grid and inputs.images:
            self.disc = (plan.group.dim or 2, COMPARED_DISC)
            inputs = inputs.map(self._masked_to_disc)
        self.inputs, self.domain = inputs, inputs.domain()
        self.given = runner.call(inputs, NATIVE, name)
        self.outputs = {
            key: OutputSums(output, self._compared(output)) for key, output in self.given.items()
        }
        self.targets: Outputs = {}
        self.was_moved = False

    def label(self, target: Any, classifier: bool | None) -> None:
        """Take the example's targets, and decide which outputs are a classifier's."""
        targets = labels.read_targets(target, self.given, self.name)
        for key, sums in self.outputs.items():
            output, own = sums.output, targets.get(key)
            axis = labels.class_axis(output, self.plan.group)
            is_classes = not sums.has_mean and not output.law.traits.structural
            if axis is not None:
                guess = labels.looks_like_classifier(output, own, self.inputs)
                is_classes = guess if classifier is None else classifier
            if is_classes:
                truth = None if own is None else labels.true_classes(own, output, axis, self.name)
                counts = sums.compared if axis is None else sums.compared.any(axis)
                sums.predictions = labels.Predictions(output.value, axis, truth, counts)
            elif own is not None:
                self.targets[key] = labels.as_output(own, output, self.name)
        for key, error in self._errors(self.targets, self.given).items():
            self.outputs[key].sums.update(given=squared(error), offset=float(error.real.sum()))

    def run(self) -> None:
        for _ in range(self.plan.rounds):
            self._round()
            for apart in self.plan.apart:
                for _ in range(self.plan.apart_draws):
                    back = self._call(apart.draw(self.rng, self.domain))[1]
                    weight = self.plan.rounds * self.plan.apart_draws
                    for key, error in self._errors(self.given, back).items():
                        self.outputs[key].sums["apart", apart.factor] += squared(error) / weight

    def _round(self) -> None:
        plan = self.plan
        variances = {key: _Variances(plan) for key in self.outputs}
        draws = [plan.draw(self.rng, self.domain) for _ in range(plan.draws)]
        leader = plan.listed[self.rng.integers(len(plan.listed))]
        for number, parts in enumerate(draws):
            cosets = {key: defaultdict[int, Variance](Variance) for key in self.outputs}
            for element in plan.listed:
                for key, value in self._haar_pose(_product([*parts, element])).items():
                    cosets[key][element.det].add(value)
                    for inner in variances[key].inner if (number, element) == (0, leader) else ():
                        inner.add(value)
            for key in self._measurable():
                variances[key].add_draw(cosets[key], self._rotation_dim() > 0)
            for level in range(plan.redrawn if number else 0):
                g = _product([*parts[: level + 1], *draws[0][level + 1 :], leader])
                for key, value in self._errors(self.given, self._call(g)[1]).items():
                    variances[key].inner[level].add(value)
        for key in self._measurable():
            sums = variances[key].sums()
            if dim := self._rotation_dim():
                rotations = [np.asarray(parts[-1].matrix) for parts in draws]
                means = variances[key].means.values()
                split = np.mean([orders.variance_by_order(m, rotations, dim) for m in means], 0)
                sums |= dict(zip(orders.ORDERS, split.tolist(), strict=True))
            if key in self.targets:
                # The mean of few poses is noisy. Taking the unbiased variance off avoids that.
                sums["averaged"] = -sums["symmetry"]
            for name, total in sums.items():
                self.outputs[key].sums[name] += total / plan.rounds

    def _haar_pose(self, g: Element) -> dict[str, Tensor]:
        """`g⁻¹·f(g·x) - f(x)` for each output. Labels and classes are scored on the way."""
        found, back = self._call(g)
        changes = self._errors(self.given, back)
        if self.targets:
            posed = move_outputs(self.targets, replace(g, group=self.plan.group))
            for name, pair in {"label": (posed, found), "averaged": (self.targets, back)}.items():
                for key, error in self._errors(*pair).items():
                    self.outputs[key].sums[name] += squared(error) / self.plan.poses
        for key, change in changes.items():
            if (predictions := self.outputs[key].predictions) is not None:
                is_scores = predictions.axis is not None
                predictions.add(self.given[key].value + change if is_scores else back[key].value)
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

    def _errors(self, expected: Outputs, found: Outputs) -> dict[str, Tensor]:
        errors = {}
        for key, error in residuals(expected, found, self.disc).items():
            sums = self.outputs[key]
            if error is None:
                sums.problem = "changes its shape with the pose"
            elif not torch.isfinite(error).all():
                sums.problem = "holds NaN or infinity"
            elif not sums.problem:
                errors[key] = error
        return errors

    def _measurable(self) -> list[str]:
        return [key for key, sums in self.outputs.items() if not sums.problem]

    def _rotation_dim(self) -> int:
        """The n of SO(n) if the variance is to be split by order, or else 0."""
        rotations = self.plan.sampler and self.plan.sampler.continuous
        enough = self.plan.draws >= orders.MIN_DRAWS
        return rotations.n if rotations and rotations.n in (2, 3) and enough else 0

    def _compared(self, output: Output) -> Tensor:
        everything = torch.ones_like(output.value, dtype=torch.bool)
        if self.disc is None or not output.law.traits.pixels:
            return everything
        radii = radius(output.value.shape[-self.disc[0] :])
        return everything & (radii <= max(COMPARED_DISC, float(radii.min())))

    def _masked_to_disc(self, leaf: Leaf) -> Any:
        """A rotation loses an image's corners, so no pose is shown them."""
        if not leaf.law.traits.pixels:
            return leaf.value
        value = as_tensor(leaf.value)
        return like(value * (radius(value.shape[-(self.plan.group.dim or 2) :]) <= 1), leaf.value)


def _product(innermost_first: Sequence[Element]) -> Element:
    return reduce(operator.matmul, reversed(innermost_first))
