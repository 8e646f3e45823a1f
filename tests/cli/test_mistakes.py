"""Mistakes are named at once, long work shows progress, and a stopped command leaves nothing."""

import io
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from equipact.cli import app, run
from equipact.train.recipes import RECIPES
from equipact.train.recipes.forces import Forces
from equipact.utils import progress
from tests.train.metals import alloys, written
from tests.train.store_runs import STORED

FORCES = shlex.quote(str(STORED / "forces"))


@pytest.fixture(autouse=True)
def frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(tmp_path / "a.xyz", alloys(3))


def command(text):
    return run(shlex.split(text))


def single_flags():
    for name in (name for name in app if name != "train" and not name.startswith("-")):
        for argument in app[name].assemble_argument_collection():
            if argument.show and argument.token_count() == (1, False):
                yield f"{name} {argument.name} 1 {argument.name}=2"


def test_no_command_takes_the_last_of_two_values(capsys):
    others = [
        "train nbody --out run --lr 1 --LR=2",
        "train nbody --out a --out b",
        "train nbody --out run --audit --no-audit",
        "evaluate run --audit --no-audit",
    ]
    texts = [*single_flags(), *others]
    assert len(texts) > 50
    for text in texts:
        assert command(text) == 2
        assert "takes one value, and was given twice" in capsys.readouterr().err, text


def test_the_same_value_twice_is_one():
    assert (
        command(f"predict {FORCES} a.xyz a.xyz --out a.csv --out=a.csv --overwrite --overwrite")
        == 0
    )
    assert len(Path("a.csv").read_text().splitlines()) == 1 + 3 * 4


def test_help_and_mistakes_need_no_torch():
    Path("used").mkdir()
    Path("used/run.json").touch()
    mistakes = [
        "train forces --data none.xyz --out run",
        "train forces --data a.xyz --out run --energy-unit furlong",
        "train forces --data a.xyz --out used",
        "train forces --data a.xyz --out a.xyz/run",
        "train --resume --out none",
        f"predict {FORCES} a.xyz --out a.pdf",
        f"predict {FORCES} none.xyz --out a.csv",
        f"evaluate {FORCES} a.xyz --save a.pdf",
        f"evaluate {FORCES} a.xyz --labels a.xyz",
        f"export {FORCES} --out a.onnx",
        *("evaluate none", "card none", "embed small a.xyz --out a.pdf"),
        "audit none.py:build --contract potential --input a.xyz",
        "check-data none.xyz --contract potential",
        "measure ase.calculators.emt:EMT --contract potential --data",
    ]
    expected = dict.fromkeys(mistakes, 2) | {f"train {name} --help": 0 for name in RECIPES}
    script = f"""
import shlex, sys
from equipact.cli import run
for text, status in {expected!r}.items():
    assert run(shlex.split(text)) == status and "torch" not in sys.modules, text
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-500:]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_reading_evaluating_and_predicting_show_progress(stream, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "SECONDS_BEFORE_BAR", 0)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr(sys, "stderr", shown := stream())
    assert command(f"evaluate {FORCES} a.xyz --no-audit") == 0
    assert command(f"predict {FORCES} a.xyz --out a.csv") == 0
    for words in ("Reading frames: ", "Evaluating: ", "Predicting: "):
        assert words in shown.getvalue()


def test_sigterm_leaves_no_partial_file(monkeypatch):
    monkeypatch.setattr(Forces, "rows", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        command(f"predict {FORCES} a.xyz --out b.xyz")
    assert [path.name for path in Path().iterdir()] == ["a.xyz"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize(
    ("method", "text", "doing"),
    [
        ("rows", f"predict {FORCES} a.xyz --out b.xyz", "predicting"),
        ("measure", f"evaluate {FORCES} a.xyz", "evaluating"),
        ("build_model", f"card {FORCES}", "running this command"),
        ("_dataset", "train forces --data a.xyz --out run --steps 1", "reading the data"),
        ("measure", "train forces --data a.xyz --out run --steps 1 --features 4", "validating"),
    ],
    ids=range(5),
)
def test_running_out_of_memory_is_a_message(method, text, doing, monkeypatch, capsys):
    monkeypatch.setattr(Forces, method, lambda *_: torch.empty(2**60))
    if text.startswith("card"):
        monkeypatch.setattr("equipact.train.card.model_card", lambda _: bytearray(2**60))
    assert command(text) == 2
    assert f"error: Out of memory while {doing}" in capsys.readouterr().err
