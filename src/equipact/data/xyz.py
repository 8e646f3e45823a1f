"""Split XYZ files into frames, so that they stream and a fault can name its frame."""

import io
import itertools
import lzma
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from equipact.data.structure import Structure, check_atom_count
from equipact.errors import InputError, require

MAX_LINE = 1_000_000
# ASE knows these keys in one spelling only. In any other, a crystal would be read as a molecule.
_KEYS = {key.casefold(): key for key in ("Lattice", "Properties", "pbc")}
_KEY = re.compile(rf"(?<!\S)(?:{'|'.join(_KEYS)})(?=\s*=)", re.IGNORECASE)
# The columns of QM9's comment line, after "gdb" and the molecule's number.
QM9_UNITS = {
    **dict.fromkeys(("A", "B", "C"), "GHz"),
    **{"mu": "D", "alpha": "bohr^3"},
    **dict.fromkeys(("homo", "lumo", "gap"), "hartree"),
    "r2": "bohr^2",
    **dict.fromkeys(("zpve", "U0", "U", "H", "G"), "hartree"),
    "Cv": "cal/(mol K)",
}


def text_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a text file, which may be compressed."""
    formats = require("ase.io.formats", "atoms")
    with io.TextIOWrapper(formats.open_with_compression(str(path), "rb"), "utf-8-sig") as file:
        try:
            while line := file.readline(MAX_LINE + 1):
                if len(line) > MAX_LINE:
                    raise InputError(
                        f"{path} has a line of over {MAX_LINE:,} characters, the limit."
                    )
                yield line
        except UnicodeDecodeError as error:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise InputError(f"{path} is truncated or damaged: {error}") from error


def parse_frame(text: io.StringIO, ase_format: str, source: str) -> Any:
    """Return the `ase.Atoms` of one frame's text."""
    ase_io = require("ase.io", "atoms")
    try:
        return ase_io.read(text, format=ase_format, parallel=False)
    except Exception as error:  # ASE's readers raise every kind of exception on bad text.
        raise InputError(f"{source} is truncated or malformed: {error!r}") from error


def read_xyz(path: Path) -> Iterator[Structure]:
    """Yield the frames of a plain, extended or QM9 XYZ file. Blank lines are skipped."""
    lines = text_lines(path)
    filled = filter(str.strip, lines)
    after_qm9 = False
    number = 0
    for header in filled:
        count = header.strip()
        if after_qm9 and not count.isdecimal():
            continue  # QM9 follows its atoms with frequencies, SMILES and InChI.
        number += 1
        source = f"{path}, frame {number}"
        if not count.isdecimal() or len(count) > 12:
            raise InputError(
                f"{source} should start with its number of atoms, but starts with {count[:60]!r}."
                + (" Check the number of atoms of the frame before." if number > 1 else "")
            )
        check_atom_count(int(count), source)
        comment = _KEY.sub(lambda key: _KEYS[key[0].casefold()], next(lines, "").strip())
        rows = list(itertools.islice(filled, int(count)))
        complete = sum(1 for _ in itertools.takewhile(lambda row: len(row.split()) > 3, rows))
        if complete < int(count):
            raise InputError(
                f"{source} is truncated: it declares {count} atoms, but only {complete} whole "
                "atom lines follow. Complete the frame or remove it."
            )
        after_qm9 = comment.startswith("gdb ") and len(comment.split()) == 2 + len(QM9_UNITS)
        if after_qm9:
            comment = _qm9_comment(comment).replace("*^", "e")
            rows = [row.replace("*^", "e") for row in rows]  # Mathematica's exponent
        atoms = parse_frame(io.StringIO(f"{count}\n{comment}\n{''.join(rows)}"), "extxyz", source)
        structure = Structure.from_atoms(atoms, source)
        yield replace(structure, units=QM9_UNITS) if after_qm9 else structure


def _qm9_comment(comment: str) -> str:
    """Rewrite QM9's row of numbers as an extended XYZ comment."""
    pairs = zip(("gdb_index", *QM9_UNITS), comment.split()[1:], strict=True)
    labels = " ".join(f"{key}={value}" for key, value in pairs)
    return f"Properties=species:S:1:pos:R:3:mulliken:R:1 {labels}"
