from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import equipact as eq
from equipact.errors import InputError
from equipact.train import evaluate, open_run, predict, train
from equipact.train.configs.images import SegmentConfig
from equipact.train.recipes.segment import Segment
from equipact.train.recipes.segment_predict import write_masks
from equipact.train.recipes.spacing import choose_group
from tests.tutorial import follow

pytestmark = pytest.mark.usefixtures("no_curve")
QUICK = {"width": 8, "depth": 1, "audit": False, "progress": False, "validations": 1}


@pytest.fixture
def no_picture(monkeypatch):
    monkeypatch.setattr(Segment, "picture", lambda *_: None)


def write_squares(root, count=8):
    """Red and green squares, labelled 3 and 7, in images of many sizes. The top row is 255."""
    rng = np.random.default_rng(0)
    for kind in ("images", "masks"):
        (root / kind).mkdir(parents=True)
    for number in range(count):
        mask = np.zeros((12 + number, 21 - number), np.uint8)
        for label in (3, 7):
            top, left = rng.integers(1, 8, 2)
            mask[top : top + 5, left : left + 5] = label
        pixels = 150 * np.dstack([mask == 3, mask == 7, mask == 9])
        pixels += rng.integers(0, 90, pixels.shape)
        mask[0] = 255
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"images/{number}.png")
        Image.fromarray(mask).save(root / f"masks/{number}.png")
    return root


@pytest.mark.usefixtures("no_picture")
def test_it_learns_and_its_scores_are_those_of_its_masks(tmp_path):
    data, run = write_squares(tmp_path / "data"), tmp_path / "run"
    names = {"classes": "ground,red,green", "ignore": 255}
    train("segment", run, data=data, steps=40, patch=12, tile=12, **names, **QUICK)
    scores = evaluate(run, data, audit=False)["test"]
    assert scores["dice"] > 0.8

    assert predict(run, data, tmp_path / "out") == 8
    true, found = (
        np.concatenate([np.array(Image.open(folder / f"{n}.png"))[1:].ravel() for n in range(8)])
        for folder in (data / "masks", tmp_path / "out/images")
    )
    assert scores["error"] == pytest.approx((true != found).mean())
    for name, label in {"ground": 0, "red": 3, "green": 7}.items():
        a, b = true == label, found == label
        assert scores[f"dice/{name}"] == pytest.approx(2 * (a & b).sum() / (a.sum() + b.sum()))
        assert scores[f"iou/{name}"] == pytest.approx((a & b).sum() / (a | b).sum())

    Image.open(data / "images/1.png").rotate(90, expand=True).save(tmp_path / "turned.png")
    predict(run, tmp_path / "turned.png", tmp_path / "turned.npy")
    upright = Image.open(tmp_path / "out/images/1.png")
    np.testing.assert_array_equal(np.load(tmp_path / "turned.npy"), np.rot90(upright))

    for out, words in [(tmp_path / "out", "--overwrite"), (data / "new", "taken for images")]:
        with pytest.raises(InputError, match=words):
            predict(run, data, out)


def test_a_colour_array_is_not_a_stack_of_grey_images(tmp_path):
    channels = {"mean": [0.5], "deviation": [0.3], "low": [0], "high": [1]}
    facts = {"shape": [1, 8, 8], "channels": channels, "labels": [0, 1]}
    pixels = np.random.default_rng(0).random((6, 7, 3))

    def mask_of(array):
        np.save(file := tmp_path / "a.npy", array)
        write_masks(lambda x: (x[0] > 0.5).long(), facts, file, tmp_path / "mask.npy", True)
        return np.load(tmp_path / "mask.npy")

    np.testing.assert_array_equal(mask_of(pixels.T), pixels.T > 0.5)
    np.testing.assert_array_equal(mask_of(pixels[..., [0, 0, 0]]), pixels[..., 0] > 0.5)
    with pytest.raises(InputError, match=r"3 channel.* of 6 x 7, where an image with 1"):
        mask_of(pixels)


def test_other_data_to_test_on(tmp_path):
    write_squares(tmp_path / "data/train", 3)
    for split, level in {"data/val": 1, "other": 2}.items():
        for file in write_squares(tmp_path / split, 2).glob("images/*"):
            Image.fromarray(np.array(Image.open(file)) + level).save(file)

    def prepared(test):
        return Segment.prepare(SegmentConfig(data=tmp_path / "data", test=tmp_path / test))

    data = prepared("other")
    assert [Path(case.mask.place).parts[-3] for case in data.test.cases] == ["other"] * 2
    for used in ("data/train", "data/val"):
        with pytest.raises(InputError, match="not held out"):
            prepared(used)


def test_ignored_pixels_have_no_gradient():
    recipe = Segment(SegmentConfig(data=Path()), {})
    logits, mask = torch.randn(2, 3, 4, 4, requires_grad=True), torch.randint(3, (2, 4, 4))
    mask[:, 0] = -100
    loss = recipe.loss(torch.nn.Identity(), {"image": logits, "mask": mask})
    loss.backward()
    assert logits.grad[:, :, 0].abs().max() == 0 < logits.grad[:, :, 1:].abs().min()
    assert 0 < loss - F.cross_entropy(logits, mask) < 1


def test_augmentation_moves_masks_with_their_images():
    recipe = Segment(SegmentConfig(data=Path(), augment="Cube(48)"), {})
    mask = torch.arange(27).view(3, 3, 3).expand(600, -1, -1, -1)
    images, masks = recipe._augmented({"image": mask[:, None].float(), "mask": mask})
    assert torch.equal(images[:, 0], masks.float())
    assert len(masks.unique(dim=0)) == 48


@pytest.mark.usefixtures("no_picture")
def test_thick_slices_keep_a_subgroup_and_masks_keep_their_header(tmp_path, caplog):
    affine, rng = np.diag([-0.5, 0.5, 2, 1]), np.random.default_rng(0)
    for kind in ("imagesTr", "labelsTr"):
        (tmp_path / "data" / kind).mkdir(parents=True)
    for number in range(4):
        scan = rng.integers(-1000, 1000, (7, 8, 5), dtype=np.int16)
        for kind, values in {"imagesTr": scan, "labelsTr": np.uint8(scan > 0)}.items():
            file = tmp_path / f"data/{kind}/case_{number}.nii.gz"
            nibabel.save(nibabel.Nifti1Image(values, affine), file)
    run = tmp_path / "run"
    train("segment", run, data=tmp_path / "data", steps=30, batch_size=2, **QUICK)
    assert "2 x 0.5 x 0.5 (z, y, x)" in caplog.text
    assert "D(4, axis=z) with the reversal of z: 16 of the 48" in caplog.text
    assert len(eq.load(run).contract.group.elements()) == 16
    assert open_run(run).metadata["channels"]["deviation"][0] == pytest.approx(577, rel=0.1)

    predict(run, tmp_path / "data/imagesTr/case_3.nii.gz", tmp_path / "mask.nii.gz")
    mask = nibabel.load(tmp_path / "mask.nii.gz")
    np.testing.assert_array_equal(mask.affine, affine)
    assert (mask.get_fdata() == (scan > 0)).mean() > 0.8

    assert "far from that of training" not in caplog.text
    nibabel.save(nibabel.Nifti1Image(scan, np.eye(4)), tmp_path / "other.nii")
    predict(run, tmp_path / "other.nii", tmp_path / "other_mask.nii")
    assert "far from that of training, 2 x 0.5 x 0.5" in caplog.text


@pytest.mark.parametrize(
    ("spacing", "order"),
    [((1, 1, 1), 48), ((1, 1, 3), 16), ((1, 3, 1), 16), ((1, 2, 3), 8), ((2, 2), 8), ((1, 2), 4)],
)
def test_the_group_is_all_that_keeps_the_spacing(spacing, order):
    elements = choose_group(None, len(spacing), spacing, []).elements()
    assert len(elements) == order
    for g in elements:
        np.testing.assert_allclose(abs(np.asarray(g.matrix)) @ spacing[::-1], spacing[::-1])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"classes": "a,b"}, "gives 2 name.*4 labels"),
        ({"ignore": "0,3,7"}, "Two are needed"),
        ({"ignore": "edge"}, "numbers or colours"),
        ({"group": "Cube(48)"}, "Cube"),
        ({"augment": "C(8)"}, "flips and quarter turns"),
        ({"spacing": (1, 1, 1)}, "needs 2 numbers"),
    ],
)
def test_refusals(tmp_path, settings, words):
    data = write_squares(tmp_path / "data", 3)
    with pytest.raises(eq.errors.EquipactError, match=words):
        train("segment", tmp_path / "run", data=data, **settings, **QUICK)
    assert not (tmp_path / "run").exists()


def write_smears(root):
    """Three tiny images in BCCD's layout."""
    for folder in ("ImageSets/Main", "JPEGImages", "Annotations"):
        (root / folder).mkdir(parents=True)
    corners = "<xmin>{0}</xmin><ymin>{0}</ymin><xmax>{1}</xmax><ymax>{1}</ymax>"
    cells = "".join(
        f"<object><name>{kind}</name><bndbox>{corners.format(at, at + 14)}</bndbox></object>"
        for kind, at in {"RBC": 0, "WBC": 15, "Platelets": 30}.items()
    )
    for seed, name in enumerate(("train", "val", "test")):
        (root / f"ImageSets/Main/{name}.txt").write_text(name)
        (root / f"Annotations/{name}.xml").write_text(f"<annotation>{cells}</annotation>")
        pixels = np.random.default_rng(seed).integers(0, 256, (48, 64, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(root / f"JPEGImages/{name}.jpg")


def test_the_tutorial_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_smears(Path("BCCD_Dataset/BCCD"))
    tiny = "--steps 1 --width 2 --depth 1 --batch-size 2"
    smaller = {"--steps 300": tiny, "--steps 200": f"{tiny} --patch 4 --no-audit"}
    smaller |= {"range(60)": "range(3)", "120 160": "12 16", '"), 96)': '"), 10)'}
    follow("masks", smaller | {"(32, 32, 32)": "(9, 9, 9)", "(4, 28, 3)": "(0, 9, 3)"})
    printed = capsys.readouterr().out
    assert "D(4): holds" in printed
    assert "3 x 12 x 16 images as Equipact reads them, and gives the logits of 4" in printed
    assert np.shape(Image.open("predicted/test.png")) == (12, 16)
    assert np.shape(Image.open("runs/shapes3d/examples.png"))[1] > 400
    assert str(eq.load("runs/shapes3d").contract.group) == "Cube(48)"
