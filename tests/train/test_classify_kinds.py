"""`classify` on bands and volumes, from a pretrained backbone, and its results by class."""

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file

import equipact as eq
from equipact.errors import InputError
from equipact.ssl.model.backbones import load_backbone
from equipact.train import evaluate, open_run, train
from equipact.train.card import describe_result
from equipact.train.configs.images import ClassifyConfig
from equipact.train.export import export_run
from equipact.train.metrics import by_class, confusion_matrix
from equipact.train.recipes.classify import Classify
from equipact.train.recipes.image_augmentation import augmented

pytestmark = pytest.mark.usefixtures("no_curve")
QUICK = {"audit": False, "progress": False, "validations": 1, "batch_size": 8}


def saved(path, shape, count=24):
    """The classes differ only in the last channel, by far less than the others' size."""
    labels = np.arange(count) % 2
    values = np.random.default_rng(0).normal(2000, 300, (count, *shape)).astype(np.float32)
    values[:, -1] = 1e-3 * (labels + values[:, -1].T / 2000).T
    np.savez(path, images=values, labels=labels)
    return path


def test_bands_are_scaled_by_their_own_statistics(tmp_path, caplog):
    data, run = saved(tmp_path / "set.npz", (5, 8, 8)), tmp_path / "run"
    assert train("classify", run, data=data, width=4, steps=20, **QUICK)["test"]["error"] == 0
    means = open_run(run).metadata["channels"]["mean"]
    assert means == pytest.approx([2000] * 4 + [1.5e-3], rel=0.05)

    with np.load(data) as arrays:
        np.savez(tmp_path / "other.npz", images=arrays["images"] / 1e4, labels=arrays["labels"])
    evaluate(run, tmp_path / "other.npz", audit=False)
    assert "on another scale" in caplog.text


def test_volumes_get_the_cubes_group(tmp_path, caplog):
    data, run = saved(tmp_path / "set.npz", (2, 5, 5, 5), 12), tmp_path / "run"
    assert train("classify", run, data=data, width=2, steps=1, **QUICK)["test"]["defect"] < 1e-5
    assert str(eq.load(run).contract.group) == "Cube(48)"
    assert "taken to be cubes" in caplog.text


def test_a_flat_volume_is_kept_whole(tmp_path, caplog):
    values = np.zeros((12, 1, 6, 36, 36), np.float32)
    values[..., :6, :6] = 1
    np.savez(data := tmp_path / "set.npz", images=values, labels=np.arange(12) % 2)

    def first(**settings):
        return Classify.prepare(ClassifyConfig(data=data, **settings)).train.batch([0])["image"]

    whole = first(size=18)
    assert whole.shape == (1, 1, 3, 18, 18)
    assert whole.mean() == pytest.approx(values.mean(), rel=0.05)
    assert "cropped" not in caplog.text
    assert first().shape == (1, 1, 5, 32, 32) and first().max() == 1


@pytest.mark.parametrize("freeze", [False, True])
def test_a_backbone_is_loaded_and_averaged(tmp_path, freeze):
    source = timm.create_model("test_resnet", in_chans=5).state_dict()
    save_file(source, weights := tmp_path / "weights.safetensors")
    settings = {"backbone": "timm:test_resnet", "weights": weights, "freeze": freeze, "steps": 2}
    data = saved(tmp_path / "set.npz", (5, 8, 8), 12)
    train("classify", tmp_path / "run", data=data, group="C(4)", **settings, **QUICK)
    weights.unlink()
    model, x = eq.load(tmp_path / "run"), torch.randn(2, 5, 8, 8)
    kept = model.model.encoder.backbone.state_dict()
    assert all(torch.equal(value, source[key]) for key, value in kept.items()) == freeze
    torch.testing.assert_close(kept["conv1.0.weight"], source["conv1.0.weight"], atol=0.01, rtol=0)
    poses = [model.model(x.rot90(k, (2, 3))) for k in range(4)]
    torch.testing.assert_close(model(x), sum(poses) / 4, rtol=1e-4, atol=1e-4)
    if freeze:
        export_run(open_run(tmp_path / "run"), tmp_path / "model.pt2", None)
        exported, x = torch.export.load(tmp_path / "model.pt2").module(), torch.randn(3, 5, 8, 8)
        torch.testing.assert_close(exported(x), model(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("channels", [1, 5])
def test_colour_weights_serve_other_channels(tmp_path, channels):
    source = timm.create_model("test_resnet").state_dict()
    save_file(source, weights := tmp_path / "weights.safetensors")
    backbone = timm.create_model("test_resnet", in_chans=channels, num_classes=0)
    load_backbone(backbone, weights, "timm:test_resnet")
    expected = timm.models.adapt_input_conv(channels, source["conv1.0.weight"])
    torch.testing.assert_close(backbone.state_dict()["conv1.0.weight"], expected)


def test_an_unknown_backbone_is_told_the_known_ones():
    with pytest.raises(InputError, match="101 or 152, or else timm:NAME"):
        ClassifyConfig.from_layers({"backbone": "resnet26"})


def test_a_class_that_is_never_predicted_is_named(tmp_path):
    counts = confusion_matrix(torch.tensor([0, 0, 0, 1, 2]), torch.tensor([0, 0, 2, 0, 2]), 3)
    test = by_class(["cat", "dog/wolf", "eel"], counts, "images")
    assert (test["recall/cat"], test["precision/eel"]) == (2 / 3, 1 / 2)
    metrics = {"recipe": "classify", "test": test, "validation": {}, "units": {}, "audit": None}
    metrics |= {"steps": 1, "epochs": 1, "best_step": 1, "seconds": 1, "finished": True}
    assert "Never predicted: dog/wolf." in str(describe_result(tmp_path, metrics).blocks)


def test_distortion_is_bounded():
    images = torch.zeros(200, 1, 21, 21)
    images[..., 9:12, 16:19] = 1  # 7 pixels right of the centre
    moved = augmented(images, ClassifyConfig(distort=0.1, shift=0))[:, 0]
    offsets = torch.arange(21.0) - 10
    x, y = ((moved.sum(axis) @ offsets) / moved.sum((1, 2)) for axis in (1, 2))
    assert 0.5 < (x - 7).abs().max() < 1
    assert 0.5 < y.abs().max() < 1
