"""The two calls that a failure consists of, and ways to make them again under a trace."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.outputs import Outputs
from equipact.auditor.tracing.trace import Edit, Key, Node, StopTrace, Trace
from equipact.auditor.verdicts.baseline import Baseline
from equipact.groups import Element

KEPT_BYTES = 32 * 2**20  # of hidden tensors from one call


@dataclass(frozen=True)
class Pair:
    """`output` for the `second` inputs should be g times that for the baseline's.

    `second` is the example moved by g, unless a claim gives `other` inputs. The `pinned` results
    are replaced in every call: they are choices that were shown not to matter.
    """

    baseline: Baseline
    g: Element
    output: str
    other: Inputs | None = None
    pinned: Mapping[Key, Edit] = field(default_factory=dict)

    @property
    def first(self) -> Inputs:
        return self.baseline.inputs

    @cached_property
    def second(self) -> Inputs:
        return self.other or self.first.moved(self.g)

    @property
    def flips_signs(self) -> bool:
        """Whether a quantity with a handedness may differ in sign between the calls."""
        return self.g.det < 0 or self.other is not None

    @property
    def keeps_norms(self) -> bool:
        matrix = self.g.matrix
        return matrix is None or np.allclose(matrix @ matrix.T, np.eye(len(matrix)))

    def trace(self, inputs: Inputs, fingerprints: bool = True, **options: Any) -> Trace:
        g = self.g if fingerprints else None
        trace = new_trace(self.baseline, g, edits=self.pinned, **options)
        with suppress(StopTrace):
            self.baseline.runner.result(inputs, self.baseline.setting, "a traced call", trace.watch)
        return trace

    def values(self, inputs: Inputs, keys: Collection[Key]) -> dict[Key, Tensor]:
        """Some hidden tensors, on the CPU. The call ends with the last of them."""
        found: dict[Key, Tensor] = {}

        def keep(node: Node, tensor: Tensor) -> bool:
            if node.key in keys:
                found[node.key] = tensor.to("cpu", copy=True)
            return len(found) == len(keys)

        if keys:
            self.trace(inputs, fingerprints=False, observe=keep)
        return found

    def edited(self, inputs: Inputs, edits: Mapping[Key, Edit]) -> tuple[Outputs, set[Key]]:
        """The outputs with some hidden tensors replaced, and which of them were."""
        trace = new_trace(self.baseline, edits={**self.pinned, **edits})
        return self.baseline.call(inputs, "an experiment", trace.watch), trace.edited & edits.keys()


def new_trace(baseline: Baseline, g: Element | None = None, **options: Any) -> Trace:
    weights = baseline.runner.weights
    baseline.runner.prepare(baseline.setting)
    reorders = g is not None and bool(g.permutations or baseline.inputs.images)
    return Trace(weights.names, weights.storages, g, reorders, **options)


def within_memory(nodes: Collection[Node]) -> list[Node]:
    """As many of the nodes, in their order, as can be kept."""
    sizes = np.cumsum([node.fingerprint.count * np.float64().nbytes for node in nodes])
    return [node for node, size in zip(nodes, sizes, strict=True) if size <= KEPT_BYTES]


def replaced_by(value: Tensor) -> Edit:
    return lambda result, operand: value


def bypassed(result: Tensor, operand: Tensor | None) -> Tensor | None:
    return operand
