"""The parts of a report, as plain data."""

import base64
import io
import re
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from equipact.errors import require

NO_DISTINCTIONS = "That any two inputs stay distinguishable: the contract names none."
OTHER_INPUTS = "Other inputs, accuracy, and robustness: a pass is evidence, not proof."

Verdict: TypeAlias = Literal["holds", "approximate", "inconclusive", "broken"]
Cause: TypeAlias = Literal[
    "operation",
    "contract",
    "tie",
    "grid",
    "boundary",
    "discretisation",
    "rounding",
    "random",
    "degenerate",
]
SEVERITY: tuple[Verdict, ...] = ("holds", "approximate", "inconclusive", "broken")
_T = TypeVar("_T")


def added(default: _T) -> _T:
    """A field that the JSON leaves out while it has this default, so old reports stay the same."""
    return field(default=default, metadata={"added": True})


def as_data(value: Any) -> Any:
    """`dataclasses.asdict`, without the `added` fields that are unset."""
    if is_dataclass(value):
        parts = ((part, getattr(value, part.name)) for part in fields(value))
        kept = ((part, v) for part, v in parts if not (part.metadata and v == part.default))
        return {part.name: as_data(v) for part, v in kept}
    return list(map(as_data, value)) if isinstance(value, tuple) else value


@dataclass(frozen=True)
class Result:
    """One factor and one output.

    `defect` is the worst relative error, `absolute` the largest error of any entry, and `floor`
    what rounding or interpolation explains. They were measured in `precision`; `native_defect`
    is the defect in the model's own precision, where that is another.
    """

    factor: str
    output: str
    verdict: Verdict
    defect: float | None
    absolute: float | None
    floor: float | None
    precision: str
    weights: str
    native_defect: float | None = None
    tolerance: str | None = None


@dataclass(frozen=True)
class SavedStructure:
    """Atoms in a claim's witness. Atom i is a copy of the example's atom `source[i]`."""

    numbers: list[int]
    positions: list[list[float]]
    cell: list[list[float]] | None
    pbc: list[bool]
    source: list[int]
    arrays: dict[str, list[float]]

    def to_atoms(self) -> Any:
        """As an `ase.Atoms`."""
        atoms = require("ase", "atoms").Atoms(
            numbers=self.numbers, positions=self.positions, cell=self.cell, pbc=self.pbc
        )
        for name, values in self.arrays.items():
            atoms.set_array(name, np.array(values))
        return atoms


@dataclass(frozen=True)
class Witness:
    """A failing case, for `replay`. `example` counts from 0 in the list of examples.

    That of a physical claim has no element. It has the claim's `statement`, the `structures` that
    the model was given, and the `size` that the defect is relative to.
    """

    description: str
    element: dict[str, Any]
    output: str
    defect: float | None
    absolute: float | None
    example: int = 0
    nearby: bool = False
    float64: bool = False
    perturbed: bool = False
    training: bool = False
    seed: int = 0
    samples: int | None = added(None)
    variation: str | None = added(None)
    statement: str | None = added(None)
    structures: tuple[SavedStructure, ...] = added(())
    size: float | None = added(None)


@dataclass(frozen=True)
class Curve:
    """The energy along a path, and perhaps the largest force on any atom."""

    label: str
    places: list[float]
    energies: list[float]
    forces: list[float] | None = None


@dataclass(frozen=True)
class Scan:
    """Curves that share a plot. `marks` are the places where the claim fails."""

    title: str
    axis: str
    curves: tuple[Curve, ...]
    marks: tuple[float, ...] = ()


@dataclass(frozen=True)
class Claim:
    """A claim beside equivariance, such as that mirror images differ.

    A physical claim also has its short name `claim`, such as "stress"; its largest error
    `absolute` and the `floor` that rounding explains, both in `unit`; and a `witness` if it fails.
    """

    name: str
    verdict: Verdict
    defect: float | None
    detail: str = ""
    claim: str | None = added(None)
    absolute: float | None = added(None)
    floor: float | None = added(None)
    unit: str | None = added(None)
    witness: Witness | None = added(None)  # noqa: RUF009
    scans: tuple[Scan, ...] = added(())


@dataclass(frozen=True)
class Suspect:
    """Where a symmetry is first lost. `source` is the text around `line`, from `first_line`."""

    module: str
    op: str
    file: str
    line: int
    source: str = ""
    first_line: int = 0
    caller: str | None = None


@dataclass(frozen=True)
class Attempt:
    """One element that was tried, with its worst defect. `angle` is in degrees."""

    factor: str
    element: str
    defect: float | None
    angle: float | None = None


@dataclass(frozen=True)
class Layer:
    """How far the fingerprint of a module's result differs between the two poses."""

    module: str
    op: str
    mismatch: float
    is_suspect: bool = False


@dataclass(frozen=True)
class WitnessPlot:
    """Small arrays from the witness for its picture, each as base64 of an .npy file."""

    kind: Literal["image", "points", "values"]
    arrays: dict[str, str]


def pack_array(array: np.ndarray) -> str:
    buffer, largest = io.BytesIO(), np.finfo(np.float32).max
    np.save(buffer, array.clip(-largest, largest).astype(np.float32))
    return base64.b64encode(buffer.getvalue()).decode()


def unpack_array(text: str) -> np.ndarray:
    return np.asarray(np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False))


def short_name(output: str) -> str:
    """`outputs["forces"]` is forces, and `outputs[1]` is output 1."""
    match = re.fullmatch(r'outputs(?:\["(\w+)"\]|\[(\d+)\])?', output)
    return output if match is None else match[1] or f"output {match[2] or ''}".strip()
