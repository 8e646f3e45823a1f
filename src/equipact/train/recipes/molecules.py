"""What the recipes that learn a label of structures share: the model, the loss and the output."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from equipact.data import Structure
from equipact.data.elements import elements_of
from equipact.data.paths import Sources
from equipact.data.predictions import Row
from equipact.data.units import Assumed, conversion
from equipact.data.voigt import to_voigt
from equipact.errors import InputError
from equipact.train.configs.molecules import MoleculeConfig
from equipact.train.configs.networks import MAX_FULL_GRAPH
from equipact.train.datasets import GraphSet, with_neighbor_lists
from equipact.train.metrics import Means
from equipact.train.recipe import Batch, Data, Dataset, Metrics
from equipact.train.recipes.property_model import PropertyModel, fit_normalisation
from equipact.train.recipes.structures import StructureRecipe
from equipact.utils.notices import Notices
from equipact.utils.progress import track

SHAPES = {
    **{"scalar": (), "vector": (3,), "voigt": (6,), "tensor(2)": (3, 3)},
    **{"pseudoscalar": (), "pseudovector": (3,)},
}


def shape_of(law: str) -> tuple[int, ...]:
    return SHAPES[law] if law in SHAPES else (int(law.partition("*")[0]),)


MoleculeConfigT = TypeVar("MoleculeConfigT", bound=MoleculeConfig)


class MoleculeRecipe(StructureRecipe[MoleculeConfigT]):
    """What `property` and `qm9` share. They differ in how they read, label and split."""

    monitor = "mae"
    model_defaults: ClassVar = {
        "tfn": {"features": 16, "layers": 3},
        "many_body": {"features": 32, "layers": 2, "radial": 12, "lr": 0.012, "clip": 5},
    }

    @cached_property
    def notices(self) -> Notices:
        return Notices()

    @property
    def unit(self) -> str:
        return str(self.metadata["units"].get("mae", ""))

    def stated_unit(self, structure: Structure) -> str:
        return structure.unit_of(self.metadata["target"])

    def label_of(self, structure: Structure) -> np.ndarray:
        """Return the target in the run's unit."""
        target = self.metadata["target"]
        label, stated = structure.label(target), self.stated_unit(structure)
        if not stated or isinstance(stated, Assumed):
            if unit := stated or self.unit:
                text = f"no unit of {target} is stated, so {unit} is assumed."
                self.notices.add(structure.path, text)
        elif not self.unit:
            self.notices.add(structure.path, f"{target} is in {stated}, and the run has no unit.")
        if not (stated and self.unit):
            return label
        if (factor := conversion(stated, self.unit)) is None:
            raise InputError(
                f"{structure.source} gives {target} in {stated}, which cannot be converted to "
                f"the run's unit, {self.unit}."
            )
        if factor != 1:
            self.notices.add(structure.path, f"{target} is converted from {stated} to {self.unit}.")
        return np.asarray(label * factor)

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
            sum_divisor=config.sum_divisor,
            cutoff=config.cutoff or None,
            radial=config.radial or None,
            **({"gate": config.gate} if config.model == "egnn" else {}),
            **({"max_order": config.max_order} if config.model in ("tfn", "many_body") else {}),
        )
        return PropertyModel(network, facts)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the mean length of the scaled error: L1 for a scalar, and isotropic otherwise."""
        error = (model(**self.inputs(batch)) - batch["label"]).reshape(len(batch["label"]), -1)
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
            error = model(**self.inputs(batch)) - batch["label"]
            means.add(mae=error.abs(), rmse=error.square())
        metrics = means.result()
        return {**metrics, "rmse": metrics["rmse"] ** 0.5}

    def read_dataset(self, path: Sources) -> Dataset:
        return self.labelled_set(self.read_other(path))

    def labelled_set(self, structures: Iterable[Structure]) -> GraphSet:
        graphs = list(map(self._labelled, track(structures, "Preparing frames")))
        return with_neighbor_lists(graphs, self.config.cutoff)

    def rows(self, model: nn.Module, batch: Batch, frames: Sequence[Structure]) -> Iterator[Row]:
        target, owners = self.metadata["target"], batch["batch"].cpu().numpy()
        values = model(**self.audit_example(batch)).cpu().numpy()
        unit = {f"{target}_unit": self.unit} if self.unit else {}
        for i, frame in enumerate(frames):
            if self.metadata["pool"] == "none":
                yield frame, unit, {target: values[owners == i]}
            else:
                yield frame, {target: np.asarray(values[i]), **unit}, {}

    def geometry(self, structure: Structure) -> Batch:
        if structure.pbc.any() and not self.config.cutoff:
            raise InputError(f"{structure.source} is periodic, which needs a --cutoff above 0.")
        if len(structure.z) > MAX_FULL_GRAPH and not self.config.cutoff:
            raise InputError(
                f"{structure.source} has {len(structure.z):,} atoms. Joining all pairs is limited "
                f"to {MAX_FULL_GRAPH:,}, so it needs a --cutoff above 0."
            )
        return super().geometry(structure)

    def _labelled(self, structure: Structure) -> Batch:
        facts = self.metadata
        label = self.label_of(structure)
        shape = (len(structure.z) if facts["pool"] == "none" else 1, *facts["shape"])
        if facts["law"] == "voigt" and label.size == 9 * shape[0]:
            label = to_voigt(label.reshape(-1, 3, 3))
        if label.size != np.prod(shape):
            raise InputError(
                f"{structure.source}: label {facts['target']!r} has shape {label.shape}, but the "
                f"law {facts['law']} needs {np.prod(shape)} number(s) here."
            )
        return {**self.geometry(structure), "label": torch.from_numpy(label.reshape(shape))}
