"""Intertwiners: the linear maps that commute with a group.

Stored weights are coordinates in a basis of them, so the basis must not depend on the machine, as
eigenvectors would. It is the Gram-Schmidt sequence of the projections of the unit matrices.
"""

import functools
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from equipact.groups import Domain, Element, Group
from equipact.laws.base import Law
from equipact.laws.rep import Rep

_ROUNDING = 1e-12
_NULL = 1e-9  # an eigenvalue of the constraints below this is zero
_INDEPENDENT = 1e-3  # what Gram-Schmidt must leave of a projected unit matrix


@functools.lru_cache(maxsize=256)
def matrices(group: Group, rep: Rep) -> np.ndarray:
    """Return rho(g) for each of `generators(group)`, as a read-only (count, d, d) array."""
    size = rep.size(group)
    stack = np.array([rep.matrix(g) for g in generators(group)], float).reshape(-1, size, size)
    whole = np.round(stack)
    stack = np.where(np.abs(stack - whole) < _ROUNDING, whole, stack)
    stack.setflags(write=False)
    return stack


def generators(group: Group) -> list[Element]:
    """Elements such that what commutes with them commutes with the group: all of a finite one."""
    rng = np.random.default_rng(0)
    found: list[Element] = []
    for factor in (group,) if group.is_finite else group.factors:
        if factor.is_finite:
            found += factor.elements()
        elif factor.kind in ("linear", "scale"):
            found += [probe.element for probe in factor.probes(rng, Domain(), 4)]
    return [replace(g, group=group) for g in found]


def is_orthogonal(group: Group, rep: Rep) -> bool:
    """Whether every element keeps the length of every field."""
    stacks = (matrices(group, field) for field in rep.primitives)
    return all(np.allclose(m @ m.swapaxes(1, 2), np.eye(m.shape[1])) for m in stacks)


def keeps_lengths(law: Law, group: Group) -> bool:
    """`is_orthogonal` for any law: of each pixel or token, if it has them."""
    bare = law.traits.channels or law.bare
    if not isinstance(bare, Rep):
        return bare.is_inert or bare.traits.tokens
    if any(field.traits.on_canvas for field in bare.primitives):
        return False
    return is_orthogonal(group, bare) if group.dim else not group.has("scale")


def intertwiners(group: Group, source: Rep, target: Rep) -> np.ndarray:
    """Return an orthonormal basis (n, d_target, d_source) of the W with W rho_s(g) = rho_t(g) W.

    >>> from equipact import D, regular, vector
    >>> intertwiners(D(4), vector, regular).shape
    (2, 8, 2)
    """
    before, after = matrices(group, source), matrices(group, target)
    if group.is_finite and is_orthogonal(group, source) and is_orthogonal(group, target):
        return commuting_maps(before, after)
    rows, columns = after.shape[1], before.shape[1]
    gram = np.zeros((rows * columns, rows * columns))
    for a, b in zip(after, before, strict=True):
        cross = np.kron(a, b)
        square = np.kron(a.T @ a, np.eye(columns)) + np.kron(np.eye(rows), b @ b.T)
        # |a W - W b|² as a quadratic form in W, scaled so that large elements do not swamp others.
        gram += (square - cross - cross.T) / square.max()
    values, vectors = np.linalg.eigh(gram)
    null = vectors[:, values < _NULL]
    return _gram_schmidt((null @ row for row in null), null.shape[1], rows, columns)


def commuting_maps(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return `intertwiners` for two stacks of orthogonal matrices that list a whole group."""
    order, rows, columns = len(target), target.shape[1], source.shape[1]
    inverse = np.linalg.inv(source)
    count = round(float(np.einsum("gii,gjj->", target, inverse)) / order)
    units = np.ndindex(rows, columns)
    averages = ((target[:, :, i].T @ inverse[:, j]).ravel() / order for i, j in units)
    return _gram_schmidt(averages, count, rows, columns)


def _gram_schmidt(vectors: Iterable[np.ndarray], count: int, rows: int, columns: int) -> np.ndarray:
    basis, found = np.zeros((count, rows * columns)), 0
    for vector in vectors:
        if found == count:
            break
        for _ in range(2):  # The second pass removes what rounding left of the first.
            vector -= (basis[:found] @ vector) @ basis[:found]
        if (length := np.linalg.norm(vector)) > _INDEPENDENT:
            basis[found] = vector / length
            found += 1
    return basis.reshape(count, rows, columns)
