"""Finding the operations at which a symmetry is lost.

Trace the example and its image under g, and flag each tensor whose fingerprints differ. The first
flag is not the culprit: correct code takes x, y and z apart and joins them again. So we walk back
from the failing output through flagged tensors only, to those with no flagged parent, and rank
these by experiment.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from equipact.auditor.report.records import Layer
from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.outputs import Output
from equipact.auditor.tracing import fingerprints
from equipact.auditor.tracing.comparison import SAME_NORM, Comparison
from equipact.auditor.tracing.pair import Pair
from equipact.auditor.tracing.ranking import Candidate, Kind, Ranking
from equipact.auditor.tracing.trace import FOREIGN, INPUT, Key, Node, Trace, ancestors_of
from equipact.auditor.verdicts.baseline import Baseline
from equipact.errors import ModelError
from equipact.groups import Element
from equipact.laws.arrays import norm

_MAX_LAYERS, _SHORT_MODEL, _MAX_ROOTS = 300, 60, 20  # what a page can show
_LEAST_FLAG = 1e-8  # float32 constants leave this in a float64 run
_MAX_RESULTS = 8  # of the last tensors, one of which a calculator turns into its result
_OUTSIDE = "outside torch (numpy or compiled code)"


@dataclass(frozen=True)
class Root:
    """`followers` are the flagged operations of the same module, the root among them.

    `kind` and `evidence` are those of a `Candidate`.
    """

    node: Node
    followers: list[Node]
    kind: Kind = "norm"
    evidence: str = ""


@dataclass(frozen=True)
class Location:
    g: Element
    roots: list[Root] = field(default_factory=list)
    layers: list[Layer] = field(default_factory=list)
    ancestors: list[Node] = field(default_factory=list)
    obstacle: str = ""


def locate(baseline: Baseline, g: Element, output: str, other: Inputs | None = None) -> Location:
    """The roots of the fault that g shows in one output, the likeliest first.

    With `other` inputs, g is the identity, and the output should be the same for them.
    """
    pair = Pair(baseline, g, output, other)
    if not pair.keeps_norms:
        return Location(g, obstacle="this group does not keep norms, which the trace compares")
    try:
        return _locate(pair)
    except ModelError as error:
        return Location(
            g, obstacle=f"the model does not run under a trace ({error.__cause__!r:.80})"
        )


def is_flagged_at(baseline: Baseline, inputs: Inputs, g: Element, key: Key) -> bool | None:
    """Whether one operation is flagged for other inputs; None where it does not run."""
    pair, poses = Pair(baseline, g, ""), (inputs, inputs.moved(g))
    try:
        first, second = (
            pair.trace(x, observe=lambda n, _: n.key == key).nodes.get(key) for x in poses
        )
    except ModelError:
        return None
    if first is None or second is None:
        return None
    change = fingerprints.mismatch(first.fingerprint, second.fingerprint, g)
    return change > max(2 * first.fingerprint.eps, _LEAST_FLAG)


def _locate(pair: Pair) -> Location:
    comparison = Comparison(pair)
    returned = output_nodes(comparison.first, pair.baseline.base[pair.output])
    ends = returned or _last_results(comparison)
    if not ends:
        return Location(pair.g, obstacle=f"the model does its work {_OUTSIDE}")
    ancestors = ancestors_of(ends)
    flagged, roots = comparison.walk_back(ends)
    foreign = [root for root in roots if root.op == FOREIGN]
    roots = [root for root in roots if root.op not in (INPUT, FOREIGN)]
    if foreign and (not roots or foreign[0].order < roots[0].order):
        candidates = [Candidate(node) for node in (foreign[0], *roots) if not node.is_view]
        obstacle = f"the fault enters in an array made {_OUTSIDE}"
    else:
        ranking = Ranking(comparison, ends, roots)
        candidates = ranking.ranked()
        is_confirmed = bool(candidates) and (candidates[0].kind != "norm" or candidates[0].evidence)
        # What a harmless choice flags can hide the start of the fault.
        pins = ranking.cleared if ranking.thorough and not (is_confirmed or pair.pinned) else {}
        if pins and (again := _locate(replace(pair, pinned=pins))).roots:
            return again
        if not is_confirmed or candidates[0].kind == "result":
            candidates = _off_centre(comparison, ancestors, candidates) + candidates
        obstacle = _obstacle(comparison, flagged, ancestors, bool(candidates), bool(returned))
    found = [
        Root(c.node, [c.node, *(n for n in flagged if _follows(n, c.node))], c.kind, c.evidence)
        for c in candidates[:_MAX_ROOTS]
        if c is candidates[0] or not c.node.is_view
    ]
    layers = _layers(comparison, ancestors, [root.node for root in found[:1]])
    return Location(pair.g, found, layers, ancestors, obstacle)


def output_nodes(trace: Trace, output: Output) -> list[Node]:
    """The tensors that hold an output. Where it left torch, the last one of its size and norm."""
    size = norm(output.value)
    alike = [
        node
        for node in trace.nodes.values()
        if node.parents and node.fingerprint.count == output.value.numel()
        if math.isclose(node.fingerprint.norm, size, rel_tol=SAME_NORM)
    ]
    return trace.nodes_at(output.leaf.path) or alike[-1:]


def _last_results(comparison: Comparison) -> list[Node]:
    """What torch made last and never used: a calculator turns one of them into its result."""
    made = [node for node in comparison.nodes if node.parents and node.is_real]
    unused = [node for node in made if not comparison.children[node] and not node.place.forward]
    return unused[-_MAX_RESULTS:]


def _obstacle(
    comparison: Comparison, flagged: list[Node], ancestors: list[Node], found: bool, returned: bool
) -> str:
    if any(comparison.twin(node) is None for node in flagged):
        return "the model takes another branch in the other pose"
    if found:
        return ""
    if not returned:
        return f"the model does its work {_OUTSIDE}"
    if any(node.op == FOREIGN and node.fingerprint.distance for node in ancestors):
        return f"part of the work is done {_OUTSIDE}"
    return "every tensor that reaches the output keeps its fingerprint"


def _off_centre(
    comparison: Comparison, ancestors: list[Node], candidates: list[Candidate]
) -> list[Candidate]:
    """A pad or roll that keeps every norm, and moves an image off its centre."""
    if comparison.g.matrix is None or not comparison.pair.first.images:
        return []
    flagged = [c.node for c in candidates[:1] if c.kind == "norm"]
    for node in flagged[0].parents if flagged else ancestors:
        twin = comparison.swapped.get(node, [comparison.twin(node) or node])[-1]
        a, b = node.fingerprint.moment, twin.fingerprint.moment
        if a and b and len(node.operand_shape) > 2 and abs(a - b) > SAME_NORM * a:
            return [Candidate(node)]
    return []


def _layers(comparison: Comparison, ancestors: list[Node], suspects: list[Node]) -> list[Layer]:
    """The last result of each stretch of one module, or every operation of a short model."""
    nodes = [node for node in ancestors if node.is_real and node.op != FOREIGN]
    if len(nodes) > _SHORT_MODEL:
        following = [node.place.module for node in nodes[1:]]
        ends = zip(nodes, [*following, None], strict=True)
        nodes = [node for node, module in ends if node.place.module != module]
    nodes = nodes[:: 1 + len(nodes) // _MAX_LAYERS]
    return [
        Layer(node.place.module, node.op, comparison.mismatch[node], node in suspects)
        for node in sorted({*nodes, *suspects}, key=lambda node: node.order)
    ]


def _follows(node: Node, root: Node) -> bool:
    return node.order > root.order and node.place.module == root.place.module
