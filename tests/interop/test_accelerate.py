"""`accelerate` on modules shaped as SevenNet's and MACE's, and on the real ones if installed."""

import copy
import itertools
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.mixing import SumCalculator
from e3nn import o3
from e3nn.nn import FullyConnectedNet
from torch import nn

import equipact as eq
from equipact.interop.acceleration.contraction import SymmetricContraction
from tests.nn.test_tensor_product_conv import gather_and_scatter, product_of
from tests.suite import assert_holds

FEATURES, HARMONICS = o3.Irreps("3x0e+2x1o"), o3.Irreps("0e+1o+2e")


class Convolution(nn.Module):
    """With the attributes and the data flow of SevenNet's."""

    key_x, key_filter, key_weight_input, key_edge_idx = "x", "y", "basis", "edges"

    def __init__(self):
        super().__init__()
        self.convolution = product_of(FEATURES, HARMONICS, top=1)
        self.weight_nn = FullyConnectedNet([2, self.convolution.weight_numel])
        self.denominator = nn.Parameter(torch.tensor([3.0]))

    def forward(self, data):
        operands = data["x"], data["y"], self.weight_nn(data["basis"]), data["edges"].flip(0)
        return data | {"x": gather_and_scatter(self.convolution, *operands) / self.denominator}


class Interaction(nn.Module):
    """With the attributes and the data flow of MACE's."""

    node_attrs_irreps = edge_feats_irreps = o3.Irreps("2x0e")
    node_feats_irreps, edge_attrs_irreps = FEATURES, HARMONICS

    def __init__(self):
        super().__init__()
        self.conv_tp = product_of(FEATURES, HARMONICS, top=1)
        self.conv_tp_weights = nn.Linear(2, self.conv_tp.weight_numel)

    def forward(self, attributes, h, harmonics, basis, edge_index):
        operands = h, harmonics, self.conv_tp_weights(basis), edge_index
        if hasattr(self, "conv_fusion"):
            return self.conv_tp(*operands), None
        return gather_and_scatter(self.conv_tp, *operands), None


class Model(nn.Module):
    def __init__(self, convolution=Convolution, atomic_virial=False):
        super().__init__()
        self.first, self.second = convolution(), Interaction()
        self.force_output = SimpleNamespace(use_atomic_virial=atomic_virial)
        self.embedding = nn.Parameter(torch.randn(3))
        self.contract = eq.Contract("E(3)", "point[atom]", "scalar")

    def energy(self, vectors, edges):
        lengths = vectors.norm(dim=1, keepdim=True)
        y = o3.spherical_harmonics(HARMONICS, vectors, True)
        basis, h = torch.cat([lengths.cos(), lengths.sin()], 1), self.embedding.expand(4, 3)
        h = torch.cat([h, torch.zeros(4, 6).to(h).index_add(0, edges[0], vectors.repeat(1, 2))], 1)
        data = {"x": h, "y": y, "basis": basis, "edges": edges, "edge_vec": vectors}
        return (
            self.first(data)["x"].square().sum() + self.second(None, h, y, basis, edges)[0].norm()
        )

    def forward(self, pos):
        edges = eq.nn.full_graph(4)
        return self.energy(pos[edges[1]] - pos[edges[0]], edges)


POS = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))


def results(model):
    pos = POS.clone().requires_grad_()
    energy = model(pos)
    (slope,) = torch.autograd.grad(energy, pos, create_graph=True)
    return energy, slope, torch.autograd.grad(slope.square().sum(), [*model.parameters()])


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.fixture(autouse=True)
def no_torchscript_warm_up():
    with torch.jit.optimized_execution(False):
        yield


def test_a_calculators_model_keeps_its_results_and_state(capsys):
    model = Model()
    calculator, expected = SimpleNamespace(models=[model]), results(model)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert eq.accelerate(calculator) is calculator
    assert capsys.readouterr().out.splitlines() == [
        "Swapped models[0].first (Convolution)",
        "Swapped models[0].second (Interaction)",
    ]
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    eq.accelerate(model, verbose=False)
    assert not capsys.readouterr().out
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with eq.nn.use_kernels() as paths:
            twin(POS)
        assert paths == {"compiled": 2}
        assert_close(results(twin), expected)
    assert_holds(model.eval(), POS)


def test_a_model_is_found_in_a_sum_of_calculators(capsys):
    holder = EMT()
    holder.model = Model()
    eq.accelerate(SumCalculator([EMT(), holder]))
    assert "Swapped mixer.calcs[1].model.first" in capsys.readouterr().out
    with eq.nn.use_kernels() as paths:
        holder.model(POS)
    assert paths == {"compiled": 2}


def test_torchscript_is_refused_with_a_remedy():
    with pytest.raises(eq.InputError, match="Load its state dict"):
        torch.jit.script(eq.accelerate(Model()))


def test_loading_a_state_dict_with_other_signs_is_followed():
    model, other = eq.accelerate(Model()), Model()
    tables = [table.neg_() for name, table in other.named_buffers() if "w3j" in name]
    assert tables
    twin = copy.deepcopy(model)
    twin.load_state_dict(other.state_dict())
    assert_close(results(twin), results(other))


def test_each_edge_keeps_its_own_gradient_where_atomic_virials_are_given():
    model, edges = Model(atomic_virial=True), eq.nn.full_graph(4)
    vectors = (POS[edges[1]] - POS[edges[0]]).requires_grad_()
    expected = torch.autograd.grad(model.energy(vectors, edges), vectors)
    assert_close(
        torch.autograd.grad(eq.accelerate(model).energy(vectors, edges), vectors), expected
    )


class Reversed(Convolution):
    def forward(self, data):
        return super().forward(data | {"edges": data["edges"].flip(0)})


class Unfused(Interaction):
    def forward(self, attributes, h, harmonics, basis, edge_index):
        return gather_and_scatter(
            self.conv_tp, h, harmonics, self.conv_tp_weights(basis), edge_index
        )


def test_a_swap_that_is_never_called_is_not_claimed(capsys):
    assert not hasattr(eq.accelerate(Unfused()), "conv_fusion")
    assert "did not call the kernel" in capsys.readouterr().out


def test_a_swap_that_changes_the_results_is_undone(capsys):
    model = Model(Reversed)
    expected = results(model)
    eq.accelerate(model)
    assert "Left first (Reversed): its results changed" in capsys.readouterr().out
    assert_close(results(model), expected)


def test_what_is_not_recognized_is_left_and_named(capsys):
    block = Convolution()
    block.convolution = product_of(FEATURES, "2x0e")
    eq.accelerate(nn.ModuleDict({"bare": product_of(FEATURES, HARMONICS), "odd": block}))
    bare, odd, summary = capsys.readouterr().out.splitlines()
    assert bare.startswith("Left bare (TensorProduct)") and "from_e3nn" in bare
    assert odd.startswith("Left odd (Convolution)")
    assert summary == "Swapped nothing."
    with pytest.raises(eq.InputError, match="got str"):
        eq.accelerate("model.pt")


def test_the_symmetric_contraction_is_the_dense_sum():
    irreps, channels = o3.Irreps("0e+1o+2e"), 5
    bases = []
    for result in ("0e", "1o"):
        formulas = [("ijk"[:degree], dict.fromkeys("ijk"[:degree], irreps)) for degree in (3, 2, 1)]
        products = [
            o3.ReducedTensorProducts(f, filter_ir_out=[result], **axes) for f, axes in formulas
        ]
        size = o3.Irrep(result).dim
        bases.append([p.change_of_basis.unflatten(0, (-1, size)).movedim(0, -1) for p in products])
    x = torch.randn(4, channels, irreps.dim)
    weights = [[torch.randn(4, u.shape[-1], channels) for u in by_degree] for by_degree in bases]
    sums = ("mijlk,nkc,nci,ncj,ncl->ncm", "mijk,nkc,nci,ncj->ncm", "mik,nkc,nci->ncm")
    expected = [
        sum(
            torch.einsum(s, u, w, *[x] * (u.ndim - 2)) for s, u, w in zip(sums, us, ws, strict=True)
        )
        for us, ws in zip(bases, weights, strict=True)
    ]
    product = SymmetricContraction([0, 1, 2], [0, 1], bases, channels)
    for kernels in (True, False):
        with eq.nn.use_kernels(kernels):
            found = product(x, torch.cat([*itertools.chain(*weights)], dim=1))
        assert_close(found, torch.cat([part.flatten(1) for part in expected], dim=1))


def sevennet():
    return pytest.importorskip("sevenn.calculator").SevenNetCalculator("7net-0", device="cpu")


def mace(monkeypatch):
    pytest.importorskip("mace")
    monkeypatch.syspath_prepend("benchmarks")
    return pytest.importorskip("kernel_speed").mace_calculator()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("library", ["sevennet", "mace"])
def test_the_real_libraries(library, monkeypatch, capsys):
    theirs = sevennet() if library == "sevennet" else mace(monkeypatch)
    ours, atoms = eq.accelerate(copy.deepcopy(theirs)), bulk("SiC", "zincblende", 4.3).repeat(2)
    assert "Left" not in capsys.readouterr().out
    atoms.rattle(0.1)
    for name in ("energy", "forces", "stress"):
        found, expected = (calculator.get_property(name, atoms) for calculator in (ours, theirs))
        np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
