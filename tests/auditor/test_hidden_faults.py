"""Faults that the plain test of an example would pass."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import equipact as eq
from tests.auditor.parts import VECTORS, Wired, gated, quick

CLASS = eq.Contract("O(3)", "vector", "scalar")


@pytest.mark.parametrize(("order", "verdict"), [(2, "holds"), (1, "broken")])
def test_a_class_that_wins_by_a_wide_margin(order, verdict):
    def is_long(v):
        return v.norm(order, dim=1).sum() > 40

    vectors = torch.randn(5, 3)
    report = eq.audit(is_long, CLASS, vectors, trials=4)
    assert (report.verdict, report.subgroup) == (verdict, None)
    if report.witness:
        assert eq.replay(report.witness, is_long, CLASS, vectors) == report.witness.defect == 1


@pytest.mark.parametrize(("fault", "verdict"), [(torch.relu, "broken"), (gated, "approximate")])
def test_a_tolerance_does_not_spare_the_perturbed_weights(fault, verdict):
    model = Wired(
        lambda m, v: v + m.scale[0] * fault(v) + 1e-6 * v.abs(),
        scale=nn.ParameterList([torch.tensor(1e-6)]),
    )
    report = quick(model, VECTORS, torch.randn(5, 3), tolerance=1e-4)
    assert (report.verdict, report.witness.perturbed) == (verdict, verdict == "broken")


@pytest.mark.parametrize(("fault", "verdict"), [(torch.relu, "broken"), (gated, "approximate")])
def test_a_tolerance_does_not_spare_the_nearby_input(fault, verdict):
    pair = torch.tensor([[1.0, 2, 3], [-1, -2, -3]])
    tolerance = eq.Tolerance(absolute=1e-4)
    report = quick(
        lambda v: fault(v.sum(0)) + 1e-6 * v[0].abs(), VECTORS, pair, tolerance=tolerance
    )
    assert (report.verdict, report.witness.nearby) == (verdict, verdict == "broken")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_faulty_kernel_that_float64_does_not_use(dtype):
    def model(v):
        return v.relu() if v.dtype == dtype else gated(v)

    report = eq.audit(model, VECTORS, torch.randn(5, 3, dtype=dtype), trials=2)
    assert (report.verdict, report.suspect.op, report.witness.float64) == ("broken", "relu", False)


@pytest.mark.parametrize(("spread", "verdict"), [(0.3, "broken"), (50, "inconclusive")])
def test_points_beyond_the_cut_off_test_nothing(spread, verdict):
    def layer(pos, h):
        offsets = pos[:, None] - pos
        return h + ((offsets.norm(dim=-1) < 1) * offsets.abs().sum(-1)) @ h

    contract = eq.Contract("E(3)", ("point", "scalar"), "scalar")
    assert (
        quick(layer, contract, (spread * torch.randn(6, 3), torch.randn(6, 4))).verdict == verdict
    )


def test_one_output_may_ignore_the_geometry():
    contract = eq.Contract("O(3)", ("vector", "scalar"), ("vector", "scalar"))
    report = quick(lambda v, h: (gated(v), h.tanh()), contract, (torch.randn(4, 3), torch.randn(4)))
    assert report.verdict == "holds"
    assert "only scalar inputs change outputs[1]" in report.notes[0]


def test_translations_alone_cannot_test_vectors():
    contract = eq.Contract("T(3)", "vector", "vector")
    assert quick(torch.relu, contract, torch.randn(4, 3)).verdict == "inconclusive"


def test_an_output_that_appears_in_another_pose():
    def lengths(v):
        return [v.norm(dim=1)] * (1 if v[0, 0] > 0.5 else 2)

    report = eq.audit(lengths, CLASS, torch.tensor([[1.0, 0, 0], [0, 2, 0]]), trials=2)
    assert (report.verdict, report.cause) == ("broken", "operation")


def test_an_output_that_is_none_is_listed():
    contract = eq.Contract("O(3)", "vector", {"v": "vector", "force": "vector"})
    report = quick(lambda v: {"v": v, "force": None}, contract, torch.randn(4, 3))
    assert report.untested[0].startswith('outputs["force"]')


@pytest.mark.parametrize(("sign", "verdict"), [(-1, "holds"), (1, "broken")])
def test_the_energy_and_forces_are_found_among_other_outputs(sign, verdict):
    def potential(pos):
        offsets = pos - pos.mean(0)
        energy = offsets.square().sum()[None]
        return {
            "charge": energy**2,
            "dipole": offsets[0],
            "energy": energy,
            "f": 2 * sign * offsets,
        }

    outputs = {"charge": "scalar", "dipole": "vector", "energy": "scalar[_]", "f": "vector[n]"}
    contract = eq.Contract("E(3)", "point[n]", outputs, claims="conservative")
    assert quick(potential, contract, torch.randn(4, 3)).claims[0].verdict == verdict


def test_dropout_in_half_precision_is_random():
    vectors = torch.randn(20, 3).bfloat16()
    assert quick(lambda v: F.dropout(v, 0.1), VECTORS, vectors).cause == "random"


@pytest.mark.parametrize(("order", "verdict"), [(2, "holds"), (1, "broken")])
def test_points_padded_with_nan(order, verdict):
    padded = F.pad(torch.randn(5, 3), (0, 0, 0, 1), value=math.nan)
    contract = eq.Contract("E(3) * S(n)", "point[n]", "scalar")
    report = quick(lambda p: torch.pdist(p[p.isfinite().all(1)], order).sum(), contract, padded)
    assert report.verdict == verdict


def test_a_fresh_running_mean_hides_no_fault():
    norm, vectors = nn.BatchNorm1d(3, affine=False), torch.randn(8, 3)
    report = quick(norm, VECTORS, vectors)
    assert (report.verdict, report.witness.perturbed) == ("broken", True)
    assert not norm.running_mean.any()


def test_idle_weights_that_are_frozen_are_named():
    model = Wired(lambda m, v: v + m.head(v), head=nn.Linear(3, 3, bias=False))
    nn.init.zeros_(model.head.weight)
    report = quick(model.requires_grad_(False), VECTORS, torch.randn(8, 3))
    assert report.verdict == "holds"
    assert "head.weight" in str(report)


@pytest.mark.parametrize(
    ("epsilon", "op"), [(1e-4, "add"), (1e-6, "add"), (1e-8, "linalg_vector_norm")]
)
def test_an_epsilon_on_each_component_is_found_where_it_is_added_or_at_its_norm(epsilon, op):
    def model(pos):
        lengths = (pos[:, None] - pos + epsilon).norm(dim=-1)
        return torch.exp(-lengths).sum(1)

    report = eq.audit(model, eq.Contract("E(3)", "point", "scalar"), torch.randn(8, 3), trials=2)
    assert (report.verdict, report.suspect.op) == ("broken", op)
