"""`measure`, `check-data`, `audit` and `rollout` read structure files as training does."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from ase import units
from ase.calculators import emt
from ase.io import write

import equipact as eq
from equipact.cli import run
from equipact.contracts import presets
from equipact.data.keys import FileKeys
from equipact.datacheck.samples.files import read_data
from tests.train.metals import alloys
from tests.train.store_runs import STORED

EMT = "ase.calculators.emt:EMT"
KCAL = units.kcal / units.mol


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(text):
        run([*shlex.split(text), "--json"])
        out, err = capsys.readouterr()
        return json.loads(out) if out else err

    return call


def labelled(count, *, periodic=True, seed=0):
    """Frames with EMT's own energy, forces and stress."""
    for atoms in alloys(count, periodic=periodic, seed=seed):
        atoms.calc = emt.EMT()
        stress = atoms.get_stress(voigt=False) if periodic else None
        found = atoms.get_potential_energy(), atoms.get_forces(), stress
        atoms.calc = None
        yield atoms, *found


def write_xyz(name, prefix, energy=1.0, length=1.0, seed=0, **header):
    frames = []
    for atoms, e, forces, stress in labelled(2, seed=seed):
        virial = -stress.ravel() * atoms.get_volume() / energy
        atoms.info = {f"{prefix}energy": e / energy, f"{prefix}virials": virial, **header}
        atoms.info["stress"] = np.ones(6)  # Of another theory.
        atoms.arrays[f"{prefix}forces"] = forces * length / energy
        atoms.set_cell(atoms.cell / length, scale_atoms=True)
        frames.append(atoms)
    write(name, frames)


def write_npz(name, energy=KCAL, length=1.0, **header):
    atoms, e, forces, _ = next(labelled(1, periodic=False))
    arrays = {"R": [atoms.positions / length], "E": [e / energy], "F": [forces * length / energy]}
    np.savez(name, z=atoms.numbers, **arrays, **header)


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        (lambda: write_xyz("a.xyz", "REF_", units.Hartree, units.Bohr, units="a.u."), "a.xyz"),
        (
            lambda: write_xyz("a.xyz", "x_", KCAL),
            "a.xyz --energy-key x_energy --energy-unit kcal/mol",
        ),
        (
            lambda: write_xyz("a.xyz", "x_", 1, units.Bohr),
            "a.xyz --length-unit a0 --target-key energy=x_energy forces=x_forces stress=x_virials",
        ),
        (lambda: write_npz("a.npz"), "a.npz"),
        (lambda: write_npz("a.npz", 1), "a.npz --energy-unit eV"),
        (lambda: write_npz("a.npz", units.Ry, 10, e_unit="Ry", r_unit="nm"), "a.npz"),
    ],
    ids=range(6),
)
def test_the_calculator_that_made_the_labels_has_no_error(command, make, flags):
    make()
    outputs = command(f"measure {EMT} --contract potential --budget 16 --data {flags}")["outputs"]
    for name in ("energy", "forces", "stress")[: 3 if ".xyz" in flags else 2]:
        assert outputs[name]["given_rmse"] < 1e-5, name


def test_a_trained_potential_is_measured_in_ev(command):
    Path("mine.py").write_text(
        f"import equipact\nf = lambda: equipact.load({str(STORED / 'forces')!r})"
    )
    inputs = {"pos": "point[atom]", "z": "scalar[atom]"}
    eq.Contract("E(3)", inputs, {"energy": "scalar", "forces": "vector[atom]"}).save("c.toml")
    write_npz("kcal.npz"), write_npz("ev.npz", 1, e_unit="eV")
    first, second = (
        command(f"measure mine.py:f --contract c.toml --budget 16 --data {name}")["outputs"]
        for name in ("kcal.npz", "ev.npz")
    )
    assert first["forces"]["given_rmse"] == pytest.approx(second["forces"]["given_rmse"])


def test_another_model_gets_labels_in_the_first_stated_unit(command, caplog):
    Path("mine.py").write_text("f = lambda: lambda pos: {'gap': 0 * pos.sum() + 1}")
    eq.Contract("O(3)", {"pos": "point[atom]"}, {"gap": "scalar"}).save("c.toml")
    for name, header in {"a": "gap=1 gap_unit=Ha", "b": "gap=2 gap_unit=Ry"}.items():
        Path(f"{name}.xyz").write_text(f"2\n{header}\nH 0 0 0\nH 1 0 0\n")
    given = "measure mine.py:f --contract c.toml --budget 20 --data a.xyz --data b.xyz"
    assert command(given)["outputs"]["gap"]["given_rmse"] == pytest.approx(0, abs=1e-6)
    assert caplog.text.count("gap is in Ry, and is converted to Ha") == 1
    assert "is for the labels of a potential" in command(f"{given} --energy-unit eV")


def test_check_data_joins_files_in_their_own_units(command):
    write_xyz("a.xyz", "REF_"), write_xyz("b.xyz", "REF_", units.Ry, 10, seed=1, units="Ry,nm")
    options = {"as_atoms": False, "most_images": 1, "seed": 0}
    file = read_data(["a.xyz", "b.xyz"], presets.potential(), FileKeys(), **options)
    atoms, energies, forces, stresses = zip(*labelled(2), *labelled(2, seed=1), strict=True)
    np.testing.assert_allclose(file.inputs["positions"], [a.positions for a in atoms], atol=1e-6)
    np.testing.assert_allclose(file.targets["energy"], energies, rtol=1e-6)
    np.testing.assert_allclose(file.targets["forces"], forces, atol=1e-6)
    np.testing.assert_allclose(
        np.array(file.targets["stress"])[:, 5], np.array(stresses)[:, 0, 1], rtol=1e-6
    )
    for name, seed in {"x": 0, "y": 1}.items():
        points = np.random.default_rng(seed).normal(size=(30, 2))
        np.savez(name, x=points, y=points)
    eq.Contract("C(4)", "vector", "vector").save("c.toml")
    for data in ("x.npz y.npz", "--data x.npz --data y.npz"):
        assert command(f"check-data {data} --contract c.toml")["samples"] == 60


def test_audit_reads_the_frames_of_an_md17_file_in_angstrom(command):
    write_npz("a.npz", length=units.Bohr, r_unit="bohr")
    Path("mine.py").write_text(
        "import numpy\nseen = []\ndef model(pos):\n    seen.append(pos.detach().numpy())\n"
        "    numpy.save('first', seen[0])\n    return pos.square().sum()\nf = lambda: model\n"
    )
    eq.Contract("O(3)", {"pos": "point[atom]"}, "scalar").save("c.toml")
    command("audit mine.py:f --contract c.toml --input a.npz --trials 1 --no-explain")
    atoms = next(labelled(1, periodic=False))[0]
    np.testing.assert_allclose(np.load("first.npy"), atoms.positions, atol=1e-6)


def test_rollout_has_the_flags_that_its_messages_name(command, caplog):
    write_npz("a.npz", 1, units.Bohr)
    given = f"rollout {EMT} --input a.npz --steps 1"
    report = command(f"{given} --energy-unit eV --length-unit bohr")
    assert report["one_step"]["force MAE (eV/Å)"] < 1e-6
    assert "assumed" not in caplog.text


def test_a_scalar_that_is_no_energy_can_take_its_law(command):
    Path("a.xyz").write_text("2\nmu=1.5 mu_unit=debye\nH 0 0 0\nF 1 0 0\n")
    options = {"as_atoms": False, "most_images": 1, "seed": 0}
    file = read_data("a.xyz", presets.potential(), FileKeys(targets=["mu"]), **options)
    assert file.targets == {"energy": [1.5]}
