"""A short, seeded training run, for comparing variants of one model."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from equipact.datacheck.cost.task import Task, Tensors, mean_over
from equipact.errors import InputError
from equipact.groups.element import Array

_VALIDATIONS = 4
_HELD_OUT = (0.1, 0.2)  # The shares for validation and for testing.

Augment = Callable[[Tensors, Tensors], tuple[Tensors, Tensors]]


@dataclass(frozen=True)
class Split:
    train: Array
    validation: Array
    test: Array

    @classmethod
    def draw(cls, groups: Array, rng: np.random.Generator) -> "Split":
        """Split by group, so that no molecule or trajectory lies on both sides."""
        names = rng.permutation(np.unique(groups))
        cuts = np.cumsum([max(1, round(share * len(names))) for share in _HELD_OUT])
        validation, test, train = (
            np.flatnonzero(np.isin(groups, p)) for p in np.split(names, cuts)
        )
        return cls(train, validation, test)


@dataclass(frozen=True)
class Fitting:
    """Adam with a cosine schedule. The weights that are best on validation data are kept."""

    task: Task
    steps: int
    batch_size: int
    lr: float

    def fit(
        self, model: nn.Module, split: Split, seed: int, augment: Augment | None = None
    ) -> None:
        parameters = list(model.parameters())
        optimizer = torch.optim.Adam(parameters, self.lr)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        checks = {self.steps * part // _VALIDATIONS for part in range(1, _VALIDATIONS + 1)}
        best: tuple[float, dict[str, torch.Tensor]] = (np.inf, {})
        batches = self._endless(split.train, np.random.default_rng(seed))
        for step, batch in enumerate(itertools.islice(batches, self.steps), start=1):
            inputs, labels = batch if augment is None else augment(*batch)
            optimizer.zero_grad()
            with torch.enable_grad():
                torch.autograd.backward(self.task.loss(model.train()(*inputs), labels))
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            schedule.step()
            if step in checks and (error := self.error(model, split.validation)) <= best[0]:
                best = (error, copy.deepcopy(model.state_dict()))
        if not best[1]:
            raise InputError("Training gave NaN or infinity. Lower lr, or check the model.")
        model.load_state_dict(best[1])

    @torch.no_grad()
    def error(self, model: nn.Module, rows: Array) -> float:
        batches = list(self.task.batches(rows))
        errors = [self.task.error(model.eval()(*inputs), labels) for inputs, labels in batches]
        return float(mean_over(batches, errors))

    def _endless(self, rows: Array, rng: np.random.Generator) -> Iterator[tuple[Tensors, Tensors]]:
        while True:
            epoch = list(self.task.batches(rng.permutation(rows), self.batch_size))
            yield from (epoch[at] for at in rng.permutation(len(epoch)))
