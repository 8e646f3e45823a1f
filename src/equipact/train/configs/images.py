"""The settings of `classify`, `rotated-digits`, `segment` and `star`."""

import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from equipact.train.config import Config, Files, Optimizer, Precision, Share, SplitConfig

ModelName = Literal["resnet", "steerable-resnet", "strided", "steerable", "p4cnn", "z2cnn"]
Method = Literal["simclr", "equimod", "equimod-published", "star-ss", "star-mmoe"]
Chance = Annotated[float, Field(ge=0, le=1)]
STAR_PAPER = {"optimizer": "sgd", "lr": 0.03, "batch_size": 256, "weight_decay": 5e-4, "warmup": 0}


class ClassifierConfig(Config):
    data: Files | None = None
    """A folder with a sub-folder for each class, or an npz file. With dataset: where it is kept."""
    dataset: str | None = None
    """A torchvision data set, such as cifar10, which is downloaded if it is missing."""
    model: ModelName = "resnet"
    """The network. The last four are small ones for digits, and z2cnn has no symmetry."""
    group: str | None = None
    """C(n), D(n), or for volumes Cube(24) and the like. By default all that the grid allows."""
    width: PositiveInt | None = None
    """The network's width. By default its own."""
    depth: PositiveInt | None = None
    """A ResNet's depth, 6n + 2. By default 8."""
    dropout: Share = 0.0
    """For the small networks: the share of fields that is dropped."""
    label_smoothing: Share = 0.0
    """The share of each label that is spread over all classes. It makes a model underconfident."""
    shift: Share = 0.0
    """Augment by shifts of up to this share of the image's side."""
    flip: bool = False
    """Augment by left-right flips. A D(n) network has no need of it."""
    rotate: bool = False
    """Augment by rotations through any angle."""
    distort: Share = 0.0
    """Augment by stretches and shears of up to this share. Sampling is then bicubic."""

    @model_validator(mode="after")
    def _fits_the_model(self) -> Self:
        unused = {
            "dropout": self.dropout and self.model.endswith("resnet"),
            "depth": self.depth and not self.model.endswith("resnet"),
            "group": self.group and self.model == "z2cnn",
        }
        if names := [name for name, given in unused.items() if given]:
            raise ValueError(f"The model {self.model} has no {names[0]}: leave that setting out.")
        if self.group is not None:
            from equipact.nn.image.fields import grid_group

            grid_group(self.group, None if self.model.endswith("resnet") else 2)
        return self


class ClassifyConfig(ClassifierConfig, SplitConfig):
    """Classify images or volumes, invariantly to rotations and reflections."""

    size: PositiveInt | None = None
    """Side to scale and crop to; a volume's longest. By default up to 64; 32; 224 pretrained."""
    dim: int | None = Field(None, ge=2, le=3)
    """3 reads TIFF stacks and arrays as volumes, not as bands. By default that of group."""
    spacing: tuple[PositiveFloat, ...] = ()
    """The size of a voxel as Z Y X, in place of what the files state."""
    backbone: str | None = None
    """A pretrained network in place of model, averaged over group: resnet18, 50, or timm:NAME."""
    weights: Path | None = None
    """The backbone's state dict, as .safetensors or .npz, in place of its download."""
    freeze: bool = False
    """Train only a linear layer on the backbone's features."""
    shift: Share = 0.125
    epochs: PositiveInt | None = 30
    lr: PositiveFloat = 1e-2
    weight_decay: NonNegativeFloat = 0.05
    warmup: Share = 0.1

    @model_validator(mode="after")
    def _fits_the_backbone(self) -> Self:
        if self.backbone is None:
            if self.weights or self.freeze:
                raise ValueError("--weights and --freeze are for a --backbone, such as resnet18.")
        elif not re.fullmatch(r"resnet(18|34|50|101|152)|timm:.+", self.backbone, re.IGNORECASE):
            raise ValueError("--backbone is resnet18, 34, 50, 101 or 152, or else timm:NAME.")
        elif self.model != "resnet" or self.width or self.depth:
            raise ValueError("A backbone has its own layers: leave out model, width and depth.")
        return self


class SegmentConfig(SplitConfig):
    """Segment images or volumes, with a U-Net that is equivariant to rotations and flips."""

    predicts_files: ClassVar = True

    data: Files
    """A folder that holds the folders images and masks, or an npz file with those arrays."""
    classes: tuple[str, ...] = ()
    """A name for each label in the masks, in rising order. By default the labels themselves."""
    ignore: tuple[str, ...] = ()
    """Labels, such as 255, or colours, such as '#e0e0c0', that are neither learnt nor scored."""
    group: str | None = None
    """By default D(4), or Cube(48) for volumes, or what unequal spacing leaves of those."""
    spacing: tuple[PositiveFloat, ...] = ()
    """The size of a voxel as Z Y X, or of a pixel as Y X, in place of what the files state."""
    augment: str | None = None
    """A group whose flips and quarter turns augment the patches. For a network that lacks them."""
    patch: int | None = Field(None, ge=4)
    """Side of the patches that are trained on. By default 64, or 16 for volumes."""
    tile: int | None = Field(None, ge=4)
    """Side of the tiles in which whole images are predicted. By default 256, or 64 for volumes."""
    width: PositiveInt | None = None
    """The U-Net's width. By default 8, or 16 for volumes."""
    depth: int | None = Field(None, ge=1, le=8)
    """How many times the U-Net halves the image. By default 3, or 2 for volumes."""
    field: str | None = None
    """The kind of its hidden fields, such as regular. By default the U-Net's own, and scalars."""
    steps: PositiveInt | None = 1000
    batch_size: PositiveInt = 8
    validations: PositiveInt | None = 4
    optimizer: Optimizer = "soap"
    lr: PositiveFloat = 1e-2
    weight_decay: NonNegativeFloat = 0.05
    warmup: Share = 0.1

    @field_validator("classes", "ignore", mode="before")
    @classmethod
    def _words(cls, value: Any) -> list[str]:
        """Accept one value or many, numbers, and lists with commas."""
        given = value if isinstance(value, list | tuple) else [value]
        return [word.strip() for item in given for word in str(item).split(",") if word.strip()]

    @model_validator(mode="after")
    def _has_usable_labels(self) -> Self:
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("Two of --classes have the same name. Rename one.")
        for label in self.ignore:
            if not re.fullmatch(r"-?[0-9]{1,10}|#[0-9a-fA-F]{6}", label):
                raise ValueError(f"--ignore takes the masks' numbers or colours, not {label!r}.")
        return self


class RotatedDigitsConfig(ClassifierConfig):
    """Classify MNIST digits, each rotated once by a random angle."""

    data: Files | None = None
    """Upright digits: an npz file with x_train, y_train, x_test, y_test. Else download MNIST."""
    model: ModelName = "strided"
    """The network. Any but strided starts from 13 epochs of AdamW at 0.01, with no augmentation."""
    samples: PositiveInt = 12_000
    """Train on at most this many samples: the first training digits."""
    validation_samples: NonNegativeInt = 0
    """Validate on this many of the digits that follow. With none, the last weights are kept."""
    test_samples: NonNegativeInt = 10_000
    """Test on at most this many samples: the first test digits."""
    label_smoothing: Share = 0.03
    rotate: bool = True
    distort: Share = 0.0
    """Augment by stretches and shears of up to this share. For strided it is 0.08 unless given."""
    epochs: PositiveInt | None = 26
    batch_size: PositiveInt = 64
    optimizer: Optimizer = "soap"
    lr: PositiveFloat = 4e-3
    weight_decay: NonNegativeFloat = 0.05
    warmup: Share = 0.1


class StarConfig(Config):
    """Learn an image encoder without labels, by SimCLR, EquiMod or STAR."""

    presets: ClassVar = {
        "stl10": {**STAR_PAPER, "encoder": "resnet18", "size": 96, "experts": 16, "epochs": 200},
        "imagenet100": {
            **{**STAR_PAPER, "encoder": "resnet50", "size": 224, "source_size": 256},
            **{"experts": 8, "epochs": 500},
        },
        "overhead": {"turn": 1.0},
    }

    factory_fields: ClassVar = ("encoder",)
    prediction_suffixes: ClassVar = ()

    data: Files
    """A folder of images or an npz file; with --dataset, torchvision's root. No labels needed."""
    dataset: str | None = None
    """A torchvision data set, such as stl10 or cifar10."""
    method: Method = "star-mmoe"
    """The head and the losses."""
    encoder: str = "small"
    """small, resnet18, resnet50, timm:NAME, group:D(4), or file.py:factory."""
    width: PositiveInt | None = None
    """Channels in the first layer of the small encoder (32) or of a group encoder (16)."""
    experts: PositiveInt = 8
    """Experts of star-mmoe."""
    size: int | None = Field(None, ge=8)
    """Side of a view. By default the images' own, up to 32 for small and group encoders, or 224."""
    source_size: int | None = Field(None, ge=8)
    """Side of the square that views are cut from. By default the images' own, up to twice size."""
    temperature: PositiveFloat = 0.2
    """Temperature of both losses."""
    equivariant_weight: NonNegativeFloat = 1.0
    """Weight of the equivariant loss: the paper's lambda."""
    least_area: float = Field(0.2, gt=0, le=1)
    """The smallest share of an image that a view's crop covers."""
    flip: Chance = 0.5
    """Chance of a left-right flip."""
    vertical_flip: Chance = 0.0
    """Chance of an up-down flip. Above 0, it is a parameter that is learnt."""
    turn: Chance = 0.0
    """Chance of a turn by 0, 90, 180 or 270 degrees. Above 0, its cosine and sine are learnt."""
    jitter: Chance = 0.8
    """Chance of a change of brightness, contrast, saturation and hue."""
    strengths: tuple[Chance, ...] = ()
    """The largest of those four changes. By default 0.4 0.4 0.4 0.1, or 0.4 0.4 0 0 for bands."""
    grey: Chance | None = None
    """Chance that all channels become their grey. By default 0.2, or 0 for bands."""
    blur: Chance = 0.5
    """Chance of a blur."""
    samples: int | None = Field(None, ge=2)
    epochs: PositiveInt | None = 20
    batch_size: int = Field(128, ge=2)
    lr: PositiveFloat = 5e-3
    weight_decay: NonNegativeFloat = 0.05
    warmup: Share = 0.05
    precision: Precision = "auto"

    @field_validator("strengths")
    @classmethod
    def _four_strengths(cls, strengths: tuple[float, ...]) -> tuple[float, ...]:
        if len(strengths) not in (0, 4):
            raise ValueError("give four, for brightness, contrast, saturation and hue")
        return strengths
