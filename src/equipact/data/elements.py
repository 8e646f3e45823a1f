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
