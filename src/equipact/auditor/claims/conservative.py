"""Forces are minus the energy's gradient: its change along a short path is the work done."""

from collections.abc import Iterator

import numpy as np
import torch

from equipact.auditor.claims.potential import (
    UNUSABLE,
    NotApplicable,
    PotentialUnderTest,
    Undecidable,
    is_force,
)
from equipact.auditor.report.records import Claim
from equipact.auditor.verdicts.findings import MAX_FLOOR
from equipact.contracts.claims import CLAIMS
from equipact.laws.arrays import (
    norm,
)

(GRADIENT,) = CLAIMS["conservative"]
_REMEDY = "Dynamics will not conserve energy. Take the forces from autograd."
_STEPS = (1e-1, 1e-2, 1e-3, 1e-4)  # in atomic spacings: truncation spoils long ones, rounding short
_FLOAT64_SLACK = 1e-9  # what a quotient of differences keeps of float64's digits
_SHRINKS = 3  # a mismatch that falls by this factor with the step came from a jump on the path


def check(potential: PotentialUnderTest) -> Iterator[Claim | NotApplicable]:
    baseline = potential.baseline
    if not any(map(is_force, baseline.base.values())):
        yield NotApplicable(f"Whether {GRADIENT}: the model returns no forces.")
        return
    energy, forces = potential.output("energy"), potential.output("forces")
    if energy is None or forces is None:
        raise Undecidable("Return a scalar energy, and forces of the positions' shape.")
    size = norm(baseline.base[forces].value)
    if not (baseline.is_finite(energy) and size > 0) or baseline.random:
        raise Undecidable(UNUSABLE)
    results = list(_work_mismatches(potential, energy, forces))
    if not np.isfinite(results).all():
        raise Undecidable(UNUSABLE)
    floor, defect = max(results, key=lambda result: result[1] - result[0])
    if defect > floor:
        yield potential.failure(GRADIENT, forces, defect, defect * size, _REMEDY)
    elif floor > MAX_FLOOR:
        yield Claim(GRADIENT, "inconclusive", defect, "The energy is too coarsely rounded.")
    else:
        yield Claim(GRADIENT, "holds", max(defect for _, defect in results))


def _work_mismatches(
    potential: PotentialUnderTest, energy: str, forces: str
) -> Iterator[tuple[float, float]]:
    """(floor, relative mismatch) along the force and two random directions, by Simpson's rule."""
    baseline, rounding = potential.baseline, potential.rounding
    force = baseline.base[forces].value
    noise = baseline.last_bits(energy) + rounding.noise(energy) / 4
    slack = rounding.noise(forces) / norm(force) + _FLOAT64_SLACK
    random = torch.from_numpy(baseline.rng("work").standard_normal((2, *force.shape)))
    for direction in (force, *random):
        unit = direction / norm(direction)
        paths = []
        for share in _STEPS:
            step = share * potential.inputs.spacing
            behind, ahead = (potential.displaced(sign * step * unit) for sign in (-1, 1))
            ends = float(((behind[forces].value + ahead[forces].value) * unit).sum())
            middle = float((force * unit).sum())
            rise = float((ahead[energy].value - behind[energy].value).sum())
            scale = 2 * step * norm(force)
            floor = (noise + step * abs(ends - 2 * middle)) / scale + slack
            paths.append((floor, abs(rise + step * (ends + 4 * middle) / 3) / scale))
        best, second = sorted(paths)[:2]
        yield second if best[1] > best[0] and second[1] < best[1] / _SHRINKS else best
