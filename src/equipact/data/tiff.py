"""TIFF files with any bands, pages and bit depth, through tifffile."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

BLENDED = "transparent pixels were blended onto white."
_WHITE_16 = 65_535
# By the Orientation tag: whether to transpose, and the axes to flip after that.
_UPRIGHT: dict[int, tuple[bool, tuple[int, ...]]] = {
    **{2: (False, (2,)), 3: (False, (1, 2)), 4: (False, (1,))},
    **{5: (True, ()), 6: (True, (2,)), 7: (True, (1, 2)), 8: (True, (1,))},
}

# It reports odd private tags, once for each file of a folder. Damage to the pixels raises.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def read_tiff(path: Path, max_pixels: int, notes: list[str]) -> np.ndarray:
    """Return float32 (channels, height, width): every band of every page, in the file's order.

    What was blended, stacked or left out is added to `notes`.
    """
    with tifffile.TiffFile(path) as file:
        series = [s for s in file.series if not s.keyframe.is_mask]
        if len(series) < len(file.series):
            notes.append("the mask of valid pixels was ignored.")
        series = [s for s in series if not s.keyframe.is_reduced] or series[:1]
        sizes = [(s.keyframe.imagelength, s.keyframe.imagewidth) for s in series]
        if len(set(sizes)) > 1:
            notes.append("pages of another size than the first were dropped.")
        series = [s for s, size in zip(series, sizes, strict=True) if size == sizes[0]]
        # As many values as a colour image with an alpha band may have.
        if sum(s.size for s in series) > 4 * max_pixels or np.prod(sizes[0]) > max_pixels:
            raise ValueError(f"it has more than {max_pixels:,} pixels, the limit")
        pages = [_upright(page, s.keyframe, notes) for s in series for page in _pages(s)]
    if len(pages) > 1:
        notes.append("the pages of a TIFF stack are read as the channels of one image.")
    return np.concatenate(pages)


def _pages(series: Any) -> np.ndarray:
    """Return (pages, samples, height, width), however the file orders and groups them."""
    separate, depth, height, width, contiguous = series.keyframe.shaped
    stored = series.asarray().reshape(-1, separate, depth, height, width, contiguous)
    pages: np.ndarray = stored.transpose(0, 2, 1, 5, 3, 4)
    return pages.reshape(-1, separate * contiguous, height, width)


def _upright(samples: np.ndarray, tags: Any, notes: list[str]) -> np.ndarray:
    transposed, flips = _UPRIGHT.get(tags.tags.valueof("Orientation", 1), (False, ()))
    bands = _bands(samples, tags, notes)
    return np.flip(bands.swapaxes(1, 2) if transposed else bands, flips)


def _bands(samples: np.ndarray, tags: Any, notes: list[str]) -> np.ndarray:
    """Turn one page's samples into colour or grey bands, followed by its other data bands."""
    if "GDAL_NODATA" in tags.tags and (samples == tags.nodata).any():
        notes.append(f"pixels with the no-data value {tags.nodata} are read as that number.")
    values, count = _scaled(samples, tags), len(samples) - len(tags.extrasamples)
    colour, extra = values[:count], values[count:]
    if tags.photometric == PHOTOMETRIC.MINISWHITE:
        colour = 1 - colour
    elif tags.photometric == PHOTOMETRIC.PALETTE:
        # ImageJ and Pillow store 8-bit levels in the high byte alone.
        colour = (tags.colormap[:, samples[0].astype(int)] >> 8) / np.float32(255)
    elif tags.photometric == PHOTOMETRIC.SEPARATED and count == 4:
        notes.append("CMYK was converted to RGB, without a colour profile.")
        colour = (1 - colour[:3]) * (1 - colour[3])
    elif tags.photometric not in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and not (
        tags.photometric == PHOTOMETRIC.YCBCR and "JPEG" in tags.compression.name
    ):
        raise NotImplementedError(f"its colour space is {PHOTOMETRIC(tags.photometric).name}")
    data = []
    for band, kind in zip(extra, tags.extrasamples, strict=True):
        if kind == EXTRASAMPLE.UNSPECIFIED:
            data.append(band[None])
        elif band.min() < 1:
            notes.append(f"{BLENDED} If the band marked alpha is data, save it unmarked.")
            colour = colour * (1 if kind == EXTRASAMPLE.ASSOCALPHA else band) + (1 - band)
    return np.concatenate([colour, *data], dtype=np.float32)


def _scaled(samples: np.ndarray, tags: Any) -> np.ndarray:
    if samples.dtype.kind == "c":
        raise ValueError("its pixels are complex")
    values = samples.astype(np.float32)
    if samples.dtype.kind == "f":
        if not np.isfinite(values).all():
            raise ValueError("some pixels are NaN or infinite")
        return values
    if values.min() < 0 or values.max() > _WHITE_16:
        raise ValueError("its pixels are signed, or have more than 16 bits")
    return values / np.float32(min(2 ** int(np.max(tags.bitspersample)) - 1, _WHITE_16))
