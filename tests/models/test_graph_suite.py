"""The shared suite, on every graph network, graph layer and typed part."""

from functools import partial

import pytest
import torch

from equipact import models, nn
from equipact.nn.graph.edges import Edges
from tests.suite import Case, ModelSuite

HEADS = {
    "energy": "scalar",
    "charges": "(2*scalar)[atom]",
    "dipole": "vector",
    "moves": "point[atom]",
    "alpha": "tensor(2)",
    "virials": "voigt[atom]",
    "spin": "pseudovector",
    "hand": "pseudoscalar",
}
ENERGY = {"energy": "scalar"}
MIXED = "3*scalar + 2*vector + pseudovector"


def molecules(dim=3):
    batch = torch.tensor([0, 0, 0, 0, 0, 1, 1, 1, 1])
    return {"pos": torch.randn(9, dim), "z": torch.randint(4, (9,)), "batch": batch}


def particles(dim=3):
    edge_index = nn.full_graph(5)
    nodes = {"pos": torch.randn(5, dim), "vel": torch.randn(5, dim), "h": torch.randn(5, 2)}
    return {**nodes, "edge_index": edge_index, "edge_attr": torch.randn(20, 1)}


def crystal():
    cell = 2.2 * torch.eye(3) + 0.2 * torch.randn(3, 3)
    return {"pos": torch.rand(3, 3) @ cell, "z": torch.tensor([1, 2, 2]), "cell": cell}


def padded():
    mask = torch.tensor([[True] * 5, [True, False, True, True, False]])
    return {"pos": torch.randn(2, 5, 3), "mask": mask, "z": torch.randint(4, (2, 5))}


def network(name, **options):
    return partial(models.graph_network, name, **{"features": 8, "layers": 2, **options})


def potential(name, **options):
    build = network(name, outputs=ENERGY, species=4, cutoff=2.4, sum_divisor=4.0, **options)
    return lambda: models.Potential(build(), stress=True)


def gated_block():
    gate = nn.Gate("O(3)", MIXED)
    linear = nn.TypedLinear("O(3)", "scalar + vector + tensor(2)", gate.in_law)
    norms = nn.TypedLayerNorm("O(3)", MIXED), nn.NormActivation("O(3)", MIXED)
    return nn.TypedSequential(linear, gate, *norms)


MOVING = {
    "outputs": {"x": "point[atom]", "v": "vector[atom]"},
    **{"velocities": True, "node_features": 2, "edge_features": 1},
}
MANY_BODY = {"features": 4, "layers": 1, "max_order": 1, "species": 4, "sum_divisor": 4.0}
CASES = [
    Case("egnn heads", network("egnn", outputs=HEADS, species=4, layers=1), molecules),
    Case("egnn 5-d", network("egnn", dim=5, gate=True, **MOVING), partial(particles, 5), True),
    Case("egnn potential", potential("egnn", radial=6, update_coordinates=True), crystal),
    Case(
        "schnet", network("schnet", species=4, pool="attention", neighbours=3, layers=1), molecules
    ),
    Case("schnet potential", potential("schnet", layers=1), crystal),
    Case("schnet particles", network("schnet", layers=1, **MOVING), particles, True),
    Case("tfn", network("tfn", pseudo=True, features=4, **MOVING), particles, True),
    Case("tfn potential", potential("tfn", features=4, layers=1), crystal),
    Case("many-body heads", network("many_body", outputs=HEADS, **MANY_BODY), molecules),
    Case(
        "many-body particles",
        network("many_body", **MANY_BODY | MOVING | {"species": 0}),
        particles,
        True,
    ),
    Case("many-body potential", potential("many_body", features=4, max_order=2), crystal),
    Case(
        "radial field",
        network("radial_field", dim=2, layers=1, **MOVING),
        partial(particles, 2),
        True,
    ),
    Case("gnn", network("gnn", species=4, pool="mlp", layers=1), molecules),
    Case("dense", lambda: models.Dense(network("egnn", species=4, layers=1)()), padded),
    Case("typed block", gated_block, lambda: (torch.randn(5, 13),), True),
    Case(
        "tensor product",
        partial(nn.TensorProduct, MIXED, 'irreps("1o+2e")', 'irreps("2x0e+0o+1o+3o")'),
        lambda: (torch.randn(4, 12), torch.randn(4, 8)),
    ),
]


class TestGraphModels(ModelSuite):
    @pytest.fixture(params=CASES, ids=str)
    def case(self, request):
        return request.param

    def public_arguments(self, layer, args, kwargs):
        """A network hands its layers one `Edges`, where a user passes the tensors in it."""
        arguments = super().public_arguments(layer, args, kwargs)
        if not isinstance(arguments, dict):
            return arguments
        if isinstance(edges := arguments.get("edge_index"), Edges):
            arguments["edge_index"] = torch.stack([edges.sender, edges.receiver])
            arguments |= {"edge_attr": edges.attr, "offsets": edges.offsets}
        return {name: value for name, value in arguments.items() if value is not None}
