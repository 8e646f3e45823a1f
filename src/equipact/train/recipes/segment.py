"""Give each pixel of an image, or each voxel of a volume, a class."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from equipact.data.channel_statistics import ChannelStatistics
from equipact.data.image_set import SPLITS
from equipact.data.masks import label_text, parse_label
from equipact.data.overlap import check_apart, fingerprint
from equipact.data.paths import Sources
from equipact.data.rasters import shape_text
from equipact.data.segmentation import Case, read_cases
from equipact.errors import InputError
from equipact.groups import Group, parse_group
from equipact.laws import Rep, scalar
from equipact.models.image import Tiled, UNet
from equipact.models.image.blocks import hidden_field, layer
from equipact.nn.image import FieldLayer, Sequential
from equipact.nn.image.fields import grid_group, preserves_grid
from equipact.nn.image.standardise import Standardise
from equipact.train.configs.images import SegmentConfig
from equipact.train.metrics import by_class, confusion_matrix
from equipact.train.recipe import Batch, Data, Dataset, Metrics, Recipe
from equipact.train.recipes.image_augmentation import randomly_posed
from equipact.train.recipes.segment_data import (
    IGNORED,
    Patches,
    WholeImages,
    class_table,
    find_labels,
    pairs_in,
    with_channels,
)
from equipact.train.recipes.segment_picture import draw_examples
from equipact.train.recipes.segment_predict import write_masks
from equipact.train.recipes.spacing import check_spacing, choose_group, spacing_metadata
from equipact.train.splits import split
from equipact.utils.notices import Notices, notify

# By the number of spatial axes. They are sized for a CPU.
DEFAULTS = {
    2: {"patch": 64, "tile": 256, "width": 8, "depth": 3},
    3: {"patch": 16, "tile": 64, "width": 16, "depth": 2},
}
PICTURED = 4
_FIRST_LOGITS = 0.1
_SCALARS = 4
# Batches. Each has thousands of pixels, so a few give batch norm its statistics.
_CALIBRATED = 16
# The audit calls the network for every element, so it gets a crop.
_AUDITED_SIDE = {2: 64, 3: 16}


class Segment(Recipe[SegmentConfig]):
    config_type = SegmentConfig
    monitor = "dice"
    higher_is_better = True
    drop_last = True

    @classmethod
    def prepare(cls, config: SegmentConfig) -> Data:
        cases = read_cases(config.data)
        dim = cases[0].mask.index.ndim
        cases = with_channels(cases, dim, max(len(case.values) for case in cases))
        labels = find_labels(cases, [*map(parse_label, config.ignore)], config.classes)
        stated = np.array([SPLITS.index(case.split) for case in cases])
        train, *held_out = ([cases[i] for i in part] for part in split(stated, config))
        spacings = [case.raster.spacing for case in cases]
        sizes = {key: getattr(config, key) or usual for key, usual in DEFAULTS[dim].items()}
        statistics = ChannelStatistics.of(case.raster.tensor(case.values) for case in train)
        usual_sides = np.median([case.mask.index.shape for case in train], axis=0)
        group = choose_group(config.group, dim, config.spacing, spacings)
        metadata = {
            **sizes,
            **statistics.to_metadata(),
            **spacing_metadata(dim, spacings),
            "tile": config.tile or max(sizes["tile"], sizes["patch"]),
            "shape": [len(statistics.mean), *(int(min(n, sizes["patch"])) for n in usual_sides)],
            "group": str(group),
            "field": config.field or str(_usual_field(group)),
            "labels": labels,
            "classes": list(config.classes or map(label_text, labels)),
        }
        recipe = cls(config, metadata)
        recipe._check_augmentation(dim)
        validation, test = (recipe._whole(part) for part in held_out)
        if config.test:
            test = recipe.read_dataset(config.test)
        if test:
            tested = [case.raster.place for case in test.cases]
            sides = "the training and the test images"
            # The validation images choose the weights, so they are no test either.
            used = [*train, *validation.cases] if config.test else train
            check_apart(_fingerprints(used), _fingerprints(test.cases), tested, sides=sides)
        trained = {label for case in train for label in case.mask.labels.tolist()}
        for label, name in zip(labels, metadata["classes"], strict=True):
            if label not in trained:
                notify(f"The class {name} is only in held-out masks, so it cannot be learnt.")
        patches = Patches(recipe._whole(train), metadata["shape"][1:], config.split_seed)
        sides = shape_text(metadata["shape"][1:])
        notify(f"{len(train):,} training image(s) give {len(patches):,} patch(es) of {sides}.")
        return Data(patches, validation or None, test or None, metadata)

    def build_model(self) -> nn.Module:
        facts, statistics = self.metadata, self._statistics
        laws = (len(statistics.mean) * scalar, len(facts["classes"]) * scalar)
        options = {key: facts[key] for key in ("depth", "width", "field")}
        network = UNet(facts["group"], *laws, **options)
        scaling = Standardise(network.group, statistics.mean, statistics.deviation)
        # A 1x1 filter sees only each field's mean, which leaves fewer features than classes.
        last = cast(FieldLayer, network[-1])
        head = layer("GroupConv", network.group, last.in_law, last.out_law, 3)
        return Sequential(scaling, *list(network)[:-1], head)

    def initialise(self, model: nn.Module) -> None:
        """Start near equal chances. A field's channels add up in the logits, which start large."""
        for weight in cast(Sequential, model)[-1].parameters():
            weight.detach().mul_(_FIRST_LOGITS)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Cross-entropy plus one less the classes' mean soft Dice, over the labelled pixels."""
        images, masks = self._augmented(batch)
        logits = model(images)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(2)
        classes = torch.arange(logits.shape[1], device=masks.device)[:, None]
        masks = masks.flatten(1)[:, None]
        wanted, log_chances = masks == classes, F.log_softmax(logits, 1)
        chances = log_chances.exp() * (masks != IGNORED)
        # One pixel in each sum defines the Dice of a class that the batch lacks.
        dice = (2 * (chances * wanted).sum((0, 2)) + 1) / ((chances + wanted).sum((0, 2)) + 1)
        return -(log_chances * wanted).sum() / wanted.sum().clamp(min=1) + 1 - dice.mean()

    def calibrate(self, model: nn.Module, batches: Iterable[Batch]) -> None:
        update_bn((self._augmented(batch)[0] for batch in islice(batches, _CALIBRATED)), model)

    def measure(self, model: nn.Module, batches: Iterable[Batch]) -> Metrics:
        return {
            key: value for key, value in self.evaluate(model, batches).items() if "/" not in key
        }

    def evaluate(self, model: nn.Module, batches: Iterable[Batch]) -> Metrics:
        """Pool the pixels of all images. The means are over the classes that are there or found."""
        classes = self.metadata["classes"]
        counts = torch.zeros(len(classes), len(classes), dtype=torch.float64)
        for values, mask in (pair for batch in batches for pair in pairs_in(batch)):
            known = (mask != IGNORED).cpu()
            predicted = self.classify(model, values)
            counts += confusion_matrix(mask.cpu()[known], predicted[known], len(classes))
        hits, both = counts.diagonal(), counts.sum(0) + counts.sum(1)
        scores = {"dice": 2 * hits / both, "iou": hits / (both - hits)}
        means = {name: values.nanmean().item() for name, values in scores.items()}
        error = (1 - hits.sum() / counts.sum()).item()
        return {**means, "error": error, **by_class(classes, counts, "pixels", **scores)}

    def classify(self, model: nn.Module, values: Tensor) -> Tensor:
        """Return the class of each pixel of one (C, ...) image, on the CPU."""
        logits = Tiled(model, self.metadata["tile"])(values[None].to("cpu", self.dtype))
        classes: Tensor = logits[0].max(0).indices
        return classes

    def picture(self, model: nn.Module, dataset: Dataset) -> bytes:
        pairs = pairs_in(dataset.batch(np.arange(min(PICTURED, len(dataset)))))
        examples = [[x.numpy(), y.numpy(), self.classify(model, x).numpy()] for x, y in pairs]
        return draw_examples(examples, self.metadata["classes"])

    def audit_example(self, batch: Batch) -> Any:
        values = pairs_in(batch)[0][0]
        side = _AUDITED_SIDE[values.ndim - 1]
        starts = [max(0, (length - side) // 2) for length in values.shape[1:]]
        return values[None, :, *(slice(start, start + side) for start in starts)].contiguous()

    def read_dataset(self, path: Sources) -> WholeImages:
        channels, *sides = self.metadata["shape"]
        cases = read_cases(path)
        cases = [case for case in cases if case.split == "test"] or cases
        return self._whole(with_channels(cases, len(sides), channels))

    def predict_files(self, model: nn.Module, source: Sources, out: Path, overwrite: bool) -> int:
        return write_masks(lambda x: self.classify(model, x), self.metadata, source, out, overwrite)

    @property
    def _statistics(self) -> ChannelStatistics:
        return ChannelStatistics(**self.metadata["channels"])

    def _whole(self, cases: Sequence[Case]) -> WholeImages:
        ignored, notices = [*map(parse_label, self.config.ignore)], Notices()
        for case in cases:
            self._statistics.check(case.raster.tensor(case.values), case.raster.place, notices)
            check_spacing(self.metadata, case.raster.spacing, case.raster.place, notices)
        return WholeImages(cases, [class_table(c, self.metadata["labels"], ignored) for c in cases])

    def _check_augmentation(self, dim: int) -> None:
        if self.config.augment and not preserves_grid(grid_group(self.config.augment, dim)):
            raise InputError(
                f"--augment takes flips and quarter turns, as in D(4) or Cube(48); got "
                f"{self.config.augment}."
            )

    def _augmented(self, batch: Batch) -> list[Tensor]:
        pair = [batch["image"], batch["mask"]]
        group = self.config.augment
        return randomly_posed(parse_group(group).elements(), *pair) if group else pair


def _usual_field(group: Group) -> Rep:
    """A field holds one colour however many channels it has, so scalars carry more of them."""
    field = hidden_field(group, None)
    return field + _SCALARS * scalar if field.size(group) >= _SCALARS else field


def _fingerprints(cases: Sequence[Case]) -> list[bytes]:
    return [fingerprint(case.values) for case in cases]
