"""Contracts, and the nested values that they describe."""

from equipact.contracts import presets
from equipact.contracts.contract import Contract

__all__ = ["Contract", "presets"]
