"""Subgroups to try once a symmetry fails, and the search for the largest one that holds."""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from scipy.spatial.transform import Rotation

from equipact.groups.base import Domain, Group, product
from equipact.groups.closure import close, fingerprint
from equipact.groups.element import Array, Element, matrix_of
from equipact.groups.generated import generated
from equipact.groups.motions import Shift
from equipact.groups.rotations import MAX_ORDER, SO, C, D, O, Orthogonal, Polygon

Passes: TypeAlias = Callable[[Element], bool]
Residual: TypeAlias = Callable[[Element], Array | None]

_SMALL_TURN = 1e-4  # radians: the error is still linear in the angle
_NULL_DIRECTION = 1e-4  # a singular value this far below the next one is zero
_MAX_TRIED = 64  # elements of a finite group, each of which costs a model call
_USUAL_ORDERS = (8, 6, 4, 3, 2, 1)
_SEED = (0, zlib.crc32(b"subgroup"))


def largest_subgroup(
    group: Group, domain: Domain, passes: Passes, residual: Residual | None = None
) -> Group | None:
    """Each factor, or the largest part of it, whose probes all pass. None if nothing is left."""
    kept = []
    for factor in group.factors:
        candidates = _candidates(factor, domain, passes, residual)
        kept += [next((part for part in candidates if _holds(part, domain, passes)), None)]
    parts = [part for part in kept if part is not None]
    return product(parts) if parts else None


def rotation_subgroup(linear: Group | None) -> Iterator[Group]:
    """Yield the group without its reflections, if it has some and something is left."""
    is_trivial = isinstance(linear, Polygon) and linear.order == 1
    if isinstance(linear, Orthogonal | Polygon) and linear.mirrors and not is_trivial:
        yield replace(linear, mirrors=False)


def axial_subgroups(linear: Group | None, axes: Iterable[Sequence[float] | str]) -> Iterator[Group]:
    """Yield the subgroups of SO(3) or O(3) that keep each axis."""
    if isinstance(linear, Orthogonal) and linear.n == 3:
        for axis in axes:
            yield from [O(2, axis)] * linear.mirrors
            yield SO(2, axis)


def polygon_subgroups(linear: Group | None) -> Iterator[Group]:
    """Yield the usual C(n) and D(n) with fewer rotations than a planar group, largest first."""
    if isinstance(linear, Polygon) or (isinstance(linear, Orthogonal) and linear.n == 2):
        whole = linear.order if isinstance(linear, Polygon) else 0
        for order in (n for n in _USUAL_ORDERS if whole % n == 0 and n != whole):
            yield from [D(order, linear.axis)] * linear.mirrors
            yield from [C(order, linear.axis)] * (order > 1)


def group_text(group: Group) -> str:
    """The group's text, or words for a group that has only matrices."""
    linear = group.linear
    if linear is None or not str(linear).startswith("generated") or not linear.is_finite:
        return re.sub(r"(\.\d{4})\d+", r"\1", str(group))
    elements = linear.elements()
    if len(elements) == 2:
        words = f"the {elements[1].describe()}"
    elif linear.dim == 3 and len(elements) in (24, 48) and all(g.on_grid for g in elements):
        mirrored = any(g.det < 0 for g in elements)
        words = f"{len(elements)} {'symmetries' if mirrored else 'rotations'} of the cube"
    elif all(g.on_grid and np.diag(matrix_of(g)).round().all() for g in elements):
        words = f"{len(elements)} reversals of the axes"
    elif all(g.on_grid and matrix_of(g).round().min() >= 0 for g in elements):
        words = f"{len(elements)} permutations of the axes"
    else:
        words = f"a group of {len(elements)} elements"
    return " * ".join([words, *(str(part) for part in group.factors if part.kind != "linear")])


def _holds(group: Group, domain: Domain, passes: Passes) -> bool:
    probes = group.probes(np.random.default_rng(_SEED), domain, 3)
    generic_first = reversed(probes[:6] + probes[6:][-6:])
    return bool(probes) and all(passes(probe.element) for probe in generic_first)


def _candidates(
    factor: Group, domain: Domain, passes: Passes, residual: Residual | None
) -> Iterator[Group]:
    if isinstance(factor, Shift):
        widths = range(factor.step, min(domain.canvas or (0,)) // 2 + 1, factor.step)
        yield from (Shift(k) for k in widths if (k // factor.step).bit_count() == 1 or k < 8)
        return
    if factor.is_finite:
        yield from _closed_set(factor.elements()[1:_MAX_TRIED], passes)
        return
    yield factor
    if not isinstance(factor, Orthogonal):
        return
    yield from rotation_subgroup(factor)
    yield from axial_subgroups(factor, _axes(residual))
    if factor.n == 2:
        square = (D if factor.mirrors else C)(24, factor.axis)
        yield from _closed_set(square.elements()[1:], passes)
    elif factor.n <= 4:
        matrices = _axis_symmetries(factor.n)
        elements = [Element(matrix) for matrix in matrices]
        yield from _closed_set([g for g in elements if factor.mirrors or g.det > 0], passes)


def _axes(residual: Residual | None) -> Iterator[Sequence[float] | str]:
    """The coordinate axes, then the direction about which a small turn leaves no error."""
    yield from "zyx"
    if residual is None:
        return
    turns = [Rotation.from_rotvec(sign * _SMALL_TURN * np.eye(3)) for sign in (1, -1)]
    errors = [[residual(Element(matrix)) for matrix in turn.as_matrix()] for turn in turns]
    slopes = [a - b for a, b in zip(*errors, strict=True) if a is not None and b is not None]
    if len(slopes) == 3 and len(slopes[0]) >= 3:
        _, sizes, directions = np.linalg.svd(np.stack(slopes, 1), full_matrices=False)
        if sizes[2] < _NULL_DIRECTION * sizes[1]:
            axis = directions[2] * np.sign(max(directions[2], key=abs))
            yield from ((axis.round(4) + 0.0).tolist(), axis.tolist())


def _axis_symmetries(dim: int) -> list[Array]:
    """Reversals, swaps and turns of the axes: enough to generate the groups that faults keep."""
    eye = np.eye(dim)
    reversals = [eye - 2 * np.outer(row, row) for row in eye]
    pairs = [(i, j) for i in range(dim) for j in range(i)]
    swaps = [eye - np.outer(eye[i] - eye[j], eye[i] - eye[j]) for i, j in pairs]
    turns = [swap @ reversals[i] for swap, (i, _) in zip(swaps, pairs, strict=True)]
    halves = [reversals[i] @ reversals[j] for i, j in pairs]
    return [*turns, *reversals, *swaps, *halves, -eye, np.roll(eye, 1, 0)]


def _closed_set(elements: Sequence[Element], passes: Passes) -> Iterator[Group]:
    """The group that the passing elements generate, by its usual name if it has one."""
    generators: list[Array] = []
    members: set[bytes] = set()
    for g in elements:
        assert g.matrix is not None
        if fingerprint(g.matrix) not in members and passes(g):
            generators.append(g.matrix)
            members = set(map(fingerprint, close(np.array(generators))))
    if not generators:
        return
    axes: dict[int, Sequence[str | None]] = {2: [None], 3: "zyx"}
    for axis in axes.get(len(generators[0]), ()) if len(members) <= MAX_ORDER else ():
        for named in (C(len(members), axis), D(max(1, len(members) // 2), axis)):
            if {fingerprint(matrix_of(g)) for g in named.elements()} == members:
                yield named
                return
    yield generated(*generators)
