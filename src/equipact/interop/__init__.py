"""Equipact's models inside other programs."""

from equipact.interop.calculator import EquipactCalculator

__all__ = ["EquipactCalculator"]
