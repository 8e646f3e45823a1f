"""The linear maps that commute with a finite group."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from equipact.errors import ContractError

if TYPE_CHECKING:
    from equipact.groups import Group
    from equipact.laws import Rep

_ROUNDING = 1e-12
_INDEPENDENT = 1e-6


@functools.lru_cache(maxsize=256)
def matrices(group: "Group", rep: "Rep") -> np.ndarray:
    """Return rho(g) for each of `group.elements()`, as a read-only (order, d, d) array."""
    if not group.is_finite:
        raise ContractError(f"{group} is not finite. Use a finite group, such as C(8) or D(4).")
    stack = np.stack([rep.matrix(g) for g in group.elements()]).astype(np.float64)
    whole = np.round(stack)
    stack = np.where(np.abs(stack - whole) < _ROUNDING, whole, stack)
    stack.setflags(write=False)
    return stack


def intertwiners(group: "Group", source: "Rep", target: "Rep") -> np.ndarray:
    """Return an orthonormal basis (n, d_target, d_source) of the W with W rho_s(g) = rho_t(g) W.

    >>> from equipact.groups import D
    >>> from equipact.laws import regular, vector
    >>> intertwiners(D(4), vector, regular).shape
    (2, 8, 2)
    """
    return commuting_maps(matrices(group, source), matrices(group, target))


def commuting_maps(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return `intertwiners` for two stacks of matrices that list the same elements.

    The basis is the Gram-Schmidt sequence of the group averages of the unit matrices. Saved
    weights are coordinates in it, so it must not depend on the machine, as an SVD's would.
    """
    order, rows, columns = len(target), target.shape[1], source.shape[1]
    inverse = np.linalg.inv(source)
    count = round(float(np.einsum("gii,gjj->", target, inverse)) / order)
    basis = np.zeros((count, rows * columns))
    found = 0
    for row, column in np.ndindex(rows, columns):
        if found == count:
            break
        average = (target[:, :, row].T @ inverse[:, column]).ravel() / order
        for _ in range(2):  # The second pass removes what rounding left of the first.
            average -= (basis[:found] @ average) @ basis[:found]
        length = np.linalg.norm(average)
        if length > _INDEPENDENT:
            basis[found] = average / length
            found += 1
    return basis.reshape(count, rows, columns)
