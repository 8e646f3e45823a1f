"""Views and runs for images with no "up", and with any number of bands."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import equipact as eq
from equipact.errors import InputError
from equipact.train.configs.images import StarConfig
from equipact.train.recipes.star import Star
from tests.ssl.running import command, trained


def test_turns_and_vertical_flips_are_recorded_after_the_usual_parameters():
    usual, augment = eq.ssl.Augment(8), eq.ssl.Augment(8, vertical_flip=0.5, turn=1)
    assert augment.names == (*usual.names, "vertical_flip", "turn_cos", "turn_sin")
    images = torch.rand(64, 3, 12, 10)
    views, parameters = augment(images)
    assert len(parameters[:, 11:].unique(dim=0)) == 8
    quarters = {(1, 0): 0, (0, 1): 1, (-1, 0): 2, (0, -1): 3}
    upright = usual.replay(images, parameters[:, :11])
    for view, plain, (flip, *turn) in zip(views, upright, parameters[:, 11:].tolist(), strict=True):
        expected = np.rot90(plain.flip(1) if flip else plain, quarters[tuple(turn)], (1, 2))
        np.testing.assert_allclose(view, expected, atol=1e-5)


def test_bands_are_not_clipped():
    images = torch.full((4, 5, 8, 8), -300.0)
    views, parameters = eq.ssl.Augment(8)(images)
    torch.testing.assert_close(views, images * parameters[:, 5, None, None, None])


@pytest.mark.usefixtures("quick")
def test_bands_train_embed_export_and_evaluate():
    bands = np.random.default_rng(0).normal(500, 90, (60, 6, 12, 12)).astype(np.float32)
    np.savez("tiles.npz", images=bands, labels=np.arange(60) % 2)
    trained("tiles.npz", preset="overhead")
    assert eq.load("run").learner.predictor.psi.in_features == 13
    assert command("export run --out encoder.safetensors") == 0
    expected = eq.load("run")(torch.from_numpy(bands)).detach()
    for encoder in ("run", "encoder.safetensors"):
        assert command(f"embed {encoder} tiles.npz --out features.npy --overwrite") == 0
        np.testing.assert_allclose(np.load("features.npy"), expected, atol=1e-4)
    assert command("evaluate run --no-untrained --save report.json") == 0
    scores = json.loads(Path("report.json").read_text())["encoders"]["run"]
    assert "turn_sin" in scores["equivariance"]["p_by_parameter"]


def test_bands_learn_no_hue(tmp_path, caplog):
    np.savez(data := tmp_path / "a.npz", images=np.random.default_rng(0).normal(size=(12, 5, 8, 8)))
    config = StarConfig(data=data, strengths=(0.4, 0.4, 0.4, 0.1), width=2)
    augment = Star(config, Star.prepare(config).metadata).build_model().learner.augment
    drawn = dict(zip(augment.names, augment.sample(50, 8, 8).T, strict=True))
    assert drawn["hue"].abs().max() == 0 < drawn["saturation"].std()
    assert "Bands have no hue" in caplog.text
    with pytest.raises(InputError, match="give four"):
        StarConfig.from_layers({"data": data, "strengths": [0.4]})
