"""Learn an interatomic potential from energies, forces and stress."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from equipact.data import Structure, read_structures
from equipact.data.elements import composition, elements_of
from equipact.data.predictions import Row
from equipact.errors import InputError
from equipact.nn import periodic_graph
from equipact.train.datasets import GraphSet
from equipact.train.metrics import Means
from equipact.train.recipe import Batch, Data, Dataset, Metrics
from equipact.train.recipes.forces_config import PRESETS, ForcesConfig, sized_defaults
from equipact.train.recipes.forces_labels import UNITS, Units, read_labels
from equipact.train.recipes.forces_model import ForceField
from equipact.train.recipes.property_model import fit_normalisation
from equipact.train.recipes.structures import INPUTS, StructureRecipe
from equipact.train.splits import split_structures

SUSPECT_FORCE = 12.0  # eV/Å. Thermal motion gives 1 or 2, and the same in kcal/mol/Å about 25.
METRIC_UNITS = {
    **{"energy_mae": "eV", "energy_mae_per_atom": "eV/atom"},
    **{"force_mae": "eV/Å", "force_rmse": "eV/Å", "stress_mae": "eV/Å³"},
}
_log = logging.getLogger(__name__)


class Forces(StructureRecipe[ForcesConfig]):
    """Learn an interatomic potential from your own energies, forces and stress."""

    config_type = ForcesConfig
    monitor = "error"
    presets: ClassVar = PRESETS

    @classmethod
    def defaults(cls, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """Size the batch and the run by the number of edges in a frame."""
        given = {key: value for key, value in settings.items() if key not in ("epochs", "steps")}
        config = ForcesConfig.from_layers(given)
        if not config.data.exists():
            return {}
        frames = list(itertools.islice(read_structures(config.data), 300))
        edges = max(_graph_size(frames, config)[1], 1.0)
        return sized_defaults(
            config.model, edges, config.batch_size if "batch_size" in given else 0
        )

    @classmethod
    def prepare(cls, config: ForcesConfig) -> Data:
        frames = _frames(config.data)
        splits = split_structures(frames, config, _frames(config.test) if config.test else None)
        atoms, edges = _graph_size(splits[0], config)
        if not edges:
            raise InputError(
                f"No two atoms of {config.data} are within the cutoff of {config.cutoff} Å. "
                "Check --length-unit and --cutoff."
            )
        metadata = {
            "elements": elements_of(splits[0]),
            "periodic": any(frame.pbc.any() for frame in frames),
            "neighbours": edges / atoms,
            "units": METRIC_UNITS,
        }
        recipe = cls(config, metadata)
        train, validation, test = (recipe._dataset(split) for split in splits)
        _check_stress_was_found(config, train, frames[0])
        metadata["normalisation"] = _normalisation(splits[0], train, config)
        return Data(train, validation or None, test or None, metadata)

    def build_model(self) -> nn.Module:
        config = self.config
        options: dict[str, dict[str, Any]] = {
            "tfn": {"max_order": config.max_order},
            "egnn": {"update_coordinates": True},
        }
        network = config.network(
            outputs={"label": "scalar"},
            species=len(self.metadata["elements"]),
            cutoff=config.cutoff,
            radial=config.radial or None,
            sum_divisor=max(self.metadata["neighbours"], 1.0) ** 0.5,
            **options.get(config.model, {}),
        )
        return ForceField(network, self.metadata)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the mean over frames of the errors' weighted norms, which no rotation changes."""
        return self._weighted(self._errors(model, batch), batch).mean()

    def measure(self, model: nn.Module, batches: Iterable[Batch]) -> Metrics:
        means = Means()
        for batch in batches:
            errors = self._errors(model, batch)
            if self.config.force_weight:
                means.add(force_mae=errors["forces"].abs(), force_rmse=errors["forces"].square())
            if self.config.energy_weight:
                energy = errors["energy"].abs()
                means.add(energy_mae=energy, energy_mae_per_atom=energy / batch["batch"].bincount())
            if "stress" in errors:
                rows, columns = torch.triu_indices(3, 3)
                labelled = batch["stress"][:, 0, 0].isfinite()
                means.add(stress_mae=errors["stress"][labelled][:, rows, columns].abs())
            means.add(error=self._weighted(errors, batch))
        return {k: v**0.5 if k == "force_rmse" else v for k, v in means.result().items()}

    def read_dataset(self, path: Path) -> Dataset:
        return self._dataset(_frames(path))

    def length_unit(self) -> float:
        return float(UNITS[self.config.length_unit])

    def rows(self, model: nn.Module, batch: Batch, frames: Sequence[Structure]) -> Iterator[Row]:
        """Predict in the units of the input, so that its own labels can be compared."""
        results = model(**batch, stress=self.metadata["periodic"])
        values = {name: value.cpu().double().numpy() for name, value in results.items()}
        forces, owners = values.pop("forces"), batch["batch"].cpu().numpy()
        for i, frame in enumerate(frames):
            units = Units.of(frame, self.config)
            per_frame = {k: np.asarray(v[i] / getattr(units, k)) for k, v in values.items()}
            yield frame, per_frame, {"forces": forces[owners == i] / units.forces}

    def _errors(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """Prediction minus label, and zero where a frame lacks the label."""
        stress = bool(batch["stress"].isfinite().any())
        results = model(**{key: batch[key] for key in INPUTS}, stress=stress)
        return {
            name: (value - batch[name].nan_to_num()) * batch[name].isfinite()
            for name, value in results.items()
        }

    def _weighted(self, errors: Mapping[str, Tensor], batch: Batch) -> Tensor:
        config = self.config
        total = config.energy_weight * errors["energy"].abs()
        lengths = config.force_weight * errors["forces"].norm(dim=1)
        total = total.index_add(0, batch["batch"], lengths) / batch["batch"].bincount()
        if "stress" in errors:
            total = total + config.stress_weight * errors["stress"].flatten(1).norm(dim=1)
        return total

    def _dataset(self, frames: Sequence[Structure]) -> GraphSet:
        graphs = []
        for frame in frames:
            labels = read_labels(frame, self.config)
            graphs.append(self.geometry(frame) | {k: torch.tensor(v) for k, v in labels.items()})
        return GraphSet(graphs)


def _frames(path: Path) -> list[Structure]:
    """Read a file without the lone atoms that other programs want as energy references."""
    frames = list(read_structures(path))
    kept = [frame for frame in frames if len(frame.z) > 1 or frame.pbc.any()]
    if not kept:
        raise InputError(f"{path} holds only isolated atoms, which have no forces to learn.")
    if len(kept) < len(frames):
        _log.warning(
            f"{path}: {len(frames) - len(kept)} isolated atom(s) were left out. Each element's "
            "offset is fitted to the other frames, so a lone atom's energy is not learnt."
        )
    return kept


def _graph_size(frames: Sequence[Structure], config: ForcesConfig) -> tuple[float, float]:
    """The mean numbers of atoms and of edges, over a sample of the frames."""
    sizes, length = [], UNITS[config.length_unit]
    for frame in frames[:: len(frames) // 50 + 1]:
        pos, cell = torch.tensor(frame.pos * length), torch.tensor(frame.cell * length)
        edges, _ = periodic_graph(pos, cell, cutoff=config.cutoff, pbc=torch.tensor(frame.pbc))
        sizes.append((len(pos), edges.shape[1]))
    atoms, edge_count = np.mean(sizes, axis=0).tolist()
    return atoms, edge_count


def _check_stress_was_found(config: ForcesConfig, train: GraphSet, first: Structure) -> None:
    key = config.stress_key or config.virial_key
    if key and config.stress_weight and all(g["stress"].isnan().all() for g in train.graphs):
        raise InputError(
            f"No periodic training frame of {config.data} has the label {key!r}. "
            f"{first.source}: {first.describe_labels()}"
        )


def _normalisation(
    frames: Sequence[Structure], train: GraphSet, config: ForcesConfig
) -> dict[str, Any]:
    """Fit each element's offset in float64, and scale the network to the size of the forces."""
    elements = elements_of(frames)
    energies = np.nan_to_num([graph["energy"].item() for graph in train.graphs])
    offsets = np.ravel(fit_normalisation(frames, energies, elements, "scalar", "sum")["offsets"])
    spread = (energies - composition(frames, elements) @ offsets) / [len(f.z) for f in frames]
    if config.force_weight:
        spread = torch.cat([graph["forces"] for graph in train.graphs]).numpy()
    scale = float(np.sqrt(np.square(spread).mean()))
    stated = {config.energy_unit, config.force_unit} != {"auto"} or frames[0].units
    if config.force_weight and scale > SUSPECT_FORCE and not stated:
        _log.warning(
            f"{config.data}: the forces have a root mean square of {scale:.3g}, which is very "
            "large for eV/Å. If the file is in kcal/mol or kJ/mol, say so with --energy-unit."
        )
    return {"offsets": offsets[:, None].tolist(), "scale": [max(scale, 1e-3)]}
