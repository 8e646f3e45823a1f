"""Checks of arguments, so that every layer and network refuses a mistake in the same words."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from equipact.errors import InputError, suggest


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Return an integer option."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be one whole number of at least {least}, got {value!r}.")
    return int(value)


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


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise InputError(
            f"{name} must be a tensor, got {type(value).__name__}. Convert it with torch.tensor."
        )


def check_floats(name: str, value: Tensor) -> None:
    check_tensor(name, value)
    if not value.is_floating_point():
        raise InputError(
            f"{name} must hold floating-point numbers, got {value.dtype}. Call .float() on it."
        )
