"""The encoder alone, as a file that needs no Equipact."""

import json
from pathlib import Path
from typing import Any, cast

import safetensors
import safetensors.torch
import torch

from equipact.errors import InputError
from equipact.ssl.model.encoders import Encoder
from equipact.ssl.model.learner import TrainedEncoder

FORMAT = 1
_HEADER = "equipact-encoder"


def write_export(path: Path, model: TrainedEncoder, name: str, width: int | None) -> dict[str, Any]:
    """Write the backbone's state dict, and return what a .safetensors file's header says of it."""
    encoder = cast(Encoder, model.learner.encoder)
    facts = {"format": FORMAT, "encoder": name, "width": width, "size": model.size}
    for key, values in encoder.named_buffers(recurse=False):
        facts[key] = [float(f"{value:.7g}") for value in values.flatten().tolist()]
    state = {
        key: value.clone(memory_format=torch.contiguous_format)
        for key, value in encoder.backbone.state_dict().items()
    }
    if path.suffix.lower() == ".safetensors":
        path.write_bytes(safetensors.torch.save(state, {_HEADER: json.dumps(facts)}))
    else:
        torch.save(state, path)
    return facts


def read_export(path: Path) -> tuple[str, int, dict[str, Any]]:
    """Return an exported encoder's name, its image size, and its options for `build_encoder`."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            facts = json.loads((file.metadata() or {})[_HEADER])
        version, width = facts["format"], facts["width"]
        scaling = {key: [*map(float, facts[key])] for key in ("mean", "deviation")}
        options = {"width": width and int(width), "channels": len(scaling["mean"]), **scaling}
        found = str(facts["encoder"]), int(facts["size"]), options
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError):
        raise InputError(
            f"{path} does not say which encoder it holds. Name the encoder, and give the file as "
            f"its weights, as in: resnet50 --weights {path}"
        ) from None
    if version != FORMAT:
        raise InputError(f"{path} has format {version!r}. Upgrade Equipact to read it.")
    return found
