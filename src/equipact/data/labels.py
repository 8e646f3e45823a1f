"""Labels that are kept in a CSV file beside the structures."""

import csv
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from equipact.data.predictions import COMPONENTS
from equipact.data.structure import Structure
from equipact.data.xyz import text_lines
from equipact.errors import InputError

_LINES_SEARCHED_FOR_HEADER = 20
_Names = list[tuple[str, ...]]  # for each structure, what a row may call it


@dataclass(frozen=True)
class _Row:
    line: int
    value: np.ndarray
    others: dict[str, str]


def with_labels(structures: Sequence[Structure], table: Path, target: str) -> list[Structure]:
    """Give each structure the label `target` from a CSV file.

    The label is the column `target`, or the columns `target_x`, `target_xx`, ... as `predict`
    writes them. Rows are matched by a column that names the structures, or else by `frame`.
    Without such a column, the frames of a single file take the rows in order. A column `split`
    becomes a label too.
    """
    rows = _read_rows(table, target)
    if key := _find_key(structures, rows, table):
        rows = list(_match(structures, rows, *key, table))
    elif 1 < len(structures) == len({s.source.rpartition(", ")[0] for s in structures}):
        raise InputError(f"{table} needs a column that names each file, as {structures[0].file}.")
    elif len(rows) != len(structures):
        raise InputError(
            f"{table} has {len(rows)} rows for {len(structures)} frames. Give one row for each, "
            "or a column `frame` that numbers them from 1."
        )
    labelled = []
    for structure, row in zip(structures, rows, strict=True):
        stated = {"split": row.others["split"]} if "split" in row.others else {}
        labelled.append(replace(structure, info={**structure.info, **stated, target: row.value}))
    return labelled


def _find_key(
    structures: Sequence[Structure], rows: list[_Row], table: Path
) -> tuple[str, _Names] | None:
    """Return the column that names the structures, and what it may call each of them."""
    cells = {column: [row.others[column] for row in rows] for column in rows[0].others}
    namings: list[_Names] = [[(s.file, Path(s.file).stem) for s in structures]]
    for label, value in structures[0].info.items():
        if np.ndim(value) == 0 and (kind := np.asarray(value).dtype.kind) in "iuU":
            names: _Names = [(str(structure.info.get(label, "")),) for structure in structures]
            if label.casefold() in cells and len(set(names)) == len(names):
                return label.casefold(), names
            if kind == "U":  # Under another heading, whole numbers could agree by chance.
                namings.append(names)
    found: list[tuple[tuple[int, bool], str, _Names]] = []
    for names in (names for names in namings if len(set(names)) == len(names)):
        known = {name for aliases in names for name in aliases}
        for column, texts in cells.items():
            if hits := known.intersection(texts):  # Numbers may be a count, so words come first.
                found.append(((len(hits), not "".join(hits).isdecimal()), column, names))
    if found:
        score, column, names = max(found, key=lambda match: match[0])
        rivals = [other for s, other, _ in found if s == score and cells[other] != cells[column]]
        if rivals and not score[1]:
            raise InputError(
                f"{table}: both {column!r} and {rivals[0]!r} could name the files. "
                f"Write their whole names in one, as {structures[0].file}."
            )
        return column, names
    if "frame" not in cells:
        return None
    if "0" in cells["frame"]:
        raise InputError(f"{table} has a frame 0. Count the frames from 1.")
    return "frame", [(str(number + 1),) for number in range(len(structures))]


def _match(
    structures: Sequence[Structure], rows: list[_Row], column: str, names: _Names, table: Path
) -> Iterator[_Row]:
    by_name: dict[str, _Row] = {}
    for row in rows:
        name = row.others[column]
        if (first := by_name.setdefault(name, row)) is not row:
            raise InputError(f"{table}: lines {first.line} and {row.line} both name {name!r}.")
    for structure, aliases in zip(structures, names, strict=True):
        found = [by_name[name] for name in aliases if name in by_name]
        if not found:
            raise InputError(
                f"{table} has no row for {structure.source}: "
                f"its column {column!r} lacks {aliases[-1]!r}."
            )
        yield found[0]


def _read_rows(table: Path, target: str) -> list[_Row]:
    lines = text_lines(table)
    above, delimiter, header, places = _find_header(lines, table, target)
    # A column without a name holds pandas' row numbers.
    others = {name: place for place, name in enumerate(header) if name and place not in places}
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    try:
        for cells in reader:
            line = above + reader.line_num
            if not "".join(cells).strip():
                continue
            if "".join(cells[len(header) :]).strip():
                raise InputError(
                    f"{table}, line {line} has {len(cells)} cells, and the header {len(header)}. "
                    "Write numbers with a decimal point and no separator for thousands."
                )
            cells = [cell.strip() for cell in cells] + [""] * len(header)
            value = np.array([_number(cells[place], table, line) for place in places]).squeeze()
            rows.append(_Row(line, value, {name: cells[place] for name, place in others.items()}))
    except csv.Error as error:
        raise InputError(f"{table}, line {above + reader.line_num}: {error}.") from None
    if not rows:
        raise InputError(f"{table} has no rows below its header.")
    return rows


def _find_header(
    lines: Iterator[str], table: Path, target: str
) -> tuple[int, str, list[str], list[int]]:
    """Read up to the header. Return its line, its delimiter, its names and the label's columns."""
    label = target.casefold()
    layouts = [[f"{label}_{part}" for part in parts] for parts in reversed(COMPONENTS.values())]
    seen = []
    for number, line in zip(range(1, _LINES_SEARCHED_FOR_HEADER + 1), lines, strict=False):
        seen.append(line[: csv.field_size_limit()])
        for delimiter in ",;\t":
            cells = csv.reader(seen[-1:], delimiter=delimiter, skipinitialspace=True)
            header = [cell.strip().casefold() for cell in next(cells, [])]
            while header and not header[-1]:
                header.pop()
            for names in ([label], *layouts):
                if any(header.count(name) > 1 for name in names):
                    raise InputError(f"{table} has two columns for {target!r}. Keep one.")
                if set(names) <= set(header):
                    return number, delimiter, header, [header.index(name) for name in names]
    raise InputError(
        f"{table} has no column {target!r}, nor {target}_x, {target}_y and {target}_z. "
        f"It starts with: {next(filter(None, map(str.strip, seen)), '(nothing)')[:300]}"
    )


def _number(cell: str, table: Path, line: int) -> float:
    try:
        value = float(cell)
    except ValueError:
        value = np.nan
    if not np.isfinite(value):
        raise InputError(
            f"{table}, line {line}: {cell!r} is not a finite number. Write it as in -1234.5, or "
            "remove the row and its structure."
        )
    return value
