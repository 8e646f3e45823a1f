"""Faults that keep every norm, and faults behind sound code that depends on the pose."""

import inspect
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import equipact as eq
from tests.auditor.parts import VECTORS, Apply, Wired, chain, gated

FORCES = eq.Contract("SO(3)", "point[atom]", ("scalar", "vector[atom]"))
FLIP = eq.Contract("D(1)", "image", "image")


def explain(model, contract, example):
    return eq.audit(model, contract, example, trials=1)


def is_confirmed(report):
    return any(note.startswith("Suspect confirmed") for note in report.notes)


def test_components_in_another_order():
    model = chain(before=gated, fault=lambda v: v[:, [1, 2, 0]], after=gated)
    report = explain(model, VECTORS, torch.randn(6, 3))
    assert (report.suspect.module, is_confirmed(report)) == ("fault", True)
    assert "outside torch" not in str(report)


def test_a_transposition_too_many():
    def frame(v):
        return torch.stack([v[0], v[1], v[2]], 1)

    model = Wired(lambda m, v: v @ m.fault(frame(v)).clone(), fault=Apply(lambda frame: frame.T))
    report = explain(model, eq.Contract("O(3)", "vector", "scalar"), torch.randn(6, 3))
    assert (report.suspect.module, is_confirmed(report)) == ("fault", True)


def test_a_residual_sum_is_not_blamed_for_its_branch():
    model = Wired(lambda m, x: x + m.fault(x.tanh()), fault=Apply(lambda x: x.mT))
    report = explain(model, eq.Contract("C(4)", "image", "image"), torch.rand(1, 1, 8, 8))
    assert report.suspect.module == "fault"


def test_a_harmless_sort_is_cleared():
    def pooled(v):
        return v + v[v[:, 0].argsort()].sum(0)

    model = chain(sort=pooled, sound=gated, fault=torch.tanh)
    report = explain(model, VECTORS, torch.randn(6, 3))
    assert ([s.module for s in report.suspects], is_confirmed(report)) == (["fault"], True)


def test_an_eigenvector_solver_whose_signs_cancel_is_not_blamed():
    def frames(v):
        signs = v.new_tensor([*itertools.product((1, -1), repeat=3)])
        return torch.linalg.eigh(v.T @ v)[1] * signs[:, None]

    def wiring(m, v):
        return m.fault(m.net(v @ (frame := m.frames(v))) @ frame.mT)

    parts = {"frames": Apply(frames), "net": nn.Linear(3, 3), "fault": Apply(lambda x: x.amax(0))}
    assert explain(Wired(wiring, **parts), VECTORS, torch.randn(9, 3)).suspect.module == "fault"


def flip_average(undo):
    def wiring(m, x):
        return (m.net(x) + m.undo(m.net(x.flip(-1)))) / 2

    return Wired(wiring, net=nn.Conv2d(1, 2, 3, padding=1), undo=Apply(undo))


def test_a_flip_that_is_undone_on_the_wrong_axis():
    report = explain(flip_average(lambda y: y.flip(-2)), FLIP, torch.rand(1, 1, 8, 8))
    assert (report.suspect.module, report.suspect.op) == ("undo", "flip")


def test_a_flow_that_is_not_negated_gets_both_readings():
    contract = eq.Contract("D(1)", "image", "image(vector)")
    report = explain(flip_average(lambda y: y.flip(-1)), contract, torch.rand(1, 1, 8, 8))
    assert (report.cause, report.suspect.module) == ("contract", "undo")
    assert "declare" in report.remedy
    assert "the code is wrong" in report.remedy


def test_a_physical_law_is_never_redeclared():
    def model(pos, cell):
        return {"stress": (pos.T @ pos).flatten()[[0, 4, 8, 5, 2, 1]] / cell.det()}

    contract = eq.Contract("O(3)", ("vector", "cell"), {"stress": "voigt"})
    report = explain(model, contract, (torch.randn(4, 3), torch.randn(3, 3)))
    assert (report.cause, "declare" in report.remedy) == ("operation", False)


def test_the_permuted_channels_of_a_sound_group_convolution_are_not_blamed():
    def convolution(weight):
        filters = torch.cat([weight.rot90(k, (2, 3)) for k in range(4)])
        return lambda x: F.conv2d(x, filters.to(x), padding=1)

    lift, unrolled = (convolution(torch.randn(1, inputs, 3, 3)) for inputs in (1, 4))
    model = chain(lift=lift, fault=unrolled, pool=lambda x: x.amax(1, keepdim=True))
    report = explain(model, eq.Contract("C(4)", "image", "image"), torch.rand(1, 1, 8, 8))
    assert report.suspect.module == "fault"


def test_a_coordinate_channel_is_no_padding():
    def with_columns(x):
        return torch.cat([x, torch.linspace(-1, 1, x.shape[-1]).to(x).expand_as(x)], 1)

    model = chain(fault=with_columns, mix=nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular"))
    report = explain(model, eq.Contract("Shift(1)", "image", "image"), torch.rand(1, 1, 8, 8))
    assert (report.cause, report.suspect.module, report.suspect.op) == ("operation", "fault", "cat")


def clips_gradient(x):
    x = x * 1.0
    x.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return x


@pytest.mark.parametrize(
    "fault", [clips_gradient, lambda x: x.detach() + (x.relu() - x.relu().detach())]
)
def test_a_fault_in_the_backward_pass_belongs_to_its_forward_module(fault):
    def wiring(m, pos):
        energy = m.net(pos.requires_grad_()).square().sum(-1).cos().sum()
        return energy, torch.autograd.grad(energy, pos)[0]

    model = Wired(wiring, net=chain(before=gated, fault=fault, after=gated))
    assert explain(model, FORCES, torch.randn(5, 3)).suspect.module == "net.fault"


def test_components_that_are_taken_apart_are_not_blamed_for_a_later_detach():
    def rejoined(v):
        x, y, z = v.unbind(-1)
        return torch.stack([x, y, z], -1) * (x * x + y * y + z * z).tanh()[:, None]

    def wiring(m, pos):
        h = torch.cat([pos.requires_grad_().norm(dim=-1, keepdim=True), m.sound(pos)], -1)
        energy = m.fault(h).square().sum(-1).cos().sum()
        return energy, torch.autograd.grad(energy, pos)[0]

    fault = Apply(lambda h: torch.cat([h[:, :-1], h[:, -1:].detach()], -1))
    model = Wired(wiring, sound=Apply(rejoined), fault=fault)
    assert explain(model, FORCES, torch.randn(5, 3)).suspect.module == "fault"


@pytest.mark.parametrize(
    "draw", [lambda v: torch.rand(len(v), 1), lambda v: v.new_tensor(np.random.rand(len(v), 1))]
)
def test_the_draw_that_reaches_the_output_is_named(draw):
    def shuffled_mean(v):
        return v + v[torch.randperm(len(v))].mean(0)

    report = explain(
        chain(fault=lambda v: v * draw(v), harmless=shuffled_mean), VECTORS, torch.randn(6, 3)
    )
    assert (report.cause, [s.module for s in report.suspects]) == ("random", ["fault"])
    assert report.suspect.line == inspect.getsourcelines(draw)[1]


def test_logits_under_shifts_are_not_tried_as_keypoints_in_four_dimensions():
    model = chain(fault=nn.Conv2d(1, 5, 3, padding=1), pool=lambda x: x.relu().mean((2, 3)))
    report = explain(model, eq.presets.image_classifier("Shift(1)"), torch.randn(1, 1, 8, 8))
    assert (report.cause, report.suspect.module) == ("boundary", "fault")
