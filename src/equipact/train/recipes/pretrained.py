"""A classifier on a pretrained backbone, made invariant by averaging its logits."""

from collections import OrderedDict
from pathlib import Path
from typing import Any, cast

from torch import nn

from equipact.contracts import Contract
from equipact.data.channel_statistics import ChannelStatistics
from equipact.groups import Group
from equipact.laws import image, scalar
from equipact.ssl.model.backbones import build_encoder, load_backbone
from equipact.ssl.model.encoders import Encoder, feature_width
from equipact.symmetrize import GroupAverage


def averaged_classifier(
    name: str, group: Group, shape: list[int], classes: int, own: ChannelStatistics | None
) -> GroupAverage:
    """Build it without its pretrained weights, so that loading a run downloads nothing."""
    scaling: dict[str, Any] = {"mean": own.mean, "deviation": own.deviation} if own else {}
    encoder = build_encoder(name, channels=shape[0], **scaling)
    head = nn.Linear(feature_width(encoder, shape[0], min(shape[1:])), classes)
    network = nn.Sequential(OrderedDict(encoder=encoder, head=head))
    return GroupAverage(network, Contract(group, inputs=image, outputs=scalar), batched=True)


def encoder_of(model: nn.Module) -> Encoder:
    return cast(Encoder, model.get_submodule("model.encoder"))


def load_pretrained(model: nn.Module, name: str, weights: Path | None) -> None:
    """Fill the backbone from a file, or else from torchvision's or timm's download."""
    encoder = encoder_of(model)
    if weights:
        load_backbone(encoder.backbone, weights, name)
    else:
        source = build_encoder(name, pretrained=True, channels=encoder.channels)
        encoder.backbone.load_state_dict(source.backbone.state_dict())
