import re
import shutil
from pathlib import Path

import pytest

from tests.train.store_runs import STORED
from tests.tutorial import follow, run_python

SMALLER = {
    "range(300)": "range(20)",
    "emt:EMT": "emt:EMT --max-samples 2",
    "--steps 1000": "--steps 25 --features 8 --layers 1 --max-order 1 --batch-size 2 "
    "--validations 1 --lr 0.03",
    "steps=50": "steps=5",
    ".run(500)": ".run(10)",
    "--steps 500 --save rollout.html": "--steps 5 --save rollout.md",
}


@pytest.mark.usefixtures("no_curve")
def test_the_tutorial_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    follow("potential", SMALLER)
    drift = re.search(r"energy drift (\S+) meV/atom", capsys.readouterr().out)
    assert abs(float(drift[1])) < 0.5
    card = Path("card.md").read_text(encoding="utf-8")
    assert "holds" in card
    assert "Ni, Cu" in card


def test_the_reference_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "forces", "runs/mine")
    shutil.copytree(STORED / "forces-many-body", "runs/other")
    forces = run_python("potentials")["out"]["forces"]
    assert forces[0, 0] == -forces[1, 0] != 0
