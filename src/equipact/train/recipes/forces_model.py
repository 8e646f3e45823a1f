"""The model of a `forces` run, as `eq.load` returns it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.models import GraphNetwork
from equipact.models.graph.potential import Results, with_forces
from equipact.nn.graph.checks import check_positions
from equipact.train.recipes.property_model import PropertyModel


class ForceField(nn.Module):
    """E = Σ offset[z] + scale · network, with F = -dE/dx and σ = dE/dε / V, in eV and Å.

    `pos` is (atoms, 3), and `z` and `batch` are (atoms,); no `batch` means one structure. `cell` is
    (structures, 3, 3) and `pbc` (structures, 3). The result has "energy" (structures,) in float64
    and "forces" (atoms, 3). It has "stress" (structures, 3, 3) if `stress` is true, as it is by
    default for a model that was trained on periodic cells and is given a cell.
    """

    def __init__(self, network: GraphNetwork[Any], metadata: Mapping[str, Any]) -> None:
        super().__init__()
        self.energy = PropertyModel(
            network, {**metadata, "law": "scalar", "shape": (), "pool": "sum"}
        )
        self.elements, self.stress = metadata["elements"], metadata["periodic"]
        outputs = {"energy": "scalar", "forces": "vector[atom]"}
        self.contract = Contract(
            self.energy.contract.group,
            inputs=self.energy.contract.inputs,
            outputs={**outputs, "stress": "tensor(2)"} if self.stress else outputs,
            preprocessing="Lengths are in Å and energies in eV; z holds atomic numbers.",
        )

    def forward(
        self,
        pos: Tensor,
        z: Tensor,
        batch: Tensor | None = None,
        cell: Tensor | None = None,
        pbc: Tensor | None = None,
        *,
        stress: bool | None = None,
    ) -> Results:
        check_positions("pos", pos, 3)
        inputs = {"z": z, "batch": batch, "cell": cell, "pbc": pbc}
        wanted = self.stress and cell is not None if stress is None else stress
        return with_forces(self._energy, pos, inputs, wanted)

    def _energy(self, pos: Tensor, **inputs: Any) -> Results:
        return {"energy": self.energy(pos, **inputs)}
