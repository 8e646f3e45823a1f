"""Write predictions for structures as they come, to extended XYZ or CSV."""

import csv
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from equipact.data.elements import symbols_of
from equipact.data.structure import Structure
from equipact.errors import InputError, require

Values = Mapping[str, np.ndarray]
Row = tuple[Structure, Values, Values]

COMPONENTS: dict[tuple[int, ...], list[str]] = {
    (3,): list("xyz"),
    (6,): ["xx", "yy", "zz", "yz", "xz", "xy"],
    (3, 3): [row + column for row in "xyz" for column in "xyz"],
}


def write_predictions(out: Path, rows: Iterable[Row]) -> int:
    """Write `(structure, per-frame values, per-atom values)` rows, and return their number.

    A CSV file has a line per frame, or a line per atom when there are per-atom values. Extended
    XYZ keeps the input's other labels, and renames one that a prediction replaces to `ref_<key>`.
    """
    suffix = out.suffix.lower()
    if suffix not in (".xyz", ".extxyz", ".csv"):
        raise InputError(f"--out must end in .xyz, .extxyz or .csv, not {out.suffix!r}.")
    count = 0
    with out.open("w", encoding="utf-8", newline="") as file:
        for count, row in enumerate(rows, start=1):
            if suffix == ".csv":
                write_records(file, _records(count, *row), header=count == 1)
            else:
                _write_frame(file, *row)
    return count


def write_records(file: TextIO, records: list[dict[str, Any]], *, header: bool) -> None:
    """Append CSV lines. Text that a spreadsheet would run as a formula gets a leading quote."""
    writer = csv.writer(file, lineterminator="\n")
    if header:
        writer.writerow(map(_as_cell, records[0]))
    writer.writerows(map(_as_cell, record.values()) for record in records)


def _as_cell(value: Any) -> Any:
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def write_table(out: Path, batches: Iterable[list[dict[str, Any]]]) -> None:
    """Write batches of records to a CSV file as they come."""
    if out.suffix.lower() != ".csv":
        raise InputError(f"--out must end in .csv for this recipe, not {out.suffix!r}.")
    with out.open("w", encoding="utf-8", newline="") as file:
        for number, records in enumerate(batches):
            write_records(file, records, header=number == 0)


def columns(values: Values) -> dict[str, float]:
    """Spread vectors and tensors over columns, as in `forces_x` and `stress_xy`."""
    flat: dict[str, float] = {}
    for key, value in values.items():
        array = np.asarray(value)
        parts = COMPONENTS.get(array.shape, [str(i) for i in range(array.size)])
        names = [key] if array.size == 1 else [f"{key}_{part}" for part in parts]
        flat.update(zip(names, array.ravel().tolist(), strict=True))
    return flat


def _records(
    number: int, structure: Structure, per_frame: Values, per_atom: Values
) -> list[dict[str, Any]]:
    formula = structure.to_atoms().get_chemical_formula()
    frame = {"frame": number, "file": structure.file, "formula": formula} | columns(per_frame)
    if not per_atom:
        return [frame]
    return [
        {**frame, "atom": atom + 1, "element": symbol}
        | columns({key: value[atom] for key, value in per_atom.items()})
        for atom, symbol in enumerate(symbols_of(structure.z))
    ]


def _write_frame(file: TextIO, structure: Structure, per_frame: Values, per_atom: Values) -> None:
    def renamed(key: str) -> str:
        return f"ref_{key}" if key in per_frame or key in per_atom else key

    atoms = structure.to_atoms()
    for key, value in {**{renamed(k): v for k, v in structure.info.items()}, **per_frame}.items():
        atoms.info[key] = _as_info(key, value)
    for key, value in {**{renamed(k): v for k, v in structure.arrays.items()}, **per_atom}.items():
        atoms.arrays[key] = value.reshape(len(value), -1) if value.ndim > 2 else value
    require("ase.io", "atoms").write(file, atoms, format="extxyz")


def _as_info(key: str, value: Any) -> Any:
    """Put a value in the shape that ASE's writer needs to read it back as it was meant."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if not isinstance(value, np.ndarray):
        return value
    if key in ("stress", "virial"):
        return (
            require("ase.stress", "atoms").voigt_6_to_full_3x3_stress(value)
            if value.size == 6
            else value
        )
    return value.item() if value.size == 1 else value.ravel()
