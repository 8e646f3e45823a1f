"""The ASE calculator, against ASE's own finite differences and integrator."""

import ase.io
import numpy as np
import pytest
import torch
from ase import units
from ase.build import molecule
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from ase.md.verlet import VelocityVerlet

import equipact as eq
from equipact.interop import EquipactCalculator
from equipact.models import Potential, SchNet
from tests.train.metals import alloys, train_potential
from tests.train.store_runs import STORED


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained on clusters, so that stress has to come from the energy alone."""
    folder = tmp_path_factory.mktemp("calculator")
    train_potential(folder, alloys(6, periodic=False), steps=2, model="tfn", max_order=2)
    return folder / "run"


def test_forces_and_stress_are_the_derivatives_that_ase_expects(run):
    atoms = alloys(1)[0]
    atoms.calc = EquipactCalculator(run, dtype=torch.float64)
    numerical = calculate_numerical_forces(atoms, 1e-4), calculate_numerical_stress(atoms, 1e-4)
    np.testing.assert_allclose(atoms.get_forces(), numerical[0], atol=1e-5)
    np.testing.assert_allclose(atoms.get_stress(), numerical[1], atol=1e-6)
    assert np.abs(atoms.get_stress()).min() > 1e-5


@pytest.mark.parametrize("periodic", [True, False])
def test_atoms_far_from_the_origin_lose_no_precision(run, periodic):
    atoms = alloys(1, periodic=periodic)[0]
    atoms.calc = EquipactCalculator(eq.load(run), dtype=torch.float32)
    energy, forces = atoms.get_potential_energy(), atoms.get_forces()
    atoms.positions[0 if periodic else slice(None)] += 10_000 * atoms.cell[0]
    np.testing.assert_allclose(atoms.get_forces(), forces, atol=2e-5)
    assert atoms.get_potential_energy() == pytest.approx(energy, abs=2e-5, rel=0)
    assert energy != float(np.float32(energy))


def test_a_potential_of_ones_own_conserves_energy():
    water = molecule("H2O")
    water.calc = EquipactCalculator(Potential(SchNet(outputs={"energy": "scalar"}, layers=1)))
    water.set_velocities(np.random.default_rng(0).normal(0, 0.05, (3, 3)))
    potential, total = water.get_potential_energy(), water.get_total_energy()
    VelocityVerlet(water, 0.5 * units.fs).run(30)
    exchanged = abs(water.get_potential_energy() - potential)
    assert abs(water.get_total_energy() - total) < 0.01 * exchanged
    with pytest.raises(PropertyNotImplementedError):
        water.get_stress()


def test_mistakes_are_explained(run):
    with pytest.raises(eq.InputError, match=r"contains H, O.*knows Ni, Cu"):
        EquipactCalculator(run).get_forces(molecule("H2O"))
    with pytest.raises(eq.InputError, match="Wrap a network"):
        EquipactCalculator(SchNet())
    with pytest.raises(eq.InputError, match="not a run folder"):
        EquipactCalculator(run.parent)


def test_atoms_energies_add_up_and_follow_the_atoms(run):
    atoms, calculator = alloys(1)[0], EquipactCalculator(run)
    energies = calculator.get_property("energies", atoms)
    assert energies.sum() == pytest.approx(calculator.get_potential_energy(atoms), abs=1e-9, rel=0)
    np.testing.assert_allclose(
        calculator.get_property("energies", atoms[::-1]), energies[::-1], atol=1e-5, rtol=0
    )


def test_an_ensemble_gives_the_mean_and_the_spread(run, tmp_path):
    atoms, runs = alloys(1)[0], [run, STORED / "forces"]
    a, b = (EquipactCalculator(folder).get_forces(atoms) for folder in runs)
    atoms.calc = EquipactCalculator(runs)
    np.testing.assert_allclose(atoms.get_forces(), (a + b) / 2)
    np.testing.assert_allclose(atoms.calc.get_property("forces_std", atoms), abs(a - b) / 2**0.5)
    np.testing.assert_allclose(atoms.get_properties(["forces"])["forces"], (a + b) / 2)
    ase.io.write(tmp_path / "frame.xyz", atoms)
    np.testing.assert_allclose(
        ase.io.read(tmp_path / "frame.xyz").get_forces(), (a + b) / 2, atol=1e-7
    )
    with pytest.raises(PropertyNotImplementedError):
        EquipactCalculator(run).get_property("forces_std", atoms)
    with pytest.raises(eq.InputError, match="empty"):
        EquipactCalculator([])
