"""Reading one image file."""

import os
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from equipact.errors import InputError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
MAX_PIXELS = 64_000_000


def read_image(path: str | os.PathLike[str], channels: int | None = None) -> Tensor:
    """Read an image as float32 (channels, height, width) in [0, 1], upright as a viewer shows it.

    Grey files have one channel and all others three, unless `channels` asks for 1 or 3.
    Transparency is dropped. A floating-point TIFF keeps its values.
    """
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(Path(path)) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise InputError(f"it has more than {MAX_PIXELS:,} pixels, the limit")
            pixels = _as_floats(ImageOps.exif_transpose(opened), channels)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"Cannot read the image {path}: {error}. Save it again as PNG or JPEG."
        ) from None
    return pixels.expand(channels or -1, -1, -1).contiguous()


def _as_floats(picture: Image.Image, channels: int | None) -> Tensor:
    if picture.mode == "F" or picture.mode.startswith("I"):
        white = 1 if picture.mode == "F" else 65_535
    else:
        grey = channels == 1 or picture.mode in ("1", "L", "LA")
        picture, white = picture.convert("L" if grey else "RGB"), 255
    return torch.from_numpy(np.atleast_3d(np.asarray(picture, np.float32) / white)).movedim(-1, 0)
