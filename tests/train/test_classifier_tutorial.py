import re
import shlex
from pathlib import Path

import pytest

from equipact.cli import run

DOCS = Path(__file__).parents[2] / "docs"
SMALLER = {
    "range(100)": "range(4)",
    "100, 200": "4, 8",
    "--width 8 --epochs 15": "--width 2 --epochs 1",
}


@pytest.mark.usefixtures("no_curve")
def test_the_tutorial_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = (DOCS / "tutorials/classifier.md").read_text()
    for full, small in SMALLER.items():
        assert full in text
        text = text.replace(full, small)
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, {})
        else:
            assert run(shlex.split(code)[1:]) == 0
    printed = capsys.readouterr().out
    assert "D(4): holds" in printed
    assert "'classes': ['disc', 'square', 'triangle']" in printed
    assert len(Path("discs.csv").read_text().splitlines()) == 5
