"""What defeats simple checkers, and the cases whose answers are known."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import equipact as eq
from tests.auditor.parts import CLOUD, VECTORS, Wired, chain, gated, quick, sobel

PLANE = eq.Contract("C(4)", "vector", "vector")
STRETCH = torch.diag(torch.tensor([2.0, 1.0], dtype=torch.float64))


@pytest.mark.parametrize(
    ("model", "verdict", "cause"),
    [
        (lambda v: v * math.nan, "inconclusive", "degenerate"),
        (lambda v: v / 0, "inconclusive", "degenerate"),
        (lambda v: 0 * v, "inconclusive", "degenerate"),
        (lambda v: F.dropout(v, 0.3), "inconclusive", "random"),
        (lambda v: -v if np.random.rand() < 0.3 else v, "inconclusive", "random"),
        (lambda v: 1e-4 * v.relu(), "broken", None),
        (lambda v: v + 1e-7 * v.relu(), "broken", None),
        (lambda v: v.clamp(-1, 1), "broken", None),
        (lambda v: v**3, "broken", None),
        (torch.ones_like, "broken", None),
        (lambda v: 1e4 * v, "holds", None),
        (gated, "holds", None),
        (lambda v: gated(v.float()).double(), "holds", None),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_maps_of_vectors(model, verdict, cause, dtype):
    vectors = F.pad(torch.randn(5, 3, dtype=dtype), (0, 0, 0, 1))  # the zero vector too
    report = quick(model, VECTORS, vectors)
    assert (report.verdict, report.cause) == (verdict, cause)
    assert report.status == {"holds": 0, "broken": 1, "inconclusive": 3}[verdict]


@pytest.mark.parametrize("degrees", [30, 90, 180])
def test_the_commutator_of_a_stretch(degrees):
    contract = eq.Contract(eq.C(360 // degrees), "vector", "vector")
    report = quick(lambda v: v @ STRETCH, contract, torch.eye(2).double())
    first = next(attempt for attempt in report.attempts if round(attempt.angle) == degrees)
    expected = math.sqrt(2) * abs(math.sin(math.radians(degrees)))
    assert first.defect * float(STRETCH.norm()) == pytest.approx(expected, abs=1e-12)
    assert report.verdict == ("holds" if degrees == 180 else "broken")


@pytest.mark.parametrize("weight", [0.0, 0.5, 1.0])
def test_a_stretch_mixed_with_its_average(weight):
    turns = torch.from_numpy(np.array([g.matrix for g in eq.C(4).elements()]))
    average = (turns.mT @ STRETCH @ turns).mean(0)
    torch.testing.assert_close(average, 1.5 * torch.eye(2).double())
    mixed = torch.lerp(STRETCH, average, weight)
    angles = torch.arange(16).double() * math.pi / 8
    circle = torch.stack([angles.cos(), angles.sin()], 1)
    report = quick(lambda v: v @ mixed, PLANE, circle)
    squared_defect = (report.attempts[0].defect * float((circle @ mixed).norm())) ** 2 / 16
    assert squared_defect == pytest.approx((1 - weight) ** 2, abs=1e-12)
    assert float((circle @ (mixed - STRETCH)).square().sum(1).mean()) == pytest.approx(
        weight**2 / 4
    )
    assert (report.verdict == "holds") == (weight == 1)


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    scale=st.sampled_from([1e-12, 1e-4, 1.0, 1e4, 1e12]),
    offset=st.sampled_from([0.0, 3.0, -9000.0]),
    distance=st.sampled_from([0.0, 30.0, 1e4]),
    leak=st.sampled_from([0.0, 1e-4, 1.0]),
)
def test_scale_offset_and_origin_do_not_change_a_verdict(scale, offset, distance, leak):
    def energy(pos):
        return scale * (torch.pdist(pos).sum() + leak * (pos - pos.mean(0)).abs().sum() + offset)

    points = torch.randn(6, 3, generator=torch.Generator().manual_seed(0)) + distance
    report = quick(energy, CLOUD, points)
    expected = "broken" if leak else "holds"
    found = {result.factor: result.verdict for result in report.results}
    assert (found["rotation"], found["mirror"], found["translation"]) == (
        expected,
        expected,
        "holds",
    )


@pytest.mark.parametrize(("leak", "verdict"), [(0, "holds"), (1e-2, "broken")])
def test_a_model_that_is_float32_inside_numpy(leak, verdict):
    def energy(pos):
        single = pos.astype(np.float32)
        pairs = np.exp(-np.linalg.norm(single[:, None] - single, axis=-1)).sum()
        return 27.2 * (float(pairs) + leak * np.ptp(pos[:, 0])) - 9000

    assert quick(energy, CLOUD, np.random.default_rng(0).normal(size=(9, 3))).verdict == verdict


def test_bfloat16_is_rounding():
    model = Wired(
        lambda m, p: m.mlp((p[:, None] - p).norm(dim=-1, keepdim=True)).sum((0, 1)),
        mlp=nn.Linear(1, 8),
    )
    report = quick(model.bfloat16(), CLOUD, torch.randn(7, 3).bfloat16())
    assert report.verdict == "holds"
    assert "rounding reaches" in str(report)


@pytest.mark.parametrize(("leak", "verdict"), [(0, "holds"), (1e-5, "broken")])
def test_float32_constants_are_rounding_and_hide_no_leak(leak, verdict):
    from e3nn import o3

    product = o3.FullTensorProduct("2e", "2e", filter_ir_out=["2e"])
    model = Wired(lambda m, x: m.product(x, x) + leak * x.relu(), product=product)
    contract = eq.Contract("O(3)", 'irreps("2e")', 'irreps("2e")')
    report = quick(model.double(), contract, torch.randn(5, 5).double())
    assert report.verdict == verdict
    assert report.defect > 1e-10


def test_an_example_that_no_element_moves_proves_nothing():
    assert quick(lambda v: 2 * v, VECTORS, torch.zeros(4, 3)).verdict == "inconclusive"
    examples = [torch.zeros(4, 3), torch.randn(4, 3)]
    assert quick(lambda v: 2 * v, VECTORS, examples).verdict == "holds"


def test_a_fault_that_a_symmetric_example_hides_is_found_beside_it():
    pair = torch.tensor([[1.0, 2, 3], [-1, -2, -3]])
    report = quick(lambda v: v.sum(0).relu(), VECTORS, pair)
    assert report.verdict == "broken"
    assert report.witness.nearby


def test_a_chiral_term_is_found_beside_a_flat_example():
    flat = torch.randn(5, 3) * torch.tensor([1, 1, 0])
    contract = eq.Contract("E(3)", "point", "scalar")
    report = quick(lambda p: torch.pdist(p).sum() + (p[1:4] - p[0]).det(), contract, flat)
    assert (report.verdict, report.witness.nearby) == ("broken", True)


def test_a_zero_bias_hides_a_fault_until_it_is_perturbed():
    model = chain(a=lambda v: v.mT, mix=nn.Linear(4, 4), b=lambda v: v.mT)
    nn.init.zeros_(model.mix.bias)
    vectors = torch.randn(4, 3)
    report = quick(model, VECTORS, vectors)
    assert (report.verdict, report.witness.perturbed) == ("broken", True)
    assert eq.replay(report.witness, model, VECTORS, vectors) == pytest.approx(
        report.witness.defect
    )


def test_a_filter_that_is_equivariant_by_its_values_holds():
    report = quick(
        sobel(), eq.presets.dense_image(outputs="image(vector)"), torch.randn(1, 1, 9, 9)
    )
    assert report.verdict == "holds"
    assert "values of the weights" in str(report)


def test_edges_are_a_set_with_their_values():
    def edges(pos, turn=1):
        pairs = (torch.cdist(pos, pos) < 2).nonzero().T
        return pairs, (pos[pairs[0]] - pos[pairs[1]]).roll(turn - 1, 0)

    contract = eq.Contract("E(3) * S(n)", "point[n]", ("index(n, edge)", "vector[edge]"))
    points = torch.randn(8, 3)
    assert quick(edges, contract, points).verdict == "holds"
    assert quick(lambda pos: edges(pos, 2), contract, points).verdict == "broken"


def test_a_batch_of_pyg_graphs():
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import GCNConv, global_mean_pool

    graphs = [Data(x=torch.randn(n, 4), edge_index=torch.randint(n, (2, 12))) for n in (5, 7)]
    model = Wired(
        lambda m, d: global_mean_pool(m.conv(d.x, d.edge_index), d.batch), conv=GCNConv(4, 4)
    )
    assert quick(model, eq.presets.graph("scalar"), Batch.from_data_list(graphs)).verdict == "holds"


@pytest.mark.parametrize(("sign", "verdict"), [(-1, "holds"), (1, "broken")])
def test_boosts_keep_only_the_minkowski_norm(sign, verdict):
    contract = eq.Contract(eq.generated(lie=[[0, 1], [1, 0]]), "vector", "scalar")
    assert (
        quick(lambda p: p[:, 0] ** 2 + sign * p[:, 1] ** 2, contract, torch.randn(5, 2)).verdict
        == verdict
    )


def test_a_custom_law():
    angle = eq.custom(lambda g, value: value + math.atan2(g.matrix[1, 0], g.matrix[0, 0]))
    contract = eq.Contract("SO(2)", angle, "vector")
    angles = torch.rand(4)
    assert quick(lambda t: torch.stack([t.cos(), t.sin()], 1), contract, angles).verdict == "holds"
    assert quick(lambda t: torch.stack([t.sin(), t.cos()], 1), contract, angles).verdict == "broken"


@pytest.mark.parametrize(
    ("tolerance", "verdict"),
    [
        (None, "broken"),
        (1e-2, "approximate"),
        (1e-5, "broken"),
        (eq.Tolerance(absolute=5.0), "approximate"),
        (eq.Tolerance(absolute=0.1), "broken"),
        ({"force": 1e-2}, "approximate"),
        ({"length": 1e-2}, "broken"),
    ],
)
def test_tolerances(tolerance, verdict):
    contract = eq.Contract("O(3)", "vector", {"force": "vector", "length": "scalar"})
    report = quick(
        lambda v: {"force": 1000 * v + 1, "length": v.norm(dim=1)},
        contract,
        torch.randn(6, 3),
        tolerance=tolerance,
    )
    assert (report.verdict, report.status) == (verdict, int(verdict == "broken"))


def derivatives(x):
    return torch.gradient(x, dim=(-2, -1))


@pytest.mark.parametrize(
    ("model", "verdict", "cause"),
    [
        (lambda x: torch.hypot(*derivatives(x)), "approximate", "discretisation"),
        (torch.tanh, "approximate", "discretisation"),
        (lambda x: torch.mul(*derivatives(x)).abs(), "broken", "operation"),
        (lambda x: sum(d.abs() for d in derivatives(x)), "broken", "operation"),
    ],
)
def test_exact_quarter_turns_prove_nothing_about_45_degrees(model, verdict, cause):
    report = quick(model, eq.presets.dense_image("C(8)"), torch.randn(1, 1, 21, 21))
    assert (report.verdict, report.cause) == (verdict, cause)
    assert report.results[0].verdict == "holds"
    assert report.status == (3 if verdict == "approximate" else 1)
