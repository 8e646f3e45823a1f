"""Write a potential, with its derivatives, as one program for plain torch."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from equipact.data.elements import symbols_of
from equipact.errors import InputError, ModelError
from equipact.nn import periodic_graph, use_kernels
from equipact.nn.graph.edges import Edges
from equipact.train.recipes.forces_model import ForceField
from equipact.train.run import Run
from equipact.train.storage import replacing

Results = dict[str, Tensor]

_FACTS = "equipact.json"
_TOLERANCE = 1e-4  # of a result's size. Float32 sums in another order differ by about 1e-6.


def export_potential(run: Run, out: Path) -> str:
    """Return a sentence on how the program is called."""
    model = run.load_model().requires_grad_(False)
    assert isinstance(model, ForceField)
    if not model.contract.group.has("translation"):
        raise InputError(f"{run.folder} reads raw coordinates, so it is no potential to export.")
    cutoff = model.energy.network.options.cutoff
    program = _traced(model, _example(model, 7))
    _check(program.module(), model, _example(model, 4))
    facts = {"cutoff": cutoff, "elements": model.elements, "units": ["eV", "angstrom"]}
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial, partial.open("wb") as file:
        torch.export.save(program, file, extra_files={_FACTS: json.dumps(facts)})
    return (
        f"It takes (pos, z, cell, edge_index, shifts), for {', '.join(symbols_of(model.elements))} "
        f"with the neighbors within {cutoff:g} Å, and gives energy, energies, forces and stress"
    )


class _AtomEnergies(nn.Module):
    def __init__(self, model: ForceField) -> None:
        super().__init__()
        self.model = model

    def forward(self, vectors: Tensor, z: Tensor, edge_index: Tensor) -> Tensor:
        network = self.model.energy.network
        vectors = vectors.to(next(network.parameters()).dtype)
        # With all atoms at the origin, the offsets alone are the edges.
        origin = vectors.new_zeros(z.shape[0], 3)
        edges = Edges(edge_index[0], edge_index[1], origin, None, -vectors, network.options.cutoff)
        species = self.model.energy.species.index_select(0, z)
        torch._assert_async((species >= 0).all(), "z has an element that was not trained on.")
        return self.model.atom_energies(edges.with_envelope(), species, z)


def _vectors(pos: Tensor, cell: Tensor, edge_index: Tensor, shifts: Tensor) -> Tensor:
    sender, receiver = (pos.index_select(0, end) for end in edge_index.unbind())
    return receiver - sender - shifts.to(cell.dtype) @ cell


def _traced(model: ForceField, example: tuple[Tensor, ...]) -> torch.export.ExportedProgram:
    """Trace the energy, then its backward pass, which torch.export cannot take by itself."""
    pos, z, cell, edge_index, shifts = example
    free: Any = torch.export.Dim.DYNAMIC
    with use_kernels(False):
        energy = torch.export.export(
            _AtomEnergies(model),
            (_vectors(pos, cell, edge_index, shifts), z, edge_index),
            dynamic_shapes=({0: free}, {0: free}, {1: free}),
        ).module()

    def potential(pos: Tensor, z: Tensor, cell: Tensor, edges: Tensor, shifts: Tensor) -> Results:
        vectors = _vectors(pos, cell, edges, shifts).requires_grad_()
        energies = energy(vectors, z, edges)
        (pull,) = torch.autograd.grad(energies.sum(), vectors)
        energies, virial = energies.detach(), vectors.detach().T @ pull
        forces = torch.zeros_like(pos).index_add(0, edges[0], pull).index_add(0, edges[1], -pull)
        volume = (torch.linalg.cross(cell[0], cell[1]) * cell[2]).sum().abs()
        stress = (virial + virial.T) / (2 * volume.masked_fill(volume == 0, torch.inf))
        return {"energy": energies.sum(), "energies": energies, "forces": forces, "stress": stress}

    unchecked = {torch.ops.equipact.check_range.default: lambda name, index, *_: index}
    with torch.enable_grad():
        graph = make_fx(potential, unchecked, "symbolic", _allow_non_fake_inputs=True)(*example)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    sizes = ({0: free}, {0: free}, None, {1: free}, {0: free})
    program = torch.export.export(graph, example, dynamic_shapes=sizes)
    program.example_inputs = None  # They would be pickled.
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It has the paths of this installation.
    return program


def _example(model: ForceField, atoms: int) -> tuple[Tensor, ...]:
    """A rattled row of atoms in a skewed cell, near enough to each other to interact."""
    cutoff, rng = model.energy.network.options.cutoff, torch.Generator().manual_seed(atoms)
    cell = 0.9 * cutoff * torch.tensor([[0.5 * atoms, 0, 0], [0.1, 1, 0], [0.2, 0.1, 1]]).double()
    pos = torch.arange(atoms)[:, None] / atoms * cell[0]
    pos = pos + 0.03 * cutoff * torch.randn(atoms, 3, generator=rng, dtype=torch.float64)
    z = torch.tensor(model.elements)[torch.arange(atoms) % len(model.elements)]
    return pos, z, cell, *periodic_graph(pos, cell, cutoff=cutoff)


@torch.no_grad()
def _check(program: Callable[..., Results], model: ForceField, example: tuple[Tensor, ...]) -> None:
    """Compare with the run, on a structure of another size than the traced one."""
    pos, z, cell, *_ = example
    like = next(model.parameters())
    expected = model(pos.to(like), z, cell=cell.to(like), stress=True, energies=True)
    for name, found in program(*example).items():
        error, size = (found - expected[name]).norm(), expected[name].norm()
        if not error <= _TOLERANCE * size:
            raise ModelError(
                f"The exported {name} differs from the run's by {error / size:.1e} of its size, so "
                "nothing was written. Use the run through EquipactCalculator."
            )
