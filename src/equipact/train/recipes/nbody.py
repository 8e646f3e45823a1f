"""Predict where charged particles will be: the N-body experiment of arXiv 2102.09844."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.data.overlap import check_apart, fingerprint
from equipact.data.particles import read_particles
from equipact.data.paths import Sources, paths_of
from equipact.data.predictions import columns, write_table
from equipact.dynamics import NBody
from equipact.errors import InputError
from equipact.models import Dense
from equipact.train.batches import InOrder, device_of
from equipact.train.configs.graphs import NBodyConfig
from equipact.train.configs.networks import MAX_FULL_GRAPH
from equipact.train.datasets import Subset, TensorSet
from equipact.train.metrics import Means
from equipact.train.recipe import Batch, Data, Dataset, Metrics, Recipe
from equipact.train.splits import TEST, TRAIN, VALIDATION, split

SIMULATORS = {"published": NBody.published(), "clean": NBody()}
SIMULATED, HELD_OUT = 3000, 2000


class ParticleModel(nn.Module):
    """`(x, v, charge) -> (later x, later v)`, or the later x alone if velocities were not learnt.

    `x` and `v` are (systems, particles, dim) and `charge` is (systems, particles).
    """

    def __init__(self, config: NBodyConfig, dim: int, *, velocities: bool) -> None:
        super().__init__()
        self.relative = config.edge_inputs == "relative"
        outputs = {"x": "point[atom]", **({"v": "vector[atom]"} if velocities else {})}
        self.network = Dense(
            config.network(
                outputs=outputs,
                dim=dim,
                species=0,
                edge_features=6 if self.relative else 2,
                velocities=True,
            )
        )
        self.contract = Contract(
            self.network.contract.group,
            inputs={"x": "point[_, atom]", "v": "vector[_, atom]", "charge": "scalar[_, atom]"},
            outputs=("point[_, atom]", "vector[_, atom]") if velocities else "point[_, atom]",
        )

    def forward(self, x: Tensor, v: Tensor, charge: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        if x.ndim != 3 or v.shape != x.shape or charge.shape != x.shape[:2]:
            raise InputError(
                "x and v need shape (systems, particles, dim) and charge (systems, particles), "
                f"got {tuple(x.shape)}, {tuple(v.shape)} and {tuple(charge.shape)}."
            )
        edge_attr = self._edge_inputs(x, v, charge.to(x.dtype))
        later: dict[str, Tensor] = self.network(x, vel=v, edge_attr=edge_attr)
        return (later["x"], later["v"]) if "v" in later else later["x"]

    def _edge_inputs(self, x: Tensor, v: Tensor, charge: Tensor) -> Tensor:
        """Return invariants of each pair, (systems, particles, particles, inputs)."""
        r, u = x[:, :, None] - x[:, None], v[:, :, None] - v[:, None]
        product, squared = charge[:, :, None] * charge[:, None], r.square().sum(-1)
        if not self.relative:
            return torch.stack([product, squared], dim=-1)
        coulomb, coasted = product / (squared + 0.1), product / ((r + u / 2).square().sum(-1) + 0.1)
        motion = [squared, (r * u).sum(-1), u.square().sum(-1)]
        return torch.stack([product, coulomb, coasted, *map(torch.asinh, motion)], dim=-1)


class NBodyRecipe(Recipe[NBodyConfig]):
    config_type = NBodyConfig
    monitor = "mse"
    model_defaults: ClassVar = {
        "tfn": {"features": 16, "layers": 3},
        "many_body": {"features": 16, "layers": 2},
    }

    @classmethod
    def prepare(cls, config: NBodyConfig) -> Data:
        if config.data is None:
            simulator: NBody | None = SIMULATORS[config.simulator]
            arrays = _simulate(config)
        else:
            arrays = read_particles(config.data, MAX_FULL_GRAPH, labelled=True)
            simulator = _simulator_of(arrays, config.horizon)
            if simulator and config.velocity_weight and "y_velocity" not in arrays:
                state = arrays["x"], arrays["v"], arrays["charge"]
                arrays["y_velocity"] = simulator.advance(*state, config.horizon)[1]
        parts = split(arrays.get("split", np.full(len(arrays["x"]), TRAIN)), config)
        metadata = {
            "dim": arrays["x"].shape[-1],
            "particles": arrays["x"].shape[1],
            "velocities": bool(config.velocity_weight) and "y_velocity" in arrays,
            "simulator": asdict(simulator) if simulator else None,
        }
        recipe = cls(config, metadata)
        systems = recipe._as_dataset(arrays)
        train, validation, test = (Subset(systems, part) for part in parts)
        given = recipe._read(config.test, labelled=True) if config.test else None
        if given:
            used = systems.batch(np.concatenate(parts[:TEST]))["x"]
            learnt, held = (map(fingerprint, x.numpy()) for x in (used, given.tensors["x"]))
            names = [f"System {number + 1} of {config.test}" for number in range(len(given))]
            check_apart(learnt, held, names, refuse=not config.legacy_reader)
        return Data(train, validation or None, given or test or None, metadata)

    def build_model(self) -> nn.Module:
        facts = self.metadata
        return ParticleModel(self.config, facts["dim"], velocities=facts["velocities"])

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        later, weights = self._later(model, batch), {"y_velocity": self.config.velocity_weight}
        total = batch["x"].new_zeros(())
        for key, value in later.items():
            # Huber's loss on the error's length: per component it would not be isotropic.
            squared, knee = (value - batch[key]).square().sum(-1), self.config.huber
            loss = 2 * knee * ((squared + knee**2).sqrt() - knee) if knee else squared
            total = total + weights.get(key, 1) * loss.mean() / value.shape[-1]
        return total

    def measure(self, model: nn.Module, batches: Iterable[Batch]) -> Metrics:
        means, names = Means(), {"y": "mse", "y_velocity": "velocity_mse"}
        for batch in batches:
            later = self._later(model, batch)
            means.add(**{names[k]: (v - batch[k]).square() for k, v in later.items() if k in batch})
        return means.result()

    def audit_example(self, batch: Batch) -> Any:
        return {key: batch[key] for key in ("x", "v", "charge")}

    def read_dataset(self, path: Sources) -> Dataset:
        return self._read(path, labelled=True)

    def predict(self, model: nn.Module, source: Sources, out: Path) -> int:
        def records(done: int, batch: Batch) -> list[dict[str, Any]]:
            later = {k: v.cpu().numpy() for k, v in self._later(model, batch).items()}
            return [
                {"system": done + system + 1, "particle": particle + 1}
                | columns({key: value[system, particle] for key, value in later.items()})
                for system, particle in np.ndindex(*batch["charge"].shape)
            ]

        systems = self._read(source, labelled=False)
        batches = InOrder(systems, self.config, device_of(model), "Predicting")
        write_table(out, map(records, batches.starts, batches))
        return len(systems)

    def _later(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        later = model(**self.audit_example(batch))
        if isinstance(later, Tensor):
            return {"y": later}
        return dict(zip(("y", "y_velocity"), later, strict=True))

    def _read(self, path: Sources, *, labelled: bool) -> TensorSet:
        arrays = read_particles(path, MAX_FULL_GRAPH, labelled=labelled)
        if (dim := arrays["x"].shape[-1]) != self.metadata["dim"]:
            raise InputError(
                f"{paths_of(path)} has {dim} dimensions, and the model {self.metadata['dim']}."
            )
        return self._as_dataset(arrays)

    def _as_dataset(self, arrays: Mapping[str, np.ndarray]) -> TensorSet:
        return TensorSet(
            {key: torch.from_numpy(v.astype(float)).to(self.dtype) for key, v in arrays.items()}
        )


def _simulate(config: NBodyConfig) -> dict[str, np.ndarray]:
    samples = config.samples or SIMULATED
    held_out = min(samples, HELD_OUT)
    stated = np.repeat([TEST, VALIDATION, TRAIN], [held_out, held_out, samples])
    arrays = SIMULATORS[config.simulator].sample(
        len(stated), particles=config.particles, horizon=config.horizon, seed=config.split_seed
    )
    return {**arrays, "split": stated}


def _simulator_of(arrays: Mapping[str, np.ndarray], horizon: int) -> NBody | None:
    """Return the built-in simulator that reproduces a file's labels, if one does.

    It can then supply the later velocities, which the published set lacks and rollouts need.
    """
    x, v, charge, y = (arrays[key][:200] for key in ("x", "v", "charge", "y"))
    if x.shape[1:] != (5, 3):  # Only the paper's protocol, where the check takes a moment.
        return None
    for simulator in SIMULATORS.values():
        errors = np.abs(simulator.advance(x, v, charge, horizon)[0] - y).max(axis=(1, 2))
        if np.quantile(errors, 0.9) < 1e-4:  # Close encounters amplify the file's rounding.
            return simulator
    return None
