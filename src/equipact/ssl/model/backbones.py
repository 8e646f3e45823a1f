"""Encoders by name: the built-in ones, torchvision's, timm's, and the user's own."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, cast

from torch import Tensor, nn

from equipact import user_code
from equipact.data.arrays import read_state_dict
from equipact.errors import InputError, require, suggest
from equipact.ssl.model.encoders import IMAGENET_DEVIATION, IMAGENET_MEAN, Encoder, SmallEncoder

RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
_CLASSIFIERS = ("fc.", "head.", "classifier.")
_OTHER_FORMS = "timm:NAME, group:D(4) or file.py:factory"


def build_encoder(
    name: str,
    *,
    width: int | None = None,
    pretrained: bool = False,
    channels: int = 3,
    mean: Sequence[float] | None = None,
    deviation: Sequence[float] | None = None,
) -> Encoder:
    """Return the encoder of this name, by default for colour images in [0, 1].

    `name` is "small", a torchvision ResNet such as "resnet50", "timm:NAME", "group:GROUP" for our
    group ResNet, or "file.py:factory" for a function in a file that has already been imported.
    `width` is that of the first layer of "small" and "group:". `pretrained` downloads
    torchvision's or timm's weights. For other `channels`, their first filters repeat. `mean` and
    `deviation` normalise each channel, in place of the network's usual values.

    >>> import torch
    >>> build_encoder("small", width=8)(torch.rand(2, 3, 32, 32)).shape
    torch.Size([2, 64])
    """
    backbone = _backbone(name, width, pretrained, channels)
    usual = getattr(backbone, "pretrained_cfg", {}) if name.casefold().startswith("timm:") else {}
    own = [usual.get("mean", IMAGENET_MEAN), usual.get("std", IMAGENET_DEVIATION)]
    own = [values if len(values) == channels else [fmean(values)] * channels for values in own]
    if {len(values) for values in (mean or own[0], deviation or own[1])} != {channels}:
        raise InputError(f"mean and deviation need a number for each of {channels} channel(s).")
    return Encoder(backbone, mean or own[0], deviation or own[1])


def load_backbone(backbone: nn.Module, weights: Path, name: str) -> None:
    """Load a state dict, without the classifier that it may have."""
    own = backbone.state_dict()
    stored = read_state_dict(weights).items()
    state = {k: v for k, v in stored if k in own or not k.startswith(_CLASSIFIERS)}
    first = next((key for key, value in own.items() if value.ndim == 4), "")
    if first in state and state[first].ndim == 4 and state[first].shape[1] == 3:
        state[first] = _for_channels(state[first], own[first].shape[1])
    try:
        backbone.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"{weights} does not fit {name}. {str(error)[:400]}") from None


def _for_channels(filters: Tensor, channels: int) -> Tensor:
    """Adapt a first layer's colour filters to another number of channels, as timm does."""
    if channels == 1:
        return filters.sum(1, keepdim=True)
    return filters.repeat(1, channels, 1, 1)[:, :channels] * (3 / channels)


def _backbone(name: str, width: int | None, pretrained: bool, channels: int) -> nn.Module:
    plain = name.casefold()
    kind, detail = plain.partition(":")[0], name.partition(":")[2]
    if width is not None and kind not in ("small", "group"):
        raise InputError(f"Only the small and group encoders take a width, not {name}.")
    if pretrained and kind not in (*RESNETS, "timm"):
        raise InputError(f"Only torchvision and timm have pretrained weights, not {name}.")
    sizes: dict[str, Any] = {"width": width} if width else {}
    if user_code.names_file(name):
        return _call_factory(name)
    if plain == "small":
        return SmallEncoder(**sizes, channels=channels)
    if kind == "group":
        from equipact.models.image import GroupResNet
        from equipact.nn.image.fields import planar_group

        classifier = GroupResNet(planar_group(detail or "D(4)"), in_channels=channels, **sizes)
        return nn.Sequential(*list(classifier.children())[:-1])
    if plain not in RESNETS and kind != "timm":
        hint = suggest(name, ("small", *RESNETS))
        raise InputError(f"There is no encoder {name!r}. {hint} Or give {_OTHER_FORMS}.")
    try:
        return (
            _from_timm(detail, pretrained, channels)
            if kind == "timm"
            else _resnet(plain, pretrained, channels)
        )
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot get {name}: {error}") from error


def import_factory(name: str | None) -> None:
    """Run the file of "file.py:factory". Call it only for a name that the user has typed."""
    if name and user_code.names_file(name):
        user_code.load_object(name)


def check_trusted(trusted: Sequence[str], encoders: Sequence[str]) -> None:
    """Refuse an `--encoder` that is the factory of none of these, and so would change nothing."""
    for given in trusted:
        if not any(user_code.is_same_factory(given, name) for name in encoders):
            raise InputError(
                f"--encoder only names the file.py:factory that a run was trained with, and "
                f"{given} is not that: the encoder here is {' and '.join(encoders) or 'none'}. "
                "To use another encoder, give it in place of the run."
            )


def _call_factory(name: str) -> nn.Module:
    """A run folder can name a factory, so this imports nothing: a shared run must run no code."""
    file = user_code.file_in(name)
    module = user_code.imported_file(file)
    if module is None:
        near = file.relative_to(Path.cwd()) if file.is_relative_to(Path.cwd()) else file
        raise InputError(
            f"This encoder is built by {name}, and loading runs no file on its own, nor takes "
            f"another {file.name} for it. If you trust it, add --encoder "
            f"{user_code.with_file(name, near)} to embed, export or evaluate; if it has moved, "
            f"give its new place. In Python, import {file.stem}."
        )
    backbone = user_code.call_factory(user_code.member(module, name), name)
    if not isinstance(backbone, nn.Module):
        raise InputError(f"{name} must return a torch module, not {type(backbone).__name__}.")
    return backbone


def _resnet(name: str, pretrained: bool, channels: int) -> nn.Module:
    models = require("torchvision.models", "vision")
    # As in STAR's release, each residual branch starts at zero.
    options = {"weights": "DEFAULT"} if pretrained else {"zero_init_residual": True}
    backbone: Any = models.get_model(name, **options)
    backbone.fc, first = nn.Identity(), backbone.conv1
    if channels != 3:
        first.weight = nn.Parameter(_for_channels(first.weight.detach(), channels))
        first.in_channels = channels
    return cast(nn.Module, backbone)


def _from_timm(name: str, pretrained: bool, channels: int) -> nn.Module:
    try:
        import timm
    except ImportError as error:
        raise InputError("A timm: encoder needs timm. Run: pip install timm") from error
    if not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}. {suggest(name, timm.list_models())[:200]}")
    return timm.create_model(name, pretrained=pretrained, num_classes=0, in_chans=channels)
