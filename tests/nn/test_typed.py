"""Typed parts: what they compute, and what they refuse to build."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from equipact import ContractError, InputError, nn
from tests.suite import assert_holds, perturb


def weights(layer):
    return sum(parameter.numel() for parameter in layer.parameters())


@pytest.mark.parametrize(
    ("group", "source", "target", "maps"),
    [
        ("O(3)", "3*vector", "2*vector", 6),
        ("O(3)", "tensor(2)", "tensor(2)", 3),  # trace, symmetric and antisymmetric parts
        ("O(3)", "tensor(2)", "pseudovector", 1),
        ("O(3)", "vector + pseudovector", "vector", 1),
        ("SO(3)", "vector + pseudovector", "vector", 2),
        ("SO(2)", "vector", "vector", 2),  # a complex number
        ("O(3)", "voigt", 'irreps("0e+2e")', 2),
        ("D(4)", "regular", "regular", 8),
    ],
)
def test_linear_maps_are_as_many_as_theory_says(group, source, target, maps):
    layer = nn.TypedLinear(group, source, target, bias=False).double()
    assert weights(layer) == maps
    assert_holds(layer, (torch.randn(3, layer.in_features).double(),))


def test_a_block_commutes_with_a_mirrored_rotation_applied_by_hand():
    gate = nn.Gate("O(3)", "2*scalar + vector + pseudovector")
    block = nn.TypedSequential(
        nn.TypedLinear("O(3)", "scalar + vector + tensor(2)", gate.in_law),
        gate,
        nn.TypedLayerNorm("O(3)", gate.out_law),
        nn.NormActivation("O(3)", gate.out_law),
    )
    perturb(block.double())
    a, x = -torch.tensor(Rotation.random(random_state=0).as_matrix()), torch.randn(4, 13).double()
    before = torch.block_diag(torch.eye(1), a, torch.kron(a, a))
    after = torch.block_diag(torch.eye(2), a, -a)
    torch.testing.assert_close(block(x @ before.T), block(x) @ after.T)


def test_products_of_two_vectors_are_the_dot_and_the_cross_product():
    layer = nn.TensorProduct("vector", "vector", "scalar + pseudovector")
    for weight in layer.weight:
        weight.data.fill_(1)
    u, v = torch.randn(2, 5, 3)
    expected = [(u * v).sum(1, keepdim=True) / np.sqrt(3), torch.linalg.cross(u, v) / np.sqrt(2)]
    torch.testing.assert_close(layer(u, v), torch.cat(expected, dim=1))


@pytest.mark.parametrize("part", [nn.NormActivation, nn.TypedLayerNorm])
def test_zero_features_have_finite_gradients(part):
    x = torch.zeros(2, 7, requires_grad=True)
    part("O(3)", "scalar + 2*vector")(x).sum().backward()
    assert x.grad.isfinite().all()


def after_linear(layer, law="vector"):
    return nn.TypedSequential(nn.TypedLinear("O(3)", law, law), layer)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.TypedLinear("O(3)", "4*scalar", "vector"), "No linear map"),
        (lambda: nn.TypedLinear("O(3)", "vector", "pseudovector"), "No linear map"),
        (lambda: nn.TypedLinear("E(3)", "point", "point"), "point"),
        (lambda: nn.TypedLinear("S(atom)", "scalar", "scalar"), "moves space"),
        (lambda: nn.TensorProduct("vector", "vector", "vector"), "parities multiply"),
        (lambda: nn.TensorProduct("vector", "scalar", 'irreps("2e")'), "orders"),
        (lambda: nn.NormActivation("O(3)", "voigt"), "changes the length"),
        (lambda: nn.TypedLayerNorm("O(3) * Scale", "vector"), "changes the length"),
        (lambda: after_linear(torch.nn.ReLU()), r"Layer 1 \(ReLU\).*equivariant on vector"),
        (lambda: after_linear(torch.nn.ReLU(), "pseudoscalar"), "on pseudoscalar"),
        (lambda: after_linear(torch.nn.Linear(2, 3), "2*scalar"), "changes the width"),
        (lambda: after_linear(nn.Gate("O(3)", "vector")), "Put a TypedLinear between"),
        (lambda: after_linear(nn.NormActivation("SO(3)", "vector")), r"built for SO\(3\)"),
    ],
)
def test_illegal_parts_are_refused_when_built(build, message):
    with pytest.raises(ContractError, match=message):
        build()


def test_a_plain_activation_is_allowed_on_scalars():
    block = after_linear(torch.nn.ReLU(), "3*scalar")
    assert (block(torch.randn(9, 3)) >= 0).all()


def test_the_identity_is_allowed_on_any_law():
    assert after_linear(torch.nn.Identity())(torch.randn(9, 3)).shape == (9, 3)


def test_a_wrong_width_is_named():
    with pytest.raises(InputError, match=r"2\*vector needs a last axis of 6, got shape \(4, 5\)"):
        nn.NormActivation("O(3)", "2*vector")(torch.zeros(4, 5))
