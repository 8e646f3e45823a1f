"""Group and steerable layers for images, exact under flips and quarter turns at every size."""

from equipact.nn.image.activations import Gate2d, NormActivation2d, Pointwise2d
from equipact.nn.image.containers import Concat, Residual, Sequential
from equipact.nn.image.convolution import GroupConv2d
from equipact.nn.image.layer import FieldLayer
from equipact.nn.image.normalization import FieldBatchNorm2d, FieldDropout2d
from equipact.nn.image.pooling import (
    AvgPool2d,
    BlurPool2d,
    GlobalAvgPool2d,
    GroupPool2d,
    MaxPool2d,
    NormPool2d,
    Upsample2d,
)
from equipact.nn.image.retyping import ConcatReLU2d, Restrict2d

__all__ = [
    "AvgPool2d",
    "BlurPool2d",
    "Concat",
    "ConcatReLU2d",
    "FieldBatchNorm2d",
    "FieldDropout2d",
    "FieldLayer",
    "Gate2d",
    "GlobalAvgPool2d",
    "GroupConv2d",
    "GroupPool2d",
    "MaxPool2d",
    "NormActivation2d",
    "NormPool2d",
    "Pointwise2d",
    "Residual",
    "Restrict2d",
    "Sequential",
    "Upsample2d",
]
