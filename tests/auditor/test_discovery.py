import pytest
import torch
import torch.nn.functional as F

import equipact as eq


def centred(pos):
    return pos - pos.mean(0)


def test_each_output_gets_its_law():
    def model(pos):
        v = centred(pos)
        moment = (v * v.norm(dim=1, keepdim=True)).sum(0)
        return {
            "size": v.norm().tanh(),
            "moved": pos + v,
            "twist": torch.linalg.cross(v, moment[None]),
            "inertia": v.T @ v,
            "packed": torch.cat([v.norm(dim=1, keepdim=True), v], 1),
            "name": "cloud",
        }

    found = eq.discover(model, {"pos": "point[atom]"}, {"pos": torch.randn(6, 3)})
    assert str(found.contract.group) == "E(3) * S(atom)"
    assert found.lost == ("Scale",)
    assert {key: str(law) for key, law in found.contract.outputs.items()} == {
        "size": "scalar",
        "moved": "point[atom]",
        "twist": "pseudovector(degree=3)[atom]",
        "inertia": "tensor(2)",
        "packed": "(scalar + vector)[atom]",
        "name": "ignore",
    }
    assert found.report.verdict == "holds"


def test_spherical_harmonics_are_recognised():
    from e3nn import o3

    found = eq.discover(
        lambda v: o3.spherical_harmonics([0, 1, 2, 3], v, True),
        "vector",
        torch.randn(5, 3),
        group="O(3)",
    )
    assert found.contract.outputs == eq.irreps("0e+1o+2e+3o")


@pytest.mark.parametrize(
    ("model", "law", "shape", "group"),
    [
        (lambda p: centred(p).norm(dim=1).tanh() + p[:, 2], "point", (5, 3), "O(2, axis=z)"),
        (lambda v: v.norm(dim=1), "vector", (5, 4), "O(4) * Scale"),
        (lambda x: F.avg_pool2d(x, 2), "image", (1, 1, 16, 16), "D(4) * Shift(2)"),
        (lambda x: x + x.roll(1, -2).relu(), "image", (1, 1, 8, 8), "D(1) * Shift(1)"),
    ],
)
def test_the_group_that_is_left(model, law, shape, group):
    assert str(eq.discover(model, law, torch.randn(shape)).contract.group) == group


def test_no_symmetry():
    found = eq.discover(torch.nn.Linear(3, 2), "vector", torch.randn(5, 3))
    assert found.contract is None
    assert "No symmetry" in str(found)


@pytest.mark.parametrize("sizes", [(4, 9), (9, 4)])
def test_every_example_narrows_the_group(sizes):
    def model(v):
        return v + torch.tensor([0.0, 0, 1]) * (len(v) > 8)

    found = eq.discover(model, "vector", [torch.randn(n, 3) for n in sizes], group="SO(3)")
    assert found.report.verdict == "holds"
    assert found.lost == ("SO(3)",)
