"""Encoders: modules from images in [0, 1] to features."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from equipact.errors import EquipactError, InputError, ModelError

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_DEVIATION = (0.229, 0.224, 0.225)


class SmallEncoder(nn.Sequential):
    """Four 3x3 convolutions, 1, 2, 4 and 8 times `width` wide: (B, C, H, W) to (B, 8 width).

    Their strides are 2, 2, 2 and 1. Each has batch norm and ReLU, and the pixels are averaged.

    >>> SmallEncoder(16)(torch.rand(2, 3, 32, 32)).shape
    torch.Size([2, 128])
    """

    def __init__(self, width: int = 32, *, channels: int = 3) -> None:
        layers: list[nn.Module] = []
        widths = (channels, width, 2 * width, 4 * width, 8 * width)
        for inputs, outputs, stride in zip(widths, widths[1:], (2, 2, 2, 1), strict=False):
            convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        super().__init__(*layers)
        self.to(memory_format=torch.channels_last)

    def forward(self, input: Tensor) -> Tensor:
        for layer in self:
            input = layer(input)
        return pooled(input)


class Encoder(nn.Module):
    """A backbone with its input normalisation: (B, C, H, W) to (B, d).

    `mean` and `deviation` have a number for each channel. By default they are ImageNet's.

    >>> Encoder(SmallEncoder(4))(torch.rand(2, 3, 32, 32)).shape
    torch.Size([2, 32])
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        mean: Sequence[float] = IMAGENET_MEAN,
        deviation: Sequence[float] = IMAGENET_DEVIATION,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("deviation", torch.tensor(deviation).view(-1, 1, 1))

    @property
    def channels(self) -> int:
        return len(self.mean)

    def normalise(self, images: Tensor) -> Tensor:
        return (images - self.mean).div_(self.deviation)

    def forward(self, images: Tensor) -> Tensor:
        return pooled(self.backbone(self.normalise(images)))


def pooled(output: object) -> Tensor:
    """Average a (B, d, H, W) map or (B, tokens, d) tokens to (B, d)."""
    if not isinstance(output, Tensor) or not 2 <= output.ndim <= 4:
        got = (
            f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        )
        raise InputError(
            "An encoder must return one tensor: (B, d), (B, tokens, d) or (B, d, H, W); "
            f"got {got}. Wrap it in a module that returns the features."
        )
    if output.ndim == 4:
        # As tokens, so that the gradient comes back channels-last, as the fast convolutions want.
        output = output.flatten(2).mT
    return output if output.ndim == 2 else output.mean(1)


def like_weights(images: Tensor, module: nn.Module) -> Tensor:
    """Move images to a module's device and float type."""
    weight = next(module.parameters(), None)
    return images if weight is None else images.to(weight)


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Run a module in eval mode without gradients, and restore each submodule's mode after."""
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes.items():
            part.training = training


def feature_width(encoder: nn.Module, channels: int, size: int) -> int:
    """Find d by calling the encoder once."""
    with frozen(encoder):
        try:
            output = encoder(like_weights(torch.zeros(2, channels, size, size), encoder))
        except EquipactError:
            raise
        except Exception as error:  # The user's own forward may raise anything.
            raise ModelError(
                f"The encoder cannot take {channels} x {size} x {size} images: "
                f"{type(error).__name__}: {error}\nFix it, or give the size that it was built for."
            ) from error
    return pooled(output).shape[1]
