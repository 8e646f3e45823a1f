"""A data check as a document: the three questions in plain words, then the evidence."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from equipact.render import Block, Bullets, Document, Facts, Heading, Paragraph, Table

if TYPE_CHECKING:
    from equipact.datacheck.report.results import DataReport, FactorVerdict

_OVERLAP = {
    "full": "full: any shape is as likely in any pose.",
    "partial": "partial: poses are uneven, but they vary, and no tie to the shape was found.",
    "tied": "tied: pose and shape are correlated, so the stored labels cannot separate them.",
    "none": "none: some part of the pose hardly varies, so the stored labels say nothing of it.",
    "unknown": "not tested.",
}
_MAX_CONFUSIONS = 6


def document(report: DataReport) -> Document:
    used = f"{report.used:,} of " * (report.used < report.samples)
    blocks: list[Block] = [
        Facts(
            [("pose", _pose(report)), ("overlap", _OVERLAP[report.overlap]), ("law", _law(report))]
        ),
        Table(
            ("factor", "law", "evidence"),
            [
                (finding.factor, finding.law, _evidence(finding, report.level))
                for finding in report.findings
            ],
        ),
    ]
    if report.law == "violated" and report.floors:
        floors = [
            (name, f"{floor.value:.2g} {floor.measure} ({floor.low:.2g} to {floor.high:.2g})")
            for name, floor in report.floors.items()
        ]
        blocks += [
            Heading("The least error of any equivariant model, in uniform poses"),
            Facts(floors),
        ]
    if report.worst:
        rows = [(w.sample, _share(w.size), w.under) for w in report.worst]
        blocks += [
            Heading("Worst samples, counted from 0"),
            Table(("sample", "share of the labels' spread", "under"), rows),
        ]
    blocks += _confusions(report)
    if report.poses:
        poses = [
            (p.factor, _p(p.uniform_p), _p(p.link_p), _share(p.variation)) for p in report.poses
        ]
        header = (
            "factor",
            "uniform?",
            "independent of the shape?",
            "least variation, against uniform",
        )
        blocks += [Heading("Poses"), Table(header, poses)]
    blocks += [Heading("Assumptions"), Bullets(report.assumptions)]
    title = f"the law under {report.group}, on {used}{report.samples:,} samples"
    return Document(title, blocks, report.law)


def _pose(report: DataReport) -> str:
    if not report.poses:
        return "not tested."
    if not report.posed:
        return "uniform: no preferred pose was found."
    factors = " and ".join(posing.factor for posing in report.poses if posing.posed)
    return f"posed, in {factors}. Most real data are, and that is no evidence against the law."


def _law(report: DataReport) -> str:
    named = [finding.factor for finding in report.findings if finding.law == report.law]
    if report.law == "consistent":
        return f"consistent: no sign that the labels break it under {', '.join(named)}."
    if report.law == "violated":
        text = f"violated under {', '.join(named)}"
        if report.affected is not None:
            text += f", in {_share(report.affected)} of the samples"
        return f"{text}. {report.subgroup} passes." if report.subgroup else f"{text}."
    if report.method == "relabel":
        return "undetermined: the table says why."
    return (
        "undetermined: these data neither show nor refute it. To settle it, label the same "
        "inputs in other poses (relabel), or measure what the symmetry costs."
    )


def _evidence(finding: FactorVerdict, level: float) -> str:
    parts = [finding.reason] * bool(finding.reason)
    if finding.law == "violated" and finding.affected is not None:
        parts.append(f"{_share(finding.affected)} of samples")
    if finding.law == "violated" and finding.effect is not None:
        parts.append(f"about {_share(finding.effect)} of the labels' spread")
    if finding.p is not None and finding.law == "undetermined" and finding.p <= level:
        parts.append(f"label and pose are correlated ({_p(finding.p)})")
    elif finding.p is not None:
        parts.append(_p(finding.p))
    if finding.law == "consistent" and finding.detectable is not None:
        parts.append(f"would find {_share(finding.detectable)} of the labels' spread")
    return "; ".join(parts)


def _confusions(report: DataReport) -> list[Block]:
    if not report.confusions:
        return []
    by_element: dict[str, list[str]] = {}
    for found in report.confusions:
        pair = f"{found.label} as {found.looks_like} ({_share(found.share)})"
        by_element.setdefault(found.element, []).append(pair)
    pairs = [(name, ", ".join(found[:_MAX_CONFUSIONS])) for name, found in by_element.items()]
    return [
        Heading("Classes that the group confuses"),
        Facts(pairs),
        Paragraph(
            "Once moved, that share of the first class lies as near to real samples of the second "
            "as those do to each other. An invariant model must tell them apart by finer detail."
        ),
    ]


def _share(value: float) -> str:
    if not math.isfinite(value):
        return "any"
    return f"{value:.0%}" if value >= 0.1 else f"{100 * value:.2g}%" if value > 1e-6 else "0%"


def _p(value: float) -> str:
    return f"p = {value:.2g}"
