"""What `measure` returns."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from equipact import render
from equipact.measurement.document import document, sentence
from equipact.measurement.estimates import Bounds

FORMAT = 1


@dataclass(frozen=True)
class Part:
    """A root mean square error. `size` states the elements of a factor that is reported apart."""

    rmse: float
    interval: Bounds
    size: str | None = None


@dataclass(frozen=True)
class Share:
    value: float
    interval: Bounds


@dataclass(frozen=True)
class Classes:
    """Shares of a classifier's predictions. The accuracies need labels.

    `changed` differ in some pose from the pose as given. `accuracy` is in random poses,
    `worst_accuracy` counts what is right in all poses tried, and `averaged_accuracy` is that of
    the scores' mean over those poses.
    """

    changed: Share
    given_accuracy: Share | None = None
    accuracy: Share | None = None
    worst_accuracy: Share | None = None
    averaged_accuracy: Share | None = None


@dataclass(frozen=True)
class WorstExample:
    name: str
    symmetry_rmse: float


@dataclass(frozen=True, kw_only=True)
class OutputError:
    """One output's errors, in its own `unit`. docs/measuring.md defines each field."""

    symmetry_rmse: float | None = None
    symmetry_interval: Bounds = None
    label_rmse: float | None = None
    label_interval: Bounds = None
    averaged_rmse: float | None = None
    averaged_interval: Bounds = None
    given_rmse: float | None = None
    given_interval: Bounds = None
    share: float | None = None
    share_interval: Bounds = None
    unit: str
    spread: float
    examples: int
    skipped: int
    factors: dict[str, Part]
    orders: dict[str, Part]
    apart: dict[str, Part]
    classes: Classes | None
    worst: tuple[WorstExample, ...]
    histogram: tuple[tuple[float, int], ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True, repr=False)
class Measurement(render.Reportable):
    """The result of `measure`. Print it, or save it as .html, .json, .md or .txt.

    `outputs` holds each output's errors by its key. `used` of the `examples` were shown in `poses`
    poses each. `status` is the command's exit status: 0, or with a tolerance 1 beyond it. It is 3
    if an interval includes the tolerance, or an output could not be measured in some example.
    """

    model: str
    group: str
    outputs: dict[str, OutputError]
    examples: int | None
    used: int
    poses: int
    calls: int
    seed: int
    status: int
    tolerances: dict[str, str]
    notes: tuple[str, ...]

    @property
    def summary(self) -> str:
        """The result in a sentence or two."""
        return sentence(self)

    def to_dict(self) -> dict[str, Any]:
        data = {"format": FORMAT, "summary": self.summary, **asdict(self)}
        return dict(json.loads(render.to_json(data)))

    def document(self, *, pictures: bool) -> render.Document:
        return document(self, pictures=pictures)

    def __repr__(self) -> str:
        return str(self)
