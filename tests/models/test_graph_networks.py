"""What the networks can and cannot see, their derivatives, and awkward graphs."""

import inspect

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import equipact as eq
from equipact import models, nn
from tests.suite import assert_holds, flat, perturb

NAMES = ["egnn", "schnet", "tfn", "radial_field", "gnn"]
EQUIVARIANT_ENERGIES = ["egnn", "schnet", "tfn"]
Z = torch.tensor([1, 2, 3, 4, 0])
TURN = torch.tensor(Rotation.random(random_state=1).as_matrix())


def build(name, **options):
    model = models.graph_network(name, **{"features": 8, "layers": 2, "species": 5, **options})
    return perturb(model.double())


def cloud(*shape):
    return torch.randn(*shape or (5, 3), dtype=torch.float64)


def broken_under(group, model):
    contract = eq.Contract(group, model.contract.inputs, model.contract.outputs)
    report = eq.audit(model.eval(), contract, {"pos": cloud(), "z": Z}, trials=1, explain=False)
    return report.verdict == "broken"


@pytest.mark.parametrize("name", EQUIVARIANT_ENERGIES)
def test_every_head_follows_a_mirrored_motion_applied_by_hand(name):
    laws = ["scalar", "pseudoscalar", "vector", "pseudovector", "tensor(2)", "point[atom]"]
    model, pos, a = build(name, outputs={law: law for law in laws}), cloud(), -TURN
    order = torch.tensor([3, 0, 4, 1, 2])
    out, moved = model(pos, z=Z), model((pos @ a.T + 2)[order], z=Z[order])
    expected = {
        "scalar": out["scalar"],
        "pseudoscalar": -out["pseudoscalar"],
        "vector": out["vector"] @ a.T,
        "pseudovector": -out["pseudovector"] @ a.T,
        "tensor(2)": a @ out["tensor(2)"] @ a.T,
        "point[atom]": (out["point[atom]"] @ a.T + 2)[order],
    }
    torch.testing.assert_close(moved, expected, rtol=1e-9, atol=1e-10)
    assert all(value.abs().max() > 1e-4 for value in out.values())


def test_one_counted_copy_has_the_axis_that_its_law_asks_for():
    laws = ["1*scalar", "1*tensor(2)", "(1*scalar)[atom]"]
    model, example = build("egnn", outputs={law: law for law in laws}), {"pos": cloud(), "z": Z}
    assert [y.shape for y in model(**example).values()] == [(1, 1), (1, 9), (5, 1)]
    assert_holds(model.eval(), example)


def test_the_dense_contract_does_not_depend_on_spelling():
    dense = models.Dense(build("egnn", outputs={"v": "vector[ atom ]"}))
    assert dense.contract.outputs == {"v": eq.vector["_", "atom"]}


@pytest.mark.parametrize("name", ["egnn", "radial_field"])
def test_two_point_outputs_can_differ(name):
    model = build(name, outputs={"soon": "point[atom]", "later": "point[atom]"})
    example = {"pos": cloud(), "z": Z}
    assert not torch.allclose(*model(**example).values())
    assert_holds(model.eval(), example)


def test_help_shows_the_options():
    parameters = inspect.signature(models.TensorFieldNetwork).parameters
    assert (parameters["features"].default, parameters["max_order"].default) == (64, 2)


def test_the_plain_gnn_breaks_rotation():
    model, pos = build("gnn"), cloud()
    assert (model(pos @ TURN.T, z=Z)["y"] - model(pos, z=Z)["y"]).abs() > 1e-2
    assert broken_under("SO(3)", model)


def test_egnn_breaks_scaling():
    model, pos = build("egnn", outputs={"y": "point[atom]"}), cloud()
    assert (model(2 * pos, z=Z)["y"] - 2 * model(pos, z=Z)["y"]).norm() > 1e-2
    assert broken_under("Scale", model)


@pytest.mark.parametrize("name", EQUIVARIANT_ENERGIES)
def test_only_a_pseudoscalar_learns_which_hand_a_molecule_is(name):
    left = cloud()
    pair = {"pos": torch.cat([left, -left]), "z": Z.repeat(2), "batch": torch.arange(10) // 5}
    model = build(name, outputs={"even": "scalar", "odd": "pseudoscalar"}, layers=1)
    optimiser, hands = torch.optim.Adam(model.parameters(), 0.02), torch.tensor([1.0, -1.0])
    for _ in range(12):
        optimiser.zero_grad()
        out = model(**pair)
        sum(torch.nn.functional.softplus(-y * hands).sum() for y in out.values()).backward()
        optimiser.step()
    assert (out["odd"] * hands > 0.5).all()
    torch.testing.assert_close(out["even"][0], out["even"][1])


@pytest.mark.parametrize("name", EQUIVARIANT_ENERGIES)
def test_forces_and_stress_are_finite_differences_of_the_energy(name):
    network = build(name, outputs={"energy": "scalar"}, cutoff=3.0, sum_divisor=10.0)
    cell = 2.5 * torch.eye(3) + 0.3 * cloud(3, 3)
    pos, push, strain = cloud(), cloud(), cloud(3, 3)
    with torch.inference_mode():
        out = models.Potential(network, stress=True)(pos, z=Z, cell=cell)

    def slope(energy):
        return (energy(1e-6) - energy(-1e-6)) / 2e-6

    def strained(t):
        deform = torch.eye(3) + t * strain
        return network(pos @ deform, z=Z, cell=cell @ deform)["energy"][0]

    moved = slope(lambda t: network(pos + t * push, z=Z, cell=cell)["energy"][0])
    torch.testing.assert_close(-(out["forces"] * push).sum(), moved, rtol=1e-6, atol=1e-7)
    work = (out["stress"][0] * strain).sum() * cell.det().abs()
    torch.testing.assert_close(work, slope(strained), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", EQUIVARIANT_ENERGIES)
def test_a_crystal_is_the_same_in_any_cell(name):
    model, cell = build(name, cutoff=3.0, sum_divisor=10.0), 2 * torch.eye(3) + 0.2 * cloud(3, 3)
    pos, z = cloud(2, 3), Z[:2]
    energy = model(pos, z=z, cell=cell)["y"]
    doubled = model(
        torch.cat([pos, pos + cell[0]]), z=z.repeat(2), cell=cell * torch.tensor([[2], [1], [1]])
    )
    skewed = torch.tensor([[1, 0, 0], [3, 1, 0], [-2, 1, 1]]).double() @ cell
    torch.testing.assert_close(doubled["y"], 2 * energy)
    torch.testing.assert_close(model(pos, z=z, cell=skewed)["y"], energy)


@pytest.mark.parametrize("name", EQUIVARIANT_ENERGIES)
def test_nothing_jumps_when_an_atom_crosses_the_cutoff(name):
    outputs = {"energy": "scalar", "x": "point[atom]", "v": "vector"}
    model = models.Potential(build(name, outputs=outputs, cutoff=2.0))
    inside, outside = (
        torch.tensor([[0, 0, 0], [-1, 0.5, 0], [2 + gap, 0, 0]], dtype=torch.float64)
        for gap in (-1e-5, 1e-5)
    )
    assert [model.network.connect(pos)[0].shape[1] for pos in (inside, outside)] == [4, 2]
    near, far = model(inside, z=Z[:3]), model(outside, z=Z[:3])
    near["x"], far["x"] = near["x"] - inside, far["x"] - outside
    torch.testing.assert_close(near, far, rtol=0, atol=1e-7)


@pytest.mark.parametrize("pool", ["sum", "mean", "attention", "mlp"])
@pytest.mark.parametrize("name", ["egnn", "tfn"])
def test_a_batch_gives_what_each_graph_gives_alone(name, pool):
    model = build(name, outputs={"y": "scalar", "v": "vector"}, pool=pool, cutoff=2.5)
    pos, z, batch = cloud(9, 3), torch.arange(9) % 5, torch.tensor([2, 0, 0, 1, 2, 0, 2, 0, 0])
    alone = [model(pos[batch == g], z=z[batch == g]) for g in range(3)]
    expected = {key: torch.cat([out[key] for out in alone]) for key in ("y", "v")}
    torch.testing.assert_close(model(pos, z=z, batch=batch), expected)


def test_the_dense_entry_ignores_padding_and_follows_the_adjacency():
    network = build("egnn", outputs={"y": "scalar", "q": "vector[atom]"}, edge_features=1)
    pos, attr, mask = cloud(2, 5, 3), cloud(2, 5, 5, 1), torch.ones(2, 5, dtype=torch.bool)
    mask[1, 3:], pos[1, 3:], attr[1, 3:] = False, torch.nan, torch.nan
    adjacency = torch.ones(2, 5, 5).tril(-1)
    out = models.Dense(network)(pos, mask, z=Z.expand(2, 5), edge_attr=attr, adjacency=adjacency)
    j, i = edges = torch.tensor([[0, 0, 1], [1, 2, 2]])
    alone = network(pos[1, :3], z=Z[:3], edge_index=edges, edge_attr=attr[1, i, j])
    torch.testing.assert_close(out["y"][1:], alone["y"])
    torch.testing.assert_close(out["q"][1], torch.cat([alone["q"], torch.zeros(2, 3)]))


AWKWARD = {
    "isolated node": (np.array([[0, 0, 0], [1, 0, 0], [50, 0, 0]]), 2),
    "no edges": (50 * np.eye(3), 2),
    "one node": (np.zeros((1, 3)), 2),
    "coincident": (np.zeros((3, 3)), 2),
    "16 layers": (np.random.default_rng(0).normal(size=(20, 3)), 16),
}


@pytest.mark.parametrize("situation", AWKWARD)
@pytest.mark.parametrize("name", NAMES)
def test_awkward_graphs_give_finite_values_and_derivatives(name, situation):
    points, layers = AWKWARD[situation]
    outputs = {"x": "point[atom]"} | ({} if name == "radial_field" else {"y": "pseudoscalar"})
    model = models.graph_network(name, outputs=outputs, features=8, layers=layers, cutoff=5.0)
    pos = torch.tensor(points, dtype=torch.float32, requires_grad=True)
    values = flat(model(pos, z=torch.ones(len(pos), dtype=torch.long)))
    (slope,) = torch.autograd.grad(values.sum(), pos, create_graph=True)
    (values.sum() + slope.abs().sum()).backward()
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    assert flat([values, slope, pos.grad, gradients]).isfinite().all()


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: models.graph_network("egn"), "Did you mean 'egnn'"),
        (lambda: models.EGNN(cutof=5.0), "Did you mean 'cutoff'"),
        (lambda: models.EGNN(layers=0), "layers must be one whole number"),
        (lambda: models.EGNN(outputs={"y": "tensor(3)"}), "no head for tensor"),
        (lambda: models.EGNN(outputs={"y": "pseudovector"}, dim=4), "needs dim=3"),
        (lambda: models.RadialField(outputs={"y": "scalar"}), "use EGNN"),
        (lambda: models.TensorFieldNetwork(dim=2), "needs dim=3"),
        (lambda: models.Potential(build("egnn")), "outputs={'energy'"),
        (lambda: build("egnn")(cloud()), "species=0"),
        (lambda: build("egnn")(cloud(), z=Z + 1), r"z\[3\] is 5"),
        (lambda: build("egnn")(cloud().float(), z=Z), "float32 but the weights are torch.float64"),
        (lambda: build("egnn")(cloud(), z=Z, cell=torch.eye(3)), "Give a cutoff"),
        (
            lambda: build("egnn", cutoff=1.0)(cloud(), z=Z, cell=torch.eye(3).repeat(2, 1, 1)),
            "For several graphs pass batch",
        ),
        (lambda: build("tfn")(cloud(), z=Z, edge_index=nn.full_graph(6)), "out of range"),
        (
            lambda: build("egnn")(cloud(), z=Z, cell=torch.eye(3), edge_index=nn.full_graph(5)),
            "needs shifts",
        ),
    ],
)
def test_mistakes_are_explained(act, message):
    with pytest.raises(eq.EquipactError, match=message):
        act()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")  # forward mode, within torch
@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({"cutoff": 2.0}, {"batch": torch.tensor([0, 0, 0, 1, 1])}),
        ({"neighbours": 2}, {}),
        ({"cutoff": 2.0}, {"cell": 3 * torch.eye(3, dtype=torch.float64)}),
    ],
)
def test_function_transforms_pass_through_the_search_for_edges(options, inputs):
    model, pos = build("egnn", **options), cloud()

    def energy(pos, **edges):
        return model(pos, z=Z, **inputs, **edges)["y"].sum()

    plain = torch.autograd.functional
    torch.testing.assert_close(torch.func.grad(energy)(pos), plain.jacobian(energy, pos))
    torch.testing.assert_close(torch.func.jacrev(energy)(pos), plain.jacobian(energy, pos))
    torch.testing.assert_close(torch.func.hessian(energy)(pos), plain.hessian(energy, pos))
    stack = torch.stack([pos, pos + 1])
    with pytest.raises(eq.InputError, match=r"model\.connect"):
        torch.func.vmap(energy)(stack)
    edge_index, shifts = model.connect(pos, **inputs)
    found = torch.func.vmap(energy)(stack, edge_index=edge_index, shifts=shifts)
    torch.testing.assert_close(found, energy(pos).expand(2))


@pytest.mark.parametrize("mode", ["eager", "compile", "export"])
def test_an_edge_between_two_graphs_is_refused(mode):
    model, pos = build("egnn", outputs={"q": "scalar[atom]"}, layers=1), cloud()
    inputs = {"z": Z, "batch": torch.tensor([0, 0, 0, 1, 1]), "graphs": 2}
    within, across = torch.tensor([[0, 3], [1, 4]]), torch.tensor([[0, 2], [1, 4]])
    expected = model(pos[:3], z=Z[:3], edge_index=within[:, :1])["q"]
    if mode == "compile":
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    elif mode == "export":
        model = torch.export.export(model, (pos,), {**inputs, "edge_index": within}).module()
    torch.testing.assert_close(model(pos, **inputs, edge_index=within)["q"][:3], expected)
    with pytest.raises(eq.InputError, match=r"edge_index\[:, 1\] joins graphs 0 and 1"):
        model(pos, **inputs, edge_index=across)


def test_forces_of_a_padded_batch():
    network = build("egnn", outputs={"energy": "scalar"}, species=0, cutoff=3.0)
    model = models.Dense(models.Potential(network))
    pos, mask = cloud(2, 4, 3).requires_grad_(), torch.arange(4) < torch.tensor([[4], [3]])
    energy = network(pos[0])["energy"] + network(pos[1, :3])["energy"]
    (gradient,) = torch.autograd.grad(energy, pos)
    with torch.inference_mode():
        torch.testing.assert_close(model(pos, mask)["forces"], -gradient)
    assert_holds(model, {"pos": pos.detach(), "mask": mask})
    with pytest.raises(eq.ContractError, match=r"Dense\(Potential\(network\)\)"):
        models.Potential(models.Dense(network))
    with pytest.raises(eq.ContractError, match="stress=False"):
        models.Dense(models.Potential(network, stress=True))


@pytest.mark.parametrize("name", EQUIVARIANT_ENERGIES)
def test_a_potential_is_differentiated_in_its_weights_by_torch_func(name):
    model = models.Potential(build(name, outputs={"energy": "scalar"}, cutoff=2.0), stress=True)
    pos, inputs = cloud(), {"z": Z, "cell": 3 * torch.eye(3, dtype=torch.float64)}
    weights = dict(model.named_parameters())

    def loss(weights):
        results = torch.func.functional_call(model, weights, (pos,), inputs)
        return sum(value.square().sum() for value in results.values())

    expected = torch.autograd.grad(loss(weights), [*weights.values()], materialize_grads=True)
    torch.testing.assert_close([*torch.func.grad(loss)(weights).values()], [*expected])


@pytest.mark.parametrize("name", NAMES)
def test_a_network_with_given_edges_compiles_as_one_graph(name):
    model = build(name, outputs={"x": "point[atom]"}, layers=1)
    inputs = {"pos": cloud(), "z": Z, "edge_index": torch.tensor([[0, 1, 3], [1, 0, 4]])}
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(**inputs), model(**inputs))
