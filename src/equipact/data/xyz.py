"""Split XYZ files into frames, so that they stream and a fault can name its frame."""

import bz2
import gzip
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from equipact.data.structure import CELL_KEYS, Structure, check_atom_count
from equipact.data.units import unit_name
from equipact.errors import InputError, require

MAX_LINE = 1_000_000
COMPRESSED: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
# ASE knows these keys in one spelling only. In any other, a crystal would be read as a molecule.
_KEYS = {key.casefold(): key for key in ("Lattice", "Properties", "pbc")}
_KEY = re.compile(rf"(?<!\S)(?:{'|'.join(_KEYS)})(?=\s*=)", re.IGNORECASE)
_PROPERTIES = re.compile(r"""(?<!\S)Properties\s*=\s*["']?([^\s"']+)""")
# Likewise these columns. Without them ASE gives every atom the number 0, or puts it at the origin.
_ELEMENT_COLUMNS = {"species": "species", "symbols": "symbols", "z": "Z", "numbers": "numbers"}
_POSITION_COLUMNS = {"pos": "pos", "positions": "positions"}
# ASE lets any quote or bracket open a value, and an empty value take the next word. Either way
# the keys that follow are lost: 5'-AMP or C[C@H]O would hide pbc="F F F".
_EMPTY = r"""(?<!\S)[^\s="']+=(?:""|''|(?=\s+[^\s=]+=))(?!\S)"""
_DELIMITED = r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\{[^{}]*\}|\[(?:[^\[\]]|\[[^\[\]]*\])*\])"""
_SYNTAX = re.compile(rf"""({_EMPTY})|(?<![^\s=])({_DELIMITED})(?=[\s=,;]|$)|["'{{\[\\]""")
_ARRAY = re.compile(r"(?:[-+.,\s\d\[\]eETF]|[Tt]rue|[Ff]alse)*")
_IPI_CELL = re.compile(r"#\s*CELL\(abcABC\):((?:\s+\S+){6})")
_PBC = re.compile(r"""(?<!\S)pbc\s*=\s*("[^"]*"|'[^']*'|\{[^}]*\}|\S+)""")
_TRUTH = {
    **dict.fromkeys(("t", "true", "yes", "1"), "T"),
    **dict.fromkeys(("f", "false", "no", "0"), "F"),
}
_UNIT_AFTER_NUMBER = re.compile(r"(?<!\S)([\w.-]+)\s*=\s*[-+.\d][-+.\deE]*\s+([^\s=]+)(?!\S|\s*=)")
# The columns of QM9's comment line, after "gdb" and the molecule's number.
QM9_UNITS = {
    **dict.fromkeys(("A", "B", "C"), "GHz"),
    **{"mu": "D", "alpha": "bohr^3"},
    **dict.fromkeys(("homo", "lumo", "gap"), "hartree"),
    "r2": "bohr^2",
    **dict.fromkeys(("zpve", "U0", "U", "H", "G"), "hartree"),
    "Cv": "cal/(mol K)",
}


def open_text(path: Path, errors: str = "strict") -> IO[str]:
    """Open a text file, which may be compressed."""
    opener = COMPRESSED.get(path.suffix.lower(), open)
    file: IO[str] = opener(path, "rt", encoding="utf-8-sig", errors=errors)
    return file


def text_lines(path: Path, errors: str = "strict") -> Iterator[str]:
    with open_text(path, errors) as file:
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


def parse_frame(text: str, ase_format: str, source: str) -> Any:
    """Return the `ase.Atoms` of one frame's text."""
    ase_io = require("ase.io", "atoms")
    try:
        return ase_io.read(io.StringIO(text), format=ase_format, parallel=False)
    except KeyError as error:
        raise InputError(f"{source}: {error} is not the symbol of an element.") from error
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
        comment = next(lines, "").strip()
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
        structure = Structure.from_atoms(_parse(comment, rows, source), source)
        yield replace(structure, units=QM9_UNITS) if after_qm9 else structure


def _parse(comment: str, rows: list[str], source: str) -> Any:
    pairs = _ipi_comment(comment, source) or (comment if "=" in comment else "")
    pairs = _KEY.sub(lambda key: _KEYS[key[0].casefold()], _SYNTAX.sub(_escaped, pairs))
    pairs = _UNIT_AFTER_NUMBER.sub(_with_unit_key, _PBC.sub(lambda m: _pbc(m[1], source), pairs))
    text = f"{len(rows)}\n{_with_columns(pairs, rows, source)}\n{''.join(rows)}"
    atoms = parse_frame(text, "extxyz", source)
    # A comment with no numeric entry, such as a name or a SMILES string, is the frame's title.
    is_text = not (atoms.calc or _KEY.search(pairs))
    if comment and is_text and all(isinstance(v, str | bool) for v in atoms.info.values()):
        atoms.info.setdefault("title", comment)
    for key in [key for key in atoms.info if CELL_KEYS.fullmatch(key)]:
        value = np.asarray(atoms.info[key])
        if value.size in (3, 6, 9) and value.dtype.kind in "if" and not atoms.cell.rank:
            del atoms.info[key]
            atoms.set_cell(value.reshape(3, 3) if value.size == 9 else value)
            atoms.pbc = atoms.pbc if _PBC.search(pairs) else True
    return atoms


def _pbc(value: str, source: str) -> str:
    """ASE takes any word that it does not know for true."""
    words = re.findall(r"\w+", value.casefold())
    words = list(words[0]) if len(words) == 1 and re.fullmatch("[tf]{3}", words[0]) else words
    if len(words) not in (1, 3) or not _TRUTH.keys() >= set(words):
        raise InputError(f'{source} has pbc={value[:40]}. Write three flags, as pbc="T T F".')
    return f'pbc="{" ".join(_TRUTH[word] for word in words)}"'


def _with_unit_key(match: re.Match[str]) -> str:
    """Rewrite `energy=-1.5 Ha`, in which ASE would read the unit as a flag of its own."""
    key, word = match.groups()
    # Au may be gold, so atomic units need their points.
    if word.casefold() == "au" or not unit_name(word, "energy"):
        return match[0]
    return f"{match[0].removesuffix(word)}{key}_unit={word}"


def _escaped(match: re.Match[str]) -> str:
    empty, delimited = match.groups()
    if empty:
        return ""
    if not delimited:
        return f"\\{match[0]}"
    if not delimited.startswith("["):
        return str(delimited)
    if _ARRAY.fullmatch(delimited):
        return '"' + re.sub(r"[\[\]]", " ", delimited) + '"'
    return re.sub(r"""["'{\[\\]""", r"\\\g<0>", delimited)


def _ipi_comment(comment: str, source: str) -> str:
    """Rewrite i-PI's `# CELL(abcABC): 5 5 5 90 90 90 ... positions{angstrom} cell{atomic_unit}`."""
    if not (cell := _IPI_CELL.match(comment)):
        return ""
    units = dict(re.findall(r"(\w+)\{(\w*)\}", comment))
    own = units.pop("cell", "") or "bohr"
    length = next(iter(units.values()), "") or "bohr"
    if units.keys() - {"positions", "x_centroid"}:
        raise InputError(f"{source} is an i-PI file of {', '.join(units)}, not of positions.")
    return f'cell="{cell[1]}" cell_unit={own} length_unit={length}'


def _with_columns(comment: str, rows: list[str], source: str) -> str:
    """Return the comment with the columns of elements and of positions as ASE spells them."""
    declared = _PROPERTIES.search(comment)
    if declared is None:
        numbered = rows and rows[0].split()[0].isdecimal()
        return f"Properties=Z:I:1:pos:R:3 {comment}" if numbered else comment
    fields = declared[1].split(":")
    for usual in (_ELEMENT_COLUMNS, _POSITION_COLUMNS):
        if set(usual.values()).isdisjoint(fields[::3]):
            fields[::3] = [usual.get(name.casefold(), name) for name in fields[::3]]
        if set(usual.values()).isdisjoint(fields[::3]):
            raise InputError(
                f"{source} has the columns {', '.join(fields[::3])}, and needs one named "
                f"{next(iter(usual))}, as in Properties=species:S:1:pos:R:3."
            )
    return comment[: declared.start(1)] + ":".join(fields) + comment[declared.end(1) :]


def _qm9_comment(comment: str) -> str:
    """Rewrite QM9's row of numbers as an extended XYZ comment."""
    pairs = zip(("gdb_index", *QM9_UNITS), comment.split()[1:], strict=True)
    labels = " ".join(f"{key}={value}" for key, value in pairs)
    return f"Properties=species:S:1:pos:R:3:mulliken:R:1 {labels}"
