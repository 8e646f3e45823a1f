"""One molecule or periodic cell, with its labels and the place that it came from."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Self

import numpy as np

from equipact.data.units import quantity_of
from equipact.errors import InputError, require, suggest

LAST_ELEMENT = 118
MAX_ATOMS = 1_000_000
CELL_KEYS = re.compile(r"(?:unit_?)?cells?|lattices?|(?:cell|lattice|box)_?vec(?:tor)?s|box", re.I)


def check_atom_count(count: int, source: str) -> None:
    if count > MAX_ATOMS:
        raise InputError(f"{source} has {count:,} atoms, and the limit is {MAX_ATOMS:,}.")


@dataclass(frozen=True, eq=False)
class Structure:
    """Atomic numbers `z` (n,), positions `pos` (n, 3), lattice rows `cell` (3, 3) and `pbc` (3,).

    `info` holds the labels of the whole frame and `arrays` those of each atom. `units` has what
    the file or its format states, for a label or for all of "energy", "forces" or "stress". Labels
    are never converted. Lengths are: if `units` has "length", they were in that and are now in Å.
    Fixed atoms are False in the array "move_mask", as in extended XYZ.

    >>> helium = Structure(np.array([2]), np.zeros((1, 3)), info={"energy": -79.0})
    >>> float(helium.label("energy"))
    -79.0
    """

    z: np.ndarray
    pos: np.ndarray
    cell: np.ndarray = field(default_factory=lambda: np.zeros((3, 3)))
    pbc: np.ndarray = field(default_factory=lambda: np.zeros(3, dtype=bool))
    info: Mapping[str, Any] = field(default_factory=dict)
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)
    units: Mapping[str, str] = field(default_factory=dict)
    source: str = "structure"

    @property
    def path(self) -> str:
        """`source` without the frame's number."""
        return self.source.rpartition(", frame ")[0] or self.source

    @property
    def file(self) -> str:
        """The name of the file in `source`, without its folder."""
        return PurePath(self.source.rpartition(", frame ")[0]).name

    def __post_init__(self) -> None:
        if len(self.z) == 0:
            raise InputError(f"{self.source} has no atoms.")
        check_atom_count(len(self.z), self.source)
        if not 0 <= self.z.min() <= self.z.max() <= LAST_ELEMENT:
            raise InputError(f"{self.source} has an atomic number beyond {LAST_ELEMENT}.")
        if not np.isfinite(self.pos).all():
            atom = int(np.isfinite(self.pos).all(axis=1).argmin()) + 1
            raise InputError(f"{self.source}: the position of atom {atom} is not finite.")
        if self.pbc.any():
            lattice = self.cell[self.pbc]
            if not np.isfinite(lattice).all() or np.linalg.matrix_rank(lattice) < len(lattice):
                raise InputError(
                    f"{self.source} is marked periodic, but its cell is missing or flat. "
                    'Give it a Lattice, or set pbc="F F F".'
                )

    @classmethod
    def from_atoms(cls, atoms: Any, source: str = "structure") -> Self:
        """Convert `ase.Atoms`. Results that ASE moved to a calculator become labels again."""
        per_atom_results = require("ase.io.extxyz", "atoms").per_atom_properties
        info = dict(atoms.info)
        arrays = {k: v for k, v in atoms.arrays.items() if k not in ("numbers", "positions")}
        for key, value in getattr(atoms.calc, "results", {}).items():
            # A column named energy or dipole lands here too, with one more axis than ASE's own.
            is_column = np.ndim(value) > {"energy": 0, "dipole": 1}.get(key, 3)
            (arrays if key in per_atom_results or is_column else info)[key] = value
        if (free := _move_mask(atoms)) is not None:
            arrays["move_mask"] = free
        z = atoms.numbers.astype(np.int64)
        return cls(z, atoms.positions, atoms.cell.array, atoms.pbc, info, arrays, source=source)

    def to_atoms(self) -> Any:
        """Return the geometry as `ase.Atoms`, without labels."""
        return require("ase", "atoms").Atoms(self.z, self.pos, cell=self.cell, pbc=self.pbc)

    def has(self, key: str) -> bool:
        return key in self.info or key in self.arrays

    def describe_labels(self) -> str:
        return (
            f"Labels per frame: {', '.join(self.info) or '(none)'}. "
            f"Labels per atom: {', '.join(self.arrays) or '(none)'}."
        )

    def unit_of(self, key: str) -> str:
        """Return the unit that the file gives for a label, or "" if it gives none."""
        return self.units.get(key, self.units.get(quantity_of(key) or key, ""))

    def lacks(self, key: str) -> str:
        """Return the message for a missing label."""
        if key in str(self.info.get("title", "")).replace(":", " ").split():
            return f"{self.source}: {key!r} is a word or a flag with no number. Write {key}=-1.5."
        nearest = suggest(key, [*self.info, *self.arrays])
        hint = f" {nearest}" if nearest.endswith("?") else ""
        return f"{self.source} has no label {key!r}. {self.describe_labels()}{hint}"

    def label(self, key: str) -> np.ndarray:
        """Return a label of the frame or of its atoms, as finite float64 numbers."""
        if not self.has(key):
            raise InputError(self.lacks(key))
        stored = self.info[key] if key in self.info else self.arrays[key]
        if isinstance(stored, bool):  # ASE reads each bare word of a comment line as true.
            raise InputError(
                f"{self.source}: {key!r} is a word or a flag with no number. Write {key}=-1.5."
            )
        try:
            value = np.asarray(stored, dtype=np.float64)
        except (TypeError, ValueError):
            raise InputError(f"{self.source}: label {key!r} is not numeric: {stored!r}.") from None
        if not np.isfinite(value).all():
            raise InputError(f"{self.source}: label {key!r} is not finite. Fix or drop the frame.")
        return value


def _move_mask(atoms: Any) -> np.ndarray | None:
    """Return which atoms (n,) or coordinates (n, 3) may move, unless all may."""
    free = np.ones((len(atoms), 3), dtype=bool)
    for constraint in filter(lambda each: is_mask(each, atoms), atoms.constraints):
        free[constraint.index] &= ~np.asarray(getattr(constraint, "mask", True), dtype=bool)
    return None if free.all() else free if (free != free[:, :1]).any() else free[:, 0]


def is_mask(constraint: Any, atoms: Any) -> bool:
    """Say whether an ASE constraint fixes whole atoms or Cartesian coordinates."""
    kind = type(constraint).__name__
    return kind in ("FixAtoms", "FixCartesian") or (kind == "FixScaled" and atoms.cell.orthorhombic)
