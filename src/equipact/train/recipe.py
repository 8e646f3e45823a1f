"""What a task gives to the training loop: data, a model, a loss and metrics."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from equipact.data.paths import Sources
from equipact.errors import InputError
from equipact.train.config import Config

if TYPE_CHECKING:
    from equipact.contracts import Contract

Batch = dict[str, Tensor]
Metrics = dict[str, float]
ConfigT = TypeVar("ConfigT", bound=Config)


class Dataset(Protocol):
    """Samples that are fetched a batch at a time, from memory or from disk."""

    def __len__(self) -> int: ...

    def batch(self, indices: np.ndarray) -> Batch:
        """Return these samples, collated, on the CPU. It must draw no random numbers."""
        ...


@dataclass(frozen=True)
class Data:
    """The splits of a task, and what was learnt from the training split.

    `metadata` is plain JSON (normalisation, units, elements, class names). It is stored with the
    run, and with the config it must suffice to rebuild the model.
    """

    train: Dataset
    validation: Dataset | None = None
    test: Dataset | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


class Recipe(ABC, Generic[ConfigT]):
    """One trainable task."""

    config_type: type[ConfigT]
    model_defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """For each `model` that needs them, defaults in place of the config's own."""
    monitor: ClassVar[str]
    """The validation metric that picks the best weights."""
    higher_is_better: ClassVar[bool] = False
    drop_last: ClassVar[bool] = False
    """Skip each epoch's short last batch, for losses and norms that depend on the batch size."""

    def __init__(self, config: ConfigT, metadata: Mapping[str, Any]) -> None:
        self.config = config
        self.metadata = metadata
        self.dtype = torch.float64 if config.precision == "64" else torch.float32

    @classmethod
    def defaults(cls, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return defaults that depend on the user's own settings, such as on the chosen model."""
        usual = cls.config_type.model_fields.get("model")
        return cls.model_defaults.get(settings.get("model", usual and usual.default), {})

    @classmethod
    def extras(cls, settings: Mapping[str, Any]) -> tuple[str, ...]:
        """Return the extras that these settings need, beside `train`."""
        return ()

    @classmethod
    @abstractmethod
    def prepare(cls, config: ConfigT) -> Data:
        """Read and split the data. The same config must give the same result."""

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Return the untrained model, as `eq.load` will hand it to users: in physical units."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> Tensor | dict[str, Tensor]:
        """Return the mean loss over samples, or a dict with it under "loss" and terms to log.

        It runs under autocast. Torch's generators are seeded from the seed, step and rank, so
        augmentation, noise and dropout resume exactly.
        """

    @abstractmethod
    def measure(self, model: nn.Module, batches: Iterable[Batch]) -> Metrics:
        """Return metrics over held-out batches. It runs in eval mode, without autocast or grad."""

    def initialise(self, model: nn.Module) -> None:
        """Give a new model the weights that training starts from, which loading has no need of."""

    def picture(self, model: nn.Module, dataset: Dataset) -> bytes | None:
        """Return a PNG of the model's results on a few samples, to keep with the run."""
        return None

    def calibrate(self, model: nn.Module, batches: Iterable[Batch]) -> None:
        """Update a model's buffers from a few training batches, before it is validated and kept."""

    def misreading(self) -> str | None:
        """For a run with `legacy_reader`: how it misread its training files, if they remain."""
        return None

    def contract(self, model: nn.Module) -> "Contract | None":
        """Return the contract that is stored with the run and audited."""
        return getattr(model, "contract", None)

    def audit_example(self, batch: Batch) -> Any:
        """Return the model's arguments for a small batch, or None if there is nothing to audit."""
        return None

    def physical_audit(self, model: nn.Module, dataset: Dataset) -> "tuple[Contract, Any] | None":
        """Return a contract with the model's physical claims, and an example to audit them on."""
        return None

    def read_dataset(self, path: Sources) -> Dataset:
        """Read a user's labelled file for `equipact evaluate`."""
        raise InputError("This recipe evaluates only on its own test split: leave out --data.")

    def evaluate(self, model: nn.Module, batches: Iterable[Batch]) -> Metrics:
        """Return the test metrics, which may cost more than `measure`. `batches` can be re-read."""
        return self.measure(model, batches)

    def predict(self, model: nn.Module, source: Sources, out: Path) -> int:
        """Write predictions for `source` to `out`, as its suffix says, and return their number."""
        raise InputError("This recipe has no predictions to write. Use eq.load to call its model.")

    def predict_files(self, model: nn.Module, source: Sources, out: Path, overwrite: bool) -> int:
        """Replaces `predict` where the config has `predicts_files`. `out` may be a folder."""
        raise NotImplementedError
