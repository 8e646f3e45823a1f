"""A convolutional encoder's last feature map of stride 16 or less: C4, in a ResNet."""

from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from equipact.errors import InputError, users_code
from equipact.ssl.model.encoders import frozen, like_weights

LARGEST_STRIDE = 16
_TRIAL = (96, 160)  # Not square, so that a channels-last map is not taken for a channels-first one.


class _Reached(Exception):
    """Ends a forward pass at the stage that is wanted. Its argument is that stage's output."""


def _stages(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the encoder's blocks, but not the layers inside a block."""
    for child in module.children():
        yield from _stages(child) if isinstance(child, nn.Sequential | nn.ModuleList) else [child]


def _unwrapped(module: nn.Module) -> nn.Module:
    """Look inside modules that only wrap another network."""
    children = list(module.children())
    is_wrapper = len(children) == 1 and list(children[0].children())
    return _unwrapped(children[0]) if is_wrapper else module


def find_stage(encoder: nn.Module) -> nn.Module:
    """Return the last block whose output is such a map, by calling the encoder once."""
    found: list[nn.Module] = []

    def note(stage: nn.Module, _: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim == 4:
            rows, columns = _TRIAL[0] / output.shape[2], _TRIAL[1] / output.shape[3]
            if round(rows) <= LARGEST_STRIDE and 0.8 < rows / columns < 1.25:
                found.append(stage)

    problem = "none of its blocks returns one"
    with ExitStack() as hooks, frozen(encoder):
        for stage in _stages(_unwrapped(encoder)):
            hooks.enter_context(stage.register_forward_hook(note))
        try:
            encoder(like_weights(torch.zeros(1, 3, *_TRIAL), encoder))
        except Exception as error:  # The user's own forward may raise anything.
            problem, found = f"it takes only one size of image ({error})", []
    if not found or found.count(found[-1]) > 1:
        raise InputError(
            "Detection needs an encoder with a (N, C, H, W) feature map, such as a ResNet, and "
            f"{'its last such block is called more than once' if found else problem}."
        )
    return found[-1]


def feature_map(encoder: nn.Module, stage: nn.Module, image: Tensor) -> Tensor:
    """Return the stage's (1, C, h, w) output for one (3, H, W) image. Later stages are not run."""

    def stop(_: nn.Module, __: object, output: Tensor) -> None:
        raise _Reached(output)

    with stage.register_forward_hook(stop), frozen(encoder), users_code("The encoder"):
        try:
            encoder(like_weights(image[None], encoder))
        except _Reached as reached:
            output: Tensor = reached.args[0]
            return output.float().contiguous()
    raise InputError(
        "The encoder skips some of its blocks for some images, so it has no fixed map."
    )
