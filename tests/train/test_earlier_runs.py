"""A run of release 0.1 that misread its files says so, and goes on reading them as it did."""

import csv
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from equipact.train import load, predict, train
from tests.train.metals import TINY
from tests.train.test_labels_and_units import ENERGIES, KCAL, diagonal, write_npz, write_xyz

pytestmark = pytest.mark.usefixtures("no_curve")
QUICK = {"steps": 1, "progress": False, "validation_share": 0, "test_share": 0, **TINY}
CELL = f"Lattice={diagonal(4)} virial={diagonal(9)}"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_earlier(**files):
    """Make `run` one that release 0.1 trained on these files."""
    record = json.loads(Path("run/run.json").read_text())
    del record["reader"]
    for setting, file in files.items():
        record["data"]["sha256"][setting] = hashlib.sha256(Path(file).read_bytes()).hexdigest()
    Path("run/run.json").write_text(json.dumps(record))


def predicted(folder, file, column="energy"):
    predict(folder, file, "out.csv", overwrite=True)
    return [float(row[column]) for row in csv.DictReader(Path("out.csv").read_text().splitlines())]


def resumed_weights(folder):
    train(None, folder, resume=True, steps=2, progress=False)
    return load(folder).state_dict()


@pytest.mark.parametrize(
    ("as_read", "as_stated", "settings", "message"),
    [
        (
            lambda: write_xyz("a.xyz"),
            lambda: write_xyz("a.xyz", "energy-unit=hartree"),
            {},
            "as eV, not as hartree",
        ),
        (
            lambda: write_npz("a.npz", e_unit="eV"),
            lambda: write_npz("a.npz", e_unit="eV", r_unit="bohr"),
            {},
            "as angstrom, not as bohr",
        ),
        (
            lambda: write_npz("a.npz", e_unit="eV"),
            lambda: write_npz("a.npz", e_unit="eV", lattice=3 * np.eye(3)),
            {},
            "ignored the cell",
        ),
        (
            lambda: write_xyz("a.xyz", CELL.replace("virial", "x_virial"), prefix="x_"),
            lambda: write_xyz("a.xyz", f"{CELL} x_virial={diagonal(1)}", prefix="x_"),
            {"energy_key": "x_energy", "force_key": "x_forces"},
            "x_forces, virial of",
        ),
    ],
    ids=range(4),
)
def test_a_misread_potential_keeps_its_reading(as_read, as_stated, settings, message, caplog):
    train("forces", "run", data=(file := as_read()), **QUICK, **settings)
    shutil.copytree("run", "control")
    energies, weights = predicted("run", file), resumed_weights("control")
    as_earlier(data=as_stated())
    assert predicted("run", file) == pytest.approx(energies, rel=1e-9)
    assert caplog.text.count(message) == 1
    torch.testing.assert_close(resumed_weights("run"), weights)


def test_an_earlier_run_on_md17_still_predicts_in_kcal_per_mole(caplog):
    train("forces", "run", data=write_npz("a.npz", KCAL), **QUICK)
    as_earlier()
    np.testing.assert_allclose(predicted("run", "a.npz")[::2], ENERGIES / KCAL, rtol=0.02)
    assert "earlier release" not in caplog.text
    assert predicted("run", write_xyz("a.xyz")) == pytest.approx(predicted("run", "a.npz"))
    assert "An earlier release predicted for MD17 files in their unit" in caplog.text


def test_a_run_that_took_a_keyed_table_in_order_says_so(caplog):
    Path("a.xyz").write_text("".join(f"2\nid={n}\nH 0 0 0\nH {n / 5} 0 0\n" for n in (7, 3, 5)))
    Path("a.csv").write_text("gap\n2\n3\n1\n")
    train("property", "run", data="a.xyz", labels="a.csv", target="gap", **QUICK)
    shutil.copytree("run", "control")
    weights = resumed_weights("control")
    Path("a.csv").write_text("mol_id,gap\n3,2\n5,3\n7,1\n")
    as_earlier(labels="a.csv")
    torch.testing.assert_close(resumed_weights("run"), weights)
    assert "in order, and not by the column 'mol_id'" in caplog.text


def test_a_run_that_doubled_alternate_locations_says_so(caplog):
    line = "ATOM      1 {:<5}ALA A   1       {}.000   0.000   0.000  0.50  0.00           {}\n"
    atoms = [(" N", 1, "N"), (" CA A", 2, "C"), (" CA B", 3, "C")]
    Path("a.pdb").write_text("".join(line.format(*atom) for atom in atoms))
    Path("a.csv").write_text("gap\n1\n")
    train("property", "run", data="a.pdb", labels="a.csv", target="gap", **QUICK)
    load("run")
    assert "misread" not in caplog.text
    as_earlier()
    load("run")
    assert "misread the atoms of" in caplog.text
