"""Which samples are trained on, and which are held out: one rule for every recipe."""

from collections.abc import Sequence

import numpy as np

from equipact.data import Structure
from equipact.data.elements import elements_of
from equipact.data.overlap import check_apart, fingerprint
from equipact.data.stated_splits import SPELLINGS, split_number
from equipact.errors import InputError
from equipact.train.config import Config, SplitConfig

TRAIN, VALIDATION, TEST = range(3)
_SAME_POSITION = 1e-3  # Å. Text formats keep more digits, and atoms move further in a step.


def split(stated: np.ndarray, config: SplitConfig) -> list[np.ndarray]:
    """Return the training, validation and test indices, given each sample's own split.

    A split that the data has is kept. One that it lacks is drawn from the training samples.

    >>> config = SplitConfig(epochs=1, test_share=0.25)
    >>> [len(part) for part in split(np.full(20, TRAIN), config)]
    [13, 2, 5]
    """
    pool, *own = (np.flatnonzero(stated == part) for part in (TRAIN, VALIDATION, TEST))
    if not len(pool):
        raise InputError("The training set is empty: no sample has the split 0, or train.")
    shares = (config.validation_share, 0 if config.test else config.test_share)
    sizes = [
        max(1, round(share * len(pool))) if share and not len(part) else 0
        for share, part in zip(shares, own, strict=True)
    ]
    if sum(sizes) >= len(pool):
        raise InputError(
            f"Holding out {sum(sizes)} of {len(pool)} samples leaves none to train on. "
            "Give more data, or a smaller --validation-share and --test-share."
        )
    order = np.random.default_rng(config.split_seed).permutation(pool)
    *drawn, train = np.split(order, np.cumsum(sizes))
    return [np.sort(train[: config.samples]), *map(np.union1d, own, drawn)]


def split_structures(
    structures: Sequence[Structure], config: SplitConfig, test: list[Structure] | None
) -> list[list[Structure]]:
    """Split by the label `split`, if there is one. `test` is what `config.test` holds.

    A model knows only the elements that it was trained on, so a randomly held-out frame
    moves to the training set if it has an element that the set lacks.
    """
    stated = np.full(len(structures), TRAIN)
    if any(_split_label(structure) is not None for structure in structures):
        stated = np.array([_stated(structure) for structure in structures])
    train, *held_out = split(stated, config)
    if unseen := set(elements_of(structures)) - set(elements_of(structures[i] for i in train)):
        others = np.setdiff1d(np.flatnonzero(stated == TRAIN), train)
        for i in others[np.isin(others, np.concatenate(held_out)).argsort(kind="stable")]:
            if unseen & (present := set(structures[i].z.tolist())):
                train, unseen = np.append(train, i), unseen - present
        held_out = [np.setdiff1d(part, train) for part in held_out]
    parts = [[structures[i] for i in part] for part in (train, *held_out)]
    if test is None:
        return parts
    used, held = (map(_geometry, part) for part in (parts[TRAIN] + parts[VALIDATION], test))
    check_apart(used, held, [frame.source for frame in test], refuse=not config.legacy_reader)
    return [*parts[:TEST], test]


def _geometry(structure: Structure) -> bytes:
    """Hash a frame coarsely, so that a copy in another format mostly has the same hash."""
    lengths = np.concatenate([structure.pos, structure.cell * structure.pbc[:, None]])
    # The offset keeps numbers that were written with few digits away from a boundary.
    return fingerprint(structure.z, np.floor(lengths / _SAME_POSITION + 0.4142).astype(np.int64))


def at_most(indices: np.ndarray, config: Config) -> np.ndarray:
    """Draw `config.samples` of the training indices. A smaller draw is part of a larger one."""
    return np.sort(np.random.default_rng(config.split_seed).permutation(indices)[: config.samples])


def _split_label(structure: Structure) -> object:
    return {key.casefold(): value for key, value in structure.info.items()}.get("split")


def _stated(structure: Structure) -> int:
    value = _split_label(structure)
    if (number := split_number(value)) is None:
        raise InputError(
            f"{structure.source}: split must be {SPELLINGS}, on every frame or in every row of "
            f"--labels. Here it is {'missing' if value is None else repr(str(value))}."
        )
    return number
