"""Which elements a data set has, and how much of a label each of them explains."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from equipact.data.structure import LAST_ELEMENT, Structure
from equipact.errors import InputError, require


def elements_of(structures: Iterable[Structure]) -> list[int]:
    """Return the atomic numbers that occur, in rising order."""
    return [int(z) for z in np.unique(np.concatenate([structure.z for structure in structures]))]


def symbols_of(numbers: Iterable[int]) -> list[str]:
    symbols = require("ase.data", "atoms").chemical_symbols
    return [symbols[z] for z in numbers]


def check_elements(structure: Structure, known: Collection[int]) -> None:
    """Refuse a structure with an element that a model was not trained on."""
    if unseen := sorted(set(structure.z.tolist()).difference(known)):
        raise InputError(
            f"{structure.source} contains {', '.join(symbols_of(unseen))}, which the training set "
            f"does not. The model knows {', '.join(symbols_of(known))}; train on data that has "
            "every element you need."
        )


def composition(structures: Sequence[Structure], elements: Sequence[int]) -> np.ndarray:
    """Return how many atoms of each element each structure has, (structures, elements)."""
    columns = np.asarray(elements)
    return np.array([np.bincount(s.z, minlength=LAST_ELEMENT + 1)[columns] for s in structures])


def fit_offsets(
    structures: Sequence[Structure], values: Sequence[float] | np.ndarray, elements: Sequence[int]
) -> np.ndarray:
    """Fit `value ≈ sum over atoms of offset[element]` by least squares, in float64.

    Where the compositions do not decide the offsets, as for one molecule's trajectory, the
    smallest that fit are returned.

    >>> dimer = Structure(np.array([1, 1]), np.eye(2, 3))
    >>> fit_offsets([dimer], [-31.0], [1]).round(6)
    array([-15.5])
    """
    counts = composition(structures, elements).astype(np.float64)
    offsets: np.ndarray = np.linalg.lstsq(counts, np.asarray(values, np.float64), rcond=None)[0]
    return offsets
