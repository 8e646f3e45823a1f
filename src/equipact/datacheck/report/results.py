"""What a data check found."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, TypeAlias

from equipact import render
from equipact.datacheck.report.document import document
from equipact.groups import Factor

FORMAT_VERSION = 1
WORST_SHOWN = 5
ROTATION, MIRROR = str(Factor("rotation")), str(Factor("mirror"))

Answer: TypeAlias = Literal["violated", "consistent", "undetermined"]
Overlap: TypeAlias = Literal["full", "partial", "tied", "none", "unknown"]
_STATUS = {"consistent": 0, "violated": 1, "undetermined": 3}


@dataclass(frozen=True)
class FactorVerdict:
    """The law under one factor of the group. One that is `not tested` has no say in the verdict.

    `p` is adjusted for the number of factors. `effect` is the size of the part of the labels that
    depends on the pose, and `detectable` the smallest that would have been found, both as a share
    of the labels' spread. `affected` is the share of samples that break it under `relabel`.
    """

    factor: str
    law: Answer | Literal["not tested"]
    reason: str
    p: float | None = None
    effect: float | None = None
    detectable: float | None = None
    affected: float | None = None


@dataclass(frozen=True)
class PoseResult:
    """The distribution of the data's poses under one factor.

    `uniform_p` tests the poses against uniform ones, and `link_p` against the shapes. `variation`
    is the least share of its variance under uniform poses that any simple feature keeps.
    """

    factor: str
    posed: bool
    overlap: Overlap
    uniform_p: float
    link_p: float
    variation: float


@dataclass(frozen=True)
class Floor:
    """The least error of any equivariant model under uniform poses, with its 95% interval."""

    value: float
    low: float
    high: float
    measure: Literal["mean squared error", "error rate"]


@dataclass(frozen=True)
class WorstSample:
    """A sample, counted from 0, with its defect or pose term as a share of the labels' spread."""

    sample: int
    size: float
    under: str


@dataclass(frozen=True)
class Confusion:
    """Under `element`, this `share` of the class `label` is classified as `looks_like`."""

    element: str
    label: str
    looks_like: str
    share: float


@dataclass(frozen=True)
class LawResults:
    """The outcome of the direct test, or of the tests on stored labels."""

    findings: tuple[FactorVerdict, ...]
    used: int
    assumptions: tuple[str, ...] = ()
    worst: tuple[WorstSample, ...] = ()
    floors: dict[str, Floor] = field(default_factory=dict)
    affected: float | None = None
    axis: tuple[float, ...] | None = None

    @property
    def law(self) -> Answer:
        answers = {finding.law for finding in self.findings} - {"not tested"}
        if "violated" in answers:
            return "violated"
        return "consistent" if answers == {"consistent"} else "undetermined"


@dataclass(frozen=True)
class DataReport(render.Reportable):
    """Three answers, kept apart: `posed`, `overlap` and `law`.

    `method` says whether the law was tested through `relabel` or on the stored labels, on `used` of
    the `samples`. Where the law is violated, `subgroup` is a smaller group that passed, if any did.
    """

    law: Answer
    posed: bool
    overlap: Overlap
    group: str
    method: Literal["relabel", "stored labels"]
    samples: int
    used: int
    level: float
    seed: int
    findings: tuple[FactorVerdict, ...]
    poses: tuple[PoseResult, ...]
    affected: float | None
    floors: dict[str, Floor]
    subgroup: str | None
    worst: tuple[WorstSample, ...]
    confusions: tuple[Confusion, ...]
    assumptions: tuple[str, ...]

    @property
    def status(self) -> int:
        """The exit status: 0 consistent, 1 violated, 3 undetermined."""
        return _STATUS[self.law]

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT_VERSION, **asdict(self)}

    def document(self, *, pictures: bool) -> render.Document:
        return document(self)
