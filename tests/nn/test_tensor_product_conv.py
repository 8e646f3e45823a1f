"""TensorProductConv against e3nn and finite differences."""

import io

import pytest
import torch
from e3nn import o3
from hypothesis import given, settings
from hypothesis import strategies as st

import equipact as eq
from equipact.nn import TensorProductConv, use_kernels
from tests.suite import assert_holds, flat

EDGE_WEIGHTS = {"shared_weights": False, "internal_weights": False}
FIELDS = st.tuples(st.integers(1, 37), st.tuples(st.integers(0, 3), st.sampled_from([1, -1])))


def product_of(irreps, harmonics, top=3, merged=False, **options):
    irreps, harmonics, results, steps = o3.Irreps(irreps), o3.Irreps(harmonics), [], []
    for i, (copies, source) in enumerate(irreps):
        for j, (_, harmonic) in enumerate(harmonics):
            for result in ((copies, ir) for ir in source * harmonic if ir.l <= top):
                if merged and result in results:
                    steps.append((i, j, results.index(result), "uvu", True))
                else:
                    steps.append((i, j, len(results), "uvu", True))
                    results.append(result)
    options = EDGE_WEIGHTS | {"_optimize_einsums": False} | options
    return o3.TensorProduct(irreps, harmonics, o3.Irreps(results), steps[::-1], **options)


def gather_and_scatter(product, h, harmonics, weights, edge_index):
    messages = product(h[edge_index[0]], harmonics, weights)
    return h.new_zeros(len(h), product.irreps_out.dim).index_add(0, edge_index[1], messages)


def operands_of(conv, atoms, edges, dtype=torch.float64):
    sizes = zip((edges, atoms, edges), conv._form.widths, strict=False)
    weights, h, harmonics = (torch.randn(size, dtype=dtype, requires_grad=True) for size in sizes)
    return [h, harmonics, weights], torch.randint(max(atoms, 1), (2, edges))


def three_orders(function, operands, *rest):
    found = [function(*operands, *rest)]
    for _ in range(2):
        found.append(
            flat(torch.autograd.grad(found[-1].square().sum(), operands, create_graph=True))
        )
    return found


def assert_agree(found, expected, tolerance):
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape
        assert (a - b).norm() <= tolerance * b.norm()


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(
    irreps=st.lists(FIELDS, min_size=1, max_size=3),
    order=st.integers(0, 3),
    merged=st.booleans(),
    normalization=st.sampled_from(["component", "norm"]),
    edges=st.integers(1, 30),
    sort_by=st.sampled_from([None, 0, 1]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_values_and_derivatives_are_e3nns(
    irreps, order, merged, normalization, edges, sort_by, dtype
):
    torch.manual_seed(0)
    harmonics = o3.Irreps.spherical_harmonics(order)
    product = product_of(irreps, harmonics, 3, merged, irrep_normalization=normalization).to(dtype)
    conv = TensorProductConv.from_e3nn(product)
    operands, edge_index = operands_of(conv, 6, edges, dtype)
    if sort_by is not None:
        edge_index = edge_index[:, edge_index[sort_by].argsort()]
    with torch.jit.optimized_execution(False):
        expected = three_orders(lambda *x: gather_and_scatter(product, *x), operands, edge_index)
    for kernels in (True, False):
        with use_kernels(kernels):
            assert_agree(three_orders(conv, operands, edge_index), expected, 1e-5)


def test_the_constructor_gives_e3nns_sorted_paths():
    conv = TensorProductConv('irreps("3x0e+2x1o")', 'irreps("0e+1o")', keep="scalar + vector")
    steps = [(0, 0, 0), (1, 1, 1), (0, 1, 2), (1, 0, 3)]
    product = o3.TensorProduct(
        *("3x0e+2x1o", "0e+1o", "3x0e+2x0e+3x1o+2x1o"),
        [(*step, "uvu", True) for step in steps],
        **EDGE_WEIGHTS,
    )
    operands, edge_index = operands_of(conv, 4, 9, torch.float32)
    expected = gather_and_scatter(product, *operands, edge_index)
    torch.testing.assert_close(conv(*operands, edge_index), expected)
    assert conv.out_law == eq.irreps("5x0e+5x1o")


def test_signs_come_from_the_product_and_tables_are_exact_in_float64():
    product = product_of("2x1o+0x0e+2x2e", "1o+2e", top=2)
    for name, table in product.named_buffers():
        if "w3j" in name:
            table.neg_()
    conv = TensorProductConv.from_e3nn(product)
    operands, edge_index = operands_of(conv, 4, 9, torch.float32)
    expected = gather_and_scatter(product, *operands, edge_index)
    torch.testing.assert_close(conv(*operands, edge_index), expected)
    names = ("h", "harmonics", "weights", "edge_index")
    example = dict(zip(names, [*(x.detach().double() for x in operands), edge_index], strict=True))
    assert_holds(conv, example)


@pytest.fixture
def conv():
    return TensorProductConv('irreps("3x0e+2x1o")', 'irreps("0e+1o")')


@pytest.mark.parametrize("kernels", [True, False])
def test_finite_differences_to_third_order(conv, kernels):
    operands, edge_index = operands_of(conv, 3, 4)

    def value(*operands):
        return conv(*operands, edge_index)

    def slopes(*operands):
        return torch.autograd.grad(value(*operands).square().sum(), operands, create_graph=True)

    with use_kernels(kernels):
        checks = {"check_batched_grad": True, "check_forward_ad": True}
        assert torch.autograd.gradcheck(value, operands, **checks)
        assert torch.autograd.gradgradcheck(value, operands, fast_mode=True)
        assert torch.autograd.gradgradcheck(slopes, operands, fast_mode=True)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("atoms", [0, 3])
def test_no_edges_give_zeros(conv, atoms, kernels):
    operands, edge_index = operands_of(conv, atoms, 0)
    with use_kernels(kernels):
        results = three_orders(conv, operands, edge_index)
    assert results[0].shape == (atoms, 36)
    assert not flat(results).any()


def test_strided_operands_and_shared_weights(conv):
    (h, harmonics, weights), edge_index = operands_of(conv, 4, 9)
    rows = torch.randint(5, (9,))
    expected = three_orders(lambda w: conv(h, harmonics, w[rows], edge_index), [weights])
    strided = h.T.contiguous().T, harmonics.repeat(1, 2)[:, :4]
    edges = edge_index.int().T.contiguous().T
    found = three_orders(lambda w: conv(*strided, w, edges, weight_index=rows), [weights])
    assert_agree(found, expected, 1e-12)


def test_tensors_whose_values_are_not_in_memory(conv):
    (h, harmonics, weights), edge_index = operands_of(conv, 4, 9)
    expected = conv(-h, harmonics, weights, edge_index)
    found = conv(torch._neg_view(h), harmonics, weights, torch._neg_view(-edge_index))
    torch.testing.assert_close(found, expected)
    assert not torch.autograd.grad(found.sgn().sum(), h)[0].any()
    weights.untyped_storage().resize_(0)
    with pytest.raises(eq.InputError, match="no storage"):
        conv(h, harmonics, weights, edge_index)


def test_torch_func_agrees_with_the_kernels(conv):
    (h, harmonics, weights), edge_index = operands_of(conv, 3, 4)

    def energy(h):
        return conv(h, harmonics, weights, edge_index).sin().sum()

    torch.testing.assert_close(
        torch.func.hessian(energy)(h), torch.autograd.functional.hessian(energy, h)
    )
    torch.testing.assert_close(torch.func.vmap(energy)(torch.stack([h, -h]))[1], energy(-h))


@pytest.mark.parametrize("kernels", [True, False])
def test_compile_and_autocast(conv, kernels):
    (h, harmonics, weights), edge_index = operands_of(conv, 3, 4, torch.float32)
    expected = conv(h, harmonics, weights, edge_index)
    torch.compiler.reset()
    with use_kernels(kernels):
        compiled = torch.compile(conv, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(h, harmonics, weights, edge_index), expected)
        with torch.autocast("cpu", torch.bfloat16):
            assert_agree([conv(h, harmonics, weights.bfloat16(), edge_index)], [expected], 0.02)


@pytest.mark.parametrize("kernels", [True, False])
def test_a_saved_export_takes_graphs_of_other_sizes(conv, kernels):
    operands, edge_index = operands_of(conv, 3, 4)
    atoms, edges = torch.export.dims("atoms", "edges")
    shapes = {0: atoms}, {0: edges}, {0: edges}, {1: edges}
    with use_kernels(kernels):
        program = torch.export.export(conv, (*operands, edge_index), dynamic_shapes=shapes)
    torch.export.save(program, file := io.BytesIO())
    operands, edge_index = operands_of(conv, 7, 19)
    loaded = torch.export.load(file).module()
    torch.testing.assert_close(loaded(*operands, edge_index), conv(*operands, edge_index))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edge_index": torch.tensor([[0, 3], [1, 1]])}, r"edge_index\[0, 1\] is 3"),
        ({"edge_index": torch.tensor([[0], [1]])}, "harmonics needs a row for each of 1 edges"),
        ({"h": torch.ones(3, 8)}, r"h needs shape \(atoms, 9\)"),
        ({"h": [1.0]}, "h must be a tensor"),
        ({"weights": torch.ones(14)}, r"weights needs shape \(edges, 14\)"),
        ({"weights": torch.ones(1, 14)}, "weights needs a row for each of 2 edges"),
        ({"harmonics": torch.ones(2, 4).double()}, r"harmonics.to\(h\)"),
        ({"weight_index": torch.tensor([0, 2])}, r"weight_index\[1\] is 2"),
    ],
)
def test_bad_arguments_are_named(conv, change, message):
    good = {"h": torch.ones(3, 9), "harmonics": torch.ones(2, 4), "weights": torch.ones(2, 14)}
    with pytest.raises(eq.InputError, match=message):
        conv(**good | {"edge_index": torch.tensor([[0, 2], [1, 1]])} | change)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TensorProductConv("vector", "2*vector"), "one copy"),
        (lambda: TensorProductConv("scalar", "scalar", keep="vector"), "No product"),
        (lambda: TensorProductConv.from_e3nn(torch.nn.Linear(1, 1)), "got Linear"),
        (
            lambda: TensorProductConv.from_e3nn(o3.FullyConnectedTensorProduct("0e", "0e", "0e")),
            "'uvw'",
        ),
        (
            lambda: TensorProductConv.from_e3nn(product_of("0e", "0e", shared_weights=True)),
            "each edge",
        ),
    ],
)
def test_what_is_no_convolution_is_refused(build, message):
    with pytest.raises(eq.EquipactError, match=message):
        build()
