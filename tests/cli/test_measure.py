import json

import numpy as np
import pytest
from ase import units
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from ase.io import write
from PIL import Image

import equipact as eq
from equipact.cli import run

MODELS = """
import torch

def stretch():
    return lambda v: v * torch.tensor([2.0, 1.0])

def same():
    return lambda x: x

def centre():
    return lambda x: {'boxes': torch.tensor([[0.0, 0, *x.shape[:1:-1]]])}

def left_or_right():
    return lambda x: x.mean((1, 2))
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "measured.py").write_text(MODELS)

    def call(*arguments):
        status = run(["measure", *arguments, "--json"])
        out, error = capsys.readouterr()
        return status, json.loads(out) if out else error

    return call


def test_arrays_in_several_files_with_a_tolerance(command):
    for name, row in (("a", [1.0, 0]), ("b", [0, 3.0])):
        np.savez(f"{name}.npz", x=[row], y=[row])
    eq.Contract("C(4)", "vector", "vector").save("contract.toml")
    given = ("measured.py:stretch", "--contract", "contract.toml", "--data", "a.npz", "b.npz")
    status, report = command(*given)
    output = report["outputs"]["output"]
    assert (status, output["worst"][0]["name"]) == (0, "b.npz, row 0")
    assert output["symmetry_rmse"] ** 2 == pytest.approx(5 / 8)
    assert output["given_rmse"] == pytest.approx(0.5)
    assert command(*given, "--absolute-tolerance", "1e-4")[0] == 1
    assert command(*given, "--no-labels")[1]["outputs"]["output"]["label_rmse"] is None
    assert "Did you mean 'y'" in command(*given, "--target-key", "yy")[1]
    assert command(*given, "c.npz") == (2, "error: There is no file c.npz. Check the path.\n")


def test_structures_with_their_labels(command):
    frames = [molecule("H2O") for _ in range(6)]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.02, seed=seed)
        atoms.arrays["REF"] = EMT().get_forces(atoms) + 0.25
    write("water.xyz", frames)
    given = ("ase.calculators.emt:EMT", "--contract", "potential", "--data", "water.xyz")
    status, report = command(*given, "--budget", "22", "--target-key", "forces=REF")
    assert (status, report["used"], report["examples"]) == (0, 3, 6)
    assert report["outputs"]["forces"]["label_rmse"] == pytest.approx(0.25)


def test_labels_are_found_and_converted_as_the_file_or_the_flags_say(command):
    def save(name, **stated):
        atoms = bulk("Cu").repeat((2, 1, 1))
        atoms.rattle(0.05)
        atoms.info = {
            "dft_energy": EMT().get_potential_energy(atoms) / units.Hartree,
            "dft_virial": -EMT().get_stress(atoms)[[0, 5, 4, 5, 1, 3, 4, 3, 2]]
            * (atoms.get_volume() / units.Hartree),
            **stated,
        }
        atoms.arrays["dft_forces"] = EMT().get_forces(atoms) * units.Bohr / units.Hartree
        atoms.set_cell(atoms.cell / units.Bohr, scale_atoms=True)
        write(name, atoms)
        return (
            "ase.calculators.emt:EMT",
            "--contract",
            "potential",
            "--budget",
            "8",
            "--data",
            name,
        )

    stated, plain = save("stated.xyz", units="hartree bohr"), save("plain.xyz")
    flags = ("--energy-unit", "Ha", "--length-unit", "bohr")
    for arguments in (stated, (*plain, *flags)):
        outputs = command(*arguments, "--energy-key", "dft_energy")[1]["outputs"]
        assert max(outputs[key]["given_rmse"] for key in ("energy", "forces", "stress")) < 1e-6
    outputs = command(*stated, "--target-key", "forces=dft_forces")[1]["outputs"]
    assert (outputs["energy"]["given_rmse"], outputs["forces"]["given_rmse"] < 1e-6) == (None, True)
    assert "Did you mean 'dft_forces'" in command(*stated, "--force-key", "dft_forcs")[1]
    assert "cannot be 'bohr'" in command(*plain, "--energy-unit", "bohr")[1]
    assert (
        "gives its energy in"
        in command(*stated, "--energy-key", "dft_energy", "--energy-unit", "eV")[1]
    )


def test_volumes_channels_last_and_boxes_from_files(command, tmp_path):
    np.savez("volumes.npz", x=np.random.default_rng(0).random((2, 1, 2, 2, 2)))
    given = ("measured.py:same", "--contract", "segmentation", "--data", "volumes.npz")
    assert command(*given)[1]["group"] == "Cube(48)"
    for name in ("cats", "dogs"):
        (tmp_path / "photos" / name).mkdir(parents=True)
        Image.fromarray(np.eye(6, dtype=np.uint8) * 200).save(f"photos/{name}/photo.png")
    eq.Contract("D(1)", "image(layout=hwc)", "image(layout=hwc)").save("last.toml")
    for model, contract in (("same", "last.toml"), ("centre", "detector")):
        status, report = command(f"measured.py:{model}", "--contract", contract, "--data", "photos")
        assert status == 0, report
        assert report["summary"].startswith("The symmetry error is negligible")


def test_a_folder_of_images_and_classes_that_are_not_the_models(command, tmp_path):
    def add(name, column):
        (tmp_path / "photos" / name).mkdir(parents=True)
        pixels = np.zeros((2, 2), np.uint8)
        pixels[:, column] = 200
        Image.fromarray(pixels).save(f"photos/{name}/photo.png")

    add("left", 0)
    add("right", 1)
    given = ("measured.py:left_or_right", "--contract", "image-classifier", "--data", "photos")
    classes = command(*given)[1]["outputs"]["output"]["classes"]
    assert (classes["given_accuracy"]["value"], classes["worst_accuracy"]["value"]) == (1, 0)
    add("other", 0)
    assert "3 classes, but the model gives 2 scores" in command(*given)[1]
    assert command(*given, "--no-labels")[0] == 0
