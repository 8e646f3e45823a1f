"""A measurement as tables, a plot and a closing sentence."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from equipact.groups import Factor
from equipact.measurement.estimates import BINS_PER_DECADE, Bounds
from equipact.render import Block, Bullets, Document, Facts, Heading, Paragraph, Table, plots

if TYPE_CHECKING:
    from equipact.measurement.report import Measurement, OutputError, Share
    from equipact.render import Picture

_NEGLIGIBLE = 1e-5  # Of an output's spread: a hundred float32 roundings.
_NAMED_SHARE = 0.1  # The sentence names the factors that cause this share of the variance.
_TINY_SHARE = 1e-6  # Smaller ones would print with an exponent.
_WORST_IN_TEXT = 3
_MAX_PLOTS = 6
_MAX_BARS = 30


def document(report: Measurement, *, pictures: bool) -> Document:
    measured = {key: out for key, out in report.outputs.items() if out.examples}
    rows = [_rows(out) for out in measured.values()]
    names = _merged(rows)
    header = [f"{key} ({out.unit})" if out.unit else key for key, out in measured.items()]
    blocks: list[Block] = [
        Table(["RMSE (95% interval)", *header], [[n, *(r.get(n, "") for r in rows)] for n in names])
    ] * bool(measured)
    for key, out in measured.items():
        blocks += _classes(key, out, report.poses)
    if pictures and any(out.worst for out in measured.values()):
        blocks.append(_distribution({key: out for key, out in measured.items() if out.worst}))
    if report.used > 1:
        blocks += _worst(measured, None if pictures else _WORST_IN_TEXT)
    sizes = {name: part.size for out in measured.values() for name, part in out.apart.items()}
    notes = [f"Reported apart, against the pose as given: {n} {size}." for n, size in sizes.items()]
    blocks.append(Bullets([*notes, *report.notes]))
    if report.tolerances:
        blocks += [Heading("Tolerance"), Facts(list(report.tolerances.items()))]
    of = f" of {report.examples:,}" if (report.examples or 0) > report.used else ""
    title = (
        f"Symmetry error of {report.model} under {report.group}: {report.used:,}{of} "
        f"example{'s' * (report.used != 1 or bool(of))}, {report.calls:,} model calls"
    )
    return Document(title, [*blocks, Paragraph(sentence(report))])


def sentence(report: Measurement) -> str:
    """Speak of the output that the symmetry error matters most to."""
    measured = {key: out for key, out in report.outputs.items() if out.symmetry_rmse is not None}
    if not measured:
        return "Nothing could be measured."
    inexact = {k: out for k, out in measured.items() if not _is_negligible(out.symmetry_rmse, out)}
    parts = []
    if inexact:
        parts.append(_about(*max(inexact.items(), key=lambda pair: _importance(pair[1]))))
    for name in dict.fromkeys(name for out in measured.values() for name in out.apart):
        moved = (pair for pair in measured.items() if name in pair[1].apart)
        key, out = max(moved, key=lambda p: _relative(p[1].apart[name].rmse, p[1]))
        if not _is_negligible(error := out.apart[name].rmse, out):
            parts.append(f"{_capital(name)} changes {key} by {_amount(error, out)}.")
    text = " ".join(parts) or (
        f"The symmetry error is negligible: at most {_NEGLIGIBLE:g} of each output's spread."
    )
    return text + " Some examples were left out." * any(o.skipped for o in report.outputs.values())


def _importance(out: OutputError) -> tuple[bool, float, float]:
    return out.classes is not None, out.share or 0.0, _relative(out.symmetry_rmse, out)


def _about(key: str, out: OutputError) -> str:
    least = _NAMED_SHARE * (out.symmetry_rmse or 0.0) ** 2
    named = [_word(name) for name, part in out.factors.items() if part.rmse**2 >= least]
    *others, last = named or ["the pose"]
    cause, s = _capital(f"{', '.join(others)} and {last}" if others else last), "s" * (not others)
    if (classes := out.classes) is not None:
        text = f"{cause} change{s} {_percent(classes.changed.value)} of the predictions"
        if classes.given_accuracy is None or classes.worst_accuracy is None:
            return f"{text}."
        given, worst = (
            _percent(classes.given_accuracy.value),
            _percent(classes.worst_accuracy.value),
        )
        return f"{text}. Accuracy is {given} as given, and {worst} in the worst pose."
    if out.share is not None:
        noun = {"forces": "force ", "output": ""}.get(key, f"{key} ")
        return f"{cause} account{s} for {_percent(out.share, 2)} of the squared {noun}error."
    name = "the output" if key == "output" else key
    return f"{cause} change{s} {name} by {_amount(out.symmetry_rmse or 0.0, out)}."


def _rows(out: OutputError) -> dict[str, str]:
    def error(value: float, bounds: Bounds) -> str:
        return _number(value, None if _is_negligible(bounds and bounds[1], out) else bounds)

    rows = {}
    if out.symmetry_rmse is not None and out.factors:
        rows["symmetry error"] = error(out.symmetry_rmse, out.symmetry_interval)
    for name, part in out.factors.items():
        rows[f"- {_word(name)}"] = error(part.rmse, part.interval)
        if name == str(Factor("rotation")) and not _is_negligible(part.rmse, out):
            clear = {n: p for n, p in out.orders.items() if p.interval and p.interval[0]}
            rows |= {f"- rotation, order {n}": error(p.rmse, p.interval) for n, p in clear.items()}
    rows |= {name: error(part.rmse, part.interval) for name, part in out.apart.items()}
    rows["spread of the output"] = _number(out.spread, None)
    if out.given_rmse is not None:
        rows["label error, as given"] = _number(out.given_rmse, out.given_interval)
    if out.label_rmse is not None and out.factors:
        rows["label error, in random poses"] = _number(out.label_rmse, out.label_interval)
    if out.share is not None and out.averaged_rmse is not None and out.factors:
        rows["label error, averaged over poses"] = _number(out.averaged_rmse, out.averaged_interval)
        rows["symmetry's share of its square"] = _share(out.share, out.share_interval)
    return rows


def _merged(columns: list[dict[str, str]]) -> list[str]:
    """The names of all columns' rows, in an order that keeps each column's own."""
    names: list[str] = []
    for column in columns:
        place = 0
        for name in column:
            if name not in names:
                names.insert(place, name)
            place = names.index(name) + 1
    return names


def _classes(key: str, out: OutputError, poses: int) -> Iterator[Block]:
    if (classes := out.classes) is None:
        return
    shares: dict[str, Share | None] = {
        f"changed in any of {poses:,} poses": classes.changed,
        "accuracy, as given": classes.given_accuracy,
        "accuracy, in random poses": classes.accuracy,
        "accuracy, in the worst of those poses": classes.worst_accuracy,
        "accuracy, with scores averaged over them": classes.averaged_accuracy,
    }
    rows = [(name, _share(share.value, share.interval)) for name, share in shares.items() if share]
    yield Table(("predictions", key), rows)


def _worst(outputs: dict[str, OutputError], shown: int | None) -> list[Block]:
    """The file or folder that all names start with is given once."""
    worst = {
        key: out.worst[:shown]
        for key, out in outputs.items()
        if out.worst and not _is_negligible(out.symmetry_rmse, out)
    }
    names = [example.name for examples in worst.values() for example in examples]
    shared = takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    place = re.match(r"(.+)(?:[,:] |[/\\])", "".join(letters[0] for letters in shared))
    start, heading = (place.end(), f", in {place[1]}") if place else (0, "")
    rows = [
        (key, "; ".join(f"{w.name[start:]} ({w.symmetry_rmse:.2g})" for w in examples))
        for key, examples in worst.items()
    ]
    return [Heading(f"Largest symmetry errors{heading}"), Facts(rows)] if rows else []


def _distribution(outputs: dict[str, OutputError]) -> Picture:
    shown = list(outputs.items())[:_MAX_PLOTS]
    columns = min(2, len(shown))
    rows = -(-len(shown) // columns)
    drawn = plots.figure(7.5, 2.8 * rows)
    for place, (key, out) in enumerate(shown, 1):
        axes = drawn.add_subplot(rows, columns, place)
        edges, counts = np.array([pair for pair in out.histogram if pair[0]]).T
        # Whole bins of the histogram make each bar, so that no bar holds more of them than another.
        steps = np.round(BINS_PER_DECADE * np.log10(edges))
        width = (steps[-1] - steps[0]) // _MAX_BARS + 1
        bars = np.bincount(((steps - steps[0]) // width).astype(int), counts)
        limits = 10 ** ((steps[0] + width * np.arange(len(bars) + 1)) / BINS_PER_DECADE)
        axes.stairs(bars, limits, fill=True)
        axes.axvline(out.symmetry_rmse or 0.0, color="black", linestyle="--", linewidth=1)
        zeros = dict(out.histogram).get(0.0, 0)
        axes.set_title(plots.plain(key) + f" ({zeros:,} more are exact)" * bool(zeros), fontsize=10)
        label = plots.plain(f"symmetry RMSE ({out.unit})" if out.unit else "symmetry RMSE")
        axes.set(xscale="log", xlabel=label, ylabel="examples")
        axes.set_xlim(limits[0] / 4, limits[-1] * 4)
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    caption = "Each example's symmetry error. The dashed line is their root mean square."
    return plots.picture(drawn, caption)


def _is_negligible(error: float | None, out: OutputError) -> bool:
    return _relative(error, out) <= _NEGLIGIBLE


def _relative(error: float | None, out: OutputError) -> float:
    return error / out.spread if error and out.spread else np.inf if error else 0.0


def _amount(error: float, out: OutputError) -> str:
    share = f", {_percent(error / out.spread, 2)} of the spread" if out.spread else ""
    return f"{error:.2g} {out.unit}".strip() + f" (RMS){share}"


def _word(label: str) -> str:
    return "reflection" if label == str(Factor("mirror")) else label


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


def _number(value: float, bounds: Bounds) -> str:
    text, *ends = (f"{x:,.0f}" if 100 <= x < 1e6 else f"{x:.3g}" for x in (value, *(bounds or ())))
    return f"{text} ({' to '.join(ends)})" if set(ends) - {text} else text


def _share(value: float, bounds: Bounds) -> str:
    if bounds is None or bounds[1] < _TINY_SHARE:
        return _percent(value)
    return f"{_percent(value)} ({_percent(bounds[0])} to {_percent(bounds[1])})"


def _percent(share: float, digits: int = 3) -> str:
    if share < _TINY_SHARE:
        return f"less than {_TINY_SHARE:.4%}" if share else "0%"
    rounded = float(f"{100 * share:.{digits if share >= 0.1 else 2}g}")
    return f"{rounded:g}%"
