"""Detection as a probe: Faster R-CNN's heads, trained on a frozen encoder's C4 map."""

import io
import math
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from equipact.data import read_image
from equipact.errors import require
from equipact.ssl.evaluation.feature_maps import feature_map, find_stage
from equipact.ssl.evaluation.voc import Scene, Scenes
from equipact.utils.seeding import seeded

SIDE, EPOCHS = 320, 4
ANCHORS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 0.8)  # As shares of the shorter side.
HIDDEN, POOLED, REGIONS, PROPOSALS = 256, 7, 128, 300
IMAGES_PER_STEP, LEARNING_RATE, WARMUP = 2, 1e-3, 0.05
CACHE_BYTES = 2**30
_CALIBRATION_IMAGES = 16


@dataclass(frozen=True)
class Detection:
    """COCO's average precision in percent: over IoU 0.5 to 0.95, at 0.5, and at 0.75."""

    ap: float
    ap50: float
    ap75: float


@dataclass(frozen=True)
class _FeatureMap:
    """A scene's features. `scale` takes the file's box corners to the resized image."""

    features: Tensor
    size: tuple[int, int]
    scale: Tensor


class _Backbone:
    """Feature maps, z-scored by channel so that one learning rate suits every encoder."""

    def __init__(self, encoder: nn.Module, side: int, scenes: Sequence[Scene]) -> None:
        self.encoder, self.side, self.stage = encoder, side, find_stage(encoder)
        self.cache: dict[tuple[int, bool], _FeatureMap] = {}
        self.cached_bytes = 0
        sample = scenes[:: math.ceil(len(scenes) / _CALIBRATION_IMAGES)]
        pixels = torch.cat([self._encode(s, False).features[0].flatten(1) for s in sample], dim=1)
        deviation, self.mean = torch.std_mean(pixels[:, :, None], dim=1, keepdim=True)
        # A channel that is nearly dead in the sample must not be blown up in other images.
        self.deviation = deviation.clamp(min=0.1 * float(deviation.mean()) or 1)

    def __call__(self, scene: Scene, flip: bool) -> _FeatureMap:
        encoded = self._encode(scene, flip)
        return _FeatureMap(
            (encoded.features - self.mean) / self.deviation, encoded.size, encoded.scale
        )

    def _encode(self, scene: Scene, flip: bool) -> _FeatureMap:
        if (id(scene), flip) in self.cache:
            return self.cache[id(scene), flip]
        image = read_image(scene.image, channels=3)
        height, width = image.shape[1:]
        factor = min(self.side / min(height, width), 2 * self.side / max(height, width))
        # Whole cells, so that the map lines up with the image.
        rows, columns = (max(32, 16 * round(factor * n / 16)) for n in (height, width))
        image = nn.functional.interpolate(
            image[None], (rows, columns), mode="bilinear", antialias=True
        )[0]
        features = feature_map(self.encoder, self.stage, image.flip(2) if flip else image)
        scale = features.new_tensor([columns / width, rows / height] * 2)
        encoded = _FeatureMap(features, (rows, columns), scale)
        if self.cached_bytes + features.nbytes <= CACHE_BYTES:
            self.cache[id(scene), flip] = encoded
            self.cached_bytes += features.nbytes
        return encoded


class _Detector(nn.Module):
    """Torchvision's proposal network and box head, called on one feature map."""

    def __init__(self, channels: int, classes: int, side: int) -> None:
        super().__init__()
        parts = require("torchvision.models.detection", "vision")
        self.image_list = parts.image_list.ImageList
        given: Any = nn.Identity()
        given.out_channels = channels
        sizes = tuple(round(side * share) for share in ANCHORS)
        self.model = parts.FasterRCNN(
            given,
            rpn_anchor_generator=parts.rpn.AnchorGenerator((sizes,), ((0.5, 1.0, 2.0),)),
            rpn_pre_nms_top_n_train=3 * PROPOSALS,
            rpn_post_nms_top_n_train=PROPOSALS,
            rpn_post_nms_top_n_test=PROPOSALS,
            box_roi_pool=require("torchvision.ops", "vision").MultiScaleRoIAlign(["0"], POOLED, 2),
            box_head=parts.faster_rcnn.TwoMLPHead(channels * POOLED**2, HIDDEN),
            box_predictor=parts.faster_rcnn.FastRCNNPredictor(HIDDEN, 1 + classes),
            box_batch_size_per_image=REGIONS,
        )

    def forward(self, encoded: _FeatureMap, target: Mapping[str, Tensor] | None = None) -> Any:
        """Return the loss in training, and else the boxes, labels and scores."""
        shape_only = encoded.features.new_zeros(()).expand(1, 3, *encoded.size)
        maps, targets = {"0": encoded.features}, target and [target]
        proposals, first = self.model.rpn(
            self.image_list(shape_only, [encoded.size]), maps, targets
        )
        found, second = self.model.roi_heads(maps, proposals, [encoded.size], targets)
        return sum([*first.values(), *second.values()]) if self.training else found[0]


def measure_detection(
    encoder: nn.Module, scenes: Scenes, *, side: int = SIDE, epochs: int = EPOCHS, seed: int = 0
) -> Detection:
    """Train on images whose shorter side is `side`, with flips, and score the test scenes."""
    backbone = _Backbone(encoder, side, scenes.train)
    device = backbone.mean.device
    with seeded(seed, device), torch.enable_grad():
        detector = _Detector(len(backbone.mean), len(scenes.classes), side).to(device)
        _fit(detector, backbone, scenes, epochs, np.random.default_rng(seed))
    detector.eval().requires_grad_(False)
    found = []
    for scene in scenes.test:
        result = detector(encoded := backbone(scene, False))
        found.append({**result, "boxes": result["boxes"] / encoded.scale})
    return average_precision(found, scenes)


def _fit(
    detector: _Detector, backbone: _Backbone, scenes: Scenes, epochs: int, rng: np.random.Generator
) -> None:
    order = np.concatenate([rng.permutation(len(scenes.train)) for _ in range(epochs)])
    steps = np.array_split(order, math.ceil(len(order) / IMAGES_PER_STEP))
    optimizer = torch.optim.AdamW(detector.parameters(), LEARNING_RATE, fused=True)
    for step, rows in enumerate(steps):
        done = (step + 0.5) / len(steps)
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(done / WARMUP, 1 - done)
        optimizer.zero_grad()
        for row in rows:
            scene, flip = scenes.train[row], bool(rng.integers(2))
            encoded = backbone(scene, flip)
            (
                detector(encoded, _target(scene, encoded, flip, scenes.classes)) / len(rows)
            ).backward()
        optimizer.step()


def _target(
    scene: Scene, encoded: _FeatureMap, flip: bool, classes: list[str]
) -> dict[str, Tensor]:
    clear = [box for box in scene.boxes if not box.difficult]
    boxes = encoded.scale.new_tensor([box.corners for box in clear]).view(-1, 4) * encoded.scale
    if flip:
        boxes[:, [0, 2]] = encoded.size[1] - boxes[:, [2, 0]]
    labels = [1 + classes.index(box.name) for box in clear]
    return {"boxes": boxes, "labels": boxes.new_tensor(labels, dtype=torch.int64)}


def average_precision(found: Sequence[Mapping[str, Tensor]], scenes: Scenes) -> Detection:
    """Score each test scene's boxes, labels (from 1) and scores with pycocotools."""

    def record(image: int, label: int, corners: Sequence[float], **rest: float) -> dict[str, Any]:
        left, top, right, bottom = corners
        box = [left, top, right - left, bottom - top]
        return {"image_id": image, "category_id": label, "bbox": box, **rest}

    # As a crowd, a difficult box is no miss, and any number of guesses may match it unscored.
    truths = [
        record(image, 1 + scenes.classes.index(box.name), box.corners, iscrowd=box.difficult)
        for image, scene in enumerate(scenes.test)
        for box in scene.boxes
    ]
    guesses = [
        record(image, label, corners, score=score)
        for image, result in enumerate(found)
        for corners, label, score in zip(
            *(result[key].tolist() for key in ("boxes", "labels", "scores")), strict=True
        )
    ]
    if not guesses:
        return Detection(0.0, 0.0, 0.0)
    with redirect_stdout(io.StringIO()):
        truth = require("pycocotools.coco", "vision").COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": image} for image in range(len(scenes.test))],
            "categories": [{"id": 1 + label} for label in range(len(scenes.classes))],
            "annotations": [
                {**box, "id": number, "area": box["bbox"][2] * box["bbox"][3]}
                for number, box in enumerate(truths, start=1)
            ],
        }
        truth.createIndex()
        scorer = require("pycocotools.cocoeval", "vision").COCOeval
        scores = scorer(truth, truth.loadRes(guesses), "bbox")
        scores.computeIoU = partial(_plain_iou, scores)
        scores.evaluate()
        scores.accumulate()
        scores.summarize()
    return Detection(*(100 * scores.stats[:3]).tolist())


def _plain_iou(scores: Any, image: int, category: int) -> Any:
    """COCO divides by the guess's area alone for a crowd, so any box inside one would match it."""
    guesses = sorted(scores._dts[image, category], key=lambda guess: -guess["score"])
    guesses, truths = guesses[: scores.params.maxDets[-1]], scores._gts[image, category]
    boxes = ([record["bbox"] for record in side] for side in (guesses, truths))
    return require("pycocotools.mask", "vision").iou(*boxes, [False] * len(truths))
