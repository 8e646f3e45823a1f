"""Where a model's inputs hold the atoms: reading a structure from them, and writing one back."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.auditor.claims.structures import Structure
from equipact.auditor.report.records import SavedStructure
from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.tensors import as_tensor
from equipact.contracts.containers import is_atoms
from equipact.contracts.leaves import Leaf, number_kind
from equipact.errors import ContractError, InputError
from equipact.groups.element import Array
from equipact.laws.arrays import like

_ATOMIC_NUMBERS = ("numbers", "z", "atomic_numbers")
_TOTALS = ("charge", "spin", "multiplicity", "magmom")
_ELEMENTS = 118
_SAVED_ARRAYS = ("initial_charges", "initial_magmoms")  # ASE's calculators read these too


class Layout:
    """The inputs of one example: `ase.Atoms`, or arrays with a `point` and perhaps a `cell`."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        clouds = [leaf for leaf in inputs.arrays if leaf.law.traits.position]
        if len(clouds) != 1:
            raise ContractError("claims: a potential needs exactly one input with the law point.")
        self.positions = clouds[0]
        self.dim = self.positions.shape[-1]
        self.cell = next((leaf for leaf in inputs.arrays if leaf.law.traits.lattice), None)
        self.atom_axis = next((name for name in self.positions.law.axes if name != "_"), None)

    @cached_property
    def example(self) -> Structure:
        positions = _numbers(self.positions).reshape(-1, self.dim)
        cell: Array | None = None
        pbc: Array = np.zeros(self.dim, dtype=bool)
        if self.cell and _numbers(self.cell).size == self.dim**2:
            cell = _numbers(self.cell).reshape(self.dim, self.dim)
            pbc = np.logical_and(cell.any(1), True if self.stated_pbc is None else self.stated_pbc)
        return Structure(positions, np.arange(len(positions)), cell, pbc)

    @cached_property
    def stated_pbc(self) -> Array | None:
        """ASE's flags, or an input named pbc, or one of a boolean for each direction."""
        if is_atoms(self.inputs.nesting):
            return np.asarray(self.inputs.nesting.pbc)
        for leaf in self.inputs.leaves:
            if number_kind(leaf.value) == "whole" and self._atom_dim(leaf) is None:
                flags = as_tensor(leaf.value).flatten()
                if last_key(leaf) == "pbc" and len(flags) in (1, self.dim):
                    return flags.bool().expand(self.dim).numpy()
                if flags.dtype == torch.bool and len(flags) == self.dim:
                    return flags.numpy()
        return None

    @property
    def is_one_structure(self) -> bool:
        batches = (leaf for leaf in self.inputs.leaves if leaf.law.traits.graphs_along)
        several_cells = self.cell is not None and self.example.cell is None
        stacked = np.prod(self.positions.shape[:-2]) > 1
        return not (several_cells or stacked or any(np.ptp(_numbers(leaf)) for leaf in batches))

    @cached_property
    def obstacle(self) -> str | None:
        """What has to change before the model can be given other structures than the example."""
        if not self.is_one_structure:
            return "Give an example with one structure."
        if any(leaf.law.traits.index_into for leaf in self.inputs.leaves):
            return "Build the neighbor list inside the model, or a function around it."
        if self.atom_axis is None:
            return "Name the atom axis, as in point[atom]."
        masks = (leaf for leaf in self._fields if "mask" in last_key(leaf))
        padded = any(not _numbers(leaf).all() for leaf in masks if last_key(leaf) != "move_mask")
        if padded or not np.isfinite(self.example.positions).all():
            return "Give an example with no padding."
        return None

    @cached_property
    def species(self) -> Array:
        """For each atom, the first atom of its species: of its atomic number, or else of its
        whole-number fields, or else of all its fields."""
        rows = self.species_rows
        _, first, inverse = np.unique(rows, axis=0, return_index=True, return_inverse=True)
        return np.asarray(first[inverse.flatten()])

    @cached_property
    def species_rows(self) -> Array:
        """For each atom, the values that tell its species in any example."""
        whole = [leaf for leaf in self._fields if number_kind(leaf.value) == "whole"]
        named = [leaf for leaf in whole if last_key(leaf) in _ATOMIC_NUMBERS]
        columns = [self._rows(leaf) for leaf in named or whole or self._fields]
        return np.concatenate([np.zeros((len(self.example), 1)), *columns], axis=1)

    @cached_property
    def shared_total(self) -> str | None:
        """An input such as the total charge, which no part or multiple of the example has too."""
        given = {last_key(a): a.value for a in self.inputs.leaves if self._atom_dim(a) is None}
        given |= self.inputs.nesting.info if is_atoms(self.inputs.nesting) else {}
        for key, value in given.items():
            neutral = 1 if "multiplicity" in str(key) else 0
            named = any(total in str(key).casefold() for total in _TOTALS)
            if named and number_kind(value) and (as_tensor(value) != neutral).any():
                return str(key)
        return None

    @cached_property
    def atomic_numbers(self) -> Array:
        """Zero, which is ASE's dummy element, where no input is named for them."""
        for leaf in self._fields:
            if last_key(leaf) in _ATOMIC_NUMBERS and self._rows(leaf).size == len(self.example):
                numbers = self._rows(leaf).flatten().astype(int)
                return np.where((numbers > 0) & (numbers <= _ELEMENTS), numbers, 0)
        return np.zeros(len(self.example), dtype=int)

    def symbol(self, atom: int) -> str:
        if is_atoms(self.inputs.nesting):
            return str(self.inputs.nesting.symbols[int(atom)])
        return f"Z={number}" if (number := self.atomic_numbers[atom]) else f"atom {atom}"

    def inputs_for(self, structure: Structure) -> Inputs:
        same_atoms = np.array_equal(structure.source, self.example.source)

        def value_of(leaf: Leaf) -> Any:
            if leaf is self.positions:
                shape = leaf.shape if same_atoms else (*leaf.shape[:-2], -1, self.dim)
                return like(torch.tensor(structure.positions).reshape(shape), leaf.value)
            if leaf is self.cell and structure.cell is not None:
                return like(torch.tensor(structure.cell).reshape(leaf.shape), leaf.value)
            if same_atoms or (dim := self._atom_dim(leaf)) is None:
                return leaf.value
            if isinstance(leaf.value, Tensor):
                chosen = torch.tensor(structure.source, device=leaf.value.device)
                return leaf.value.index_select(dim, chosen)
            taken = np.take(leaf.value, structure.source, dim)
            return taken.tolist() if isinstance(leaf.value, list) else taken

        return self.inputs.map(value_of)

    def saved(self, structure: Structure) -> SavedStructure:
        arrays = (leaf for leaf in self._fields if last_key(leaf) in _SAVED_ARRAYS)
        known = self.is_one_structure
        return SavedStructure(
            (self.atomic_numbers[structure.source] if known else 0 * structure.source).tolist(),
            structure.positions.tolist(),
            None if structure.cell is None else structure.cell.tolist(),
            structure.pbc.tolist(),
            structure.source.tolist(),
            {last_key(a): _numbers(a).flatten()[structure.source].tolist() for a in arrays},
        )

    def loaded(self, saved: SavedStructure) -> Structure:
        source = np.array(saved.source)
        if (
            source.max() >= len(self.example)
            or (saved.cell is None) != (self.example.cell is None)
            or (self.is_one_structure and saved.numbers != self.atomic_numbers[source].tolist())
        ):
            raise InputError("The witness was made from another example. Give the audited one.")
        cell = None if saved.cell is None else np.array(saved.cell, dtype=float)
        return Structure(np.array(saved.positions, dtype=float), source, cell, np.array(saved.pbc))

    @cached_property
    def _fields(self) -> list[Leaf]:
        """The invariant inputs that have a value for each atom."""
        invariant = (leaf for leaf in self.inputs.arrays if leaf.law.traits.invariant)
        return [leaf for leaf in invariant if self._atom_dim(leaf) is not None]

    def _rows(self, leaf: Leaf) -> Array:
        values = np.moveaxis(_numbers(leaf), self._atom_dim(leaf) or 0, 0)
        return values.reshape(len(values), -1)

    def _atom_dim(self, leaf: Leaf) -> int | None:
        axes = (along,) if (along := leaf.law.traits.graphs_along) else leaf.law.axes
        return axes.index(self.atom_axis) if self.atom_axis in axes else None


def last_key(leaf: Leaf) -> str:
    return str(leaf.path[-1]).casefold() if leaf.path else ""


def _numbers(leaf: Leaf) -> Array:
    return as_tensor(leaf.value).double().numpy()
