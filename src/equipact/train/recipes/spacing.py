"""The symmetry that a grid keeps, given the size of its pixels or voxels."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from equipact.errors import InputError
from equipact.groups import Cube, D, Group, generated
from equipact.groups.element import matrix_of
from equipact.nn.image.fields import grid_group
from equipact.utils.notices import Notices, notify

# Headers round their spacings, and a stretch this small moves no edge of a 50-pixel object.
_EQUAL = 0.02
# Scans at spacings this far apart show a network different sizes of the same object.
_ONE_SCALE = 1.5


def choose_group(
    asked: str | None, dim: int, given: Sequence[float], found: Iterable[Sequence[float] | None]
) -> Group:
    """Return the group that was asked for, or the largest that keeps the (z, y, x) spacing.

    That is the `given` one, or else all that were `found` in the files.
    """
    if given and len(given) != dim:
        raise InputError(f"--spacing needs {dim} numbers here: {' '.join('ZYX'[-dim:])}.")
    spacings = [given] if given else [s for s in found if s and len(s) >= dim]
    stated = np.array([spacing[::-1][:dim] for spacing in spacings]).reshape(-1, dim)
    if not len(stated) and dim == 3:
        notify(
            "The files state no voxel spacing, so voxels are taken to be cubes. If they are not, "
            "give --spacing Z Y X."
        )
    elif len(stated) and (stated.max(0) > _ONE_SCALE * stated.min(0)).any():
        notify(
            f"The spacing runs from {_text(stated.min(0))} to {_text(stated.max(0))}, and nothing "
            "is resampled. A network learns better from one spacing."
        )
    ratios = stated[:, :, None] / stated[:, None, :]
    equal = (abs(np.log(ratios)) < _EQUAL).all(0)
    left, words = _subgroup(equal)
    group = left if asked is None else grid_group(asked, dim)
    swaps_unequal = any((abs(matrix_of(g)) > 1e-9)[~equal].any() for g in group.elements())
    if not equal.all() and (asked is None or swaps_unequal):
        example = stated[abs(np.log(ratios)).max((1, 2)).argmax()]
        used = f"{group} also swaps unequal axes" if swaps_unequal else "the network keeps that"
        notify(
            f"The spacing is {_text(example)}, which breaks the symmetry of the "
            f"{'cube' if dim == 3 else 'square'}. What is left is {words}, and {used}. For all of "
            "the symmetry, resample to equal spacing."
        )
    return group


def spacing_metadata(dim: int, found: Iterable[Sequence[float] | None]) -> dict[str, Any]:
    """Record the median of the spacings that the training files state, if any does."""
    stated = [spacing[-dim:] for spacing in found if spacing and len(spacing) >= dim]
    return {"spacing": np.median(stated, axis=0).tolist()} if stated else {}


def check_spacing(
    metadata: Mapping[str, Any], spacing: Sequence[float] | None, place: object, notices: Notices
) -> None:
    """Warn of a file in which objects have another size than in training."""
    usual = metadata.get("spacing")
    if usual and spacing and len(spacing) >= len(usual):
        ratios = np.divide(spacing[-len(usual) :], usual)
        if np.maximum(ratios, 1 / ratios).max() > _ONE_SCALE:
            trained = _text(np.array(usual[::-1]))
            notices.add(place, f"its spacing is far from that of training, {trained}. Resample it.")


def _subgroup(equal: np.ndarray) -> tuple[Group, str]:
    """Return the grid's symmetries that swap only equal axes, and their description."""
    if len(equal) == 2:
        return (D(4), "D(4)") if equal.all() else (D(2), "D(2), the reversals of x and y")
    if equal.all():
        return Cube(48), "Cube(48)"
    reversals = [np.diag(1 - 2 * row) for row in np.eye(3)]
    for axis, name in enumerate("xyz"):
        if equal[axis - 1, axis - 2]:
            quarter_turn = matrix_of(D(4, name).elements()[1])
            words = f"D(4, axis={name}) with the reversal of {name}: 16 of the 48 elements"
            return generated(quarter_turn, reversals[axis - 1], reversals[axis]), words
    return generated(*reversals), "the reversals of x, y and z: 8 of the 48 elements"


def _text(xyz: np.ndarray) -> str:
    axes = ", ".join("zyx"[-len(xyz) :])
    return f"{' x '.join(f'{step:.4g}' for step in xyz[::-1])} ({axes})"
