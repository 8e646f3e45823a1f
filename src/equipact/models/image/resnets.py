"""Residual classifiers in the CIFAR layout: three stages, each half the size and twice as wide."""

from collections.abc import Iterator

from torch import nn

from equipact.errors import InputError
from equipact.groups import C, D, Group, Polygon
from equipact.laws import Rep, direct_sum, irrep, irreps, pseudoscalar, quotient, scalar, vector
from equipact.models.image.blocks import (
    activated,
    copies,
    field_count,
    hidden_field,
    invariant_features,
    layer,
    normalised,
)
from equipact.nn.image import Residual, Sequential
from equipact.nn.image.fields import grid_group
from equipact.utils.arguments import whole_number


def _stages(group: Group, field: Rep, depth: int, width: int) -> Iterator[tuple[int, int]]:
    """Yield the number of fields and the stride of each block."""
    blocks, rest = divmod(whole_number("depth", depth, 8) - 2, 6)
    if rest:
        raise InputError(
            f"depth must be 6n + 2, such as {depth - rest} or {depth - rest + 6}; got {depth}."
        )
    for stage in range(3):
        fields = field_count(group, field, whole_number("width", width) * 2**stage)
        for block in range(blocks):
            yield fields, 2 if stage and not block else 1


def _block(group: Group, source: Rep, inner: Rep, target: Rep, size: int, stride: int) -> Residual:
    body = Sequential(
        *activated(group, source, inner, size, stride=stride),
        *normalised(group, inner, target, size),
    )
    if stride == 1 and source == target:
        return Residual(body)
    return Residual(body, Sequential(*normalised(group, source, target, 1, stride=stride)))


class _ResNet(Sequential):
    def __init__(
        self,
        group: Group | str = "D(4)",
        *,
        in_channels: int = 3,
        classes: int = 10,
        depth: int = 20,
        width: int = 16,
        kernel_size: int = 3,
        field: Rep | str | None = None,
    ) -> None:
        group, pixels = grid_group(group), whole_number("in_channels", in_channels) * scalar
        field = hidden_field(group, field)
        stages = list(_stages(group, field, depth, width))
        layers, last = self._trunk(group, pixels, field, stages, kernel_size)
        if group.dim == 3:
            # A volume's trunk has few fields, and each would give one feature.
            source, last = last, copies(4 * width, field)
            layers += activated(group, source, last, 1)
        head = nn.Linear(sum(n for n, _ in last.fields), whole_number("classes", classes))
        super().__init__(*layers, *invariant_features(group, last), head)

    @staticmethod
    def _trunk(
        group: Group, pixels: Rep, field: Rep, stages: list[tuple[int, int]], size: int
    ) -> tuple[list[nn.Module], Rep]:
        """Return the layers before the pools, and the type that they give."""
        raise NotImplementedError


class GroupResNet(_ResNet):
    """A ResNet of regular fields: (N, C, H, W) of any size to (N, classes) invariant logits.

    C(4) gives the p4 network, D(4) the p4m one, and C(1) a plain ResNet. `width` is that of the
    plain network with about as many weights. A group of three dimensions takes (N, C, D, H, W).
    `width` then counts the first stage's channels. `field` is as in `UNet`.

    >>> import torch
    >>> GroupResNet("D(4)", depth=8)(torch.randn(2, 3, 32, 31)).shape
    torch.Size([2, 10])
    """

    @staticmethod
    def _trunk(
        group: Group, pixels: Rep, field: Rep, stages: list[tuple[int, int]], size: int
    ) -> tuple[list[nn.Module], Rep]:
        law = copies(stages[0][0], field)
        layers = activated(group, pixels, law, size)
        for fields, stride in stages:
            source, law = law, copies(fields, field)
            layers += [_block(group, source, law, law, size, stride), nn.ReLU(inplace=True)]
        return layers, law


class SteerableResNet(_ResNet):
    """A ResNet whose trunk mixes types: (N, C, H, W) of any size to (N, classes) invariant logits.

    The trunk carries regular, quotient, scalar, vector and frequency-2 fields, scaled by their
    length after each sum. Inside a block the fields are regular, where ReLU is legal. Under C(8)
    and finer groups, `kernel_size=5` keeps turns off the grid better.

    >>> import torch
    >>> SteerableResNet("D(4)", depth=8)(torch.randn(2, 3, 32, 31)).shape
    torch.Size([2, 10])
    """

    @staticmethod
    def _trunk(
        group: Group, pixels: Rep, field: Rep, stages: list[tuple[int, int]], size: int
    ) -> tuple[list[nn.Module], Rep]:
        law = _mixture(group, field, stages[0][0])
        layers = normalised(group, pixels, law, size)
        for fields, stride in stages:
            source, law = law, _mixture(group, field, fields)
            block = _block(group, source, copies(fields, field), law, size, stride)
            layers += [block, layer("NormActivation", group, law)]
        last = copies(2 * fields, field)
        return [*layers, *activated(group, law, last, 1)], last


def _mixture(group: Group, field: Rep, fields: int) -> Rep:
    """Return a type with about the channels of `fields` such fields, half of them of that kind."""
    others: list[Rep] = [scalar, vector]
    if isinstance(group, Polygon) and group.dim == 2:
        if group.mirrors:
            others += [pseudoscalar, quotient(D(1))]
        elif group.order % 2 == 0:
            others.append(quotient(C(2)))
        if group.order >= 4:
            others.append(irrep(2))
    else:
        others += irreps("2e").primitives
    share = fields * field.size(group) / 2 / sum(kind.size(group) for kind in others)
    half = copies(max(1, fields // 2), field)
    return direct_sum([*half.fields, *((max(1, round(share)), kind) for kind in others)])
