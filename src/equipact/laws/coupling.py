"""Clebsch-Gordan coefficients in the real basis of `irreps`, which is also e3nn's."""

from fractions import Fraction
from math import factorial, prod, sqrt

import numpy as np
from numpy.typing import NDArray

from equipact.errors import ContractError


def couples(first: int, second: int, result: int) -> bool:
    """Whether the product of two orders contains a third."""
    return min(first, second) >= 0 and abs(first - second) <= result <= first + second


def clebsch_gordan(first: int, second: int, result: int) -> NDArray[np.float64]:
    """Return C of unit norm, such that Σ_ab C[a, b, c] u_a v_b has order `result`.

    u has order `first` and v order `second`; the shape is (2·first+1, 2·second+1, 2·result+1).

    >>> bool(np.allclose(clebsch_gordan(1, 1, 0)[..., 0], np.eye(3) / np.sqrt(3)))
    True
    """
    if not couples(first, second, result):
        raise ContractError(
            f"Orders {first} and {second} couple to orders {abs(first - second)} to "
            f"{first + second}, not to {result}."
        )
    table = np.zeros((2 * first + 1, 2 * second + 1, 2 * result + 1))
    for m1 in range(-first, first + 1):
        for m2 in range(max(-second, -result - m1), min(second, result - m1) + 1):
            table[first + m1, second + m2, result + m1 + m2] = _racah(first, m1, second, m2, result)
    bases = _real_to_complex(first), _real_to_complex(second), _real_to_complex(result).conj()
    real: NDArray[np.float64] = np.einsum("ijk,ia,jb,kc->abc", table, *bases, optimize=True).real
    return real / np.linalg.norm(real)


def _racah(j1: int, m1: int, j2: int, m2: int, j: int) -> float:
    """<j1 m1 j2 m2 | j, m1 + m2>, up to a positive factor that depends only on the orders."""
    m = m1 + m2
    total = Fraction(0)
    for k in range(j1 + j2 - j + 1):
        terms = (k, j1 + j2 - j - k, j1 - m1 - k, j2 + m2 - k, j - j2 + m1 + k, j - j1 - m2 + k)
        if min(terms) >= 0:
            total += Fraction((-1) ** k, prod(map(factorial, terms)))
    weight = prod(map(factorial, (j + m, j - m, j1 + m1, j1 - m1, j2 + m2, j2 - m2)))
    return sqrt(total**2 * weight) * (1 if total > 0 else -1)


def _real_to_complex(order: int) -> NDArray[np.complex128]:
    """The change of basis, with the phase (-i)^l that makes every coefficient real."""
    basis = np.zeros((2 * order + 1, 2 * order + 1), np.complex128)
    basis[order, order] = sqrt(2)
    for m in range(1, order + 1):
        basis[order - m, [order + m, order - m]] = 1, -1j
        basis[order + m, [order + m, order - m]] = (-1) ** m, (-1) ** m * 1j
    return basis * ((-1j) ** order / sqrt(2))
