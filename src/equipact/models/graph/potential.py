"""Forces and stress as derivatives of a network's energy."""

# Torch 2.9's compiler fails on a nested function's `X | None` unless it is left unevaluated.
from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.errors import ContractError, InputError
from equipact.models.graph.heads import Output
from equipact.models.graph.network import GraphNetwork, graph_numbers
from equipact.nn.graph.checks import check_positions
from equipact.nn.graph.neighbours import per_graph

Results = dict[str, Tensor]


class Potential(nn.Module):
    """Add F = -dE/dx and, if `stress`, σ = dE/dε / V to a network with a scalar output `energy`.

    It is called like the network, and a call may override `stress`. Energy is (G,), forces are
    (N, dim), and stress is (G, 3, 3) with ASE's sign, or zero where there is no volume. It works
    under `torch.no_grad` and `torch.inference_mode`, where it is fastest; elsewhere the results
    can be trained on.

    >>> from equipact.models import SchNet
    >>> model = Potential(SchNet(outputs={"energy": "scalar"}, features=8, cutoff=3.0), stress=True)
    >>> out = model(torch.rand(2, 3), z=torch.tensor([14, 14]), cell=2 * torch.eye(3))
    >>> tuple(out["forces"].shape), tuple(out["stress"].shape)
    ((2, 3), (1, 3, 3))
    """

    def __init__(self, network: GraphNetwork[Any], *, stress: bool = False) -> None:
        super().__init__()
        if not hasattr(network, "outputs"):
            raise ContractError(
                f"Potential takes a graph network, got {type(network).__name__}. Put wrappers "
                "around it: for padded batches, Dense(Potential(network))."
            )
        if network.outputs.get("energy") != Output("scalar", 1, per_node=False):
            raise ContractError(
                f"A potential needs a network built with outputs={{'energy': 'scalar'}}; "
                f"this one has {network.laws}."
            )
        if stress and network.options.dim != 3:
            raise InputError(f"Stress needs dim=3, got dim={network.options.dim}.")
        self.network = network
        self.stress = stress

    @property
    def contract(self) -> Contract:
        outputs = {**self.network.laws, "forces": "vector[atom]"}
        if self.stress:
            outputs["stress"] = "tensor(2)"
        return Contract(self.network.group, inputs=self.network.input_laws, outputs=outputs)

    def forward(self, pos: Tensor, *, stress: bool | None = None, **inputs: Any) -> Results:
        check_positions("pos", pos, self.network.options.dim)
        return with_forces(self.network, pos, inputs, self.stress if stress is None else stress)


def with_forces(
    model: Callable[..., Results], pos: Tensor, inputs: dict[str, Any], stress: bool
) -> Results:
    """Call `model(pos, **inputs)`, and add the derivatives of its "energy" to its results."""
    trainable = torch.is_grad_enabled()
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            copies = {k: v.clone() if isinstance(v, Tensor) else v for k, v in inputs.items()}
            return with_forces(model, pos.clone(), copies, stress)
    with torch.enable_grad():
        results = _differentiate(model, pos, inputs, stress, trainable)
    return results if trainable else {name: value.detach() for name, value in results.items()}


def _differentiate(
    model: Callable[..., Results],
    pos: Tensor,
    inputs: dict[str, Any],
    stress: bool,
    trainable: bool,
) -> Results:
    variables = [pos]
    if stress:
        if inputs.get("cell") is None:
            raise InputError("Stress needs a cell. Pass one, or pass stress=False.")
        check_positions("pos", pos, 3)
        batch, graphs = graph_numbers(pos, inputs.get("batch"), inputs.get("graphs"))
        cell = per_graph("cell", inputs["cell"], graphs, (3, 3)).to(pos.dtype)
        variables.append(cell.new_zeros(cell.shape))

    def energy(pos: Tensor, strain: Tensor | None = None) -> tuple[Tensor, Results]:
        strained = {}
        if strain is not None:
            strain = (strain + strain.mT) / 2
            pos = pos + (pos[:, :, None] * strain.index_select(0, batch)).sum(1)
            strained["cell"] = cell + (cell[..., None] * strain[:, None]).sum(2)
        results = model(pos, **inputs | strained)
        return results["energy"].sum(), results

    results: Results
    if torch._C._are_functorch_transforms_active():  # which forbid `requires_grad_`
        places = tuple(range(len(variables)))
        gradients, results = torch.func.grad(energy, places, has_aux=True)(*variables)
    else:
        # Fresh views, so that nothing else computed from the caller's pos counts towards forces.
        variables = [
            v.view_as(v) if v.requires_grad else v.detach().requires_grad_() for v in variables
        ]
        total, results = energy(*variables)
        gradients = torch.autograd.grad(
            total, variables, create_graph=trainable, materialize_grads=True
        )
    results["forces"] = -gradients[0]
    if stress:
        a, b, c = cell.unbind(1)
        volume = (torch.linalg.cross(a, b) * c).sum(1).abs()[:, None, None]
        results["stress"] = gradients[1] / volume.masked_fill(volume == 0, torch.inf)
    return results
