"""Read structures from any supported file, one frame at a time."""

import itertools
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from equipact.data.biomolecules import read_gro, read_pdb
from equipact.data.packed import read_packed
from equipact.data.paths import Sources, existing_paths
from equipact.data.run_files import belongs_to_run
from equipact.data.sdf import read_sdf
from equipact.data.structure import Structure, is_mask
from equipact.data.units import KNOWN, is_unit_key, size_of, stated_units, unit_in_name, unit_name
from equipact.data.xyz import COMPRESSED, open_text, read_xyz
from equipact.errors import InputError, require
from equipact.utils.notices import Notices

# ASE takes `.data` for another program's format, and does not know the others.
_FORMATS = dict.fromkeys((".data", ".lmp"), "lammps-data")
_NOTES = (".csv", ".tsv", ".md", ".txt", ".toml")  # kept beside the structures in a folder
_READERS = {
    **dict.fromkeys((".pdb", ".pdb1", ".ent"), read_pdb),
    **dict.fromkeys((".sdf", ".sd", ".mol"), read_sdf),
    ".gro": read_gro,
}
# These hold numbers in any unit. ASE converts every other format to eV and Å.
_ANY_UNITS = ("db", "json", "traj", "xyz", "extxyz", "lammps", "netcdf", "bundle")


def read_structures(path: Sources) -> Iterator[Structure]:
    """Yield the frames of a file, of a folder's files in order of name, or of a list of those.

    Anything that ASE reads is accepted, and also QM9's own XYZ dialect and the npz layouts of
    MD17, revised MD17 and packed molecules. Numbers in names go by value, so 2 comes before 10.
    Frames are counted from 1 in messages. Whatever is guessed or dropped is logged once.
    """
    notices = Notices()
    for source in existing_paths(path):
        found = False
        for file in structure_files(source):
            for structure in _read_file(file, notices):
                found = True
                yield _with_units(structure)
        if not found:
            hint = " Its sub-folders are not read." if source.is_dir() else ""
            raise InputError(f"{source} holds no structures.{hint}")


def structure_files(path: Path) -> list[Path]:
    """Return the files that `read_structures` reads."""
    return sorted(filter(_is_data, path.iterdir()), key=_by_name) if path.is_dir() else [path]


def _is_data(file: Path) -> bool:
    """Leave out notes, a run's files, and what file managers and editors leave behind."""
    name = file.name.casefold()
    stray = name.startswith(".") or name in ("thumbs.db", "desktop.ini")
    return file.is_file() and not (stray or belongs_to_run(file) or name.endswith(("~", *_NOTES)))


def _by_name(file: Path) -> tuple[str, str]:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), file.name), file.name


def _read_file(path: Path, notices: Notices) -> Iterator[Structure]:
    name = Path(path.name.lower())
    suffix = Path(name.stem).suffix if name.suffix in COMPRESSED else name.suffix
    if suffix in (".tar", ".zip", ".tgz"):
        raise InputError(f"{path} is an archive. Unpack it, and give the folder.")
    if suffix == ".npz":
        return read_packed(path, notices)
    if suffix in (".xyz", ".extxyz"):
        return read_xyz(path)
    if suffix in _READERS:
        frames = _READERS[suffix](path, notices)
        return (replace(frame, units={"length": "angstrom"}) for frame in frames)
    return _read_with_ase(path, suffix, notices)


def _with_units(structure: Structure) -> Structure:
    """Move the units that a frame's labels state to `units`, and convert its lengths to Å."""
    labels = [*structure.info, *structure.arrays]
    entries = {key: stated_units(key, value, labels) for key, value in structure.info.items()}
    named = {label: unit for label in labels if (unit := unit_in_name(label))}
    if not (named or any(entries.values())):
        return structure
    units = {**structure.units, **named}
    for key in sorted(entries, key=len):  # So that energy_unit refines a general `units`.
        units |= entries[key]
    cell = units.pop("cell", None) or units.get("length")
    if cell:
        units.setdefault("length", cell)
    sizes = [_length(unit or "angstrom", structure) for unit in (units.get("length"), cell)]
    info = {key: value for key, value in structure.info.items() if not entries[key]}
    pos, lattice = structure.pos * sizes[0], structure.cell * sizes[1]
    return replace(structure, pos=pos, cell=lattice, info=info, units=units)


def _length(unit: str, structure: Structure) -> float:
    if (name := unit_name(unit, "length")) is None:
        raise InputError(
            f"{structure.source} gives its lengths in {unit!r}, which is no known unit. "
            f"Write one of: {KNOWN['length']}."
        )
    return size_of(name)


def _read_with_ase(path: Path, suffix: str, notices: Notices) -> Iterator[Structure]:
    require("ase.io", "atoms")
    # ASE takes a relative name that starts with "postgres" or "mysql" for a server's address.
    frames = _ase_frames(path.absolute(), _FORMATS.get(suffix))
    for number in itertools.count(1):
        source = f"{path}, frame {number}"
        try:
            kind, atoms = next(frames, ("", None))
        except Exception as error:  # ASE's readers raise every kind of exception on bad text.
            raise InputError(f"{source} cannot be read by ASE: {_reason(error)}") from error
        if atoms is None:
            return
        for note in _guesses(atoms, kind):
            notices.add(source, note)
        fixed = {} if kind.startswith(_ANY_UNITS) else {"energy": "eV", "length": "angstrom"}
        yield replace(Structure.from_atoms(atoms, source), units=fixed)


def _guesses(atoms: Any, kind: str) -> Iterator[str]:
    for constraint in (each for each in atoms.constraints if not is_mask(each, atoms)):
        yield f"the constraint {type(constraint).__name__} is dropped. Only fixed atoms are kept."
    if kind.startswith("lammps") and np.array_equal(atoms.arrays.get("type"), atoms.numbers):
        yield "LAMMPS atom types are read as atomic numbers. If they are not, add their masses."
    sites = atoms.info.get("occupancy", {}).values() if kind == "cif" else ()
    if any(share < 1 for site in sites for share in site.values()):
        yield "each partly occupied site is filled with its most frequent element."


def _ase_frames(path: Path, name: str | None) -> Iterator[tuple[str, Any]]:
    """Yield the format's name with each frame."""
    import ase.io
    from ase.io.formats import filetype, get_ioformat

    name = name or filetype(str(path))
    with ExitStack() as stack:
        if name == "db":
            frames = _rows(str(path), name)
        elif name == "cif" or ((kind := get_ioformat(name)).acceptsfd and not kind.isbinary):
            # Opened by ASE, a byte-order mark would hide the first line.
            # Old CIF files spell their authors in Latin-1.
            file = stack.enter_context(open_text(path, "replace" if name == "cif" else "strict"))
            frames = _rows(file, name) if name == "json" else ase.io.iread(file, ":", name)
        else:
            frames = ase.io.iread(str(path), ":", name, do_not_split_by_at_sign=True)
        yield from ((name, atoms) for atoms in frames)


def _rows(database: Any, kind: str) -> Iterator[Any]:
    """Yield an ASE database's structures with their keys and data, which `ase.io` leaves behind."""
    import ase.db

    connection = ase.db.connect(database, kind, serial=True)
    metadata = connection.metadata
    units = {key: value for key, value in metadata.items() if is_unit_key(key)}
    if "_property_unit_dict" in metadata:  # SchNetPack's.
        units["units"] = metadata["_property_unit_dict"]
    for row in connection.select():
        atoms = row.toatoms()
        atoms.info = {**units, **row.data, **row.key_value_pairs}
        yield atoms


def _reason(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "it is not UTF-8 text. Save it as UTF-8."
    if type(error).__name__ == "UnknownFileTypeError":
        return f"its format is unknown ({error}). Check its suffix, or save it as extended XYZ."
    return repr(error)
