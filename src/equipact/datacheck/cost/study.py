"""What enforcing a symmetry costs or gains, measured by training."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from equipact.contracts import Contract
from equipact.datacheck.check import check_data
from equipact.datacheck.cost.comparison import CostReport, summarise
from equipact.datacheck.cost.fitting import Augment, Fitting, Split
from equipact.datacheck.cost.networks import SmallNetwork
from equipact.datacheck.cost.sweep import MIXES, sampler_of, sweep
from equipact.datacheck.cost.task import Task, Tensors, UsersModel
from equipact.datacheck.report.results import DataReport
from equipact.datacheck.samples.dataset import Samples
from equipact.datacheck.samples.selection import read_groups
from equipact.errors import InputError, users_code
from equipact.groups import Element, parse_group
from equipact.symmetrize import Relaxed
from equipact.symmetrize.relaxed import average
from equipact.utils.seeding import restoring_generators, seeded

_MIN_GROUPS = 5  # With fewer, a fifth for testing is less than one group.
_POSES_IN_A_BATCH = 8


def symmetry_cost(
    contract: Contract,
    inputs: Any,
    targets: Any,
    model: Callable[[], nn.Module] | None = None,
    *,
    check: DataReport | None = None,
    groups: Any = None,
    seeds: int = 3,
    steps: int = 400,
    batch_size: int = 64,
    lr: float = 5e-3,
    max_samples: int = 5000,
    seed: int = 0,
    progress: Callable[[str], Any] | None = None,
) -> CostReport:
    """Train one model free, augmented, symmetrised and relaxed, and recommend what to do.

    The data and `groups` are as for `check_data`, which runs first unless you give its report as
    `check`. If it found that only a subgroup holds, that is trained too. `model()` returns a new
    module that maps a batch of inputs to targets, or to scores for classes; by default it is a
    small one. Under each of the `seeds`, all variants share their split, first weights and batches.
    `progress` is told the name of each variant before it is trained.

    >>> x = np.random.default_rng(0).normal(size=(200, 2))
    >>> report = symmetry_cost(Contract("C(4)", "vector", "vector"), x, x * [2, 1], steps=9)
    >>> report.recommendation, report.subgroup
    ('use subgroup', 'C(2)')
    """
    if seeds < 2 or steps < 1 or batch_size < 1 or not lr > 0:
        raise InputError(
            "Intervals need at least 2 seeds, and steps, batch_size and lr must be positive; "
            f"got {seeds}, {steps}, {batch_size} and {lr}."
        )
    if isinstance(model, nn.Module):
        raise InputError("Each seed needs new weights. Pass a function that builds the model.")
    everything = Samples.read(contract, inputs, targets)
    sampler_of(everything)
    rng = np.random.default_rng(seed)
    rows = np.sort(rng.permutation(len(everything))[: max(0, max_samples)])
    numbers = read_groups(groups, len(everything))
    units = rows if numbers is None else numbers[rows]
    if (count := len(np.unique(units))) < _MIN_GROUPS:
        raise InputError(
            f"Too few samples or groups to hold some out: got {count}, need {_MIN_GROUPS}."
        )
    check = check or check_data(contract, inputs, targets, groups=groups, seed=seed)
    study = _Study(everything.take(rows), model, check.subgroup, steps, batch_size, lr)
    errors: dict[str, list[float]] = {name: [] for name in study.variants}
    sweeps, weights = [], []
    for run in rng.integers(2**31, size=seeds).tolist():
        split = Split.draw(units, rng)
        for name in study.variants:
            if progress is not None:
                progress(name)
            trained = study.train(name, split, run)
            errors[name].append(study.fitting.error(trained, split.test))
            if name == "free":
                sweeps.append(sweep(trained, study.fitting.task, split.test, MIXES, rng))
            if isinstance(trained, Relaxed):
                weights.append(trained.weight.item())
    setting = (
        f"{'A small default model' if model is None else 'Your model'} was trained for {steps:,} "
        f"steps of {batch_size}, on {len(split.train):,} of {len(everything):,} samples."
    )
    return summarise(check, errors, sweeps, weights, study.fitting.task.measure, setting)


class _Study:
    def __init__(
        self,
        samples: Samples,
        factory: Callable[[], nn.Module] | None,
        subgroup: str | None,
        steps: int,
        batch_size: int,
        lr: float,
    ) -> None:
        self.factory = factory
        with restoring_generators():
            like = next(self._users_model().parameters()) if factory else torch.empty(0).float()
        task = Task(samples, like)
        self.fitting = Fitting(task, steps, batch_size, lr)
        whole = task.contract(samples.group)
        self.variants: dict[str, Callable[[nn.Module], nn.Module]] = {
            "free": lambda model: model,
            "augmented": lambda model: model,
            "symmetrised": lambda model: average(model, whole),
            "relaxed": lambda model: Relaxed(model, whole),
        }
        if subgroup is not None and (smaller := task.contract(parse_group(subgroup))).group.dim:
            self.variants["subgroup"] = lambda model: average(model, smaller)

    def train(self, name: str, split: Split, seed: int) -> nn.Module:
        task = self.fitting.task
        with seeded(seed, task.device):
            base = (
                UsersModel(self._users_model(), task)
                if self.factory
                else SmallNetwork(task).float()
            )
            model = self.variants[name](base)
            augment = self._augmentation(seed) if name == "augmented" else None
            self.fitting.fit(model, split, seed, augment)
        return model.eval()

    def _users_model(self) -> nn.Module:
        assert self.factory is not None
        with users_code("The function that builds the model"):
            model = self.factory()
        if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
            raise InputError(
                f"model() must return a module with weights, got {type(model).__name__}."
            )
        return model

    def _augmentation(self, seed: int) -> Augment:
        task, rng = self.fitting.task, np.random.default_rng(seed)
        contract, sampler = task.contract(task.samples.group), sampler_of(task.samples)

        def augment(inputs: Tensors, labels: Tensors) -> tuple[Tensors, Tensors]:
            parts = torch.arange(len(labels[0])).chunk(_POSES_IN_A_BATCH)
            moved = []
            for rows, matrix in zip(parts, sampler.draw(len(parts), rng), strict=True):
                g, (x, y) = Element(matrix), (tuple(t[rows] for t in s) for s in (inputs, labels))
                moved.append((*contract.act_on_inputs(g, x), *contract.act_on_outputs(g, y)))
            joined = tuple(map(torch.cat, zip(*moved, strict=True)))
            return joined[: len(inputs)], joined[len(inputs) :]

        return augment
