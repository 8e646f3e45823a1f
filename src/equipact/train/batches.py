"""Which samples each step sees. The order follows from the seed, so a resumed run repeats it."""

import math
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch.utils import data as torch_data

from equipact.train.config import Config
from equipact.train.recipe import Batch, Dataset
from equipact.utils.progress import track

MOST_DEFAULT_VALIDATIONS = 100


@dataclass(frozen=True)
class Plan:
    """The length of a run, and the steps at which it validates."""

    samples: int
    batch_size: int
    steps_per_epoch: int
    steps: int
    validations: int
    seed: int

    @classmethod
    def of(cls, config: Config, samples: int, *, drop_last: bool) -> Self:
        batch_size = min(config.batch_size, samples)
        per_epoch = samples // batch_size if drop_last else math.ceil(samples / batch_size)
        steps = config.steps or (config.epochs or 1) * per_epoch
        epochs = math.ceil(steps / per_epoch)
        validations = config.validations or min(epochs, MOST_DEFAULT_VALIDATIONS)
        return cls(samples, batch_size, per_epoch, steps, validations, config.seed)

    def validates_after(self, step: int) -> bool:
        """Say whether to validate once `step` steps are done. The last step always does."""
        return step * self.validations // self.steps > (step - 1) * self.validations // self.steps

    def indices(self, first_step: int) -> Iterator[np.ndarray]:
        """Yield the samples of every remaining step, over all processes."""
        for step in range(first_step, self.steps):
            epoch, position = divmod(step, self.steps_per_epoch)
            if position == 0 or step == first_step:
                order = np.random.default_rng([self.seed, epoch]).permutation(self.samples)
            yield order[position * self.batch_size : (position + 1) * self.batch_size]


@dataclass(frozen=True)
class _Shards(torch_data.Dataset[tuple[Batch, float]]):
    """Maps a step's samples to this process's part of them, and that part's share of the step."""

    dataset: Dataset
    rank: int
    processes: int

    def __getitem__(self, indices: np.ndarray) -> tuple[Batch, float]:
        part = np.array_split(indices, self.processes)[self.rank]
        # A process with no samples must still join the backward pass: it does so with weight 0.
        return self.dataset.batch(part if len(part) else indices[:1]), len(part) / len(indices)


def training_batches(
    dataset: Dataset, steps: Iterator[np.ndarray], rank: int, processes: int, workers: int
) -> Iterator[tuple[Batch, float]]:
    shards = _Shards(dataset, rank, processes)
    if not workers:
        return map(shards.__getitem__, steps)
    return iter(
        torch_data.DataLoader(
            shards, None, sampler=steps, num_workers=workers, worker_init_fn=_leave_signals
        )
    )


def _leave_signals(_worker: int) -> None:
    """Ctrl-C reaches the workers too, which must go on until the checkpoint is written."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def device_of(model: torch.nn.Module) -> torch.device:
    return next(model.parameters()).device


def to_device(batch: Batch, device: torch.device, config: Config) -> Batch:
    widen = config.precision == "64"
    return {
        key: (value.double() if widen and value.is_floating_point() else value).to(device)
        for key, value in batch.items()
    }


@dataclass(frozen=True)
class InOrder:
    """A held-out data set as batches on a device, which can be read any number of times."""

    dataset: Dataset
    config: Config
    device: torch.device
    doing: str | None = None
    """What to report progress as, if at all."""

    @property
    def starts(self) -> range:
        """The number of each batch's first sample."""
        return range(0, len(self.dataset), self.config.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        size, count = self.config.batch_size, len(self.dataset)
        parts = (np.arange(start, min(start + size, count)) for start in self.starts)
        for indices in track(parts, self.doing, count, len) if self.doing else parts:
            yield to_device(self.dataset.batch(indices), self.device, self.config)
