import pytest
import torch
import torchvision
from torch import nn
from torch.testing import assert_close

import equipact as eq
from tests.symmetrize.clouds import CLOUDS, Plain, orthogonal

CUBE = eq.generated([[0, -1, 0], [1, 0, 0], [0, 0, 1]], [[0, 0, 1], [1, 0, 0], [0, 1, 0]])


def square_poses(images):
    return [pose.rot90(k, (-2, -1)) for pose in (images, images.flip(-1)) for k in range(4)]


@pytest.mark.parametrize(("size", "calls"), [((32, 32), 1), ((33, 24), 2)])
def test_a_resnet_becomes_invariant_in_few_calls(size, calls):
    resnet, seen = torchvision.models.resnet18(num_classes=5).eval(), []
    model = eq.GroupAverage(resnet, eq.Contract("D(4)", "image", "scalar"))
    images = torch.rand(2, 3, *size)
    with torch.no_grad():
        expected = torch.stack([resnet(pose) for pose in square_poses(images)]).mean(0)
        resnet.register_forward_hook(lambda *_: seen.append(1))
        for pose in square_poses(images)[::3]:
            assert_close(model(pose), expected)
    assert model.exact
    assert len(seen) == 3 * calls


@pytest.mark.parametrize("batched", [False, True])
def test_a_flow_field_turns_with_its_image(batched):
    contract = eq.Contract("C(4)", {"input": "image"}, "image(vector)")
    model = eq.GroupAverage(nn.Conv2d(1, 2, 3, padding=1), contract, batched=batched)
    images = torch.rand(2, 1, 5, 6)
    right, down = model(images).rot90(1, (-2, -1)).unbind(1)
    assert_close(model(input=images.rot90(1, (-2, -1))), torch.stack([down, -right], 1))


@pytest.mark.parametrize("points", [3, 7])
def test_translations_and_permutations_join_a_finite_group(points):
    outputs = ("scalar", "point[atom]", "tensor(2)")
    model = eq.GroupAverage(
        Plain(points), eq.Contract(CUBE * eq.T(3) * eq.S("atom"), "point[atom]", outputs)
    )
    x, order = torch.randn(points, 3).double(), torch.arange(points).roll(1)
    number, moved, _ = model(x)
    assert_close(model(x[order].roll(1, 1) + 3)[:2], (number, moved[order].roll(1, 1) + 3))


def test_cyclic_shifts():
    network = nn.Sequential(nn.Flatten(), nn.Linear(24, 3), nn.Tanh())
    model = eq.GroupAverage(network, eq.Contract("D(1) * Shift(2)", "image", "scalar"))
    images = torch.rand(2, 1, 4, 6)
    assert_close(model(images.roll((2, 4), (2, 3)).flip(-1)), model(images))


def test_a_sampled_group_is_labelled_approximate_and_improves_with_samples():
    contract = eq.Contract("O(3)", "vector[atom]", ("scalar", "vector[atom]", "tensor(2)"))
    network, x, matrix = Plain(6), CLOUDS["generic"], orthogonal(1)

    def defect(samples):
        model = eq.GroupAverage(network, contract, samples=samples)
        assert not model.exact
        assert "approximate" in repr(model)
        return (model(x @ matrix.T)[1] - model(x)[1] @ matrix.T).norm()

    assert 0 < defect(256) < defect(4) / 3
    assert not eq.GroupAverage(nn.Identity(), eq.Contract("C(8)", "image", "image")).exact


def test_a_model_that_reduces_over_the_batch_is_called_pose_by_pose():
    model = eq.GroupAverage(lambda x: x[..., 0, 0].sum(), eq.Contract("C(2)", "image", "scalar"))
    images = torch.rand(3, 1, 2, 2)
    assert_close(model(images), (images[..., 0, 0].sum() + images[..., 1, 1].sum()) / 2)


def test_other_arguments_and_outputs_pass_through_and_inputs_are_not_edited():
    def network(images, gain):
        return {"scores": images.mul_(gain)[:, 0, 0], "note": "kept"}

    contract = eq.Contract(
        "D(1)", {"images": "image", "gain": "fixed"}, {"scores": "labels(flip=[1, 0])"}
    )
    images = torch.tensor([[[[1.0, 3.0]]]])
    output = eq.GroupAverage(network, contract, batched=False)(images, gain=2.0)
    assert output["note"] == "kept"
    assert_close(output["scores"], torch.tensor([[2.0, 6.0]]))
    assert images.flatten().tolist() == [1.0, 3.0]


def test_what_has_no_average_is_refused():
    classify = eq.GroupAverage(
        lambda x: x.flatten(1).argmax(1), eq.Contract("C(4)", "image", "scalar")
    )
    with pytest.raises(eq.ContractError, match="take their argmax afterwards"):
        classify(torch.rand(1, 1, 3, 3))
    with pytest.raises(eq.InputError, match="limit is 10,000"):
        eq.GroupAverage(nn.Identity(), eq.Contract("Shift(1)", "image", "image"))(
            torch.rand(1, 128, 128)
        )


@pytest.mark.parametrize("axes", ["node", "_, node"])
def test_items_with_equal_inputs_get_equal_outputs(axes):
    network = nn.Sequential(nn.Linear(7, 7), nn.Tanh())
    model = eq.GroupAverage(network, eq.Contract("S(node)", f"scalar[{axes}]", f"scalar[{axes}]"))
    x = torch.tensor([[1.0, 2, 1, 3, 0, 1, 3], [3, 3, 4, 5, 6, 7, 8]])
    x, order = x if "_" in axes else x[0], [2, 6, 0, 5, 4, 3, 1]
    assert_close(model(x[..., order]), model(x)[..., order])
    assert model(x).flatten()[:7].unique().numel() == 4


def test_edges_are_sorted_by_their_ends_and_nodes_that_only_edges_tell_apart_are_refused():
    layer = nn.Linear(6 + 3 * 6, 12)

    def network(x, edge_index, edge_attr):
        return layer(torch.cat([x, edge_index.flatten(), edge_attr])).split(6)

    model = eq.GroupAverage(network, eq.presets.graph(("scalar[node]", "scalar[edge]")))
    x, edges = torch.randn(6), torch.tensor([[0, 1, 1, 2, 4, 5], [1, 0, 2, 1, 3, 0]])
    nodes, order = torch.tensor([3, 0, 5, 1, 2, 4]), [1, 0, 5, 2, 4, 3]
    of_nodes, of_edges = model(x, edges, torch.ones(6))
    moved = model(x[nodes], nodes.argsort()[edges][:, order], torch.ones(6))
    assert_close(moved, (of_nodes[nodes], of_edges[order]))
    with pytest.raises(eq.InputError, match="sorting cannot tell them apart"):
        model(torch.ones(6), edges, torch.ones(6))


def test_a_fixed_output_is_averaged_and_a_lone_particle_is_scaled_by_its_velocity():
    contract = eq.Contract("C(2) * T(2) * Scale", ("point", "vector"), "fixed")
    model = eq.GroupAverage(lambda x, v: v[0].exp(), contract)
    x, v = torch.randn(2, 2)
    assert_close(model(-3 * x + 1, -3 * v), model(x, v))


def test_translations_that_cannot_be_followed_are_refused():
    with pytest.raises(eq.ContractError, match="cannot be canonicalized"):
        eq.GroupAverage(torch.sum, eq.Contract("T(2)", eq.custom(lambda g, x: x), "scalar"))
    with pytest.raises(eq.ContractError, match="no input is a point"):
        eq.GroupAverage(torch.sin, eq.Contract("T(2)", "vector", "point"))(torch.ones(2))
