"""Runs of the user's own encoders."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.ssl.pictures import save_npz, striped
from tests.ssl.running import command, trained

pytestmark = pytest.mark.usefixtures("quick")
NET = """# Project {}
import layers
from torch import nn

open(__file__ + ".ran", "w").close()

def build():
    return nn.Sequential(nn.Conv2d(3, 4, 3), layers.Activation())
"""


def forget():
    """Leave this process as a new one would be."""
    for name in [name for name in sys.modules if name.startswith("_user_") or name == "layers"]:
        del sys.modules[name]
    for mark in Path().rglob("*.ran"):
        mark.unlink()


def fresh(text):
    forget()
    return command(text)


@pytest.fixture(autouse=True)
def data(quick, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    save_npz(Path("set.npz"), 12)
    yield
    forget()


def project(name, activation):
    Path(name).mkdir()
    Path(name, "net.py").write_text(NET.format(name))
    Path(name, "layers.py").write_text(f"from torch.nn import {activation} as Activation")
    forget()
    trained("set.npz", f"run_{name}", encoder=f"{name}/net.py:build", width=None)


def tanh_features():
    state = load_file("run_b/weights.safetensors")
    keys = ("mean", "deviation", "backbone.0.weight", "backbone.0.bias")
    mean, deviation, *convolution = (state[f"learner.encoder.{key}"] for key in keys)
    images = torch.from_numpy(striped(12)[0]).permute(0, 3, 1, 2) / 255
    return torch.conv2d((images - mean) / deviation, *convolution).tanh().mean((2, 3))


def test_each_run_is_built_by_its_own_file(capsys):
    project("a", "ReLU")
    project("b", "Tanh")
    assert fresh("embed run_b set.npz --out f.npy --encoder a/net.py:build") == 2
    assert fresh("evaluate run_a --against run_b --encoder a/net.py:build") == 2
    assert not Path("b/net.py.ran").exists()
    assert fresh("train --resume --out run_b --encoder a/net.py:build") == 2
    assert "--encoder b/net.py:build" in capsys.readouterr().err
    assert fresh("embed run_b set.npz --out f.npy --encoder b/net.py:other") == 2
    assert "the encoder here is" in capsys.readouterr().err
    scores = []
    for others in ("run_b", "run_a --against run_b --encoder a/net.py:build"):
        assert fresh(f"evaluate {others} --encoder b/net.py:build --data set.npz --json") == 0
        scores.append(json.loads(capsys.readouterr().out)["encoders"]["run_b"]["equivariance"])
    assert scores[0] == scores[1]


def test_a_copied_or_moved_project_is_usable(caplog):
    project("b", "Tanh")
    shutil.copytree("b", "copy")
    assert fresh("evaluate run_b --no-untrained --encoder copy/net.py:build") == 0
    assert not Path("b/net.py.ran").exists()
    caplog.clear()
    shutil.rmtree("b")
    assert fresh("embed run_b set.npz --out f.npy --encoder copy/net.py:build") == 0
    assert "is used in place of" in caplog.text
    np.testing.assert_allclose(np.load("f.npy"), tanh_features(), atol=1e-5)
    assert fresh("train --resume --out run_b --steps 3 --quiet") == 2
    assert fresh("train --resume --out run_b --steps 3 --quiet --encoder copy/net.py:build") == 0


def test_a_factory_is_found_from_any_working_folder(monkeypatch, tmp_path, capsys):
    project("b", "Tanh")
    Path("b/s.toml").write_text('recipe = "star"\ndata = "../set.npz"\nencoder = "net.py:build"')
    assert fresh("train b/s.toml --out other --steps 1 --batch-size 8 --experts 2") == 0
    monkeypatch.chdir("run_b")
    assert fresh("train config.toml --out ../again") == 0
    assert fresh("train --resume --out . --steps 3") == 0
    capsys.readouterr()
    assert command("card . --json") == 0
    assert json.loads(capsys.readouterr().out)["config"]["encoder"] == "net.py:build"


AWKWARD = """
from torch import nn

class Branching(nn.Conv2d):
    def forward(self, x):
        return super().forward(x if x.mean() > 0 else -x)

class Untrainable(nn.Conv2d):
    def forward(self, x):
        return super().forward(x + None if self.training else x)

def flat(): return nn.Sequential(nn.Conv2d(3, 2, 3, 4), nn.Flatten())
def one_pixel(): return nn.Sequential(nn.Conv2d(3, 4, 16), nn.InstanceNorm2d(4))
def branching(): return Branching(3, 4, 3)
def untrainable(): return Untrainable(3, 4, 3)
"""


@pytest.mark.parametrize(
    ("name", "then", "words"),
    [
        ("one_pixel", None, "cannot take 3 x 16 x 16 images: ValueError"),
        ("untrainable", None, "x + None"),
        ("flat", "evaluate run --size 24", "Give --size 16"),
        ("branching", "export run --out e.pt2", "weights as .safetensors"),
    ],
)
def test_an_awkward_encoder_gets_a_short_error(name, then, words, capsys):
    Path("awkward.py").write_text(AWKWARD)
    flag = f"--encoder awkward.py:{name}"
    status = command(f"train star --data set.npz --out run --steps 1 --batch-size 8 --quiet {flag}")
    assert (command(f"{then} {flag}") if then else status) == 2
    message = capsys.readouterr().err
    assert words in message
    assert len(message.splitlines()) < 7
