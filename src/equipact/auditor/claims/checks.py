"""Running every claim of a contract on every example, and replaying a claim's witness."""

import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from equipact.auditor.claims import atomic_energies
from equipact.auditor.claims.distinctions import BLIND, check_distinction, is_blind_to_handedness
from equipact.auditor.claims.potential import (
    NotApplicable,
    NotFinite,
    Outcome,
    PotentialUnderTest,
    Undecidable,
)
from equipact.auditor.report.records import SEVERITY, Claim, Verdict, Witness
from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.verdicts.baseline import Baseline
from equipact.auditor.verdicts.example import ExampleResult
from equipact.contracts.claims import CLAIM_OF, CLAIMS, FOR_DYNAMICS
from equipact.contracts.contract import MIRROR
from equipact.errors import InputError, ModelError

# One example on which a claim could be tested is enough for it to hold.
_PRECEDENCE = ("inconclusive", "holds", "approximate", "broken")
_DERIVATIVES, _COMPARISONS = ("conservative", "stress"), ("periodic", "lattice", "smooth")


@dataclass(frozen=True)
class Evidence:
    """What a trace needs of a failed claim, on the input `baseline.inputs`.

    Either `output` is not the derivative of `energy`, or it differs from its value on `other`,
    which has the same atoms in the same order.
    """

    baseline: Baseline
    output: str
    energy: str | None = None
    other: Inputs | None = None


@dataclass(frozen=True)
class ClaimResults:
    claims: tuple[Claim, ...]
    untested: tuple[str, ...]
    notes: tuple[str, ...]
    potentials: tuple[PotentialUnderTest, ...] = ()

    def worse_than(self, verdict: Verdict) -> Claim | None:
        """The claim that a report leads with, where the symmetry's verdict is milder."""
        worse = (c for c in self.claims if SEVERITY.index(c.verdict) > SEVERITY.index(verdict))
        return max(worse, key=lambda claim: SEVERITY.index(claim.verdict), default=None)

    def evidence(self, statement: str) -> Evidence | None:
        """None unless the claim failed in a way that can be traced. It calls the model."""
        claim = next(claim for claim in self.claims if claim.name == statement)
        if claim.witness is None or claim.claim not in (*_DERIVATIVES, *_COMPARISONS):
            return None
        potential, output = self.potentials[claim.witness.example], claim.witness.output
        layout, runner = potential.layout, potential.baseline.runner
        structures = [layout.loaded(saved) for saved in claim.witness.structures]
        if len(structures[0]) != len(structures[-1]):
            return None
        first = layout.inputs_for(structures[(len(structures) - 1) // 2])
        baseline = Baseline(runner, first, potential.baseline.setting)
        if claim.claim in _DERIVATIVES:
            return Evidence(baseline, output, energy=potential.require_energy())
        return Evidence(baseline, output, other=layout.inputs_for(structures[-1]))


def check_claims(results: Sequence[ExampleResult], symmetry_holds: bool) -> ClaimResults:
    contract = results[0].native.inputs.contract
    made = [
        check_distinction(result.most_precise(), item, place)
        for result in results
        for place, item in enumerate(contract.distinguishes, 1)
        if result is results[0] or not isinstance(item, tuple)  # a pair is its own example
    ]
    done: set[object] = set()
    potentials = tuple(
        PotentialUnderTest(result.most_precise(), result.tolerances, number, done)
        for number, result in enumerate(results if contract.claims else ())
    )
    untested: list[str] = []
    for name in contract.claims:
        found = list(_check(name, potentials))
        made += (tested := [outcome for outcome in found if isinstance(outcome, Claim)])
        skipped = (outcome for outcome in found if isinstance(outcome, NotApplicable))
        covered = {None, *(claim.name for claim in tested)} if tested else set()
        untested += [gap.reason for gap in skipped if gap.in_part or gap.statement not in covered]
    made += [claim for potential in potentials for claim in atomic_energies.check(potential)]
    untested += [line for potential in potentials for line in potential.untested]
    if contract.claims and (left := [name for name in FOR_DYNAMICS if name not in contract.claims]):
        untested.append(f"The claims {', '.join(left)}, which the preset potential-md adds.")
    claims = (
        max((c for c in made if c.name == name), key=lambda c: _PRECEDENCE.index(c.verdict))
        for name in dict.fromkeys(claim.name for claim in made)
    )
    asked = any(isinstance(item, str) and item == MIRROR for item in contract.distinguishes)
    blind = symmetry_holds and not asked and is_blind_to_handedness(results[0])
    return ClaimResults(tuple(claims), tuple(untested), (BLIND,) * blind, potentials)


def replay_claim(witness: Witness, baseline: Baseline) -> float:
    """The defect on the witness's structures, relative to the size that it had then."""
    if witness.statement not in (*CLAIM_OF, atomic_energies.SUM) or not witness.size:
        raise InputError(f"The witness is of an unknown claim, {witness.statement!r}.")
    potential = PotentialUnderTest(baseline)
    structures = [potential.layout.loaded(saved) for saved in witness.structures]
    module = _module(CLAIM_OF.get(witness.statement, "atomic_energies"))
    try:
        residual = module.residuals(potential, structures)[witness.output]
    except (Undecidable, KeyError):
        raise InputError(f"The model no longer returns what {witness.statement!r} needs.") from None
    return float(np.linalg.norm(residual)) / witness.size


def _check(name: str, potentials: Sequence[PotentialUnderTest]) -> Iterator[Outcome]:
    """On one example after another, until the claim is broken."""
    every: list[Outcome] = []
    not_finite: set[str] = set()
    for potential in potentials:
        found: list[Outcome] = []
        done = set(potential.done)
        try:
            found.extend(_module(name).check(potential))
        # The model may refuse a structure of ours, which must not cost the other verdicts.
        except (Undecidable, ModelError) as remedy:
            made = {outcome.name for outcome in found if isinstance(outcome, Claim)}
            statement = next((text for text in CLAIMS[name] if text not in made), CLAIMS[name][0])
            found.append(Claim(statement, "inconclusive", None, f"{remedy!s:.300}", claim=name))
            not_finite |= {statement} if isinstance(remedy, NotFinite) else set()
            potential.done &= done
        every += found
        verdicts = {outcome.verdict for outcome in found if isinstance(outcome, Claim)}
        if verdicts == {"holds"}:
            potential.verified.add(name)
        if "broken" in verdicts:
            break
    for outcome in every:
        if (
            isinstance(outcome, NotApplicable)
            or outcome.name not in not_finite
            or outcome.verdict in ("inconclusive", "broken")
        ):
            yield outcome


def _module(name: str) -> ModuleType:
    """It has `check(potential)`, and `residuals(potential, structures)` to replay a witness."""
    return importlib.import_module(f"{__package__}.{name}")
