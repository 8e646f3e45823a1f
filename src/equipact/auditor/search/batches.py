"""Moving some graphs of a batch and holding the others still, which shows a leak between them.

A model that respects one element for all graphs, and this, respects an element for each.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.tensors import as_tensor
from equipact.auditor.tracing.locate import locate
from equipact.auditor.verdicts.baseline import Baseline
from equipact.auditor.verdicts.findings import PLAIN_FAILURE
from equipact.groups import Probe
from equipact.laws import Law


def batched_axis(inputs: Inputs) -> str | None:
    """The axis that a `batch` input divides into several graphs."""
    axes = (leaf.law.traits.graphs_along for leaf in inputs.arrays)
    return next((a for a in axes if a and len(np.unique(inputs.graphs_along(a))) > 1), None)


def every_other_graph(inputs: Inputs, rng: np.random.Generator | None = None) -> Inputs | None:
    """None unless every input that the group moves is tied to the batched axis."""
    if (axis := batched_axis(inputs)) is None:
        return None
    graphs = inputs.graphs_along(axis)
    odd = np.unique(graphs)[1::2]
    moving = {axis: torch.from_numpy(np.isin(graphs, odd))}
    for leaf in (leaf for leaf in inputs.arrays if leaf.law.traits.index_into == axis):
        if (along := leaf.law.traits.index_along) and along != axis:
            moving[along] = torch.from_numpy(np.isin(inputs.graphs_along(along), odd))
        ends = as_tensor(leaf.value).long().numpy()
        if len(ends) == 2 and np.ptp(graphs.take(ends, mode="clip"), axis=0).any():
            return None  # the given edges join graphs on purpose
    partly = replace(inputs, moving=moving)
    return partly if all(_is_tied(leaf.law, partly) for leaf in inputs.arrays) else None


def obstacle(baseline: Baseline) -> str | None:
    """Why the graphs of this batch cannot be moved apart, if they cannot."""
    if _is_training(baseline):
        return "in training mode, batch norm mixes them on purpose"
    if (partly := every_other_graph(baseline.inputs)) is None:
        return "a moved input is not tied to the batched axis, or an edge joins two graphs"
    loose = [name for name, output in baseline.base.items() if not _is_tied(output.law, partly)]
    return f"{', '.join(loose)} is not tied to the batched axis" if loose else None


def every_other_entry(baseline: Baseline) -> Inputs | None:
    """The same for a first axis named `_`, where every moved input and output has it."""
    inputs, group = baseline.inputs, baseline.group
    leaves = [*inputs.arrays, *(output.leaf for output in baseline.base.values())]
    moved = [leaf for leaf in leaves if leaf.law.is_moved(group)]
    lengths = {leaf.shape[0] if leaf.law.axes[:1] == ("_",) else 0 for leaf in moved}
    if len(lengths) != 1 or min(lengths) < 2 or _is_training(baseline):
        return None
    return replace(inputs, moving={"_": torch.arange(min(lengths)) % 2 == 1})


def describe_mixing(baseline: Baseline, partly: Inputs, probes: Sequence[Probe]) -> str | None:
    """An axis named `_` may be time as well as a batch, so mixing along it is no failure.

    The last probe combines the others.
    """
    baseline = copy.copy(baseline)
    baseline.inputs = partly

    def mixed_by(probe: Probe) -> list[str]:
        errors = baseline.trial(probe.element).errors
        return [name for name, error in errors.items() if error.defect > PLAIN_FAILURE]

    if not (mixed := mixed_by(probes[-1])):
        return None
    single = next((p for p in reversed(probes[:-1]) if mixed[0] in mixed_by(p)), probes[-1])
    roots = locate(baseline, single.element, mixed[0]).roots
    where = f", first in `{path}`" if roots and (path := roots[0].node.place.module) else ""
    return (
        f"Whether the first axis is a batch. Moving some of its entries alone breaks {mixed[0]}"
        f"{where}: if they are separate samples, they leak into each other."
    )


def _is_tied(law: Law, partly: Inputs) -> bool:
    named = [axis for axis in law.axes if axis in (partly.moving or ())]
    return len(named) == 1 or not law.is_moved(partly.contract.group)


def _is_training(baseline: Baseline) -> bool:
    """Modules behind a plain function keep their own mode, which matters for batch norm alone."""
    norms = (m for m in baseline.runner.weights.names if hasattr(m, "running_mean"))
    return baseline.runner.training or any(module.training for module in norms)
