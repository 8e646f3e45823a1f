import pytest
import torch
from torch.distributions import Independent, MultivariateNormal, Normal

import equipact as eq
from equipact.errors import ContractError

TURN = eq.Element([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])


class Posterior:
    """As diffusers' DiagonalGaussianDistribution holds its parameters."""

    def __init__(self, parameters):
        self.parameters, self.deterministic = parameters, False
        self.mean, self.logvar = parameters.chunk(2, 1)

    @property
    def std(self):
        return (self.logvar / 2).exp()


def verdict(model, outputs, inputs="vector", group="O(3)", example=None):
    example = torch.randn(5, 3) if example is None else example
    return eq.audit(model, eq.Contract(group, inputs, outputs), example, trials=1)


@pytest.mark.parametrize("laws", ["image", {"mean": "image", "std": "image"}])
@pytest.mark.parametrize(("kernel", "expected"), [(1, "holds"), (3, "broken")])
def test_the_attributes_of_an_object_can_be_declared(laws, kernel, expected):
    encoder, x = torch.nn.Conv2d(3, 4, kernel), torch.rand(1, 3, 8, 8)
    report = verdict(lambda x: {"z": Posterior(encoder(x))}, {"z": laws}, "image", "D(4)", x)
    assert report.verdict == expected
    assert 'outputs["z"]["mean"]' in report.laws
    assert any("logvar" in line for line in report.untested) == isinstance(laws, dict)


def test_a_distribution_is_declared_by_parameters_or_properties():
    def policy(v):
        return Independent(Normal(2 * v, v.norm(dim=1, keepdim=True)), 1)

    assert verdict(policy, {"mean": "vector", "stddev": "scalar"}).verdict == "holds"
    assert verdict(policy, {"base_dist": {"loc": "vector", "scale": "scalar"}}).verdict == "holds"
    assert verdict(lambda v: Normal(v, v.abs()), {"scale": "scalar"}).verdict == "broken"


def test_a_misspelt_attribute_is_named():
    with pytest.raises(ContractError, match=r'"lok"\] has a law but no value.*loc'):
        verdict(lambda v: Normal(v, 1.0), {"lok": "vector"})


def test_a_moved_distribution_has_the_moved_density():
    contract = eq.Contract("O(3)", "vector", {"loc": "vector", "covariance_matrix": "tensor(2)"})
    before = MultivariateNormal(torch.randn(3), torch.diag(torch.tensor([1.0, 4.0, 9.0])))
    after, x = contract.act_on_outputs(TURN, before), torch.randn(3)
    torch.testing.assert_close(after.log_prob(eq.vector.act(TURN, x)), before.log_prob(x))


def test_a_wrapper_averages_parameters_and_refuses_properties():
    def policy(v):
        return Normal(v * torch.tensor([2.0, 1.0]), 0.5)

    v = torch.tensor([1.0, 0.0])
    averaged = eq.GroupAverage(policy, eq.Contract("C(4)", "vector", {"loc": "vector"}))(v)
    torch.testing.assert_close(averaged.mean, 1.5 * v)
    with pytest.raises(ContractError, match="is derived"):
        eq.GroupAverage(policy, eq.Contract("C(4)", "vector", {"mean": "vector"}))(v)


def test_an_input_object_moves_without_being_edited():
    class State:
        def __init__(self, velocity):
            self.velocity = velocity

    state = State(torch.randn(5, 3))
    before = state.velocity.clone()
    report = verdict(
        lambda s: s.velocity.relu_(), "vector", ({"velocity": "vector"},), example=state
    )
    assert report.verdict == "broken"
    assert torch.equal(state.velocity, before)
