"""`read_images`: one entry to folders, array files and public data sets."""

import os
from collections.abc import Sequence
from pathlib import Path

from equipact.data.arrays import ARRAY_SUFFIXES
from equipact.data.image_arrays import read_array_file
from equipact.data.image_catalogue import read_catalogue
from equipact.data.image_folder import read_folder
from equipact.data.image_set import ImageSet
from equipact.data.images import IMAGE_SUFFIXES
from equipact.errors import InputError


def read_images(
    path: str | os.PathLike[str],
    *,
    size: int | Sequence[int] | None = None,
    channels: int | None = None,
    dataset: str | None = None,
) -> ImageSet:
    """Open a folder of images, one image, or an array file; or with `dataset`, a torchvision set.

    Sub-folders name the classes, under optional `train`, `val` and `test` folders. Files are read
    a batch at a time. Hidden files are ignored, and an unreadable one is logged and skipped.
    Batches are (N, channels, size, size), scaled and cropped about the centre. By default the
    images keep the size that they share, or else take their median shorter side.

    >>> images = read_images("photos", size=64).split("train")  # doctest: +SKIP
    >>> images.batch([0, 1])["image"].shape  # doctest: +SKIP
    torch.Size([2, 3, 64, 64])
    """
    source = Path(path).expanduser()
    if dataset is not None:
        images = read_catalogue(dataset, source)
    elif not source.exists():
        raise InputError(f"There is no file or folder {source}. Check the path.")
    elif source.is_dir() or source.suffix.lower() in IMAGE_SUFFIXES:
        images = read_folder(source)
    elif source.suffix.lower() in ARRAY_SUFFIXES:
        images = read_array_file(source)
    else:
        raise InputError(
            f"{source} is not a folder, an image or an array file ({', '.join(ARRAY_SUFFIXES)}). "
            "If it is an archive, unpack it first."
        )
    return images.resized(size, channels)


def origins(images: ImageSet, source: Path) -> set[str]:
    """Return an identifier for each image of `source`, with links and relative paths resolved."""
    if source.is_dir():
        return {os.path.realpath(source / name) for name in images.names}
    file = os.path.realpath(source)
    is_image = source.suffix.lower() in IMAGE_SUFFIXES
    return {file if is_image else f"{file}: {name}" for name in images.names}
