"""Examples' mean squares, pooled into one result for each output."""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict
from typing import Any

import torch

from equipact.groups import Factor, Group
from equipact.laws.arrays import norm
from equipact.measurement.entries import OutputErrors
from equipact.measurement.estimates import Histogram, Ratio, Variance
from equipact.measurement.poses import Plan
from equipact.measurement.report import Classes, OutputError, Part, Share, WorstExample

_WORST_SHOWN = 5
_MOSTLY_OFFSET = 0.9  # Of the squared error. It then tells of the reference, not of the model.


class OutputTotals:
    def __init__(self) -> None:
        self.ratios: defaultdict[Any, Ratio] = defaultdict(Ratio)
        self.classes: defaultdict[str, Ratio] = defaultdict(Ratio)
        self.histogram, self.means = Histogram(), Variance()
        self.worst: dict[str, float] = {}
        self.problems: Counter[str] = Counter()
        self.first_problem = ""
        self.examples = self.labelled = 0
        self.has_mean = self.is_zero = True

    def add(self, found: OutputErrors, name: str, group: Group, is_repeat: bool) -> None:
        if found.problem:
            self.problems[found.problem] += not is_repeat
            self.first_problem = self.first_problem or name
        if found.problem or not (means := found.results()):
            return
        output, entries, compared = found.output, max(1, found.entries), int(found.compared.sum())
        for key, value in means.items():
            self.ratios[key].add(value * entries, entries)
        if "averaged" in means and "label" in means:
            self.ratios["share"].add(means["symmetry"] * entries, means["label"] * entries)
        for key, pair in found.predictions.shares().items() if found.predictions else ():
            self.classes[key].add(*pair)
        self.ratios["spread"].add(found.squared_spread(group), compared)
        if output.law.traits.invariant and found.has_mean and compared:
            self.means.add(output.value[found.compared].to(torch.complex128).mean().numpy())
        self.has_mean, self.is_zero = found.has_mean, self.is_zero and not norm(output.value)
        if not is_repeat:
            self.examples += 1
            self.labelled += "label" in means or bool(
                found.predictions and found.predictions.has_truth
            )
        if not is_repeat and "symmetry" in means:
            self.histogram.add(error := math.sqrt(means["symmetry"]))
            self.worst[name] = max(error, self.worst.get(name, 0))
            self.worst = dict(heapq.nlargest(_WORST_SHOWN, self.worst.items(), lambda p: p[1]))

    def result(self, plan: Plan, unit: str) -> OutputError:
        ratios = self.ratios
        fields: dict[str, Any] = {}
        for key in ("symmetry", "label", "averaged", "given"):
            if key in ratios:
                fields[f"{key}_rmse"], fields[f"{key}_interval"] = ratios[key].root()
        if "share" in ratios:
            bounds = ratios["share"].bounds()
            fields["share"] = min(1.0, ratios["share"].value)
            fields["share_interval"] = bounds and (min(1.0, bounds[0]), min(1.0, bounds[1]))
        classes = {key: Share(*ratio.proportion()) for key, ratio in self.classes.items()}
        between = self.means.of_population if self.means.arrays else 0.0
        return OutputError(
            unit=unit if self.has_mean else "",
            examples=self.examples,
            skipped=self.problems.total(),
            spread=math.sqrt(ratios["spread"].value + between),
            factors={str(k): Part(*r.root()) for k, r in ratios.items() if isinstance(k, Factor)},
            orders={str(k): Part(*r.root()) for k, r in ratios.items() if isinstance(k, int)},
            apart={
                str(apart.factor): Part(*ratios["apart", apart.factor].root(), apart.size)
                for apart in plan.apart
                if ("apart", apart.factor) in ratios
            },
            classes=Classes(**classes) if classes else None,
            worst=tuple(WorstExample(*pair) for pair in self.worst.items() if pair[1]),
            histogram=self.histogram.bins(),
            **fields,
        )

    def notes(self, key: str) -> list[str]:
        notes = [
            f"{key} {problem} in {count:,} example(s), which were left out. The first to be left "
            f"out is {self.first_problem}."
            for problem, count in self.problems.items()
        ]
        if "symmetry" not in self.ratios and not self.problems:
            notes.append(
                f"Nothing of {key} could be compared between poses: it is empty, or all padding, "
                "or the margin covers it."
            )
        if 0 < self.labelled < self.examples:
            notes.append(f"{self.labelled:,} of {self.examples:,} examples have a label for {key}.")
        if self.examples and not self.has_mean:
            notes.append(f"{key} holds whole numbers, so an entry's error is 1 where it differs.")
        if self.examples and self.is_zero:
            notes.append(f"{key} is zero in every example, which shows no symmetry.")
        if "given" in self.ratios and self.labelled > 1:
            offset = self.ratios["offset"].value
            if offset**2 > _MOSTLY_OFFSET * self.ratios["given"].value:
                notes.append(
                    f"The label error of {key} is mostly a constant offset of {offset:.4g}. "
                    "Check that the labels have the model's reference and units."
                )
        return notes
