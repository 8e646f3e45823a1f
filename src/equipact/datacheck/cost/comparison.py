"""The cost of a symmetry: paired comparisons, a recommendation, and their document."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from equipact import render
from equipact.datacheck.cost.sweep import SweepPoint
from equipact.datacheck.report.results import FORMAT_VERSION, DataReport
from equipact.render import plots
from equipact.utils.intervals import Interval

Recommendation: TypeAlias = Literal["enforce", "use subgroup", "relax", "leave free"]

_NEGLIGIBLE = 0.05  # A difference below this share of the error decides nothing.
# With few seeds an interval is wide, so a loss of this share under every seed is evidence too.
_LARGE_LOSS = 0.2


@dataclass(frozen=True)
class Variant:
    """Held-out errors by seed, and how they differ from the free model's under the same seed."""

    errors: tuple[float, ...]
    error: Interval
    against_free: Interval


@dataclass(frozen=True)
class CostReport(render.Reportable):
    """`variants` are free, augmented, symmetrised, relaxed and perhaps subgroup.

    `curve` mixes the trained free model with its average, and `check` is the data check.
    """

    recommendation: Recommendation
    reason: str
    subgroup: str | None
    measure: str
    variants: dict[str, Variant]
    curve: tuple[SweepPoint, ...]
    learnt_weight: Interval
    notes: tuple[str, ...]
    check: DataReport

    def to_dict(self) -> dict[str, Any]:
        """The data check's keys, and the rest under `cost`."""
        cost = {key: value for key, value in asdict(self).items() if key != "check"}
        return {**self.check.to_dict(), "format": FORMAT_VERSION, "cost": cost}

    def document(self, *, pictures: bool) -> render.Document:
        checked = self.check.document(pictures=pictures)
        rows = [
            (name, variant.error, "" if name == "free" else variant.against_free)
            for name, variant in self.variants.items()
        ]
        advice = (
            f"use {self.subgroup}" if self.recommendation == "use subgroup" else self.recommendation
        )
        points = [(f"{p.mix:g}", f"{p.error:.3g}", f"{p.defect:.2g}") for p in self.curve]
        blocks: list[render.Block] = [
            render.Heading(f"The cost of the symmetry: held-out {self.measure}"),
            render.Table(("variant", "error (95% interval)", "minus the free model's"), rows),
            render.Heading("The trained free model h, mixed as (1 - L) h + L average(h)"),
            render.Table(("L", "error", "mean squared defect"), points),
            *([curve_picture(self.curve, self.measure)] if pictures else []),
            render.Bullets(self.notes),
            render.Heading(f"Recommendation: {advice}"),
            render.Paragraph(self.reason),
        ]
        return render.Document(checked.title, [*checked.blocks, *blocks], checked.verdict)


def curve_picture(curve: Sequence[SweepPoint], measure: str) -> render.Picture:
    drawn = plots.figure(7, 2.8)
    for place, (name, title) in enumerate(
        (("error", "error"), ("defect", "mean squared defect")), 1
    ):
        axes = drawn.add_subplot(1, 2, place)
        axes.plot([point.mix for point in curve], [getattr(point, name) for point in curve], "o-")
        axes.set(xlabel="L, the weight of the average", title=title)
    return plots.picture(drawn, f"Held-out {measure}, and the defect, as the average is mixed in.")


def summarise(
    check: DataReport,
    errors: Mapping[str, Sequence[float]],
    sweeps: Sequence[Sequence[SweepPoint]],
    weights: Sequence[float],
    measure: str,
    setting: str,
) -> CostReport:
    variants = {
        name: Variant(tuple(own), Interval.of(own), Interval.of(np.subtract(own, errors["free"])))
        for name, own in errors.items()
    }
    curve = tuple(
        SweepPoint(*np.mean([(p.mix, p.error, p.defect) for p in points], 0).tolist())
        for points in zip(*sweeps, strict=True)
    )
    notes = [
        f"{setting} The best choice can change with more data or training.",
        f"Intervals are optimistic, since the {len(weights)} seeds resplit the same data.",
        f"The relaxed model learnt a weight of {np.mean(weights):.2g} for its free path.",
        "Averaged models do several times the work in a step. Permutations are left to the model.",
    ]
    if check.posed:
        notes.append(
            "Held-out samples are posed like the rest. A free model that wins on them does not "
            "show a broken law, and may fail in other poses."
        )
    recommendation, reason = recommend(check, errors)
    subgroup = check.subgroup if "subgroup" in errors else None
    learnt = Interval.of(weights)
    return CostReport(
        recommendation, reason, subgroup, measure, variants, curve, learnt, tuple(notes), check
    )


def recommend(
    check: DataReport, errors: Mapping[str, Sequence[float]]
) -> tuple[Recommendation, str]:
    """Choose the most symmetric variant that no other clearly beats."""

    def loses(name: str, rival: str) -> bool:
        gap = np.subtract(errors[name], errors[rival])
        is_clear = Interval.of(gap).low > 0 or bool(
            (gap > _LARGE_LOSS * np.array(errors[rival])).all()
        )
        return is_clear and bool(gap.mean() > _NEGLIGIBLE * np.mean(errors[rival]))

    if "subgroup" in errors and not any(loses("subgroup", r) for r in ("free", "symmetrised")):
        return "use subgroup", (
            f"The data break {check.group} but keep {check.subgroup}, and enforcing that lost "
            "nothing against the free or the fully symmetrised model."
        )
    if not any(loses("symmetrised", rival) for rival in errors):
        caveat = " The law is violated, so with more data or training its bias will show."
        return "enforce", (
            "No variant clearly beat the symmetrised model." + caveat * (check.law == "violated")
        )
    if check.law == "consistent" and not check.posed:
        return "enforce", (
            "Averaging did not suit this model, but no violation was found and the poses are "
            "uniform. Try a network that is equivariant by design, or augmentation."
        )
    if not loses("relaxed", "free"):
        return "relax", (
            "The symmetrised model lost to another variant, and the relaxed one did not lose to "
            "the free one. Use eq.Relaxed, with a cap if you need a bound."
        )
    return "leave free", "The free model beat the relaxed one, and strict symmetry cost accuracy."
