"""Sound models that a careless change of their input or precision would break."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import equipact as eq
from tests.auditor.parts import VECTORS, Wired, quick


def harmonics(v):
    """The squared harmonics of order 2, in the form that tables give for unit vectors."""
    x, y, z = v.T
    mixed = (x * z) ** 2 + (y * z) ** 2 + (x * y) ** 2
    return ((3 * z**2 - 1) ** 2 / 4 + 3 * mixed + 0.75 * (x**2 - y**2) ** 2)[:, None] * v


def nearly_symmetric(square):
    frames = torch.linalg.qr(square).Q
    return (frames * square[..., :1, :]) @ frames.mT


CASES = {
    "unit vectors": (harmonics, VECTORS, (6, 3), F.normalize),
    "frames": (
        lambda q: q * q[..., :1].square().sum(-2, keepdim=True),  # a frame's columns have length 1
        VECTORS,
        (4, 3, 3),
        lambda a: torch.linalg.qr(a).Q,
    ),
    "stress": (
        torch.linalg.eigvalsh,
        eq.Contract("O(3)", "tensor(2)", "scalar"),
        (4, 3, 3),
        nearly_symmetric,
    ),
    "pair features": (
        lambda a: a.permute(2, 0, 1).triu().sum((1, 2)),
        eq.Contract("S(n)", "scalar[n, n]", "scalar"),
        (5, 5, 2),
        lambda a: a + a.transpose(0, 1),
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_model_may_rely_on_what_its_example_obeys(case, dtype):
    model, contract, shape, prepare = CASES[case]
    raw = torch.randn(shape)
    assert quick(model, contract, prepare(raw).to(dtype)).verdict == "holds"
    assert quick(model, contract, raw.to(dtype)).verdict == "broken"


@pytest.mark.parametrize(("total", "verdict"), [(1.0, "holds"), (1.001, "broken")])
def test_weights_that_sum_to_one(total, verdict):
    contract = eq.Contract("E(3)", ("scalar", "point"), "point")
    example = (total * torch.randn(2, 5).softmax(1), torch.randn(5, 3))
    assert quick(torch.matmul, contract, example).verdict == verdict


@pytest.mark.parametrize(("step", "verdict"), [(torch.sqrt, "holds"), (torch.tril, "broken")])
def test_a_model_that_checks_its_pixel_range(step, verdict):
    def model(image):
        assert 0 <= image.min() <= image.max() <= 1
        return step(image)

    image = torch.randn(1, 1, 7, 7).clamp(0, 1)
    assert eq.audit(model, "dense-image", image).verdict == verdict


def test_a_half_precision_branch_of_a_large_model_is_rounding():
    def wiring(m, v):
        with torch.autocast("cpu", torch.bfloat16):
            mixed = m.mix(v.mT).mT
        return v + 3 * mixed

    model = Wired(wiring, mix=nn.Linear(5, 5, bias=False))
    model.register_buffer("table", torch.zeros(2_100_000, dtype=torch.bool))
    report = quick(model, VECTORS, torch.randn(5, 3))
    assert report.verdict == "holds"
    assert report.results[0].native_defect > 1e-3


def test_an_array_in_the_other_byte_order():
    image = np.random.default_rng(0).normal(size=(6, 6)).astype(">f4")
    assert quick(np.tanh, "dense-image", image, tolerance=np.float32(1e-3)).verdict == "holds"


def test_a_graphs_edge_list_follows_its_declared_edge_values():
    from torch_geometric.data import Data

    graph = Data(
        x=torch.randn(5, 3), edge_index=torch.randint(5, (2, 9)), edge_attr=torch.randn(9, 3)
    )
    contract = eq.Contract("S(n) * S(e)", {"x": "scalar[n]", "edge_attr": "scalar[e]"}, "scalar[n]")
    report = quick(lambda d: d.x.index_add(0, d.edge_index[0], d.edge_attr), contract, graph)
    assert report.verdict == "holds"
