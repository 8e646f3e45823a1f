"""The keys and units that files state reach training, `evaluate` and `predict` alike."""

import csv
import json
import re
import shlex
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import units

import equipact as eq
from equipact.cli import run
from equipact.train import evaluate, open_run, predict, train
from equipact.train.recipes import find_recipe
from tests.train.metals import TINY
from tests.train.test_forces import KCAL, everything, prepared

pytestmark = pytest.mark.usefixtures("no_curve", "here")
BONDS = np.linspace(0.6, 0.9, 8)
ENERGIES, PULLS = 5 * (BONDS - 0.74) ** 2 - 31, 10 * (BONDS - 0.74)
POSITIONS = BONDS[:, None, None] * [[0, 0, 0], [1, 0, 0]]
FORCES = PULLS[:, None, None] * [[1, 0, 0], [-1, 0, 0]]


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(text):
    return run(shlex.split(text))


def write_xyz(name, header="", energy=1.0, length=1.0, prefix="", frames=slice(None), shift=0.0):
    """Hydrogen on a parabola, in a file whose units have these sizes in eV and Å."""
    text = ""
    for e, pos, forces in zip(ENERGIES[frames], POSITIONS[frames], FORCES[frames], strict=True):
        text += f"2\nProperties=species:S:1:pos:R:3:{prefix}forces:R:3 "
        text += f"{prefix}energy={e / energy} {header}\n"
        for row in np.hstack([(pos + shift) / length, forces * length / energy]):
            text += f"H {' '.join(map(str, row))}\n"
    Path(name).write_text(text)
    return name


def write_npz(name, energy=1.0, length=1.0, **header):
    arrays = {"R": POSITIONS / length, "E": ENERGIES / energy, "F": FORCES * length / energy}
    np.savez(name, z=[1, 1], **arrays, **header)
    return name


FILES = {
    "plain": lambda: write_xyz("plain.xyz"),
    "header": lambda: write_xyz("ha.xyz", "energy-unit=hartree", units.Hartree),
    "system": lambda: write_xyz("au.xyz", "units=a.u.", units.Hartree, units.Bohr),
    "gromacs": lambda: write_xyz(
        "nm.xyz", 'Energy_Units="kJ mol-1" length_unit=nm', units.kJ / units.mol, 10
    ),
    "md17": lambda: write_npz("md17.npz", KCAL),
    "sgdml": lambda: write_npz("bohr.npz", units.Hartree, units.Bohr, e_unit="Ha", r_unit=b"Bohr"),
}


@pytest.mark.parametrize("kind", FILES)
def test_training_reads_each_file_in_its_own_units(kind):
    batch = everything(prepared([FILES[kind](), write_xyz("more.xyz", shift=1)]))
    np.testing.assert_allclose(batch["energy"], np.tile(ENERGIES, 2), rtol=1e-6)
    np.testing.assert_allclose(batch["forces"][:16], FORCES.reshape(-1, 3), rtol=1e-6)
    np.testing.assert_allclose(batch["pos"][:16], POSITIONS.reshape(-1, 3), rtol=1e-6)


@pytest.mark.parametrize(("flag", "size"), [("auto", 1), ("meV", 1e-3)])
def test_a_run_scores_and_predicts_the_same_for_every_file(flag, size):
    data = write_xyz("train.xyz", energy=size, shift=1)
    train("forces", "run", data=data, energy_unit=flag, steps=2, progress=False, **TINY)
    expected = evaluate("run", write_xyz("same.xyz", energy=size), audit=False)["test"]
    predict("run", "same.xyz", "same.csv")
    rows = list(csv.DictReader(Path("same.csv").read_text().splitlines()))
    unit = flag.replace("auto", "eV")
    assert (rows[0]["energy_unit"], rows[0]["forces_unit"]) == (unit, f"{unit}/angstrom")
    energies = [float(row["energy"]) for row in rows[::2]]
    np.testing.assert_allclose(energies, ENERGIES / size, rtol=0.02)
    for kind in FILES.keys() - {"plain"}:
        file = FILES[kind]()
        assert evaluate("run", file, audit=False)["test"] == pytest.approx(expected, rel=1e-3)
        predict("run", file, "out.xyz", overwrite=True)
        frames = ase.io.read("out.xyz", ":")
        assert frames[0].info["energy_unit"] == unit
        np.testing.assert_allclose([a.get_potential_energy() for a in frames], energies, rtol=1e-6)
        np.testing.assert_allclose(frames[0].info["ref_energy"], ENERGIES[0] / size, rtol=1e-6)
        np.testing.assert_allclose(frames[0].arrays["ref_forces"], FORCES[0] / size, rtol=1e-6)
        np.testing.assert_allclose(frames[0].positions, POSITIONS[0], rtol=1e-6)
    again = evaluate("run", "out.xyz", energy_key="ref_energy", audit=False)["test"]
    assert again == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("kind", "flag", "message"),
    [
        ("header", {"energy_unit": "eV"}, "--energy-unit is eV, but ha.xyz.* in hartree"),
        ("sgdml", {"length_unit": "Å"}, "--length-unit is angstrom, but bohr.npz.* in Bohr"),
    ],
)
def test_a_flag_that_contradicts_a_file_is_refused(kind, flag, message):
    with pytest.raises(eq.InputError, match=message):
        prepared(FILES[kind](), **flag)


def test_an_assumed_unit_is_said_once_and_a_flag_replaces_it(caplog):
    flags = "--steps 1 --features 4 --no-audit --quiet"
    assert command(f"train forces --data {write_npz('ev.npz')} --out run {flags}") == 0
    assert caplog.text.count("no unit of energy is stated, so kcal/mol is assumed") == 1
    assert caplog.text.count("energy from 'energy' (kcal/mol)") == 1
    caplog.clear()
    batch = everything(prepared("ev.npz", energy_unit="eV"))
    np.testing.assert_allclose(batch["energy"], ENERGIES)
    assert "no unit of energy" not in caplog.text


def diagonal(value):
    return f'"{value} 0 0 0 {value} 0 0 0 {value}"'


@pytest.mark.parametrize(
    ("prefix", "entries", "xx", "unused"),
    [
        ("dft_", {"dft_virial": 64}, -1, None),
        ("dft_", {"virial": 128, "dft_virial": 64}, -1, "virial"),
        ("dft_", {"stress": 5, "DFT_stress": -1, "xtb_stress": 3}, -1, "xtb_stress"),
        ("dft_", {"stress": 5}, np.nan, "stress"),
        ("REF_", {"REF_virial": 64}, -1, None),
        ("REF_", {"REF_virials": 64, "stress": 5}, -1, "stress"),
        ("", {"virials": 64, "MACE_stress": 5}, -1, "MACE_stress"),
    ],
)
def test_the_stress_has_the_energys_prefix(prefix, entries, xx, unused, caplog):
    header = " ".join(f"{k}={diagonal(v)}" for k, v in {"Lattice": 4, **entries}.items())
    key = {"energy_key": "dft_energy"} if prefix == "dft_" else {}
    batch = everything(prepared(write_xyz("a.xyz", header, prefix=prefix), **key))
    np.testing.assert_allclose(batch["stress"][:, 0, 0], xx)
    assert f"forces from '{prefix}forces'" in caplog.text
    assert caplog.text.count(f"the label {unused!r} is not used") == (unused is not None)


def test_a_free_energy_goes_with_the_plain_stress_in_its_stated_unit():
    header = f"Lattice={diagonal(4)} stress={diagonal(2)} stress_unit=GPa free_energy=-3"
    batch = everything(prepared(write_xyz("a.xyz", header), energy_key="free_energy"))
    np.testing.assert_allclose(batch["stress"][:, 0, 0], 2 * units.GPa, rtol=1e-6)


@pytest.mark.parametrize(
    ("side", "kind", "frames"), [(4, "IsolatedAtom", 8), (15, "reference", 8), (2.5, "sc", 9)]
)
def test_an_atom_in_a_box_is_no_crystal(side, kind, frames):
    lone = f"1\nLattice={diagonal(side)} Properties=species:S:1:pos:R:3:forces:R:3 "
    lone += f"config_type={kind} energy=-13.6\nH 0 0 0 0 0 0\n"
    Path("a.xyz").write_text(lone + Path(write_xyz("a.xyz")).read_text())
    assert len(prepared("a.xyz").train) == frames


def test_evaluate_takes_keys_units_and_several_files(capsys, caplog):
    train("forces", "run", data=write_xyz("train.xyz", shift=1), steps=1, progress=False, **TINY)
    expected = evaluate("run", write_xyz("plain.xyz"), audit=False)["test"]
    for name, frames in {"a.xyz": slice(3), "b.xyz": slice(3, None)}.items():
        write_xyz(name, energy=KCAL, prefix="dft_", frames=frames)
    assert command("evaluate run --data a.xyz") == 2
    assert "--energy-key" in capsys.readouterr().err
    flags = "--energy-key dft_energy --energy-unit kcal/mol --json --no-audit --batch-size 3"
    for data in ("--data a.xyz --data b.xyz", "--data a.xyz b.xyz", "a.xyz b.xyz"):
        assert command(f"evaluate run {data} {flags}") == 0
        assert json.loads(capsys.readouterr().out)["test"] == pytest.approx(expected, rel=1e-4)
    assert command(f"predict run {FILES['header']()} --energy-unit eV --out a.csv") == 2
    assert "--energy-unit is eV, but" in capsys.readouterr().err
    assert "was trained on these samples" not in caplog.text
    Path("copy.xyz").write_bytes(Path("train.xyz").read_bytes())
    evaluate("run", "copy.xyz", audit=False)
    assert "was trained on these samples" in caplog.text


def test_a_run_on_several_files_resumes_and_notices_a_change(capsys):
    write_xyz("a.xyz"), write_xyz("b.xyz", shift=1)
    flags = "--steps 1 --features 4 --no-audit --test-share 0 --validation-share 0"
    assert command(f"train forces --data a.xyz --data b.xyz --out run {flags}") == 0
    assert open_run("run").data["sizes"] == {"train": 16}
    assert command("train --resume --out run --steps 2") == command("card run") == 0
    assert "a.xyz, b.xyz" in capsys.readouterr().out
    assert command("train run/config.toml --out again") == 0
    write_xyz("b.xyz", shift=2)
    assert command("train --resume --out run --steps 3") == 2
    assert "contents have changed" in capsys.readouterr().err


def test_a_copy_in_another_format_is_no_test_set_and_a_small_overlap_is_said(caplog):
    with pytest.raises(eq.InputError, match="part of both --data and --test"):
        prepared(write_xyz("a.xyz"), test=FILES["sgdml"]())
    prepared("a.xyz", test=[write_xyz("b.xyz", shift=1), write_xyz("c.xyz", frames=slice(2))])
    assert "2 of the 10 different test samples are copies" in caplog.text


def test_a_property_is_converted_to_the_first_stated_unit():
    recipe = find_recipe("property")
    settings = {"target": "energy", "validation_share": 0, "test_share": 0}
    files = [write_xyz("a.xyz", "energy_unit=eV", shift=1), FILES["sgdml"]()]
    data = recipe.prepare(recipe.config_type(data=files, **settings))
    np.testing.assert_allclose(everything(data)["label"], np.tile(ENERGIES, 2), rtol=1e-6)
    assert data.metadata["units"]["mae"] == "eV"
    with pytest.raises(eq.InputError, match=r"--unit is meV, but a\.xyz gives energy in eV"):
        recipe.prepare(recipe.config_type(data=files, unit="meV", **settings))


@pytest.mark.parametrize(
    ("old", "new", "settings"),
    [
        (r"(energy=\S+)", r"\1 Ha", {}),
        (r"(energy=\S+)", r"""\1 units="{'energy': 'Ha', 'forces': 'Ha/Ang'}" """, {}),
        (r"(energy=\S+)", r"\1 potential_energy_unit=Ha", {}),
        (r"forces:R:3 energy=", "REF_forces:R:3 REF_energy_unit=Ha REF_energy=", {}),
        ("energy=", "energy_Ha=", {"energy_key": "energy_Ha"}),
        ("energy=", "energy(a.u.)=", {"energy_key": "energy(a.u.)"}),
    ],
    ids=range(6),
)
def test_other_ways_to_state_a_unit(old, new, settings):
    text = Path(write_xyz("a.xyz", energy=units.Hartree)).read_text()
    Path("a.xyz").write_text(re.sub(old, new, text))
    batch = everything(prepared("a.xyz", **settings))
    np.testing.assert_allclose(batch["energy"], ENERGIES, rtol=1e-6)
    np.testing.assert_allclose(batch["forces"], FORCES.reshape(-1, 3), rtol=1e-6)


@pytest.mark.parametrize("stated", [["Ha", "bohr"], '{"energy": "Ha", "length": "bohr"}'])
def test_several_units_in_one_array(stated):
    batch = everything(prepared(write_npz("a.npz", units.Hartree, units.Bohr, units=stated)))
    np.testing.assert_allclose(batch["forces"], FORCES.reshape(-1, 3), rtol=1e-6)


def test_a_gradient_is_the_negative_of_forces(caplog):
    Path("a.xyz").write_text(Path(write_xyz("a.xyz")).read_text().replace("forces", "gradient"))
    batch = everything(prepared("a.xyz", force_key="gradient"))
    np.testing.assert_allclose(batch["forces"], -FORCES.reshape(-1, 3), rtol=1e-6)
    assert "its sign is changed" in caplog.text


def test_predictions_leave_the_files_labels_as_they_were_meant():
    stale = f"Lattice={diagonal(4)} REF_virial={diagonal(64)} stress={diagonal(5)} energy_Ha=-1"
    train("forces", "run", data=write_xyz("a.xyz", stale, prefix="REF_"), steps=1, **TINY)
    predict("run", "a.xyz", "out.xyz")
    batch = everything(prepared("out.xyz", energy_key="REF_energy"))
    np.testing.assert_allclose(batch["stress"][:, 0, 0], -1)
    info = ase.io.read("out.xyz").info
    assert (info["input_stress"][0], info["energy_Ha"]) == (5, -1)
