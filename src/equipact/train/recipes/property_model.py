"""A graph network with the offsets and the scale that a molecular label needs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.data.elements import composition, symbols_of
from equipact.data.structure import LAST_ELEMENT, Structure
from equipact.errors import InputError
from equipact.models import GraphNetwork
from equipact.nn.arguments import check_tensor

EXTENSIVE = ("sum", "mlp")
# The invariant part of a tensor is a multiple of the identity.
_IDENTITY = {"tensor(2)": np.eye(3).ravel(), "voigt": np.array([1.0, 1, 1, 0, 0, 0])}


def fit_normalisation(
    structures: Sequence[Structure], labels: np.ndarray, elements: list[int], law: str, pool: str
) -> dict[str, Any]:
    """Fit `label ≈ pooled offset[element]` in float64, and the size of what that leaves.

    `labels` has a row per frame, or per atom if `pool` is "none". Only invariant components get an
    offset, and those that rotate into one another share a scale: anything else breaks the symmetry.
    """
    rows = labels.reshape(len(labels), -1)
    if pool == "none":
        design = np.concatenate([s.z for s in structures])[:, None] == np.array(elements)
    else:
        design = composition(structures, elements)
    design = design / (1.0 if pool in EXTENSIVE else design.sum(axis=1, keepdims=True))
    is_scalar = law.rpartition("*")[2] == "scalar"
    identity = _IDENTITY.get(law, np.zeros(rows.shape[1]))
    invariant = rows if is_scalar else rows @ np.outer(identity, identity) / 3
    offsets = np.linalg.lstsq(design, invariant, rcond=None)[0]
    squared = np.square(rows - design @ offsets).mean(axis=0)
    scale = np.sqrt(squared if is_scalar else np.full_like(squared, squared.mean()))
    # A label that the offsets explain entirely still needs a scale above rounding.
    floor = 1e-9 * np.abs(rows).max() or 1.0
    return {"offsets": offsets.tolist(), "scale": np.maximum(scale, floor).tolist()}


class PropertyModel(nn.Module):
    """`(pos, z, batch, cell, pbc) -> pooled offset[z] + scale * network`, in the label's own unit.

    `pos` is (atoms, 3), and `z` and `batch` are (atoms,); no `batch` means one structure. `cell` is
    (structures, 3, 3) and `pbc` (structures, 3). The result has a row per structure, or per atom
    for a per-atom label. It is float64, because an offset can be a million times what is learnt.
    """

    offsets: Tensor
    scale: Tensor
    species: Tensor

    def __init__(self, network: GraphNetwork[Any], metadata: Mapping[str, Any]) -> None:
        super().__init__()
        self.network = network
        self.pool, self.elements = metadata["pool"], metadata["elements"]
        self.shape = tuple(metadata["shape"])
        species = torch.full((LAST_ELEMENT + 1,), -1)
        species[self.elements] = torch.arange(len(self.elements))
        self.register_buffer("species", species, persistent=False)
        for name, value in metadata["normalisation"].items():
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64))
        inputs = {"pos": "point[atom]", "z": "scalar[atom]", "batch": "batch(atom)"}
        self.contract = Contract(
            network.contract.group,
            inputs={**inputs, "cell": "cell", "pbc": "fixed"},
            outputs=f"({metadata['law']})[atom]" if self.pool == "none" else metadata["law"],
        )

    def forward(
        self,
        pos: Tensor,
        z: Tensor,
        batch: Tensor | None = None,
        cell: Tensor | None = None,
        pbc: Tensor | None = None,
        *,
        edge_index: Tensor | None = None,
        shifts: Tensor | None = None,
    ) -> Tensor:
        species = self.species_of(z, pos)
        batch = torch.zeros_like(species) if batch is None else batch
        graph = {"cell": cell, "pbc": pbc, "edge_index": edge_index, "shifts": shifts}
        learnt = self.network(pos, z=species, batch=batch, **graph)["label"]
        offsets = self.offsets[species]
        if self.pool != "none":
            offsets = offsets.new_zeros(len(learnt), len(self.scale)).index_add(0, batch, offsets)
            offsets = offsets if self.pool in EXTENSIVE else offsets / batch.bincount()[:, None]
        result: Tensor = offsets + self.scale * learnt.reshape(offsets.shape)
        return result.reshape(-1, *self.shape)

    def species_of(self, z: Tensor, pos: Tensor) -> Tensor:
        """Each atom's place among the model's elements."""
        check_tensor("z", z)
        if z.shape != pos.shape[:1]:
            raise InputError(
                f"z needs one atomic number for each of {len(pos)} atoms, got {tuple(z.shape)}."
            )
        z = z.long()
        species = self.species[z.clamp(0, LAST_ELEMENT)]
        if (unseen := (species < 0) | (z > LAST_ELEMENT)).any():
            raise InputError(
                f"z contains atomic number {int(z[unseen][0])}, which the training set does not. "
                f"The model knows {', '.join(symbols_of(self.elements))}."
            )
        return species
