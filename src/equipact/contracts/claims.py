"""The physical claims that a contract can make, and the outputs that they are about."""

from collections.abc import Mapping
from typing import Any

from equipact.errors import ContractError, suggest

# Each claim, with the statements that a report lists for it. The function `check` in
# `auditor/claims/<claim>.py` tests them.
CLAIMS: dict[str, tuple[str, ...]] = {
    "conservative": ("forces are minus the energy's gradient",),
    "periodic": ("wrapping atoms changes nothing", "doubling the cell changes nothing"),
    "stress": ("stress is the energy's derivative by strain",),
    "lattice": ("the lattice's basis changes nothing", "the amount of vacuum changes nothing"),
    "stateless": ("earlier calls change nothing",),
    "smooth": ("energy and forces are continuous",),
    "additive": ("far fragments' energies add",),
    "repulsive": ("close pairs repel",),
}
CLAIM_OF = {statement: name for name, statements in CLAIMS.items() for statement in statements}
# A useful potential may lack these. The others are identities that every correct one obeys.
FOR_DYNAMICS = ("smooth", "additive", "repulsive")
QUANTITIES = ("energy", "forces", "stress")


def read_claims(claims: Any) -> tuple[str, ...]:
    """One name or several, in the order of the table."""
    given = claims if isinstance(claims, list | tuple) else [claims]
    names = {str(name).casefold() for name in given}
    for name in names - CLAIMS.keys():
        raise ContractError(f"claims: unknown claim {name!r}. {suggest(name, CLAIMS)}")
    return tuple(name for name in CLAIMS if name in names)


def read_claim_outputs(given: Any, outputs: Any) -> dict[str, str | int]:
    """The key or position, among the contract's `outputs`, of each quantity that is named."""
    if not isinstance(given, Mapping):
        raise ContractError(f'claim_outputs is a dict such as {{"energy": "E"}}, got {given!r}.')
    keys = list(range(len(outputs)) if isinstance(outputs, tuple) else ())
    keys += list(outputs) if isinstance(outputs, dict) else []
    named = {str(quantity).casefold(): key for quantity, key in given.items()}
    for quantity, key in named.items():
        if quantity not in QUANTITIES:
            remedy = suggest(quantity, QUANTITIES)
            raise ContractError(f"claim_outputs: unknown quantity {quantity!r}. {remedy}")
        if key not in keys:
            raise ContractError(f"claim_outputs: there is no output {key!r}. Choose from {keys}.")
    return named
