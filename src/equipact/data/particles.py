"""Systems of charged particles in an array file."""

from pathlib import Path

import numpy as np

from equipact.data.arrays import read_arrays
from equipact.data.paths import Sources, paths_of
from equipact.errors import InputError

_LIKE_POSITIONS = ("x", "v", "y", "y_velocity")


def read_particles(paths: Sources, most_particles: int, *, labelled: bool) -> dict[str, np.ndarray]:
    """Read `x`, `v` (systems, particles, dim) and `charge` (systems, particles).

    Labels are the later positions `y`, and optionally the later velocities `y_velocity`. An
    optional `split` (systems,) holds 0 for training, 1 for validation and 2 for test.
    """
    files = paths_of(paths)
    parts = [_read(path, most_particles, labelled) for path in files]
    layouts = [{key: value.shape[1:] for key, value in part.items()} for part in parts]
    for path, layout in zip(files, layouts, strict=True):
        if layout != layouts[0]:
            raise InputError(
                f"{files[0]} and {path} need the same arrays and number of particles. For each "
                f"system they have {layouts[0]} and {layout}."
            )
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def _read(path: Path, most_particles: int, labelled: bool) -> dict[str, np.ndarray]:
    stored = read_arrays(path)
    needed = ("x", "v", "charge", "y") if labelled else ("x", "v", "charge")
    if missing := [key for key in needed if key not in stored]:
        raise InputError(
            f"{path} has no array {', '.join(missing)}. It has: {', '.join(stored) or '(none)'}."
        )
    shape = stored["x"].shape
    if len(shape) != 3 or 0 in shape:
        raise InputError(f"{path}: x needs shape (systems, particles, dimensions), got {shape}.")
    if not 2 <= shape[1] <= most_particles:
        raise InputError(
            f"{path}: x has shape {shape}, so {shape[1]:,} particles in a system. "
            f"It needs 2 to {most_particles:,}."
        )
    if stored["charge"].shape == (*shape[:2], 1):
        stored["charge"] = stored["charge"][..., 0]
    shapes = {**dict.fromkeys(_LIKE_POSITIONS, shape), "charge": shape[:2], "split": shape[:1]}
    arrays = {key: stored[key] for key in shapes if key in stored}
    for key, value in arrays.items():
        if value.shape != shapes[key] or value.dtype.kind not in "iuf":
            raise InputError(
                f"{path}: {key} needs numbers of shape {shapes[key]}, "
                f"got {value.dtype} of shape {value.shape}."
            )
        finite = np.isfinite(value).reshape(len(value), -1).all(axis=1)
        if not finite.all():
            raise InputError(f"{path}: {key} is not finite in system {finite.argmin() + 1}.")
    if "split" in arrays and not np.isin(arrays["split"], (0, 1, 2)).all():
        raise InputError(f"{path}: split must hold 0 (training), 1 (validation) or 2 (test).")
    return arrays
