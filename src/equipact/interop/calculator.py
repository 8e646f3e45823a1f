"""An ASE calculator for a trained potential."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import nn

from equipact.data import Structure
from equipact.data.elements import check_elements
from equipact.data.voigt import to_voigt
from equipact.errors import InputError, require
from equipact.models import Potential
from equipact.train.recipes.forces_model import ForceField
from equipact.train.run import open_run, usable_device

if TYPE_CHECKING:
    from ase.calculators.calculator import Calculator
else:
    Calculator = require("ase.calculators.calculator", "atoms").Calculator


class EquipactCalculator(Calculator):  # type: ignore[misc]
    """Energy in eV, forces in eV/Å and, in a periodic cell, stress in eV/Å³.

    `model` is the folder of an `equipact train forces` run, what `eq.load` returns for one, or a
    `Potential` that reads atomic numbers and Å. `device` and `dtype` move it, in place, as
    `Module.to` does; `torch.float64` suits phonons and tight relaxations.

    >>> from ase.build import molecule
    >>> from equipact.models import SchNet
    >>> water = molecule("H2O")
    >>> water.calc = EquipactCalculator(Potential(SchNet(outputs={"energy": "scalar"}, cutoff=4.0)))
    >>> water.get_forces().shape
    (3, 3)
    """

    implemented_properties: ClassVar = ["energy", "free_energy", "forces", "stress"]

    def __init__(
        self,
        model: str | os.PathLike[str] | nn.Module,
        *,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if isinstance(model, str | os.PathLike):
            run = open_run(Path(model))
            if run.recipe_name != "forces":
                raise InputError(
                    f"{model} is a run of {run.recipe_name}, which has no forces. "
                    "Train a potential with: equipact train forces"
                )
            model = run.load_model()
        if not isinstance(model, ForceField | Potential):
            raise InputError(
                f"A calculator needs a forces run or a Potential, got {type(model).__name__}. "
                "Wrap a network with equipact.models.Potential."
            )
        if dtype not in (None, torch.float32, torch.float64):
            raise InputError(f"dtype must be torch.float32 or torch.float64, got {dtype!r}.")
        self.model = model.to(device and usable_device(device)).eval()
        # Only the network: the offsets of a ForceField have to stay in float64.
        network = model.energy.network if isinstance(model, ForceField) else model.network
        network.to(dtype)

    def calculate(
        self,
        atoms: Any = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = (),
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        atoms, weight = self.atoms, next(self.model.parameters())
        structure = Structure(
            atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, source="This structure"
        )
        if isinstance(self.model, ForceField):
            check_elements(structure, self.model.elements)
        has_stress = bool(atoms.pbc.any() and atoms.cell.rank == 3)
        with torch.no_grad():
            results = self.model(
                weight.new_tensor(self._near_origin(atoms)),
                z=torch.tensor(atoms.numbers, device=weight.device),
                cell=weight.new_tensor(atoms.cell.array),
                pbc=torch.tensor(atoms.pbc, device=weight.device),
                stress=has_stress,
            )
        energy = results["energy"].item()
        forces = results["forces"].cpu().double().numpy()
        self.results = {"energy": energy, "free_energy": energy, "forces": forces}
        if has_stress:
            self.results["stress"] = to_voigt(results["stress"][0].cpu().double().numpy())

    def _near_origin(self, atoms: Any) -> np.ndarray:
        """Atoms wander in a long run, and float32 would lose their distances far from zero."""
        if not self.model.contract.group.has("translation"):
            return np.asarray(atoms.positions)
        positions = atoms.get_positions(wrap=True) if atoms.pbc.any() else atoms.positions
        return np.asarray(positions - positions.mean(axis=0))
