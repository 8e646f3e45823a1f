"""The physical claims that a contract can make, and the outputs that they are about."""

from collections.abc import Mapping
from typing import Any

from equipact.errors import ContractError, suggest

# Each claim, with the statements that a report lists for it. The function `check` in
# `auditor/claims/<claim>.py` tests them.
CLAIMS: dict[str, tuple[str, ...]] = {
    "conservative": ("forces are minus the energy's gradient",),
    "periodic": ("wrapping atoms changes nothing", "doubling the cell changes nothing"),
}
QUANTITIES = ("energy", "forces")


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
