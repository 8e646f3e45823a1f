"""Images or volumes with their masks: from folders, or from the arrays of one file."""

import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile
from PIL import ExifTags, Image

from equipact.data.arrays import ARRAY_SUFFIXES, MAX_BYTES, read_arrays
from equipact.data.image_set import SPLIT_NAMES
from equipact.data.masks import Mask, read_mask
from equipact.data.paths import Sources, existing_paths
from equipact.data.rasters import Raster, check_finite, read_raster, reading, shape_text, suffix_of
from equipact.data.tiff import TIFF_SUFFIXES
from equipact.data.walk import is_picture, raster_files
from equipact.errors import InputError
from equipact.utils.notices import Notices, notify
from equipact.utils.progress import track

_ROLES = {
    "image": re.compile(r"(?:(?:jpeg)?images?|imgs?|volumes?|photos?|scans?|inputs?)(tr|ts)?"),
    "mask": re.compile(r"(?:masks?|labels?|annotations?|segs?|segmentations?|gt|targets?)(tr|ts)?"),
}
_ARRAY_ROLES = {"x": "image", "data": "image", "y": "mask"}
_LAYOUT = "Give a folder that holds the folders images and masks, with the same names in both."
_TURNED = (
    "it and its mask have different EXIF orientations, and each is turned upright by its own. If "
    "the mask was drawn on the pixels as they are stored, remove the tag."
)
# In voxels. Headers store their matrices in float32.
_SAME_PLACE = 0.01


@dataclass(frozen=True, eq=False)
class Case:
    """An image with its mask. `values` is the layout of `raster` that fits the mask."""

    raster: Raster
    values: np.ndarray
    mask: Mask
    split: str


@dataclass(frozen=True)
class Name:
    """What a path says. An image and its mask have the same `key`: their words but for the role."""

    key: tuple[str, ...]
    is_mask: bool
    split: str

    @classmethod
    def of(cls, path: Path) -> "Name":
        stem = path.name[: len(path.name) - len(suffix_of(path))]
        folders, own = _words(" ".join(path.parts[:-1])), _words(stem)
        # The nearest folder decides, so images/face_mask.png is an image.
        roles = [role for word in (*own, *folders) if (role := _role(word))]
        key = [word for word in (*folders, *own) if not _role(word)]
        splits = [SPLIT_NAMES[word] for word in folders if word in SPLIT_NAMES]
        return cls(tuple(key), roles[-1:] == ["mask"], splits[0] if splits else "train")


def _words(text: str) -> list[str]:
    words = re.findall(r"[^\W\d_]+|\d+", unicodedata.normalize("NFC", text).casefold())
    # The Medical Segmentation Decathlon keeps its test set in imagesTs.
    return words + ["test" for word in words if word.endswith("ts") and _role(word[:-2])]


def _role(word: str) -> str | None:
    return next((role for role, pattern in _ROLES.items() if pattern.fullmatch(word)), None)


def paired_masks(root: Path, files: Sequence[Path]) -> set[Path]:
    """Return the files that are the mask of another."""
    names = {file: Name.of(file.relative_to(root)) for file in files}
    images = {name.key for name in names.values() if not name.is_mask}
    return {file for file, name in names.items() if name.is_mask and name.key in images}


def read_cases(sources: Sources) -> list[Case]:
    """Read every image that has a mask into memory."""
    cases, notices, size = [], Notices(), 0
    for path in existing_paths(sources):
        for raster, mask, split in _from_folder(path) if path.is_dir() else _from_arrays(path):
            for note in raster.notes:
                notices.add(raster.place, note)
            cases.append(Case(raster, _under(mask, raster), mask, split))
            if (size := size + cases[-1].values.nbytes + mask.index.nbytes) > MAX_BYTES:
                raise InputError(
                    f"{path} holds more than {MAX_BYTES // 2**30} GiB, the limit. Give a part."
                )
    return cases


def _under(mask: Mask, raster: Raster) -> np.ndarray:
    sides = mask.index.shape
    if all(layout.shape[1:] != sides for layout in raster.layouts):
        raise InputError(
            f"{mask.place} is {shape_text(sides)}, but {raster.place} is "
            f"{shape_text(raster.layouts[0].shape[1:])}. A mask must have its image's size."
        )
    if mask.affine is not None and raster.affine is not None:
        tolerance = _SAME_PLACE * min(raster.spacing or (1,))
        if not np.allclose(mask.affine, raster.affine, rtol=0, atol=tolerance):
            raise InputError(
                f"{mask.place} and {raster.place} lie in different places, by their headers. "
                "Save the mask with the affine of its image."
            )
    elif (mask.affine is None) != (raster.affine is None):
        raise InputError(
            f"Only one of {raster.place} and {mask.place} is NIfTI, so their axes may differ. "
            "Save both as NIfTI."
        )
    return raster.arranged(sides=sides)


def _from_folder(root: Path) -> Iterator[tuple[Raster, Mask, str]]:
    found: dict[bool, dict[tuple[str, ...], tuple[Path, str]]] = {False: {}, True: {}}
    for file in raster_files(root):
        name = Name.of(file.relative_to(root))
        if name.key in found[name.is_mask]:
            raise InputError(
                f"{found[name.is_mask][name.key][0]} and {file} are both taken for "
                f"{'masks' if name.is_mask else 'images'}, and have the same name but for case, "
                "suffix, separators or words such as image and mask. Rename one, or if they are a "
                "pair, put them in the folders images and masks."
            )
        found[name.is_mask][name.key] = file, name.split
    images, masks = found[False], found[True]
    if not (keys := [key for key in images if key in masks]):
        first = [
            f", such as {next(iter(part.values()))[0]}" if part else "" for part in (images, masks)
        ]
        raise InputError(
            f"{root} has no image with a mask: it has {len(images):,} image(s){first[0]}, and "
            f"{len(masks):,} mask(s){first[1]}. {_LAYOUT}"
        )
    for part, lacking in ((images, "image(s) without a mask"), (masks, "mask(s) without an image")):
        if alone := sorted(part[key][0] for key in part.keys() - set(keys)):
            notify(f"Skipped: {len(alone):,} {lacking}, such as {alone[0]}.")
    notices = Notices()
    for key in track(keys, "Reading images", len(keys)):
        (image, split), (mask, _) = images[key], masks[key]
        case = read_raster(image), read_mask(mask), split
        if _orientation(image) != _orientation(mask):
            notices.add(image, _TURNED)
        yield case


def _orientation(path: Path) -> int:
    """Return the tag by which a picture is turned when it is read. 1 is no turn."""
    if not is_picture(path):
        return 1
    with reading(path):
        if suffix_of(path) in TIFF_SUFFIXES:
            with tifffile.TiffFile(path) as tiff:
                tag = tiff.pages.first.tags.valueof("Orientation")
        else:
            with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
                # Asked for tags that its header lacks, a PNG decodes all its pixels.
                tag = file.getexif().get(ExifTags.Base.Orientation) if "exif" in file.info else 1
    return int(tag) if tag in range(2, 9) else 1


def stacks_in(path: Path) -> dict[tuple[str, str], tuple[str, np.ndarray]]:
    """Map (split, role) to the name and the values of each array of images or of masks."""
    stacks: dict[tuple[str, str], tuple[str, np.ndarray]] = {}
    for name, array in read_arrays(path).items():
        words = _words(name)
        splits = [SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES]
        if roles := [role for word in words if (role := _role(word) or _ARRAY_ROLES.get(word))]:
            if (key := ((splits or ["train"])[0], roles[-1])) in stacks:
                raise InputError(f"{path} has both {stacks[key][0]} and {name}. Keep one.")
            stacks[key] = name, np.atleast_1d(array)
    return stacks


def _from_arrays(path: Path) -> Iterator[tuple[Raster, Mask, str]]:
    stacks = stacks_in(path) if suffix_of(path) in ARRAY_SUFFIXES else {}
    splits = [split for split, role in stacks if role == "mask" and (split, "image") in stacks]
    if not splits:
        raise InputError(
            f"{path} does not hold images with masks. {_LAYOUT} Or save the arrays images and "
            "masks in an npz file."
        )
    for split in splits:
        (name, images), (mask_name, masks) = stacks[split, "image"], stacks[split, "mask"]
        if len(images) != len(masks):
            raise InputError(f"{path} has {len(images):,} {name} and {len(masks):,} {mask_name}.")
        for row, (image, mask) in enumerate(zip(images, masks, strict=True)):
            raster = check_finite(Raster.of_array(image, f"{path}: {name}[{row}]"))
            yield raster, Mask.of_array(mask, f"{path}: {mask_name}[{row}]"), split
