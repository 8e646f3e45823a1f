import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from equipact import Contract
from equipact.cli import run

MODELS = """
import torch
from torch import nn

class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bias", torch.zeros(3))
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, pos):
        print("the model's own chatter")
        return self.gain * (pos - pos.mean(0)) + self.bias

def energy():
    return lambda pos: torch.pdist(pos).sum()

def calculator():
    from ase.calculators.lj import LennardJones
    return LennardJones()

def blur():
    return nn.AvgPool2d(3, 1)

def failing():
    return lambda pos: pos[100]

def colour():
    return nn.Conv2d(3, 2, 1)

def wrapped():
    layer = nn.Linear(1, 1)
    return lambda pos: layer(torch.pdist(pos)[:, None]).sum()

def drifting():
    return lambda pos, vel=None: torch.pdist(pos).sum() + (0 if vel is None else vel.sum())
"""
FIELD = ["audit", "my models.py:Field", "--contract", "field.toml", "--trials", "1"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my models.py").write_text(MODELS)
    (tmp_path / "water.xyz").write_text("3\n\nO 0 0 0\nH 1.1 0 0\nH -0.3 1.2 0.1\n")
    Contract("E(3) * S(atom)", {"pos": "point[atom]"}, "vector[atom]").save("field.toml")
    points = np.random.default_rng(0).normal(size=(5, 3))
    np.savez("cloud.npz", pos=points)
    Image.linear_gradient("L").resize((8, 8)).rotate(30).save("grey.png")
    np.save("cloud.npy", points)
    np.save("wide.npy", points.T)
    np.save("objects.npy", np.array([{}]), allow_pickle=True)
    save_file({"pos": torch.from_numpy(points)}, "cloud.safetensors")
    save_file({"bias": torch.tensor([0, 0, 1e-3]), "gain": torch.ones(())}, "biased.safetensors")
    Image.fromarray(np.random.default_rng(0).integers(255, size=(12, 16, 3), dtype=np.uint8)).save(
        "A.PNG"
    )


@pytest.mark.parametrize("file", ["cloud.npz", "cloud.npy", "cloud.safetensors", "water.xyz"])
def test_every_kind_of_input_file(file, capsys):
    assert run([*FIELD, "--input", file, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == "holds"


@pytest.mark.parametrize(
    ("flags", "status"),
    [([], 1), (["--tolerance", "0.01"], 0), (["--absolute-tolerance", "1e-4"], 1)],
)
def test_weights_and_tolerances_set_the_status(flags, status, tmp_path):
    flags = [*flags, "--weights", "biased.safetensors", "--save", "out/card.md"]
    assert run([*FIELD, "--input", "cloud.npz", *flags]) == status
    assert "axis=z" in (tmp_path / "out/card.md").read_text()


@pytest.mark.parametrize(
    ("factory", "preset", "file"),
    [
        ("calculator", "potential", "water.xyz"),
        ("energy", "point-cloud", "cloud.npy"),
        ("blur", "dense-image", "A.PNG"),
        ("colour", "dense-image", "grey.png"),
        ("wrapped", "point-cloud", "water.xyz"),
    ],
)
def test_presets_by_name(factory, preset, file):
    assert run(["audit", f"my models.py:{factory}", "--contract", preset, "--input", file]) == 0


def test_labels_and_notes_beside_the_inputs_are_left_out():
    pos = np.load("cloud.npy").astype(">f8")
    np.savez("labelled.npz", pos=pos, energy=1.5, split=np.arange(3), name="water")
    assert run([*FIELD, "--input", "labelled.npz"]) == 0


def test_an_input_under_another_name_is_not_left_out(capsys):
    Contract("E(3)", {"pos": "point[_]", "vel": "vector[_]"}, "scalar").save("moving.toml")
    np.savez("moving.npz", pos=np.load("cloud.npy"), velocity=np.load("cloud.npy"))
    command = ["audit", "my models.py:drifting", "--contract", "moving.toml"]
    assert run([*command, "--input", "moving.npz"]) == 2
    assert "vel" in capsys.readouterr().err


def test_unnamed_inputs_are_not_read_in_a_guessed_order(capsys):
    Contract("E(3)", ("point[_]", "vector[_]"), "scalar").save("pair.toml")
    save_file({"x": torch.ones(4, 3), "v": torch.ones(4, 3)}, "pair.safetensors")
    assert run([*FIELD[:2], "--contract", "pair.toml", "--input", "pair.safetensors"]) == 2
    assert "does not keep its arrays' order" in capsys.readouterr().err


def test_a_clash_of_precisions_names_its_remedy(capsys):
    command = ["audit", "my models.py:wrapped", "--contract", "point-cloud", "--input", "cloud.npy"]
    assert run(command) == 2
    assert "astype('float32')" in capsys.readouterr().err


def test_approximate_without_a_tolerance_is_not_established():
    Contract("C(8)", "image", "image").save("c8.toml")
    command = [
        "audit",
        "my models.py:blur",
        "--contract",
        "c8.toml",
        "--input",
        "A.PNG",
        "--size",
        "15",
    ]
    assert run(command) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--input", "nowhere.npz"], "no file nowhere.npz"),
        (["--input", "wide.npy"], "last axis of 3"),
        (["--input", "objects.npy"], "Python objects"),
        (["--input", "cloud.npz", "--weights", "model.pt"], "never opens"),
        (["--input", "cloud.npz", "--weights", "cloud.npz"], "does not fit the model"),
        (["--input", "cloud.npz", "--tolerance", "tight"], "as 1e-3"),
        (["--input", "cloud.npz", "--save", "report.pdf"], "End the name in"),
    ],
)
def test_bad_input_gets_a_message_and_status_2(flags, message, capsys):
    assert run([*FIELD, *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        ("Feild", "Did you mean 'Field'"),
        ("failing", "my models.py:26: return lambda pos: pos[100]"),
    ],
)
def test_a_fault_in_the_users_file_is_shown_as_theirs(factory, message, capsys):
    assert run(["audit", f"my models.py:{factory}", *FIELD[2:], "--input", "cloud.npz"]) == 2
    assert message in capsys.readouterr().err


def test_discover_writes_a_contract_that_audit_accepts():
    command = [
        "discover",
        "my models.py:energy",
        "--input",
        "cloud.npz",
        "--law",
        "pos=point[atom]",
    ]
    assert run([*command, "--save", "found.toml"]) == 0
    expected = Contract("E(3) * Scale * S(atom)", {"pos": "point[atom]"}, "scalar(degree=1)")
    assert Contract.load("found.toml") == expected
    assert (
        run(["audit", "my models.py:energy", "--contract", "found.toml", "--input", "cloud.npz"])
        == 0
    )


def test_demo(capsys):
    assert run(["demo"]) == 0
    broken, _, mended = capsys.readouterr().out.partition("HOLDS")
    assert "pulls.clamp" in broken
    assert "broken" not in mended
    assert "holds" in mended


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("from equipact.cli import run; run(['--help']); run(['audit', '--help'])", "torch"),
        (
            "import torch, equipact as eq; eq.nn; "
            "eq.audit(torch.relu, 'point-cloud', torch.randn(4, 3))",
            "ase torch_geometric matplotlib pydantic torch._dynamo scipy.stats",
        ),
    ],
)
def test_heavy_imports_wait_until_they_are_needed(code, absent):
    check = f"import sys; {code}; assert not set({absent.split()}) & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True, capture_output=True)
