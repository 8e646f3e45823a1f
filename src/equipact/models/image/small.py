"""Classifiers for small images, such as digits."""

from torch import nn

from equipact.groups import Group
from equipact.laws import Rep, regular, scalar
from equipact.models.image.blocks import activated, invariant_features
from equipact.nn.image import BlurPool2d, FieldDropout2d, GroupConv2d, MaxPool2d, Sequential
from equipact.nn.image.fields import planar_group
from equipact.utils.arguments import whole_number


class P4CNN(Sequential):
    """The group CNN of Cohen and Welling (arXiv 1602.07576): (N, C, H, W) to (N, classes) logits.

    Six unpadded 3x3 convolutions of `width` regular fields, a max-pool after the second, a 4x4
    convolution, and the maximum over the group. It takes images from 27x27 up, and averages the
    logits over what pixels remain. `dropout` drops whole fields.

    >>> sum(p.numel() for p in P4CNN().parameters())
    24620
    """

    least_side = 27

    def __init__(
        self,
        group: Group | str = "C(4)",
        *,
        in_channels: int = 1,
        classes: int = 10,
        width: int = 10,
        dropout: float = 0.0,
    ) -> None:
        polygon = planar_group(group)
        source: Rep = whole_number("in_channels", in_channels) * scalar
        hidden = whole_number("width", width) * regular
        layers: list[nn.Module] = []
        for index in range(6):
            layers += activated(polygon, source, hidden, 3, padding="valid")
            if index == 1:
                layers.append(MaxPool2d(polygon, hidden))
            else:
                layers.append(FieldDropout2d(polygon, hidden, dropout))
            source = hidden
        logits = whole_number("classes", classes) * regular
        layers.append(GroupConv2d(polygon, hidden, logits, 4, padding="valid"))
        super().__init__(*layers, *invariant_features(polygon, logits))


class Z2CNN(P4CNN):
    """P4CNN's plain twin, with about as many weights. Its contract is the trivial group C(1).

    >>> sum(p.numel() for p in Z2CNN().parameters())
    21630
    """

    def __init__(
        self, *, in_channels: int = 1, classes: int = 10, width: int = 20, dropout: float = 0.0
    ) -> None:
        super().__init__(
            "C(1)", in_channels=in_channels, classes=classes, width=width, dropout=dropout
        )


class SteerableCNN(Sequential):
    """A classifier for turns finer than the grid's: (N, C, H, W) to (N, classes) logits.

    Band-limited convolutions of `width` to 3 `width` regular fields with two Gaussian pools, then
    pooling over the group and the pixels, and a small perceptron. It takes images from 25x25 up.

    >>> import torch
    >>> SteerableCNN("C(8)", width=2)(torch.randn(3, 1, 28, 28)).shape
    torch.Size([3, 10])
    """

    least_side = 25

    def __init__(
        self,
        group: Group | str = "C(8)",
        *,
        in_channels: int = 1,
        classes: int = 10,
        width: int = 6,
        dropout: float = 0.0,
    ) -> None:
        polygon = planar_group(group)
        width = whole_number("width", width)
        first, second, third, last = (round(width * k) * regular for k in (1, 1.5, 2, 4))
        super().__init__(
            *activated(
                polygon, whole_number("in_channels", in_channels) * scalar, first, 7, padding=1
            ),
            BlurPool2d(polygon, first),
            *activated(polygon, first, second, 5, padding=1),
            *activated(polygon, second, second, 3),
            BlurPool2d(polygon, second),
            *activated(polygon, second, third, 3),
            FieldDropout2d(polygon, third, dropout),
            *activated(polygon, third, last, 5, padding="valid"),
            *invariant_features(polygon, last),
            *_perceptron(4 * width, classes, dropout),
        )


class StridedCNN(Sequential):
    """`SteerableCNN` with strides in place of its pools, so that the same time buys more fields.

    Five convolutions of `width` to 4 `width` regular fields. Strides alias, so train it with random
    rotations. It takes images from 27x27 up.

    >>> import torch
    >>> StridedCNN("C(8)", width=2)(torch.randn(3, 1, 28, 28)).shape
    torch.Size([3, 10])
    """

    least_side = 27

    def __init__(
        self,
        group: Group | str = "C(8)",
        *,
        in_channels: int = 1,
        classes: int = 10,
        width: int = 8,
        dropout: float = 0.0,
    ) -> None:
        polygon, width = planar_group(group), whole_number("width", width)
        source = whole_number("in_channels", in_channels) * scalar
        fine, coarse, last = (round(width * k) * regular for k in (1, 1.75, 4))
        super().__init__(
            *activated(polygon, source, fine, 7, stride=2, padding=2),
            *activated(polygon, fine, fine, 3, padding="valid"),
            *activated(polygon, fine, coarse, 5, stride=2, padding=1),
            *activated(polygon, coarse, coarse, 3),
            *activated(polygon, coarse, last, 5, padding="valid"),
            *invariant_features(polygon, last),
            *_perceptron(4 * width, classes, dropout),
        )


def _perceptron(features: int, classes: int, dropout: float) -> list[nn.Module]:
    return [
        nn.Linear(features, 2 * features),
        nn.ELU(),
        nn.Dropout(dropout),
        nn.Linear(2 * features, whole_number("classes", classes)),
    ]
