"""Finding the operations at which a symmetry is lost.

Trace the example and its image under g, and flag each tensor whose fingerprints differ. The first
flag is not the culprit: correct code takes x, y and z apart and joins them again. So we walk back
from the failing output through flagged tensors only, to those with no flagged parent.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from equipact.auditor.report.records import Layer
from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.tracing import fingerprints
from equipact.auditor.tracing.trace import DECISION, FOREIGN, INPUT, Key, Node, StopTrace, Trace
from equipact.auditor.verdicts.baseline import Baseline
from equipact.auditor.verdicts.constants import rerounding
from equipact.auditor.verdicts.nearby import dither, jitter
from equipact.errors import ModelError
from equipact.groups import Element
from equipact.laws.arrays import (
    norm,
)

_ANOTHER_INPUT = 2.0  # in spacings: far enough for signs to differ
_MAX_LAYERS, _SHORT_MODEL, _MAX_ROOTS = 300, 60, 20  # what a page can show
_SAME_NORM = 1e-5  # relative: float32's rounding of a norm
_NOISE_ULPS, _NOISE_RANGE = 8, (1e-12, 1e-4)  # of a fingerprint; above that, scatter is a tie
_SCATTER_MARGIN = 5  # the scatter is measured once
_QUIET, _MAX_INHERITED = 100, 1e-5  # a parent within this many times its noise passes it on
_TOO_WEAK = 1000  # a parent's mismatch this far below the output's did not cause it
_SMALL_TERM = 0.05  # of a sum's error: a smaller term cannot have caused it
_LEAST_FLAG = 1e-8  # float32 constants leave this in a float64 run
_JOINS = ("add", "add_", "sub", "sub_", "cat", "stack")


@dataclass(frozen=True)
class Root:
    """`followers` are the flagged operations of the same module, the root among them."""

    node: Node
    followers: list[Node]


@dataclass(frozen=True)
class Location:
    g: Element
    roots: list[Root] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    ancestors: list[Node] = field(default_factory=list)
    obstacle: str = ""


def locate(baseline: Baseline, g: Element, output: str) -> Location:
    """The roots of the fault that g shows in one output, the likeliest first."""
    if g.matrix is not None and not np.allclose(g.matrix @ g.matrix.T, np.eye(len(g.matrix))):
        return Location(g, obstacle="this group does not keep norms, which the trace compares")
    try:
        comparison = _Comparison(baseline, g)
    except ModelError as error:
        return Location(
            g, obstacle=f"the model does not run under a trace ({error.__cause__!r:.80})"
        )
    path = baseline.base[output].leaf.path
    returned = comparison.first.outputs.items()
    ends = [node for at, node in returned if node and at[: len(path)] == path]
    if not ends:
        # The result left torch, as a calculator's does: start from the last tensor like it.
        value = baseline.base[output].value
        ends = [
            node
            for node in comparison.first.nodes.values()
            if node.parents and node.fingerprint.count == value.numel()
            if math.isclose(node.fingerprint.norm, norm(value), rel_tol=_SAME_NORM)
        ][-1:]
    if not ends:
        return Location(
            g, obstacle="the model does its work outside torch (numpy or compiled code)"
        )
    return comparison.walk_back(ends)


def is_flagged_at(baseline: Baseline, inputs: Inputs, g: Element, key: Key) -> bool | None:
    """Whether one operation is flagged for other inputs; None where it does not run."""
    try:
        poses = (inputs, inputs.moved(g))
        first, second = (_trace(baseline, pose, g, until=key).nodes.get(key) for pose in poses)
    except ModelError:
        return None
    if first is None or second is None:
        return None
    change = fingerprints.mismatch(first.fingerprint, second.fingerprint, g)
    return change > max(2 * first.fingerprint.eps, _LEAST_FLAG)


def _trace(baseline: Baseline, inputs: Inputs, g: Element, **options: Any) -> Trace:
    weights = baseline.runner.weights
    baseline.runner.prepare(baseline.setting)
    trace = Trace(
        weights.names, weights.storages, g, bool(g.permutations or inputs.images), **options
    )
    with suppress(StopTrace):
        baseline.runner.result(inputs, baseline.setting, "a traced call", trace.watch)
    return trace


class _Comparison:
    def __init__(self, baseline: Baseline, g: Element) -> None:
        self.g = g
        other = jitter(baseline.inputs, _ANOTHER_INPUT, baseline.rng("another input"))
        traces = []
        for pose in (Element(), g):
            distances = g.translation is None and g.scale == 1
            traces.append(_trace(baseline, baseline.inputs.moved(pose), g, keep=distances))
            if traces[-1].kept:
                with suppress(ModelError):
                    _trace(baseline, other.moved(pose), g, partner=traces[-1])
                traces[-1].kept.clear()
        self.first, self.second = traces
        self.mismatch = {node: self._mismatch(node) for node in self.first.nodes.values()}
        self.noise = self._noise(baseline)
        self._flag_drifting_lengths()

    def walk_back(self, ends: list[Node]) -> Location:
        ancestors = _ancestors(ends)
        levels = {end: self.mismatch[end] for end in ends if self._is_flagged(end)}
        roots = []
        for node in reversed(self.first.nodes.values()):
            if node in levels:
                blamed = list(self._blamed_parents(node, levels[node]))
                for parent in blamed:
                    level = min(levels[node], self.mismatch[parent])
                    levels[parent] = min(level, levels.get(parent, 1.0))
                if not blamed:
                    roots.append(node)
        roots.reverse()
        roots = self._off_centre(ancestors, roots) + roots
        foreign = [root for root in roots if root.op == FOREIGN]
        roots = [root for root in roots if root.op not in (INPUT, FOREIGN)]
        # Taking components apart is flagged in sound code too, so it is the last resort.
        roots = [root for root in roots if not root.is_view] or roots[:1]
        obstacle = ""
        if foreign and (not roots or foreign[0].order < roots[0].order):
            roots = [foreign[0], *roots]
            obstacle = "the fault enters in an array made outside torch (numpy or compiled code)"
        elif any(node.key not in self.second.nodes for node in levels):
            obstacle = "the model takes another branch in the other pose"
        elif not roots and any(node.op == FOREIGN for node in ancestors):
            obstacle = "part of the work is done outside torch (numpy or compiled code)"
        elif not roots:
            obstacle = "every tensor that reaches the output keeps its fingerprint"
        flagged = sorted(levels, key=lambda node: node.order)
        found = [
            Root(root, [root, *(n for n in flagged if _follows(n, root))])
            for root in roots[:_MAX_ROOTS]
        ]
        return Location(self.g, found, self._layers(ancestors, roots[:1]), ancestors, obstacle)

    def _mismatch(self, node: Node) -> float:
        twin = self.second.nodes.get(node.key)
        return fingerprints.mismatch(node.fingerprint, twin.fingerprint, self.g) if twin else 1.0

    def _flag_drifting_lengths(self) -> None:
        """A length should not change at all, and neither should what is made of it."""
        drifting: set[Node] = set()
        for key, node in self.first.nodes.items():
            twin = self.second.nodes.get(key)
            if twin and (_is_length(node) or drifting.intersection(node.parents)):
                drift = fingerprints.hidden_drift(node.fingerprint, twin.fingerprint, self.g)
                if drift > self.noise[node]:
                    drifting.add(node)
                    self.mismatch[node] = max(self.mismatch[node], drift)

    def _noise(self, baseline: Baseline) -> dict[Node, float]:
        """How much each change of norm depends on rounding: the same pair, rounded otherwise."""
        inputs = dither(baseline.inputs, baseline.rng("trace"))
        options = {"run": rerounding(0)} if baseline.setting.double else {}
        pairs: list[dict[Key, Node]] = [{}, {}]
        if baseline.runner.budget.extra_traces or baseline.setting.double:
            poses = (inputs, inputs.moved(self.g))
            pairs = [_trace(baseline, pose, self.g, **options).nodes for pose in poses]
        noise: dict[Node, float] = {}
        for key, node in self.first.nodes.items():
            own = max(_NOISE_ULPS * node.fingerprint.eps, _NOISE_RANGE[0])
            twins = [nodes.get(key) for nodes in (self.first.nodes, self.second.nodes, *pairs)]
            a, b, c, d = (twin and twin.fingerprint for twin in twins)
            if a and b and c and d:
                change = fingerprints.signed_change
                scatter = _SCATTER_MARGIN * abs(change(a, b, self.g) - change(c, d, self.g))
                # Where rounding decides a choice, as at a tie, the scatter is the fault itself.
                own = max(own, min(scatter, _NOISE_RANGE[1]) if node.fingerprint.eps else 0.0)
            # In a flagged tensor the scatter is a share of the fault, and not passed on as noise.
            quiet = (
                p
                for p in node.parents
                if self.mismatch[p] < _QUIET * noise[p] < _QUIET * _MAX_INHERITED
            )
            inherited = (noise[parent] for parent in quiet)
            noise[node] = max([own, *inherited])
        return noise

    def _is_flagged(self, node: Node) -> bool:
        return self.mismatch[node] > self.noise[node]

    def _blamed_parents(self, node: Node, level: float) -> Iterator[Node]:
        error = self.mismatch[node] * node.fingerprint.norm
        for parent in node.parents:
            if not self._is_flagged(parent) or self.mismatch[parent] < level / _TOO_WEAK:
                continue
            # A term that is only the residue of a cancellation cannot have caused the error.
            twin = self.second.nodes.get(parent.key, parent).fingerprint
            reach = max(parent.fingerprint.norm, twin.norm, twin.distance or 0.0)
            reach *= max(1.0, node.fingerprint.count / parent.fingerprint.count) ** 0.5
            if node.op not in _JOINS or not parent.fingerprint.eps or reach > _SMALL_TERM * error:
                yield parent
        if node.key not in self.second.nodes:
            yield from self._last_decision_before(node)

    def _last_decision_before(self, node: Node) -> list[Node]:
        earlier = list(self.first.nodes.values())[: node.order]
        return [n for n in earlier if n.op == DECISION and self._is_flagged(n)][-1:]

    def _off_centre(self, ancestors: list[Node], roots: list[Node]) -> list[Node]:
        """A pad or roll that keeps every norm, and moves an image off its centre."""
        if self.g.matrix is None:
            return []
        near = (parent for root in roots[:1] for parent in root.parents)
        for node in near if roots else ancestors:
            twin = self.second.nodes.get(node.key, node)
            a, b = node.fingerprint.moment, twin.fingerprint.moment
            if a and b and len(node.operand_shape) > 2 and abs(a - b) > _SAME_NORM * a:
                return [node]
        return []

    def _layers(self, ancestors: list[Node], suspects: list[Node]) -> list[Layer]:
        """The last result of each stretch of one module, or every operation of a short model."""
        nodes = [node for node in ancestors if node.fingerprint.eps and node.op != FOREIGN]
        if len(nodes) > _SHORT_MODEL:
            following = [node.place.module for node in nodes[1:]]
            ends = zip(nodes, [*following, None], strict=True)
            nodes = [node for node, module in ends if node.place.module != module]
        nodes = nodes[:: 1 + len(nodes) // _MAX_LAYERS]
        return [
            Layer(node.place.module, node.op, self.mismatch[node], node in suspects)
            for node in sorted({*nodes, *suspects}, key=lambda node: node.order)
        ]


def _is_length(node: Node) -> bool:
    sums_squares = node.op == "sum" and any(parent.op == "pow" for parent in node.parents)
    return sums_squares or node.op in ("linalg_vector_norm", "norm", "sqrt")


def _follows(node: Node, root: Node) -> bool:
    return node.order > root.order and node.place.module == root.place.module


def _ancestors(ends: list[Node]) -> list[Node]:
    found, waiting = set(ends), list(ends)
    while waiting:
        new = set(waiting.pop().parents) - found
        found |= new
        waiting += new
    return sorted(found, key=lambda node: node.order)
