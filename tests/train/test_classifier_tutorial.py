from pathlib import Path

import pytest

from tests.tutorial import follow

SMALLER = {
    "range(100)": "range(4)",
    "100, 200": "4, 8",
    "--width 8 --epochs 15": "--width 2 --epochs 1",
}


@pytest.mark.usefixtures("no_curve")
def test_the_tutorial_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    follow("classifier", SMALLER)
    printed = capsys.readouterr().out
    assert "D(4): holds" in printed
    assert "3 x 24 x 24 images in [0, 1], and gives the logits of 3 classes" in printed
    assert len(Path("discs.csv").read_text().splitlines()) == 5
