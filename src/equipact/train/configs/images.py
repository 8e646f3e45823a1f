"""The settings of `classify`, `rotated-digits` and `star`."""

from typing import ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from equipact.train.config import Config, Files, Precision, Share, SplitConfig

ModelName = Literal["resnet", "steerable-resnet", "steerable", "p4cnn", "z2cnn"]
Method = Literal["simclr", "equimod", "equimod-published", "star-ss", "star-mmoe"]
STAR_PAPER = {"optimizer": "sgd", "lr": 0.03, "batch_size": 256, "weight_decay": 5e-4, "warmup": 0}


class ClassifierConfig(Config):
    data: Files | None = None
    """A folder with a sub-folder for each class, or an npz file. With dataset: where it is kept."""
    dataset: str | None = None
    """A torchvision data set, such as cifar10, which is downloaded if it is missing."""
    model: ModelName = "resnet"
    """The network. The last three are small ones for digits, and z2cnn has no symmetry."""
    group: str | None = None
    """C(n) or D(n); C(1) for none. By default D(4) for a ResNet, else the network's own."""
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
            from equipact.nn.image.fields import planar_group

            planar_group(self.group)
        return self


class ClassifyConfig(ClassifierConfig, SplitConfig):
    """Classify a folder or an npz file of images, invariantly to rotations and reflections."""

    size: PositiveInt | None = None
    """The side to which images are scaled and cropped. By default their own, up to 64."""
    shift: Share = 0.125
    epochs: PositiveInt | None = 30
    lr: PositiveFloat = 1e-2
    weight_decay: NonNegativeFloat = 0.05
    warmup: Share = 0.1


class RotatedDigitsConfig(ClassifierConfig):
    """Classify MNIST digits, each rotated once by a random angle."""

    data: Files | None = None
    """Upright digits: an npz file with x_train, y_train, x_test, y_test. Else download MNIST."""
    model: ModelName = "steerable"
    samples: PositiveInt = 12_000
    """Train on at most this many samples: the first training digits."""
    validation_samples: NonNegativeInt = 0
    """Validate on this many of the digits that follow. With none, the last weights are kept."""
    test_samples: NonNegativeInt = 10_000
    """Test on at most this many samples: the first test digits."""
    label_smoothing: Share = 0.03
    epochs: PositiveInt | None = 13
    batch_size: PositiveInt = 64
    lr: PositiveFloat = 1e-2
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
    samples: int | None = Field(None, ge=2)
    epochs: PositiveInt | None = 20
    batch_size: int = Field(128, ge=2)
    lr: PositiveFloat = 5e-3
    weight_decay: NonNegativeFloat = 0.05
    warmup: Share = 0.05
    precision: Precision = "auto"
