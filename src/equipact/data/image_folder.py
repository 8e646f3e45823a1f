"""Folders of image files: `class/a.jpg`, `train/class/a.jpg`, or no labels at all."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from equipact.data.image_set import SPLIT_NAMES, ImageSet, common_shape, number_classes
from equipact.data.images import IMAGE_SUFFIXES, Shape, decode, fit
from equipact.errors import InputError

CACHE_BYTES = 2**29

_HIDDEN = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
_log = logging.getLogger(__name__)


@dataclass
class _Files:
    """Reads files when they are asked for, and keeps the first `CACHE_BYTES` of the results."""

    paths: list[Path]
    kept: dict[tuple[int, Shape], Tensor] = field(default_factory=dict)
    kept_bytes: int = 0

    def read(self, rows: np.ndarray, shape: Shape) -> Tensor:
        return torch.stack([self._read_one(int(row), shape) for row in rows])

    def _read_one(self, row: int, shape: Shape) -> Tensor:
        if (row, shape) in self.kept:
            return self.kept[row, shape]
        pixels = fit(decode(self.paths[row], 4 * max(shape[1:]))[0], shape)
        if self.kept_bytes + pixels.nbytes <= CACHE_BYTES:
            self.kept[row, shape] = pixels
            self.kept_bytes += pixels.nbytes
        return pixels


def read_folder(path: Path) -> ImageSet:
    """List a folder's images, or one file. Each is decoded once now, to find the unreadable."""
    root, found = (path, _walk(path)) if path.is_dir() else (path.parent, [path])
    if not found:
        raise InputError(f"{path} holds no images ({', '.join(IMAGE_SUFFIXES[:3])} and the like).")
    files, shapes, skipped = [], [], []
    for file in found:
        try:
            shapes.append(decode(file, 1)[1])
            files.append(file)
        except InputError as error:
            skipped.append(str(error))
    if not files:
        raise InputError(skipped[0] + " No other image there can be read." * (len(skipped) > 1))
    for message in skipped:
        _log.warning("Skipped: %s", message)
    names = [file.relative_to(root) for file in files]
    splits, classes = _layout(root, [name.parts[:-1] for name in names])
    return ImageSet(
        _Files([file.absolute() for file in files]),
        common_shape(shapes),
        np.arange(len(files)),
        np.array([name.as_posix() for name in names], dtype=object),
        np.array(splits),
        *number_classes(classes),
        tuple(skipped),
    )


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    if (real := folder.resolve()) in above:  # A link back to a folder that holds it.
        return []
    found = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(_HIDDEN):
            continue
        if entry.is_dir():
            found += _walk(Path(entry), above | {real})
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            found.append(Path(entry))
    return found


def _layout(root: Path, folders: list[tuple[str, ...]]) -> tuple[list[str], list[str | None]]:
    """Return each image's split and class, from the folders that it lies in."""
    tops = {parts[0] for parts in folders if parts}
    others = sorted(top for top in tops if top.casefold() not in SPLIT_NAMES)
    # One such name among others is a class: bus, car, train.
    if others and len(tops) - len(others) > 1:
        raise InputError(
            f"{root} has folders for splits, and beside them {others[0]!r}, which also holds "
            "images. Move it into a split, or out of the folder."
        )
    if others:
        return ["train"] * len(folders), [parts[0] if parts else None for parts in folders]
    splits = [SPLIT_NAMES[parts[0].casefold()] if parts else "train" for parts in folders]
    return splits, [
        parts[1] if len(parts) > 1 and not parts[0].casefold().startswith("unlabel") else None
        for parts in folders
    ]
