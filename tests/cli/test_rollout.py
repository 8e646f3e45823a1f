import json

import numpy as np
import pytest
from ase import units
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron
from ase.io import write

from equipact.cli import run
from equipact.interop import EquipactCalculator
from equipact.train import train


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        capsys.readouterr()
        status = run(["rollout", *arguments, "--json"])
        out, error = capsys.readouterr()
        return error if status else json.loads(out)

    return call


def test_a_calculator_on_a_structure_file(command, tmp_path):
    cluster = Icosahedron("Cu", 2)
    cluster.arrays["forces"] = EMT().get_forces(cluster) + 0.125
    write("cluster.xyz", cluster)
    emt = "ase.calculators.emt:EMT"
    report = command(emt, "--input", "cluster.xyz", "--steps", "4", "--save", "nve.html")
    assert report["one_step"]["force MAE (eV/Å)"] == pytest.approx(0.125, abs=1e-6)
    assert report["times"][-1] == pytest.approx(0.002)
    assert "data:image/png" in (tmp_path / "nve.html").read_text(encoding="utf-8")
    assert "Give --input" in command(emt)


def test_a_step_function(command, tmp_path):
    (tmp_path / "drag.py").write_text("def build():\n    return lambda x, v: (x + v, v / 2)\n")
    np.savez("start.npz", x=np.eye(3), v=np.eye(3)[[0, 0, 0]], masses=[1, 2, 5])
    report = command("drag.py:build", "--input", "start.npz", "--steps", "2")
    assert report["drift"]["momentum"]["final"] == pytest.approx(8 * 0.75)
    assert "are for potentials" in command("drag.py:build", "--integrator", "euler")


def test_a_trained_run_is_compared_with_its_simulator(command):
    small = {"samples": 4, "horizon": 20, "features": 8, "layers": 1, "steps": 1}
    train("nbody", "run", audit=False, progress=False, **small)
    report = command("run", "--steps", "3")
    assert (report["systems"], report["dt"]) == (100, 0.02)
    assert max(report["equivariance"].values()) < 1e-3
    assert report["one_step"]["position MSE"] > 0
    assert set(report["drift"]) == {"energy", "momentum", "angular momentum"}
    x = np.random.default_rng(0).normal(size=(3, 4, 3))
    np.savez("systems.npz", x=x, v=x, charge=np.ones((3, 4)), split=[0, 2, 2])
    assert command("run", "--input", "systems.npz", "--steps", "1")["systems"] == 2
    assert "is not a run folder" in command("nowhere")


def test_a_run_reads_the_start_in_its_own_units_and_keys(command):
    frames = [Icosahedron("Cu", 2) for _ in range(4)]
    in_bohr = [frame.copy() for frame in frames]
    for seed, (frame, twin) in enumerate(zip(frames, in_bohr, strict=True)):
        frame.rattle(0.05, seed)
        twin.positions = frame.positions / units.Bohr
        twin.arrays["pull"] = EMT().get_forces(frame) * units.Bohr / units.Hartree
        twin.info["energy"] = EMT().get_potential_energy(frame) / units.Hartree
    write("bohr.xyz", in_bohr)
    stated = {"length_unit": "bohr", "energy_unit": "hartree", "force_key": "pull"}
    small = {"model": "schnet", "features": 8, "layers": 1, "steps": 1}
    train("forces", "run", data="bohr.xyz", audit=False, progress=False, **stated, **small)
    report = command("run", "--input", "bohr.xyz", "--steps", "1")
    errors = [EquipactCalculator("run").get_forces(a) - EMT().get_forces(a) for a in frames]
    assert report["one_step"]["force MAE (eV/Å)"] == pytest.approx(np.abs(errors).mean(), rel=1e-4)
    assert "length unit bohr" in report["notes"][-1]


def test_md17s_forces_are_read_as_kcal_per_mole(command):
    cluster = Icosahedron("Cu", 2)
    forces = EMT().get_forces(cluster) / (units.kcal / units.mol)
    np.savez("md17.npz", z=cluster.numbers, R=[cluster.positions], E=[[0.0]], F=[forces])
    report = command("ase.calculators.emt:EMT", "--input", "md17.npz", "--steps", "1")
    assert report["one_step"]["force MAE (eV/Å)"] < 1e-6
