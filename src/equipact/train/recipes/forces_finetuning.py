"""Starting a potential from another run's weights, on new data and new elements."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from equipact.errors import InputError, require
from equipact.train.configs.forces import ForcesConfig
from equipact.train.datasets import GraphSet
from equipact.train.recipes.forces_model import ForceField
from equipact.train.recipes.forces_priors import STRONGEST_BINDING, Extremes, fit_offsets
from equipact.train.run import Run, open_run
from equipact.utils.notices import notify

ARCHITECTURE = ("model", "features", "layers", "cutoff", "radial", "max_order")
_EMBEDDING = "embed_z.weight"
_USELESS_ERROR = 2.0  # relative to the forces. Predicting none at all gives 1.
_FRAMES_PREDICTED = 200
_SAME_METHOD = 0.1  # eV for each atom. Two methods' total energies differ by much more.


@dataclass(frozen=True)
class Parent:
    """The run that `--finetune` names."""

    run: Run

    @staticmethod
    def open(folder: Path) -> "Parent":
        run = open_run(folder)
        if run.recipe_name != "forces":
            raise InputError(
                f"--finetune: {folder} is a run of {run.recipe_name}. Give a run of forces."
            )
        return Parent(run)

    @property
    def facts(self) -> Mapping[str, Any]:
        return self.run.metadata

    def settings(self) -> dict[str, Any]:
        return self.run.config.model_dump(include={*ARCHITECTURE, "repulsion"})

    def check(self, config: ForcesConfig) -> None:
        for name in ARCHITECTURE:
            if (own := self.settings()[name]) != getattr(config, name):
                raise InputError(
                    f"--finetune keeps the network of {self.run.folder}, whose {name} is {own}. "
                    f"Leave out --{name.replace('_', '-')}, or train from nothing."
                )

    def offsets(self, elements: list[int]) -> np.ndarray:
        """The parent's offset for each of `elements`, and NaN for the new ones."""
        values = np.ravel(self.facts["normalisation"]["offsets"])
        known = dict(zip(self.facts["elements"], values, strict=True))
        return np.array([known.get(z, np.nan) for z in elements])

    def refit_offsets(
        self,
        elements: list[int],
        counts: np.ndarray,
        energies: np.ndarray,
        references: Mapping[int, float],
    ) -> np.ndarray:
        """Fit near the parent's offsets, having moved them to the new data's `references`.

        Frames of one composition do not tell each element's offset. One that stayed with another
        method, or with no references at all, could lie far above its isolated atom.
        """
        own = self.offsets(elements)
        new, old = (
            np.array([given.get(z, np.nan) for z in elements])
            for given in (references, self._own_references())
        )
        binding, implied = old - own, new - own
        if not ((implied < 0) | (implied > STRONGEST_BINDING)).any():
            binding = np.where(np.isnan(binding), implied, binding)
        has_reference = ~np.isnan(new)
        start = np.where(has_reference, new - np.nan_to_num(binding), own)
        if (np.abs(start - own) > _SAME_METHOD).any():
            start[counts.any(0) & ~has_reference] = np.nan
        return fit_offsets(counts, energies, start, loose=has_reference & np.isnan(binding))

    def references(self, elements: list[int], offsets: np.ndarray) -> dict[int, float]:
        """The parent's reference energies, unless `offsets` are another method's."""
        # A new element's offset, which is NaN here, could hide such a move.
        is_same = np.abs(offsets - self.offsets(elements)).max() <= _SAME_METHOD
        return self._own_references() if is_same else {}

    def _own_references(self) -> dict[int, float]:
        if not (isolated := self.facts.get("isolated")):
            return {}
        energies = dict(zip(self.facts["elements"], isolated["energies"], strict=True))
        return {z: energies[z] for z in isolated["known"]}

    def extremes(self, elements: list[int], cutoff: float) -> Extremes:
        """Those of the parent's data, as far as it has recorded them."""
        table = np.full((len(elements), len(elements)), cutoff)
        if "core" in self.facts:
            places = np.searchsorted(elements, self.facts["elements"])
            table[np.ix_(places, places)] = self.facts["core"]["closest"]
        return Extremes(table, self.facts.get("isolated", {}).get("fewest_neighbors", np.inf))

    def copy_weights(self, model: ForceField) -> None:
        """A new element starts as the known one of the nearest covalent radius."""
        source: Any = self.run.load_model()
        weights, known = source.energy.network.state_dict(), self.facts["elements"]
        radii = require("ase.data", "atoms").covalent_radii
        rows = [
            known.index(z) if z in known else int(np.abs(radii[known] - radii[z]).argmin())
            for z in model.elements
        ]
        model.energy.network.load_state_dict(weights | {_EMBEDDING: weights[_EMBEDDING][rows]})

    @torch.no_grad()
    def unexplained(self, model: ForceField, train: GraphSet) -> tuple[np.ndarray, np.ndarray]:
        """Some frames, and their energies less what the parent's weights give in `model`."""
        self.copy_weights(model)
        frames = np.arange(0, len(train), len(train) // _FRAMES_PREDICTED + 1)
        # A rare element needs its offset too.
        firsts = {z: n for n, graph in enumerate(train.graphs) for z in graph["z"].tolist()}
        frames = np.union1d(frames, list(firsts.values()))
        graphs = [train.graphs[n] for n in frames.tolist()]
        found = [model.eval()(g["pos"], g["z"], None, g["cell"], g["pbc"]) for g in graphs]
        energies, forces = (torch.cat([g[key] for g in graphs]) for key in ("energy", "forces"))
        error = (torch.cat([each["forces"] for each in found]) - forces).norm() / forces.norm()
        if error > _USELESS_ERROR:
            notify(
                f"The forces of {self.run.folder} are wrong by {error:.3g} times their size on the "
                "new frames, so it knows little of them. Compare with a run without --finetune."
            )
            # Offsets that cancelled its energies would make it keep those.
            return frames, energies.numpy()
        return frames, (energies - torch.cat([each["energy"] for each in found])).numpy()
