"""What an audit found."""

from __future__ import annotations

import json
import os
import warnings
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from equipact import render
from equipact.auditor.report import documents
from equipact.auditor.report.records import (
    Attempt,
    Cause,
    Claim,
    Layer,
    Result,
    Suspect,
    Verdict,
    Witness,
    WitnessPlot,
    as_data,
)
from equipact.errors import InputError, require

FORMAT = 1
STRUCTURE_FORMATS = (".xyz", ".extxyz")


@dataclass(frozen=True, repr=False, kw_only=True)
class Report(render.Reportable):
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
    sketch: WitnessPlot | None = None

    @property
    def suspect(self) -> Suspect | None:
        return self.suspects[0] if self.suspects else None

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON holds it. A number that is not finite is None."""
        head = {"format": FORMAT, "verdict": self.verdict, "defect": self.defect}
        head |= {"cause": self.cause, "suspect": self.suspect and asdict(self.suspect)}  # type: ignore[dict-item]
        return dict(json.loads(render.to_json(head | as_data(self))))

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
        return render.to_markdown(documents.card(self))

    def document(self, *, pictures: bool) -> render.Document:
        return documents.page(self) if pictures else documents.summary(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page (.html), the data (.json), the card (.md), the summary (.txt), or the
        structures of every failed claim's witness (.xyz or .extxyz), which ASE opens."""
        if Path(path).suffix.lower() in STRUCTURE_FORMATS:
            self._save_structures(Path(path))
        elif render.report_format(path) == ".md":
            render.save(documents.card(self), self.to_dict(), path)
        else:
            super().save(path)

    def _save_structures(self, path: Path) -> None:
        frames = []
        for claim in self.claims:
            for step, saved in enumerate(claim.witness.structures if claim.witness else ()):
                frames.append(saved.to_atoms())
                frames[-1].info.update(claim=claim.claim or "energies", step=step)
        if not frames:
            warnings.warn(f"No physical claim failed, so {path} is not written.", stacklevel=3)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        require("ase.io", "atoms").write(path, frames, format="extxyz")

    __repr__ = render.Reportable.__str__
