"""The layers, on kernels and in plain torch, against their written formulas and against e3nn."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from benchmarks import graph_formulas as formulas
from benchmarks.timing import peak_bytes
from equipact import InputError, nn
from equipact.errors import ContractError
from equipact.laws.coupling import clebsch_gordan
from equipact.nn.graph import activation, passing
from equipact.nn.graph.pairs import opposite_pairs
from tests.suite import flat, perturb

NODES, WIDTH = 30, 6


@pytest.fixture(autouse=True)
def many_chunks(monkeypatch):
    monkeypatch.setattr(passing, "CHUNK_FLOATS", 1)


def graph(dim=3, shuffled=True):
    """Features, positions and edges with repeats, self-loops and a node that none reaches."""
    edge_index = torch.randint(1, NODES, (2, 700))
    if not shuffled:
        edge_index = edge_index[:, edge_index[1].argsort()]
    return torch.randn(NODES, WIDTH).double(), torch.randn(NODES, dim).double(), edge_index


def derivatives(function, layer, tensors):
    """The value without and with autograd, and its first and second derivatives."""
    with torch.no_grad():
        inferred = flat(function(*tensors))
    tensors = [t.clone().requires_grad_() if t.is_floating_point() else t for t in tensors]
    variables = [t for t in (*tensors, *layer.parameters()) if t.requires_grad]
    value = flat(function(*tensors))
    loss = value.sin().sum()
    first = torch.autograd.grad(loss, variables, retain_graph=True)
    slopes = flat(torch.autograd.grad(loss, variables, create_graph=True))
    return inferred, value, first, torch.autograd.grad(slopes.square().sum(), variables)


def assert_same(layer, formula, *tensors, ours=None):
    perturb(layer.double())
    expected = derivatives(lambda *t: formula(layer, *t), layer, tensors)
    # Training mode picks the plain path for an EGNN whose positions need gradients.
    for kernels, training in [(True, False), (True, True), (False, False)]:
        with nn.use_kernels(kernels) as paths:
            found = derivatives(ours or layer, layer.train(training), tensors)
        torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-7)
        assert ("compiled" in paths) == (kernels and not isinstance(layer, nn.RadialFieldLayer))


@pytest.mark.parametrize("shuffled", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gate": True, "update_coordinates": False},
        {"gate": True, "radial": 5, "cutoff": 2.5, "sum_divisor": 3.0},
        {"cutoff": 2.5},
    ],
    ids=str,
)
def test_egnn_is_its_formula(options, shuffled):
    layer = nn.EGNNLayer(WIDTH, edge_features=2, max_step=1e9, **options)
    assert_same(layer, formulas.egnn, *graph(4, shuffled), torch.randn(700, 2).double())


def test_egnn_with_velocities_is_its_formula():
    layer = nn.EGNNLayer(WIDTH, gate=True, velocities=True, max_step=1e9)
    assert_same(
        layer,
        lambda layer, h, x, edges, vel: formulas.egnn(layer, h, x, edges, vel=vel),
        *graph(),
        torch.randn(NODES, 3).double(),
        ours=lambda h, x, edges, vel: layer(h, x, edges, vel=vel),
    )


def test_gnn_and_radial_field_are_their_formulas():
    h, x, edges = graph()
    attr = torch.randn(700, 1).double()
    assert_same(nn.GNNLayer(WIDTH, edge_features=1), formulas.gnn, h, edges, attr)
    assert_same(nn.RadialFieldLayer(WIDTH, edge_features=1), formulas.radial_field, x, edges, attr)


@pytest.mark.parametrize("edges", ["paired", "one missing", "random"])
def test_schnet_is_its_formula(edges):
    h, x, random = graph()
    paired = nn.radius_graph(x, 2.5)
    chosen = {"paired": paired, "one missing": paired[:, 1:], "random": random}[edges]
    assert_same(nn.SchNetLayer(WIDTH, radial=8, cutoff=2.5), formulas.schnet, h, x, chosen)


def test_schnet_counts_every_self_image():
    x, cell = torch.rand(2, 3).double(), torch.eye(3).double() + 0.1 * torch.rand(3, 3)
    edges, shifts = nn.periodic_graph(x, cell, cutoff=2.0)
    offsets = shifts.double() @ cell
    layer = nn.SchNetLayer(WIDTH, radial=8, cutoff=2.0, sum_divisor=30.0)
    assert_same(
        layer,
        lambda layer, h, x: formulas.schnet(layer, h, x, edges, offsets=offsets),
        torch.randn(2, WIDTH).double(),
        x,
        ours=lambda h, x: layer(h, x, edges, offsets=offsets),
    )


def test_schnet_gives_each_offset_its_own_derivative():
    x, cell = torch.rand(2, 3).double(), 1.5 * torch.eye(3).double()
    edges, shifts = nn.periodic_graph(x, cell, cutoff=2.0)
    h = torch.randn(2, WIDTH).double()
    layer = nn.SchNetLayer(WIDTH, radial=8, cutoff=2.0, sum_divisor=10.0)
    assert_same(
        layer,
        lambda layer, offsets: formulas.schnet(layer, h, x, edges, offsets=offsets),
        shifts.double() @ cell,
        ours=lambda offsets: layer(h, x, edges, offsets=offsets.clone()),
    )


@pytest.fixture
def o3():
    """e3nn, whose tables are exact only when the default dtype is float64."""
    module = pytest.importorskip("e3nn.o3")
    torch.set_default_dtype(torch.float64)
    yield module
    torch.set_default_dtype(torch.float32)


def test_clebsch_gordan_tables_are_e3nns(o3):
    for a, b in np.ndindex(4, 4):
        for c in range(abs(a - b), a + b + 1):
            np.testing.assert_allclose(clebsch_gordan(a, b, c), o3.wigner_3j(a, b, c), atol=1e-12)
    with pytest.raises(ContractError, match="orders 1 to 3, not to 4"):
        clebsch_gordan(1, 2, 4)


@pytest.mark.parametrize("paired", [True, False])
def test_tensor_field_layer_is_e3nns_product_on_each_edge(o3, paired):
    given, wanted = o3.Irreps("3x0e+2x1o+1x1e+2x2e"), o3.Irreps("3x0e+1x0o+2x1o+1x2o+1x3o")
    layer = nn.TensorFieldLayer(
        f'irreps("{given}")',
        f'irreps("{wanted}")',
        max_order=3,
        radial=4,
        cutoff=3.0,
        sum_divisor=5.0,
    )
    harmonics = o3.Irreps.spherical_harmonics(3)
    paths = [
        (field, order, result)
        for field, (_, source) in enumerate(given)
        for _, result in wanted
        for order, (_, y) in enumerate(harmonics)
        if result in source * y
    ]
    arriving = o3.Irreps([(given[field].mul, result) for field, _, result in paths])
    product = o3.TensorProduct(
        *(given, harmonics, arriving),
        [(field, order, k, "uvu", True) for k, (field, order, _) in enumerate(paths)],
        shared_weights=False,
        internal_weights=False,
        compile_left_right=True,
        _optimize_einsums=False,
    )

    def fields(irreps, x):
        parts = zip(irreps, irreps.slices(), strict=True)
        return [(ir, x[:, columns].unflatten(1, (copies, -1))) for (copies, ir), columns in parts]

    def formula(layer, h, x, edge_index):
        j, i = edge_index
        squared = (x[i] - x[j]).square().sum(1, keepdim=True)
        direction = (x[i] - x[j]) / (squared + 1e-6).sqrt()
        y = o3.spherical_harmonics(harmonics, direction, False, "component")
        sent = h / (1 + h.square().mean(1, keepdim=True)).sqrt()
        m = product(sent[j], y, layer.filter(formulas.gaussians(layer, squared)))
        total = formulas.total(m * formulas.envelope(layer, squared), i, len(h)) / layer.sum_divisor
        blocks = fields(given, h) + fields(arriving, total)
        mixed = [
            mix(torch.cat([block for ir, block in blocks if ir == result], dim=1).mT).mT
            for mix, (_, result) in zip(layer.mix, wanted, strict=True)
        ]
        gates = mixed[0][:, :5].sigmoid().split([1, 2, 1, 1], dim=1)
        out = [F.silu(mixed[0][:, 5:]), *(b * g for b, g in zip(mixed[1:], gates, strict=True))]
        out[0], out[2] = out[0] + blocks[0][1], out[2] + blocks[1][1]
        return torch.cat([block.flatten(1) for block in out], dim=1)

    _, x, edges = graph()
    edges = nn.radius_graph(x, 2.0) if paired else edges
    with torch.jit.optimized_execution(False):
        assert_same(layer, formula, torch.randn(NODES, given.dim), x, edges)


def test_opposite_edges_are_paired_across_images_and_in_any_order():
    x, cell = torch.rand(3, 3), 1.3 * torch.eye(3)
    edges, shifts = nn.periodic_graph(x, cell, cutoff=3.0)
    order = torch.randperm(len(shifts))
    (sender, receiver), offsets = edges[:, order], shifts[order].float() @ cell
    first, pair = opposite_pairs(sender, receiver, offsets)
    assert pair.bincount().tolist() == [2] * (len(sender) // 2)
    vectors = x[receiver] - x[sender] - offsets
    assert not torch.zeros(len(first), 3).index_add(0, pair, vectors).any()
    assert torch.equal(pair[first], torch.arange(len(first)))
    offsets[0, 0] += 1e-3
    assert opposite_pairs(sender, receiver, offsets) is None
    assert opposite_pairs(torch.tensor([0, 0]), torch.tensor([1, 1]), None) is None


def test_torch_func_and_forward_mode_agree_with_autograd():
    layer = perturb(nn.EGNNLayer(WIDTH, gate=True).double()).eval()
    h, x, edges = graph()

    def moved(x):
        return layer(h, x, edges)[1][:2]

    jacobian = torch.autograd.functional.jacobian(moved, x)
    torch.testing.assert_close(torch.func.jacrev(moved)(x), jacobian)
    batched = torch.autograd.functional.jacobian(moved, x, vectorize=True)
    torch.testing.assert_close(batched, jacobian)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(moved(forward_ad.make_dual(x, x.cos()))).tangent
    torch.testing.assert_close(tangent, (jacobian * x.cos()).sum((2, 3)))


def test_the_fast_silu_has_torchs_derivatives_to_third_order():
    z = torch.linspace(-30, 30, 41, dtype=torch.float64, requires_grad=True)
    ours, theirs = activation.silu(z).square(), F.silu(z).square()
    for _ in range(3):
        ours, theirs = (
            torch.autograd.grad(y.sum(), z, create_graph=True)[0] for y in (ours, theirs)
        )
        torch.testing.assert_close(ours, theirs)
    found, expected = (
        torch.autograd.functional.hessian(lambda z, f=f: f(z).square().sum(), z, vectorize=True)
        for f in (activation.silu, F.silu)
    )
    torch.testing.assert_close(found, expected)


def test_a_long_step_is_shortened_along_its_own_direction():
    layer = nn.EGNNLayer(WIDTH, max_step=0.5)
    layer.phi_x[2].weight.data.fill_(1e6)
    x = torch.tensor([[0.0, 0.0], [3.0, 4.0]])
    step = layer(torch.ones(2, WIDTH), x, torch.tensor([[0], [1]]))[1] - x
    torch.testing.assert_close(step.abs(), torch.tensor([[0.0, 0.0], [0.3, 0.4]]))


def test_training_keeps_a_fraction_of_the_formulas_memory():
    layers = [nn.EGNNLayer(32, gate=True, update_coordinates=False) for _ in range(3)]
    x, edges = torch.randn(50, 3), nn.full_graph(50)

    def step(function):
        h = torch.randn(50, 32, requires_grad=True)
        for layer in layers:
            h = function(layer, h, x, edges)[0]
        h.sum().backward()

    ours = peak_bytes(lambda: step(nn.EGNNLayer.__call__))
    assert ours < 0.25 * peak_bytes(lambda: step(formulas.egnn))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edge_index": torch.tensor([[0, 1], [1, 3]])}, r"edge_index\[1, 1\] is 3.*0 to 2"),
        ({"edge_index": torch.tensor([[-1], [0]])}, r"edge_index\[0, 0\] is -1"),
        ({"edge_index": torch.zeros(3, 2).long()}, "transpose it"),
        ({"edge_index": torch.zeros(2, 2)}, "must hold integers"),
        ({"edge_index": [[0], [1]]}, "torch.stack"),
        ({"h": torch.zeros(3, 5)}, r"h needs shape \(3, 6\)"),
        ({"x": torch.zeros(1, 3, 3)}, "Dense"),
        ({"edge_attr": torch.zeros(1, 2)}, "edge_features=0"),
        ({"vel": torch.zeros(3, 3)}, "velocities=True"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"h": torch.zeros(3, 6), "x": torch.zeros(3, 3), "edge_index": torch.tensor([[0], [1]])}
    with pytest.raises(InputError, match=message):
        nn.EGNNLayer(6)(**good | change)


def test_a_type_that_no_path_reaches_is_refused():
    with pytest.raises(ContractError, match="is a 1e"):
        nn.TensorFieldLayer("4*scalar", "scalar + pseudovector")
