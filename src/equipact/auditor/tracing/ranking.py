"""Ranking the places where a symmetry may be lost, by experiments on the running model.

Sound code is flagged too: it sorts edges by x, or builds a frame from a fixed axis, and the effect
cancels later. So each candidate is bypassed, or given its value from the other call. If the
defect goes, the candidate is confirmed. If the output does not notice, it is cleared.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Literal, TypeAlias

from equipact.auditor.runner.outputs import Outputs
from equipact.auditor.tracing.comparison import Comparison, same_norm
from equipact.auditor.tracing.hidden_laws import DECLARED, INVARIANT, UNKNOWN, HiddenLaws
from equipact.auditor.tracing.pair import bypassed, replaced_by
from equipact.auditor.tracing.trace import FOREIGN, INPUT, Edit, Key, Node, ancestors_of
from equipact.errors import EquipactError

Kind: TypeAlias = Literal["norm", "layout", "sign", "undo", "position", "result"]
Outcome: TypeAlias = Literal["confirmed", "cleared", "open"]

_GONE = 0.01  # of the defect, as what is left or as what an experiment changes
_PLAIN_DEFECT = 1e-9  # another output with less than this did not fail
_MAX_CALLS, _MAX_CALLS_IF_LARGE = 12, 2  # for each kind of experiment
_MAX_CANDIDATES, _MAX_REARRANGEMENTS = 8, 4
_REORDERS = ("transpose", "permute", "t", "flip", "roll", "rot90")
_RESHAPES = ("view", "_unsafe_view", "clone", "squeeze", "unsqueeze", "expand", "_to_copy")
_SUMS = ("sum", "mean", "index_add", "scatter_add")


@dataclass(frozen=True)
class Candidate:
    """`evidence` says what an experiment showed. The `kind` is what is wrong with the tensor:

    norm: its fingerprints differ. layout: its entries follow no usual law. sign: it changes sign
    with handedness. undo: it does not put its branch of an average back. position: constants
    were joined to it that differ from place to place. result: it is the output, under a wrong law.
    """

    node: Node
    kind: Kind = "norm"
    evidence: str = ""


class Ranking:
    """`cleared` holds choices that do not matter, each with an edit that pins it."""

    def __init__(self, comparison: Comparison, ends: list[Node], roots: list[Node]) -> None:
        self.comparison, self.pair, self.ends = comparison, comparison.pair, ends
        self.baseline = self.pair.baseline
        self.thorough = self.baseline.runner.budget.extra_traces
        self.roots = sorted(_one_per_line(roots), key=self._doubt)
        self._changed, by_norm = comparison.walk_back(ends, by_norm=True)
        known = set(map(_line, roots))
        self.later = [n for n in _one_per_line(by_norm) if _line(n) not in known and n.parents]
        self.cleared: dict[Key, Edit] = {}
        self._all_roots, self._innocent = roots, set[Node]()
        self._allowance = self._calls_left = _MAX_CALLS if self.thorough else _MAX_CALLS_IF_LARGE

    def ranked(self) -> list[Candidate]:
        """The likeliest first. One that is confirmed explains the whole defect."""
        meetings = [Candidate(root) for root in self.roots[:1]]
        for candidate in self._irregular_laws():
            # A packed tensor follows no usual law, so a wrong order first shows in a view of it.
            is_late = candidate.kind == "layout" and candidate.node.is_view
            return [*(self._wrong_order() if is_late else ()), candidate, *meetings]
        tested = self.roots[:_MAX_CANDIDATES]
        if not self.thorough and len({node.place.module for node in tested}) < 2:
            return list(map(Candidate, self.roots))
        self._calls_left = self._allowance
        later = [node for node in self.later if not _is_join(node)][:_MAX_CANDIDATES]
        nodes = sorted([*tested, *later], key=self.comparison.cancels)
        cure = next((node for node in nodes if self._bypass(node) == "confirmed"), None)
        if cure and not _is_join(cure):
            return [Candidate(cure, evidence="with it bypassed, the defect is gone.")]
        if wrong_order := self._wrong_order():
            return wrong_order + meetings
        if cure:
            return [Candidate(cure)]
        self._calls_left = self._allowance
        for node in (node for node in tested if node not in self._innocent):
            if self._transplant(node) == "confirmed":
                evidence = "with its result taken from the first call, the defect is gone."
                lasting = [n for n in self._left() if not self.comparison.cancels(n)]
                others = lasting if self.comparison.cancels(node) else []
                return [*map(Candidate, others), Candidate(node, evidence=evidence)]
        left = self._left()
        lasting = [node for node in left if not self.comparison.cancels(node)]
        lasting = lasting or self._first_wrong_gradient()
        later = [] if lasting else [self._summed(node) for node in self.later if not node.is_view]
        return list(map(Candidate, dict.fromkeys([*lasting, *later, *left]))) or self._last_resort()

    def _wrong_order(self) -> list[Candidate]:
        self._calls_left = self._allowance
        for source, node in self._rearrangements() if self.thorough else ():
            if self._leave_out(source, node) == "confirmed":
                evidence = "with its entries left in their order, the defect is gone."
                while node.op not in _REORDERS:
                    node = node.parents[0]
                return [Candidate(node, "layout", evidence)]
        return []

    def _first_wrong_gradient(self) -> list[Node]:
        """Behind a sound forward pass, the first gradient whose error reaches the output."""
        forward = takewhile(lambda node: not node.place.forward, self.comparison.nodes)
        energy = [node for node in forward if node.is_real][-1:]
        if any(map(self.comparison.is_flagged, energy)):
            return []
        return [node for node in self._changed if node.place.forward][:1]

    def _left(self) -> list[Node]:
        return [root for root in self.roots if root not in self._innocent]

    def _summed(self, node: Node) -> Node:
        """A sum is sound if its terms follow one law, so blame the operation that made them."""
        if node.op.rstrip("_") not in _SUMS:
            return node
        terms = [p for p in node.parents if p.is_real and self.comparison.is_flagged(p)]
        return _maker(terms[-1]) if terms else node

    def _last_resort(self) -> list[Candidate]:
        if self.roots:
            return list(map(Candidate, self.later))
        wrong = any(
            (law := self._laws.laws.get(end)) and (law.odd or law.name != DECLARED)
            for end in self.ends
        )
        last = list(map(_maker, self.ends[-1:]))
        returned = self.comparison.first.nodes_at(self.baseline.base[self.pair.output].leaf.path)
        return [Candidate(n, "result") for n in last if n.parents and wrong and returned]

    def _doubt(self, node: Node) -> tuple[bool, bool, int]:
        # Taking components apart is flagged in sound code too.
        return self.comparison.cancels(node), node.is_view, node.order

    @cached_property
    def _seeds(self) -> list[Node]:
        """The tensors that a fault is first seen behind."""
        firsts = [parent for root in self.roots[:_MAX_CANDIDATES] for parent in root.parents]
        return [node for node in firsts if node.is_real] + list(
            filter(self._looks_sound, self.ends)
        )

    def _looks_sound(self, node: Node) -> bool:
        return node.is_real and not self.comparison.is_flagged(node)

    @cached_property
    def _laws(self) -> HiddenLaws:
        tested = set(map(_line, self.roots[:_MAX_CANDIDATES]))
        roots = [root for root in self._all_roots if _line(root) in tested]
        sound = list(filter(self._looks_sound, ancestors_of(self._seeds)[::-1]))
        return HiddenLaws(self.comparison, [*roots, *sound])

    def _irregular_laws(self) -> Iterator[Candidate]:
        """Places, before any fingerprint differs, where a tensor stops following a usual law."""
        if self.pair.g.scale != 1 or all(node.op == INPUT for node in self._seeds):
            return
        laws, swapped = self._laws.laws, self.comparison.swapped
        ends = [laws[end] for end in self.ends if end in laws]
        wrong = {law.name for law in ends} - {DECLARED, INVARIANT}

        def irregular(node: Node) -> bool:
            return node in laws and (not laws[node].is_usual or laws[node].name in wrong)

        def passable(node: Node) -> bool:
            return irregular(node) or (node.is_real and self.comparison.is_flagged(node))

        for node in filter(irregular, ancestors_of(filter(passable, self._seeds), passable)):
            before = [parent for parent in node.parents if irregular(parent)]
            if node.op == INPUT or (node.op == FOREIGN and not node.parents):
                continue
            if (
                node in swapped
                and not before
                and any(p in swapped and same_norm(node, p) for p in node.parents)
            ):
                yield Candidate(node, "undo")
            elif laws[node].name == UNKNOWN and not before and self._joins_positions(node):
                yield Candidate(node, "position")
            elif laws[node].odd and not any(laws[parent].odd for parent in before):
                if self._try({node.key: lambda result, _: -result}) == "confirmed":
                    evidence = "with its sign reversed in the second call, the defect is gone."
                    yield Candidate(node, "sign", evidence)
            elif laws[node].name == UNKNOWN and all(p.shape != node.shape for p in before):
                usual = self._laws.usual_values(node)
                edits = ({node.key: replaced_by(v)} for name, v in usual if name != INVARIANT)
                if any(self._try(edit) == "confirmed" for edit in edits):
                    evidence = "with its result moved as the inputs are, the defect is gone."
                    yield Candidate(node, "layout", evidence)

    def _joins_positions(self, node: Node) -> bool:
        """Whether constants join pixels or items as further channels, as coordinates do."""
        laws, g = self._laws.laws, self.pair.g
        moved = [p for p in node.parents if p in laws and laws[p].name != INVARIANT]
        if node.op not in ("cat", "stack") or not moved or len(self._laws.usual_values(node)) < 2:
            return False
        if self.pair.first.images:
            same_places = all(parent.shape[-2:] == node.shape[-2:] for parent in moved)
        else:
            same_places = bool(g.permutations) and not g.moves_space
        sound = all(map(self._looks_sound, node.parents))
        adds = sum(parent.fingerprint.count for parent in moved) < node.fingerprint.count
        return same_places and sound and adds

    def _bypass(self, node: Node) -> Outcome:
        """Return the operand in place of the result, wherever this line's result is flagged."""
        alike = any(parent.shape == node.shape and parent.is_real for parent in node.parents)
        # Without its cross product a frame collapses, and hides any fault across the edge.
        if not alike or node.op == "linalg_cross":
            return "open"
        line, flagged = _line(node), self.comparison.is_flagged
        nodes = [
            other for other in self.comparison.nodes if flagged(other) and _line(other) == line
        ]
        edits = {node.key: bypassed for node in nodes}
        outcome = self._try(edits, edits)
        self._innocent |= {node} if self._clears(node, outcome) else set()
        return outcome

    def _clears(self, node: Node, outcome: Outcome) -> bool:
        """An edit leaves the operation's own part of the backward pass, which may be the fault."""
        backward = (other for other in self.comparison.nodes if other.place.forward == node.place)
        own = (other for other in backward if other.autograd_node == node.autograd_node)
        return outcome == "cleared" and not any(map(self.comparison.changes_norm, own))

    def _rearrangements(self) -> list[tuple[Node, Node]]:
        """The last sound tensors that are an earlier one of their shape in another order."""
        found = []
        for node in filter(self._looks_sound, ancestors_of(self._seeds)[::-1]):
            source, reorders = node, False
            while source.op in _REORDERS + _RESHAPES and source.parents:
                source, reorders = source.parents[0], reorders or source.op in _REORDERS
                if reorders and source.shape == node.shape and same_norm(source, node):
                    found.append((source, node))
                    break
        return found[:_MAX_REARRANGEMENTS]

    def _leave_out(self, source: Node, node: Node) -> Outcome:
        before, after = self._laws.before.get(source.key), self._laws.after.get(source.key)
        if before is None or after is None:
            return "open"
        return self._try({node.key: replaced_by(after)}, {node.key: replaced_by(before)})

    def _transplant(self, node: Node) -> Outcome:
        """Give the second call the first call's result."""
        roots = [root for root in self._all_roots if _line(root) == _line(node)]
        values = self._laws.before
        edits = {root.key: replaced_by(values[root.key]) for root in roots if root.key in values}
        outcome = self._try(edits) if node.key in edits else "open"
        if self._clears(node, outcome):
            self._innocent.add(node)
            self.cleared |= edits
        return outcome

    @cached_property
    def _found(self) -> Outputs:
        return self.baseline.call(self.pair.second, "the witness")

    def _try(
        self, edits: Mapping[Key, Edit], in_first: Mapping[Key, Edit] | None = None
    ) -> Outcome:
        """Make the second call with `edits`, and the first too if there are edits for it."""
        both_calls = bool(in_first)
        if self._calls_left < 1 + both_calls:
            return "open"
        self._calls_left -= 1 + both_calls
        baseline, pair, compare = self.baseline, self.pair, self.baseline.compare
        with suppress(EquipactError):
            first = pair.edited(pair.first, in_first)[0] if in_first else baseline.base
            second, edited = pair.edited(pair.second, edits)
            if not edited or first.keys() != baseline.base.keys():
                return "open"
            errors = compare(baseline.expected(pair.g), self._found)
            left = compare(baseline.expected(pair.g, first), second)
            # A bypass leaves the backward pass as it is, so forces may fail where energy is mended.
            failed = [n for n, e in errors.items() if e.norm > e.storage + _PLAIN_DEFECT * e.size]
            failed = failed if both_calls else [pair.output]
            if any(left[n].norm < _GONE * errors[n].norm and first[n].value.any() for n in failed):
                return "confirmed"
            changes = (compare(baseline.base, first), compare(self._found, second))
            if all(
                change[pair.output].norm < _GONE * errors[pair.output].norm for change in changes
            ):
                return "cleared"
        return "open"


def _is_join(node: Node) -> bool:
    """A bypass of it drops a branch with any fault that the branch holds, and so proves less."""
    return sum(parent.op != FOREIGN for parent in node.parents) > 1


def _maker(node: Node) -> Node:
    """The operation that computed the entries which a view shows."""
    while node.is_view and node.parents[0].parents:
        node = node.parents[0]
    return node


def _line(node: Node) -> tuple[object, ...]:
    """The same for one operation in each copy of a block, which share a fault."""
    place = node.place
    return re.sub(r"\d+", "", place.module), place.file, place.line, node.op, bool(place.forward)


def _one_per_line(nodes: list[Node]) -> list[Node]:
    first: dict[tuple[object, ...], Node] = {}
    for node in nodes:
        first.setdefault(_line(node), node)
    return list(first.values())
