import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import equipact as eq
from equipact.ssl import build_encoder
from equipact.ssl.evaluation import detection
from equipact.ssl.evaluation.feature_maps import feature_map, find_stage
from equipact.ssl.evaluation.voc import Box, Scene, Scenes, read_voc

COLOURS = {"red": (255, 0, 0), "blue cell": (0, 0, 255)}


def annotation(objects, size=(96, 64)):
    boxes = "".join(
        f"<object><name> {name} </name><difficult>{int(hard)}</difficult><bndbox><xmin>{a}</xmin>"
        f"<ymin>{b}</ymin><xmax>{c}</xmax><ymax>{d}</ymax></bndbox></object>\r\n"
        for name, (a, b, c, d), hard in objects
    )
    sides = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"\ufeff<annotation>{sides}{boxes}</annotation>"


@pytest.fixture
def voc(tmp_path):
    """Twenty scenes with one square each, and lists as Notepad saves them."""
    root, rng = tmp_path / "VOCdevkit" / "my set", np.random.default_rng(0)
    for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (root / folder).mkdir(parents=True)
    for number in range(20):
        name, left, top = list(COLOURS)[number % 2], rng.integers(60), rng.integers(30)
        pixels = np.zeros((64, 96, 3), np.uint8)
        pixels[top : top + 30, left : left + 30] = COLOURS[name]
        Image.fromarray(pixels).save(root / "JPEGImages" / f"scene {number}.PNG")
        text = annotation([(name, (left + 1, top + 1, left + 30, top + 30), False)])
        (root / "Annotations" / f"scene {number}.xml").write_text(text, encoding="utf-8")
    for split, numbers in {"trainval": range(16), "test": range(16, 20)}.items():
        text = "\ufeff" + "".join(f"scene {number}\r\n\r\n" for number in numbers)
        (root / "ImageSets/Main" / f"{split}.txt").write_text(text, encoding="utf-8")
    return root


def test_boxes_cover_their_pixels_and_empty_ones_are_named(voc, caplog):
    objects = [("red", (5, 5, 5, 5), False), ("red", (1, 11, 200, 20), True)]
    (voc / "Annotations/scene 0.xml").write_text(annotation(objects), encoding="utf-8")
    (voc / "JPEGImages/scene 1.PNG").write_text("broken")
    scenes = read_voc(voc.parents[1])
    assert (len(scenes.train), len(scenes.test), scenes.classes) == (15, 4, ["blue cell", "red"])
    assert [(b.corners, b.difficult) for b in scenes.train[0].boxes] == [((0, 10, 96, 20), True)]
    assert "scene 0.xml" in caplog.text
    assert "scene 1.PNG" in caplog.text
    assert Image.open(scenes.test[0].image).getbbox() == scenes.test[0].boxes[0].corners


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("Annotations/scene 3.xml", "<annotation>", r"scene 3\.xml"),
        ("Annotations/scene 3.xml", annotation([("red", (1, "", 9, 9), 0)]), "has no ymin"),
        ("Annotations/scene 3.xml", annotation([], (64, 96)), "64 x 96 image, but"),
        ("Annotations/scene 17.xml", annotation([("Red", (1, 1, 9, 9), 0)]), "no training image"),
        ("ImageSets/Main/test.txt", "scene 2", "is in both"),
        ("ImageSets/Main/test.txt", "scene 99", "no file for 'scene 99'"),
    ],
)
def test_bad_annotations_are_refused(voc, file, text, message):
    (voc / file).write_text(text, encoding="utf-8")
    with pytest.raises(eq.InputError, match=message):
        read_voc(voc)


def test_average_precision_of_known_boxes(voc):
    scenes = read_voc(voc)

    def shifted(pixels):
        found = [
            {
                "boxes": torch.tensor([box.corners]) + torch.tensor([pixels, 0, pixels, 0]),
                "labels": torch.tensor([1 + scenes.classes.index(box.name)]),
                "scores": torch.ones(1),
            }
            for scene in scenes.test
            for box in scene.boxes
        ]
        return list(vars(detection.average_precision(found, scenes)).values())

    assert shifted(0) == pytest.approx([100, 100, 100])
    assert shifted(6) == pytest.approx([40, 100, 0])  # IoU 24/36 passes four of ten thresholds.


def test_a_detector_learns_from_a_frozen_map_and_not_from_a_blank_one(voc, monkeypatch):
    monkeypatch.setattr(detection, "PROPOSALS", 30)
    monkeypatch.setattr(detection, "LEARNING_RATE", 2e-3)
    scenes, encoder = read_voc(voc), nn.Sequential(nn.Conv2d(3, 4, 1), nn.AvgPool2d(4))
    before, state = encoder[0].weight.clone(), torch.get_rng_state()
    assert detection.measure_detection(encoder, scenes, side=48, epochs=6).ap50 > 80
    assert torch.equal(encoder[0].weight, before)
    assert torch.equal(torch.get_rng_state(), state)
    nn.init.zeros_(encoder[0].weight)
    assert detection.measure_detection(encoder, scenes, side=48, epochs=1).ap50 < 30


def test_the_map_of_a_resnet_is_c4():
    from torchvision.models.resnet import Bottleneck, ResNet

    thin = ResNet(Bottleneck, [1, 1, 1, 1], width_per_group=4)
    for backbone in (thin, timm.create_model("test_resnet")):
        assert find_stage(eq.ssl.Encoder(backbone)) is backbone.layer3[-1]
    small = build_encoder("small", width=2)
    assert feature_map(small, find_stage(small), torch.rand(3, 32, 48)).shape == (1, 16, 4, 6)
    with pytest.raises(eq.InputError, match="feature map"):
        find_stage(timm.create_model("test_vit"))


@pytest.mark.parametrize(
    "lists",
    [
        {"train": (0, 14), "valid": (14, 20)},
        {"Train": (0, 14), "validation": (14, 20)},
        {"trainval": (0, 20), "val": (14, 20)},
        {"trainval": (0, 20), "train": (0, 14), "val": (14, 20)},
        {"trainval": (0, 14), "train": (0, 9), "val": (9, 14), "test": (14, 20)},
        {"test": (14, 20)},
        {"train": (0, 14)},
    ],
    ids="+".join,
)
def test_any_lists_decide_the_split(voc, lists):
    for path in voc.glob("ImageSets/Main/*"):
        path.unlink()
    for name, ends in lists.items():
        text = "\n".join(f"scene {number}" for number in range(*ends))
        (voc / "ImageSets/Main" / f"{name}.txt").write_text(text)
    scenes = read_voc(voc)
    for part, expected in ((scenes.train, range(14)), (scenes.test, range(14, 20))):
        assert sorted(int(scene.image.stem.split()[1]) for scene in part) == [*expected]


def test_only_a_box_that_overlaps_a_difficult_one_is_excused():
    boxes = [Box("cat", (0, 0, 10, 10), False), Box("cat", (100, 100, 200, 200), True)]
    scenes = Scenes([], [Scene(None, boxes)], ["cat"])

    def ap(*guesses):
        corners = torch.tensor([*guesses, boxes[0].corners], dtype=torch.float32)
        found = {"boxes": corners, "labels": torch.ones(len(corners), dtype=torch.int64)}
        scores = torch.linspace(0.9, 0.1, len(corners))
        return detection.average_precision([{**found, "scores": scores}], scenes).ap

    assert ap() == ap(boxes[1].corners, boxes[1].corners) == pytest.approx(100)
    assert ap((150, 150, 160, 160)) == pytest.approx(50)  # IoU 0.01, and ranked first.
