"""A rollout report as a document: one section for each claim."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from equipact.render import Block, Bullets, Document, Facts, Heading, Picture, Table, plots

if TYPE_CHECKING:
    from equipact.dynamics.report import RolloutReport


def document(report: RolloutReport, *, pictures: bool) -> Document:
    systems = f"{report.systems:,} system{'s' * (report.systems != 1)}"
    run = f"{systems}, {report.steps:,} steps, to {_time(report, report.steps * report.dt)}"
    blocks: list[Block] = [Facts([("run", run), ("integrator", report.integrator)])]
    if report.equivariance:
        blocks += [
            Heading("1. Equivariance: relative error of one step"),
            Facts([(kind, _number(error)) for kind, error in report.equivariance.items()]),
        ]
    else:
        blocks.append(Heading("1. Equivariance: not measured"))
    if report.one_step:
        blocks += [
            Heading("2. Accuracy of one step"),
            Facts([(name, _number(error)) for name, error in report.one_step.items()]),
        ]
    else:
        blocks.append(Heading("2. Accuracy of one step: not measured"))
    blocks += _conservation(report)
    blocks += [Heading("4. Stability"), Facts(_stability(report))]
    if pictures and len(report.times) > 1:
        blocks.append(_curves(report))
    blocks.append(Bullets([*report.notes, "None of these four claims implies another."]))
    return Document("Rollout", blocks)


def _conservation(report: RolloutReport) -> list[Block]:
    if not report.drift:
        return [Heading("3. Conservation: not measured, since the run failed at once")]
    rows = [
        (name, _number(drift.final), _number(drift.worst), _number(drift.rate), drift.unit)
        for name, drift in report.drift.items()
    ]
    header = ("", "at the end", "largest", f"per {report.time_unit or 'unit time'}", "")
    over = ", median over systems" * (report.systems > 1)
    return [Heading(f"3. Conservation: change from the start{over}"), Table(header, rows)]


def _stability(report: RolloutReport) -> list[tuple[str, str]]:
    blow_up = report.blow_up
    if blow_up.time is None:
        facts = [("blow-up", "none"), ("watched for", "; ".join(blow_up.criteria))]
    else:
        share = f", in {blow_up.share:.0%} of systems" * (report.systems > 1)
        facts = [
            ("blow-up", f"first at {_time(report, blow_up.time)}{share}"),
            ("because", "; ".join(blow_up.reasons)),
        ]
    if report.final_error is not None:
        error = f"{_number(report.final_error)} {report.curves['position error'].unit}".strip()
        facts.append(("position error", f"{error} at {_time(report, report.times[-1])}"))
    return facts


def _curves(report: RolloutReport) -> Picture:
    rows = -(-len(report.curves) // 2)
    drawn = plots.figure(7.5, 2.3 * rows)
    for place, (name, curve) in enumerate(report.curves.items(), start=1):
        axes = drawn.add_subplot(rows, 2, place)
        axes.fill_between(report.times, curve.low, curve.high, alpha=0.25, linewidth=0)
        axes.plot(report.times, curve.median, linewidth=1)
        axes.set_title(name if name == "position error" else f"change of {name}", fontsize=10)
        axes.set_xlabel(f"time ({report.time_unit})" if report.time_unit else "time")
        axes.set_ylabel(curve.unit)
    band = " Median, and 10th to 90th percentile of the surviving systems." * (report.systems > 1)
    return plots.picture(drawn, f"The run over time.{band}")


def _time(report: RolloutReport, time: float) -> str:
    return f"{time:.4g} {report.time_unit}" if report.time_unit else f"time {time:.4g}"


def _number(value: float) -> str:
    return f"{value:.3g}" if math.isfinite(value) else "undefined"
