"""The settings of the `forces` recipe."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from equipact.data.paths import paths_of
from equipact.data.potential_labels import PotentialLabels
from equipact.data.units import KNOWN, Assumed, compose, unit_name
from equipact.errors import require
from equipact.train.config import Files, Optimizer, Schedule, Share
from equipact.train.configs.networks import STRUCTURE_SUFFIXES, NetworkConfig

PRESETS: dict[str, dict[str, Any]] = {
    "large": {
        **{"model": "tfn", "features": 128, "layers": 4},
        **{"lr": 3e-3, "steps": 300_000, "validations": 300},
    },
    "paper": {
        **{"model": "schnet", "features": 128, "layers": 6, "radial": 50, "cutoff": 10.0},
        **{"optimizer": "adam", "lr": 1e-3, "weight_decay": 0, "ema": 0.99},
        **{"batch_size": 32, "steps": 1_000_000, "validations": 1000},
    },
}
_EGNN_OR_GNN = {"features": 48, "layers": 3, "radial": 16, "lr": 8e-3}
_SCHNET = {"features": 64, "layers": 4, "radial": 24, "lr": 7e-3, "weight_decay": 0.03}
_TFN = {"features": 48, "radial": 16, "max_order": 2}
# Each model's own settings, and in edges: a batch, what else a step costs, and a whole default run.
_MODELS: dict[str, tuple[dict[str, Any], int, int, float]] = {
    "many_body": ({"weight_decay": 0.01}, 850, 2000, 30e6),
    "tfn": (_TFN, 600, 1000, 11e6),
    "egnn": (_EGNN_OR_GNN, 600, 1000, 11e6),
    "schnet": (_SCHNET, 1000, 1000, 14e6),
    "gnn": (_EGNN_OR_GNN, 600, 1000, 11e6),
}
_FINETUNING_LR, _FINETUNING_EPOCHS = 0.3, 300  # the first as a share of the usual rate
_REFERENCE = re.compile(r"""["']?([A-Za-z]+|[0-9]+)["']?\s*[=:]\s*([^\s,;{}]+)""")
_KEYS = ("energy_key", "force_key", "stress_key", "virial_key")
_UNITS = {
    "energy_unit": "energy",
    "length_unit": "length",
    "force_unit": "forces",
    "stress_unit": "stress",
}


class ForcesConfig(NetworkConfig):
    """Learn an interatomic potential from your own energies, forces and stress."""

    presets: ClassVar = PRESETS
    prediction_suffixes: ClassVar = STRUCTURE_SUFFIXES
    file_fields: ClassVar = (*_KEYS, *_UNITS)
    run_fields: ClassVar = ("finetune",)
    before_added: ClassVar = {"repulsion": False}
    _for_files: dict[str, Any] = PrivateAttr(default_factory=dict)

    data: Files
    """A file or folder of structures with energies and forces, and optionally stress."""
    validation_share: Share = 0.05
    energy_key: str | None = None
    """The label of each frame's total energy. By default energy or REF_energy."""
    force_key: str | None = None
    """The label of the forces. By default forces or force, with the energy's prefix if it can."""
    stress_key: str | None = None
    """The label of the stress, with ASE's sign. By default stress with the energy's prefix."""
    virial_key: str | None = None
    """The label of -stress × volume. By default virial or virials with the energy's prefix."""
    energy_unit: str = "auto"
    """eV, meV, kcal/mol, kJ/mol, hartree or rydberg. auto: as the file states, else eV, but
    kcal/mol in MD17's npz files."""
    length_unit: str = "auto"
    """angstrom, bohr, nm or pm. auto: as the file states, else angstrom."""
    force_unit: str = "auto"
    """Such as hartree/bohr. auto: as the file states, else the energy unit per length unit."""
    stress_unit: str = "auto"
    """Such as eV/angstrom^3, GPa or kbar. auto: as the file states, else energy per volume."""
    energy_weight: NonNegativeFloat = 2.0
    """Weight of the error of the energy per atom, in eV. At 0 the label is not read."""
    force_weight: NonNegativeFloat = 1.0
    """Weight of the length of the force error, in eV/Å. At 0 the label is not read."""
    stress_weight: NonNegativeFloat = 5.0
    """Weight of the norm of the stress error, in eV/Å³. At 0 the label is not read."""
    reference_energies: str = ""
    """Energies of isolated atoms in eV, as H=-13.57,O=-2035.57. Else from frames of one atom."""
    repulsion: bool = True
    """Add a repulsive core inside the closest distances of the data, and bind the atoms."""
    finetune: Path | None = None
    """A run to start from. Its network is kept, and the data may have new elements."""
    model: Literal["many_body", "tfn", "egnn", "schnet", "gnn"] = "many_body"
    """The graph network. Radial Field has no features to read an energy from."""
    features: PositiveInt = 32
    layers: PositiveInt = 2
    cutoff: PositiveFloat = 5.0
    """Neighbour radius in Å."""
    radial: NonNegativeInt = 12
    """Radial basis functions; 0 gives EGNN the paper's bare d², and others their own default."""
    max_order: PositiveInt = 3
    """The highest order l of spherical harmonics, for many_body and tfn."""
    steps: PositiveInt | None = 4000
    """Optimizer steps. Unless given, chosen from the data so that a run takes under ten minutes."""
    batch_size: PositiveInt = 8
    """Frames per step, over all processes together. Unless given, fewer for larger structures."""
    optimizer: Optimizer = "soap"
    lr: PositiveFloat = 1.2e-2
    schedule: Schedule = "linear"
    clip: NonNegativeFloat = 10.0
    validations: PositiveInt | None = 20

    @field_validator(*_UNITS)
    @classmethod
    def _spell_out(cls, unit: str, info: ValidationInfo) -> str:
        """Accept the usual short names, as in Ha/bohr and eV/Å^3."""
        quantity = _UNITS[str(info.field_name)]
        if not (name := "auto" if unit.casefold() == "auto" else unit_name(unit, quantity)):
            raise ValueError(f"give {KNOWN[quantity]}")
        return name

    @model_validator(mode="after")
    def _has_labels(self) -> Self:
        if not (self.energy_weight or self.force_weight):
            raise ValueError("energy_weight and force_weight are both 0. Make one positive.")
        if self.reference_energies and not self.energy_weight:
            raise ValueError(
                "reference_energies needs energies to learn: make energy_weight positive."
            )
        return self

    @field_validator("reference_energies")
    @classmethod
    def _readable(cls, text: str) -> str:
        _parse_references(text)
        return text

    def given_references(self) -> dict[int, float]:
        return _parse_references(self.reference_energies)

    def own_labels(self) -> PotentialLabels:
        """How the training and test files are read."""
        settings = self.model_dump(include={*_KEYS, *_UNITS})
        return PotentialLabels(
            **settings, by_prefix=not self.legacy_reader, legacy=self.legacy_reader
        )

    def labels(self) -> PotentialLabels:
        """How other files are read. The run's units count only where a file states none."""
        settings = self.model_dump(include=set() if "energy_key" in self._for_files else {*_KEYS})
        settings |= {name: Assumed(getattr(self, name)) for name in _UNITS}
        # A unit that was given for XYZ files says nothing of MD17's.
        from_npz = any(path.suffix.lower() == ".npz" for path in paths_of(self.data))
        settings |= self._for_files
        return PotentialLabels(**settings, over_convention=from_npz, legacy=self.legacy_reader)

    def prediction_units(self) -> dict[str, str]:
        """The units that were given for training, or else eV and Å, whichever file is predicted."""
        energy = "eV" if self.energy_unit == "auto" else self.energy_unit
        length = "angstrom" if self.length_unit == "auto" else self.length_unit
        given = {quantity: getattr(self, name) for name, quantity in _UNITS.items()}
        units = {q: compose(energy, length, q) if u == "auto" else u for q, u in given.items()}
        return {**units, "virial": energy}

    def for_other_files(self, given: Mapping[str, Any]) -> Self:
        """Keep the run's own units, in which it predicts, apart from those of the files."""
        copy = super().for_other_files(
            {k: v for k, v in given.items() if k not in self.file_fields}
        )
        copy._for_files = {k: v for k, v in given.items() if k in self.file_fields}
        return copy


def sized_defaults(model: str, edges: float, batch_size: int) -> dict[str, Any]:
    """A model's defaults for frames with this many edges. A batch size of 0 is chosen too."""
    settings, batch_edges, overhead, run_edges = _MODELS[model]
    batch_size = batch_size or min(max(round(batch_edges / edges), 1), 32)
    steps = run_edges / (overhead + batch_size * edges)
    return {**settings, "batch_size": batch_size, "steps": max(int(round(steps, -2)), 100)}


def finetuning_defaults(usual: Mapping[str, Any], frames: float) -> dict[str, Any]:
    """A lower rate than the `usual` defaults have, and no more steps than the frames can use."""
    lr = usual.get("lr", ForcesConfig.model_fields["lr"].default)
    steps = min(usual["steps"], _FINETUNING_EPOCHS * frames / usual["batch_size"])
    return {"lr": _FINETUNING_LR * lr, "steps": max(int(round(steps, -2)), 100)}


def _parse_references(text: str) -> dict[int, float]:
    """Read H=-13.6,O=-2035.6, or MACE's {1: -13.6, 8: -2035.6}."""
    if _REFERENCE.sub("", text).strip(" \t\n,;{}"):
        raise ValueError("give elements and energies in eV, as in H=-13.57,O=-2035.57")
    energies: dict[int, float] = {}
    for name, value in _REFERENCE.findall(text.replace("−", "-")):
        symbols = require("ase.data", "atoms").chemical_symbols
        known = {key: z for z, s in enumerate(symbols) if z for key in (str(z), s.casefold())}
        if (z := known.get(name.casefold())) is None or z in energies:
            raise ValueError(f"{name} is no element, or is given twice")
        energies[z] = float(value)
        if not math.isfinite(energies[z]):
            raise ValueError(f"the energy of {name} is not finite")
    return energies
