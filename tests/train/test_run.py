import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import equipact as eq
from equipact.errors import InputError
from equipact.train import train
from equipact.train.tensor_files import read_tensors, write_tensors

pytestmark = pytest.mark.usefixtures("toy_recipe", "no_curve")
DAMAGE = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-9],
    "one bit of a weight": lambda content: content[:-1] + bytes([content[-1] ^ 1]),
    "edited record": lambda content: content.replace(b'step\\": ', b'step\\":1', 1),
}


@pytest.fixture
def run(tmp_path, toy_recipe, no_curve):
    train("toy", tmp_path / "run", epochs=1, progress=False)
    return tmp_path / "run"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_refused_by_name_and_nothing_changes(run, damage):
    path = run / "checkpoint.safetensors"
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    before = contents(run)
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is damaged"):
        train(None, run, resume=True)
    assert contents(run) == before
    assert not eq.load(run).training


def test_damaged_weights_are_refused_and_the_remedy_works(run):
    path = run / "weights.safetensors"
    good = load_file(path)
    good = {name: value.clone() for name, value in good.items()}
    path.write_bytes(DAMAGE["one bit of a weight"](path.read_bytes()))
    with pytest.raises(InputError, match=r"weights\.safetensors is damaged.*--resume"):
        eq.load(run)
    train(None, run, resume=True)
    torch.testing.assert_close(eq.load(run).state_dict(), good, rtol=0, atol=0)


@pytest.mark.parametrize("write", [save_file, torch.save])
def test_weights_from_elsewhere_are_refused(run, write):
    write({"weight": torch.ones(2)}, run / "weights.safetensors")
    with pytest.raises(InputError, match=r"weights\.safetensors is damaged"):
        eq.load(run)


def test_the_record_is_checked(run):
    record = json.loads((run / "run.json").read_text())
    for text, message in [
        (json.dumps({**record, "format": 2}), "has format 2.*Upgrade"),
        (json.dumps({"format": 1}), r"run\.json is damaged"),
        ("{", r"run\.json is damaged"),
        ("[" * 100_000, r"run\.json is damaged"),
        ("[]", "states no format"),
    ]:
        (run / "run.json").write_text(text)
        with pytest.raises(InputError, match=message):
            eq.load(run)
    with pytest.raises(InputError, match="not a run folder"):
        eq.load(run.parent)


def test_two_files_are_enough_to_load(run, tmp_path):
    for name in ("run.json", "weights.safetensors"):
        shutil.copy(run / name, tmp_path)
    torch.testing.assert_close(eq.load(tmp_path).state_dict(), eq.load(run).state_dict())


def test_the_stored_settings_repeat_the_run(run, tmp_path):
    train(run / "config.toml", tmp_path / "again")
    torch.testing.assert_close(eq.load(tmp_path / "again").state_dict(), eq.load(run).state_dict())


def test_tensors_that_safetensors_alone_refuses_are_stored(tmp_path):
    weight = torch.randn(2, 3)
    tensors = {
        **{"a": weight, "tied": weight, "transposed": weight.T, "half": weight.bfloat16()},
        **{"count": torch.tensor(3), "none": torch.ones(0, 2), "mask": weight > 0},
    }
    write_tensors(tmp_path / "t.safetensors", tensors, {"step": 1})
    stored, record = read_tensors(tmp_path / "t.safetensors", "")
    torch.testing.assert_close(stored, tensors, rtol=0, atol=0)
    assert record == {"step": 1}
