"""Masks: files whose numbers or colours name a class at each pixel."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import tifffile
from matplotlib import colormaps
from PIL import Image, ImageOps

from equipact.data.arrays import ARRAY_SUFFIXES
from equipact.data.images import MAX_PIXELS
from equipact.data.nifti import NIFTI_SUFFIXES, write_nifti
from equipact.data.rasters import MOST_COLOURS, nifti_raster, only_array, reading, suffix_of
from equipact.data.tiff import TIFF_SUFFIXES, read_tiff_labels
from equipact.errors import InputError

MASK_SUFFIXES = (".png", ".tif", ".tiff", ".nii", ".nii.gz", ".npy")
# A colour is stored as this plus 0xRRGGBB, and a grey as its level, as in a grey file.
_COLOUR = 2**40
_LOSSY = ("JPEG", "MPO")


@dataclass(frozen=True, eq=False)
class Mask:
    """`labels[index]` are the file's labels. `palette` has the colour that a PNG gives each."""

    place: str
    labels: np.ndarray
    index: np.ndarray
    palette: dict[int, tuple[int, ...]]
    affine: np.ndarray | None = None

    @classmethod
    def of_array(
        cls,
        values: np.ndarray,
        place: str,
        colours: list[int] | None = None,
        affine: np.ndarray | None = None,
    ) -> Self:
        while values.ndim > 2 and 1 in (values.shape[0], values.shape[-1]):
            values = values[0] if values.shape[0] == 1 else values[..., 0]
        is_layered = values.ndim == 3 and min(values.shape[::2]) <= MOST_COLOURS and affine is None
        if values.ndim not in (2, 3) or is_layered or values.dtype.kind not in "biuf":
            raise InputError(
                f"{place} holds {values.dtype} of shape {values.shape}. A mask has one whole "
                f"number for each pixel, (H, W), or voxel, (D, H, W) with more than {MOST_COLOURS} "
                "slices. For one-hot masks, save their argmax."
            )
        found = np.unique(values)
        if not (np.isfinite(found) & (found == np.floor(found.astype(float)))).all():
            raise InputError(
                f"{place} has values that are not whole numbers. Round them, and resize masks "
                "only by nearest neighbours."
            )
        index = np.searchsorted(found, values).astype(np.min_scalar_type(len(found)))
        labels = found.astype(np.int64)
        palette = {n: tuple(colours[3 * n : 3 * n + 3]) for n in labels.tolist() if colours}
        return cls(place, labels, index, palette, affine)


def read_mask(path: Path) -> Mask:
    suffix, place = suffix_of(path), str(path)
    if suffix in NIFTI_SUFFIXES:
        raster = nifti_raster(path)
        return Mask.of_array(raster.layouts[0], place, affine=raster.affine)
    if suffix in ARRAY_SUFFIXES:
        return Mask.of_array(only_array(path), place)
    with reading(path):
        if suffix in TIFF_SUFFIXES:
            return Mask.of_array(_joined(read_tiff_labels(path, MAX_PIXELS), place), place)
        with Image.open(path) as file:
            if file.format in _LOSSY:
                raise InputError(
                    f"{path} is a JPEG, whose compression changes labels. Save masks as PNG."
                )
            picture = ImageOps.exif_transpose(file)
    values = _joined(np.atleast_3d(np.asarray(picture)), place)
    return Mask.of_array(values, place, picture.getpalette() if picture.mode == "P" else None)


def _joined(samples: np.ndarray, place: str) -> np.ndarray:
    """Turn the last axis, a level or a colour and perhaps its opacity, into one number."""
    count = samples.shape[-1]
    if count in (2, 4):
        samples, opacity = samples[..., :-1], samples[..., -1:]
        if np.ptp(opacity) and not np.ptp(samples, axis=tuple(range(samples.ndim - 1))).any():
            return np.asarray(opacity[..., 0])  # one colour, painted on a transparent layer
        if not opacity.all() and (opacity[..., 0] > 0)[~samples.any(-1)].any():
            raise InputError(
                f"{place} has {count} bands. With the last as opacity, its black and its "
                "transparent pixels would be one class. Save one label or opaque colour for each "
                "pixel, or for one-hot masks their argmax."
            )
        samples = samples * (opacity > 0)
    if (samples == samples[..., :1]).all():
        return samples[..., 0]
    if samples.shape[-1] != 3 or samples.dtype != np.uint8:
        raise InputError(f"{place} has {count} bands. Save one label or colour for each pixel.")
    colours = _COLOUR + samples @ np.array([2**16, 2**8, 1])
    return np.where((samples == samples[..., :1]).all(-1), samples[..., 0], colours)


def label_text(label: int) -> str:
    return f"#{label - _COLOUR:06x}" if label >= _COLOUR else str(label)


def parse_label(text: str) -> int:
    """Read a whole number, or a colour such as #e0e0c0."""
    if re.fullmatch(r"#[0-9a-fA-F]{6}", text):
        red, green, blue = bytes.fromhex(text[1:])
        return red if red == green == blue else _COLOUR + int(text[1:], 16)
    return int(text)


def class_colours(count: int) -> np.ndarray:
    """Return (count, 3) colours as uint8. The first, usually the background's, is black."""
    tints = np.array(colormaps["tab20"](np.r_[0:20:2, 1:20:2], bytes=True))[:, :3]
    return np.concatenate([[[0, 0, 0]], np.resize(tints, (count - 1, 3))]).astype(np.uint8)


def write_mask(path: Path, classes: np.ndarray, labels: list[int], source: Path) -> None:
    """Write each pixel's class as the training masks did: by its number, or by its colour."""
    suffix, table = suffix_of(path), np.array(labels)
    if is_coloured := table.max() >= _COLOUR:
        packed = np.where(table >= _COLOUR, table - _COLOUR, table * 0x010101)
        table = packed[:, None] >> np.array([16, 8, 0]) & 255
    kind = np.promote_types(*(np.min_scalar_type(end) for end in (table.min(), table.max())))
    values = table.astype(kind)[classes]
    if suffix in NIFTI_SUFFIXES and suffix_of(source) in NIFTI_SUFFIXES and not is_coloured:
        write_nifti(path, values if classes.ndim == 3 else values[None], source)
    elif suffix in TIFF_SUFFIXES:
        photometric = "rgb" if is_coloured else "minisblack"
        tifffile.imwrite(path, values, photometric=photometric, compression="zlib")
    elif suffix == ".npy":
        with path.open("wb") as file:
            np.save(file, values)
    elif suffix == ".png" and classes.ndim == 2 and kind in (np.uint8, np.uint16):
        picture = Image.fromarray(values)
        if kind == np.uint8 and not is_coloured:
            # A viewer then shows the classes, and a program still reads their numbers.
            palette = np.zeros((256, 3), np.uint8)
            palette[table] = class_colours(len(table))
            picture.putpalette(palette.tobytes())
        picture.save(path)
    else:
        raise InputError(f"The mask of {source} cannot be a {suffix} file. Use .tif or .npy.")
