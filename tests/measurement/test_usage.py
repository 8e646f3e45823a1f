import itertools
import json
import weakref

import numpy as np
import pytest
import torch
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from torch import nn

import equipact as eq
from equipact.testing import assert_symmetry_error

VECTORS = np.random.default_rng(0).normal(size=(30, 3))
CONTRACT = eq.Contract("O(3)", "vector", "vector")


def biased(v):
    return v + np.array([0.1, 0, 0])


@pytest.mark.parametrize("group", ["E(3) * S(atom)", "S(atom)", "D(3, axis=z) * S(atom)", "T(3)"])
@pytest.mark.parametrize(("count", "budget"), [(1, 90), (3, 100), (40, 47)])
def test_the_budget_bounds_all_calls(group, count, budget):
    calls = itertools.count()
    clouds = np.random.default_rng(0).normal(size=(count, 4, 3))
    contract = eq.Contract(group, "point[atom]", "scalar")
    report = eq.measure(lambda x: x[0, 0] + 0 * next(calls), contract, clouds, budget=budget)
    assert budget / 2 < report.calls == next(calls) <= budget


def test_a_small_budget_draws_from_the_whole_list_and_says_what_a_stream_lost():
    growing = [np.array([1.0 + n, 0, 0]) for n in range(1000)]
    report = eq.measure(np.abs, CONTRACT, growing, budget=101)
    assert (report.used, report.examples) == (20, 1000)
    assert int(report.outputs["output"].worst[0].name.split()[1]) > 500
    endless = eq.measure(np.abs, CONTRACT, itertools.cycle(growing), budget=101)
    assert "first 20 examples of a stream" in endless.notes[0]


def test_a_stream_is_not_kept():
    alive = []

    def stream():
        for _ in range(400):
            alive.append(weakref.ref(vector := np.ones(2)))
            yield vector
        assert sum(ref() is not None for ref in alive) < 5

    contract = eq.Contract("C(2)", "vector", "vector")
    assert eq.measure(np.abs, contract, stream()).used == 400


def test_a_calculator_on_molecules_and_crystals_has_units_and_no_error():
    frames = [molecule("H2O"), bulk("Cu").repeat((2, 1, 1))]
    for atoms in frames:
        atoms.rattle(0.05)
    targets = [{"forces": EMT().get_forces(atoms) + 0.1} for atoms in frames]
    report = eq.measure(EMT(), "potential", frames, targets, budget=20)
    forces = report.outputs["forces"]
    assert (forces.unit, report.outputs["stress"].examples) == ("eV/Å", 1)
    assert forces.label_rmse == pytest.approx(0.1)
    assert report.summary.startswith("The symmetry error is negligible")
    assert "mostly a constant offset of -0.1" in str(report)


def test_the_model_and_the_generators_are_left_as_they_were():
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
    vectors, state = torch.tensor(VECTORS).float(), torch.get_rng_state()
    first, second = (eq.measure(model, CONTRACT, vectors, budget=60) for _ in "ab")
    assert first == second
    assert model.training
    assert torch.equal(state, torch.get_rng_state())


def test_reports_name_the_worst_examples_as_text(tmp_path):
    names = [f"<b>{n}" for n in range(30)]
    vectors = VECTORS.copy()
    vectors[7] *= 100
    report = eq.measure(np.abs, CONTRACT, vectors, names=names, units={"output": "N"}, budget=200)
    assert report.outputs["output"].worst[0].name == "<b>7"
    assert sum(count for _, count in report.outputs["output"].histogram) == 30
    for suffix in ("html", "json"):
        report.save(tmp_path / f"report.{suffix}")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "data:image/png" in page
    assert "<b>" not in page
    assert json.loads((tmp_path / "report.json").read_text()) == report.to_dict()
    assert " N (RMS)" in str(report).rpartition("\n\n")[2]


def test_a_file_that_all_names_share_is_given_once():
    names = [f"runs/a.xyz, frame {n}" for n in range(30)]
    text = str(eq.measure(np.abs, CONTRACT, VECTORS, names=names, budget=160))
    assert (text.count("in runs/a.xyz\n"), text.count("a.xyz"), text.count("frame ")) == (1, 1, 3)


def test_the_guard_passes_only_what_is_established():
    def guard(model, tolerance, contract=CONTRACT):
        return assert_symmetry_error(model, contract, VECTORS, tolerance, budget=160)

    assert guard(biased, eq.Tolerance(absolute=0.08)).status == 0
    assert guard(lambda v: 1e3 * biased(v), 0.08).status == 0
    translating = eq.Contract("E(3)", "point", "vector")
    for message, *arguments in [
        ("beyond 0.04", biased, eq.Tolerance(absolute=0.04)),
        ("use more examples", biased, eq.Tolerance(absolute=0.1 / 3**0.5)),
        ("zero in every example", lambda v: 0 * v, eq.Tolerance(absolute=1)),
        ("holds NaN", lambda v: v * (np.nan if v[0] > 1.5 else 1), 0.1),
        ("changes its shape", lambda v: np.tile(v, (1 + (v[0] > 0), 1)), 0.1),
        ("Translation changes", lambda v: v, 0.1, translating),
    ]:
        with pytest.raises(AssertionError, match=message):
            guard(*arguments)
    with pytest.raises(eq.InputError, match="Give a tolerance"):
        guard(biased, {})


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        ([], {}, "no examples"),
        ({"x": VECTORS}, {}, "Give a list or a stream"),
        (None, {}, "must be a list or a stream"),
        (VECTORS, {"targets": VECTORS[:5]}, "one entry for each example"),
        (iter(VECTORS), {"targets": iter(VECTORS[:5])}, "targets ends after 5"),
        (VECTORS, {"targets": VECTORS[:, :2]}, r"example 0 has shape \(2,\)"),
        (VECTORS, {"targets": VECTORS * np.nan}, "NaN or infinity"),
        (VECTORS, {"targets": ["cat"] * 30}, "must be numbers"),
        (VECTORS, {"budget": 3}, "takes 6 model calls"),
        (VECTORS, {"tolerance": {"forces": 1}}, "no output 'forces'"),
        ([VECTORS[0], VECTORS[0, :2]], {"budget": 20}, "In example 1: .* last axis of 3"),
        (0 * VECTORS, {"budget": 20}, "nothing to measure"),
    ],
)
def test_bad_input_is_named(examples, options, message):
    with pytest.raises(eq.EquipactError, match=message):
        eq.measure(biased, CONTRACT, examples, **options)
