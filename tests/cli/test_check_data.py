import json

import numpy as np
import pytest
from ase.build import molecule
from ase.calculators.emt import EMT
from ase.io import write
from PIL import Image

import equipact as eq
from equipact.cli import run

RNG = np.random.default_rng(4)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        status = run(["check-data", *arguments])
        out, error = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments else out + error

    return call


def test_arrays_by_their_keys(command, tmp_path):
    x = RNG.normal(size=(200, 2))
    np.savez("my data.npz", x=x, y=2 * x, stretched=x * [2, 1])
    eq.Contract("C(4)", "vector", "vector").save("contract.toml")
    given = ("--data", "my data.npz", "--contract", "contract.toml")
    status, report = command(*given, "--json", "--save", "a.html", "--save", "a.md")
    assert (status, report["law"], report["posed"]) == (0, "consistent", False)
    assert "consistent" in (tmp_path / "a.html").read_text(encoding="utf-8")
    status, text = command(*given, "--target-key", "stretched", "--cost", "--steps", "4")
    assert status == 1
    assert "C(2) passes" in text
    assert "Recommendation" in text
    assert command(*given, "--target-key", "streched") == (
        2,
        "error: my data.npz has no 'streched'. Did you mean 'stretched'?\n",
    )


def test_extended_xyz_with_the_potential_preset(command, tmp_path):
    frames = [molecule("H2O", vacuum=4) for _ in range(24)]
    for seed, atoms in enumerate(frames):
        atoms.rattle(0.02, seed=seed)
        atoms.info["REF"] = EMT().get_potential_energy(atoms)
        atoms.arrays["forces"] = EMT().get_forces(atoms)
    write("water.xyz", frames)
    given = ("water.xyz", "--contract", "potential", "--json")
    status, report = command(*given)
    assert (status, report["law"], report["posed"]) == (3, "undetermined", True)
    relabel = ("--relabel", "ase.calculators.emt:EMT", "--max-samples", "2")
    status, report = command(*given, *relabel, "--target-key", "energy=REF", "forces")
    assert (status, report["used"], len(report["floors"])) == (0, 2, 2)
    assert not any("reproduce" in note for note in report["assumptions"])


def test_a_folder_of_images_names_its_classes(command, tmp_path):
    glyph = RNG.integers(200, size=(8, 8))
    for name, pixels in (("left", glyph), ("right", glyph[:, ::-1])):
        (tmp_path / "hands" / name).mkdir(parents=True)
        for number in range(15):
            noisy = (pixels + RNG.integers(9, size=(8, 8))).astype(np.uint8)
            Image.fromarray(noisy).save(f"hands/{name}/{number}.png")
    status, text = command("hands", "--contract", "image-classifier")
    assert status == 3
    assert "left as right" in text
