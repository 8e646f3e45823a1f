"""Folders of image files: `class/a.jpg`, `train/class/a.jpg`, or no labels at all."""

import logging
import os
import re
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
    names = [Path(os.fsencode(file.relative_to(root)).decode(errors="replace")) for file in files]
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
    split_of = _split_folders(root, set(folders) - {()})
    if not split_of:
        return ["train"] * len(folders), [parts[0] if parts else None for parts in folders]
    return [split_of[parts[0]] if parts else "train" for parts in folders], [
        parts[1] if len(parts) > 1 and "unlabel" not in parts[0].casefold() else None
        for parts in folders
    ]


def _split_folders(root: Path, folders: set[tuple[str, ...]]) -> dict[str, str]:
    """Return the split of each top folder, or nothing if those folders are classes."""
    tops = {parts[0] for parts in folders}
    split_of = {  # Such as training_set, or test2017.
        top: SPLIT_NAMES[word]
        for top in tops
        for word in re.findall(r"[^\W\d_]+", top.casefold())
        if word in SPLIT_NAMES
    }
    exact = {top for top in tops if top.casefold() in SPLIT_NAMES}
    if exact == tops or (split_of.keys() == tops and len(set(split_of.values())) > 1):
        return split_of
    # One such name is a class (bus, car, train), unless it has classes of its own.
    if len({parts[:2] for parts in folders if parts[0] in exact}) > 1:
        raise InputError(
            f"{root} has the split {min(exact)!r}, and beside it {min(tops - exact)!r}, which also "
            "holds images. Move that into a split, or out of the folder."
        )
    return {}
