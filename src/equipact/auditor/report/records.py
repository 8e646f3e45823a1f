"""The parts of a report, as plain data."""

import base64
import io
import re
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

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
class Claim:
    """A claim beside equivariance, such as that mirror images differ."""

    name: str
    verdict: Verdict
    defect: float | None
    detail: str = ""


@dataclass(frozen=True)
class Witness:
    """A failing case, for `replay`. `example` counts from 0 in the list of examples."""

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
    samples: int | None = None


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
