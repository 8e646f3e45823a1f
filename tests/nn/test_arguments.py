"""Graph, typed and image layers refuse the same mistake in the same words."""

import math

import numpy as np
import pytest
import torch

import equipact as eq
from equipact import InputError, models, nn

POS, Z = torch.eye(3), torch.ones(3, dtype=torch.long)
BYTES = torch.zeros(1, 1, 3, 3, dtype=torch.uint8)


def network():
    return models.EGNN(features=4, layers=1, cutoff=2.0)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: nn.EGNNLayer(8.0), "features must be one whole number"),
        (lambda: nn.knn_graph(POS, 1.5), "k must be one whole number"),
        (lambda: models.SchNet(node_features=-1), "node_features must be one whole number"),
        (lambda: models.UNet(width=8.0), "width must be one whole number"),
        (lambda: models.EGNN(cutoff="5"), "cutoff must be positive and finite, got '5'"),
        (lambda: nn.TypedLayerNorm("O(3)", "vector", eps=0), "eps must be positive"),
        (lambda: nn.FieldBatchNorm2d("C(4)", "vector", eps=0), "eps must be positive"),
        (lambda: nn.BlurPool2d("C(4)", "vector", sigma=math.inf), "sigma must be positive"),
        (lambda: nn.FieldBatchNorm2d("C(4)", "vector", momentum=9), "momentum must lie between"),
        (lambda: models.EGNN(pool="means"), "no pool 'means'. Did you mean 'mean'"),
        (lambda: network()(POS, z=Z.numpy()), "z must be a tensor, got ndarray"),
        (lambda: network()(POS, z=[1, 1, 1]), "z must be a tensor, got list"),
        (lambda: network()(POS, z=Z, cell=np.eye(3)), "cell must be a tensor"),
        (lambda: network()(POS, z=Z, batch=[0, 0, 0]), "batch must be a tensor"),
        (lambda: network()(POS.long(), z=Z), "pos must hold floating-point"),
        (lambda: nn.TypedLinear("O(3)", "vector", "vector")(BYTES), "x must hold floating-point"),
        (lambda: nn.GroupConv2d("C(4)", "scalar", "vector", 3)(BYTES), "x must hold floating"),
    ],
)
def test_mistakes_are_named(act, message):
    with pytest.raises(InputError, match=message):
        act()


def test_a_layer_with_one_input_has_one_law():
    assert nn.TypedLinear("C(4)", "2*vector", "vector").contract.inputs == 2 * eq.vector
    assert nn.NormPool2d("C(4)", "2*vector").contract.inputs == eq.image(2 * eq.vector)
