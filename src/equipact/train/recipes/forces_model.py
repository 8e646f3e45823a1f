"""The model of a `forces` run, as `eq.load` returns it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.models import GraphNetwork
from equipact.models.graph.network import build_edges, graph_numbers, run_on_edges
from equipact.models.graph.potential import Results, with_forces
from equipact.models.graph.priors import Bonding, RepulsiveCore
from equipact.nn.graph.checks import check_positions
from equipact.nn.graph.edges import Edges
from equipact.train.recipes.property_model import PropertyModel


class ForceField(nn.Module):
    """E = Σ offset[z] + scale · network, with F = -dE/dx and σ = dE/dε / V, in eV and Å.

    `pos` is (atoms, 3), and `z` and `batch` are (atoms,); no `batch` means one structure. `cell` is
    (structures, 3, 3) and `pbc` (structures, 3). The result has "energy" (structures,) in float64
    and "forces" (atoms, 3). It has "stress" (structures, 3, 3) if `stress` is true, as it is by
    default for a model that was trained on periodic cells and is given a cell, and "energies"
    (atoms,) if `energies` is. `edge_index` and `shifts` replace the search for neighbors.

    Where the metadata has them, a `RepulsiveCore` is added, and an atom's energy goes to that of
    the isolated atom as its `Bonding` goes to zero.
    """

    isolated: Tensor

    def __init__(self, network: GraphNetwork[Any], metadata: Mapping[str, Any]) -> None:
        super().__init__()
        self.energy = PropertyModel(
            network, {**metadata, "law": "scalar", "shape": (), "pool": "none"}
        )
        self.elements, self.stress = metadata["elements"], metadata["periodic"]
        self.core = RepulsiveCore(metadata["core"]["onset"]) if "core" in metadata else None
        self.bonding = None
        if isolated := metadata.get("isolated"):
            self.bonding = Bonding(isolated["bond_reach"], isolated["bound_at"])
            energies = torch.tensor(isolated["energies"], dtype=torch.float64)
            self.register_buffer("isolated", energies, persistent=False)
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
        energies: bool = False,
        edge_index: Tensor | None = None,
        shifts: Tensor | None = None,
    ) -> Results:
        check_positions("pos", pos, 3)
        inputs = {"z": z, "batch": batch, "cell": cell, "pbc": pbc}
        inputs |= {"edge_index": edge_index, "shifts": shifts}
        wanted = self.stress and cell is not None if stress is None else stress
        results = with_forces(self._energy, pos, inputs, wanted)
        return {name: value for name, value in results.items() if energies or name != "energies"}

    def _energy(self, pos: Tensor, z: Tensor, batch: Tensor | None, **graph: Any) -> Results:
        species = self.energy.species_of(z, pos)
        numbers, graphs = graph_numbers(pos, batch, None)
        edges = build_edges(self.energy.network, pos, batch, graphs, **graph)
        energies = self.atom_energies(edges, species, z)
        total = energies.new_zeros(graphs).index_add(0, numbers, energies)
        return {"energy": total, "energies": energies}

    def atom_energies(self, edges: Edges, species: Tensor, z: Tensor) -> Tensor:
        """(atoms,), in float64."""
        model = self.energy
        seen, repulsion = (edges, None) if self.core is None else self.core(edges, species, z)
        learnt = run_on_edges(model.network, seen, species)["label"]
        energies = model.offsets[:, 0].index_select(0, species) + model.scale * learnt
        if self.bonding is not None and (bound := self.bonding(edges, species)) is not None:
            isolated = self.isolated.index_select(0, species)
            energies = isolated + bound * (energies - isolated)
        return energies if repulsion is None else energies + repulsion
