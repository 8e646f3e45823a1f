"""Readers for users' files: structures, arrays, graphs and images.

Names resolve on first use, so that the command line can check paths without importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from equipact.data.image_set import ImageSet
    from equipact.data.image_sources import read_images
    from equipact.data.images import read_image
    from equipact.data.rasters import read_volume
    from equipact.data.structure import Structure
    from equipact.data.structures import read_structures

__all__ = ["ImageSet", "Structure", "read_image", "read_images", "read_structures", "read_volume"]

_HOME = {
    "ImageSet": "image_set",
    "Structure": "structure",
    "read_image": "images",
    "read_images": "image_sources",
    "read_structures": "structures",
    "read_volume": "rasters",
}


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOME[name]}"), name)
