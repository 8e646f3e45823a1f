"""Reading a label, and the cells beside it, from the rows of a CSV file."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from equipact.data.predictions import COMPONENTS
from equipact.data.xyz import text_lines
from equipact.errors import InputError

_LINES_SEARCHED_FOR_HEADER = 20
_WITH_UNIT = re.compile(r"(.+?)\s*(?:\((.+)\)|\[(.+)\]|\s/\s(.+))")


@dataclass(frozen=True, eq=False)
class TableRow:
    """`others` are the cells that are not the label, by their headings in lower case."""

    table: Path
    line: int
    value: np.ndarray
    unit: str
    others: dict[str, str]


def read_rows(table: Path, target: str) -> list[TableRow]:
    lines = text_lines(table)
    above, delimiter, headings, places = _find_header(lines, table, target)
    header = [_split_unit(heading)[0] or f"column {n + 1}" for n, heading in enumerate(headings)]
    others = {name: place for place, name in enumerate(header) if place not in places}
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
            rest = {name: cells[place] for name, place in others.items()}
            unit = rest.pop(f"{target.casefold()}_unit", "") or rest.pop("unit", "")
            if headings[places[0]].casefold() != target.casefold():
                unit = _split_unit(headings[places[0]])[1] or unit
            rows.append(TableRow(table, line, value, unit, rest))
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
            headings = [cell.strip() for cell in next(cells, [])]
            while headings and not headings[-1]:
                headings.pop()
            header = [heading.casefold() for heading in headings]
            if label not in header:
                header = [_split_unit(heading)[0] for heading in headings]
            for names in ([label], *layouts):
                if any(header.count(name) > 1 for name in names):
                    raise InputError(f"{table} has two columns for {target!r}. Keep one.")
                if set(names) <= set(header):
                    return number, delimiter, headings, [header.index(name) for name in names]
    raise InputError(
        f"{table} has no column {target!r}, nor {target}_x, {target}_y and {target}_z. "
        f"It starts with: {next(filter(None, map(str.strip, seen)), '(nothing)')[:300]}"
    )


def _split_unit(heading: str) -> tuple[str, str]:
    """Return the name and the unit of "Gap (eV)", "gap [eV]" or "gap / eV"."""
    match = _WITH_UNIT.fullmatch(heading)
    name, *units = match.groups("") if match else (heading,)
    return name.casefold(), "".join(units)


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
