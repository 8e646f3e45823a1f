"""Residual classifiers in the CIFAR layout: three stages, each half the size and twice as wide."""

from collections.abc import Iterator

from torch import nn

from equipact.errors import InputError
from equipact.groups import C, D, Group, Polygon
from equipact.laws import Rep, direct_sum, irrep, pseudoscalar, quotient, regular, scalar, vector
from equipact.models.image.blocks import activated, invariant_features, matched_fields, normalised
from equipact.nn.image import NormActivation2d, Residual, Sequential
from equipact.nn.image.fields import planar_group
from equipact.utils.arguments import whole_number


def _stages(group: Polygon, depth: int, width: int) -> Iterator[tuple[int, int]]:
    """Yield the regular fields and the stride of each block."""
    blocks, rest = divmod(whole_number("depth", depth, 8) - 2, 6)
    if rest:
        raise InputError(
            f"depth must be 6n + 2, such as {depth - rest} or {depth - rest + 6}; got {depth}."
        )
    for stage in range(3):
        fields = matched_fields(group, whole_number("width", width) * 2**stage)
        for block in range(blocks):
            yield fields, 2 if stage and not block else 1


def _block(
    group: Polygon, source: Rep, inner: Rep, target: Rep, size: int, stride: int
) -> Residual:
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
    ) -> None:
        polygon, pixels = planar_group(group), whole_number("in_channels", in_channels) * scalar
        stages = list(_stages(polygon, depth, width))
        layers, fields = self._trunk(polygon, pixels, stages, kernel_size)
        head = nn.Linear(fields, whole_number("classes", classes))
        super().__init__(*layers, *invariant_features(polygon, fields), head)

    @staticmethod
    def _trunk(
        group: Polygon, pixels: Rep, stages: list[tuple[int, int]], size: int
    ) -> tuple[list[nn.Module], int]:
        """Return the layers before the pools, and how many regular fields they give."""
        raise NotImplementedError


class GroupResNet(_ResNet):
    """A ResNet of regular fields: (N, C, H, W) of any size to (N, classes) invariant logits.

    C(4) gives the p4 network, D(4) the p4m one, and C(1) a plain ResNet. `width` is that of the
    plain network with about as many weights.

    >>> import torch
    >>> GroupResNet("D(4)", depth=8)(torch.randn(2, 3, 32, 31)).shape
    torch.Size([2, 10])
    """

    @staticmethod
    def _trunk(
        group: Polygon, pixels: Rep, stages: list[tuple[int, int]], size: int
    ) -> tuple[list[nn.Module], int]:
        law = stages[0][0] * regular
        layers = activated(group, pixels, law, size)
        for fields, stride in stages:
            source, law = law, fields * regular
            layers += [_block(group, source, law, law, size, stride), nn.ReLU(inplace=True)]
        return layers, fields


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
        group: Polygon, pixels: Rep, stages: list[tuple[int, int]], size: int
    ) -> tuple[list[nn.Module], int]:
        law = _mixture(group, stages[0][0])
        layers = normalised(group, pixels, law, size)
        for fields, stride in stages:
            source, law = law, _mixture(group, fields)
            block = _block(group, source, fields * regular, law, size, stride)
            layers += [block, NormActivation2d(group, law)]
        return [*layers, *activated(group, law, 2 * fields * regular, 1)], 2 * fields


def _mixture(group: Polygon, fields: int) -> Rep:
    """Return a type with about the channels of `fields` regular fields, half of them regular."""
    others: list[Rep] = [scalar, vector]
    if group.mirrors:
        others += [pseudoscalar, quotient(D(1))]
    elif group.order % 2 == 0:
        others.append(quotient(C(2)))
    if group.order >= 4:
        others.append(irrep(2))
    share = fields * regular.size(group) / 2 / sum(kind.size(group) for kind in others)
    return direct_sum(
        [(max(1, fields // 2), regular), *((max(1, round(share)), k) for k in others)]
    )
