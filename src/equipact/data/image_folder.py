"""Folders of image files: `class/a.jpg`, `train/class/a.jpg`, or no labels at all."""

import hashlib
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from equipact.data.image_set import CROPPED, SPLIT_NAMES, ImageSet, common_shape, number_classes
from equipact.data.images import (
    IMAGE_SUFFIXES,
    Decoded,
    Shape,
    channel_notes,
    check_white,
    decode,
    fit,
)
from equipact.data.run_files import belongs_to_run
from equipact.errors import InputError
from equipact.utils.notices import notify
from equipact.utils.progress import track

CACHE_BYTES = 2**29

_HIDDEN = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
_UNLABELLED = re.compile("unlabell?ed", re.IGNORECASE)
_MISREAD = (
    "this run was trained by an earlier release, which misread such a TIFF's bands, pages or bits. "
    "It is read as it was then. Train a new run to use all of it."
)


@dataclass
class _Files:
    """Reads files when they are asked for, and keeps the first `CACHE_BYTES` of the results."""

    paths: list[Path]
    legacy: bool = False
    kept: dict[tuple[int, Shape], Tensor] = field(default_factory=dict)
    kept_bytes: int = 0

    def read(self, rows: np.ndarray, shape: Shape) -> Tensor:
        return torch.stack([self._read_one(int(row), shape) for row in rows])

    def fingerprint(self, row: int) -> bytes:
        return hashlib.blake2b(self.paths[row].read_bytes(), digest_size=16).digest()

    def _read_one(self, row: int, shape: Shape) -> Tensor:
        if (row, shape) in self.kept:
            return self.kept[row, shape]
        pixels = fit(decode(self.paths[row], 4 * max(shape[1:]), legacy=self.legacy).pixels, shape)
        if self.kept_bytes + pixels.nbytes <= CACHE_BYTES:
            self.kept[row, shape] = pixels
            self.kept_bytes += pixels.nbytes
        return pixels


def read_folder(path: Path, channels: int | None = None, *, legacy: bool = False) -> ImageSet:
    """List a folder's images, or one file. Each is decoded once now, to find the unreadable."""
    root, found = (path, _walk(path)) if path.is_dir() else (path.parent, [path])
    if not found:
        raise InputError(f"{path} holds no images ({', '.join(IMAGE_SUFFIXES[:3])} and the like).")
    files, shapes, skipped = [], [], []
    noted: defaultdict[str, list[Path]] = defaultdict(list)
    for file in track(found, "Reading images", len(found)):
        try:
            image = decode(file, 1, legacy=legacy)
        except InputError as error:
            skipped.append(str(error))
            continue
        check_white(image.pixels.min().item(), image.pixels.max().item(), file)
        files.append(file)
        shapes.append(image.shape)
        for note in [_MISREAD] if legacy and _is_misread(file, image) else set(image.notes):
            noted[note].append(file)
    if not files:
        raise InputError(skipped[0] + " No other image there can be read." * (len(skipped) > 1))
    for message in skipped:
        notify(f"Skipped: {message}")
    shape = common_shape(shapes, channels)
    for file, (own, height, width) in zip(files, shapes, strict=True):
        for note in channel_notes(own, shape[0], file):
            noted[note].append(file)
        if height * shape[2] != width * shape[1]:
            noted[CROPPED].append(file)
    for note, (first, *others) in noted.items():
        notify(f"{first}{f' and {len(others):,} more' if others else ''}: {note}")
    names = [Path(os.fsencode(file.relative_to(root)).decode(errors="replace")) for file in files]
    splits, classes = _layout(root, [name.parts[:-1] for name in names])
    return ImageSet(
        _Files([file.absolute() for file in files], legacy),
        shape,
        np.arange(len(files)),
        np.array([name.as_posix() for name in names], dtype=object),
        np.array(splits),
        *number_classes(classes),
        tuple(skipped),
    )


def _is_misread(file: Path, image: Decoded) -> bool:
    if file.suffix.lower() not in (".tif", ".tiff"):
        return False
    whole = decode(file)
    return whole.shape != image.shape or not torch.allclose(whole.pixels, image.pixels, atol=1e-4)


def _walk(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    if (real := folder.resolve()) in above:  # A link back to a folder that holds it.
        return []
    found = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(_HIDDEN):
            continue
        if entry.is_dir():
            found += _walk(Path(entry), above | {real})
        elif entry.name.lower().endswith(IMAGE_SUFFIXES) and not belongs_to_run(Path(entry)):
            found.append(Path(entry))
    return found


def _layout(root: Path, folders: list[tuple[str, ...]]) -> tuple[list[str], list[str | None]]:
    """Return each image's split and class, from the folders that it lies in."""
    split_of = _split_folders(root, set(folders) - {()})
    splits = [split_of.get(parts[0], "train") if parts else "train" for parts in folders]
    depth = 1 if split_of else 0
    return splits, [
        parts[depth]
        if len(parts) > depth and not any(map(_UNLABELLED.search, parts[: depth + 1]))
        else None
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
    # Names that only contain a split's, such as "train station", count if there are two kinds.
    named = set(split_of) if len(set(split_of.values())) > 1 else exact
    if named == tops:
        return split_of
    # One such name is a class (bus, car, train), unless it has classes of its own.
    suspects = {top for top in named if not _UNLABELLED.search(top)}
    inside = {parts[:2] for parts in folders if parts[0] in suspects}
    if len(inside) > (1 if suspects <= exact else len(suspects)):
        raise InputError(
            f"{root} has the split {min(named)!r}, and beside it {min(tops - named)!r}, which also "
            "holds images. Move that into a split, or out of the folder."
        )
    return {}
