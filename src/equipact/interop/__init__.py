"""Equipact's models inside other programs, and other libraries' models on Equipact's kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from equipact.interop.acceleration import accelerate

if TYPE_CHECKING:
    from equipact.interop.calculator import EquipactCalculator

__all__ = ["EquipactCalculator", "accelerate"]


def __getattr__(name: str) -> Any:
    if name == "EquipactCalculator":  # which needs ASE, as `accelerate` does not
        return importlib.import_module("equipact.interop.calculator").EquipactCalculator
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
