"""Joining the rows of a CSV file to the structures that they label."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import PurePath

import numpy as np

from equipact.data.paths import Sources, paths_of
from equipact.data.structure import Structure
from equipact.data.tables import TableRow, read_rows
from equipact.errors import InputError
from equipact.utils.notices import notify

# Headings and labels that identify a sample, whatever their values are.
_IDENTIFIER = re.compile(
    r"(?:.*[^a-z])?(?:(?!.*(?:acid|valid|solid|liquid|fluid|lipid|rigid|hybrid|grid|oid))"
    r"[a-z]*id|[a-z]*name|identifier|title|comment|key|mol|molecule|compound|structure|system"
    r"|file|path|smiles|inchi|inchikey|cas|formula|pubchem|chembl|refcode|serial)s?\d*"
)
_ROW_NUMBER = re.compile(r"(?:.*[^a-z])?(?:index|idx)|no\.?|nr|num|number|#|row")
_UNNAMED = ("column 1", "unnamed: 0")  # As pandas writes its index.
# In a table this long, a column of whole numbers that never repeat measures nothing.
_ROWS_OF_A_KEY = 20
_WHOLE_NUMBER = re.compile(r"[-+]?\d{1,40}(?:\.0*)?|\d\.\d{1,40}e\+\d\d")


@dataclass(frozen=True)
class _Naming:
    """One way to name every structure. `is_label` is false for what release 0.1 did not read."""

    name: str
    values: list[str]
    is_label: bool = True

    @property
    def is_unique(self) -> bool:
        return len(set(self.values)) == len(self.values)


@dataclass(frozen=True)
class Join:
    """Each structure's row. `column` is the table's key, if it has one that was matched."""

    rows: list[TableRow]
    column: str | None = None
    is_verbatim: bool = True
    """Whether the cells are exactly a label or the file names, as release 0.1 required."""


def with_labels(
    structures: Sequence[Structure], table: Sources, target: str, *, legacy: bool = False
) -> list[Structure]:
    """Give each structure the label `target` from CSV files.

    The label is the column `target`, or the columns `target_x`, `target_xx`, ... as `predict`
    writes them. A column `split` becomes a label too. `legacy` takes the rows in order wherever
    release 0.1 did.
    """
    rows = read_tables(table, target)
    if legacy and legacy_misreading(structures, rows) and len(rows) == len(structures):
        join = Join(rows)
    elif (join := join_rows(structures, rows)).column is None:
        notify(f"{paths_of(table)} has no key column, so its rows are taken in order.")
    else:
        notify(f"{paths_of(table)}: rows are joined to structures by the column {join.column!r}.")
    labelled = []
    for structure, row in zip(structures, join.rows, strict=True):
        stated = {"split": row.others["split"]} if "split" in row.others else {}
        info = {**structure.info, **stated, target: row.value}
        arrays = {key: value for key, value in structure.arrays.items() if key != target}
        # The structure's own units say nothing of the table. An empty one hides a general one.
        units = {**structure.units, target: row.unit}
        labelled.append(replace(structure, info=info, arrays=arrays, units=units))
    return labelled


def read_tables(tables: Sources, target: str) -> list[TableRow]:
    parts = [read_rows(path, target) for path in paths_of(tables)]
    for part in parts:
        if part[0].others.keys() != parts[0][0].others.keys():
            raise InputError(f"{part[0].table} and {parts[0][0].table} need the same columns.")
    return [row for part in parts for row in part]


def legacy_misreading(structures: Sequence[Structure], rows: list[TableRow]) -> str | None:
    """Say so if release 0.1 took these rows in order though the table has a key."""
    try:
        join = join_rows(structures, rows)
    except InputError:
        return f"it took the rows of {rows[0].table} in order, though its key matches nothing."
    if join.is_verbatim or join.rows == rows[: len(join.rows)]:
        return None
    return f"it took the rows of {rows[0].table} in order, and not by the column {join.column!r}."


def join_rows(structures: Sequence[Structure], rows: list[TableRow]) -> Join:
    """Match a column to the structures' titles, labels or file names, or else follow `frame`.

    Only a table with no key goes by order. A key that cannot be matched is an error.
    """
    cells = {column: [row.others[column] for row in rows] for column in rows[0].others}
    cells.pop("split", None)
    namings = list(_namings(structures, cells))
    unique = [naming for naming in namings if naming.is_unique]
    if join := _by_name(structures, rows, cells, unique):
        return join
    if "frame" in cells:
        if "0" in map(_normal, cells["frame"]):
            raise InputError(f"{rows[0].table} has a frame 0. Count the frames from 1.")
        numbers = _Naming("frame", [str(number + 1) for number in range(len(structures))])
        return Join(_match(structures, rows, "frame", numbers, _normal), "frame")
    # Conformers may share a name, and then a row.
    distinct = {column: texts for column, texts in cells.items() if len(set(texts)) == len(texts)}
    shared = [naming for naming in namings if 1 < len(set(naming.values)) < len(structures)]
    if join := _by_name(structures, rows, distinct, shared):
        return replace(join, is_verbatim=False)
    _check_keyless(structures, rows, cells, namings)
    return Join(rows)


def _namings(structures: Sequence[Structure], cells: dict[str, list[str]]) -> Iterator[_Naming]:
    # A file may be named with its suffix or without.
    written = {_file_name(text) for texts in cells.values() for text in texts}
    files = (structure.file for structure in structures)
    yield _Naming("file name", [f if _normal(f) in written else PurePath(f).stem for f in files])
    for label, value in structures[0].info.items():
        if np.ndim(value) == 0 and (kind := np.asarray(value).dtype.kind) in "iufUS":
            values = [_text(structure.info.get(label, "")) for structure in structures]
            column = cells.get(label.casefold(), [])
            if kind == "f" and (texts := _as_written(values, column)):
                yield _Naming(label.casefold(), texts, is_label=False)
            elif kind != "f" or all(_WHOLE_NUMBER.fullmatch(value) for value in values if value):
                yield _Naming(label.casefold(), values, label != "title" and kind in "iuU")
    # ASE writes a title back as words that are true: water=T.
    words = [" ".join(k for k, v in s.info.items() if v is True) for s in structures]
    titles = [str(s.info.get("title") or flags) for s, flags in zip(structures, words, strict=True)]
    parts = [re.findall(r"[^\s,;:]+", title) or [""] for title in titles]
    for values in (titles, [part[0] for part in parts], [part[-1] for part in parts]):
        yield _Naming("title", values, is_label=False)
    if "formula" in cells:
        formulas = [structure.to_atoms().get_chemical_formula() for structure in structures]
        yield _Naming("formula", formulas, is_label=False)


def _as_written(numbers: list[str], column: list[str]) -> list[str]:
    """Spell each number as the column does, if it has them all, and each once."""
    with suppress(ValueError, KeyError):
        if len(spellings := {float(text): text for text in column}) == len(column):
            return [spellings[float(number)] for number in numbers]
    return []


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _normal(text: str) -> str:
    """Ignore letter case, spacing, and how a whole number is written: 7, 007 and 7.0 are one."""
    text = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return str(int(Decimal(text))) if _WHOLE_NUMBER.fullmatch(text) else text


def _file_name(text: str) -> str:
    return _normal(re.split(r"[/\\]", text)[-1])


def _by_name(
    structures: Sequence[Structure],
    rows: list[TableRow],
    cells: dict[str, list[str]],
    namings: list[_Naming],
) -> Join | None:
    """Join on the column that names the most structures. Case counts first, as in Co and CO."""
    found = []
    for fold in (str, _normal, _file_name):
        columns = {column: set(map(fold, texts)) - {""} for column, texts in cells.items()}
        for naming in (n for n in namings if fold is not _file_name or n.name == "file name"):
            names = set(map(fold, naming.values))
            for column, texts in columns.items():
                hits = names & texts
                if len(names) < len(set(naming.values)) or not _may_be_key(
                    column, naming, hits, cells[column]
                ):
                    continue
                is_text = not all(map(_WHOLE_NUMBER.fullmatch, hits))
                score = (len(hits) / len(names), is_text, column == naming.name)
                found.append((score, column, naming, fold))
    if not found:
        return None
    best, column, naming, fold = max(found, key=lambda match: match[0])
    matched = _match(structures, rows, column, naming, fold)
    for _, other, rival, rival_fold in (match for match in found if match[0] == best):
        if _match(structures, rows, other, rival, rival_fold) != matched:
            raise InputError(
                f"{rows[0].table}: both {column!r} and {other!r} could name the structures, by "
                f"their {naming.name} and their {rival.name}, and they disagree. "
                "Give the right column the name of its label, or remove the other."
            )
    was_read = naming.is_label and (best[1] or best[2] or naming.name == "file name")
    return Join(matched, column, was_read and fold is str)


def _may_be_key(column: str, naming: _Naming, hits: set[str], texts: list[str]) -> bool:
    """Whole numbers may agree by chance, unless both sides are identifiers or they are no count."""
    if not all(map(_WHOLE_NUMBER.fullmatch, hits)):
        return True
    if not hits or column == "frame" != naming.name:
        return False
    is_named = [bool(_IDENTIFIER.fullmatch(name)) for name in (column, naming.name)]
    is_index = [bool(_ROW_NUMBER.fullmatch(name)) for name in (column, naming.name)]
    if column == naming.name or all(is_named) or all(is_index):
        return True
    names = len(set(naming.values))
    if len(hits) < 2 or (len(hits) < names and not (is_named[1] and len(hits) > names / 2)):
        return False
    is_count = max(int(Decimal(hit)) for hit in hits) <= names
    counts_rows = column in _UNNAMED or (is_index[0] and _counts(list(map(_normal, texts))))
    return not is_count or (len(hits) == names and any(is_named) and not counts_rows)


def _counts(values: list[str]) -> bool:
    return any(values == [str(n + first) for n in range(len(values))] for first in (0, 1))


def _match(
    structures: Sequence[Structure],
    rows: list[TableRow],
    column: str,
    naming: _Naming,
    fold: Callable[[str], str],
) -> list[TableRow]:
    by_name: dict[str, TableRow] = {}
    for row in rows:
        name = row.others[column]
        if (first := by_name.setdefault(fold(name), row)) is not row:
            raise InputError(f"{row.table}: lines {first.line} and {row.line} both name {name!r}.")
    for structure, name in zip(structures, naming.values, strict=True):
        if fold(name) not in by_name:
            raise InputError(
                f"{rows[0].table} has no row for {structure.source}: "
                f"its column {column!r} lacks {name!r}."
            )
    return [by_name[fold(name)] for name in naming.values]


def _check_keyless(
    structures: Sequence[Structure],
    rows: list[TableRow],
    cells: dict[str, list[str]],
    namings: list[_Naming],
) -> None:
    """Refuse to go by order if the table has a key, or the order cannot be the frames'."""
    table, own = rows[0].table, [list(map(_normal, naming.values)) for naming in namings]
    ids = [set(map(_normal, n.values)) for n in namings if _IDENTIFIER.fullmatch(n.name)]
    for column, texts in cells.items():
        values = list(map(_normal, texts))
        # Numbers from 1 may count the rows, or be the ids of structures that are in another order.
        may_be_ids = _ROW_NUMBER.fullmatch(column) and set(values) in ids
        if len(rows) > 1 and values not in own and (may_be_ids or _is_key(column, values)):
            examples = {naming.name: naming.values[0] for naming in reversed(namings)}
            have = ", ".join(f"{k} {v[:40]!r}" for k, v in reversed(examples.items()) if v)
            raise InputError(
                f"{table}: the column {column!r} looks like a key, but its values, such as "
                f"{texts[0][:40]!r}, do not tell which structure is which. The first has: {have}. "
                "Name the structures as the table does, or add a column `frame`, counted from 1."
            )
    if 1 < len(structures) == len({structure.path for structure in structures}):
        raise InputError(f"{table} needs a column that names each file, as {structures[0].file}.")
    if len(rows) != len(structures):
        raise InputError(
            f"{table} has {len(rows)} rows for {len(structures)} frames. Give one row for each, "
            "or a column `frame` that numbers them from 1."
        )


def _is_key(column: str, values: list[str]) -> bool:
    if len(set(values)) == 1:
        return False
    # A row's number confirms the order, unless the table was sorted since.
    if _ROW_NUMBER.fullmatch(column) or column in _UNNAMED:
        return not _counts(values)
    is_text = any(re.search(r"[^\d\s.,+\-e%]", value) for value in values if value != "nan")
    is_code = len(values) >= _ROWS_OF_A_KEY and all(map(str.isdecimal, values))
    is_code = is_code and values != sorted(values, key=int)  # Rising numbers may be time steps.
    is_distinct = len(set(values)) == len(values)
    return bool(_IDENTIFIER.fullmatch(column)) or (is_distinct and (is_text or is_code))
