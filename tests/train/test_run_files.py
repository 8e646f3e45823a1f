"""A run's own files are neither read as data nor written over."""

import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image

from equipact import cli
from equipact.data import read_images, read_structures
from equipact.data.run_files import FILES
from tests.train.samples import write_molecules
from tests.train.store_runs import STORED


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_image(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (8, 8)).save(name, "PNG")


@pytest.mark.parametrize("out", ["runs/a", "cat", "."])
def test_a_run_among_images_adds_none(out):
    names = ["cat/a.png", "graph/curve.png"]
    for name in (*names, "graph/run.json", *(f"{out}/{name}" for name in FILES)):
        save_image(name)
    images = read_images(".")
    assert (list(images.names), images.classes) == (names, ("cat", "graph"))


def test_a_run_among_structures_adds_none():
    write_molecules("a.xyz", 3)
    for name in FILES:
        Path(name).write_text("{}")
    assert len(list(read_structures("."))) == 3


@pytest.mark.parametrize(
    "text",
    [
        "evaluate small --against b --save b/metrics.json",
        "evaluate small --save link.json",
        "embed small b --out b/metrics.csv --overwrite",
        "export b --out b/weights.safetensors --overwrite",
        "audit m.py:f --input x.npz --contract c.toml --save b/audit.json",
        "discover m.py:f --input x.npz --save b/config.toml",
        "rollout m.py:f --save b/metrics.json",
        "demo --save b/run.json",
    ],
)
def test_no_command_writes_over_any_run(text, capsys):
    shutil.copytree(STORED / "star", "b")
    Path("link.json").symlink_to("b/run.json")
    assert cli.run(shlex.split(text)) == 2
    assert "own files" in capsys.readouterr().err
