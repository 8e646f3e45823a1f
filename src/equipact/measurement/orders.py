"""The split of a variance over rotations by irreducible order (Peter-Weyl)."""

from collections.abc import Sequence

import numpy as np

from equipact.groups.element import Array
from equipact.measurement.estimates import grown

ORDERS = (1, 2, 3, 4)
MIN_DRAWS = 8  # With fewer rotations of an example, the estimates are mostly noise.


def variance_by_order(values: Sequence[Array], rotations: Sequence[Array], n: int) -> list[float]:
    """The part of the variance of y(R) that lies in each order l, for Haar draws R of SO(n).

    It is `E[k_l(R R'⁻¹) y(R)·y(R')]`, where k_l is the character times the dimension: in 3-D
    `(2l + 1)(1 + 2 cos θ + ... + 2 cos lθ)`, and in 2-D `2 cos lθ`. That is the Hilbert-Schmidt
    independence criterion of two kernels, so U-centring removes the mean of y without a bias.
    """
    shape = values[-1].shape
    flat = np.array([np.broadcast_to(grown(value, shape), shape).ravel() for value in values])
    flat = flat[:, ~np.isnan(flat).any(0)]
    gram = _u_centred((flat @ flat.conj().T).real / (flat.shape[1] or np.nan))
    traces = np.einsum("aij,bij->ab", rotations, rotations)
    angles = np.arccos(np.clip((traces - len(rotations[0])) / 2 + 1, -1, 1))
    waves = np.array([2 * np.cos(order * angles) for order in ORDERS])
    kernels = waves if n == 2 else (2 * np.reshape(ORDERS, (-1, 1, 1)) + 1) * (1 + waves.cumsum(0))
    return [float((gram * kernel).sum()) / (len(gram) * (len(gram) - 3)) for kernel in kernels]


def _u_centred(gram: Array) -> Array:
    count, apart = len(gram), 1 - np.eye(len(gram))
    sums = (gram * apart).sum(0) / (count - 2)
    return np.asarray((gram - sums - sums[:, None] + sums.sum() / (count - 1)) * apart)
