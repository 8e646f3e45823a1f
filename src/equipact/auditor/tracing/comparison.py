"""Tracing both calls of a pair, and flagging each tensor whose fingerprints differ."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor

from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.tracing import fingerprints
from equipact.auditor.tracing.pair import KEPT_BYTES, Pair
from equipact.auditor.tracing.trace import DECISION, FOREIGN, Key, Node, Trace
from equipact.auditor.verdicts.constants import rerounding
from equipact.auditor.verdicts.nearby import dither, jitter
from equipact.errors import ModelError

SAME_NORM = 1e-5  # relative: float32's rounding of a norm
# For each decomposition: the result that holds its vectors, and the axis that counts them.
SOLVERS = {"_linalg_eigh": {1: -1}, "linalg_eig": {1: -1}, "_linalg_svd": {0: -1, 2: -2}}
_ANOTHER_INPUT = 2.0  # in spacings: far enough for signs to differ
_NOISE_ULPS, _NOISE_RANGE = 8, (1e-12, 1e-4)  # of a fingerprint; above that, scatter is a tie
_SCATTER_MARGIN = 5  # the scatter is measured once
_QUIET, _MAX_INHERITED = 100, 1e-5  # a parent within this many times its noise passes it on
_TOO_WEAK = 1000  # a parent's mismatch this far below the output's did not cause it
_SMALL_TERM = 0.05  # of a sum's error: a smaller term cannot have caused it
_MAX_BRANCHES = 256  # tensors of one size that are searched for the other call's twin
_JOINS = ("add", "add_", "sub", "sub_", "cat", "stack")
_COPIES = ("cat", "stack", "index", "index_select", "gather", "clone", "_to_copy")


class Comparison:
    """The nodes are those of the first call.

    Attributes:
        mismatch: How far each node's fingerprints are from its twin's, from 0 to 1.
        swapped: For a node in one branch of an average over poses, its twins in other branches.
    """

    def __init__(self, pair: Pair) -> None:
        self.pair, self.g = pair, pair.g
        distances = self.g.translation is None and self.g.scale == 1 and pair.other is None
        other = jitter(pair.first, _ANOTHER_INPUT, pair.baseline.rng("another input"))
        self.first = self._trace(pair.first, other if distances else None)
        self.second = self._trace(pair.second, other.moved(self.g) if distances else None)
        self.nodes = list(self.first.nodes.values())
        self.mismatch = {node: self._mismatch(node) for node in self.nodes}
        self.swapped: dict[Node, list[Node]] = {}
        self._link_foreign_arrays()
        self.noise = self._noise()
        self._match_swapped_branches()
        self._flag_drifting_lengths()
        self._flag_reordered_indices()
        self._hidden = self._flag_behind_normalisations()
        self.children: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for parent in node.parents:
                self.children[parent].append(node)

    def twin(self, node: Node) -> Node | None:
        return self.second.nodes.get(node.key)

    def is_flagged(self, node: Node) -> bool:
        return self.mismatch[node] > self.noise[node]

    def changes_norm(self, node: Node) -> bool:
        """Flagged by its norm, which a frame or an order that depends on the pose cannot cause."""
        if (twin := self.twin(node)) is None or not self.is_flagged(node):
            return self.is_flagged(node)
        change = fingerprints.norm_mismatch(node.fingerprint, twin.fingerprint, self.g)
        return node.is_real and (change > self.noise[node] or node in self._hidden)

    def walk_back(self, ends: list[Node], by_norm: bool = False) -> tuple[list[Node], list[Node]]:
        """The flagged tensors that lead to the ends, and those of them with no such parent."""
        counts = self.changes_norm if by_norm else self.is_flagged
        levels = {end: self.mismatch[end] for end in ends if counts(end)}
        roots = []
        for node in reversed(self.nodes):
            if node in levels:
                blamed = list(filter(counts, self._blamed_parents(node, levels[node])))
                for parent in blamed:
                    level = min(levels[node], self.mismatch[parent])
                    levels[parent] = min(level, levels.get(parent, 1.0))
                if not blamed:
                    roots.append(node)
        return sorted(levels, key=lambda node: node.order), roots[::-1]

    def cancels(self, root: Node) -> bool:
        """Whether some tensor that is made from a root is sound again, as after a sort."""
        if root.op in SOLVERS:  # where its signs do matter, another experiment shows that
            return True
        seen, waiting = {root}, [root]
        while waiting:
            node = waiting.pop()
            for child in set(self.children[node]) - seen:
                seen.add(child)
                if self.is_flagged(child):
                    waiting.append(child)
                elif self.mismatch[node] > _TOO_WEAK * self.noise[child] and _could_differ(child):
                    return True
        return False

    def _trace(self, inputs: Inputs, other: Inputs | None) -> Trace:
        """With `other` inputs, the first tensors also get their distance to those for them."""
        kept: dict[Key, Tensor] = {}
        room = KEPT_BYTES

        def keep(node: Node, tensor: Tensor) -> bool:
            nonlocal room
            shared = node.parents and node.fingerprint is node.parents[0].fingerprint
            if node.is_real and not shared and room > 0:
                room -= tensor.nbytes
                kept[node.key] = tensor.clone()
            return False

        def measure(node: Node, tensor: Tensor) -> bool:
            if (own := kept.pop(node.key, None)) is not None and own.shape == tensor.shape:
                trace.nodes[node.key].fingerprint.distance = fingerprints.magnitude(own - tensor)
            return not kept

        trace = self.pair.trace(inputs, observe=keep if other else None)
        if other and kept:
            with suppress(ModelError):
                self.pair.trace(other, fingerprints=False, observe=measure)
        return trace

    def _mismatch(self, node: Node) -> float:
        twin = self.twin(node)
        return fingerprints.mismatch(node.fingerprint, twin.fingerprint, self.g) if twin else 1.0

    def _link_foreign_arrays(self) -> None:
        """A value that leaves torch and comes back, as in `torch.tensor([a])`, keeps its past."""
        by_count: dict[int, list[Node]] = defaultdict(list)
        for node in self.nodes:
            earlier = by_count[node.fingerprint.count]
            if node.op == FOREIGN and node.is_real and node.fingerprint.norm:
                alike = (n for n in earlier[:-_MAX_BRANCHES:-1] if self._is_copy(node, n))
                node.parents += [found] if (found := next(alike, None)) else []
            if node.parents and node.is_real:
                earlier.append(node)

    def _is_copy(self, node: Node, source: Node) -> bool:
        twins = self.twin(node), self.twin(source)
        return same_norm(node, source) and all(twins) and same_norm(*filter(None, twins))

    def _noise(self) -> dict[Node, float]:
        """How much each change of norm depends on rounding: the same pair, rounded otherwise."""
        pair, baseline = self.pair, self.pair.baseline
        options: dict[str, Any] = {"run": rerounding(0)} if baseline.setting.double else {}
        repeats: list[dict[Key, Node]] = [{}, {}]
        if baseline.runner.budget.extra_traces or baseline.setting.double:
            first = dither(pair.first, baseline.rng("trace"))
            second = (
                dither(pair.other, baseline.rng("trace")) if pair.other else first.moved(self.g)
            )
            repeats = [pair.trace(inputs, **options).nodes for inputs in (first, second)]
        noise: dict[Node, float] = {}
        for key, node in self.first.nodes.items():
            own = max(_NOISE_ULPS * node.fingerprint.eps, _NOISE_RANGE[0])
            twins = [nodes.get(key) for nodes in (self.first.nodes, self.second.nodes, *repeats)]
            a, b, c, d = (twin and twin.fingerprint for twin in twins)
            if a and b and c and d:
                change = fingerprints.signed_change
                scatter = _SCATTER_MARGIN * abs(change(a, b, self.g) - change(c, d, self.g))
                # Where rounding decides a choice, as at a tie, the scatter is the fault itself.
                own = max(own, min(scatter, _NOISE_RANGE[1]) if node.is_real else 0.0)
            # In a flagged tensor the scatter is a share of the fault, and not passed on as noise.
            quiet = (
                p
                for p in node.parents
                if self.mismatch[p] < _QUIET * noise[p] < _QUIET * _MAX_INHERITED
            )
            inherited = (noise[parent] for parent in quiet)
            noise[node] = max([own, *inherited])
        return noise

    def _match_swapped_branches(self) -> None:
        """In an average over poses, g hands each branch's tensors to another branch."""
        by_count: dict[int, list[Node]] = defaultdict(list)
        for other in self.second.nodes.values():
            by_count[other.fingerprint.count].append(other)
        for node in self.nodes:
            if not (node.is_real and node.parents and self.is_flagged(node)):
                continue
            if any(map(self.is_flagged, node.parents)):
                continue
            within = any(parent in self.swapped for parent in node.parents)
            twins = [
                other
                for other in by_count[node.fingerprint.count]
                if within or _same_code(node, other)
                if fingerprints.mismatch(node.fingerprint, other.fingerprint, self.g)
                <= self.noise[node]
            ]
            if twins:
                self.swapped[node], self.mismatch[node] = twins, 0.0

    def _flag_drifting_lengths(self) -> None:
        """A length should not change at all, and neither should what is made of it."""
        drifting: set[Node] = set()
        for node in self.nodes:
            twin = None if node in self.swapped else self.twin(node)
            if twin and (_is_length(node) or drifting.intersection(node.parents)):
                drift = fingerprints.hidden_drift(node.fingerprint, twin.fingerprint, self.g)
                if drift > self.noise[node]:
                    drifting.add(node)
                    self.mismatch[node] = max(self.mismatch[node], drift)

    def _flag_reordered_indices(self) -> None:
        """Another order of indices is no fault, but it leads back to the sort that chose it."""
        for node in self.nodes:
            if (twin := self.twin(node)) and twin.fingerprint.checksum != node.fingerprint.checksum:
                flagged = filter(self.is_flagged, node.parents)
                self.mismatch[node] = max(self.mismatch[n] for n in (node, *flagged))

    def _flag_behind_normalisations(self) -> set[Node]:
        """A normalisation fixes the norm. Where that is all we know, it clears nothing."""
        hidden: set[Node] = set()
        for node in self.nodes:
            flagged = [parent for parent in node.parents if self.is_flagged(parent)]
            if (
                not flagged
                or node.fingerprint.distance is not None
                or self.g.translation is not None
            ):
                continue
            behind = [parent for parent in flagged if parent in hidden]
            copied = any(node.op in _COPIES or same_norm(node, parent) for parent in behind)
            if (node.fingerprint.normalised and self.g.scale == 1) or copied:
                hidden.add(node)
                self.mismatch[node] = max(self.mismatch[n] for n in (node, *flagged))
        return hidden

    def _blamed_parents(self, node: Node, level: float) -> Iterator[Node]:
        error = self.mismatch[node] * node.fingerprint.norm
        for parent in node.parents:
            if self.mismatch[parent] < level / _TOO_WEAK:
                continue
            # A term that is only the residue of a cancellation cannot have caused the error.
            twin = (self.twin(parent) or parent).fingerprint
            reach = max(parent.fingerprint.norm, twin.norm, twin.distance or 0.0)
            reach *= max(1.0, node.fingerprint.count / parent.fingerprint.count) ** 0.5
            if node.op not in _JOINS or not parent.is_real or reach > _SMALL_TERM * error:
                yield parent
        if _follows_a_decision(node, self.twin(node)):
            earlier = self.nodes[: node.order]
            yield from [n for n in earlier if n.op == DECISION and self.is_flagged(n)][-1:]


def _follows_a_decision(node: Node, twin: Node | None) -> bool:
    """It runs in one call only, or takes a Python number that differs between them."""
    if twin is None:
        return True
    numbers = ((a, twin.settings.get(name)) for name, a in node.settings.items())
    return any(
        isinstance(a, int | float)
        and isinstance(b, int | float)
        and abs(a - b) > SAME_NORM * abs(a)
        for a, b in numbers
    )


def _same_code(node: Node, other: Node) -> bool:
    """The same operation in another branch: from the same line, or on the same tensor."""
    a, b = node.place, other.place
    same_line = (a.module, a.file, a.line) == (b.module, b.file, b.line)
    same_operand = bool(other.parents) and node.parents[0].key == other.parents[0].key
    return node.op == other.op and (same_line or same_operand)


def same_norm(a: Node, b: Node) -> bool:
    return math.isclose(a.fingerprint.norm, b.fingerprint.norm, rel_tol=SAME_NORM)


def _could_differ(node: Node) -> bool:
    found = node.fingerprint
    varies = not found.normalised if found.distance is None else found.distance > 0
    return node.is_real and found.norm > 0 and varies


def _is_length(node: Node) -> bool:
    sums_squares = node.op == "sum" and any(parent.op == "pow" for parent in node.parents)
    return sums_squares or node.op in ("linalg_vector_norm", "norm", "sqrt")
