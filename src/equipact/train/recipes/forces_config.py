"""The settings of the `forces` recipe."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from equipact.train.config import Optimizer, Schedule, Share
from equipact.train.recipes.networks import NetworkConfig

PRESETS: dict[str, dict[str, Any]] = {
    "large": {"features": 128, "layers": 4, "lr": 3e-3, "steps": 300_000, "validations": 300},
    "paper": {
        **{"model": "schnet", "features": 128, "layers": 6, "radial": 50, "cutoff": 10.0},
        **{"optimizer": "adam", "lr": 1e-3, "weight_decay": 0, "ema": 0.99},
        **{"batch_size": 32, "steps": 1_000_000, "validations": 1000},
    },
}
_EGNN_OR_GNN = {"features": 48, "layers": 3, "lr": 8e-3}
_SCHNET = {"features": 64, "layers": 4, "radial": 24, "lr": 7e-3, "weight_decay": 0.03}
# Each model's own settings, the edges in a batch, and the edges in a whole default run.
_MODELS: dict[str, tuple[dict[str, Any], int, float]] = {
    "tfn": ({}, 600, 11e6),
    "egnn": (_EGNN_OR_GNN, 600, 11e6),
    "schnet": (_SCHNET, 1000, 14e6),
    "gnn": (_EGNN_OR_GNN, 600, 11e6),
}
_OVERHEAD_EDGES = 1000  # what a step costs beyond its edges
_SPELLINGS = {"a": "angstrom", "å": "angstrom", "ang": "angstrom", "ha": "hartree", "ry": "rydberg"}


class ForcesConfig(NetworkConfig):
    data: Path
    """A file or folder of structures with energies and forces, and optionally stress."""
    validation_share: Share = 0.05
    energy_key: str | None = None
    """The label of each frame's total energy. By default energy or REF_energy."""
    force_key: str | None = None
    """The label of the forces. By default forces, force or REF_forces."""
    stress_key: str | None = None
    """The label of the stress, with ASE's sign. By default stress or REF_stress, if present."""
    virial_key: str | None = None
    """The label of -stress × volume, for frames with no stress. By default virial or virials."""
    energy_unit: Literal["auto", "eV", "meV", "kcal/mol", "kJ/mol", "hartree", "rydberg"] = "auto"
    """The unit of energies in the files. auto: eV, but kcal/mol in MD17's npz files."""
    length_unit: Literal["angstrom", "bohr", "nm"] = "angstrom"
    """The unit of positions and cells in the files."""
    force_unit: Literal["auto", "eV/angstrom", "hartree/bohr", "rydberg/bohr"] = "auto"
    """auto: the energy unit per length unit."""
    stress_unit: Literal["auto", "eV/angstrom^3", "GPa", "kbar", "bar"] = "auto"
    """auto: the energy unit per cubed length unit."""
    energy_weight: NonNegativeFloat = 2.0
    """Weight of the error of the energy per atom, in eV. At 0 the label is not read."""
    force_weight: NonNegativeFloat = 1.0
    """Weight of the length of the force error, in eV/Å. At 0 the label is not read."""
    stress_weight: NonNegativeFloat = 5.0
    """Weight of the norm of the stress error, in eV/Å³. At 0 the label is not read."""
    model: Literal["tfn", "egnn", "schnet", "gnn"] = "tfn"
    """The graph network. Radial Field has no features to read an energy from."""
    features: PositiveInt = 48
    layers: PositiveInt = 2
    cutoff: PositiveFloat = 5.0
    """Neighbour radius in Å."""
    radial: NonNegativeInt = 16
    """Radial basis functions; 0 gives EGNN the paper's bare d², and others their own default."""
    max_order: PositiveInt = 2
    """The highest order l of the TFN's features."""
    steps: PositiveInt | None = 4000
    """Optimizer steps. Unless given, chosen from the data so that a run takes under ten minutes."""
    batch_size: PositiveInt = 8
    """Frames per step, over all processes together. Unless given, fewer for larger structures."""
    optimizer: Optimizer = "soap"
    lr: PositiveFloat = 1.2e-2
    schedule: Schedule = "linear"
    clip: NonNegativeFloat = 10.0
    validations: PositiveInt | None = 20

    @field_validator("energy_unit", "length_unit", "force_unit", "stress_unit", mode="before")
    @classmethod
    def _spell_out(cls, unit: Any) -> Any:
        """Accept the usual short names, as in Ha/bohr and eV/Å^3."""
        if not isinstance(unit, str):
            return unit
        name, caret, power = unit.replace(" ", "").replace("³", "^3").partition("^")
        parts = (_SPELLINGS.get(part.casefold(), part) for part in name.split("/"))
        return "/".join(parts) + caret + power

    @model_validator(mode="after")
    def _has_labels(self) -> Self:
        if not (self.energy_weight or self.force_weight):
            raise ValueError("energy_weight and force_weight are both 0. Make one positive.")
        return self


def sized_defaults(model: str, edges: float, batch_size: int) -> dict[str, Any]:
    """A model's defaults for frames with this many edges. A batch size of 0 is chosen too."""
    settings, batch_edges, run_edges = _MODELS[model]
    batch_size = batch_size or min(max(round(batch_edges / edges), 1), 32)
    steps = run_edges / (_OVERHEAD_EDGES + batch_size * edges)
    return {**settings, "batch_size": batch_size, "steps": max(int(round(steps, -2)), 100)}
