"""Error and defect of a model as it is mixed with its average over the group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from equipact.contracts import Contract
from equipact.datacheck.cost.task import Model, Task, Tensors, UsersModel, mean_over
from equipact.datacheck.samples.dataset import Samples
from equipact.errors import ContractError, InputError
from equipact.groups import Element, HaarSampler
from equipact.groups.element import Array
from equipact.symmetrize.relaxed import average

MIXES = (0.0, 0.25, 0.5, 0.75, 1.0)
_MAX_ELEMENTS = 8  # Each costs a pass of the averaged model, so larger groups are sampled.
_DRAWS = 3


@dataclass(frozen=True)
class SweepPoint:
    """`error` is the mean of `|f(x) - y|²`, and `defect` that of `|f(g·x) - g·f(x)|²` for the
    worst element g tried."""

    mix: float
    error: float
    defect: float


def mixing_sweep(
    model: Callable[..., Any],
    contract: Contract,
    inputs: Any,
    targets: Any,
    mixes: Sequence[float] = MIXES,
    *,
    seed: int = 0,
) -> tuple[SweepPoint, ...]:
    """Measure `(1 - L) · model + L · average(model)` for each L in `mixes`.

    The data are as for `check_data`, and `model` maps a batch of inputs to targets. For classes it
    gives scores, and the error is the error rate. A module runs in the mode that it is in.

    >>> x = torch.eye(2)
    >>> stretch = lambda v: v * torch.tensor([2.0, 1.0])
    >>> mixing_sweep(stretch, Contract("C(4)", "vector", "vector"), x, stretch(x), [0.5])
    (SweepPoint(mix=0.5, error=0.0625, defect=0.25),)
    """
    if not len(mixes) or not all(0 <= mix <= 1 for mix in mixes):
        raise InputError(f"mixes must be numbers from 0 to 1, got {mixes!r}.")
    samples = Samples.read(contract, inputs, targets)
    is_double = any(column.values[0].dtype == np.float64 for column in samples.inputs)
    like = torch.empty(0, dtype=torch.float64 if is_double else torch.float32)
    if isinstance(model, torch.nn.Module):
        like = next(model.parameters(), like)
    task, rng = Task(samples, like), np.random.default_rng(seed)
    return sweep(UsersModel(model, task), task, np.arange(len(samples)), mixes, rng)


@torch.no_grad()
def sweep(
    model: Model, task: Task, rows: Array, mixes: Sequence[float], rng: np.random.Generator
) -> tuple[SweepPoint, ...]:
    contract = task.contract(task.samples.group)
    strict, elements = average(model, contract), _elements(task.samples, rng)

    def mixed(inputs: Tensors) -> list[Tensors]:
        pairs = list(zip(model(*inputs), strict(*inputs), strict=True))
        return [tuple(torch.lerp(free, mean, float(mix)) for free, mean in pairs) for mix in mixes]

    batches, errors, defects = list(task.batches(rows)), [], []
    for inputs, labels in batches:
        outputs = mixed(inputs)
        errors.append([task.error(output, labels) for output in outputs])
        defects.append(
            [
                [
                    task.defect(moved, contract.act_on_outputs(g, output))
                    for moved, output in zip(
                        mixed(contract.act_on_inputs(g, inputs)), outputs, strict=True
                    )
                ]
                for g in elements
            ]
        )
    table = zip(mixes, mean_over(batches, errors), mean_over(batches, defects).max(0), strict=True)
    return tuple(SweepPoint(*map(float, row)) for row in table)


def sampler_of(samples: Samples) -> HaarSampler:
    if (sampler := samples.sampler) is None or not (
        sampler.has_rotations or sampler.mirror is not None
    ):
        raise ContractError(
            f"This needs rotations or reflections to average over, and {samples.group} has none "
            "that can be drawn uniformly and that keep these inputs' shape."
        )
    return sampler


def _elements(samples: Samples, rng: np.random.Generator) -> list[Element]:
    sampler = sampler_of(samples)
    if sampler.listed is not None and len(sampler.listed) <= _MAX_ELEMENTS:
        return [Element(matrix) for matrix in sampler.listed[1:]]
    return [Element(matrix) for matrix in sampler.draw(_DRAWS, rng)]
