import numpy as np
import pytest

import equipact as eq
from equipact.groups import Domain, parse_group

QUARTER, CYCLE = [[0, -1, 0], [1, 0, 0], [0, 0, 1]], [[0, 0, 1], [1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    "text",
    [
        *("SO(3)", "O(5)", "T(2)", "SE(3)", "E(4) * S(atom)", "C(8)", "D(1)", "Scale"),
        *("SO(2, axis=z)", "D(6, axis=x)", "D(4) * Shift(2)", "generated(lie=[[[0, 1], [1, 0]]])"),
    ],
)
def test_text_reads_back(text):
    assert str(parse_group(text)) == text


def test_text_and_objects_agree_in_any_order_and_case():
    assert parse_group("s(atom)*e(3)") == eq.E(3) * eq.S("atom")


@pytest.mark.parametrize(
    ("group", "order"),
    [(eq.C(5), 5), (eq.D(4), 8), (eq.D(3, axis="y"), 6), (eq.generated(QUARTER, CYCLE), 24)],
)
def test_finite_groups_are_closed(group, order):
    matrices = np.array([g.matrix for g in group.elements()])
    products = (matrices[:, None] @ matrices).reshape(-1, 1, *matrices.shape[1:])
    assert len(matrices) == order
    assert np.abs(products - matrices).max((2, 3)).min(1).max() < 1e-12


def test_samples_are_uniform():
    rng = np.random.default_rng(0)
    traces = np.array([np.trace(eq.SO(3).sample(rng).matrix) for _ in range(2000)])
    # The character of an irreducible law has mean 0 and mean square 1.
    assert abs(traces.mean()) < 0.1
    assert abs((traces**2).mean() - 1) < 0.1


def test_a_planar_group_keeps_its_axis():
    for probe in eq.O(2, axis=[1, 1, 0]).probes(np.random.default_rng(0), Domain(), 4):
        np.testing.assert_allclose(probe.element.matrix @ [1, 1, 0], [1, 1, 0], atol=1e-12)


def test_permutations_stay_within_each_graph():
    graphs = np.array([0, 1, 0, 1, 1, 2, 0])
    for probe in eq.S("n").probes(np.random.default_rng(0), Domain({"n": graphs}), 8):
        order = probe.element.permutations["n"]
        assert sorted(order) == list(range(7))
        assert (graphs[order] == graphs).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SOO(3)", "Did you mean 'SO'"),
        ("C(100000)", "from 1 to 360"),
        ("SO(1000)", "from 1 to 64"),
        ("C(4) * T(3)", "different dimensions"),
        ("__import__('os').getcwd()", "Cannot read|unknown"),
        ("E(3)" + " * S(a)" * 300, "the limit"),
        ("E(3) " * 30_000, "100,000 characters"),
        ("generated([[2, 0], [0, 1]])", "more than 4,096 elements"),
        ("generated([[0.5, -0.8660254], [0.8660254, 0.5]])", "full float64 precision"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_groups_are_refused_with_a_remedy(text, message):
    with pytest.raises(eq.ContractError, match=message):
        parse_group(text)
