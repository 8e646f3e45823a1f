import csv
import math

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

import equipact as eq
from equipact.errors import InputError
from equipact.train import evaluate, open_run, predict, train
from equipact.train.configs.images import ClassifyConfig, RotatedDigitsConfig
from equipact.train.recipes.classifier import scores
from equipact.train.recipes.classify import Classify
from equipact.train.recipes.image_augmentation import _resampled, rotated
from equipact.train.recipes.rotated_digits import RotatedDigits
from tests.train.store_runs import STORED

pytestmark = pytest.mark.usefixtures("no_curve")
QUICK = {"audit": False, "progress": False, "validations": 1}


def drawing(kind, rng):
    """A bar or a block, anywhere, in either orientation."""
    pixels = rng.integers(0, 60, (12, 12), dtype=np.uint8)
    (top, left), (height, width) = rng.integers(1, 4, 2), (1, 8) if kind == "bar" else (4, 4)
    pixels[top : top + height, left : left + width] = 255
    return np.rot90(pixels, rng.integers(4))


def write_folder(root, count=12):
    rng = np.random.default_rng(0)
    for kind in ("bar", "=block"):
        (root / kind).mkdir(parents=True)
        for number in range(count):
            picture = Image.fromarray(drawing(kind, rng)).convert(["L", "RGB", "RGBA"][number % 3])
            picture.save(root / kind / f"{number}.PNG")
    return root


@pytest.fixture
def digits(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 28, 28), dtype=np.uint8)
    labels = np.arange(20) % 10
    arrays = {"x_train": pixels, "y_train": labels, "x_test": pixels[:6], "y_test": labels[:6]}
    np.savez(tmp_path / "digits.npz", **arrays)
    return tmp_path / "digits.npz"


def test_classify_learns_evaluates_and_predicts(tmp_path):
    data, run = write_folder(tmp_path / "my photos"), tmp_path / "run"
    metrics = train("classify", run, data=data, width=8, steps=40, lr=0.03, batch_size=8, **QUICK)
    assert metrics["test"]["error"] == metrics["test"]["changed"] == 0
    assert metrics["test"]["defect"] < 1e-5
    assert str(eq.load(run).contract.group) == "D(4)"
    assert open_run(run).metadata == {"classes": ["=block", "bar"], "shape": [3, 12, 12]}

    # One class alone, larger, and under the wrong name: labels must follow the names.
    (tmp_path / "other/bar").mkdir(parents=True)
    Image.open(data / "=block/0.PNG").resize((24, 24), 0).save(tmp_path / "other/bar/a.bmp")
    assert evaluate(run, tmp_path / "other", audit=False)["test"]["error"] == 1

    assert predict(run, data, tmp_path / "out.csv") == 24
    with (tmp_path / "out.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["class"] for row in rows] == [row["image"].split("/")[0] for row in rows]
    assert rows[0]["class"] == "'=block"
    assert float(rows[0]["p_bar"]) + float(rows[0]["confidence"]) == pytest.approx(1)


def test_every_class_is_in_every_split_and_no_image_in_two(tmp_path, caplog):
    root = write_folder(tmp_path, 4)
    Image.new("L", (12, 12)).save(root / "stray.png")
    data = Classify.prepare(ClassifyConfig(data=root))
    parts = (data.train, data.validation, data.test)
    assert [np.bincount(part.labels).tolist() for part in parts] == [[2, 2], [1, 1], [1, 1]]
    assert len({name for part in parts for name in part.names}) == 8
    assert "stray.png" in caplog.text


def test_folders_that_cannot_be_classified(tmp_path):
    root = write_folder(tmp_path / "set/train", 2)
    (tmp_path / "set/test/Bar").mkdir(parents=True)
    Image.new("L", (12, 12)).save(tmp_path / "set/test/Bar/a.png")
    for data, message in [
        (root / "bar", "no labelled images"),
        (tmp_path / "set/test", "one class"),
        (root.parent, "class 'Bar'.*Did you mean 'bar'"),
        (None, "--data is required"),
    ]:
        with pytest.raises(InputError, match=message):
            Classify.prepare(ClassifyConfig(data=data))
    with pytest.raises(InputError, match="z2cnn has no group"):
        train("classify", tmp_path / "run", data=root, model="z2cnn", group="C(4)")
    with pytest.raises(InputError, match="Use larger images"):
        train("classify", tmp_path / "run", data=root, model="p4cnn", **QUICK)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("model", "invariant"), [("strided", True), ("z2cnn", False)])
def test_rotated_digits_reports_the_defect(tmp_path, digits, model, invariant):
    settings = {"model": model, "width": 2, "steps": 2, "rotate": True, "flip": True}
    test = train("rotated-digits", tmp_path / "run", data=digits, **settings, **QUICK)["test"]
    assert (test["defect"] < 1e-5) == invariant
    assert {"error", "nll", "ece", "defect", "changed", "recall/3"} <= set(test)


def test_the_digits_depend_on_neither_the_seed_nor_their_number(digits):
    full = RotatedDigits.prepare(RotatedDigitsConfig(data=digits))
    part = RotatedDigits.prepare(
        RotatedDigitsConfig(data=digits, seed=1, samples=8, validation_samples=3)
    )
    assert [len(split) for split in (full.train, part.train, part.validation)] == [20, 8, 3]
    first = np.arange(5)
    torch.testing.assert_close(part.train.batch(first), full.train.batch(first))
    assert not torch.allclose(full.test.batch(first)["image"], full.train.batch(first)["image"])


def test_turning_and_shifting_agree_with_scipy():
    x = torch.rand(1, 1, 9, 14, dtype=torch.float64)
    expected = ndimage.rotate(x[0, 0], -30, reshape=False, order=1, mode="grid-constant")
    np.testing.assert_allclose(rotated(x, torch.tensor([math.pi / 6]))[0, 0], expected, atol=1e-5)
    shifted = _resampled(x, torch.eye(2)[None], torch.tensor([[2, 1]]), "bilinear", "zeros")
    np.testing.assert_allclose(shifted[0, 0], ndimage.shift(x[0, 0], (1, 2), order=0), atol=1e-5)


def test_scores_on_a_worked_example():
    probabilities = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7], [0.3, 0.7]])
    assert scores(probabilities.log(), torch.tensor([0, 1, 1, 1])) == pytest.approx(
        {"error": 0.25, "nll": -math.log(0.9 * 0.1 * 0.7 * 0.7) / 4, "ece": (0.4 + 0.3) / 2}
    )


@pytest.mark.usefixtures("no_curve")
@pytest.mark.parametrize("ema", [0, 0.9])
def test_a_short_run_saves_the_batch_norm_statistics_of_its_last_weights(tmp_path, ema):
    rng = np.random.default_rng(0)
    labels = np.arange(32) % 2
    images = 0.5 * rng.random((32, 8, 8)) + 0.4 * labels[:, None, None]
    np.savez(tmp_path / "a.npz", images=images, labels=labels)
    settings = {"steps": 6, "lr": 0.1, "shift": 0, "width": 2, "ema": ema, "audit": False}
    shares = {"validation_share": 0, "test_share": 0}
    train("classify", tmp_path / "run", data=tmp_path / "a.npz", **settings, **shares)
    model, batch = open_run(tmp_path / "run").load_model(), torch.tensor(images[:, None]).float()
    # One batch holds all the images, so in training mode the model uses their true statistics.
    torch.testing.assert_close(model(batch), model.train()(batch), atol=0.02, rtol=0.02)


def test_new_defaults_reach_neither_earlier_runs_nor_other_networks(tmp_path, digits):
    assert open_run(STORED / "rotated-digits").config.distort == 0
    train("rotated-digits", tmp_path / "run", data=digits, model="z2cnn", steps=1, **QUICK)
    config = open_run(tmp_path / "run").config
    assert (config.rotate, config.shift, config.distort, config.optimizer) == (False, 0, 0, "adamw")
