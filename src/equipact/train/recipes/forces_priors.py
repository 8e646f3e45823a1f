"""From training frames to a potential's offsets, isolated atoms and repulsive core."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from equipact.data import Structure
from equipact.data.elements import symbols_of
from equipact.data.potential_labels import PotentialLabels
from equipact.errors import require
from equipact.models.graph.priors import neighbor_weight
from equipact.train.configs.forces import ForcesConfig
from equipact.train.datasets import GraphSet, neighbor_list
from equipact.utils.notices import notify

_BOND_REACH = 1.25  # in sums of covalent radii: beyond a bond's thermal stretch
_LONGEST = 0.6  # of the cutoff: the most for a bond's reach or a closest approach
_ONSET = 0.9  # of a pair's closest approach, which leaves room for hotter dynamics
# Å. With no reference, an atom is bound by the work of a typical force over this length. That is
# 3 eV for an organic molecule and 2 eV for silicon, and it shrinks with the forces of a noble gas.
_BINDING_LENGTH = 2.5
# An atom is wholly bound at this share of the least neighbor count of a training atom. The top of
# the range is that of two bonds, so a model of the bulk leaves most small molecules alone.
_BOUND_AT, _BOUND_AT_RANGE = 0.8, (0.5, 2.0)
STRONGEST_BINDING = 15.0  # eV for each atom. Tungsten has 9.
_SAME_ENERGY = 1e-3  # eV
_FRAMES_SEARCHED = 5000


def reference_energies(
    lone: Sequence[Structure], config: ForcesConfig, labels: PotentialLabels
) -> dict[int, float]:
    """The energies of isolated atoms in eV, by atomic number. The flag overrides the frames."""
    found: dict[int, list[float]] = {}
    for frame in lone if config.energy_weight else ():
        if (energy := labels.convert(frame, ["energy"]).info.get("energy")) is not None:
            found.setdefault(int(frame.z[0]), []).append(energy)
    chosen = {z: min(energies) for z, energies in found.items()} | config.given_references()
    for z, energies in found.items():
        if max(abs(energy - chosen[z]) for energy in energies) > _SAME_ENERGY:
            notify(
                f"Isolated {symbols_of([z])[0]} is given several energies, and {chosen[z]:.4f} eV "
                "is used: that of --reference-energies, or else the lowest."
            )
    return chosen


def fit_offsets(
    counts: np.ndarray, energies: np.ndarray, start: np.ndarray, loose: np.ndarray | None = None
) -> np.ndarray:
    """Solve `counts @ offsets ≈ energies`, staying near `start` wherever that is not NaN.

    Frames of one composition fix only the offsets' sum. Elements with no start then take all of
    the difference. If there are none, the atoms of `loose` elements share it equally, or else all.
    """
    free, offsets = np.isnan(start), np.nan_to_num(start)
    sharing = loose if loose is not None and loose.any() else np.ones(len(start))
    first = np.eye(len(start))[:, free] if free.any() else sharing[:, None]
    for directions in (first, np.eye(len(start))):
        missing = energies - counts @ offsets
        offsets = (
            offsets + directions @ np.linalg.lstsq(counts @ directions, missing, rcond=None)[0]
        )
    return np.asarray(offsets)


def describe_isolated(
    metadata: Mapping[str, Any], references: Mapping[int, float], fewest: float, cutoff: float
) -> dict[str, Any]:
    """Each element's energy as an isolated atom, and which of them are references."""
    elements, fit = metadata["elements"], metadata["normalisation"]
    offsets, known = np.ravel(fit["offsets"]), [z for z in elements if z in references]
    guesses = offsets + _BINDING_LENGTH * fit["scale"][0]
    energies = [references.get(z, float(guess)) for z, guess in zip(elements, guesses, strict=True)]
    if (binding := np.abs(energies - offsets)[np.isin(elements, known)]).size and (
        binding.max() > STRONGEST_BINDING
    ):
        notify(
            f"The reference energies bind an atom by {binding.max():.3g} eV, which is too much. "
            "Check that they are in eV, and from the same method as the frames."
        )
    return {
        "energies": energies,
        "known": known,
        "bond_reach": _reach(elements, cutoff).tolist(),
        "fewest_neighbors": fewest,
        "bound_at": float(np.clip(_BOUND_AT * fewest, *_BOUND_AT_RANGE)),
    }


@dataclass(frozen=True)
class Extremes:
    """How far a data set goes: each pair's closest approach, and an atom's least neighbor count."""

    closest: np.ndarray
    fewest: float

    @staticmethod
    def of(train: GraphSet, elements: list[int], cutoff: float) -> "Extremes":
        size, reach = len(elements), torch.tensor(_reach(elements, cutoff)).flatten()
        closest, fewest = torch.full_like(reach, cutoff), math.inf
        # The closest pair is often in a rare frame, such as a dimer, so skip none that is cheap.
        has_lists = "edge_index" in train.graphs[0]
        for graph in train.graphs[:: 1 if has_lists else len(train) // _FRAMES_SEARCHED + 1]:
            found = graph if has_lists else neighbor_list(graph, cutoff, periodic=True)
            (sender, receiver), pos = found["edge_index"], graph["pos"].double()
            vectors = pos[receiver] - pos[sender]
            if "shifts" in found:
                vectors -= found["shifts"].double() @ graph["cell"][0].double()
            species = torch.searchsorted(torch.tensor(elements), graph["z"])
            pairs, d = species[sender] * size + species[receiver], vectors.norm(dim=1)
            closest.scatter_reduce_(0, pairs, d, "amin")
            weights = neighbor_weight(d, reach[pairs], cutoff)
            fewest = min(fewest, float(d.new_zeros(len(pos)).index_add(0, receiver, weights).min()))
        table = closest.view(size, size).numpy()
        return Extremes(np.minimum(table, table.T), fewest)

    def joined(self, other: "Extremes") -> "Extremes":
        return Extremes(np.minimum(self.closest, other.closest), min(self.fewest, other.fewest))


def describe_core(extremes: Extremes, elements: list[int], cutoff: float) -> dict[str, Any]:
    """Each pair's closest approach, and where its core sets in."""
    table = extremes.closest
    known = np.where(table < cutoff, np.minimum(table, _LONGEST * cutoff), _reach(elements, cutoff))
    return {"closest": table.tolist(), "onset": (_ONSET * known).tolist()}


def _reach(elements: list[int], cutoff: float) -> np.ndarray:
    radii = require("ase.data", "atoms").covalent_radii[elements]
    return np.asarray(np.minimum(_BOND_REACH * (radii[:, None] + radii), _LONGEST * cutoff))
