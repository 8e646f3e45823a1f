"""Listing the images or volumes in a folder."""

import os
from pathlib import Path

from equipact.data.images import IMAGE_SUFFIXES
from equipact.data.rasters import RASTER_SUFFIXES
from equipact.data.run_files import belongs_to_run

_HIDDEN = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")


def raster_files(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """Return the pictures, NIfTI files and array files at any depth, but not hidden ones."""
    if (real := folder.resolve()) in above:  # A link back to a folder that holds it.
        return []
    found = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(_HIDDEN):
            continue
        if entry.is_dir():
            found += raster_files(Path(entry), above | {real})
        elif entry.name.lower().endswith(RASTER_SUFFIXES) and not belongs_to_run(Path(entry)):
            found.append(Path(entry))
    return found


def is_picture(path: Path) -> bool:
    return path.name.lower().endswith(IMAGE_SUFFIXES)
