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
from equipact.data.nifti import NIFTI_SUFFIXES
from equipact.data.paths import Sources, existing_paths, paths_of
from equipact.data.rasters import suffix_of
from equipact.errors import InputError

_ONE_IMAGE = (*IMAGE_SUFFIXES, *NIFTI_SUFFIXES)


def read_images(
    path: Sources,
    *,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    dataset: str | None = None,
    dim: int | None = None,
) -> ImageSet:
    """Open a folder of images, one image, or an array file; or with `dataset`, a torchvision set.

    A list of paths gives one set. Sub-folders name the classes, under optional `train`, `val` and
    `test` folders. Files are read a batch at a time. Hidden files are ignored, and an unreadable
    one is skipped. That is logged, as is whatever is dropped, cropped or blended.
    Batches are (N, channels, size, size), scaled and cropped about the centre. By default the
    images keep the size that they share, or else take their median shorter side.

    NIfTI files, and arrays with five axes, are volumes: (N, channels, D, H, W). With `dim=3`, so
    are TIFF stacks and arrays with no channel axis, which otherwise hold the bands of images.

    >>> images = read_images("photos", size=64).split("train")  # doctest: +SKIP
    >>> images.batch([0, 1])["image"].shape  # doctest: +SKIP
    torch.Size([2, 3, 64, 64])
    """
    return open_images(path, dataset, channels, dim).resized(size)


def open_images(
    sources: Sources,
    dataset: str | None,
    channels: int | None,
    dim: int | None = None,
    *,
    legacy: bool = False,
) -> ImageSet:
    """`legacy` reads TIFF files as release 0.1 did, for the runs that it trained."""
    if dim not in (None, 2, 3):
        raise InputError(f"dim is 2 for images or 3 for volumes, got {dim!r}.")
    if dataset is not None:
        root, *others = paths_of(sources)
        if others:
            raise InputError("With --dataset, give one folder: where torchvision keeps it.")
        return read_catalogue(dataset, root).resized(channels=channels)
    paths = existing_paths(sources)
    parts = [_open(path, channels, dim, legacy) for path in paths]
    if len(parts) == 1:
        return parts[0]
    for place, (path, part) in enumerate(zip(paths, parts, strict=True)):
        is_image = suffix_of(path) in _ONE_IMAGE
        names = [path.as_posix() if is_image else f"{path.as_posix()}/{n}" for n in part.names]
        parts[place] = replace(part, names=np.array(names, dtype=object))
    return concatenate(parts, list(dict.fromkeys(c for part in parts for c in part.classes)))


def _open(path: Path, channels: int | None, dim: int | None, legacy: bool) -> ImageSet:
    if path.is_dir() or suffix_of(path) in _ONE_IMAGE:
        return read_folder(path, channels, dim, legacy=legacy)
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return read_array_file(path, dim).resized(channels=channels)
    raise InputError(
        f"{path} is not a folder, an image or an array file ({', '.join(ARRAY_SUFFIXES)}). "
        "If it is an archive, unpack it first."
    )
