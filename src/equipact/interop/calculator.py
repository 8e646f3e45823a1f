"""An ASE calculator for a trained potential."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from equipact.data import Structure
from equipact.data.elements import check_elements
from equipact.data.voigt import to_voigt
from equipact.errors import InputError, require
from equipact.models import GraphNetwork, Potential
from equipact.train.recipes.forces_model import ForceField
from equipact.train.run import open_run, usable_device

if TYPE_CHECKING:
    from ase.calculators.calculator import Calculator
else:
    Calculator = require("ase.calculators.calculator", "atoms").Calculator

Source = str | os.PathLike[str] | nn.Module

_SPREADS = ("energy_std", "forces_std")


class EquipactCalculator(Calculator):  # type: ignore[misc]
    """Energy in eV, forces in eV/Å and, in a periodic cell, stress in eV/Å³.

    `model` is the folder of an `equipact train forces` run, what `eq.load` returns for one, or a
    `Potential` that reads atomic numbers and Å. `device` and `dtype` move it, in place, as
    `Module.to` does; `torch.float64` suits phonons and tight relaxations. A run also gives each
    atom's share of the energy, as "energies".

    A list of models is an ensemble. Its results are the members' means, and the properties
    "forces_std" (atoms, 3) and "energy_std" are their standard deviations.

    >>> from ase.build import molecule
    >>> from equipact.models import SchNet
    >>> water = molecule("H2O")
    >>> water.calc = EquipactCalculator(Potential(SchNet(outputs={"energy": "scalar"}, cutoff=4.0)))
    >>> water.get_forces().shape
    (3, 3)
    """

    implemented_properties: list[str] = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(
        self,
        model: Source | Sequence[Source],
        *,
        device: str | torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if dtype not in (None, torch.float32, torch.float64):
            raise InputError(f"dtype must be torch.float32 or torch.float64, got {dtype!r}.")
        sources = model if isinstance(model, list | tuple) else [model]
        if not sources:
            raise InputError("The list of models is empty. Give one run, or several.")
        self._members = [_prepared(source, device, dtype) for source in sources]
        self.model = self._members[0]
        self.implemented_properties = [*self.implemented_properties]
        if all(isinstance(member, ForceField) for member in self._members):
            self.implemented_properties.append("energies")
        if len(sources) > 1:
            self.implemented_properties += _SPREADS

    def calculate(
        self,
        atoms: Any = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = (),
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        each = [self._results_of(member, self.atoms) for member in self._members]
        stacked = {
            name: np.stack([results[name] for results in each])
            for name in self.implemented_properties
            if name in each[0]
        }
        self.results = {name: values.mean(0) for name, values in stacked.items()}
        self.results["energy"] = self.results["free_energy"] = float(self.results["energy"])
        if len(each) > 1:
            self.results["energy_std"] = float(stacked["energy"].std(ddof=1))
            self.results["forces_std"] = stacked["forces"].std(0, ddof=1)

    def export_properties(self) -> Any:
        """What `Atoms.get_properties` returns. ASE refuses names that it does not know."""
        known = {name: value for name, value in self.results.items() if name not in _SPREADS}
        return require("ase.outputs", "atoms").Properties(known)

    def _results_of(self, model: ForceField | Potential, atoms: Any) -> dict[str, np.ndarray]:
        structure = Structure(
            atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, source="This structure"
        )
        wanted = {"stress": bool(atoms.pbc.any() and atoms.cell.rank == 3)}
        if isinstance(model, ForceField):
            check_elements(structure, model.elements)
            wanted["energies"] = True
        weight = next(model.parameters())
        with torch.no_grad():
            results = model(
                weight.new_tensor(_near_origin(atoms, model)),
                z=torch.tensor(atoms.numbers, device=weight.device),
                cell=weight.new_tensor(atoms.cell.array),
                pbc=torch.tensor(atoms.pbc, device=weight.device),
                **wanted,
            )
        names = ["energy", "forces", *(name for name, is_wanted in wanted.items() if is_wanted)]
        found = {name: results[name].cpu().double().numpy() for name in names}
        found["energy"] = found["energy"][0]
        if wanted["stress"]:
            found["stress"] = to_voigt(found["stress"][0])
        return found


def _prepared(
    model: object, device: str | torch.device | None, dtype: torch.dtype | None
) -> ForceField | Potential:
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
    model.to(device and usable_device(device)).eval()
    # Only the network: the offsets of a ForceField have to stay in float64.
    _network(model).to(dtype)
    return model


def _network(model: ForceField | Potential) -> GraphNetwork[Any]:
    return model.energy.network if isinstance(model, ForceField) else model.network


def _near_origin(atoms: Any, model: ForceField | Potential) -> np.ndarray:
    """Atoms wander in a long run, and float32 would lose their distances far from zero."""
    if not _network(model).equivariant:
        return np.asarray(atoms.positions)
    positions = atoms.get_positions(wrap=True) if atoms.pbc.any() else atoms.positions
    return np.asarray(positions - positions.mean(axis=0))
