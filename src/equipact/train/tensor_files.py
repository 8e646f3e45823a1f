"""Safetensors files with a JSON record and a checksum, so that damage is noticed."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from equipact.errors import InputError
from equipact.train.storage import FORMAT, check_format, replacing


def write_tensors(path: Path, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
    """Write a safetensors file whose header holds a JSON record and a checksum of everything."""
    # The copy separates tied weights, which safetensors refuses.
    plain = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    text = json.dumps({"format": FORMAT, **record})
    header = {"equipact": text, "sha256": checksum(plain, text)}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(plain, header))


def read_tensors(path: Path, remedy: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the record that `write_tensors` stored."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in list(file.keys())}
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}. {remedy}") from error
    text = header.get("equipact", "")
    if header.get("sha256") != checksum(tensors, text):
        raise InputError(f"{path} is damaged or was edited: its checksum is wrong. {remedy}")
    record = json.loads(text)
    check_format(record.pop("format"), path)
    return tensors, record


def checksum(tensors: Mapping[str, Tensor], text: str) -> str:
    digest = hashlib.sha256(text.encode())
    for name, value in sorted(tensors.items()):
        digest.update(f"{name} {value.dtype} {list(value.shape)}".encode())
        if value.numel():
            digest.update(value.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
