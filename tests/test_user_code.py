import sys
from pathlib import Path

import pytest

import equipact as eq
from equipact import cli
from equipact.user_code import load_object


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def test_a_file_that_is_named_twice_runs_once(capsys):
    Path("twice.py").write_text("print('ran')\nfirst, second = 1, 2")
    assert (load_object("twice.py:first"), load_object("./twice.py:second")) == (1, 2)
    assert capsys.readouterr().out == "ran\n"


def test_files_of_one_name_stay_apart_and_hide_no_library():
    for name in "ab":
        Path(name).mkdir()
        Path(name, "json.py").write_text(f"value = {name!r}")
    assert [load_object(f"{name}/json.py:value") for name in "aba"] == list("aba")
    assert hasattr(sys.modules["json"], "dumps")


def test_a_file_that_raised_can_be_mended():
    Path("mended.py").write_text("1 / 0")
    with pytest.raises(eq.ModelError, match=r"Importing mended\.py raised ZeroDivisionError"):
        load_object("mended.py:value")
    Path("mended.py").write_text("value = 'mended'")
    assert load_object("mended.py:value") == "mended"


@pytest.mark.parametrize("name", ["torch.py:seed", "os.py:getcwd", "equipact.cli.py:main"])
def test_a_runs_encoder_cannot_call_a_library(name):
    with pytest.raises(eq.InputError, match="runs no file on its own"):
        eq.ssl.build_encoder(name)


def test_a_crash_does_not_exit_as_broken(monkeypatch, capsys):
    monkeypatch.setattr(cli, "run", lambda: {}["missing"])
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == 2
    assert "KeyError" in capsys.readouterr().err
