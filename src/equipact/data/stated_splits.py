"""The split that a user's file states for each sample."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from equipact.data.image_set import SPLIT_NAMES, SPLITS
from equipact.errors import InputError

SPELLINGS = "train, validation or test, or 0, 1 or 2"
_NUMBERS = {
    **{name: SPLITS.index(split) for name, split in SPLIT_NAMES.items()},
    **{text: number for number in range(len(SPLITS)) for text in (f"{number}", f"{number}.0")},
}


def split_number(value: object) -> int | None:
    """Return the place in `SPLITS` of a split's name or number, or None if it is neither."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return _NUMBERS.get(text.strip().casefold())


def split_array(arrays: Mapping[str, np.ndarray], count: int, path: Path) -> np.ndarray | None:
    """Return the numbers in an array file's `split`, if it has one."""
    stated = [array for key, array in arrays.items() if key.casefold() in ("split", "splits")]
    if not stated:
        return None
    numbers = [split_number(value) for value in stated[0].ravel().tolist()]
    if len(numbers) != count or None in numbers:
        raise InputError(f"{path}: split must be {SPELLINGS}, for each of the {count:,} samples.")
    return np.array(numbers)
