"""Running every claim of a contract on every example."""

import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from equipact.auditor.claims.distinctions import BLIND, check_distinction, is_blind_to_handedness
from equipact.auditor.claims.potential import NotApplicable, PotentialUnderTest, Undecidable
from equipact.auditor.report.records import Claim
from equipact.auditor.verdicts.example import ExampleResult
from equipact.contracts.claims import CLAIMS
from equipact.contracts.contract import MIRROR

# One example on which a claim could be tested is enough for it to hold.
_PRECEDENCE = ("inconclusive", "holds", "approximate", "broken")


@dataclass(frozen=True)
class ClaimResults:
    claims: tuple[Claim, ...]
    untested: tuple[str, ...]
    notes: tuple[str, ...]


def check_claims(results: Sequence[ExampleResult], symmetry_holds: bool) -> ClaimResults:
    contract = results[0].native.inputs.contract
    made: list[Claim] = []
    outcomes: dict[str, list[Claim | NotApplicable]] = {name: [] for name in contract.claims}
    for result in results:
        baseline = result.most_precise()
        made += [
            check_distinction(baseline, item, place)
            for place, item in enumerate(contract.distinguishes, 1)
            if result is results[0] or not isinstance(item, tuple)  # a pair is its own example
        ]
        if contract.claims:
            potential = PotentialUnderTest(baseline, result.tolerances)
            for name in contract.claims:
                outcomes[name] += _check(name, potential)
    untested: list[str] = []
    for found in outcomes.values():
        made += (tested := [outcome for outcome in found if isinstance(outcome, Claim)])
        untested += [] if tested else [o.reason for o in found if isinstance(o, NotApplicable)]
    claims = (
        max((c for c in made if c.name == name), key=lambda c: _PRECEDENCE.index(c.verdict))
        for name in dict.fromkeys(claim.name for claim in made)
    )
    asked = any(isinstance(item, str) and item == MIRROR for item in contract.distinguishes)
    blind = symmetry_holds and not asked and is_blind_to_handedness(results[0])
    return ClaimResults(tuple(claims), tuple(untested), (BLIND,) * blind)


def _check(name: str, potential: PotentialUnderTest) -> Iterator[Claim | NotApplicable]:
    try:
        yield from importlib.import_module(f"{__package__}.{name}").check(potential)
    except Undecidable as remedy:
        yield from (Claim(text, "inconclusive", None, str(remedy)) for text in CLAIMS[name])
