"""The pictures in a report's page."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from equipact.auditor.report.records import Scan, short_name, unpack_array
from equipact.groups import Factor
from equipact.groups.element import Array
from equipact.render import Picture
from equipact.render.plots import figure, picture, plain

if TYPE_CHECKING:
    from equipact.auditor.report.report import Report

_EXPECTED, _FOUND, _QUIET = "#1f6fb2", "#d1342f", "#6b7580"
_SMALLEST = 1e-17  # where an exact zero is drawn on a log axis
_VISIBLE = 0.05  # arrows that differ by less of their length have the difference enlarged
_NAMED_CURVES = 10  # as many as there are colours
_LINEAR_RANGE = 30.0  # eV or eV/Å; a curve that leaves it gets an axis that turns logarithmic


def defect_by_angle(report: Report) -> Picture | None:
    tried = [a for a in report.sweep or report.attempts if a.angle and a.defect is not None]
    if not tried:
        return None
    drawn = figure(5.6, 3)
    axes = drawn.subplots()
    angles, defects = np.array(sorted((a.angle, a.defect) for a in tried)).T
    colour = _EXPECTED if report.verdict == "holds" else _FOUND
    style = "o-" if report.sweep else "o"
    axes.semilogy(angles, defects.clip(_SMALLEST), style, color=colour, markersize=4)
    for label, off_grid in (("rounding", False), ("interpolation", True)):
        factor = str(Factor("rotation", off_grid=off_grid))
        floors = [r.floor for r in report.results if r.factor == factor and r.floor]
        if floors:
            dashes = "--" if label == "rounding" else ":"
            axes.axhline(max(floors), color=_QUIET, linestyle=dashes, label=f"{label} floor")
    end = 360 if angles.max().round() > 180 else 180
    axes.set(xlabel="angle (degrees)", ylabel="defect", xticks=range(0, end + 1, 45))
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize="small")
    about = " about the witness's axis" if report.sweep else ""
    return picture(drawn, f"The worst output's relative error for each rotation{about}.")


def defect_by_layer(report: Report) -> Picture | None:
    if len(report.layers) < 2:
        return None
    drawn = figure(5.6, 3)
    axes: Any = drawn.subplots()
    values = np.clip([layer.mismatch for layer in report.layers], _SMALLEST, None)
    axes.semilogy(values, "o-", color=_EXPECTED, markersize=3, linewidth=0.8)
    for place, layer in enumerate(report.layers):
        if layer.is_suspect:
            label = plain(f"{layer.op} in {layer.module}" if layer.module else layer.op)[:60]
            axes.plot(place, values[place], "o", color=_FOUND, markersize=8, label=label)
            axes.legend(fontsize="small")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set(xlabel="hidden tensors, in order of computing", ylabel="change of fingerprint")
    return picture(
        drawn,
        "How much each hidden tensor differs between the two poses, in ways that a sound one "
        "cannot. A spike that falls again is code that takes components apart and rejoins them.",
    )


def witness(report: Report) -> Picture | None:
    if report.sketch is None or report.witness is None:
        return None
    arrays = {key: unpack_array(text) for key, text in report.sketch.arrays.items()}
    expected, difference = arrays["expected"], arrays["difference"]
    caption = f"After a {report.witness.description}: {short_name(report.witness.output)}."
    if report.sketch.kind == "image":
        dense = expected.ndim == 2
        drawn = figure(5.6, 4.4)
        panels = drawn.subplot_mosaic("aaabbb;ccddee" if dense else "ab;cc")
        _image(panels["a"], arrays["input"], "input x")
        _image(panels["b"], arrays["moved"], "g·x")
        if dense:
            _image(panels["c"], expected, "expected g·f(x)")
            _image(panels["d"], expected + difference, "found f(g·x)")
            reach = np.abs(difference).max() or 1.0
            shown = panels["e"].imshow(difference, cmap="RdBu_r", vmin=-reach, vmax=reach)
            panels["e"].set(title="difference", xticks=[], yticks=[])
            drawn.colorbar(shown, ax=panels["e"], shrink=0.7)
            caption += " The channel with the largest error is shown."
        else:
            _values(panels["c"], expected, difference)
    elif report.sketch.kind == "points" and expected.ndim == 2:
        drawn = figure(5.6, 4.2)
        caption += _arrows(drawn.subplots(), arrays["points"], expected, difference)
    else:
        drawn = figure(5.6, 3)
        _values(drawn.subplots(), expected, difference)
    return picture(drawn, caption)


def scan(scan: Scan) -> Picture:
    forces = scan.curves[0].forces is not None
    drawn = figure(7.6 if forces else 6.4, 3.2)
    panels: Any = drawn.subplots(1, 1 + forces, squeeze=False)[0]
    for axes, label in zip(panels, ("energy (eV)", "largest force (eV/Å)"), strict=False):
        largest = 0.0
        for place, curve in enumerate(scan.curves):
            values = curve.energies if axes is panels[0] else curve.forces or []
            style = {"label": plain(curve.label)} if place < _NAMED_CURVES else {"color": "0.8"}
            axes.plot(curve.places, values, ".-", markersize=4, linewidth=1, **style)
            largest = max(largest, np.abs(values).max(initial=0))
        if largest > _LINEAR_RANGE:
            axes.set_yscale("symlog", linthresh=1, linscale=max(1, np.log10(largest) / 3))
            axes.yaxis.get_major_locator().set_params(numticks=8)
        for mark in scan.marks:
            axes.axvline(mark, color=_FOUND, linestyle="--", linewidth=1)
        axes.set(xlabel=scan.axis, ylabel=label)
    if scan.curves[0].label:
        drawn.legend(loc="outside right upper", fontsize="small")
    failure = " Dashed lines mark where the claim fails." if scan.marks else ""
    return picture(drawn, f"{scan.title}. Energies are measured from the right end.{failure}")


def _image(axes: Any, pixels: Array, title: str) -> None:
    axes.imshow((pixels - pixels.min()) / (np.ptp(pixels) or 1.0), cmap="gray")
    axes.set(title=title, xticks=[], yticks=[])


def _values(axes: Any, expected: Array, difference: Array) -> None:
    size = 6 if len(expected) < 40 else 3
    axes.plot(expected, "o", color=_EXPECTED, markersize=size, label="expected g·f(x)")
    axes.plot(expected + difference, "x", color=_FOUND, markersize=size, label="found f(g·x)")
    axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    axes.set(xlabel="entry of the output", ylabel="value")
    axes.legend(fontsize="small")


def _arrows(axes: Any, points: Array, expected: Array, difference: Array) -> str:
    """Draw the two coordinates that hold most of the error, and say how they were scaled."""
    plane = np.sort(np.argsort(-np.abs(difference).sum(0), kind="stable")[:2])
    points, expected, difference = (array[:, plane] for array in (points, expected, difference))
    longest, error = np.abs(expected).max() or 1.0, np.abs(difference).max()
    gain = 10 ** np.floor(np.log10(0.5 * longest / error)) if 0 < error < _VISIBLE * longest else 1
    found = expected + gain * difference
    scale = 0.3 * (np.ptp(points) or 1.0) / max(longest, np.abs(found).max())
    style = {"angles": "xy", "scale_units": "xy", "scale": 1 / scale, "width": 0.006}
    axes.quiver(*points.T, *expected.T, color=_EXPECTED, label="expected g·f(x)", **style)
    axes.quiver(*points.T, *found.T, color=_FOUND, label="found f(g·x)", alpha=0.8, **style)
    axes.plot(*points.T, "o", color="#1d2329", markersize=5)
    axes.update_datalim(np.concatenate([points + scale * expected, points + scale * found]))
    axes.autoscale_view()
    x, y = ("xyz"[i] if i < 3 else f"axis {i}" for i in plane)
    axes.set(xlabel=x, ylabel=y)
    axes.set_aspect("equal", adjustable="datalim")
    axes.legend(fontsize="small")
    return f" The arrows' difference is drawn {gain:g} times larger." if gain > 1 else ""
