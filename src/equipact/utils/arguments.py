"""Checks of arguments, so that every function refuses a mistake in the same words."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from equipact.errors import EquipactError, InputError, suggest


def whole_number(
    name: str,
    value: Any,
    least: int = 1,
    most: float = math.inf,
    error: type[EquipactError] = InputError,
) -> int:
    """Return an integer option, or raise `error` if it is none or lies outside the limits."""
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    limits = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
    raise error(f"{name} must be one whole number {limits}, got {value!r}.")


def check_counts(**options: int | None) -> None:
    """Refuse any option that is given but is not a positive whole number."""
    for name, value in options.items():
        if value is not None:
            whole_number(name, value)


def check_positive(**options: float | None) -> None:
    """Refuse any option that is given but is not a positive, finite number."""
    for name, value in options.items():
        if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise InputError(f"{name} must be positive and finite, got {value!r}.")


def check_share(**options: float | None) -> None:
    """Refuse any option that is given but does not lie in [0, 1]."""
    for name, value in options.items():
        if value is not None and not (isinstance(value, Real) and 0 <= float(value) <= 1):
            raise InputError(f"{name} must lie between 0 and 1, got {value!r}.")


def choice(name: str, value: str, choices: Sequence[str]) -> str:
    """Return an option that must be one of a few words."""
    if value not in choices:
        raise InputError(f"There is no {name} {value!r}. {suggest(str(value), choices)}")
    return value
