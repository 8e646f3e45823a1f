"""Write predictions for structures as they come, to extended XYZ or CSV."""

import csv
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from equipact.data.elements import symbols_of
from equipact.data.structure import Structure
from equipact.data.units import conversion
from equipact.data.voigt import from_voigt
from equipact.errors import check_suffix, require

Values = Mapping[str, Any]  # arrays, and for a frame also texts such as energy_unit
Row = tuple[Structure, Values, Values]

COMPONENTS: dict[tuple[int, ...], list[str]] = {
    (3,): list("xyz"),
    (6,): ["xx", "yy", "zz", "yz", "xz", "xy"],
    (3, 3): [row + column for row in "xyz" for column in "xyz"],
}
# Where commas are decimal, a spreadsheet starts a new cell at a semicolon, even inside quotes.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[\s"]*[=+\-@])""")


def write_predictions(out: Path, rows: Iterable[Row]) -> int:
    """Write `(structure, per-frame values, per-atom values)` rows, and return their number.

    A CSV file has a line per frame, or a line per atom when there are per-atom values. Extended
    XYZ keeps the input's other labels, and renames one that a prediction replaces to `ref_<key>`.
    If the input has that label already, it is kept, and the earlier prediction is dropped.
    """
    check_suffix(out, ".xyz", ".extxyz", ".csv")
    if out.suffix.lower() == ".csv":
        return write_table(out, (_records(n, *row) for n, row in enumerate(rows, start=1)))
    count = 0
    with out.open("w", encoding="utf-8", newline="") as file:
        for row in rows:
            _write_frame(file, *row)
            count += 1
    return count


def write_table(out: Path, batches: Iterable[list[dict[str, Any]]]) -> int:
    """Write batches of records to a CSV file as they come, and return the number of batches.

    Text is quoted, and gets an apostrophe where a spreadsheet would run it as a formula.
    """
    check_suffix(out, ".csv")
    count = 0
    with out.open("w", encoding="utf-8", errors="replace", newline="") as file:
        writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        for count, records in enumerate(batches, start=1):
            if count == 1:
                writer.writerow(map(_as_cell, records[0]))
            writer.writerows(map(_as_cell, record.values()) for record in records)
    return count


def _as_cell(value: Any) -> Any:
    return _FORMULA.sub(r"\1'", value) if isinstance(value, str) else value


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
    units = {key: value for key, value in per_frame.items() if isinstance(value, str)}
    numbers = {key: value for key, value in per_frame.items() if key not in units}
    frame = {"frame": number, "file": structure.file, "formula": formula} | columns(numbers)
    if not per_atom:
        return [frame | units]
    return [
        {**frame, "atom": atom + 1, "element": symbol}
        | columns({key: value[atom] for key, value in per_atom.items()})
        | units
        for atom, symbol in enumerate(symbols_of(structure.z))
    ]


def _write_frame(file: TextIO, structure: Structure, per_frame: Values, per_atom: Values) -> None:
    predicted = {*per_frame, *per_atom}
    units = {f"{key}_unit": str(unit) for key, unit in structure.units.items()}
    present = {key.casefold() for key in (*structure.info, *structure.arrays, *units)}
    # Beside a REF_energy, a plain stress is of another theory, and ref_stress would hide that.
    prefix = "input_" if "ref_energy" in present and "energy" in predicted else "ref_"

    def kept(labels: Mapping[str, Any]) -> dict[str, Any]:
        return {
            f"{prefix}{key}" if key in predicted else key: value
            for key, value in labels.items()
            if key not in predicted
            or present.isdisjoint(f"{p}{key}".casefold() for p in ("ref_", prefix))
        }

    atoms = structure.to_atoms()
    # Lengths go back to the file's own unit, to which its other labels may refer.
    size = conversion(structure.units.get("length", "Å"), "Å") or 1.0
    atoms.positions, atoms.cell = structure.pos / size, structure.cell / size
    for key, value in {**kept(structure.info), **kept(units), **per_frame}.items():
        atoms.info[key] = _as_info(key, value)
    for key, value in {**kept(structure.arrays), **per_atom}.items():
        column = value.astype(np.int64) if value.dtype.kind == "u" else value  # ASE lacks these.
        atoms.arrays[key] = column.reshape(len(column), -1) if column.ndim > 2 else column
    names = ["symbols", *(key for key in atoms.arrays if key != "numbers")]
    if "move_mask" in atoms.arrays:  # ASE writes this column from the constraints.
        atoms.set_constraint(_constraints(~atoms.arrays.pop("move_mask").astype(bool)))
    require("ase.io", "atoms").write(file, atoms, format="extxyz", columns=names)


def _constraints(fixed: np.ndarray) -> list[Any]:
    kinds = require("ase.constraints", "atoms")
    if fixed.ndim == 1:
        return [kinds.FixAtoms(mask=fixed)]
    return [kinds.FixCartesian(atom, mask=mask) for atom, mask in enumerate(fixed) if mask.any()]


def _as_info(key: str, value: Any) -> Any:
    """Put a value in the shape that ASE's writer needs to read it back as it was meant."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if not isinstance(value, np.ndarray):
        return value
    if key in ("stress", "virial"):
        return from_voigt(value) if value.size == 6 else value
    return value.item() if value.size == 1 else value.ravel()
