"""TIFF files with any bands, pages and bit depth, through tifffile."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

TIFF_SUFFIXES = (".tif", ".tiff")
STACKED = (
    "the pages of a TIFF stack are read as the channels of one image. For a volume, give --dim 3."
)
BLENDED = "transparent pixels were blended onto white."
_WHITE_16 = 65_535
_MICROMETRES = {"nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "mm": 1e3, "cm": 1e4, "m": 1e6}
# By the Orientation tag: whether to transpose, and the axes to flip after that.
_UPRIGHT: dict[int, tuple[bool, tuple[int, ...]]] = {
    **{2: (False, (2,)), 3: (False, (1, 2)), 4: (False, (1,))},
    **{5: (True, ()), 6: (True, (2,)), 7: (True, (1, 2)), 8: (True, (1,))},
}

# It reports odd private tags, once for each file of a folder. Damage to the pixels raises.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def read_tiff(path: Path, max_pixels: int, notes: list[str], *, signed: bool = False) -> np.ndarray:
    """Return float32 (channels, height, width): every band of every page, in the file's order.

    What was blended, stacked or left out is added to `notes`. Signed and 32-bit integers keep their
    values with `signed`, or where the file is neither grey nor colour.
    """
    with tifffile.TiffFile(path) as file:
        series = _main_series(file, max_pixels, notes)
        planes = sum(s.size // (s.keyframe.imagelength * s.keyframe.imagewidth) for s in series)
        signed = signed or planes not in (1, 3)
        pages = [
            _upright(_bands(page, s.keyframe, notes, signed), s.keyframe)
            for s in series
            for page in _pages(s)
        ]
    if len(pages) > 1:
        notes.append(STACKED)
    return np.concatenate(pages)


def read_tiff_labels(path: Path, max_pixels: int) -> np.ndarray:
    """Return the stored numbers as (pages, height, width, samples), without scale or palette."""
    with tifffile.TiffFile(path) as file:
        series = _main_series(file, max_pixels, [])
        pages = [_upright(page, s.keyframe) for s in series for page in _pages(s)]
    return np.moveaxis(np.stack(pages), 1, -1)


@dataclass(frozen=True)
class Stack:
    """How a file's planes make a volume: in `runs` of `depth` slices. `spacing` is (z, y, x)."""

    runs: int
    depth: int
    spacing: tuple[float, ...] | None

    def layouts(self, planes: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the planes as the bands of an image, and if they can be, as a volume."""
        if self.depth == 1:
            return (planes, planes[None])[: 1 + (len(planes) > 1)]
        slices = planes.reshape(self.runs, self.depth, -1, *planes.shape[1:])
        return planes, slices.swapaxes(1, 2).reshape(-1, self.depth, *planes.shape[1:])


def stack_of(path: Path, max_pixels: int) -> Stack:
    """Read the axes and the voxel size that ImageJ, OME or tifffile state."""
    with tifffile.TiffFile(path) as file:
        first, *others = _main_series(file, max_pixels, [])
        spacing, axes = _spacing(file, first.keyframe), first.axes
    if spacing and _UPRIGHT.get(first.keyframe.tags.valueof("Orientation", 1), (False,))[0]:
        spacing = (*spacing[:-2], spacing[-1], spacing[-2])
    # Without a Z, the last axis that is neither channels nor the plane's holds the slices.
    unnamed = [place for place, axis in enumerate(axes) if axis not in "CSYX"]
    if "Z" not in axes and not unnamed:
        return Stack(1, 1 + len(others), spacing)
    axis = axes.index("Z") if "Z" in axes else unnamed[-1]
    return Stack((1 + len(others)) * math.prod(first.shape[:axis]), first.shape[axis], spacing)


def _spacing(file: Any, page: Any) -> tuple[float, ...] | None:
    if (
        file.is_ome
        and (pixels := ElementTree.fromstring(file.ome_metadata).find(".//{*}Pixels")) is not None
    ):
        steps = [
            float(size) * _MICROMETRES.get(pixels.get(f"PhysicalSize{axis}Unit", "um"), 1)
            for axis in "ZYX"
            if (size := pixels.get(f"PhysicalSize{axis}"))
        ]
    elif file.is_imagej and "XResolution" in page.tags:
        across, down = page.resolution
        stated = file.imagej_metadata
        # ImageJ leaves out a spacing of one unit.
        depth = [stated.get("spacing", 1)] * bool({"spacing", "unit"} & stated.keys())
        steps = [*depth, 1 / down, 1 / across] if across and down else []
    else:
        return None
    return tuple(map(abs, steps)) if len(steps) > 1 and all(steps) else None


def _main_series(file: Any, max_pixels: int, notes: list[str]) -> list[Any]:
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
    return series


def _pages(series: Any) -> np.ndarray:
    """Return (pages, samples, height, width), however the file orders and groups them."""
    separate, depth, height, width, contiguous = series.keyframe.shaped
    stored = series.asarray().reshape(-1, separate, depth, height, width, contiguous)
    pages: np.ndarray = stored.transpose(0, 2, 1, 5, 3, 4)
    return pages.reshape(-1, separate * contiguous, height, width)


def _upright(bands: np.ndarray, tags: Any) -> np.ndarray:
    transposed, flips = _UPRIGHT.get(tags.tags.valueof("Orientation", 1), (False, ()))
    return np.flip(bands.swapaxes(1, 2) if transposed else bands, flips)


def _bands(samples: np.ndarray, tags: Any, notes: list[str], signed: bool) -> np.ndarray:
    """Turn one page's samples into colour or grey bands, followed by its other data bands."""
    if "GDAL_NODATA" in tags.tags and (samples == tags.nodata).any():
        notes.append(f"pixels with the no-data value {tags.nodata} are read as that number.")
    values, count = _scaled(samples, tags, signed), len(samples) - len(tags.extrasamples)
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


def _scaled(samples: np.ndarray, tags: Any, signed: bool) -> np.ndarray:
    if samples.dtype.kind == "c":
        raise ValueError("its pixels are complex")
    values = samples.astype(np.float32)
    if samples.dtype.kind == "f":
        if not np.isfinite(values).all():
            raise ValueError("some pixels are NaN or infinite")
        return values
    if signed and (samples.dtype.kind == "i" or samples.itemsize > 2):
        return values
    if values.min() < 0 or values.max() > _WHITE_16:
        raise ValueError("its pixels are signed, or have more than 16 bits")
    return values / np.float32(min(2 ** int(np.max(tags.bitspersample)) - 1, _WHITE_16))
