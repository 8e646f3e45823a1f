"""Readers for users' files: structures, arrays, graphs and images."""

from equipact.data.structure import Structure
from equipact.data.structures import read_structures

__all__ = ["Structure", "read_structures"]
