"""Finding the line that makes a model random."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor

from equipact.auditor.report.records import Suspect
from equipact.auditor.runner.dispatch import Operation, intercepting, tensors_in
from equipact.auditor.runner.outputs import Outputs
from equipact.auditor.tracing.fingerprints import Fingerprint, magnitude
from equipact.auditor.tracing.locate import output_nodes
from equipact.auditor.tracing.pair import Pair
from equipact.auditor.tracing.source import Place, Places
from equipact.auditor.tracing.trace import Node, ancestors_of
from equipact.auditor.verdicts.baseline import Baseline
from equipact.errors import ModelError
from equipact.groups import Element
from equipact.laws.arrays import EPS32

_MAX_LINES, _MAX_FOUND = 8, 2
_REPEATS = 6  # a draw among few choices, such as a coin, can repeat itself
_CHANGED = 100  # times the storage error: a draw that cancels still changes the last bits


def drawing_lines(baseline: Baseline, output: str) -> list[Suspect]:
    """The draws that reach the output. A random frame that cancels is not among them.

    Each line draws afresh in turn, while the others repeat their first numbers. Where torch's
    generators are not the source, two calls are compared for the first tensor that differs.
    """
    found: list[Suspect] = []
    with suppress(ModelError):
        draws = _Draws(baseline)
        for place, op in list(draws.first)[:_MAX_LINES]:
            if len(found) < _MAX_FOUND and draws.matter(place, output):
                found.append(place.suspect(op))
        if found and not draws.matter(None, output):
            return found
        if node := _first_difference(baseline, output):
            return [node.place.suspect(node.op)]
    return found


def _first_difference(baseline: Baseline, output: str) -> Node | None:
    # Fingerprints hold sample entries only for an element with a matrix.
    pair = Pair(baseline, Element(np.eye(1)), output)
    first = pair.trace(baseline.inputs)
    nodes = ancestors_of(output_nodes(first, baseline.base[output])) or first.nodes.values()
    for _ in range(_REPEATS):
        again = pair.trace(baseline.inputs).nodes
        for node in nodes:
            twin = again.get(node.key)
            if twin is None or _differ(node.fingerprint, twin.fingerprint):
                return node
    return None


def _differ(a: Fingerprint, b: Fingerprint) -> bool:
    """On the same input, anything but the last bits is chance."""
    share = min(a.eps, EPS32)
    if a.count != b.count or a.checksum != b.checksum or abs(a.norm - b.norm) > share * a.norm:
        return True
    x, y = a.samples, b.samples
    return x is not None and y is not None and magnitude(x - y) > share * magnitude(x)


class _Draws:
    def __init__(self, baseline: Baseline) -> None:
        self.baseline = baseline
        self.first: dict[tuple[Place, str], list[list[Tensor]]] = defaultdict(list)
        self.outputs = self._call(record=True)

    def matter(self, fresh: Place | None, output: str) -> bool:
        """Whether the output changes when one line, or none, draws new numbers."""
        for _ in range(_REPEATS if fresh else 1):
            error = self.baseline.compare(self.outputs, self._call(fresh))[output]
            if error.norm > _CHANGED * error.storage:
                return True
        return False

    def _call(self, fresh: Place | None = None, record: bool = False) -> Outputs:
        places = Places(self.baseline.runner.weights.names)
        replays = {line: iter(results) for line, results in self.first.items()}

        def handle(op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            result = op.run(*args, **kwargs)
            if not op.draws or ("attention" in op.name and not _drops(op, args, kwargs)):
                return result
            line, made = (places.current(), op.name), tensors_in(result)
            if record:
                self.first[line].append([tensor.clone() for tensor in made])
            elif line[0] != fresh and line in replays:
                for tensor, first in zip(made, next(replays[line], []), strict=False):
                    if tensor.shape == first.shape:
                        tensor.copy_(first)
            return result

        return self.baseline.call(self.baseline.inputs, "a second call", intercepting(handle))


def _drops(op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Fused attention counts as a draw even where its dropout is off."""
    return bool({**dict(zip(op.argument_names, args, strict=False)), **kwargs}.get("dropout_p"))
