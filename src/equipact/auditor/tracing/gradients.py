"""Finding why forces are not the gradient of the energy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from equipact.auditor.report.records import Suspect
from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.outputs import Outputs
from equipact.auditor.runner.tensors import as_tensor
from equipact.auditor.tracing.comparison import SAME_NORM
from equipact.auditor.tracing.locate import output_nodes
from equipact.auditor.tracing.pair import Pair, replaced_by, within_memory
from equipact.auditor.tracing.source import Place
from equipact.auditor.tracing.trace import Edit, Key, Node, ancestors_of
from equipact.auditor.verdicts.baseline import Baseline
from equipact.contracts.leaves import Leaf
from equipact.errors import EquipactError
from equipact.groups import Element
from equipact.laws.arrays import EPS32, like, norm

_STEP, _FLOAT32_STEP = 1e-4, 1e-2  # in spacings: rounding spoils shorter ones
_GONE = 0.05  # of the mismatch between work and energy
_MAX_LINES = 12
_SUMS = ("add", "add_", "sub", "sub_", "index_add", "index_add_", "scatter_add", "scatter_add_")


def gradient_lines(baseline: Baseline, energy: str, forces: str) -> list[Suspect]:
    """The likeliest first: where the gradient is cut, written by hand, changed, or never taken."""
    with suppress(EquipactError):
        search = _Search(baseline, energy, forces)
        return [node.place.suspect(node.op) for node in search.lines()]
    return []


class _Search:
    def __init__(self, baseline: Baseline, energy: str, forces: str) -> None:
        self.baseline, self.energy, self.forces = baseline, energy, forces
        self.pair = Pair(baseline, Element(), forces)
        trace = self.pair.trace(baseline.inputs)
        self.nodes = list(trace.nodes.values())
        self.to_energy = ancestors_of(output_nodes(trace, baseline.base[energy]))
        self.to_forces = ancestors_of(output_nodes(trace, baseline.base[forces]))
        self.backward = [node for node in self.nodes if node.place.forward]
        self.positions = next(x for x in baseline.inputs.arrays if x.law.traits.position)

    def lines(self) -> list[Node]:
        if not any(node.place.forward for node in self.to_forces or self.nodes):
            made = [node for node in self.to_forces if node.parents and not node.is_view]
            return made[-1:]
        mismatch = self._mismatch({})
        by_hand = _by_place([n for n in self.backward if _is_python(n.place)])
        inside_functions = {n.autograd_node for nodes in by_hand.values() for n in nodes}
        cuts = _by_place([n for n in self.to_energy if n.cuts_gradient and n.is_real])
        followed = {node.place.forward for node in self.backward}
        ignored = [n for n in self.to_energy if n.place not in followed and n.is_real]
        side_terms = _by_place([n for n in ignored if any(p.place in followed for p in n.parents)])
        for nodes in list({**cuts, **side_terms}.values())[:_MAX_LINES]:
            if nodes[0].autograd_node in inside_functions and nodes[0].op != "detach":
                continue
            if self._mismatch(self._held(nodes)) < _GONE * mismatch:
                return nodes[:1]
        confirmed = [
            (work, nodes[0])
            for nodes in list(by_hand.values())[:_MAX_LINES]
            if (work := self._work_without(nodes, _GONE * mismatch)) is not None
        ]
        # A function that every path goes through leaves no work, and so no mismatch.
        ranked = [node for _, node in sorted(confirmed, key=lambda found: -found[0])]
        unconfirmed = [nodes[0] for nodes in (*by_hand.values(), *cuts.values())]
        return (ranked + self._after_the_gradient(ignored) + unconfirmed)[:2]

    def _after_the_gradient(self, ignored: Sequence[Node]) -> list[Node]:
        """What changes the forces after autograd gave them, or the energy after it was derived."""
        from_gradient = set(self.backward)
        for node in self.to_forces:
            from_gradient |= {node} if from_gradient.intersection(node.parents) else set()
        late = [n for n in self.to_forces if n in from_gradient and not n.place.forward]
        late += [node for node in ignored if self.backward and node.order > self.backward[0].order]
        changing = [node for node in late if node.parents and not _keeps_values(node)]
        # Sums also gather the forces from those of the edges.
        return sorted(changing, key=lambda node: node.op in _SUMS)[:1]

    def _held(self, nodes: Sequence[Node]) -> dict[Key, Edit]:
        """Edits that keep some tensors at their values, as autograd assumes of them."""
        values = self.pair.values(self.baseline.inputs, {n.key for n in within_memory(nodes)})
        return {key: replaced_by(value) for key, value in values.items()}

    def _work_without(self, backward: list[Node], limit: float) -> float | None:
        """The size of the forces with a function left out of both passes, if they then fit."""
        numbers = {node.autograd_node for node in backward}
        inside = [n for n in self.to_energy if n.autograd_node in numbers and n.is_real]
        edits = self._held([node for node in inside if node.parents])
        edits |= {n.key: lambda result, _: torch.zeros_like(result) for n in backward if n.is_real}
        if self._mismatch(edits) >= limit:
            return None
        return norm(self._call(self.baseline.inputs, edits)[self.forces].value)

    def _mismatch(self, edits: Mapping[Key, Edit]) -> float:
        """The change of energy that the work does not explain, along two short paths."""
        baseline, total = self.baseline, 0.0
        precise = baseline.eps[self.energy] < EPS32
        step = baseline.inputs.spacing * (_STEP if precise else _FLOAT32_STEP)
        force = self._call(baseline.inputs, edits)[self.forces].value
        for noise in baseline.rng("work").standard_normal((2, *force.shape)):
            shift = step * torch.from_numpy(noise) / float((noise**2).sum() ** 0.5)
            behind, ahead = (self._call(self._displaced(s * shift), edits) for s in (-1, 1))
            rise = (ahead[self.energy].value - behind[self.energy].value).sum()
            total += abs(float(rise + 2 * (force * shift).sum()))
        return total

    def _displaced(self, shift: Tensor) -> Inputs:
        def move(leaf: Leaf) -> Any:
            moves = leaf is self.positions
            return like(as_tensor(leaf.value) + shift, leaf.value) if moves else leaf.value

        return self.baseline.inputs.map(move)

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
