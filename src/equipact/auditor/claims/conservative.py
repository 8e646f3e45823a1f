"""Forces are minus the energy's gradient: its change along a short path is the work done."""

from collections.abc import Iterator, Sequence

import numpy as np

from equipact.auditor.claims.derivatives import Derivative, DerivativeTest, integration_error
from equipact.auditor.claims.judging import conclude, is_beyond_tolerance
from equipact.auditor.claims.potential import (
    UNUSABLE,
    NotApplicable,
    Outcome,
    PotentialUnderTest,
    Undecidable,
    Values,
    is_force,
)
from equipact.auditor.claims.structures import Structure, random_displacement, with_longest_one
from equipact.contracts.claims import CLAIMS

(GRADIENT,) = CLAIMS["conservative"]
_REMEDY = "Dynamics will not conserve energy. Take the forces from autograd."
_FLOAT64_SLACK = 1e-9  # what a quotient of differences keeps of float64's digits
_WORK = Derivative(
    lambda model, at, start, end: -np.vdot(model.forces(at), end.positions - start.positions),
    lambda start, end: float(np.linalg.norm(end.positions - start.positions)),
)


def check(potential: PotentialUnderTest) -> Iterator[Outcome]:
    if not any(map(is_force, potential.baseline.base.values())):
        yield NotApplicable(f"Whether {GRADIENT}: the model returns no forces.")
        return
    energy, forces = potential.output("energy"), potential.output("forces")
    if energy is None or forces is None:
        raise Undecidable("Return a scalar energy, and forces of the positions' shape.")
    potential.require_repeatable()
    centre, rng = potential.reference, potential.baseline.rng("work")
    size = float(np.linalg.norm(potential.forces(centre)))
    if not 0 < size < np.inf:
        raise Undecidable(UNUSABLE)
    test, found = DerivativeTest(potential, centre, forces, size, _WORK, _FLOAT64_SLACK), []
    for name, direction in (
        ("the forces", with_longest_one(potential.forces(centre))),
        *(("a random direction", random_displacement(centre, rng)) for _ in range(2)),
    ):
        step = potential.length * direction
        line = lambda place, step=step: centre.displaced(place * step)  # noqa: E731
        found.append(test.along(line, f"the energy's slope along {name}", _REMEDY))
        if is_beyond_tolerance(potential, found[-1]):
            break
    yield conclude(potential, GRADIENT, found)


def residuals(potential: PotentialUnderTest, path: Sequence[Structure]) -> Values:
    return {potential.names["forces"]: np.array(integration_error(potential, path, _WORK)[0])}
