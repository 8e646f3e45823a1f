"""One image or volume from a file of any kind, at its own size and with all its bands."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from equipact.data.arrays import ARRAY_SUFFIXES, read_arrays
from equipact.data.images import IMAGE_SUFFIXES, MAX_PIXELS, decode
from equipact.data.nifti import NIFTI_SUFFIXES, read_nifti
from equipact.data.tiff import STACKED, TIFF_SUFFIXES, stack_of
from equipact.errors import EquipactError, InputError
from equipact.utils.notices import notify

RASTER_SUFFIXES = (*IMAGE_SUFFIXES, *NIFTI_SUFFIXES, *ARRAY_SUFFIXES)
MAX_VALUES = 4 * MAX_PIXELS
MOST_COLOURS = 4

WHITE = {"uint8": 255, "uint16": 65_535}


@dataclass(frozen=True, eq=False)
class Raster:
    """Values whose axes a file may leave open: three may be bands and an image, or a volume.

    `layouts` are the readings as (C, H, W) or (C, D, H, W) that the file allows, the likeliest
    first. Their values are divided by `white`. `spacing` is in (z, y, x) order.
    """

    place: str
    layouts: tuple[np.ndarray, ...]
    white: int = 1
    spacing: tuple[float, ...] | None = None
    affine: np.ndarray | None = None
    notes: Sequence[str] = ()

    @classmethod
    def of_array(cls, array: np.ndarray, place: str) -> Self:
        if array.dtype.kind not in "biuf" or not 2 <= array.ndim <= 4 or not array.size:
            raise InputError(
                f"{place} holds {array.dtype} of shape {array.shape}. An image is (H, W) and a "
                "volume (D, H, W), of numbers, with any channels on one more axis, first or last."
            )
        layouts = [channels_first(array, axis) for axis in channel_axes(array.shape)]
        return cls(place, tuple(layouts), WHITE.get(array.dtype.name, 1))

    def arranged(
        self, dim: int | None = None, channels: int | None = None, sides: Sequence[int] = ()
    ) -> np.ndarray:
        """Return the likeliest layout that has this many axes and channels, and these sides."""
        fitting = [
            layout
            for layout in self.layouts
            if dim in (None, layout.ndim - 1)
            and channels in (None, len(layout))
            and tuple(sides) in ((), layout.shape[1:])
        ]
        if not fitting:
            kind = {None: "an image or a volume", 2: "an image", 3: "a volume"}[dim]
            wanted = f" of {shape_text(sides)}" if sides else ""
            wanted += f" with {channels} channel(s)" if channels else ""
            like = [layout for layout in self.layouts if dim == layout.ndim - 1] or self.layouts
            raise InputError(
                f"{self.place} has {len(like[0])} channel(s) of {shape_text(like[0].shape[1:])}, "
                f"where {kind}{wanted} is needed."
            )
        first, *others = fitting
        if len(first) > 1 and any(other.shape == first.shape for other in others):
            raise InputError(
                f"{self.place} has shape {first.shape}, so its channels may be first or last. "
                "Crop it by a pixel, or save it as a TIFF that names its axes."
            )
        return first

    def with_channels(self, dim: int, channels: int, sides: Sequence[int] = ()) -> np.ndarray:
        """As `arranged`, but grey may stand for colour, and colour with equal bands for grey."""
        own = {len(layout) for layout in self.layouts if layout.ndim == dim + 1}
        if channels not in own and {1: 3, 3: 1}.get(channels) in own:
            values = self.arranged(dim, 4 - channels, sides)
            if (values == values[:1]).all():
                return np.broadcast_to(values[:1], (channels, *values.shape[1:]))
        return self.arranged(dim, channels, sides)

    def tensor(self, values: np.ndarray) -> Tensor:
        """Return a layout, or a part of one, as float32."""
        return torch.from_numpy(values.astype(np.float32, order="C")) / self.white


def channel_axes(shape: Sequence[int]) -> list[int | None]:
    """Return where one array's channels may be, the likeliest first: 0, -1, or None for nowhere."""
    if len(shape) == 2:
        return [None]

    def unlikelihood(axis: int) -> tuple[bool, bool, int]:
        # Where the other sides are equal, as in most tiles, this axis holds the channels.
        others = shape[1:] if axis == 0 else shape[:-1]
        return shape[axis] not in (1, 3), len(set(others)) > 1, shape[axis]

    ends = sorted((0, -1), key=unlikelihood)
    if len(shape) == 4:
        return [*ends]
    is_cube = len(set(shape)) == 1 and shape[0] > MOST_COLOURS
    return [None, *ends] if is_cube else [*ends, None]


def channels_first(array: np.ndarray, axis: int | None, to: int = 0) -> np.ndarray:
    if axis is None:
        return np.expand_dims(array, to)
    return np.moveaxis(array, -1, to) if axis == -1 else array


def read_volume(path: str | os.PathLike[str]) -> Tensor:
    """Read a NIfTI file, a TIFF stack, or an npy or npz array as float32 (channels, D, H, W).

    A NIfTI file keeps its units, such as Hounsfield's, and its axes become the (z, y, x) of the
    nearest RAS orientation. Elsewhere uint8 and uint16 are scaled to [0, 1], as in `read_image`.
    """
    raster = read_raster(Path(path).expanduser())
    for note in raster.notes:
        notify(f"{raster.place}: {note}")
    return raster.tensor(raster.arranged(dim=3))


def read_raster(path: Path) -> Raster:
    suffix = suffix_of(path)
    if suffix in NIFTI_SUFFIXES:
        raster = nifti_raster(path)
    elif suffix in ARRAY_SUFFIXES:
        raster = Raster.of_array(only_array(path), str(path))
    else:
        raster = _picture_raster(path)
    return check_finite(raster)


def check_finite(raster: Raster) -> Raster:
    if not np.isfinite(raster.layouts[0]).all():
        raise InputError(f"{raster.place} has NaN or infinite values. Fill them with a number.")
    return raster


def nifti_raster(path: Path) -> Raster:
    with reading(path):
        values, affine = read_nifti(path, MAX_VALUES)
        if values.dtype.kind not in "biuf":
            raise ValueError(f"it holds {values.dtype}, not real numbers")
    spacing = np.linalg.norm(affine[:3, :3], axis=0)[::-1].tolist()
    values = values.astype(np.float32) if values.dtype.kind == "f" else values
    if values.shape[1] == 1:
        return Raster(str(path), (values[:, 0],), 1, tuple(spacing[1:]), affine)
    return Raster(str(path), (values,), 1, tuple(spacing), affine)


def only_array(path: Path) -> np.ndarray:
    arrays = read_arrays(path)
    if len(arrays) != 1:
        raise InputError(
            f"{path} has the arrays {', '.join(arrays) or '(none)'}. Keep one in each file."
        )
    return next(iter(arrays.values()))


def _picture_raster(path: Path) -> Raster:
    decoded = decode(path, signed=True)
    planes, white = decoded.pixels.numpy(), 1
    levels = np.rint(planes.clip(0, 1) * 255).astype(np.uint8)
    if np.array_equal(levels / np.float32(255), planes):  # a quarter of the memory
        planes, white = levels, 255
    if suffix_of(path) not in TIFF_SUFFIXES:
        return Raster(str(path), (planes,), white, notes=decoded.notes)
    with reading(path):
        stack = stack_of(path, MAX_PIXELS)
        layouts = stack.layouts(planes)
    notes = [note for note in decoded.notes if note != STACKED]
    return Raster(str(path), layouts, white, stack.spacing, notes=notes)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (EquipactError, MemoryError):
        raise
    except Exception as error:  # The decoders raise every kind of exception on bad bytes.
        raise InputError(f"Cannot read {path}: {error}. Save it again.") from None


def suffix_of(path: Path) -> str:
    """The suffix in lower case, which for NIfTI may have two parts."""
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def shape_text(sides: Sequence[int]) -> str:
    return " x ".join(map(str, sides))
