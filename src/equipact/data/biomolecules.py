"""PDB and GRO files. ASE parses each frame, once it is split off and its elements are settled."""

import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from equipact.data.atom_names import VIRTUAL_SITE, residue_elements
from equipact.data.structure import Structure, check_atom_count
from equipact.data.xyz import parse_frame, text_lines
from equipact.errors import InputError, require
from equipact.utils.notices import Notices

_GRO_WIDTH = 8  # Characters for each coordinate, which is all that ASE reads.


def read_pdb(path: Path, notices: Notices) -> Iterator[Structure]:
    """Yield each model, with one alternate location for each residue."""
    for number, (cell, lines) in enumerate(_models(path), start=1):
        source = f"{path}, frame {number}"
        lines = _one_location(lines, source, notices)
        atoms = parse_frame(
            cell + _with_elements(lines, source, notices), "proteindatabank", source
        )
        # NMR and electron microscopy write a dummy cell of 1 Å.
        is_real = atoms.cell.rank == 3 and cell[6:15].strip() != "1.000"
        atoms.pbc = is_real and cell[55:66].replace(" ", "").strip() in ("P1", "")
        if is_real and not atoms.pbc.any():
            notices.add(source, "an asymmetric unit does not fill its cell, so it is not periodic.")
        yield Structure.from_atoms(atoms, source)


def _models(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield the last CRYST1 record and the atom records. END may follow ENDMDL, or replace it."""
    cell = ""
    atoms: list[str] = []
    for line in itertools.chain(text_lines(path, "replace"), ["END"]):
        record = line[:6].strip()
        if record in ("END", "ENDMDL", "MODEL") and atoms:
            yield cell, atoms
            atoms = []
        elif record == "CRYST1":
            cell = line
        elif line.startswith(("ATOM", "HETATM")):
            # A serial number of six digits runs into the record's name.
            atoms.append(f"ATOM  {line.rstrip()[6:]:<74}")
            check_atom_count(len(atoms), str(path))


def _one_location(lines: list[str], source: str, notices: Notices) -> list[str]:
    """Keep each residue's location of highest occupancy, or of equal ones the first."""
    kept = []
    for _, group in itertools.groupby(lines, key=lambda line: line[21:27]):
        residue = list(group)
        located = [line for line in residue if line[16] != " "]
        if len({line[12:16] for line in located}) < len(located):
            best = max(located, key=_occupancy)[16]
            residue = [line for line in residue if line[16] in (" ", best)]
            notices.add(source, "of alternate locations, each residue's most occupied is kept.")
        kept += residue
    return kept


def _occupancy(line: str) -> float:
    try:
        return float(line[54:60])
    except ValueError:
        return 0.0


def _with_elements(lines: list[str], source: str, notices: Notices) -> str:
    known = require("ase.data", "atoms").atomic_numbers
    # Where some names start in column 13, one that starts in column 14 has a one-letter element.
    starts = Counter(line[12] for line in lines if line[15] == " ")
    aligned = 0 < starts[" "] < starts.total()
    text = []
    for key, group in itertools.groupby(lines, key=lambda line: line[17:27]):
        residue = list(group)
        symbols = [line[76:78].strip().title() for line in residue]
        symbols = ["H" if symbol == "D" else symbol for symbol in symbols]
        if not all(symbol in known for symbol in symbols):
            names = [line[12:16] if aligned else line[12:16].strip() for line in residue]
            names = [s if s in known else name for s, name in zip(symbols, names, strict=True)]
            symbols = residue_elements(names, key[:4].strip().upper(), source, notices)
        text += [
            # ASE needs a decimal residue number, which the largest files lack.
            f"{line[:22]}{line[22:26] if line[22:26].strip('- ').isdecimal() else '':4}"
            f"{line[26:76]}{symbol:>2}\n"
            for line, symbol in zip(residue, symbols, strict=True)
            if symbol != VIRTUAL_SITE
        ]
    return "".join(text)


def read_gro(path: Path, notices: Notices) -> Iterator[Structure]:
    """Yield each frame, in Å."""
    lines = text_lines(path)
    for number, title in enumerate(lines, start=1):
        source, count = f"{path}, frame {number}", next(lines, "").strip()
        if not (title.strip() or count):
            continue
        if not count.isdecimal() or len(count) > 12:
            raise InputError(f"{source} needs its number of atoms on the line after its title.")
        check_atom_count(int(count), source)
        rows, box = list(itertools.islice(lines, int(count))), next(lines, "")
        if not box.strip():
            raise InputError(f"{source} is truncated: it needs {count} atom lines and a box line.")
        text = "".join([title, f"{count}\n", *map(_narrowed, rows), box])
        atoms = parse_frame(text, "gromacs", source)
        symbols = []
        for key, group in itertools.groupby(rows, key=lambda row: row[:10]):
            names = [row[10:15].strip() for row in group]
            symbols += residue_elements(names, key[5:].strip().upper(), source, notices)
        atoms = atoms[[symbol != VIRTUAL_SITE for symbol in symbols]]
        atoms.symbols = [symbol for symbol in symbols if symbol != VIRTUAL_SITE]
        atoms.pbc = atoms.cell.lengths() > 0
        atoms.info = {"title": title.strip()} if title.strip() else {}
        yield Structure.from_atoms(atoms, source)


def _narrowed(row: str) -> str:
    """GROMACS may write more decimals. The distance between two points is the columns' width."""
    numbers = row[20:].rstrip()
    first = numbers.find(".")
    width = numbers.find(".", first + 1) - first
    if width <= _GRO_WIDTH:
        return row
    fields = (numbers[start : start + width].strip() for start in range(0, len(numbers), width))
    return row[:20] + "".join(f"{field[:_GRO_WIDTH]:>{_GRO_WIDTH}}" for field in fields) + "\n"
