"""`read_images`: one entry to folders, array files and public data sets."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from equipact.data.arrays import ARRAY_SUFFIXES
from equipact.data.image_arrays import read_array_file
from equipact.data.image_catalogue import read_catalogue
from equipact.data.image_folder import read_folder
from equipact.data.image_set import ImageSet, concatenate
from equipact.data.images import IMAGE_SUFFIXES
from equipact.data.paths import Sources, existing_paths, paths_of
from equipact.errors import InputError


def read_images(
    path: Sources,
    *,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    dataset: str | None = None,
) -> ImageSet:
    """Open a folder of images, one image, or an array file; or with `dataset`, a torchvision set.

    A list of paths gives one set. Sub-folders name the classes, under optional `train`, `val` and
    `test` folders. Files are read a batch at a time. Hidden files are ignored, and an unreadable
    one is skipped. That is logged, as is whatever is dropped, cropped or blended.
    Batches are (N, channels, size, size), scaled and cropped about the centre. By default the
    images keep the size that they share, or else take their median shorter side.

    >>> images = read_images("photos", size=64).split("train")  # doctest: +SKIP
    >>> images.batch([0, 1])["image"].shape  # doctest: +SKIP
    torch.Size([2, 3, 64, 64])
    """
    return open_images(path, dataset, channels).resized(size)


def open_images(
    sources: Sources, dataset: str | None, channels: int | None, *, legacy: bool = False
) -> ImageSet:
    """`legacy` reads TIFF files as release 0.1 did, for the runs that it trained."""
    if dataset is not None:
        root, *others = paths_of(sources)
        if others:
            raise InputError("With --dataset, give one folder: where torchvision keeps it.")
        return read_catalogue(dataset, root).resized(channels=channels)
    paths = existing_paths(sources)
    parts = [_open(path, channels, legacy) for path in paths]
    if len(parts) == 1:
        return parts[0]
    for place, (path, part) in enumerate(zip(paths, parts, strict=True)):
        is_image = path.suffix.lower() in IMAGE_SUFFIXES
        names = [path.as_posix() if is_image else f"{path.as_posix()}/{n}" for n in part.names]
        parts[place] = replace(part, names=np.array(names, dtype=object))
    return concatenate(parts, list(dict.fromkeys(c for part in parts for c in part.classes)))


def _open(path: Path, channels: int | None, legacy: bool) -> ImageSet:
    if path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES:
        return read_folder(path, channels, legacy=legacy)
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return read_array_file(path).resized(channels=channels)
    raise InputError(
        f"{path} is not a folder, an image or an array file ({', '.join(ARRAY_SUFFIXES)}). "
        "If it is an archive, unpack it first."
    )
