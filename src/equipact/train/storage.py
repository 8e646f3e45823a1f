"""Files that are written whole or not at all, and tensor files that notice damage."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from equipact.errors import InputError
from equipact.render import to_json

FORMAT = 1
PARTIAL = ".partial-"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds."""
    partial = path.with_name(f"{PARTIAL}{os.getpid()}-{path.name}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno is None or error.filename not in (None, str(partial)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, data: Mapping[str, Any]) -> None:
    write_text(path, to_json(data) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read one of a run's JSON files, and check its format version."""
    try:
        data: dict[str, Any] = json.loads(path.read_text(encoding="utf-8-sig"))
        version = data["format"]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: it is not JSON in UTF-8: {error}") from error
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} was not written by Equipact: it states no format.") from error
    _check_format(version, path)
    return data


def _check_format(version: object, path: Path) -> None:
    if version != FORMAT:
        raise InputError(
            f"{path} has format {version!r}, and this Equipact reads format {FORMAT}. "
            "Upgrade Equipact to read it."
        )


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
    _check_format(record.pop("format"), path)
    return tensors, record


def checksum(tensors: Mapping[str, Tensor], text: str) -> str:
    digest = hashlib.sha256(text.encode())
    for name, value in sorted(tensors.items()):
        digest.update(f"{name} {value.dtype} {list(value.shape)}".encode())
        if value.numel():
            digest.update(value.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
