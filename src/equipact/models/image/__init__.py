"""Ready networks for images and volumes."""

from equipact.models.image.resnets import GroupResNet, SteerableResNet
from equipact.models.image.small import P4CNN, Z2CNN, SteerableCNN, StridedCNN
from equipact.models.image.tiled import Tiled
from equipact.models.image.unet import UNet

__all__ = [
    "P4CNN",
    "Z2CNN",
    "GroupResNet",
    "SteerableCNN",
    "SteerableResNet",
    "StridedCNN",
    "Tiled",
    "UNet",
]
