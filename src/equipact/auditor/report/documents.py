"""A report as a summary for the terminal, a page, and a contract card."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from equipact.auditor.report.records import (
    NO_DISTINCTIONS,
    OTHER_INPUTS,
    Result,
    Suspect,
    short_name,
)
from equipact.contracts.claims import CLAIM_OF
from equipact.render import Block, Bullets, Code, Document, Facts, Heading, Paragraph, Table

if TYPE_CHECKING:
    from equipact.auditor.report.report import Report

_WIDE_TABLE = 3  # outputs; more go down the side, to fit a terminal
_LONG_GROUP = 60  # characters of matrices that a title can hold


def summary(report: Report) -> Document:
    """One screen: the table, the cause, and the suspect's line."""
    blocks = [_table(report), *_claims(report), Facts(_diagnosis(report))]
    if report.suspect:
        blocks += _source(report.suspect, context=1)
    if others := report.suspects[1:]:
        blocks.append(Facts([("also", _where(suspect)) for suspect in others[:3]]))
    if report.status == 0:
        untested = (line for line in report.untested if line not in (NO_DISTINCTIONS, OTHER_INPUTS))
        blocks.append(Facts([("not tested", line) for line in untested]))
    method = report.method
    made = "1 element" if method["elements"] == "1" else f"{method['elements']} elements"
    made += f", {method['model calls']} model calls"
    made += f", {method['mode']} mode" if "mode" in method else ""
    made += f", weights {method['weights']}" if "weights" in method else ""
    blocks += [Bullets(report.notes), Paragraph(f"Tested with {made}.")]
    return Document(_title(report), blocks, report.verdict)


def page(report: Report) -> Document:
    from equipact.auditor.report import figures  # matplotlib is slow to import

    blocks = [Facts(_diagnosis(report)), Heading("Results"), _table(report), *_claims(report)]
    blocks.append(Bullets(report.notes))
    for number, suspect in enumerate(report.suspects):
        where = Paragraph(_where(suspect))
        blocks += [Heading("Another suspect" if number else "Suspect"), where, *_source(suspect, 3)]
    for heading, draw in (
        ("Witness", figures.witness),
        ("Defect against angle", figures.defect_by_angle),
        ("Defect along the layers", figures.defect_by_layer),
    ):
        if picture := draw(report):
            blocks += [Heading(heading), picture]
    for claim in (claim for claim in report.claims if claim.scans):
        blocks += [Heading(f"Scans: {claim.name}"), *map(figures.scan, claim.scans)]
    return Document(_title(report), [*blocks, *_record(report, with_claims=False)], report.verdict)


def card(report: Report) -> Document:
    blocks: list[Block] = [Facts(_diagnosis(report)), Bullets(report.notes)]
    blocks += _record(report, with_claims=True)
    blocks += [
        Heading("Elements tried"),
        Table(
            ("factor", "element", "defect"),
            [(a.factor, a.element, _number(a.defect)) for a in report.attempts],
        ),
    ]
    return Document(f"Contract card: {_title(report)}", blocks, report.verdict)


def _record(report: Report, with_claims: bool) -> Iterator[Block]:
    yield Heading("Contract")
    yield Table(("value", "law"), list(report.laws.items()))
    differing = [c.name for c in report.claims if c.name not in CLAIM_OF and not c.witness]
    yield Facts(
        [
            ("must agree", f"f(g·x) and g·f(x), for every g in {report.group}"),
            ("must differ", "; ".join(differing) or "nothing is claimed"),
            ("preprocessing", report.preprocessing or "none stated"),
        ]
    )
    yield Heading("Measurements")
    rows = list(map(_measurement, report.results))
    header = [key for key in rows[0] if any(row[key] != "-" for row in rows)]
    yield Table(header, [[row[key] for key in header] for row in rows])
    if all(result.tolerance is None for result in report.results):
        yield Paragraph("No tolerance was given, so only rounding is accepted.")
    yield from _claims(report) if with_claims else ()
    yield Heading("Method")
    yield Facts(list(report.method.items()))
    yield Heading("Not tested")
    yield Bullets(report.untested)


def _measurement(result: Result) -> dict[str, str]:
    setting = "float64" if result.precision == "float64" else "own precision"
    return {
        "factor": result.factor,
        "output": short_name(result.output),
        "verdict": result.verdict,
        "defect": _number(result.defect),
        "largest error": _number(result.absolute),
        "floor": _number(result.floor),
        "tolerance": result.tolerance or "-",
        "measured in": setting + ("" if result.weights == "given" else ", perturbed"),
        "defect in own precision": _number(result.native_defect),
    }


def _title(report: Report) -> str:
    is_long = len(report.group) >= _LONG_GROUP and "generated" in report.group
    group = "the given matrices" if is_long else re.sub(r"(\.\d{4})\d+", r"\1", report.group)
    return f"{report.model} under {group}"


def _table(report: Report) -> Table:
    cells = {
        (r.factor, short_name(r.output)): f"{r.verdict} {_number(r.defect)}" for r in report.results
    }
    factors, outputs = (list(dict.fromkeys(names)) for names in zip(*cells, strict=True))
    if len(outputs) > _WIDE_TABLE:
        rows = [[o, *(cells.get((f, o), "") for f in factors)] for o in outputs]
        return Table(["", *factors], rows)
    return Table(["", *outputs], [[f, *(cells.get((f, o), "") for o in outputs)] for f in factors])


def _claims(report: Report) -> list[Block]:
    """The table, and what each claim found that the diagnosis does not tell."""
    rows = [
        (
            f"{claim.claim}: {claim.name}" if claim.claim else claim.name,
            f"{claim.verdict} {_number(claim.defect)}",
            f"{_number(claim.absolute)} {claim.unit}" if claim.unit else "",
        )
        for claim in report.claims
    ]
    columns = 3 if any(claim.unit for claim in report.claims) else 2
    table = Table(("separate claim", "", "error")[:columns], [row[:columns] for row in rows])
    told = (claim for claim in report.claims if claim.claim or claim.witness)
    details = [
        (c.claim or "energies", c.detail) for c in told if c.detail not in ("", report.remedy)
    ]
    return [table, Facts(details)] if details else [table] if rows else []


def _diagnosis(report: Report) -> list[tuple[str, str]]:
    facts = []
    if witness := report.witness:
        text = f"{witness.description}: a defect of {_number(witness.defect)}"
        text += f" in {short_name(witness.output)}" if witness.output != "outputs" else ""
        if witness.absolute is not None:
            text += f" (largest error {_number(witness.absolute)})"
        text += f", in example {witness.example}" if report.method["examples"] != "1" else ""
        if witness.variation or witness.nearby:
            varied = witness.variation and f"the example {witness.variation}"
            text += f", on {varied or 'an input near the example'}"
        facts.append(("witness", text + (", with perturbed weights" if witness.perturbed else "")))
    if report.subgroup:
        facts.append(("still holds", report.subgroup))
    if suspect := report.suspect:
        facts.append(("suspect", _where(suspect)))
        facts += [("called from", _short(suspect.caller))] if suspect.caller else []
    if report.cause:
        facts.append(("cause", f"{report.cause}. {report.reason}".strip()))
    if report.remedy:
        facts.append(("remedy", report.remedy))
    if report.verdict == "approximate":
        within = report.status == 0
        facts.append(("status", "within the tolerance" if within else "no tolerance was given"))
    return facts


def _source(suspect: Suspect, context: int) -> list[Block]:
    lines = suspect.source.splitlines()
    start = max(0, suspect.line - suspect.first_line - context)
    shown = textwrap.dedent(
        "\n".join(lines[start : suspect.line - suspect.first_line + context + 1])
    )
    return [Code(shown, suspect.first_line + start, suspect.line)] if shown else []


def _where(suspect: Suspect) -> str:
    module = f" in {suspect.module}" if suspect.module else ""
    line = f", {_short(suspect.file)}:{suspect.line}" if suspect.file else ""
    return f"{suspect.op}{module}{line}"


def _short(file: str) -> str:
    installed = file.rpartition(f"-packages{os.sep}")[2]
    return installed.removeprefix(f"{os.getcwd()}{os.sep}")  # noqa: PTH109


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2g}" if 0.01 <= value < 100 or value == 0 else f"{value:.1e}"
