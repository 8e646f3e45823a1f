"""Pieces that the image networks share, for as many spatial axes as their group has."""

import math
from typing import Any

from torch import nn

from equipact.groups import C, D, Group
from equipact.laws import Rep, direct_sum, parse_rep, quotient, regular
from equipact.nn import image
from equipact.nn.image.fields import preserves_grid

_EDGE = (1, 1, 0)  # the axis through the middle of one of the cube's edges


def layer(name: str, group: Group, *arguments: Any, **options: Any) -> image.FieldLayer:
    """Build the 2d or 3d layer of this name, as the group's dimension asks."""
    built: image.FieldLayer = getattr(image, f"{name}{group.dim}d")(group, *arguments, **options)
    return built


def normalised(
    group: Group, source: Rep, target: Rep, size: int, **options: Any
) -> list[nn.Module]:
    """A convolution and its batch norm."""
    convolution = layer("GroupConv", group, source, target, size, bias=False, **options)
    return [convolution, layer("FieldBatchNorm", group, target)]


def activated(group: Group, source: Rep, target: Rep, size: int, **options: Any) -> list[nn.Module]:
    """A convolution, batch norm and ReLU."""
    return [*normalised(group, source, target, size, **options), nn.ReLU(inplace=True)]


def invariant_features(group: Group, law: Rep) -> list[nn.Module]:
    """Fields to (N, fields): the maximum over each field's channels, then the mean over pixels."""
    pool = layer("GroupPool", group, law)
    return [pool, layer("GlobalAvgPool", group, pool.out_law)]


def hidden_field(group: Group, field: Rep | str | None) -> Rep:
    """The given field, or regular, or under the cube's groups one channel for each of 12 edges."""
    if field is not None:
        return parse_rep(field)
    elements = group.elements()
    if not preserves_grid(group) or sum(g.det > 0 for g in elements) < 24:
        return regular
    return quotient(D(2, _EDGE) if len(elements) == 48 else C(2, _EDGE))


def field_count(group: Group, field: Rep, width: int) -> int:
    """How many fields stand for `width` plain channels.

    In an image they have as many weights. In a volume, where arithmetic is the limit, they have as
    many channels, rounded up.
    """
    size = field.size(group)
    if group.dim == 3:
        return math.ceil(width / size)
    return max(1, round(width / math.sqrt(size**2 / len(group.elements()))))


def copies(count: int, field: Rep) -> Rep:
    """`count * field`, with the fields of each kind side by side."""
    return direct_sum((count * n, kind) for n, kind in field.fields)
