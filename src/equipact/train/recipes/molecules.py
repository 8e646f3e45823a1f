"""What the recipes that learn a label of structures share: the model, the loss and the output."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn

from equipact.data import Structure, read_structures
from equipact.data.elements import check_elements, elements_of
from equipact.data.predictions import Row, write_predictions
from equipact.errors import InputError
from equipact.train.batches import device_of, to_device
from equipact.train.config import Optimizer
from equipact.train.datasets import GraphSet, join_graphs
from equipact.train.metrics import Means
from equipact.train.recipe import Batch, Data, Dataset, Metrics, Recipe
from equipact.train.recipes.networks import MAX_FULL_GRAPH, NetworkConfig
from equipact.train.recipes.property_model import PropertyModel, fit_normalisation

SHAPES = {
    **{"scalar": (), "vector": (3,), "voigt": (6,), "tensor(2)": (3, 3)},
    **{"pseudoscalar": (), "pseudovector": (3,)},
}
PAPER = {
    **{"features": 128, "layers": 7, "cutoff": 0, "radial": 0, "pool": "mlp", "degree": 1},
    **{"optimizer": "adam", "lr": 1e-3, "weight_decay": 1e-16, "warmup": 0, "clip": 0},
    **{"batch_size": 96, "epochs": 1000, "validations": 1000, "model": "egnn", "gate": True},
}
_INPUTS = ("pos", "z", "batch", "cell", "pbc")


def shape_of(law: str) -> tuple[int, ...]:
    return SHAPES[law] if law in SHAPES else (int(law.partition("*")[0]),)


class MoleculeConfig(NetworkConfig):
    model: Literal["egnn", "schnet", "tfn", "gnn"] = "schnet"
    """The graph network. Radial Field has no features, so it cannot tell elements apart."""
    cutoff: NonNegativeFloat = 5.0
    """Neighbour radius, in the file's unit of length; 0 joins all atoms of a molecule."""
    radial: NonNegativeInt = 32
    """Radial basis functions; 0 gives EGNN the paper's bare d², and others their own default."""
    degree: PositiveFloat = 3.0
    """What summed messages are divided by."""
    gate: bool = False
    """Gate EGNN's messages."""
    pool: Literal["auto", "sum", "mean", "attention", "mlp"] = "auto"
    """How atoms make up a frame's label. auto: sum if the label grows with size, else attention."""
    optimizer: Optimizer = "soap"
    lr: PositiveFloat = 5e-3


MoleculeConfigT = TypeVar("MoleculeConfigT", bound=MoleculeConfig)


class MoleculeRecipe(Recipe[MoleculeConfigT]):
    """What `property` and `qm9` share. They differ in how they read, label and split."""

    monitor = "mae"

    @classmethod
    def defaults(cls, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"features": 16, "layers": 3} if settings.get("model") == "tfn" else {}

    @classmethod
    def label_of(cls, structure: Structure, target: str) -> np.ndarray:
        return structure.label(target)

    @classmethod
    def assemble(
        cls, config: MoleculeConfigT, splits: Sequence[list[Structure]], facts: dict[str, Any]
    ) -> Data:
        """Fit the normalisation to the first split. `facts` has target, law, pool and units."""
        train, law = splits[0], facts["law"]
        metadata = {**facts, "shape": shape_of(law), "elements": elements_of(train)}
        recipe = cls(config, metadata)
        sets = [recipe.labelled_set(split) for split in splits]
        labels = torch.cat([graph["label"] for graph in sets[0].graphs]).numpy()
        pools = ("attention", "sum") if facts["pool"] == "auto" else (facts["pool"],)
        fits = {p: fit_normalisation(train, labels, metadata["elements"], law, p) for p in pools}
        # A tie means that the offsets say nothing, as for a vector. Most such labels add up.
        metadata["pool"] = min(
            pools, key=lambda p: sum(fits[p]["scale"]) * (0.99 if p == "sum" else 1)
        )
        metadata["normalisation"] = fits[metadata["pool"]]
        return Data(sets[0], sets[1] or None, sets[2] or None, metadata)

    def build_model(self) -> nn.Module:
        config, facts = self.config, self.metadata
        per_atom = facts["pool"] == "none"
        network = config.network(
            outputs={"label": f"({facts['law']})[atom]" if per_atom else facts["law"]},
            pool="sum" if per_atom else facts["pool"],
            species=len(facts["elements"]),
            degree=config.degree,
            cutoff=config.cutoff or None,
            radial=config.radial or None,
            **({"gate": config.gate} if config.model == "egnn" else {}),
        )
        return PropertyModel(network, facts)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the mean length of the scaled error: L1 for a scalar, and isotropic otherwise."""
        error = (model(**self.audit_example(batch)) - batch["label"]).reshape(
            len(batch["label"]), -1
        )
        if self.metadata["law"] == "voigt":
            error = torch.cat([error, error[:, 3:]], dim=1)  # Each shear stands for two entries.
            scale = model.get_buffer("scale")[0]
        else:
            scale = model.get_buffer("scale")
        lengths: Tensor = (error / scale).norm(dim=1)
        if self.metadata["pool"] != "none":
            return lengths.mean()
        atoms = batch["batch"].bincount()
        return (lengths / atoms[batch["batch"]]).sum() / len(atoms)

    def measure(self, model: nn.Module, batches: Iterable[Batch]) -> Metrics:
        means = Means()
        for batch in batches:
            error = model(**self.audit_example(batch)) - batch["label"]
            means.add(mae=error.abs(), rmse=error.square())
        metrics = means.result()
        return {**metrics, "rmse": metrics["rmse"] ** 0.5}

    def audit_example(self, batch: Batch) -> Any:
        return {key: batch[key] for key in (_INPUTS if batch["pbc"].any() else _INPUTS[:3])}

    def read_dataset(self, path: Path) -> Dataset:
        return self.labelled_set(read_structures(path))

    def labelled_set(self, structures: Iterable[Structure]) -> GraphSet:
        return GraphSet([self._labelled(structure) for structure in structures])

    def predict(self, model: nn.Module, source: Path, out: Path) -> int:
        return write_predictions(out, self._predictions(model, read_structures(source)))

    def _predictions(self, model: nn.Module, structures: Iterator[Structure]) -> Iterator[Row]:
        target = self.metadata["target"]
        while chunk := list(itertools.islice(structures, self.config.batch_size)):
            batch = join_graphs([self._geometry(structure) for structure in chunk])
            batch = to_device(batch, device_of(model), self.config)
            values = model(**self.audit_example(batch)).cpu().numpy()
            for i, structure in enumerate(chunk):
                if self.metadata["pool"] == "none":
                    yield structure, {}, {target: values[batch["batch"].cpu().numpy() == i]}
                else:
                    yield structure, {target: np.asarray(values[i])}, {}

    def _geometry(self, structure: Structure) -> Batch:
        check_elements(structure, self.metadata["elements"])
        if structure.pbc.any() and not self.config.cutoff:
            raise InputError(f"{structure.source} is periodic, which needs a --cutoff above 0.")
        if len(structure.z) > MAX_FULL_GRAPH and not self.config.cutoff:
            raise InputError(
                f"{structure.source} has {len(structure.z):,} atoms. Joining all pairs is limited "
                f"to {MAX_FULL_GRAPH:,}, so it needs a --cutoff above 0."
            )
        dtype = np.float64 if self.config.precision == "64" else np.float32
        return {
            "z": torch.from_numpy(structure.z),
            "pos": torch.from_numpy(structure.pos.astype(dtype)),
            "cell": torch.from_numpy(structure.cell[None].astype(dtype)),
            "pbc": torch.from_numpy(structure.pbc[None]),
        }

    def _labelled(self, structure: Structure) -> Batch:
        facts = self.metadata
        label = self.label_of(structure, facts["target"])
        shape = (len(structure.z) if facts["pool"] == "none" else 1, *facts["shape"])
        if facts["law"] == "voigt" and label.size == 9 * shape[0]:
            label = label.reshape(-1, 9)[:, [0, 4, 8, 5, 2, 1]]
        if label.size != np.prod(shape):
            raise InputError(
                f"{structure.source}: label {facts['target']!r} has shape {label.shape}, but the "
                f"law {facts['law']} needs {np.prod(shape)} number(s) here."
            )
        return {**self._geometry(structure), "label": torch.from_numpy(label.reshape(shape))}
