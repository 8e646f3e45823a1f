import copy
import pickle

import numpy as np
import pytest
import torch
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from torch import nn
from torch.testing import assert_close
from torch_geometric.data import Batch, Data

import equipact as eq
from equipact.groups import parse_group
from equipact.groups.base import Domain
from equipact.laws import parse_rep
from tests.symmetrize.clouds import CLOUDS, Plain, orthogonal

OUTPUTS = ("scalar", "vector[atom]", "tensor(2)")
SHIFT = torch.tensor([0.4, -2.0, 1.1], dtype=torch.float64)


def averaged(points, group="E(3)"):
    return eq.FrameAverage(Plain(points), eq.Contract(group, "point[atom]", OUTPUTS))


def turned(outputs, matrix):
    number, vectors, square = outputs
    return number, vectors @ matrix.T, matrix @ square @ matrix.T


@pytest.mark.parametrize("name", CLOUDS)
@pytest.mark.parametrize(("group", "det"), [("E(3)", -1), ("SE(3)", 1)])
def test_an_mlp_becomes_equivariant(name, group, det):
    x = CLOUDS[name]
    model, matrix = averaged(len(x), group), orthogonal(3, det=det)
    assert_close(model(x @ matrix.T + SHIFT), turned(model(x), matrix), atol=1e-11, rtol=0)
    assert model(x)[2].abs().max() > 1e-3


@pytest.mark.parametrize("name", CLOUDS)
def test_float32_rounding_does_not_change_the_frames(name):
    x = CLOUDS[name]
    model, matrix = averaged(len(x)).float(), orthogonal(4)
    moved = model((x @ matrix.T + SHIFT).float())
    assert_close(moved, turned(model(x.float()), matrix.float()), atol=2e-5, rtol=0)


@pytest.mark.parametrize("name", CLOUDS)
def test_points_are_sorted_under_a_permutation_factor(name):
    x = CLOUDS[name]
    model, order = averaged(len(x), "E(3) * S(atom)"), torch.randperm(len(x))
    matrix = orthogonal(5)
    number, vectors, square = turned(model(x), matrix)
    assert_close(model(x[order] @ matrix.T), (number, vectors[order], square), atol=1e-11, rtol=0)


@pytest.mark.parametrize("name", CLOUDS)
def test_an_equivariant_model_is_left_as_it_is(name):
    def pull(pos):
        offsets = pos[:, None] - pos
        return (offsets * torch.exp(-offsets.square().sum(-1, keepdim=True))).sum(1)

    model = eq.FrameAverage(pull, eq.Contract("E(3)", "point[atom]", "vector[atom]"))
    flattened = name in ("barely bent", "slightly bent")
    assert_close(model(CLOUDS[name]), pull(CLOUDS[name]), atol=1e-2 if flattened else 1e-12, rtol=0)


def test_rotations_alone_keep_handedness():
    x = CLOUDS["generic"]
    model = averaged(len(x), "SE(3)")
    assert abs(model(x)[0] - model(-x)[0]) > 1e-4


@pytest.mark.parametrize("name", ["generic", "rattled methane", "methane", "slightly bent"])
def test_gradients_pass_through_the_frames(name):
    x = CLOUDS[name].clone().requires_grad_()
    model = averaged(len(x))
    assert torch.autograd.gradcheck(lambda x: model(x)[0], x, eps=1e-7, fast_mode=True)


@pytest.mark.parametrize("name", ["generic", "benzene", "carbon dioxide", "one atom"])
def test_forces_can_be_trained(name):
    x = CLOUDS[name].clone().requires_grad_()
    model = averaged(len(x))
    (forces,) = torch.autograd.grad(model(x)[0], x, create_graph=True)
    forces.square().sum().backward()
    assert all(p.grad.isfinite().all() for p in model.model.mlp[0].parameters())


@pytest.mark.parametrize("joined", [True, False])
def test_each_sample_of_a_stack_has_its_own_frames(joined, monkeypatch):
    if not joined:
        monkeypatch.setattr("equipact.symmetrize.frame_average._MOST_JOINED", 0)
    stack = torch.stack([CLOUDS["generic"][:5], CLOUDS["methane"], CLOUDS["rattled methane"]])
    laws = ("scalar", "vector[_, atom]", "tensor(2)")
    alone = averaged(5, "E(3) * S(atom)")
    together = eq.FrameAverage(alone.model, eq.Contract("E(3) * S(atom)", "point[_, atom]", laws))
    seen = []
    alone.model.register_forward_hook(lambda *_: seen.append(1))
    outputs = together(stack)
    assert (len(seen) == 1) == joined
    for sample, x in enumerate(stack):
        assert_close([part[sample] for part in outputs], list(alone(x)))


def test_each_graph_of_a_batch_has_its_own_frames():
    layer = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3)).double()

    def network(pos, batch):
        moved = layer(pos)
        return moved, moved.new_zeros(int(batch.max()) + 1).index_add(0, batch, moved[:, 0] ** 2)

    inputs = {"pos": "point[atom]", "batch": "batch(atom)"}
    model = eq.FrameAverage(
        network, eq.Contract("E(3) * S(atom)", inputs, ("point[atom]", "scalar"))
    )
    clouds = [CLOUDS["benzene"], CLOUDS["one atom"], CLOUDS["generic"]]
    batch = torch.cat([torch.full((len(x),), i) for i, x in enumerate(clouds)])
    apart = [model(x, batch=torch.zeros(len(x), dtype=torch.long)) for x in clouds]
    assert_close(model(torch.cat(clouds), batch), tuple(map(torch.cat, zip(*apart, strict=True))))


@pytest.mark.parametrize(
    ("group", "points"),
    [("E(2)", 1), ("E(2)", 4), ("SE(4)", 2), ("E(5)", 7), ("E(3) * Scale", 4), ("SO(3)", 1),
     ("O(2, axis=[1, 2, 2]) * T(3)", 1), ("SO(2, axis=z) * T(3)", 4)],
)  # fmt: skip
def test_other_groups_and_laws(group, points):
    dim = parse_group(group).dim
    wide = 'pseudoscalar + pseudovector + voigt + irreps("1x2e+1x3o")' if dim == 3 else "2*vector"
    size = parse_rep(wide).size(eq.O(dim))
    mlp = nn.Sequential(nn.Linear(points * dim + dim, 16), nn.Tanh(), nn.Linear(16, size)).double()
    contract = eq.Contract(group, ("point[xyz, atom]", "pseudovector"), wide)
    model = eq.FrameAverage(lambda x, spin: mlp(torch.cat([x.flatten(), spin])), contract)
    example = (torch.randn(dim, points).double(), torch.randn(dim).double())
    probes, output = contract.group.probes(np.random.default_rng(0), Domain(), 1), model(*example)
    for g in {probe.factor: probe.element for probe in probes}.values():
        assert_close(model(*contract.act_on_inputs(g, example)), contract.act_on_outputs(g, output))


def test_it_copies_and_pickles():
    model, x = averaged(5), CLOUDS["methane"]
    assert_close(pickle.loads(pickle.dumps(copy.deepcopy(model)))(x), model(x))


def test_inputs_without_a_frame_are_refused():
    contract = eq.Contract("O(3)", ("vector", "tensor(2)"), "vector")
    with pytest.raises(eq.InputError, match=r"inputs\[1\] free to rotate"):
        eq.FrameAverage(lambda v, t: t @ v, contract)(torch.randn(3), torch.randn(3, 3))
    with pytest.raises(eq.InputError, match="NaN"):
        averaged(1)(torch.full((1, 3), torch.nan).double())
    with pytest.raises(eq.ContractError, match="Use GroupAverage"):
        eq.FrameAverage(nn.Identity(), eq.Contract("D(4)", "image", "image"))


def test_a_class_that_a_mirror_swaps_is_read_on_a_line_too():
    contract = eq.Contract("E(3)", ("point[atom]", "labels(flip=[1, 0])"), "pseudoscalar")
    model = eq.FrameAverage(lambda x, hand: hand[0] - hand[1], contract)
    assert_close(model(CLOUDS["cyanide"], torch.tensor([3.0, 1.0])), torch.tensor(2.0))


def test_a_model_of_one_pyg_batch():
    layer, matrix = nn.Linear(3, 3).double(), orthogonal(6)
    contract = eq.presets.point_cloud("vector[node]", features=["z"])
    model = eq.FrameAverage(lambda data: layer(data.pos).tanh() * data.z[:, None], contract)

    def batch(turn):
        clouds = (CLOUDS["generic"], CLOUDS["water"])
        return Batch.from_data_list([Data(pos=x @ turn, z=torch.arange(len(x))) for x in clouds])

    assert_close(model(batch(matrix)), model(batch(torch.eye(3).double())) @ matrix)


def test_empty_graphs_and_a_shared_cell():
    laws = {"e": "scalar", "v": "vector"}
    network = eq.models.GNN(outputs=laws, features=8, layers=1, species=0, pool="mlp").double()
    model = eq.FrameAverage(network, eq.Contract("E(3)", network.contract.inputs, laws))
    x, batch = torch.randn(8, 3, dtype=torch.float64), torch.arange(8) // 4
    found = model(x, batch=2 * batch)
    for name in laws:
        assert_close(found[name][::2], torch.cat([model(part)[name] for part in x.split(4)]))
    assert_close(found["e"][1], network(x, batch=2 * batch)["e"][1])
    assert_close(found["v"][1], torch.zeros_like(x[0]))
    with pytest.raises(eq.ContractError, match="leave out any empty ones after its last"):
        model(x, batch=batch, graphs=3)
    with pytest.raises(eq.ContractError, match=r"cell.*repeat it along axis 0"):
        model(x, batch=batch, cell=torch.eye(3), pbc=False)


@pytest.mark.parametrize(
    ("wrapper", "group"),
    [(eq.GroupAverage, "C(4) * T(2) * S(atom)"), (eq.FrameAverage, "E(2) * S(atom)")],
)
def test_a_numpy_model_gets_and_gives_numpy(wrapper, group):
    def spring(x):
        assert isinstance(x, np.ndarray)
        x -= x.mean(0)
        return float((x**2).sum()), -2 * x

    x = np.random.default_rng(0).normal(size=(7, 2))[::-1]
    contract = eq.Contract(group, "point[atom]", ("scalar", "vector[atom]"))
    strict = wrapper(spring, contract)
    for model in (strict, eq.Relaxed(spring, contract, weight=0.5, cap=1.0)):
        energy, forces = model(x)
        assert isinstance(energy, float)
        assert isinstance(forces, np.ndarray)
        assert energy == pytest.approx(7 * x.var(0).sum(), rel=1e-12)
        np.testing.assert_allclose(forces, 2 * (x.mean(0) - x), atol=1e-12)


@pytest.mark.parametrize("atoms", [molecule("H2O"), bulk("Cu", cubic=True)])
def test_a_model_of_one_container_is_called_with_it(atoms):
    def emt(atoms):
        atoms.calc = EMT()
        stress = atoms.get_stress() if atoms.pbc.all() else None
        return {
            "energy": atoms.get_potential_energy(),
            "forces": atoms.get_forces(),
            "stress": stress,
        }

    atoms.rattle(0.05)
    found = eq.FrameAverage(emt, eq.presets.potential())(atoms)
    assert_close(found, emt(atoms.copy()), check_dtype=False)
    contract = eq.Contract("O(3)", {"v": "vector[atom]"}, "vector[atom]")
    doubled = eq.FrameAverage(lambda sample: 2 * sample["v"], contract)({"v": atoms.positions})
    assert_close(doubled, 2 * atoms.positions)
