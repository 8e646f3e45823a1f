"""Structures as release 0.1 read them, for the runs that it trained.

It ignored every stated unit but `e_unit` in MD17's layout, and every cell in an npz file but
`cell`. A model that learnt from such numbers is right only on numbers that are read the same way.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from equipact.data.packed import md17_layout
from equipact.data.paths import Sources, existing_paths
from equipact.data.structure import Structure
from equipact.data.structures import read_structures
from equipact.data.units import Assumed, conversion, unit_name
from equipact.data.xyz import QM9_UNITS
from equipact.errors import require


def read_legacy(sources: Sources) -> Iterator[Structure]:
    headers: dict[str, tuple[dict[str, str], bool]] = {}
    for structure in read_structures(existing_paths(sources)):
        if structure.path not in headers:
            headers = {structure.path: _header(Path(structure.path))}
        units, is_molecule = headers[structure.path]
        size = conversion(structure.units.get("length", "Å"), "Å") or 1.0
        yield replace(
            structure,
            pos=structure.pos / size,
            cell=structure.cell / size * (not is_molecule),
            pbc=structure.pbc & (not is_molecule),
            units=QM9_UNITS if structure.units == QM9_UNITS else units,
        )


def _header(file: Path) -> tuple[dict[str, str], bool]:
    """Return the units that were honoured, and whether any cell went unread."""
    if file.suffix.lower() != ".npz":
        return {}, False
    with np.load(file) as arrays:
        text = np.asarray(arrays.get("e_unit", "kcal/mol")).astype(str).item(0)
        units = {"energy": Assumed(unit_name(text, "energy") or "eV")}
        return {**units} if md17_layout(arrays) else {}, "cell" not in arrays


def had_other_atoms(file: Path) -> bool:
    """Say whether ASE alone, as then, finds other atoms in a PDB or GRO file's first frame."""
    if file.suffix.lower() not in (".pdb", ".gro"):
        return False
    try:
        then = require("ase.io", "atoms").read(file, 0, do_not_split_by_at_sign=True).numbers
    except Exception:  # ASE's readers raise every kind of exception, and then no run came of it.
        return False
    return not np.array_equal(then, next(read_structures(file)).z)
