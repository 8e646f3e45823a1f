"""What an audit found, as plain data."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from equipact import render
from equipact.errors import InputError

FORMAT = 1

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
class Sketch:
    """Small arrays from the witness for its picture, each as base64 of an .npy file."""

    kind: Literal["image", "points", "values"]
    arrays: dict[str, str]


@dataclass(frozen=True, repr=False, kw_only=True)
class Report:
    """The result of `audit`. Print it, or save it as .html, .json, .md or .txt.

    `status` is the command's exit status: 0 holds or is within the tolerance, 1 broken, and
    3 not established. `suspect` is the first of `suspects`.
    """

    verdict: Verdict
    status: int
    defect: float | None
    model: str
    group: str
    laws: dict[str, str]
    results: tuple[Result, ...]
    cause: Cause | None = None
    reason: str = ""
    remedy: str = ""
    witness: Witness | None = None
    suspects: tuple[Suspect, ...] = ()
    subgroup: str | None = None
    claims: tuple[Claim, ...] = ()
    notes: tuple[str, ...] = ()
    untested: tuple[str, ...] = ()
    preprocessing: str = ""
    method: dict[str, str] = field(default_factory=dict)
    attempts: tuple[Attempt, ...] = ()
    sweep: tuple[Attempt, ...] = ()
    layers: tuple[Layer, ...] = ()
    sketch: Sketch | None = None

    @property
    def suspect(self) -> Suspect | None:
        return self.suspects[0] if self.suspects else None

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON holds it. A number that is not finite is None."""
        head = {"format": FORMAT, "verdict": self.verdict, "defect": self.defect}
        head |= {"cause": self.cause, "suspect": self.suspect and asdict(self.suspect)}  # type: ignore[dict-item]
        return dict(json.loads(render.to_json(head | asdict(self))))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        """Read a report that was saved as JSON."""
        from pydantic import TypeAdapter

        try:
            data = json.loads(Path(path).read_bytes())
            if data["format"] != FORMAT:
                raise InputError(f"its format is {data['format']!r}; upgrade Equipact")
            return TypeAdapter(cls).validate_python(data)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{path} is not an audit report saved as JSON: {error}") from None

    def card(self) -> str:
        """The contract card in Markdown, for a model's documentation."""
        from equipact.auditor.documents import card

        return render.to_markdown(card(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page (.html), the data (.json), the card (.md) or the summary (.txt)."""
        from equipact.auditor import documents

        layout = {".html": documents.page, ".md": documents.card}
        document = layout.get(render.report_format(path), documents.summary)(self)
        render.save(document, self.to_dict(), path)

    def __repr__(self) -> str:
        from equipact.auditor.documents import summary

        return render.to_text(summary(self))
