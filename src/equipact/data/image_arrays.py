"""Images in an array file: `images` and `labels`, or `x_train`, `y_train`, `x_test` and so on."""

import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.data.arrays import read_arrays
from equipact.data.image_set import SPLIT_NAMES, SPLITS, UNLABELLED, ImageSet, number_classes
from equipact.data.images import Shape, check_white, fit, is_photo
from equipact.data.overlap import fingerprint
from equipact.data.rasters import WHITE, channel_axes, channels_first, shape_text
from equipact.data.stated_splits import split_array
from equipact.errors import InputError
from equipact.utils.notices import notify

_ROLES = {
    **dict.fromkeys(("images", "image", "imgs", "x", "data"), "images"),
    **dict.fromkeys(("labels", "label", "y", "targets", "target"), "labels"),
}


@dataclass(frozen=True)
class _ArrayStore:
    """Images (N, C, ...) in memory, in the type that they were stored in."""

    values: np.ndarray

    def read(self, rows: np.ndarray, shape: Shape) -> Tensor:
        white = WHITE.get(self.values.dtype.name, 1)
        batch = torch.from_numpy(self.values[rows].astype(np.float32, order="C")) / white
        return batch if batch.shape[1:] == shape else torch.stack([fit(x, shape) for x in batch])

    def fingerprint(self, row: int) -> bytes:
        return fingerprint(self.values[row])


def read_array_file(path: Path, dim: int | None = None) -> ImageSet:
    """Read the images of an .npz, .npy or .safetensors file."""
    arrays = read_arrays(path)
    keys = _find_keys(path, arrays)
    classes = _listed_classes(path, arrays)
    labels: list[Any] = []
    images, names, splits = [], [], []
    for (split, role), key in keys.items():
        if role != "images":
            continue
        images.append(_as_images(arrays[key], f"{path}: {key}", dim))
        if (images[-1].shape[1:], images[-1].dtype) != (images[0].shape[1:], images[0].dtype):
            raise InputError(f"{path}: {key} differs in size or type from the other images.")
        count, partner = len(images[-1]), keys.get((split, "labels"))
        if partner:
            labels += _as_labels(arrays[partner], count, classes, f"{path}: {partner}")
        else:
            labels += [None] * count
        names += [f"{key}[{row}]" for row in range(count)]
        splits += [SPLIT_NAMES.get(split, "train")] * count
    if (stated := split_array(arrays, len(names), path)) is not None:
        if any(split for split, _ in keys):
            raise InputError(f"{path} has both an array split and arrays for each split. Keep one.")
        splits = [SPLITS[number] for number in stated]
    pixels = np.concatenate(images) if len(images) > 1 else images[0]
    found = ImageSet(
        _ArrayStore(pixels),
        pixels.shape[1:],
        np.arange(len(pixels)),
        np.array(names, dtype=object),
        np.array(splits),
        *number_classes(labels),
    )
    return found.with_classes(classes) if classes else found


def _listed_classes(path: Path, arrays: dict[str, np.ndarray]) -> list[str]:
    listed = [v for key, v in arrays.items() if key.casefold() in ("classes", "class_names")]
    texts = _as_text(listed[0]) if listed else []
    classes = [unicodedata.normalize("NFC", text.strip()) for text in texts]
    if len(set(classes)) < len(classes):
        raise InputError(f"{path}: two classes have the same name. Rename one.")
    return classes


def _find_keys(path: Path, arrays: dict[str, np.ndarray]) -> dict[tuple[str, str], str]:
    """Map (split word or "", role) to the file's key."""
    if len(arrays) == 1:
        return {("", "images"): next(iter(arrays))}
    keys: dict[tuple[str, str], str] = {}
    for key in arrays:
        words = key.casefold().replace("-", "_").split("_")
        split = next((word for word in words if word in SPLIT_NAMES), "")
        if role := _ROLES.get("_".join(word for word in words if word != split)):
            if (split, role) in keys:
                raise InputError(f"{path} has both {keys[split, role]} and {key}. Keep one.")
            keys[split, role] = key
    if not any(role == "images" for _, role in keys):
        raise InputError(
            f"{path} has the arrays {', '.join(arrays) or '(none)'}. Name them images and labels, "
            "or x_train, y_train, x_test and y_test."
        )
    return keys


def _as_images(array: np.ndarray, place: str, dim: int | None) -> np.ndarray:
    """Return (N, C, H, W) or (N, C, D, H, W)."""
    shape = array.shape[1:]
    axes = channel_axes(shape) if array.ndim in (3, 4, 5) and array.size else []
    axes = [axis for axis in axes if dim in (None, len(shape) - (axis is not None))]
    is_one_image = array.ndim == 3 and shape[-1] <= 4
    is_open = axes[:2] in ([0, -1], [-1, 0]) and (
        shape[0] == shape[-1] or {shape[0], shape[-1]} == {1, 3}
    )
    if is_open:
        raise InputError(
            f"{place} has shape {array.shape}, so its channels may be first or last. Crop the "
            "images by a pixel, or save them as TIFF files."
        )
    if not axes or is_one_image:
        raise InputError(
            f"{place} has shape {array.shape}. Images are (N, H, W), (N, H, W, C) or (N, C, H, W), "
            "and volumes have D before H. For a single image, save image[None]."
        )
    if array.dtype.kind not in "biuf":
        raise InputError(f"{place} holds {array.dtype}, not pixels.")
    images = channels_first(array, axes[0], 1)
    if is_photo(images.shape[1:]):
        if array.dtype.name not in WHITE:
            check_white(float(array.min()), float(array.max()), f"{place} ({array.dtype})")
    elif not np.isfinite(array).all():
        raise InputError(f"{place} has NaN or infinite values. Fill them with a number.")
    elif len(axes) > 1 and (len(images[0]) not in (1, 3) or axes[0] is None):
        other = " If they are volumes, give --dim 3." * (images.ndim == 4 and dim is None)
        sides = shape_text(images.shape[2:])
        notify(f"{place} is read as {len(images[0])} channel(s) of {sides}.{other}")
    return images


def _as_labels(array: np.ndarray, count: int, classes: list[str], place: str) -> list[str | None]:
    """Return each image's class. A number is a place in `classes`, even if those are numerals."""
    if array.shape not in ((count,), (count, 1)):
        raise InputError(
            f"{place} has shape {array.shape}, but {count:,} images need one label each. "
            "For one-hot labels, save labels.argmax(1)."
        )
    if array.dtype.kind in "SU":
        labels = [unicodedata.normalize("NFC", name.strip()) or None for name in _as_text(array)]
        if set(labels) <= {*classes, None}:
            return labels
    elif array.dtype.kind in "biuf" and (np.isfinite(array) & (array == array // 1)).all():
        numbers = array.ravel().astype(np.int64).tolist()
        labels = [None if number == UNLABELLED else str(number) for number in numbers]
    else:
        raise InputError(f"{place} must hold whole numbers or class names.")
    if not classes:
        return labels
    names: dict[str | None, str | None] = {str(n): name for n, name in enumerate(classes)}
    names[None] = None
    if strays := [label for label in labels if label not in names]:
        stray = next((label for label in strays if label not in classes), strays[0])
        raise InputError(
            f"{place} has the label {stray}, but the file lists {len(classes)} classes. "
            f"Number them from 0 to {len(classes) - 1}, or save each image's class name as text."
        )
    return [names[label] for label in labels]


def _as_text(array: np.ndarray) -> list[str]:
    texts = np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array
    return [str(text) for text in texts.ravel()]
