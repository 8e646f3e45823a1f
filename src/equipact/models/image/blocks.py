"""Pieces that the image networks share."""

import math
from typing import Any

from torch import nn

from equipact.groups import Polygon
from equipact.laws import Rep, regular
from equipact.nn.image import (
    FieldBatchNorm2d,
    GlobalAvgPool2d,
    GroupConv2d,
    GroupPool2d,
)


def normalised(
    group: Polygon, source: Rep, target: Rep, size: int, **options: Any
) -> list[nn.Module]:
    """A convolution and its batch norm."""
    convolution = GroupConv2d(group, source, target, size, bias=False, **options)
    return [convolution, FieldBatchNorm2d(group, target)]


def activated(
    group: Polygon, source: Rep, target: Rep, size: int, **options: Any
) -> list[nn.Module]:
    """A convolution, batch norm and ReLU."""
    return [*normalised(group, source, target, size, **options), nn.ReLU(inplace=True)]


def invariant_features(group: Polygon, fields: int) -> list[nn.Module]:
    """Regular fields to (N, fields): the maximum over the group, then the mean over pixels."""
    pool = GroupPool2d(group, fields * regular)
    return [pool, GlobalAvgPool2d(group, pool.out_law)]


def matched_fields(group: Polygon, width: int) -> int:
    """The number of regular fields with as many weights as `width` plain channels have."""
    return max(1, round(width / math.sqrt(len(group.elements()))))
