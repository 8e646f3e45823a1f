"""Symmetric 3x3 tensors as ASE's six numbers: xx, yy, zz, yz, xz, xy."""

import numpy as np

from equipact.errors import require


def to_voigt(full: np.ndarray) -> np.ndarray:
    """Return the symmetric part of (3, 3) or (n, 3, 3)."""
    return np.ascontiguousarray(require("ase.stress", "atoms").full_3x3_to_voigt_6_stress(full))


def from_voigt(six: np.ndarray) -> np.ndarray:
    return np.asarray(require("ase.stress", "atoms").voigt_6_to_full_3x3_stress(six))
