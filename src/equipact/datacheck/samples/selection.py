"""Choose the stored samples that a statistical test may treat as independent."""

import hashlib
from typing import Any

import numpy as np
from torch import Tensor

from equipact.datacheck.samples.dataset import Samples
from equipact.datacheck.samples.fields import node_axis
from equipact.errors import InputError
from equipact.groups.element import Array

_MAX_ROWS = 150_000  # Samples times nodes, which bounds the memory.
_MIN_KEPT = 100  # However large the samples, since fewer give the tests no power.


def read_groups(groups: Any, count: int) -> Array | None:
    """Return each sample's group as a number from 0."""
    if groups is None:
        return None
    names = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    if names.shape != (count,):
        raise InputError(
            f"groups needs one name or number for each of the {count:,} samples, "
            f"got shape {names.shape}."
        )
    return np.unique(names.astype(str), return_inverse=True)[1]


def independent_sample(
    samples: Samples, groups: Array | None, most: int, rng: np.random.Generator
) -> tuple[Samples, list[str]]:
    """Return samples in random order, with one of each group and no input twice, and notes."""
    rows, notes = rng.permutation(len(samples)), []
    if groups is not None:
        rows = rows[np.sort(np.unique(groups[rows], return_index=True)[1])]
        notes.append(f"One sample stands for each of the {len(rows):,} groups.")
    drawn = samples.take(rows[:most])
    first: dict[bytes, int] = {}
    for row in range(min(len(drawn), max(_MIN_KEPT, _MAX_ROWS // node_axis(drawn)[1].max()))):
        key = hashlib.blake2b(b"".join(column.values[row].tobytes() for column in drawn.inputs))
        first.setdefault(key.digest(), row)
    if repeated := row + 1 - len(first):
        notes.append(f"{repeated:,} samples were left out, because their inputs repeat another's.")
    return drawn.take(np.array(list(first.values()))), notes
