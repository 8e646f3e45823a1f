"""Folders of images or volumes: `class/a.jpg`, `train/class/a.jpg`, or no labels at all."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from equipact.data.arrays import ARRAY_SUFFIXES
from equipact.data.image_set import (
    CROPPED,
    SPLIT_NAMES,
    ImageSet,
    common_shape,
    is_cropped,
    number_classes,
)
from equipact.data.images import (
    IMAGE_SUFFIXES,
    Decoded,
    Shape,
    channel_notes,
    check_white,
    decode,
    fit,
    is_photo,
)
from equipact.data.nifti import NIFTI_SUFFIXES
from equipact.data.rasters import read_raster, suffix_of
from equipact.data.segmentation import Name, paired_masks
from equipact.data.tiff import TIFF_SUFFIXES
from equipact.data.walk import is_picture, raster_files
from equipact.errors import InputError, MissingExtraError
from equipact.utils.notices import notify
from equipact.utils.progress import track

CACHE_BYTES = 2**29

_LEAST_MASK_SHARE = 0.25
_UNLABELLED = re.compile("unlabell?ed", re.IGNORECASE)
_MISREAD = (
    "this run was trained by an earlier release, which misread such a TIFF's bands, pages or bits. "
    "It is read as it was then. Train a new run to use all of it."
)


@dataclass
class _Files:
    """Reads files when they are asked for, and keeps the first `CACHE_BYTES` of the results."""

    paths: list[Path]
    decode: Callable[[Path, int], Decoded]
    kept: dict[tuple[int, Shape], Tensor] = field(default_factory=dict)
    kept_bytes: int = 0

    def read(self, rows: np.ndarray, shape: Shape) -> Tensor:
        return torch.stack([self._read_one(int(row), shape) for row in rows])

    def fingerprint(self, row: int) -> bytes:
        return hashlib.blake2b(self.paths[row].read_bytes(), digest_size=16).digest()

    def _read_one(self, row: int, shape: Shape) -> Tensor:
        if (row, shape) in self.kept:
            return self.kept[row, shape]
        pixels = fit(self.decode(self.paths[row], 4 * max(shape[1:])).pixels, shape)
        if self.kept_bytes + pixels.nbytes <= CACHE_BYTES:
            self.kept[row, shape] = pixels
            self.kept_bytes += pixels.nbytes
        return pixels


def read_folder(
    path: Path, channels: int | None = None, dim: int | None = None, *, legacy: bool = False
) -> ImageSet:
    """List a folder's images, or one file. Each is decoded once now, to find the unreadable."""
    root = path if path.is_dir() else path.parent
    found, has_masks = _listed(root, dim) if path.is_dir() else ([path], False)
    read = partial(_decode, dim=dim, legacy=legacy)
    if not found and dim == 3:
        raise InputError(f"{path} holds no volumes: NIfTI files, TIFF stacks, or npy or npz files.")
    if not found:
        raise InputError(f"{path} holds no images ({', '.join(IMAGE_SUFFIXES[:3])} and the like).")
    files, shapes, skipped, spacings = [], [], [], set()
    noted: defaultdict[str, list[Path]] = defaultdict(list)
    for file in track(found, "Reading images", len(found)):
        try:
            image = read(file, 1)
        except MissingExtraError:
            raise
        except InputError as error:
            skipped.append(str(error))
            continue
        if is_photo(image.shape):
            check_white(image.pixels.min().item(), image.pixels.max().item(), file)
        files.append(file)
        spacings |= {image.spacing} if image.spacing else set()
        shapes.append(image.shape)
        for note in [_MISREAD] if legacy and _is_misread(file, image) else set(image.notes):
            noted[note].append(file)
    if not files:
        raise InputError(skipped[0] + " No other image there can be read." * (len(skipped) > 1))
    for message in skipped:
        notify(f"Skipped: {message}")
    shape = common_shape(shapes, channels)
    for file, (own, *sides) in zip(files, shapes, strict=True):
        for note in channel_notes(own, shape[0], file):
            noted[note].append(file)
        if is_cropped(sides, shape[1:]):
            noted[CROPPED].append(file)
    for note, (first, *others) in noted.items():
        notify(f"{first}{f' and {len(others):,} more' if others else ''}: {note}")
    names = [Path(os.fsencode(file.relative_to(root)).decode(errors="replace")) for file in files]
    if has_masks:
        splits = [Name.of(name).split for name in names]
        classes: list[str | None] = [None] * len(names)
    else:
        splits, classes = _layout(root, [name.parts[:-1] for name in names])
    return ImageSet(
        _Files([file.absolute() for file in files], read),
        shape,
        np.arange(len(files)),
        np.array([name.as_posix() for name in names], dtype=object),
        np.array(splits),
        *number_classes(classes),
        tuple(skipped),
        tuple(sorted(spacings)),
    )


def _is_misread(file: Path, image: Decoded) -> bool:
    if file.suffix.lower() not in TIFF_SUFFIXES:
        return False
    whole = decode(file)
    return whole.shape != image.shape or not torch.allclose(whole.pixels, image.pixels, atol=1e-4)


def _listed(root: Path, dim: int | None) -> tuple[list[Path], bool]:
    """Return a folder's files of one kind without their masks, and whether there were masks."""
    found = raster_files(root)
    # Arrays beside pictures are usually results, such as features.
    kinds = [
        [file for file in found if suffix_of(file) in suffixes]
        for suffixes in (
            NIFTI_SUFFIXES,
            TIFF_SUFFIXES if dim == 3 else IMAGE_SUFFIXES,
            ARRAY_SUFFIXES,
        )
    ]
    files = max(kinds[:2], key=len) or kinds[2]
    if others := [file for kind in kinds[:2] if kind is not files for file in kind]:
        notify(f"Skipped: {len(others):,} file(s) of another kind, such as {others[0]}.")
    masks = paired_masks(root, files)
    # A class may be called mask, but its files would not be named as nearly all the others are.
    if len(masks) < _LEAST_MASK_SHARE * len(files) or not masks:
        return files, False
    notify(
        f"{root} holds images with masks, such as {min(masks)}. The masks are left out, and are "
        "no class. To learn them, use: equipact train segment"
    )
    return [file for file in files if file not in masks], True


def _decode(file: Path, least: int, *, dim: int | None, legacy: bool) -> Decoded:
    if is_picture(file) and dim != 3:
        return decode(file, least, legacy=legacy)
    raster = read_raster(file)
    pixels, notes = raster.tensor(raster.arranged(dim)), list(raster.notes)
    if dim is None and len(raster.layouts) == 3 and not is_photo(pixels.shape):
        kind, other = ("volumes", 2) if pixels.ndim == 4 else ("the bands of images", 3)
        notes.append(f"arrays with three axes are read as {kind}. If not, give --dim {other}.")
    return Decoded(pixels, tuple(pixels.shape), notes, raster.spacing)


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
