"""The line behind a failed claim of a potential."""

import inspect
import itertools

import pytest
import torch
from torch import nn

import equipact as eq
from tests.auditor.parts import Apply

INPUTS = {"pos": "point[atom]", "cell": "cell"}
OUTPUTS = {"energy": "scalar", "forces": "vector[atom]", "stress": "tensor(2)"}
CUTOFF = 2.5


def offsets_to_images(pos, cell, reach=2):
    shifts = torch.tensor([*itertools.product(range(-reach, reach + 1), repeat=3)]).to(cell)
    offsets = pos[:, None] - pos
    offsets = offsets - (offsets @ cell.inverse()).round() @ cell
    return (offsets[:, :, None] + shifts @ cell).flatten(0, 2)


def pair_energy(r):
    return (1 - r / CUTOFF).clamp(min=0) ** 3 * (2 * r).cos()


class Crystal(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        sound = {
            "images": offsets_to_images,
            "length": lambda offsets: (offsets.square().sum(-1) + 0.01).sqrt(),
            "pair": pair_energy,
            "volume": lambda cell: cell.det().abs(),
            "finish": torch.neg,
            "correct": lambda energy, pos: energy,
        }
        for name, function in (sound | parts).items():
            self.add_module(name, Apply(function))

    def forward(self, pos, cell):
        strain = torch.eye(3, dtype=pos.dtype, requires_grad=True)
        offsets = self.images(pos.requires_grad_() @ strain, cell @ strain)
        energy = self.pair(self.length(offsets)).sum()
        gradient, virial = torch.autograd.grad(energy, (pos, strain))
        stress = virial / self.volume(cell)
        return {
            "energy": self.correct(energy, pos),
            "forces": self.finish(gradient),
            "stress": stress,
        }


def audit(claim, **parts):
    cell = torch.tensor([[2.6, 0.2, 0], [0, 2.8, 0.3], [0.1, 0, 3]]).double()
    example = {"pos": torch.rand(3, 3).double() @ cell, "cell": cell}
    contract = eq.Contract("T(3)", INPUTS, OUTPUTS, claims=claim)
    return eq.audit(Crystal(**parts), contract, example, trials=1)


def through_numpy(r):
    return torch.from_numpy(r.detach().numpy() ** 2)


class HalfGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, r):
        context.save_for_backward(r)
        return r.square()

    @staticmethod
    def backward(context, grad):
        return grad * context.saved_tensors[0]


@pytest.mark.parametrize(
    ("claim", "module", "fault", "confirmed"),
    [
        ("conservative", "pair", lambda r: pair_energy(r) * r.detach(), True),
        ("conservative", "pair", lambda r: pair_energy(r) * HalfGradient.apply(r), True),
        ("conservative", "pair", lambda r: pair_energy(r) * through_numpy(r), True),
        ("conservative", "finish", lambda gradient: -gradient.tanh(), False),
        ("conservative", "correct", lambda e, pos: e + torch.pdist(pos).sum(), False),
        ("stress", "images", lambda pos, cell: offsets_to_images(pos, cell.detach()), True),
        (
            "periodic",
            "images",
            lambda pos, c: (pos[:, None] - pos + c[0] - c[0]).flatten(0, 1),
            False,
        ),
        ("lattice", "images", lambda pos, cell: offsets_to_images(pos, cell, reach=1), False),
        ("smooth", "pair", lambda r: (r < CUTOFF) * (-r).exp(), None),
    ],
)
def test_a_failed_claim_names_its_module(claim, module, fault, confirmed):
    report = audit(claim, **{module: fault})
    assert (report.verdict, report.suspect.module) == ("broken", module)
    assert not confirmed or any("confirmed" in note for note in report.notes)


def test_a_signed_volume_is_named_in_a_left_handed_cell():
    def volume(cell):
        area = torch.linalg.cross(cell[1], cell[2])
        signed = torch.dot(cell[0], area)
        return torch.tensor([signed.item()], dtype=cell.dtype)

    report = audit("lattice", volume=volume, images=lambda p, c: offsets_to_images(p, c, reach=9))
    line = inspect.getsourcelines(volume)[1] + 2
    assert (report.suspect.module, report.suspect.line) == ("volume", line)
