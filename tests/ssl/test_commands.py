import csv
import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file

import equipact as eq
from equipact.data import read_images
from equipact.ssl.evaluation import classifiers, datasets
from equipact.ssl.evaluation.results import Evaluation, Scores
from equipact.ssl.model.exports import write_export
from equipact.ssl.model.learner import TrainedEncoder
from equipact.train.recipes.star import Star
from equipact.train.settings import Request
from tests.ssl.pictures import save_folder, save_npz, striped
from tests.ssl.running import command, trained
from tests.train.store_runs import STORED

TUTORIAL = Path(__file__).parents[2] / "docs/tutorials/encoder.md"
pytestmark = pytest.mark.usefixtures("quick")
FACTORY = """
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU())
"""


def test_the_tutorial(caplog, capsys):
    save_folder(Path("photos"), 40)
    for name in ("cats", "dogs"):
        save_folder(Path("labelled", name), 8)
    blocks = re.findall(r"```(\w+)\n(.*?)```", TUTORIAL.read_text(encoding="utf-8"), re.DOTALL)
    for line in "".join(code for kind, code in blocks if kind == "sh").splitlines():
        small = line.replace("--epochs 20", "--epochs 2 --width 2 --experts 2")
        assert command(small.removeprefix("equipact ")) == 0
    exec("".join(code for kind, code in blocks if kind == "python"), names := {})
    assert names["saved"]["features"].shape == (40, 16)
    assert names["saved"]["names"][0] == "photo 0.jpg"
    np.testing.assert_allclose(names["features"], names["saved"]["features"][:2], atol=1e-5)
    assert "broken.jpg" in caplog.text
    assert "collapsed" not in caplog.text
    assert "most of which the encoder has trained on" in " ".join(capsys.readouterr().out.split())
    page = Path("report.html").read_text(encoding="utf-8")
    sections = ["Linear transfer", "Equivariance", "Experts", "Convergence", "Retrieval", "Notes"]
    assert re.findall("<h2>(.*)</h2>", page) == sections
    assert page.count("<img") == 5
    names["saved"].close()
    assert command("embed encoder.safetensors photos --out again.npy") == 0
    np.testing.assert_allclose(np.load("again.npy")[:2], names["features"], atol=1e-5)


def test_training_lowers_both_losses_and_tracks_neighbours():
    result = trained(save_npz(Path("set.npz"), 440), steps=16, batch_size=16, validations=2)
    with Path("run/metrics.csv").open() as file:
        first, last = csv.DictReader(file)
    for key in ("train_invariant", "train_equivariant", "validation_loss"):
        assert float(last[key]) < float(first[key])
    assert float(last["validation_knn"]) > 90
    assert result["test"]["knn"] > 90


def test_collapse_is_warned_of(caplog):
    np.savez("blank.npz", images=np.zeros((20, 8, 8, 3), np.uint8))
    assert "knn" not in trained("blank.npz", method="simclr")["test"]
    assert "collapsed" in caplog.text


def test_splits_share_no_image_and_few_labels_are_held_out():
    images, labels = striped(200)
    np.savez("set.npz", images=images, labels=np.where(np.arange(200) < 30, labels, -1))
    data = Star.prepare(Star.config_type.from_layers({"data": "set.npz", "samples": 100}))
    assert len({*data.train.names, *data.validation.names, *data.test.names}) == 120
    assert len(data.validation.labelled()) == len(data.test.labelled()) == 10


@pytest.mark.parametrize(
    ("preset", "expected"),
    [("stl10", ("resnet18", 96, 16, 200)), ("imagenet100", ("resnet50", 224, 8, 500))],
)
def test_the_presets_are_the_papers(preset, expected):
    config = Request.read("star", None).config(preset, {"data": "."}, None)
    assert (config.encoder, config.size, config.experts, config.epochs) == expected
    assert (config.optimizer, config.lr, config.batch_size) == ("sgd", 0.03, 256)
    assert (config.momentum, config.weight_decay, config.schedule) == (0.9, 5e-4, "cosine")


def test_sgd_does_not_inherit_adamws_weight_decay():
    config = Request.read("star", None).config(None, {"data": ".", "optimizer": "SGD"}, None)
    assert (config.lr, config.weight_decay) == (0.03, 5e-4)


def test_an_exported_resnet_loads_in_torchvision():
    images = read_images(save_npz(Path("set.npz"), 4)).batch(range(4))["image"]
    model = TrainedEncoder(eq.ssl.Learner(eq.ssl.build_encoder("ResNet18"), eq.ssl.Augment(16)))
    model(images)  # Moves the running statistics.
    write_export(Path("encoder.pt"), model, "resnet18", None)
    plain = torchvision.models.resnet18()
    plain.fc = torch.nn.Identity()
    plain.load_state_dict(state := torch.load("encoder.pt"))
    normalise = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    expected = plain.eval()(normalise(images)).detach()
    torch.testing.assert_close(model.eval()(images), expected)
    save_file(state | {"fc.weight": torch.ones(1)}, "theirs.safetensors")
    assert command("embed resnet18 set.npz --weights theirs.safetensors --size 16 --out f.npy") == 0
    np.testing.assert_allclose(np.load("f.npy"), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "width"), [("timm:test_resnet", None), ("group:C(4)", 2)])
def test_timm_and_group_encoders_learn(name, width):
    learner = eq.ssl.Learner(eq.ssl.build_encoder(name, width=width), eq.ssl.Augment(16), experts=2)
    images = torch.rand(4, 3, 16, 16)
    learner(images)["loss"].backward()
    assert all(weight.grad is not None for weight in learner.parameters())
    turned = learner.features(images.rot90(1, (2, 3)))
    assert torch.allclose(turned, learner.features(images), atol=1e-3) == name.startswith("group")


def test_a_run_runs_no_file_until_the_user_names_it(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("my_encoder.py").write_text(FACTORY + "open('ran', 'w').close()")
    trained(save_npz(Path("set.npz"), 12), encoder="my_encoder.py:build", width=None)
    del sys.modules["_user_my_encoder"]
    Path("ran").unlink()
    assert command("embed run set.npz --out f.csv") == 2
    assert "--encoder my_encoder.py:build" in capsys.readouterr().err
    assert not Path("ran").exists()
    assert command("embed run set.npz --out f.csv --encoder my_encoder.py:build") == 0
    del sys.modules["_user_my_encoder"]
    with Path("f.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert (len(rows), len(rows[0]), rows[1]["name"], rows[1]["class"]) == (12, 8, "images[1]", "1")


def test_transfer_few_shot_and_a_suite_with_missing_sets(monkeypatch, capsys):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(torchvision.datasets, "CIFAR10", offline)
    monkeypatch.setattr(datasets, "TRANSFER_SUITE", ("cifar10", "mit67", "cars"))
    Path("suite").mkdir()
    save_npz(Path("suite/cars.npz"), 30)
    save_npz(Path("suite/cub200.npz"), 105, classes=5)
    save_npz(Path("own_train.npz"), 30)
    images, labels = striped(10, seed=1)
    np.savez("own_test.npz", images=images, labels=1 - labels)
    flags = "--size 16 --suite suite --transfer own_train.npz,own_test.npz --json"
    assert command(f"evaluate small {flags}") == 0
    result = json.loads(capsys.readouterr().out)
    scores = result["encoders"]["small"]
    assert {k: v["percent"] for k, v in scores["transfer"].items()} == {"own": 0, "cars": 100}
    assert scores["few_shot"]["cub200"]["5"]["percent"] > 60  # Chance is 20.
    missing = [note.split(": ")[1] for note in result["notes"]]
    assert missing == ["cifar10", "mit67", "fc100", "plant-disease"]


def test_mean_rank_shares_ties():
    percents = {"a": (90, 50), "b": (80, 50), "c": (70, 99)}
    encoders = {
        name: Scores(1, {str(k): classifiers.Accuracy(p, 0) for k, p in enumerate(values)})
        for name, values in percents.items()
    }
    assert Evaluation(encoders, 8, 0, 0).mean_ranks == {"a": 1.75, "b": 2.25, "c": 2}


def test_retrieval_finds_a_copy_first():
    np.savez("twice.npz", images=np.concatenate([striped(10)[0]] * 2))
    learner = eq.ssl.Learner(eq.ssl.SmallEncoder(4), eq.ssl.Augment(16), "star-ss")
    scores = eq.ssl.evaluate(learner, read_images("twice.npz")).encoders["encoder"]
    assert learner.training
    assert list(scores.retrieval) == ["encoder", "expert 1", "expert 2", "expert 3"]
    assert scores.specialisation.routing == [[1, 1, 0], [0, 1, 1]]
    for query, nearest, *_ in scores.retrieval["encoder"]:
        assert abs(int(query[7:-1]) - int(nearest[7:-1])) == 10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train star --data few.npz --out new", "at least 8"),
        ("train star --data set.npz --out new --encoder resnet81", "Did you mean 'resnet18'"),
        ("train star --data set.npz --out new --encoder resnet18 --width 8", "take a width"),
        ("train star --data set.npz --out new --batch-size 1", "batch_size"),
        ("embed small set.npz --out set.npz --overwrite", "would replace the input"),
        ("embed small set.npz --out few.npz", "--overwrite"),
        ("embed small set.npz --out f.txt", r"\.npz, \.npy, \.csv"),
        ("embed nowhere set.npz --out f.npz", "not a run folder"),
        ("evaluate small", "nothing to evaluate"),
        ("evaluate small --transfer few.npz", "2 classes of 6"),
        ("evaluate small --transfer set.npz,set.npz", "twice"),
        ("evaluate small --few-shot set.npz", "set: 1-shot episodes need 5 classes"),
        ("evaluate small --detection .", "no Annotations"),
        ("evaluate small set.npz --seed=-1", "seed must be from 0"),
    ],
)
def test_mistakes_are_explained_and_write_nothing(text, message, capsys):
    save_npz(Path("set.npz"), 20)
    save_npz(Path("few.npz"), 5)
    assert command(text) == 2
    assert re.search(message, capsys.readouterr().err)
    assert sorted(path.name for path in Path().iterdir()) == ["few.npz", "set.npz"]


def test_a_flag_is_applied_or_refused(capsys):
    np.savez("set.npz", images=striped(50)[0], split=np.repeat([0, 1, 2], [14, 16, 20]))
    trained("set.npz")
    for flag, count in {"": 50, "--split validation": 16, "--split test": 20}.items():
        assert command(f"evaluate run --no-untrained --json {flag}") == 0
        assert json.loads(capsys.readouterr().out)["images"] == count
    classifier = shlex.quote(str(STORED / "classify"))
    for text, flag in [
        ("evaluate run --data set.npz", "--split test"),
        (f"evaluate {classifier} --data set.npz", "--split validation"),
        ("evaluate small --transfer set.npz", "--split test"),
        ("evaluate run", "--encoder resnet50"),
        ("embed run set.npz --out f.npy", "--encoder resnet50"),
        ("export run --out e.pt", "--encoder resnet50"),
        (f"export {classifier} --out e.pt2", "--encoder net.py:build"),
    ]:
        assert command(f"{text} {flag}") == 2
        assert capsys.readouterr().err.startswith(f"error: {flag.split()[0]} ")
