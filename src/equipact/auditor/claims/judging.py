"""From a measured error to a claim's verdict and witness."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from equipact.auditor.claims.noise import MARGIN, scatter, storage_error
from equipact.auditor.claims.potential import (
    UNUSABLE,
    Call,
    NotFinite,
    PotentialUnderTest,
    Undecidable,
    Values,
)
from equipact.auditor.claims.structures import Structure
from equipact.auditor.report.records import Claim, Witness, short_name
from equipact.auditor.verdicts.findings import MAX_FLOOR
from equipact.contracts.claims import CLAIM_OF

TOO_NOISY = "Run the model in higher precision, or take a large offset out of its energy."


@dataclass(frozen=True)
class Mismatch:
    """One output's error in one test, which `structures` repeat.

    Attributes:
        residual: Found minus expected.
        size: What the error is relative to.
        floor: The error in any entry that rounding explains.
        test: What was done, in words.
        remedy: What it means, and what to do if it is a failure.
        kind: What to call the residual.
    """

    output: str
    residual: np.ndarray
    size: float
    floor: float
    structures: Sequence[Structure]
    test: str
    remedy: str = ""
    kind: str = "error"

    @property
    def largest(self) -> float:
        return float(np.abs(self.residual).max(initial=0))

    @property
    def defect(self) -> float:
        return float(np.linalg.norm(self.residual)) / (self.size or self.largest or 1.0)

    @property
    def fails(self) -> bool:
        return self.largest > self.floor


def compare(
    potential: PotentialUnderTest,
    structures: Sequence[Structure],
    residuals: Values,
    test: str,
    remedy: str,
    call: Call | None = None,
) -> list[Mismatch]:
    """Residuals that should be zero, each with its floor. The first structure gives their sizes.

    Noise is measured only for an error that needs it, on one structure after another.
    """
    found = []
    for name, residual in residuals.items():
        error = float(np.abs(residual).max(initial=0))
        if not np.isfinite(error):
            raise NotFinite(f"{short_name(name)} is not finite for {test}. {UNUSABLE}")
        floor = sum(storage_error(potential, name, structure) for structure in structures)
        size = potential.size(name, structures[0])
        for structure in dict.fromkeys(structures):
            if error > floor:
                floor += MARGIN * scatter(potential, name, structure, call)
        if not np.isfinite(floor + size):
            raise NotFinite(f"The outputs are not finite near {test}. {UNUSABLE}")
        found.append(Mismatch(name, residual, size, floor, structures, test, remedy))
    return found


def is_beyond_tolerance(potential: PotentialUnderTest, mismatch: Mismatch) -> bool:
    tolerance = potential.tolerances.get(mismatch.output)
    accepted = tolerance is not None and tolerance.accepts(mismatch.defect, mismatch.largest)
    return mismatch.fails and not accepted


def conclude(
    potential: PotentialUnderTest, statement: str, mismatches: Iterable[Mismatch], passed: str = ""
) -> Claim:
    """The verdict on all of a statement's tests. `passed` is the detail if none fails."""
    found = list(mismatches)
    failures = [mismatch for mismatch in found if mismatch.fails]
    beyond = [mismatch for mismatch in failures if is_beyond_tolerance(potential, mismatch)]
    sharp = [mismatch for mismatch in found if mismatch.floor <= MAX_FLOOR * mismatch.size]
    if not failures and not sharp:
        raise Undecidable(f"Rounding could hide a defect of {MAX_FLOOR:.0%}. {TOO_NOISY}")
    judged = {mismatch.output for mismatch in (*failures, *sharp)}
    potential.untested += [
        f"Whether {statement}, in {short_name(name)}: rounding could hide {MAX_FLOOR:.0%} of it."
        for name in dict.fromkeys(mismatch.output for mismatch in found)
        if name not in judged
    ]
    # Outputs come in the model's order, so a failure is told by the energy where that shows it.
    worst = beyond[0] if beyond else max(failures or sharp, key=lambda mismatch: mismatch.defect)
    unit, witness, detail = potential.unit(worst.output), None, passed
    if failures:
        witness = _witness(potential, statement, worst)
        amount = f"{worst.largest:.3g} {unit or ''}".strip()
        detail = f"For {worst.test}, the {worst.kind} in {short_name(worst.output)} is {amount}. "
        detail += worst.remedy if beyond else f"Within {potential.tolerances[worst.output]}."
    return Claim(
        statement,
        "broken" if beyond else "approximate" if failures else "holds",
        worst.defect,
        detail,
        claim=CLAIM_OF.get(statement),
        absolute=worst.largest,
        floor=worst.floor,
        unit=unit,
        witness=witness,
    )


def _witness(potential: PotentialUnderTest, statement: str, mismatch: Mismatch) -> Witness:
    baseline = potential.baseline
    return Witness(
        mismatch.test,
        {},
        mismatch.output,
        mismatch.defect,
        mismatch.largest,
        potential.number,
        float64=baseline.setting.double,
        training=baseline.runner.training,
        seed=baseline.runner.seed,
        statement=statement,
        structures=tuple(map(potential.layout.saved, mismatch.structures)),
        size=mismatch.size or mismatch.largest,
    )


def list_uncompared(
    potential: PotentialUnderTest, statement: str, compared: Iterable[Mismatch]
) -> None:
    """Outputs that the claim says nothing of, or that came back missing or in another shape."""
    names = {mismatch.output for mismatch in compared}
    if left := [short_name(name) for name in potential.baseline.base if name not in names]:
        potential.untested.append(f"Whether {statement}, in {', '.join(left)}.")


def differences(expected: Values, found: Values) -> Values:
    """`found - expected` for the outputs that both have, in one shape."""
    return {
        name: found[name] - value
        for name, value in expected.items()
        if name in found and found[name].shape == value.shape
    }
