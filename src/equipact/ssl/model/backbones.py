"""Encoders by name: the built-in ones, torchvision's, timm's, and the user's own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from equipact import user_code
from equipact.errors import InputError, require, suggest
from equipact.ssl.model.encoders import Encoder, SmallEncoder

RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
_OTHER_FORMS = "timm:NAME, group:D(4) or file.py:factory"


def build_encoder(name: str, *, width: int | None = None, pretrained: bool = False) -> Encoder:
    """Return the encoder of this name, for colour images in [0, 1].

    `name` is "small", a torchvision ResNet such as "resnet50", "timm:NAME", "group:GROUP" for our
    group ResNet, or "file.py:factory" for a function in a file that has already been imported.
    `width` is that of the first layer of "small" and "group:". `pretrained` downloads
    torchvision's or timm's weights.

    >>> import torch
    >>> build_encoder("small", width=8)(torch.rand(2, 3, 32, 32)).shape
    torch.Size([2, 64])
    """
    plain = name.casefold()
    kind, detail = plain.partition(":")[0], name.partition(":")[2]
    if width is not None and kind not in ("small", "group"):
        raise InputError(f"Only the small and group encoders take a width, not {name}.")
    if pretrained and kind not in (*RESNETS, "timm"):
        raise InputError(f"Only torchvision and timm have pretrained weights, not {name}.")
    sizes = {"width": width} if width else {}
    if user_code.names_file(name):
        return Encoder(_call_factory(name))
    if plain == "small":
        return Encoder(SmallEncoder(**sizes))
    if kind == "group":
        from equipact.models.image import GroupResNet

        classifier = GroupResNet(detail or "D(4)", **sizes)
        return Encoder(nn.Sequential(*list(classifier.children())[:-1]))
    if plain not in RESNETS and kind != "timm":
        hint = suggest(name, ("small", *RESNETS))
        raise InputError(f"There is no encoder {name!r}. {hint} Or give {_OTHER_FORMS}.")
    try:
        return _from_timm(detail, pretrained) if kind == "timm" else _resnet(plain, pretrained)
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


def _resnet(name: str, pretrained: bool) -> Encoder:
    models = require("torchvision.models", "vision")
    backbone = models.get_model(name, weights="DEFAULT" if pretrained else None)
    backbone.fc = nn.Identity()
    return Encoder(backbone)


def _from_timm(name: str, pretrained: bool) -> Encoder:
    try:
        import timm
    except ImportError as error:
        raise InputError("A timm: encoder needs timm. Run: pip install timm") from error
    if not timm.is_model(name):
        raise InputError(f"timm has no model {name!r}. {suggest(name, timm.list_models())[:200]}")
    backbone: Any = timm.create_model(name, pretrained=pretrained, num_classes=0)
    return Encoder(backbone, backbone.pretrained_cfg["mean"], backbone.pretrained_cfg["std"])
