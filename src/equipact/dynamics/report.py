"""What a rollout found, with each claim kept apart."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from equipact import render
from equipact.dynamics.document import document
from equipact.dynamics.integrators import Array
from equipact.dynamics.trajectory import Trajectory

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Drift:
    """How far a conserved quantity moved from its first value: medians over the systems.

    `final` is at the last good record, `worst` is the largest on the way, and `rate` is the slope
    of a straight line, per unit of time. Energy keeps its sign in `final` and `rate`.
    """

    final: float
    worst: float
    rate: float
    unit: str


@dataclass(frozen=True)
class BlowUp:
    """The `share` of systems that failed, the `time` of the first failure, and why."""

    share: float
    time: float | None
    median_time: float | None
    reasons: tuple[str, ...]
    criteria: tuple[str, ...]


@dataclass(frozen=True)
class Curve:
    """A quantity over time: its 10th, 50th and 90th percentiles over the surviving systems."""

    unit: str
    low: tuple[float, ...]
    median: tuple[float, ...]
    high: tuple[float, ...]


@dataclass(frozen=True)
class RolloutReport(render.Reportable):
    """Four claims, none of which implies another.

    `equivariance` is the largest `|f(g·x) - g·f(x)| / |g·f(x)|` under each kind of element, where
    f is the forces or one step's change. It is empty where those are only rounding.
    `one_step` is the error of one step against the
    truth, and is empty when none was given. `drift` has one entry for each conserved quantity.
    `blow_up` and `final_error` describe the long run.
    """

    integrator: str
    steps: int
    dt: float
    systems: int
    time_unit: str
    equivariance: dict[str, float]
    one_step: dict[str, float]
    drift: dict[str, Drift]
    blow_up: BlowUp
    final_error: float | None
    notes: tuple[str, ...]
    times: tuple[float, ...] = field(repr=False)
    curves: dict[str, Curve] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {"format": FORMAT_VERSION, **asdict(self)}

    def document(self, *, pictures: bool) -> render.Document:
        return document(self, pictures=pictures)


def summarise(
    trajectory: Trajectory,
    *,
    criteria: tuple[str, ...],
    units: dict[str, str],
    dt: float,
    **stated: Any,
) -> RolloutReport:
    """Reduce a trajectory to a report. `stated` are the fields that it passes on unchanged."""
    times = trajectory.steps * dt
    series = dict(trajectory.changes)
    if trajectory.error is not None:
        series["position error"] = trajectory.error
    curves = {name: _curve(values, units.get(name, "")) for name, values in series.items()}
    failure_times = np.sort(trajectory.failed_at) * dt
    first, middle = failure_times[0], failure_times[(len(failure_times) - 1) // 2]
    moved = len(times) > 1
    return RolloutReport(
        dt=dt,
        systems=len(failure_times),
        time_unit=units.get("time", ""),
        drift={
            name: _drift(times, values, units.get(name, ""))
            for name, values in trajectory.changes.items()
            if moved
        },
        blow_up=BlowUp(
            share=float(np.isfinite(failure_times).mean()),
            time=float(first) if np.isfinite(first) else None,
            median_time=float(middle) if np.isfinite(middle) else None,
            reasons=trajectory.reasons,
            criteria=("the state is not finite", *criteria),
        ),
        final_error=(
            curves["position error"].median[-1] if moved and trajectory.error is not None else None
        ),
        times=tuple(times.tolist()),
        curves=curves,
        **stated,
    )


def _curve(values: Array, unit: str) -> Curve:
    low, median, high = np.nanquantile(values, [0.1, 0.5, 0.9], axis=1).tolist()
    return Curve(unit, tuple(low), tuple(median), tuple(high))


def _drift(times: Array, changes: Array, unit: str) -> Drift:
    rows = []
    for change in changes.T:
        good = change[np.isfinite(change)]
        if len(good) > 1:
            rows.append((good[-1], np.abs(good).max(), np.polyfit(times[: len(good)], good, 1)[0]))
    final, worst, rate = np.median(rows or [(np.nan,) * 3], axis=0).tolist()
    return Drift(final, worst, rate, unit)
