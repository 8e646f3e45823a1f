"""Finding why forces, or a stress, are not the derivative of the energy."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.outputs import Outputs
from equipact.auditor.tracing.comparison import SAME_NORM
from equipact.auditor.tracing.locate import Root, output_nodes
from equipact.auditor.tracing.pair import Pair, bypassed, replaced_by, within_memory
from equipact.auditor.tracing.source import Place
from equipact.auditor.tracing.trace import Edit, Key, Node, ancestors_of
from equipact.auditor.verdicts.baseline import Baseline
from equipact.groups import Element
from equipact.laws.arrays import norm

_GONE = 0.05  # of the mismatch between work and energy
_MAX_LINES, _MAX_UNCONFIRMED = 12, 2
_SUMS = ("add", "sub", "index_add", "scatter_add")
_FITS = "the derivative fits the energy."


@dataclass(frozen=True)
class Step:
    """From `behind` to `ahead` the energy should rise by the sum of `weights` times the output."""

    behind: Inputs
    ahead: Inputs
    weights: Tensor


def gradient_fault(
    baseline: Baseline, energy: str, output: str, steps: Sequence[Step]
) -> list[Root]:
    """The likeliest first: where the gradient is cut, written by hand, changed, or never taken."""
    return _Search(baseline, energy, output, steps).roots()


class _Search:
    def __init__(self, baseline: Baseline, energy: str, output: str, steps: Sequence[Step]) -> None:
        self.baseline, self.energy, self.output, self.steps = baseline, energy, output, steps
        self.pair = Pair(baseline, Element(), output)
        trace = self.pair.trace(baseline.inputs)
        self.to_energy = ancestors_of(output_nodes(trace, baseline.base[energy]))
        self.to_output = ancestors_of(output_nodes(trace, baseline.base[output]))
        everything = self.to_output or trace.nodes.values()
        self.backward = [node for node in everything if node.place.forward]
        self.by_hand = _by_place([node for node in self.backward if _is_python(node.place)])
        cuts = [n for n in self.to_energy if n.cuts_gradient and n.is_real]
        self.cuts = _by_place(cuts + self._computed_outside())
        followed = {node.place.forward for node in self.backward}
        self.ignored = [n for n in self.to_energy if n.is_real and n.place not in followed]
        branches = [n for n in self.ignored if any(p.place in followed for p in n.parents)]
        self.side_terms = _by_place(branches)

    def roots(self) -> list[Root]:
        last = [node for node in self.to_output if node.parents and not node.is_view][-1:]
        if not self.backward:
            return [Root(node, []) for node in last]
        if confirmed := next(self._confirmed(_GONE * self._mismatch({})), None):
            return [confirmed]
        late = [node for nodes in self._after_the_gradient().values() for node in nodes]
        changing = [node for node in late if not _keeps_values(node)]
        # Sums also gather the forces from those of the edges.
        changing.sort(key=lambda node: node.op.rstrip("_") in _SUMS)
        others = [nodes[0] for nodes in (*self.by_hand.values(), *self.cuts.values())]
        others = [node for node in others if node.op != "lift_fresh"]  # as a calculator's input is
        return [Root(node, []) for node in (changing[:1] + others or last)[:_MAX_UNCONFIRMED]]

    def _computed_outside(self) -> list[Node]:
        """Arrays that enter torch midway and depend on the input, so that no gradient passes."""
        entering = [n for n in self.to_energy if n.op == "lift_fresh" and n.is_real]
        if not entering:
            return []
        moved = self.pair.trace(self.steps[0].ahead).nodes
        return [n for n in entering if moved.get(n.key, n).fingerprint.norm != n.fingerprint.norm]

    def _confirmed(self, limit: float) -> Iterator[Root]:
        inside_functions = {n.autograd_node for nodes in self.by_hand.values() for n in nodes}
        for nodes in list({**self.cuts, **self.side_terms}.values())[:_MAX_LINES]:
            is_covered = nodes[0].autograd_node in inside_functions and nodes[0].op != "detach"
            if not is_covered and self._mismatch(self._held(nodes)) < limit:
                evidence = f"with its result held constant, as autograd takes it to be, {_FITS}"
                yield Root(nodes[0], [], evidence=evidence)
        for nodes in list(self._after_the_gradient().values())[:_MAX_LINES]:
            changing = [node for node in nodes if not _keeps_values(node)] or nodes
            if self._mismatch({node.key: bypassed for node in changing}) < limit:
                yield Root(changing[0], [], evidence=f"with it bypassed, {_FITS}")
        functions = list(self.by_hand.values())[:_MAX_LINES]
        left = {nodes[0]: self._work_without(nodes, limit) for nodes in functions}
        # A function that every path goes through leaves no work, and so no mismatch.
        for node in sorted((n for n in left if left[n] is not None), key=lambda n: -(left[n] or 0)):
            evidence = f"with it left out of both passes, {_FITS}" if left[node] else ""
            yield Root(node, [], evidence=evidence)

    def _after_the_gradient(self) -> dict[Place, list[Node]]:
        """What changes the output after autograd gave it, or the energy after it was derived."""
        from_gradient = set(self.backward)
        for node in self.to_output:
            from_gradient |= {node} if from_gradient.intersection(node.parents) else set()
        late = [n for n in self.to_output if n in from_gradient and not n.place.forward]
        late += [node for node in self.ignored if node.order > self.backward[0].order]
        return _by_place([node for node in late if node.parents and not node.is_view])

    def _held(self, nodes: Sequence[Node]) -> dict[Key, Edit]:
        """Edits that keep some tensors at their values, as autograd assumes of them."""
        values = self.pair.values(self.baseline.inputs, {n.key for n in within_memory(nodes)})
        return {key: replaced_by(value) for key, value in values.items()}

    def _work_without(self, backward: list[Node], limit: float) -> float | None:
        """The size of the output with a function left out of both passes, if it then fits."""
        numbers = {node.autograd_node for node in backward}
        inside = [n for n in self.to_energy if n.autograd_node in numbers and n.is_real]
        edits = self._held([node for node in inside if node.parents])
        edits |= {n.key: lambda result, _: torch.zeros_like(result) for n in backward if n.is_real}
        if self._mismatch(edits) >= limit:
            return None
        return norm(self._call(self.baseline.inputs, edits)[self.output].value)

    def _mismatch(self, edits: Mapping[Key, Edit]) -> float:
        """The change of energy along the steps that the output does not explain."""
        derivative, total = self._call(self.baseline.inputs, edits)[self.output].value, 0.0
        for step in self.steps:
            behind, ahead = (self._call(x, edits)[self.energy] for x in (step.behind, step.ahead))
            rise = (ahead.value - behind.value).sum()
            total += abs(float(rise - (derivative * step.weights).sum()))
        return total

    def _call(self, inputs: Inputs, edits: Mapping[Key, Edit]) -> Outputs:
        return self.pair.edited(inputs, edits)[0] if edits else self.baseline.call(inputs, "a path")


def _is_python(place: Place) -> bool:
    """Whether this part of the backward pass is hand-written, and not autograd's own."""
    assert place.forward is not None
    return (place.file, place.line) != (place.forward.file, place.forward.line)


def _by_place(nodes: Sequence[Node]) -> dict[Place, list[Node]]:
    """By the line of the forward pass."""
    found: dict[Place, list[Node]] = {}
    for node in nodes:
        found.setdefault(node.place.forward or node.place, []).append(node)
    return found


def _keeps_values(node: Node) -> bool:
    """A view, a cast or a change of sign."""
    size = node.fingerprint.norm
    same = (abs(parent.fingerprint.norm - size) <= SAME_NORM * size for parent in node.parents)
    return node.is_view or any(same)
