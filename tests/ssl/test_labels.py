"""Which labelled images the probes learn from and are scored on."""

import json

import numpy as np
import pytest

from tests.ssl.pictures import striped
from tests.ssl.running import command, trained

pytestmark = pytest.mark.usefixtures("quick")


@pytest.mark.parametrize("held_out", ["val", "test"])
@pytest.mark.parametrize("names", [["Bird", "cat"], ["images", "images"]])
def test_a_class_that_training_lacks_is_refused(held_out, names, capsys):
    images, labels = striped(48)
    others = {f"x_{held_out}": images[24:], f"y_{held_out}": np.take(names, labels[24:])}
    np.savez("a.npz", x_train=images[:24], y_train=np.take(["bird", "cat"], labels[:24]), **others)
    assert command("evaluate small --size 16 --transfer a.npz") == 2
    assert f"has the class {names[0]!r}" in capsys.readouterr().err
    result = trained("a.npz")
    assert ("knn" in result["test"] | result["validation"]) == (names[0] == "Bird")
    assert command("evaluate run --no-untrained --json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["encoders"]["run"]["transfer"] == {}
    assert f"has the class {names[0]!r}" in report["notes"][-1]


@pytest.mark.parametrize("count", [20, 34])
def test_a_few_labels_give_the_runs_own_probe(count, capsys):
    images, labels = striped(300)
    images = (images // 16 + 200 * labels[:, None, None, None]).astype(np.uint8)
    np.savez("a.npz", images=images, labels=np.where(np.arange(300) < count, labels, -1))
    trained("a.npz", width=4)
    assert command("evaluate run --no-untrained --json") == 0
    report = json.loads(capsys.readouterr().out)
    # One class is dark and one bright, which any features tell apart.
    assert report["encoders"]["run"]["transfer"]["own labels"]["percent"] == 100
