"""SDF and MOL files: every record, with its title and its data fields."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from equipact.data.structure import Structure
from equipact.data.xyz import parse_frame, text_lines
from equipact.errors import InputError
from equipact.utils.notices import Notices

_FIELD = re.compile(r"^>.*?<([^>]+)>.*\n((?:(?!>).*\S.*\n?)*)", re.MULTILINE)
_V3000_ATOMS = re.compile(r"BEGIN ATOM\s*\n(.*?)^M  V30 END ATOM", re.DOTALL | re.MULTILINE)


def read_sdf(path: Path, notices: Notices) -> Iterator[Structure]:
    """ASE alone reads the first geometry of a V2000 file, and no more."""
    groups = itertools.groupby(text_lines(path), key=lambda line: line.startswith("$$$$"))
    records = ("".join(lines) for is_separator, lines in groups if not is_separator)
    for number, record in enumerate(filter(str.strip, records), start=1):
        source = f"{path}, frame {number}"
        title, program, _, counts, *_ = [*record.split("\n", 4), "", "", ""]
        if "V3000" in counts.upper():
            atoms = parse_frame(_as_xyz(record, source), "xyz", source)
        else:
            atoms = parse_frame(record, "sdf", source)
        if program[20:22] == "2D" and len(atoms) > 3:
            notices.add(source, "its coordinates are a 2D drawing, not a conformer.")
        atoms.info = {"title": title.strip()} if title.strip() else {}
        atoms.info.update({key: _value(text) for key, text in _FIELD.findall(record)})
        yield Structure.from_atoms(atoms, source)


def _as_xyz(record: str, source: str) -> str:
    if not (block := _V3000_ATOMS.search(record.replace("-\nM  V30 ", ""))):
        raise InputError(f"{source} is a V3000 record without a whole block of atoms.")
    rows = [" ".join(line.split()[3:7]) for line in block[1].splitlines()]
    return "\n".join([str(len(rows)), "", *rows, ""])


def _value(text: str) -> Any:
    """A field is a number, numbers on any lines, or else text."""
    for kind in (np.int64, np.float64):
        try:
            numbers = np.array(text.split(), dtype=kind)
        except (ValueError, OverflowError):
            continue
        if numbers.size:
            return numbers.item() if numbers.size == 1 else numbers
    return text.strip()
