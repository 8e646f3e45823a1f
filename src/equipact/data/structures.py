"""Read structures from any supported file, one frame at a time."""

import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from equipact.data.packed import read_packed
from equipact.data.structure import Structure
from equipact.data.xyz import parse_frame, read_xyz, text_lines
from equipact.errors import InputError, require

_COMPRESSED = (".gz", ".bz2", ".xz")
# ASE takes `.data` for another program's format, and does not know the others.
_FORMATS = dict.fromkeys((".data", ".lmp"), "lammps-data")
_NOTES = (".csv", ".tsv", ".md", ".txt", ".toml")  # kept beside the structures in a folder
_SDF_FIELD = re.compile(r"^>.*?<([^>]+)>.*\n(.*)", re.MULTILINE)


def read_structures(path: str | Path) -> Iterator[Structure]:
    """Yield the frames of a file, or of every file in a folder in order of name.

    Anything that ASE reads is accepted, and also QM9's own XYZ dialect and the npz layouts of
    MD17, revised MD17 and packed molecules. Frames are counted from 1 in messages.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    files = [path]
    if path.is_dir():
        files = [file for file in visible_files(path) if file.suffix.lower() not in _NOTES]
    found = False
    for file in files:
        for structure in _read_file(file):
            found = True
            yield structure
    if not found:
        raise InputError(f"{path} holds no structures.")


def visible_files(folder: Path) -> list[Path]:
    """Return a folder's files without those that file managers and editors leave behind."""
    return sorted(
        file
        for file in folder.iterdir()
        if file.is_file()
        and not file.name.startswith(".")
        and not file.name.endswith("~")
        and file.name.casefold() not in ("thumbs.db", "desktop.ini")
    )


def _read_file(path: Path) -> Iterator[Structure]:
    name = Path(path.name.lower())
    suffix = Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix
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
    ase_io = require("ase.io", "atoms")
    is_molecule = suffix == ".pdb" and not _fills_its_cell(path)
    # ASE takes a relative name that starts with "postgres" or "mysql" for a server's address.
    name = str(path.absolute())
    frames = ase_io.iread(name, ":", _FORMATS.get(suffix), do_not_split_by_at_sign=True)
    for number in itertools.count(1):
        source = f"{path}, frame {number}"
        try:
            atoms = next(frames, None)
        except Exception as error:  # ASE's readers raise every kind of exception on bad text.
            raise InputError(f"{source} cannot be read by ASE: {error!r}") from error
        if atoms is None:
            return
        if is_molecule:
            atoms.pbc = False
        yield Structure.from_atoms(atoms, source)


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
        atoms = parse_frame(io.StringIO(record), "sdf", source)
        atoms.info.update({key: _number(text) for key, text in _SDF_FIELD.findall(record)})
        yield Structure.from_atoms(atoms, source)


def _number(text: str) -> Any:
    try:
        return float(text)
    except ValueError:
        return text.strip()
