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
    writes them. Rows are matched by a column that names the structures: one that shares its name
    with a label that tells the frames apart, else `frame`, else one of file names. Without such a
    column, the frames of a single file take the rows in order.
    """
    rows = _read_rows(table, target)
    if key := _find_key(structures, rows):
        rows = list(_match(structures, rows, *key, table))
    elif len(structures) > 1 and _one_to_a_file(structures):
        raise InputError(f"{table} needs a column that names each file, as {structures[0].file}.")
    elif len(rows) != len(structures):
        raise InputError(
            f"{table} has {len(rows)} rows for {len(structures)} frames. Give one row for each, "
            "or a column `frame` that numbers them from 1."
        )
    return [
        replace(structure, info={**structure.info, target: row.value})
        for structure, row in zip(structures, rows, strict=True)
    ]


def _one_to_a_file(structures: Sequence[Structure]) -> bool:
    return len({structure.source.rpartition(", ")[0] for structure in structures}) == len(
        structures
    )


def _find_key(structures: Sequence[Structure], rows: list[_Row]) -> tuple[str, _Names] | None:
    columns = rows[0].others
    for label, value in structures[0].info.items():
        if label.casefold() in columns and np.asarray(value).dtype.kind in "iuU":
            names: _Names = [(str(structure.info.get(label, "")),) for structure in structures]
            if len(set(names)) == len(names):
                return label.casefold(), names
    if "frame" in columns:
        return "frame", [(str(number + 1),) for number in range(len(structures))]
    names = [(structure.file, Path(structure.file).stem) for structure in structures]
    known = {name for aliases in names for name in aliases}
    hits = {column: len(known & {row.others[column] for row in rows}) for column in columns}
    if any(hits.values()) and len(set(names)) == len(names):
        return max(hits, key=hits.__getitem__), names
    return None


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
