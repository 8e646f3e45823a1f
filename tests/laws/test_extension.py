"""A law that is written outside the package, in one class, works wherever a law is taken."""

import numpy as np
import pytest
import torch

import equipact as eq


class Plane(eq.Law):
    """(n, d) for the plane n·x = d. No law of the package says this."""

    def transform(self, g, value):
        normal, offset = value[..., :3], value[..., 3:]
        if g.matrix is not None:
            normal = normal @ torch.as_tensor(g.matrix.T, dtype=value.dtype)
        if g.translation is not None:
            offset = offset + (normal * torch.as_tensor(g.translation).to(value)).sum(-1, True)
        return torch.cat([normal, offset], -1)

    def __str__(self):
        return "plane"


def bisector(ends, slip=0.0):
    normal = ends[..., 1, :] - ends[..., 0, :]
    middle = ends.mean(-2) + slip * normal.abs()
    return torch.cat([normal, (normal * middle).sum(-1, True)], -1)


def test_audit():
    contract, ends = eq.Contract("E(3)", "point", Plane()), torch.randn(5, 2, 3)
    assert eq.audit(bisector, contract, ends).verdict == "holds"
    report = eq.audit(lambda x: bisector(x, 0.3), contract, ends)
    assert report.verdict == "broken"
    assert "plane" in str(report.to_dict())


def test_audit_with_it_as_an_input():
    def height(planes, pos):
        return pos @ planes[:, :3].T - planes[:, 3]

    contract = eq.Contract("E(3) * S(p)", (Plane()["p"], "point"), "scalar[_, p]")
    example = (torch.randn(6, 4), torch.randn(5, 3))
    assert eq.audit(height, contract, example).verdict == "holds"
    assert eq.audit(lambda p, x: x @ p[:, :3].T, contract, example).verdict == "broken"


def test_group_average():
    contract = eq.Contract("C(4, axis=z) * T(3)", "point", Plane())
    model = eq.GroupAverage(lambda x: bisector(x.tanh() + x, 0.3), contract)
    ends, turn = torch.randn(2, 3).double(), torch.tensor([[0, -1, 0], [1, 0, 0], [0, 0, 1.0]])
    step = torch.tensor([1.0, 2.0, 3.0]).double()
    before, after = model(ends), model(ends @ turn.double().T + step)
    normal = turn.double() @ before[:3]
    torch.testing.assert_close(after, torch.cat([normal, before[3:] + normal @ step]))


def test_group_average_refuses_translations_that_only_it_follows():
    model = eq.GroupAverage(torch.sin, eq.Contract("T(3)", Plane(), Plane()))
    with pytest.raises(eq.ContractError, match="no input is a point"):
        model(torch.randn(4))


@pytest.mark.parametrize(("slip", "verdict"), [(0.0, "consistent"), (0.3, "violated")])
def test_check_data(slip, verdict):
    def label(ends):
        return bisector(torch.as_tensor(ends), slip).numpy()

    ends = np.random.default_rng(0).normal(size=(40, 2, 3))
    contract = eq.Contract("E(3)", "point", Plane())
    assert eq.check_data(contract, ends, label(ends), relabel=label).law == verdict


def test_it_has_no_text_form():
    with pytest.raises(eq.ContractError, match="cannot be stored"):
        eq.Contract("E(3)", "point", Plane()).to_toml()
