"""MACE's symmetric contraction as one sparse multilinear form on each atom."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from equipact.errors import InputError
from equipact.laws.coupling import clebsch_gordan
from equipact.nn.kernels.forms import Form, Layout, Path
from equipact.nn.kernels.multilinear import contract

Array = NDArray[np.float64]

_DEGREE = 3
_NEGLIGIBLE = 1e-6  # a projection of U this small is the rounding of float32


class SymmetricContraction:
    """out[c, m] = Σ_degree Σ_k w[k, c] Σ_ij... U[m, i, j, ..., k] x[c, i] x[c, j] ...

    `bases` has, for each output order, its tensors U from the highest degree down. Appending a
    constant to x makes every degree cubic. Each U is expanded in products of exact Clebsch-Gordan
    tables, one path for each, and the expansion's coefficients mix the weights.
    """

    def __init__(
        self,
        in_orders: list[int],
        out_orders: list[int],
        bases: Sequence[Sequence[Tensor]],
        channels: int,
    ) -> None:
        if any(len(by_degree) > _DEGREE for by_degree in bases):
            raise InputError(f"Only correlations up to {_DEGREE} are supported.")
        orders = [*in_orders, 0]
        paths: list[Path] = []
        mixing = []
        for field, (order, by_degree) in enumerate(zip(out_orders, bases, strict=True)):
            cubic = _cubic(by_degree, sum(2 * n + 1 for n in orders), 2 * order + 1)
            rows = [np.zeros((0, cubic.shape[-1]))]
            for fields, table, row in _expansion(cubic, orders, order):
                paths.append(Path((len(paths), *fields, field), table[None]))
                rows.append(row[None])
            mixing.append(torch.from_numpy(np.concatenate(rows)))
        self.mixing = torch.block_diag(*mixing)
        x = Layout(tuple((channels, 2 * n + 1) for n in orders))
        out = Layout(tuple((channels, 2 * n + 1) for n in out_orders), channels_last=False)
        self.form = Form([Layout(((channels, 1),) * len(paths)), x, x, x, out], paths)

    def __call__(self, x: Tensor, weights: Tensor) -> Tensor:
        """x is (atoms, channels, components), and weights is (atoms, k of every U, channels)."""
        padded = torch.cat([x.mT, torch.ones_like(x.mT[:, :1])], dim=1).flatten(1)
        mixed = (self.mixing.to(weights) @ weights).flatten(1)
        return contract(self.form, [mixed, padded, padded, padded], [None] * 5, x.shape[0])


def _cubic(by_degree: Sequence[Tensor], size: int, out_size: int) -> Array:
    """All degrees as one symmetric (size, size, size, out_size, k). The last index is constant."""
    parts = []
    for degree, basis in zip(range(len(by_degree), 0, -1), by_degree, strict=True):
        part = np.zeros((size, size, size, out_size, basis.shape[-1]))
        given = basis.double().cpu().numpy().reshape(out_size, *[size - 1] * degree, -1)
        corner = tuple(slice(-1) if axis < degree else -1 for axis in range(_DEGREE))
        part[corner] = np.moveaxis(given, 0, -2)
        parts.append(part)
    joined = np.concatenate(parts, axis=-1)
    orderings = [joined.transpose(*axes, 3, 4) for axes in itertools.permutations(range(_DEGREE))]
    symmetric: Array = np.mean(orderings, axis=0)
    return symmetric


def _expansion(
    cubic: Array, orders: list[int], result: int
) -> Iterator[tuple[tuple[int, ...], Array, Array]]:
    """Each path's three fields, its table, and how much of it each of the k tensors holds."""
    ends = list(itertools.accumulate((2 * n + 1 for n in orders), initial=0))
    for fields in itertools.combinations_with_replacement(range(len(orders)), _DEGREE):
        a, b, c = (orders[field] for field in fields)
        block = cubic[tuple(slice(ends[field], ends[field + 1]) for field in fields)]
        orderings = len(set(itertools.permutations(fields)))
        for middle in range(max(abs(a - b), abs(c - result)), min(a + b, c + result) + 1):
            table = np.tensordot(clebsch_gordan(a, b, middle), clebsch_gordan(middle, c, result), 1)
            table *= math.sqrt(2 * middle + 1)  # to unit norm
            row = orderings * np.tensordot(table, block, 4)
            if np.abs(row).max() > _NEGLIGIBLE:
                yield fields, _folded(table, fields), row


def _folded(table: Array, fields: tuple[int, ...]) -> Array:
    """Add up the entries that differ only in the order of factors from the same field."""
    folded = np.zeros_like(table)
    for *components, result in np.argwhere(table).tolist():
        ordered = [component for _, component in sorted(zip(fields, components, strict=True))]
        folded[(*ordered, result)] += table[(*components, result)]
    return folded
