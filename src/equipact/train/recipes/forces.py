"""Learn an interatomic potential from energies, forces and stress."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.contracts.potential_presets import potential_md
from equipact.data import Structure, read_structures
from equipact.data.elements import composition, elements_of, symbols_of
from equipact.data.legacy import read_legacy
from equipact.data.paths import Sources, paths_of
from equipact.data.potential_labels import LABELS, PotentialLabels, label_like
from equipact.data.predictions import Row
from equipact.data.units import Assumed, quantity_of, size_of, unit_in_name
from equipact.errors import InputError
from equipact.nn import periodic_graph
from equipact.train.configs.forces import ForcesConfig, finetuning_defaults, sized_defaults
from equipact.train.datasets import GraphSet, with_neighbor_lists
from equipact.train.metrics import Means
from equipact.train.recipe import Batch, Data, Dataset, Metrics
from equipact.train.recipes.forces_finetuning import Parent
from equipact.train.recipes.forces_model import ForceField
from equipact.train.recipes.forces_priors import (
    Extremes,
    describe_core,
    describe_isolated,
    fit_offsets,
    reference_energies,
)
from equipact.train.recipes.structures import INPUTS, StructureRecipe
from equipact.train.splits import split_structures
from equipact.utils.notices import notify, without_repeats
from equipact.utils.progress import track
from equipact.utils.seeding import seeded

SUSPECT_FORCE = 12.0  # eV/Å. Thermal motion gives 1 or 2, and the same in kcal/mol/Å about 25.
METRIC_UNITS = {
    **{"energy_mae": "eV", "energy_mae_per_atom": "eV/atom"},
    **{"force_mae": "eV/Å", "force_rmse": "eV/Å", "stress_mae": "eV/Å³"},
}
LONGEST_BOND = 6.0  # Å. Caesium's nearest neighbours are at 5.3, and reference boxes are larger.
_FRAMES_SIZED = 300


class Forces(StructureRecipe[ForcesConfig]):
    config_type = ForcesConfig
    monitor = "error"

    @classmethod
    def defaults(cls, settings: Mapping[str, Any]) -> Mapping[str, Any]:
        """Size the batch and the run by the number of edges in a frame."""
        given = {key: value for key, value in settings.items() if key not in ("epochs", "steps")}
        config = ForcesConfig.from_layers(given)
        if not all(path.exists() for path in paths_of(config.data)):
            return {}
        first = itertools.islice(read_structures(config.data), _FRAMES_SIZED)
        frames = list(map(config.own_labels().in_angstrom, first))
        edges = max(_graph_size(frames, config)[1], 1.0)
        kept = Parent.open(config.finetune).settings() if config.finetune else {}
        batch_size = config.batch_size if "batch_size" in given else 0
        usual = sized_defaults(kept.get("model", config.model), edges, batch_size)
        if not config.finetune:
            return usual
        count = config.samples or (len(frames) if len(frames) < _FRAMES_SIZED else math.inf)
        return usual | kept | finetuning_defaults(usual, count)

    @classmethod
    def prepare(cls, config: ForcesConfig) -> Data:
        labels = config.own_labels()
        parent = Parent.open(config.finetune) if config.finetune else None
        if parent:
            parent.check(config)
        stored, lone = _apart_from_lone_atoms(cls.read_own(config.data, config), config, labels)
        frames, given = _converted(stored, config, labels), None
        if config.test:
            given = _without_lone_atoms(cls.read_own(config.test, config), config, labels)
            given = _converted(given, config, labels)
        splits = split_structures(frames, config, given)
        atoms, edges = _graph_size(splits[0], config)
        if not edges:
            raise InputError(
                f"No two atoms of {config.data} are within the cutoff of {config.cutoff} Å. "
                "Check --length-unit and --cutoff."
            )
        metadata: dict[str, Any] = {
            "elements": elements_of(splits[0]),
            "periodic": any(frame.pbc.any() for frame in frames),
            "neighbours": edges / atoms,
            "units": METRIC_UNITS,
        }
        if parent:
            metadata["elements"] = sorted({*metadata["elements"], *parent.facts["elements"]})
            metadata["periodic"] = metadata["periodic"] or parent.facts["periodic"]
            metadata["neighbours"] = parent.facts["neighbours"]
        recipe = cls(config, metadata)
        train, validation, test = (recipe._dataset(split) for split in splits)
        _check_stress_was_found(config, train, stored[0])
        references = reference_energies(lone, config, labels)
        scale = _calibrate(recipe, metadata, splits[0], train, references, parent)
        unit = labels.unit(stored[0], "energy")
        is_guess = config.force_unit == "auto" and isinstance(unit, Assumed) and unit == "eV"
        if config.force_weight and scale > SUSPECT_FORCE and is_guess:
            notify(
                f"{config.data}: the forces have a root mean square of {scale:.3g}, which is very "
                "large for eV/Å. If the file is in kcal/mol or kJ/mol, say so with --energy-unit."
            )
        return Data(train, validation or None, test or None, metadata)

    def build_model(self) -> ForceField:
        config = self.config
        options: dict[str, dict[str, Any]] = {
            "tfn": {"max_order": config.max_order},
            "many_body": {"max_order": config.max_order},
            "egnn": {"update_coordinates": True},
        }
        neighbours = self.metadata["neighbours"]
        # The many-body network's envelope gives distant neighbors little weight.
        divisor = (
            max(neighbours / 12, 3.0)
            if config.model == "many_body"
            else max(neighbours, 1.0) ** 0.5
        )
        network = config.network(
            outputs={"label": "scalar[atom]"},
            species=len(self.metadata["elements"]),
            cutoff=config.cutoff,
            radial=config.radial or None,
            sum_divisor=divisor,
            **options.get(config.model, {}),
        )
        return ForceField(network, self.metadata)

    def initialise(self, model: nn.Module) -> None:
        if self.config.finetune:
            assert isinstance(model, ForceField)
            Parent.open(self.config.finetune).copy_weights(model)

    def physical_audit(self, model: nn.Module, dataset: Dataset) -> tuple[Contract, Any] | None:
        """`potential-md`, on the smallest of the first frames that have the most elements."""
        assert isinstance(model, ForceField)
        own = model.contract
        if model.core is None or not own.group.has("translation"):
            return None
        frames = [dataset.batch(np.array([n])) for n in range(min(len(dataset), _FRAMES_SIZED))]
        frame = min(frames, key=lambda f: (-len(f["z"].unique()), len(f["z"])))
        contract = Contract(
            own.group, inputs=own.inputs, outputs=own.outputs, claims=potential_md().claims
        )
        return contract, {key: frame[key] for key in INPUTS if key != "batch"}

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

    def read_dataset(self, path: Sources) -> Dataset:
        labels = self.config.labels()
        frames = list(track(self.read_other(path), "Reading frames"))
        frames = _without_lone_atoms(frames, self.config.with_reader(legacy=False), labels)
        return self._dataset(_converted(frames, self.config, labels))

    @cached_property
    def prediction_units(self) -> dict[str, str]:
        """A run of release 0.1 on MD17's layout keeps predicting in that file's unit."""
        config = self.config
        if config.legacy_reader and config.energy_unit == "auto" and self.own_files():
            with without_repeats(shown=False), suppress(InputError):
                unit = config.own_labels().unit(next(read_legacy(self.own_files())), "energy")
                config = config.model_copy(update={"energy_unit": str(unit)})
        return config.prediction_units()

    def read_inputs(self, sources: Sources) -> Iterator[Structure]:
        """Yield frames in Å, with their own labels in the units of the predictions."""
        labels, units = self.config.labels(), self.prediction_units
        shown = [units[label] for label in LABELS if label != "stress" or self.metadata["periodic"]]
        notify(f"Predictions are in {', '.join(shown)}, as are the file's own labels beside them.")
        has_npz = any(path.suffix.lower() == ".npz" for path in paths_of(sources))
        was_by_file = self.config.legacy_reader and self.config.energy_unit == "auto"
        if was_by_file and has_npz == (units["energy"] == "eV"):
            notify("An earlier release predicted for MD17 files in their unit, and else in eV.")
        for frame in self.read_other(sources):
            info, arrays, assumed = dict(frame.info), dict(frame.arrays), {}
            named = labels.named(frame)
            for key, label in (label_like(frame) | named).items():
                if unit_in_name(key):
                    continue
                assumed[label] = unit = labels.unit(frame, label, key)
                values = info if key in info else arrays
                values[key] = values[key] * (size_of(unit) / size_of(units[label]))
            labels.describe_assumptions(frame, assumed)
            others = {k: u for k, u in frame.units.items() if k not in named and not quantity_of(k)}
            others["length"] = units["length"]
            yield replace(labels.in_angstrom(frame), info=info, arrays=arrays, units=others)

    def rows(self, model: nn.Module, batch: Batch, frames: Sequence[Structure]) -> Iterator[Row]:
        units = self.prediction_units
        results = model(**batch, stress=self.metadata["periodic"])
        values = {k: v.cpu().double().numpy() / size_of(units[k]) for k, v in results.items()}
        stated = {f"{label}_unit": units[label] for label in LABELS if label in values}
        forces, owners = values.pop("forces"), batch["batch"].cpu().numpy()
        for i, frame in enumerate(frames):
            per_frame = {label: np.asarray(value[i]) for label, value in values.items()}
            yield frame, per_frame | stated, {"forces": forces[owners == i]}

    def units_now_and_then(self, new: Structure, old: Structure) -> dict[str, tuple[str, str]]:
        now, then = self.config.labels(), self.config.own_labels()
        keys = {"length": "", **then.keys(old)}
        return {
            label: (now.unit(new, label, key), then.unit(old, label, key))
            for label, key in keys.items()
            if not isinstance(now.unit(new, label, key), Assumed)
        }

    def misreading(self) -> str | None:
        if (units := super().misreading()) or not self.own_files():
            return units
        now, then = self.config.labels(), self.config.own_labels()
        wanted = _wanted(self.config)
        with without_repeats(shown=False), suppress(InputError):
            for frame in itertools.islice(read_structures(self.own_files()), _FRAMES_SIZED):
                if frame.pbc.any() and _is_lone_atom(now.in_angstrom(frame), self.config):
                    return f"it learnt the isolated atom of {frame.source} as a crystal."
                right, used = (list(labels.keys(frame, wanted).values()) for labels in (now, then))
                if right != used:
                    return f"it learnt {', '.join(used)} of {frame.path}, not {', '.join(right)}."
        return None

    def _errors(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """Prediction minus label, and zero where a frame lacks the label."""
        stress = bool(batch["stress"].isfinite().any())
        results = model(**self.inputs(batch), stress=stress)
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
        for frame in track(frames, "Preparing frames", len(frames)):
            # NaN marks a label that is not used.
            labels = {
                "energy": np.array([frame.info.get("energy", np.nan)]),
                "forces": frame.arrays.get("forces", np.full(frame.pos.shape, np.nan)),
                "stress": frame.info.get("stress", np.full((3, 3), np.nan))[None],
            }
            graphs.append(self.geometry(frame) | {k: torch.tensor(v) for k, v in labels.items()})
        return with_neighbor_lists(graphs, self.config.cutoff)


def _wanted(config: ForcesConfig) -> list[str]:
    weights = (config.energy_weight, config.force_weight, config.stress_weight)
    return [label for label, weight in zip(LABELS, weights, strict=True) if weight]


def _converted(
    frames: list[Structure], config: ForcesConfig, labels: PotentialLabels
) -> list[Structure]:
    wanted = _wanted(config)
    needed = [label for label in wanted if label != "stress"]
    return [
        labels.convert(f, wanted, needed) for f in track(frames, "Converting labels", len(frames))
    ]


def _apart_from_lone_atoms(
    frames: list[Structure], config: ForcesConfig, labels: PotentialLabels
) -> tuple[list[Structure], list[Structure]]:
    """The frames to learn from, and the isolated atoms, which are energy references."""
    kept: list[Structure] = []
    lone: list[Structure] = []
    for frame in frames:
        as_crystal = frame.pbc.any() and config.legacy_reader
        is_lone = not as_crystal and _is_lone_atom(labels.in_angstrom(frame), config)
        (lone if is_lone else kept).append(frame)
    if not kept:
        raise InputError(f"{frames[0].path} holds only isolated atoms, which have no forces.")
    return kept, lone


def _without_lone_atoms(
    frames: list[Structure], config: ForcesConfig, labels: PotentialLabels
) -> list[Structure]:
    kept, lone = _apart_from_lone_atoms(frames, config, labels)
    if lone:
        notify(f"{lone[0].path}: {len(lone)} isolated atom(s) were left out of the errors.")
    return kept


def _is_lone_atom(frame: Structure, config: ForcesConfig) -> bool:
    """Tell an atom in a large box from a crystal's primitive cell."""
    if len(frame.z) > 1:
        return False
    kinds = [str(value) for key, value in frame.info.items() if key.casefold() == "config_type"]
    if any("isolated" in kind.casefold() for kind in kinds) or not frame.pbc.any():
        return True
    reach = max(config.cutoff, LONGEST_BOND)
    return not _graph_size([frame], config.model_copy(update={"cutoff": reach}))[1]


def _graph_size(frames: Sequence[Structure], config: ForcesConfig) -> tuple[float, float]:
    """The mean numbers of atoms and of edges, over a sample of the frames."""
    sizes = []
    for frame in frames[:: len(frames) // 50 + 1]:
        pos, cell = torch.tensor(frame.pos), torch.tensor(frame.cell)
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


def _calibrate(
    recipe: Forces,
    metadata: dict[str, Any],
    frames: Sequence[Structure],
    train: GraphSet,
    references: dict[int, float],
    parent: Parent | None,
) -> float:
    """Add offsets, scale, core and isolated atoms to the metadata. Return the RMS force."""
    config, elements = recipe.config, metadata["elements"]
    counts = composition(frames, elements)
    energies = np.nan_to_num([graph["energy"].item() for graph in train.graphs])
    offsets = fit_offsets(counts, energies, np.array([references.get(z, np.nan) for z in elements]))
    spread = (energies - counts @ offsets) / counts.sum(1)
    if config.force_weight:
        spread = torch.cat([graph["forces"] for graph in train.graphs]).numpy()
    size = float(np.sqrt(np.square(spread).mean()))
    scale = [max(size, 1e-3)]
    extremes = Extremes.of(train, elements, config.cutoff)
    if parent:
        extremes = extremes.joined(parent.extremes(elements, config.cutoff))
    if config.repulsion:
        metadata["core"] = describe_core(extremes, elements, config.cutoff)
    if parent:
        # The new data may come from another method, whose energies have another zero.
        scale = parent.facts["normalisation"]["scale"]
        metadata["normalisation"] = {"offsets": [[0.0]] * len(elements), "scale": scale}
        with seeded(config.seed):
            chosen, missing = parent.unexplained(recipe.build_model().to(recipe.dtype), train)
        offsets = np.nan_to_num(parent.offsets(elements))
        if config.energy_weight:
            offsets = parent.refit_offsets(elements, counts[chosen], missing, references)
        references = parent.references(elements, offsets) | references
    metadata["normalisation"] = {"offsets": offsets[:, None].tolist(), "scale": scale}
    if config.repulsion or references:
        metadata["isolated"] = describe_isolated(
            metadata, references, extremes.fewest, config.cutoff
        )
    unknown = [z for z in elements if z not in references]
    if "isolated" in metadata and config.energy_weight and unknown:
        notify(
            f"No isolated {', '.join(symbols_of(unknown))} is given, so atomization energies will "
            "be arbitrary. To fix them, add frames of one atom or give --reference-energies."
        )
    return size
