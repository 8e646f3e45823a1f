import csv
import json
import re
import shlex
import signal
from pathlib import Path

import pytest

from equipact import Contract
from equipact.cli import run as equipact
from equipact.train.config import Config
from tests.train.samples import write_molecules

DOCS = Path(__file__).parents[2] / "docs"
UNIT = "<b>eV</b>"


def command(*arguments):
    return equipact([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A run as users get it, with its curve and its audit."""
    folder = tmp_path_factory.mktemp("mes données")
    data = write_molecules(folder / "=1+1.xyz")
    flags = ["--target", "total", "--unit", UNIT, "--features=8", "--layers", 1, "--Steps", 4]
    assert command("train", "property", "--data", data, "--out", folder / "run", *flags) == 0
    return folder / "run", data


def test_a_run_has_the_files_that_the_manual_lists(trained):
    run, _ = trained
    listed = set(re.findall(r"^\| `([\w.]+)`", (DOCS / "run-format.md").read_text(), re.MULTILINE))
    assert {path.name for path in run.iterdir()} - {".lock"} <= listed
    assert (run / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert str(Contract.load(run / "contract.toml").group) == "E(3) * S(atom)"
    assert json.loads((run / "metrics.json").read_text())["audit"]["verdict"] == "holds"


def test_the_manual_lists_every_shared_setting():
    manual = (DOCS / "training.md").read_text()
    assert [name for name in Config.model_fields if f"`{name}`" not in manual] == []


def test_evaluate_repeats_the_test_metrics(trained, capsys):
    run, data = trained
    assert command("evaluate", run, "--json", "--no-audit") == 0
    stored = json.loads((run / "metrics.json").read_text())
    assert json.loads(capsys.readouterr().out)["test"] == stored["test"]
    assert command("evaluate", run, "--data", data, "--no-audit") == 0
    assert "12 samples" in capsys.readouterr().out


def test_the_card_keeps_text_as_text_and_names_no_folder(trained, tmp_path):
    run, _ = trained
    assert command("card", run, "--save", tmp_path / "a.html", "--save", tmp_path / "a.json") == 0
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;eV" in page and UNIT not in page
    assert "H, C, O" in page and "holds" in page
    assert run.parent.name not in page
    assert json.loads((tmp_path / "a.json").read_text())["config"]["data"] == "=1+1.xyz"


def test_predict_writes_no_formula_and_replaces_nothing_unasked(trained, tmp_path, capsys):
    run, data = trained
    out = tmp_path / "new" / "out.csv"
    assert command("predict", run, "--data", data, "--out", out) == 0
    assert next(csv.DictReader(out.read_text().splitlines()))["file"] == "'=1+1.xyz"
    assert command("predict", run, data, "--out", out, "--overwrite") == 0
    for arguments, message in [
        (("predict", run, data, "--out", out), "exists"),
        (("predict", run, data, "--out", data, "--overwrite"), "replace the input"),
        (("predict", run, data, "--out", run / "metrics.csv", "--overwrite"), "own files"),
        (("predict", run, data, "--out", tmp_path / "a.pdf"), "must end in"),
        (("card", run, "--save", run / "run.json"), "own files"),
    ]:
        assert command(*arguments) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nbody", "--out is required"),
        ("nbdy --out run", "Did you mean 'nbody'"),
        ("nbody --out run --epoch 3", "Did you mean '--epochs'"),
        ("nbody data.npz --out run", "goes after --data"),
        ("nbody --out run --data none.npz", "none.npz does not exist"),
        ("none.toml --out run", "no file none.toml"),
        ("--out run --resume", "not a run folder"),
    ],
)
def test_a_wrong_command_writes_nothing(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert command("train", *arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_help_lists_a_recipes_settings(capsys):
    assert command("train", "qm9", "--help") == 0
    assert re.search(
        r"Presets:\s+paper.*--target.*homo.*--max-minutes", capsys.readouterr().out, re.S
    )


@pytest.mark.usefixtures("toy_recipe", "no_curve")
def test_the_command_that_an_interrupted_run_prints_resumes_it(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("TOY_FAULT", "SIGTERM@3")
        assert command("train", "toy", "--out", tmp_path / "my run") == 128 + signal.SIGTERM
    assert command(*shlex.split(capsys.readouterr().err.split("run: equipact")[1]), "--json") == 0
    assert json.loads(capsys.readouterr().out)["finished"]
