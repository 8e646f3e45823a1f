"""Generated kernels against einsum and the formulas, and their guarantees."""

import multiprocessing
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import graph_formulas as formulas
from equipact import Contract, InputError, audit, models, nn
from equipact.nn.kernels import (
    builder,
    edge_mlp_kernels,
    form_kernels,
    multilinear,
    runtime,
    selection,
)
from equipact.nn.kernels.forms import Form, Layout, Path, plain_derivative
from tests.suite import flat, perturb

MULTILINEAR, EDGE_MLP = torch.ops.equipact.multilinear.default, torch.ops.equipact.edge_mlp.default
PERCEPTRON = torch.ops.equipact.perceptron.default
SEEDED = settings(max_examples=40, deadline=None, derandomize=True, database=None)


@contextmanager
def threads(count):
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def empty_tensors_hold_nan():
    """So that a value which a kernel fails to write shows."""
    torch._C._set_deterministic_algorithms(True)
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def no_stray_writes(monkeypatch):
    """Run each kernel on copies of its arrays, between margins that must stay as they were."""
    run, margin, mark = runtime.Kernel.run, 1024, -(2**60)

    def between_margins(kernel, count, work, tensors):
        arrays = {name: tensor.detach().numpy().reshape(-1) for name, tensor in tensors.items()}
        padded = {name: np.pad(a, margin, constant_values=mark) for name, a in arrays.items()}
        run(kernel, count, work, {n: torch.from_numpy(a[margin:]) for n, a in padded.items()})
        for name, array in padded.items():
            assert (array[:margin] == mark).all() and (array[-margin:] == mark).all(), name
            arrays[name][:] = array[margin:-margin]

    monkeypatch.setattr(runtime.Kernel, "run", between_margins)


def random_form(rng, operands, widths):
    """Paths that share fields, with broadcast fields and fields that no path uses."""
    fields = [[(int(rng.integers(0, 4)), 2)] for _ in range(operands)]
    paths = []
    for channels in [*widths, widths[0]]:
        chosen = []
        for own in fields:
            field = (1 if rng.random() < 0.3 else channels, int(rng.integers(1, 4)))
            if field not in own:
                own.append(field)
            chosen.append(own.index(field))
        shape = [own[n][1] for own, n in zip(fields, chosen, strict=True)]
        paths.append(Path(tuple(chosen), rng.normal(size=shape) * (rng.random(shape) < 0.6)))
    return Form([Layout(tuple(own), bool(rng.integers(2))) for own in fields], paths), paths


def value_of(layouts, paths, operands, indices):
    total = sum(0 * operand.sum() for operand in operands)
    for fields, table in paths:
        factors = []
        for n, (layout, operand, index) in enumerate(zip(layouts, operands, indices, strict=True)):
            rows = operand if index is None else operand[index]
            block, shape = rows.split(layout.sizes, 1)[fields[n]], layout.fields[fields[n]]
            block = (
                block.unflatten(1, shape[::-1])
                if layout.channels_last
                else block.unflatten(1, shape).mT
            )
            factors += [block, [10, n, 11]]
        total = total + torch.einsum(torch.tensor(table), list(range(len(fields))), *factors, [])
    return total


def assert_is_einsum(seed, count, widths, entries, dtype):
    rng = np.random.default_rng(seed)
    form, paths = random_form(rng, count, widths)
    choices = [None, *(torch.tensor(rng.integers(0, 5, entries)) for _ in range(2))]
    indices = [choices[rng.integers(3)] for _ in range(count)]
    rows = [entries if index is None else 6 for index in indices]
    exact = [torch.tensor(rng.normal(size=size)) for size in zip(rows, form.widths, strict=True)]
    expected = torch.func.grad(partial(value_of, form.layouts, paths))(exact, indices)
    operands = [operand.to(dtype) for operand in exact]
    targets = rng.permutation(count)[: rng.integers(1, count + 1)].tolist()
    tolerance = {torch.float32: 2e-4, torch.float64: 1e-11}[dtype]
    for n, found in zip(
        targets, MULTILINEAR(form.text, operands, indices, rows, targets), strict=True
    ):
        for result in (found, plain_derivative(form, operands, indices, rows[n], n)):
            torch.testing.assert_close(
                result, expected[n].to(dtype), rtol=tolerance, atol=tolerance
            )


@SEEDED
@given(
    seed=st.integers(0, 2**31),
    count=st.integers(2, 5),
    widths=st.lists(st.integers(1, 50), min_size=1, max_size=3),
    entries=st.sampled_from([0, 1, 23]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_any_derivatives_of_any_form_are_einsums(seed, count, widths, entries, dtype):
    assert_is_einsum(seed, count, widths, entries, dtype)


@pytest.fixture
def no_stored_weights(monkeypatch):
    monkeypatch.setattr(multilinear, "MAX_STORED_FLOATS", -1)


@pytest.mark.parametrize(("shared", "entries"), [(True, 101), (False, 101), (True, 0)])
def test_weights_made_in_tiles_agree_to_third_order(no_stored_weights, shared, entries):
    form = nn.TensorProductConv('irreps("3x0e+2x1o")', 'irreps("0e+1o")')._form
    # Most edges end at node 4, whose row is then longer than a tile. Nodes 0 and 8 have none.
    ends = torch.randint(1, 8, (2, entries))
    ends[1, ::2] = 4
    indices = torch.randint(7, (entries,)) if shared else None, ends[0], None, ends[1]
    sizes = (9 if shared else entries, 5), (9, 9), (entries, 4), (form.widths[0], 5)
    *operands, matrix = everything = [torch.randn(size).double().requires_grad_() for size in sizes]

    def derivatives(variables):
        found = [multilinear.contract(form, operands, indices, 9, matrix)]
        for _ in range(3):
            total = (found[-1] / (1 + found[-1].detach().norm())).square().sum()
            found.append(flat(torch.autograd.grad(total, variables, create_graph=True)))
        return found

    for variables in (everything, operands[:1], operands[2:]):
        with nn.use_kernels(False):
            expected = derivatives(variables)
        torch.testing.assert_close(derivatives(variables), expected, rtol=1e-9, atol=1e-12)


def test_forces_on_a_large_graph_store_no_weights(no_stored_weights, monkeypatch):
    model, pos, shapes = network("tfn"), torch.randn(12, 3), []
    weights = model.connect(pos)[0].shape[1] // 2, model.layers[1].filter[2].out_features
    hooks = (lambda tensor: shapes.append(tensor.shape) or tensor, lambda tensor: tensor)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        found = step(model, pos)
        assert weights not in shapes
        with monkeypatch.context() as patch:
            patch.setattr(multilinear, "MAX_STORED_FLOATS", 10**9)
            torch.testing.assert_close(found, step(model, pos), rtol=1e-4, atol=1e-4)
        assert weights in shapes
    # Batched cotangents take the plain path through what the kernel's forward pass saved.
    jacobian = partial(torch.autograd.functional.jacobian, lambda x: model(x)["q"], pos)
    torch.testing.assert_close(jacobian(vectorize=True), jacobian(), rtol=1e-4, atol=1e-4)


def values_and_gradients(function, layer, h, x, *rest):
    h, x = h.clone().requires_grad_(), x.clone().requires_grad_()
    value = flat(function(h, x, *rest))
    return value, torch.autograd.grad(value.sin().sum(), [h, x, *layer.parameters()])


def assert_is_the_egnn(width, edges, dtype, **options):
    layer = perturb(nn.EGNNLayer(width, max_step=1e9, **options), width**-0.5 / 2).double().eval()
    h, x = torch.randn(40, width).double(), torch.randn(40, 3).double()
    edge_index = torch.randint(1, 39, (2, edges))
    expected = values_and_gradients(partial(formulas.egnn, layer), layer, h, x, edge_index)
    with nn.use_kernels() as paths:
        found = values_and_gradients(layer.to(dtype), layer, h.to(dtype), x.to(dtype), edge_index)
    assert paths == {"compiled": 2}
    error = (flat(found) - flat(expected)).abs().max() / flat(expected).abs().max()
    assert error < {torch.float32: 3e-5, torch.float64: 1e-12}[dtype]


@pytest.mark.parametrize(
    ("width", "edges", "dtype", "options"),
    [
        (1, 97, torch.float64, {"gate": True}),
        (17, 0, torch.float32, {"gate": True, "cutoff": 2.0}),
        (83, 2500, torch.float64, {"gate": True, "cutoff": 2.0, "radial": 19, "sum_divisor": 9.0}),
        (128, 300, torch.float32, {"gate": True, "update_coordinates": False}),
        (512, 29, torch.float64, {"radial": 2}),
    ],
    ids=str,
)
def test_the_fused_edge_mlp_at_any_width(width, edges, dtype, options):
    assert_is_the_egnn(width, edges, dtype, **options)


@pytest.mark.parametrize(
    ("rows", "widths", "dtype"),
    [
        (0, (3, 8, 8), torch.float32),
        (101, (50, 37, 1), torch.float32),
        (13, (1, 512, 19), torch.float64),
    ],
    ids=str,
)
def test_the_fused_perceptron_at_any_width(rows, widths, dtype):
    first, last = (torch.nn.Linear(*widths[n : n + 2], dtype=dtype) for n in (0, 1))
    x = torch.randn(rows, widths[0], dtype=dtype)
    x[:1, 0] = torch.nan
    with torch.no_grad():
        given = [x, first.weight.T, first.bias, last.weight.T, last.bias]
        expected = last(torch.nn.functional.silu(first(x)))
        torch.testing.assert_close(PERCEPTRON(*given), expected, equal_nan=True)
        with pytest.raises(InputError, match="w2 needs shape"):
            PERCEPTRON(*given[:3], given[3][1:], given[4])


def test_schnet_predicts_alike_with_and_without_gradients():
    model, pos = perturb(network("schnet"), 0.1), torch.randn(9, 3)
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        found = model(pos)
    assert "equipact::perceptron" in {event.name for event in profile.function_events}
    torch.testing.assert_close(found, model(pos))


@pytest.mark.parametrize("registers", [(128, 32), (256, 16), (512, 32)], ids=str)
def test_other_processors_vector_widths(monkeypatch, registers):
    monkeypatch.setattr(builder, "host_registers", lambda: builder.Registers(*registers))
    kernels = (
        *(form_kernels.derivative_kernel, form_kernels.transpose_kernel),
        *(edge_mlp_kernels.forward_kernel, edge_mlp_kernels.backward_kernel),
    )
    for kernel in kernels:
        kernel.cache_clear()
    assert_is_einsum(1, 4, [37, 3], 23, torch.float32)
    assert_is_the_egnn(37, 200, torch.float32, gate=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_compiled_silu_is_torchs_at_every_size(dtype):
    sizes = torch.cat([torch.logspace(-20, 30, 201), torch.linspace(0, 80, 801)]).to(dtype)
    z = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan])])
    ends = torch.arange(len(z))
    # With W₂ = 1 and b₂ = 0, each node gets silu(silu(z)).
    given = (
        torch.stack([z, torch.zeros_like(z)], 1),
        z.new_zeros(len(z), 0),
        None,
        z.new_tensor([1, 0]),
    )
    found = EDGE_MLP(*given, ends, ends, False, False, False)[0][:, 0]
    expected = torch.nn.functional.silu(torch.nn.functional.silu(z))
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(found, expected, rtol=16 * eps, atol=1e-30, equal_nan=True)


def network(name):
    options = {"features": 24, "layers": 2, "species": 0, "cutoff": 1.5}
    return models.graph_network(name, outputs={"q": "scalar[atom]"}, **options).eval()


def step(model, pos):
    pos = pos.clone().requires_grad_()
    values = model(pos)["q"]
    return values, torch.autograd.grad(values.sum(), pos)


def convolution_step():
    conv = nn.TensorProductConv('irreps("20x0e+12x1o")', 'irreps("0e+1o+2e")')
    sizes = (200, 56), (5000, 9), (5000, conv.weight_numel)
    operands = [torch.randn(size, requires_grad=True) for size in sizes]
    edge_index = torch.randint(200, (2, 5000))

    def run():
        result = conv(*operands, edge_index)
        return result, torch.autograd.grad(result, operands, result)

    return run


def edge_mlp_step():
    sizes = (200, 64), (5000, 1), (5000, 1), (32 * 35 + 1,)
    operands = [torch.randn(size, requires_grad=True) for size in sizes]
    edge_index = torch.randint(200, (2, 5000))

    def run():
        result = EDGE_MLP(*operands, *edge_index, True, False, True)[0]
        return result, torch.autograd.grad(result, operands, result)

    return run


@pytest.mark.parametrize("make", [convolution_step, edge_mlp_step])
def test_results_are_the_same_bits_on_any_number_of_threads(make):
    run = make()
    expected = run()
    for count in (1, 2, 3):
        with threads(count):
            torch.testing.assert_close(run(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["egnn", "schnet", "tfn"])
def test_nan_reaches_the_nodes_that_it_reaches_in_plain_torch(name):
    model = models.graph_network(name, outputs={"q": "scalar[atom]"}, node_features=1, layers=1)
    h, chain = torch.tensor([[torch.nan], [0], [1], [2]]), torch.tensor([[0, 1, 2], [1, 2, 3]])
    found = model(torch.randn(4, 3), h=h, edge_index=chain)["q"]
    assert found.isnan().tolist() == [True, True, False, False]


class Predictions(torch.utils.data.Dataset):
    def __init__(self, models, pos):
        self.models, self.pos = models, pos

    def __len__(self):
        return len(self.models)

    def __getitem__(self, number):
        return flat(step(self.models[number], self.pos)).detach()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes).*")
def test_a_forked_worker_runs_old_kernels_and_compiles_new_ones():
    data = Predictions([network("egnn"), network("schnet")], 1.5 * torch.randn(300, 3))
    with threads(2):
        data[0]
        options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
        found = list(torch.utils.data.DataLoader(data, batch_size=None, **options))
    torch.testing.assert_close(found, [data[0], data[1]], rtol=1e-4, atol=1e-4)


class Faulty(torch.nn.Module):
    """Every kind of kernel comes before the fault, and one after it."""

    def __init__(self):
        super().__init__()
        law = 'irreps("4x0e+4x1o")'
        self.egnn, self.schnet = nn.EGNNLayer(4), nn.SchNetLayer(4)
        self.first, self.last = nn.TensorFieldLayer("4*scalar", law), nn.TensorFieldLayer(law, law)
        self.fault = torch.nn.Tanh()

    def forward(self, pos):
        graph = pos, nn.full_graph(len(pos))
        h = self.schnet(self.egnn(pos.new_ones(len(pos), 4), *graph)[0], *graph)
        return self.last(self.fault(self.first(h, *graph)), *graph)[:, :4].sum()


def test_the_auditor_finds_a_fault_between_kernels():
    contract = Contract("E(3)", "point[atom]", "scalar")
    with nn.use_kernels() as paths:
        report = audit(Faulty().eval(), contract, torch.randn(6, 3), trials=2)
    assert (report.verdict, report.suspects[0].module) == ("broken", "fault")
    assert set(paths) == {"compiled"}


def test_the_counter_says_which_path_ran_and_why(monkeypatch):
    model, pos = network("schnet"), torch.randn(6, 3)

    def paths_of(call, enabled=True):
        with nn.use_kernels(enabled) as paths:
            call()
        return dict(paths)

    with nn.use_kernels(False) as outer:
        assert paths_of(lambda: model(pos)) == {"compiled": 2}
        model(pos)
    assert outer == {"compiled": 2, "plain: kernels are switched off": 2}
    assert "torch.func" in str(paths_of(lambda: torch.func.jacrev(model)(pos)))
    assert "wider than 512" in str(
        paths_of(lambda: nn.GNNLayer(513)(torch.ones(2, 513), nn.full_graph(2)))
    )
    expected = model(pos)
    with monkeypatch.context() as patch:
        patch.setattr(selection, "_INSTALLED", False)
        assert "equipact[fast]" in str(paths_of(lambda: model(pos)))
        torch.testing.assert_close(model(pos), expected)
    model.bfloat16()
    assert paths_of(lambda: model(pos.bfloat16())) == {"plain: the dtype is torch.bfloat16": 2}


def test_the_environment_sets_the_default(monkeypatch):
    monkeypatch.setenv("EQUIPACT_KERNELS", "0")
    assert not selection._Mode().enabled


def test_forces_skip_the_gradients_of_weights(monkeypatch):
    asked, compile_kernel = [], edge_mlp_kernels.backward_kernel

    def spy(mlp, to_inputs, to_weights, dtype):
        asked.append(to_weights)
        return compile_kernel(mlp, to_inputs, to_weights, dtype)

    monkeypatch.setattr("equipact.nn.kernels.edge_mlp.backward_kernel", spy)
    model, pos = network("egnn"), torch.randn(6, 3)
    step(model, pos)
    model(pos)["q"].sum().backward()
    assert asked == [False, False, True, True]


SCALING = Form([Layout(((3, 1),))] * 3, [Path((0, 0, 0), np.ones((1, 1, 1)))])


def multilinear_arguments():
    operands = [torch.randn(2, 3, requires_grad=True), torch.randn(4, 3), None]
    indices = [None, torch.tensor([3, 0]), torch.tensor([1, 1])]
    return {
        "form": SCALING.text,
        "operands": operands,
        "indices": indices,
        "rows": [2, 4, 5],
        "targets": [2],
        "matrix": None,
    }


def edge_mlp_arguments():
    floats = {"projected": (4, 6), "inputs": (2, 1), "envelope": (2, 1), "weights": (15,)}
    return {
        **{name: torch.randn(size, requires_grad=True) for name, size in floats.items()},
        **{"sender": torch.tensor([3, 0]), "receiver": torch.tensor([1, 1])},
        **{"gate": False, "strength": False, "keep": True},
    }


@pytest.mark.parametrize(
    ("operator", "arguments"),
    [(MULTILINEAR, multilinear_arguments), (EDGE_MLP, edge_mlp_arguments)],
)
def test_operators_are_registered_as_torch_asks(operator, arguments):
    assert set(torch.library.opcheck(operator, tuple(arguments().values())).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": [None, torch.tensor([4, 0]), torch.tensor([1, 1])]}, "Index 1.*0 to 3"),
        ({"indices": [None, torch.tensor([3, 0]), torch.tensor([1, -1])]}, "Index 2.*0 to 4"),
        ({"indices": [None, torch.tensor([3, 0]).int(), torch.tensor([1, 1])]}, "int64"),
        ({"indices": [None, torch.tensor([3]), torch.tensor([1, 1])]}, "needs 2 int64"),
        ({"indices": [None, torch.tensor([3, 0]), None]}, "each of 2 entries"),
        ({"operands": [torch.ones(2, 3), torch.ones(4, 2), None]}, r"shape \(4, 3\)"),
        ({"operands": [torch.ones(2, 3), torch.ones(4, 3).double(), None]}, "dtype"),
        ({"operands": [torch.ones(2, 3).half(), torch.ones(4, 3).half(), None]}, "float32 or"),
        ({"operands": [torch.ones(2, 3), None, None]}, "lone target"),
        ({"rows": [2, 9, 5]}, r"shape \(9, 3\)"),
        ({"targets": [3]}, "targets"),
        ({"matrix": torch.ones(3, 513)}, "Multiply by a matrix"),
        ({"matrix": torch.ones(2, 3)}, r"matrix needs shape \(3, 3\)"),
        ({"matrix": torch.ones(3, 4)}, r"Operand 0 needs shape \(2, 4\)"),
        ({"targets": [2, 2]}, "targets"),
        ({"form": SCALING.text.replace("[3, 1]", "[4, 1]", 1)}, "cannot join"),
    ],
)
def test_the_multilinear_operator_checks_its_own_arguments(change, message):
    with pytest.raises(InputError, match=message):
        MULTILINEAR(*(multilinear_arguments() | change).values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sender": torch.tensor([4, 0])}, "sender.*0 to 3"),
        ({"receiver": torch.tensor([-1, 0])}, "receiver.*0 to 3"),
        ({"receiver": torch.tensor([1])}, "needs 2 int64"),
        ({"projected": torch.ones(4, 7)}, "projected needs"),
        ({"envelope": torch.ones(1, 1)}, "envelope needs"),
        ({"gate": True}, "weights needs"),
        ({"projected": torch.ones(4, 2000)}, "1 to 512"),
    ],
)
def test_the_edge_mlp_operator_checks_its_own_arguments(change, message):
    with pytest.raises(InputError, match=message):
        EDGE_MLP(*(edge_mlp_arguments() | change).values())


@pytest.mark.parametrize("name", ["egnn", "schnet", "tfn"])
def test_compiled_and_exported_networks_run_the_kernels_and_train(name):
    model, pos = network(name), torch.randn(6, 3)
    edges = {"edge_index": nn.full_graph(6)}
    expected = step(partial(model, **edges), pos)
    torch.compiler.reset()
    exported = torch.export.export(model, (pos,), edges).module()
    for twin in (torch.compile(model, backend="aot_eager", fullgraph=True), exported):
        torch.testing.assert_close(step(partial(twin, **edges), pos), expected)
    with nn.use_kernels(False):
        portable = torch.export.export(model, (pos,), edges).module()
    torch.testing.assert_close(step(partial(portable, **edges), pos), expected)
    operator = "equipact.edge_mlp" if name == "egnn" else "equipact.multilinear"
    assert operator in exported.code
    assert operator not in portable.code
