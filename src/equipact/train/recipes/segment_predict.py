"""Write a mask for each image in a file or a folder."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from equipact.data.arrays import ARRAY_SUFFIXES, read_arrays
from equipact.data.channel_statistics import ChannelStatistics
from equipact.data.masks import MASK_SUFFIXES, write_mask
from equipact.data.paths import Sources, paths_of
from equipact.data.rasters import MOST_COLOURS, Raster, check_finite, read_raster, suffix_of
from equipact.data.run_files import check_out
from equipact.data.segmentation import paired_masks, stacks_in
from equipact.data.walk import raster_files
from equipact.errors import InputError
from equipact.train.recipes.spacing import check_spacing
from equipact.train.storage import replacing
from equipact.utils.notices import Notices
from equipact.utils.progress import track


def write_masks(
    classify: Callable[[Tensor], Tensor],
    metadata: Mapping[str, Any],
    sources: Sources,
    out: Path,
    overwrite: bool,
) -> int:
    """Every target is checked before the first is written, and each appears when complete."""
    (channels, *sides), notices = metadata["shape"], Notices()
    statistics = ChannelStatistics(**metadata["channels"])

    def classes_of(raster: Raster) -> np.ndarray:
        values = raster.tensor(raster.with_channels(len(sides), channels))
        statistics.check(values, raster.place, notices)
        check_spacing(metadata, raster.spacing, raster.place, notices)
        for note in raster.notes:
            notices.add(raster.place, note)
        return classify(values).numpy()

    targets, count = _targets(paths_of(sources), out), 0
    for target in targets:
        check_out(target, overwrite, [targets[target]])
    for target, file in track(targets.items(), "Predicting", len(targets)):
        stack = _stacked(file, len(sides), channels)
        if stack and suffix_of(target) != ".npy":
            raise InputError(f"{file} holds {len(stack):,} images. Give a .npy file as --out.")
        masks = [classes_of(raster) for raster in stack or [read_raster(file)]]
        target.parent.mkdir(parents=True, exist_ok=True)
        with replacing(target) as partial:
            write_mask(partial, np.stack(masks) if stack else masks[0], metadata["labels"], file)
        count += len(masks)
    return count


def _targets(sources: tuple[Path, ...], out: Path) -> dict[Path, Path]:
    """Map each file to write to the image that it is the mask of."""
    if suffix_of(out) in MASK_SUFFIXES and not out.is_dir():
        if len(sources) > 1 or sources[0].is_dir():
            raise InputError(f"Each image gets a mask of its own. Give a folder, not {out.name}.")
        return {out: sources[0]}
    if out.is_file() or (out.suffix[1:].isalpha() and not out.is_dir()):
        endings = ", ".join(MASK_SUFFIXES)
        raise InputError(f"--out must be a folder, or for one image end in {endings}; got {out}.")
    targets: dict[Path, Path] = {}
    for source in sources:
        if source.is_dir() and out.resolve().is_relative_to(source.resolve()):
            raise InputError(f"{out} is in {source}, where masks would be taken for images.")
        root, files = (
            (source, raster_files(source)) if source.is_dir() else (source.parent, [source])
        )
        for file in sorted(set(files) - paired_masks(root, files)):
            suffix = suffix_of(file)
            lossless = ".npy" if suffix in ARRAY_SUFFIXES else ".png"
            kept = suffix if suffix in MASK_SUFFIXES else lossless
            target = out / (str(file.relative_to(root))[: -len(suffix) or None] + kept)
            if targets.setdefault(target, file) != file:
                raise InputError(
                    f"{targets[target]} and {file} would both write {target}. Rename one."
                )
    if not targets:
        raise InputError(f"{sources[0]} holds no images or volumes.")
    return targets


def _stacked(file: Path, dim: int, channels: int) -> list[Raster]:
    """Return the images of an array file that has many, and otherwise none."""
    if suffix_of(file) not in ARRAY_SUFFIXES:
        return []
    arrays = read_arrays(file)
    if len(arrays) == 1:
        ((name, array),) = arrays.items()
    else:
        stacks = stacks_in(file)
        if not (found := stacks.get(("test", "image")) or stacks.get(("train", "image"))):
            raise InputError(f"{file} has the arrays {', '.join(arrays)}. Name one images.")
        name, array = found
    # A short last axis holds the colours of one image, and is no image's width.
    is_grey_stack = (
        channels == 1
        and array.ndim == dim + 1
        and len(array) > 1
        and array.shape[-1] > MOST_COLOURS
    )
    if len(arrays) == 1 and array.ndim <= dim + 1 and not is_grey_stack:
        return []
    return [check_finite(Raster.of_array(x, f"{file}: {name}[{n}]")) for n, x in enumerate(array)]
