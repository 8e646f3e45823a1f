"""Read structures from any supported file, one frame at a time."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from equipact.data.packed import read_packed
from equipact.data.run_files import belongs_to_run
from equipact.data.structure import Structure
from equipact.data.xyz import COMPRESSED, open_text, parse_frame, read_xyz, text_lines
from equipact.errors import InputError, require

# ASE takes `.data` for another program's format, and does not know the others.
_FORMATS = dict.fromkeys((".data", ".lmp"), "lammps-data")
_NOTES = (".csv", ".tsv", ".md", ".txt", ".toml")  # kept beside the structures in a folder
_SDF_FIELD = re.compile(r"^>.*?<([^>]+)>.*\n(.*)", re.MULTILINE)


def read_structures(path: str | os.PathLike[str]) -> Iterator[Structure]:
    """Yield the frames of a file, or of every file in a folder in order of name.

    Anything that ASE reads is accepted, and also QM9's own XYZ dialect and the npz layouts of
    MD17, revised MD17 and packed molecules. Numbers in names go by value, so 2 comes before 10.
    Frames are counted from 1 in messages.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    found = False
    for file in structure_files(path):
        for structure in _read_file(file):
            found = True
            yield structure
    if not found:
        hint = " Its sub-folders are not read." if path.is_dir() else ""
        raise InputError(f"{path} holds no structures.{hint}")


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


def _read_file(path: Path) -> Iterator[Structure]:
    name = Path(path.name.lower())
    suffix = Path(name.stem).suffix if name.suffix in COMPRESSED else name.suffix
    if suffix in (".tar", ".zip", ".tgz"):
        raise InputError(f"{path} is an archive. Unpack it, and give the folder.")
    if suffix == ".npz":
        return read_packed(path)
    if suffix in (".xyz", ".extxyz"):
        return read_xyz(path)
    if suffix == ".sdf":
        return _read_sdf(path)
    return _read_with_ase(path, suffix)


def _read_with_ase(path: Path, suffix: str) -> Iterator[Structure]:
    require("ase.io", "atoms")
    is_molecule = suffix == ".pdb" and not _fills_its_cell(path)
    # ASE takes a relative name that starts with "postgres" or "mysql" for a server's address.
    frames = _ase_frames(path.absolute(), _FORMATS.get(suffix))
    for number in itertools.count(1):
        source = f"{path}, frame {number}"
        try:
            atoms = next(frames, None)
        except Exception as error:  # ASE's readers raise every kind of exception on bad text.
            raise InputError(f"{source} cannot be read by ASE: {_reason(error)}") from error
        if atoms is None:
            return
        if is_molecule:
            atoms.pbc = False
        yield Structure.from_atoms(atoms, source)


def _ase_frames(path: Path, name: str | None) -> Iterator[Any]:
    import ase.io
    from ase.io.formats import filetype, get_ioformat

    name = name or filetype(str(path))
    if name == "db":
        yield from _rows(str(path), name)
    elif name == "cif" or ((kind := get_ioformat(name)).acceptsfd and not kind.isbinary):
        # Opened by ASE, a byte-order mark would hide the first line, such as a PDB file's cell.
        # Old CIF files spell their authors in Latin-1.
        with open_text(path, "replace" if name == "cif" else "strict") as file:
            yield from _rows(file, name) if name == "json" else ase.io.iread(file, ":", name)
    else:
        yield from ase.io.iread(str(path), ":", name, do_not_split_by_at_sign=True)


def _rows(database: Any, kind: str) -> Iterator[Any]:
    """Yield an ASE database's structures with their keys and data, which `ase.io` leaves behind."""
    import ase.db

    for row in ase.db.connect(database, kind, serial=True).select():
        atoms = row.toatoms()
        atoms.info = {**row.data, **row.key_value_pairs}
        yield atoms


def _reason(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "it is not UTF-8 text. Save it as UTF-8."
    if type(error).__name__ == "UnknownFileTypeError":
        return f"its format is unknown ({error}). Check its suffix, or save it as extended XYZ."
    return repr(error)


def _fills_its_cell(pdb: Path) -> bool:
    """Tell a simulation box from a crystal's asymmetric unit, or from NMR's dummy 1 Å cell.

    ASE marks all three periodic, which would give a protein neighbours that it does not have.
    """
    record = next((line for line in text_lines(pdb) if line.startswith("CRYST1")), "")
    return record[55:66].replace(" ", "").strip() in ("P1", "") and record[6:15].strip() != "1.000"


def _read_sdf(path: Path) -> Iterator[Structure]:
    """Read every record with its data fields. ASE alone reads the first geometry and no more."""
    groups = itertools.groupby(text_lines(path), key=lambda line: line.startswith("$$$$"))
    records = ("".join(lines) for is_separator, lines in groups if not is_separator)
    for number, record in enumerate(filter(str.strip, records), start=1):
        source = f"{path}, frame {number}"
        atoms = parse_frame(record, "sdf", source)
        atoms.info.update({key: _number(text) for key, text in _SDF_FIELD.findall(record)})
        yield Structure.from_atoms(atoms, source)


def _number(text: str) -> Any:
    try:
        return float(text)
    except ValueError:
        return text.strip()
