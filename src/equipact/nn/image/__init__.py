"""Group and steerable layers for images and volumes, exact on the grid at every size."""

from equipact.nn.image.activations import (
    Gate2d,
    Gate3d,
    NormActivation2d,
    NormActivation3d,
    Pointwise2d,
    Pointwise3d,
)
from equipact.nn.image.containers import Concat, Residual, Sequential
from equipact.nn.image.convolution import GroupConv2d, GroupConv3d
from equipact.nn.image.layer import FieldLayer
from equipact.nn.image.normalization import (
    FieldBatchNorm2d,
    FieldBatchNorm3d,
    FieldDropout2d,
    FieldDropout3d,
)
from equipact.nn.image.pooling import (
    AvgPool2d,
    AvgPool3d,
    BlurPool2d,
    BlurPool3d,
    GlobalAvgPool2d,
    GlobalAvgPool3d,
    GroupPool2d,
    GroupPool3d,
    MaxPool2d,
    MaxPool3d,
    NormPool2d,
    NormPool3d,
)
from equipact.nn.image.retyping import ConcatReLU2d, Restrict2d
from equipact.nn.image.upsampling import Upsample2d, Upsample3d

__all__ = [
    "AvgPool2d",
    "AvgPool3d",
    "BlurPool2d",
    "BlurPool3d",
    "Concat",
    "ConcatReLU2d",
    "FieldBatchNorm2d",
    "FieldBatchNorm3d",
    "FieldDropout2d",
    "FieldDropout3d",
    "FieldLayer",
    "Gate2d",
    "Gate3d",
    "GlobalAvgPool2d",
    "GlobalAvgPool3d",
    "GroupConv2d",
    "GroupConv3d",
    "GroupPool2d",
    "GroupPool3d",
    "MaxPool2d",
    "MaxPool3d",
    "NormActivation2d",
    "NormActivation3d",
    "NormPool2d",
    "NormPool3d",
    "Pointwise2d",
    "Pointwise3d",
    "Residual",
    "Restrict2d",
    "Sequential",
    "Upsample2d",
    "Upsample3d",
]
