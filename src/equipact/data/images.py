"""Reading one image file, and fitting pixels to a shape."""

import os
import warnings
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from equipact.errors import InputError

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"),
    *(".jpe", ".pbm", ".pnm"),
    # Not read, but listed so that a folder's are named, not passed over.
    *(".heic", ".heif", ".avif", ".jp2", ".jxl", ".dcm"),
)
MAX_PIXELS = 64_000_000

Shape = tuple[int, int, int]

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SIDEWAYS = (5, 6, 7, 8)
_LUMA = (0.299, 0.587, 0.114)


def read_image(path: str | os.PathLike[str], *, channels: int | None = None) -> Tensor:
    """Read an image as float32 (channels, height, width) in [0, 1], upright as a viewer shows it.

    Grey files have one channel and all others three, unless `channels` asks for 1 or 3.
    Transparent parts lie on white. A floating-point TIFF keeps its values.
    """
    pixels, (own, height, width) = decode(Path(path).expanduser())
    return fit(pixels, (channels or own, height, width))


def decode(path: Path, least: int | None = None) -> tuple[Tensor, Shape]:
    """Return a file's pixels, and their shape at full size.

    With `least`, a JPEG is decoded at a smaller scale, which is faster, down to that many pixels.
    """
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as stream,  # Given a name, Pillow scrambles a sideways grey TIFF.
            Image.open(stream, formats=_FORMATS) as file,
        ):
            width, height = file.size
            if width * height > MAX_PIXELS:
                raise ValueError(f"it has more than {MAX_PIXELS:,} pixels, the limit")
            drafted = least is not None and file.draft(None, (least, least))
            if file.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS:
                width, height = height, width
            file.info.pop("exif", None)  # Or Pillow writes the tags again, and fails on odd ones.
            pixels = as_pixels(ImageOps.exif_transpose(file))
    except Exception as error:  # Pillow's readers raise every kind of exception on bad bytes.
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(
            f"Cannot read the image {path}: {reason}. Save it again as PNG or JPEG."
        ) from None
    if not drafted:
        _, height, width = pixels.shape
    return pixels, (len(pixels), height, width)


def check_white(low: float, high: float, place: object) -> None:
    """Refuse numbers that are not pixels from 0 to 1, but for what resampling may have left."""
    if not -0.01 <= low <= high <= 1.01:
        raise InputError(
            f"{place} has values from {low:g} to {high:g}, so its white level is unknown. "
            "Save it as uint8 or uint16, or as floats from 0 to 1."
        )


def as_pixels(picture: Image.Image) -> Tensor:
    """Return a Pillow image as float32 (1 or 3, height, width)."""
    if picture.mode == "F":
        values = np.array(picture)
        if not np.isfinite(values).all():
            raise ValueError("some pixels are NaN or infinite")
    elif picture.mode.startswith("I"):
        values = np.asarray(picture, np.float32) / 65_535
        if values.min() < 0 or values.max() > 1:
            raise ValueError("its pixels are signed, or have more than 16 bits")
    else:
        mode = "L" if picture.mode in ("1", "L", "LA") else "RGB"
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        values = np.asarray(picture.convert(mode), np.float32) / 255
    return torch.from_numpy(np.atleast_3d(values)).movedim(-1, 0)


def fit(pixels: Tensor, shape: Shape) -> Tensor:
    """Scale and crop (C, H, W) about its centre, with antialiasing, and match the channels.

    For a square shape this commutes with flips and quarter turns, whatever the parity of H - W.
    """
    channels, height, width = shape
    if len(pixels) > channels:
        pixels = torch.einsum("chw,c->hw", pixels, pixels.new_tensor(_LUMA))[None]
    if pixels.shape[1:] != (height, width):
        planes = [
            ImageOps.fit(Image.fromarray(plane), (width, height), Image.Resampling.BILINEAR)
            for plane in pixels.numpy()
        ]
        pixels = torch.from_numpy(np.stack([np.asarray(plane) for plane in planes]))
    return pixels.expand(shape).contiguous()
