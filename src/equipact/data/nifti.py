"""NIfTI volumes, through nibabel."""

from pathlib import Path
from typing import Any

import numpy as np

from equipact.errors import require

NIFTI_SUFFIXES = (".nii", ".nii.gz")


def read_nifti(path: Path, max_values: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (C, z, y, x) values in the file's units, and their voxel-to-world matrix.

    The axes are brought to the nearest RAS order, so that files from any scanner agree.
    """
    image = _load(path)
    if np.prod(image.shape, dtype=float) > max_values:
        raise ValueError(f"it has more than {max_values:,} values, the limit")
    sides = (*image.shape, 1)[:3]
    values = np.asarray(image.dataobj).reshape(*sides, -1)
    orientations = require("nibabel.orientations", "volumes")
    to_ras = orientations.io_orientation(image.affine)
    affine = image.affine @ orientations.inv_ornt_aff(to_ras, sides)
    return orientations.apply_orientation(values, to_ras).T, affine


def write_nifti(path: Path, mask: np.ndarray, like: Path) -> None:
    """Write a (z, y, x) mask on the voxel grid of the file `like`."""
    nibabel, source = require("nibabel", "volumes"), _load(like)
    ras = nibabel.orientations.axcodes2ornt("RAS")
    back = nibabel.orientations.ornt_transform(ras, nibabel.io_orientation(source.affine))
    values = nibabel.orientations.apply_orientation(mask.T, back).reshape(source.shape[:3])
    image = nibabel.Nifti1Image(values, source.affine)
    image.header.set_xyzt_units(source.header.get_xyzt_units()[0])
    nibabel.save(image, path)


def _load(path: Path) -> Any:
    return require("nibabel", "volumes").load(path, mmap=False)
