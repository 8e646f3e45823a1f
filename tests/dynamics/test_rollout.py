import json

import numpy as np
import pytest
import torch
from ase import units
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron
from ase.constraints import FixAtoms
from ase.md.verlet import VelocityVerlet

import equipact as eq
from equipact.dynamics import ForceStep, NBody, rollout, rollout_atoms
from examples.equivariant_but_not_conservative import compare

X, V = np.random.default_rng(0).normal(size=(2, 3, 4, 3))


def oscillator_energy(x, v):
    return (x**2 + v**2).sum((-1, -2)) / 2


def test_eulers_rule_gains_the_energy_that_theory_gives():
    report = rollout(
        ForceStep(lambda x: -x, 0.1, integrator="euler"), X, V, energy=oscillator_energy
    )
    gain = np.median(oscillator_energy(X, V)) * (1.01**100 - 1)
    assert report.drift["energy"].final == pytest.approx(gain)
    assert report.times[-1] == pytest.approx(10)
    assert report.equivariance["rotation"] < 1e-13 < 0.01 < report.equivariance["translation"]


def test_a_field_breaks_rotation_and_adds_momentum_at_a_known_rate():
    weight = np.array([0, 0, -2.0])
    report = rollout(ForceStep(lambda x: 0 * x + weight, 0.1), X[0], V[0], steps=10)
    assert report.drift["momentum"].rate == pytest.approx(4 * 2.0)
    assert report.equivariance["translation"] < 1e-13 < 0.01 < report.equivariance["rotation"]


def test_errors_are_measured_against_the_reference():
    x, v = torch.tensor(X), torch.tensor(V)
    report = rollout(
        lambda x, v: (x.add_(v + 0.1), v), x, v, steps=5, reference=lambda x, v: (x + v, v)
    )
    assert report.one_step == pytest.approx({"position MSE": 0.01, "velocity MSE": 0})
    assert report.final_error == pytest.approx(0.5 * 3**0.5)
    assert (x.numpy() == X).all()


def test_the_time_of_a_blow_up_is_found_for_each_system():
    growth = np.array([1, 1, 4.0])[:, None, None]
    report = rollout(lambda x, v: (x + v, growth * v), X, np.ones_like(V), steps=9, dt=0.5)
    assert (report.blow_up.time, report.blow_up.median_time) == (2.5, None)
    assert report.blow_up.share == pytest.approx(1 / 3)


def test_a_start_from_rest_with_short_steps_is_no_blow_up():
    x, v = torch.eye(3, dtype=torch.long), torch.zeros(3, 3, dtype=torch.long)
    report = rollout(ForceStep(lambda x: -x, 0.002), x, v, steps=150)
    assert report.blow_up.time is None
    assert report.drift["momentum"].final == pytest.approx(3**0.5 * np.sin(0.3), rel=1e-4)


def test_a_run_that_fails_at_once_still_reports(tmp_path):
    report = rollout(lambda x, v: (x * np.nan, v), X, V)
    assert report.blow_up.reasons == ("the state is not finite",)
    assert "failed at once" in str(report)
    report.save(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["equivariance"]["mirror"] is None


def test_atoms_follow_the_path_of_ases_own_integrator():
    cluster = Icosahedron("Cu", 2)
    cluster.set_velocities(0.03 * np.random.default_rng(0).normal(size=(13, 3)))
    report = rollout_atoms(EMT(), cluster, steps=15, timestep_fs=4.0, reference=EMT())
    cluster.calc = EMT()
    before = cluster.get_total_energy()
    VelocityVerlet(cluster, 4 * units.fs).run(15)
    change = (cluster.get_total_energy() - before) / 13
    assert report.drift["energy"].final == pytest.approx(change, rel=1e-6)
    assert report.one_step["force MAE (eV/Å)"] == report.final_error == 0
    assert max(report.equivariance.values()) < 1e-10


def test_a_molecule_that_breaks_up_and_a_crystal_that_does_not():
    hot = rollout_atoms(EMT(), molecule("H2O"), steps=200, timestep_fs=2, integrator="euler")
    assert hot.blow_up.time < 0.4
    crystal = bulk("Cu", cubic=True)
    crystal.arrays["forces"] = np.full((4, 3), 0.25)
    report = rollout_atoms(EMT(), crystal, steps=3)
    assert report.blow_up.time is None
    assert report.one_step["force MAE (eV/Å)"] == pytest.approx(0.25)
    assert "angular momentum" not in report.drift


def test_stored_forces_count_on_fixed_atoms_and_not_once_the_atoms_have_moved():
    frames = [Icosahedron("Cu", 2) for _ in range(2)]
    for frame in frames:
        frame.calc = EMT()
        frame.get_forces()
    frames[0].set_constraint(FixAtoms([1, 2]))
    frames[1].rattle(0.1)
    assert rollout_atoms(EMT(), frames, steps=1).one_step["force MAE (eV/Å)"] < 1e-12


def test_an_exactly_equivariant_model_need_not_conserve_energy():
    direct, gradient = compare(steps=300).values()
    assert max(*direct.equivariance.values(), *gradient.equivariance.values()) < 1e-12
    assert direct.drift["energy"].worst > 50 * gradient.drift["energy"].worst


def test_bad_input_is_named():
    with pytest.raises(eq.InputError, match="wrap it in ForceStep"):
        rollout(lambda x, v: x, X, V)
    with pytest.raises(eq.InputError, match="Did you mean 'velocity-verlet'"):
        ForceStep(lambda x: -x, 0.1, integrator="velocity_verlet")
    with pytest.raises(eq.InputError, match="NaN"):
        rollout(lambda x, v: (x, v), X * np.nan, V)
    with pytest.raises(eq.ModelError, match="ZeroDivisionError"):
        rollout(lambda x, v: 1 / 0, X, V)
    with pytest.raises(eq.ModelError, match="calculator"):
        rollout_atoms(EMT(), molecule("SiH4"))


def test_rounding_is_not_reported_as_an_error_of_equivariance():
    primitive = rollout_atoms(EMT(), bulk("Cu"), steps=1)
    at_rest = rollout(ForceStep(lambda x: x * 0.1 * 10 - x, 1.0), X, 0 * V, steps=1)
    for report in (primitive, at_rest):
        assert report.equivariance == {}
        assert "Equivariance: not measured" in str(report)
    assert "atoms.repeat(2)" in " ".join(primitive.notes)
    assert max(rollout_atoms(EMT(), bulk("Cu").repeat(2), steps=1).equivariance.values()) < 1e-10
    # At rest only in this pose, which is a fault and no rounding.
    pinned = rollout(ForceStep(lambda x: X - x, 0.1), X, 0 * V, steps=1)
    assert min(pinned.equivariance.values()) > 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rollout(ForceStep(lambda x: (x**2).sum(), 0.1), X, V), "minus its gradient"),
        (lambda: ForceStep(lambda x: -x[0], 0.1)(X, V), r"\(3, 4, 3\), got \(4, 3\)"),
        (lambda: ForceStep(np.negative, 0.1, masses=[1, 2])(X[0, :1], V[0, :1]), "masses must"),
        (lambda: ForceStep(np.negative, 0.1, substeps=2.0), "substeps must be one whole number"),
        (lambda: rollout(ForceStep(np.negative, 0.1), X, V, steps=1e3), "steps must be one whole"),
        (lambda: rollout_atoms(EMT(), bulk("Cu"), steps=1e3), "steps must be one whole"),
        (lambda: NBody().sample(2, horizon=1e3), "horizon must be one whole"),
    ],
)
def test_wrong_shapes_and_counts_are_named(call, message):
    with pytest.raises(eq.InputError, match=message):
        call()
