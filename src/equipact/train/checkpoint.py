"""Everything that training changes, and the one file that holds it."""

import copy
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from equipact.errors import InputError
from equipact.train.config import Config
from equipact.train.optimizers import build_optimizer
from equipact.train.tensor_files import read_tensors, write_tensors

LogRow = dict[str, float]
_REMEDY = "Restore it from a copy, or start again with --overwrite. The best weights are intact."


@dataclass
class TrainingProgress:
    """The counters and history of a run. `sums` totals the loss terms since the last validation."""

    step: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    sums: LogRow = field(default_factory=dict)
    history: list[LogRow] = field(default_factory=list)
    best: LogRow = field(default_factory=dict)
    scaler: dict[str, Any] = field(default_factory=dict)


class TrainingState:
    """The model, its moving average, the optimizer, the best weights and the progress."""

    def __init__(self, model: nn.Module, config: Config) -> None:
        self.model = model
        self.decay = config.ema
        self.average = copy.deepcopy(model) if config.ema else model
        self.optimizer = build_optimizer(model, config)
        self.best_weights: dict[str, Tensor] = {}
        self.progress = TrainingProgress()

    @torch.no_grad()
    def update_average(self) -> None:
        if not self.decay:
            return
        # A short memory at first, so that the untrained weights are soon forgotten.
        decay = min(self.decay, self.progress.step / (self.progress.step + 9))
        for average, value in zip(self.average.parameters(), self.model.parameters(), strict=True):
            average.lerp_(value, 1 - decay)
        for average_buffer, buffer in zip(
            self.average.buffers(), self.model.buffers(), strict=True
        ):
            average_buffer.copy_(buffer)

    def keep_as_best(self, row: LogRow) -> None:
        self.progress.best = row
        weights = self.average.state_dict()
        self.best_weights = {name: value.to("cpu", copy=True) for name, value in weights.items()}

    def is_finite(self) -> bool:
        return all(parameter.isfinite().all() for parameter in self.model.parameters())

    def save(self, path: Path) -> None:
        parts = {
            "model": self.model.state_dict(),
            "average": self.average.state_dict() if self.decay else {},
            "best": self.best_weights,
            **{
                f"optimiser.{i}": slots for i, slots in self.optimizer.state_dict()["state"].items()
            },
        }
        tensors = {f"{part}/{k}": v for part, values in parts.items() for k, v in values.items()}
        write_tensors(path, tensors, asdict(self.progress))

    def restore(self, path: Path) -> None:
        tensors, record = read_tensors(path, _REMEDY)
        parts: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in tensors.items():
            part, _, name = key.partition("/")
            parts[part][name] = value
        try:
            self.model.load_state_dict(parts.pop("model", {}))
            if self.decay:
                self.average.load_state_dict(parts.pop("average", {}))
        except RuntimeError as error:
            raise InputError(f"{path} is not this run's checkpoint. {_REMEDY}") from error
        self.best_weights = parts.pop("best", {})
        slots = {int(part.removeprefix("optimiser.")): values for part, values in parts.items()}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": slots})
        # Fused Adam pairs a weight with its moments by memory order, and the file keeps no strides.
        for weight, state in self.optimizer.state.items():
            for name, value in state.items():
                if weight.ndim and value.shape == weight.shape:
                    state[name] = torch.empty_like(weight).copy_(value)
        self.progress = TrainingProgress(**record)
