"""Reading one image file, and fitting pixels to a shape."""

import os
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from equipact.data.tiff import BLENDED, read_tiff
from equipact.errors import InputError
from equipact.utils.notices import notify

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"),
    *(".jpe", ".pbm", ".pnm"),
    # Not read, but listed so that a folder's are named, not passed over.
    *(".heic", ".heif", ".avif", ".jp2", ".jxl", ".dcm"),
)
MAX_PIXELS = 64_000_000

Shape = tuple[int, ...]  # (C, H, W), or (C, D, H, W)

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SIDEWAYS = (5, 6, 7, 8)
_LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class Decoded:
    """A file's pixels, their shape at full size, and what reading dropped or blended."""

    pixels: Tensor
    shape: Shape
    notes: list[str]
    spacing: tuple[float, ...] | None = None


def read_image(path: str | os.PathLike[str], *, channels: int | None = None) -> Tensor:
    """Read an image as float32 (channels, height, width) in [0, 1], upright as a viewer shows it.

    Grey files have one channel and colour files three, unless `channels` asks for 1 or 3. A TIFF
    has one for each band of each page, and keeps floating-point values. Transparent parts lie on
    white. Whatever is dropped or blended is logged.
    """
    image = decode(file := Path(path).expanduser())
    own, height, width = image.shape
    for note in dict.fromkeys([*image.notes, *channel_notes(own, channels or own, file)]):
        notify(f"{file}: {note}")
    return fit(image.pixels, (channels or own, height, width))


def decode(
    path: Path, least: int | None = None, *, legacy: bool = False, signed: bool = False
) -> Decoded:
    """With `least`, a JPEG is decoded faster, at a smaller scale, down to that many pixels.

    `legacy` gives a TIFF to Pillow, as for the runs of release 0.1. `signed` is `read_tiff`'s.
    """
    notes: list[str] = []
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as stream:
            if stream.peek(4)[:4] in _TIFF_STARTS and not legacy:
                with suppress(NotImplementedError):  # Pillow converts Lab and plain YCbCr.
                    pixels = torch.from_numpy(read_tiff(path, MAX_PIXELS, notes, signed=signed))
                    return Decoded(pixels, (len(pixels), pixels.shape[1], pixels.shape[2]), notes)
            # Given a name, Pillow scrambles a sideways grey TIFF.
            with Image.open(stream, formats=_FORMATS) as file:
                return _with_pillow(file, least)
    except MemoryError:
        raise
    except Exception as error:  # The decoders raise every kind of exception on bad bytes.
        reason = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise InputError(
            f"Cannot read the image {path}: {reason}. Save it again as PNG, JPEG or TIFF."
        ) from None


def _with_pillow(file: Any, least: int | None) -> Decoded:
    width, height = file.size
    if width * height > MAX_PIXELS:
        raise ValueError(f"it has more than {MAX_PIXELS:,} pixels, the limit")
    notes = []
    if getattr(file, "is_animated", False):
        notes.append("only the first frame of an animation or a stack is read.")
    if file.mode in ("CMYK", "LAB", "YCbCr"):
        notes.append(f"{file.mode} was converted to RGB, without a colour profile.")
    if file.mode in ("RGB", "RGBA", "LA") and any(map(_is_deep, file.tile)):
        notes.append("16-bit colour was reduced to 8 bits. Save it as TIFF to keep them all.")
    drafted = least is not None and file.draft(None, (least, least))
    if file.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS:
        width, height = height, width
    file.info.pop("exif", None)  # Or Pillow writes the tags again, and fails on odd ones.
    upright = ImageOps.exif_transpose(file)
    if upright.has_transparency_data and np.asarray(upright.convert("RGBA"))[..., 3].min() < 255:
        notes.append(BLENDED)
    pixels = as_pixels(upright)
    if not drafted:
        _, height, width = pixels.shape
    return Decoded(pixels, (len(pixels), height, width), notes)


def _is_deep(tile: Any) -> bool:
    """Pillow shows the bit depth only in its decoder's arguments: a raw mode, or PPM's white."""
    return ";16B" in str(tile[3]) or (tile[0].startswith("ppm") and tile[3][-1] > 255)


def channel_notes(own: int, wanted: int, place: object) -> list[str]:
    """Say what `fit` loses in changing the number of channels. Refuse a change that it lacks."""
    if own == wanted or (own, wanted) == (1, 3):
        return []
    if wanted == 1:
        return ["colour is blended to grey." if own == 3 else f"{own} bands are averaged to grey."]
    if wanted == 3 < own:
        return [f"only the first 3 of {own} bands or pages are used."]
    raise InputError(f"{place} has {own} band(s) or page(s), where {wanted} are needed.")


def is_photo(shape: Shape) -> bool:
    """Whether this is a grey or colour image. Others hold measurements, which have no white."""
    return len(shape) == 3 and shape[0] in (1, 3)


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
    """Scale and crop (C, ...) about its centre, with antialiasing, and match the channels.

    For a square shape this commutes with flips and quarter turns, whatever the parity of H - W.
    """
    channels, *sides = shape
    if (len(pixels), channels) == (3, 1):
        pixels = torch.einsum("c...,c->...", pixels, pixels.new_tensor(_LUMA))[None]
    elif len(pixels) > channels:
        pixels = pixels.mean(0, keepdim=True) if channels == 1 else pixels[:channels]
    if list(pixels.shape[1:]) != sides and len(sides) == 3:
        pixels = _fit_volume(pixels, sides)
    elif list(pixels.shape[1:]) != sides:
        height, width = sides
        planes = [
            ImageOps.fit(Image.fromarray(plane), (width, height), Image.Resampling.BILINEAR)
            for plane in pixels.numpy()
        ]
        pixels = torch.from_numpy(np.stack([np.asarray(plane) for plane in planes]))
    return pixels.expand(shape).contiguous()


def _fit_volume(voxels: Tensor, sides: list[int]) -> Tensor:
    """What Pillow does for an image: a triangle filter, as wide as an output voxel if larger."""
    step = min(own / side for own, side in zip(voxels.shape[1:], sides, strict=True))
    for own, side in zip(voxels.shape[1:], sides, strict=True):
        sources = torch.arange(own)[:, None] - (own - 1) / 2
        targets = (torch.arange(side) - (side - 1) / 2) * step
        weights = (1 - (sources - targets).abs() / max(step, 1)).clamp(min=0)
        voxels = voxels.movedim(1, -1) @ (weights / weights.sum(0))
    return voxels
