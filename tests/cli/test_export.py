import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import equipact as eq
from equipact.cli import run
from tests.ssl.pictures import save_npz

STORED = Path(__file__).parents[1] / "train/stored"
WITHOUT_EQUIPACT = """
import sys
import numpy as np
import torch

sys.modules["equipact"] = None
images = torch.from_numpy(np.load("images.npy"))
for name in sys.argv[1:]:
    program = torch.export.load(f"{name}.pt2").module()
    np.save(name, torch.cat([program(images[:1]), program(images[1:])]).detach())
"""
RUNS = {
    "classifier": ("classify", {}),
    "small": ("star", {"experts": 2}),
    "group": ("star", {"experts": 2, "encoder": "group:C(4)"}),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("equipact.train.results.learning_curve", lambda *_: b"")


def test_programs_give_the_runs_outputs_without_equipact():
    data = save_npz(Path("set.npz"), 40)
    images = eq.data.read_images(data).batch(range(4))["image"]
    np.save("images.npy", images)
    tiny = {"width": 2, "steps": 2, "batch_size": 8, "precision": "32", "audit": False}
    for name, (recipe, own) in RUNS.items():
        eq.train.train(recipe, name, data=data, progress=False, **tiny, **own)
        assert run(["export", name, "--out", f"{name}.pt2"]) == 0
    subprocess.run([sys.executable, "-c", WITHOUT_EQUIPACT, *RUNS], check=True)
    for name in RUNS:
        with torch.no_grad():
            np.testing.assert_allclose(np.load(f"{name}.npy"), eq.load(name)(images), atol=1e-5)
    torch.export.load("classifier.pt2", extra_files=(extra := {"equipact.json": ""}))
    assert json.loads(extra["equipact.json"]) == {"shape": [3, 16, 16], "classes": ["0", "1"]}


@pytest.mark.parametrize(
    ("name", "shape"),
    [("classify", (1, 13, 12)), ("segment-volumes", (1, 5, 6, 7)), ("star-bands", (5, 8, 8))],
)
def test_onnx_gives_the_runs_outputs(name, shape):
    size = ["--size", *map(str, shape[1:])]
    assert run(["export", str(STORED / name), "--out", "model.onnx", *size]) == 0
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    images = torch.rand(3, *shape) * (1 if name == "classify" else 600)
    expected = eq.load(STORED / name)(images).detach()
    np.testing.assert_allclose(session.run(None, {"image": images.numpy()})[0], expected, atol=1e-4)
    facts = json.loads(session.get_modelmeta().custom_metadata_map["equipact.json"])
    assert facts["shape"] == list(shape)


@pytest.mark.parametrize(
    ("recipe", "out", "words"),
    [
        ("nbody", "model.pt2", "only potentials, image"),
        ("forces", "model.pt", "end in .pt2"),
        ("classify", "model.safetensors", "end in .pt2"),
        ("classify", "kept.pt2", "--overwrite"),
    ],
)
def test_refusals(recipe, out, words, capsys):
    Path("kept.pt2").write_text("kept")
    assert run(["export", str(STORED / recipe), "--out", out]) == 2
    assert words in capsys.readouterr().err
    assert [path.read_text() for path in Path().iterdir()] == ["kept"]
