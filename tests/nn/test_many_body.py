"""The many-body layer's products against e3nn's coefficients, and what they let a network see."""

import pytest
import torch
from e3nn import o3

from equipact import nn
from equipact.models import ManyBodyNetwork, SchNet
from equipact.nn.graph.edges import Edges
from equipact.nn.graph.many_body import Coupling

CHANNELS = 3


def by_formula(triples, weights, x, y):
    """x and y are (rows, components, channels), and weights (rows, paths, channels)."""
    out = x.new_zeros(len(x), (1 + max(c for *_, c in triples)) ** 2, CHANNELS)
    for path, orders in enumerate(triples):
        a, b, c = (slice(n**2, (n + 1) ** 2) for n in orders)
        sharing = sum(other[2] == orders[2] for other in triples)
        table = o3.wigner_3j(*orders, dtype=x.dtype) * ((2 * orders[2] + 1) / sharing) ** 0.5
        out[:, c] += torch.einsum("ijk,nic,njc,nc->nkc", table, x[:, a], y[:, b], weights[:, path])
    return out.flatten(1)


@pytest.mark.parametrize("compiled", [True, False])
def test_products_follow_the_formula(compiled):
    triples = [(0, 0, 0), (0, 1, 1), (1, 1, 0), (1, 2, 1), (2, 2, 0)]
    weights, x, y = (torch.randn(4, rows, CHANNELS).double() for rows in (5, 9, 9))
    with nn.use_kernels(compiled) as paths:
        product = Coupling((2, 2, 1), CHANNELS, convolves=False)
        found = product.multiply(weights.flatten(1), x.flatten(1), y.flatten(1))
    torch.testing.assert_close(found, by_formula(triples, weights, x, y))
    assert ("compiled" in paths) == compiled


@pytest.mark.parametrize("compiled", [True, False])
def test_the_convolution_follows_the_formula(compiled):
    triples = [(0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 0)]
    edges = Edges.build(torch.randn(3, 3), nn.full_graph(3))
    shapes = (6, 2), (4 * CHANNELS, 2), (3, 4, CHANNELS), (6, 4)
    radial, matrix, x, y = (torch.randn(shape).double() for shape in shapes)
    weights = (radial @ matrix.T).view(6, 4, CHANNELS)
    messages = by_formula(triples, weights, x[edges.sender], y[..., None].expand(6, 4, CHANNELS))
    with nn.use_kernels(compiled):
        convolution = Coupling((1, 1, 1), CHANNELS, convolves=True)
        found = convolution.convolve(radial, matrix, x.flatten(1), y, edges)
    expected = torch.stack([messages[edges.receiver == node].sum(0) for node in range(3)])
    torch.testing.assert_close(found, expected)


def test_one_layer_sees_an_angle_that_distances_hide():
    def bent(model, angle):
        angle = torch.tensor(angle)
        pos = torch.tensor([[0, 0, 0], [1, 0, 0], [angle.cos(), angle.sin(), 0]])
        return model(pos, z=torch.tensor([8, 1, 1]))["y"].item()

    options = {"features": 4, "layers": 1, "cutoff": 1.6}  # The ends are never neighbors.
    pairwise, many_body = SchNet(**options), ManyBodyNetwork(max_order=1, **options)
    assert bent(pairwise, 2.0) == pytest.approx(bent(pairwise, 3.0), abs=1e-6)
    assert bent(many_body, 2.0) != pytest.approx(bent(many_body, 3.0), abs=1e-5)
