"""Pairs of the example's species, each alone in space."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from equipact.auditor.claims.potential import VACUUM, NotApplicable, PotentialUnderTest
from equipact.auditor.claims.structures import Structure

Pair = tuple[int, int]
"""Two atoms of the example that stand for their species."""

FARTHEST = 20.0  # Å: the longest pair that is scanned
_MOST_PAIRS = 21  # those of six species
_SIDE = FARTHEST + VACUUM


def new_pairs(potential: PotentialUnderTest, claim: str) -> tuple[list[Pair], list[NotApplicable]]:
    """The pairs that no earlier example had, the commonest species first, and what is left out."""
    species, counts = np.unique(potential.layout.species, return_counts=True)
    common = species[np.argsort(-counts, kind="stable")].tolist()
    every = [(first, second) for i, second in enumerate(common) for first in common[: i + 1]]
    pairs = [
        pair
        for pair in every[:_MOST_PAIRS]
        if potential.is_new(
            claim, *sorted(tuple(potential.layout.species_rows[atom]) for atom in pair)
        )
    ]
    rest = f"The claim {claim} for the rarest {len(every) - _MOST_PAIRS} pairs of species."
    return pairs, [NotApplicable(rest, in_part=True)] if len(every) > _MOST_PAIRS else []


def apart(potential: PotentialUnderTest, pairs: Sequence[Pair], distance: float) -> Structure:
    """The pairs in one structure, far from each other. Each lies along x and near x = 0, where
    float32 resolves its length best."""
    rows = int(np.ceil(len(pairs) ** 0.5))
    places = _SIDE * np.array([divmod(place, rows) for place in range(len(pairs))])
    positions = np.array([[x, *place] for place, x in itertools.product(places, (0, distance))])
    structure = replace(potential.example, positions=1 + positions, source=np.ravel(pairs))
    return structure.in_box(np.append(0, places.max(0)) + _SIDE)


def pair_name(potential: PotentialUnderTest, pair: Pair) -> str:
    return "-".join(map(potential.layout.symbol, pair))
