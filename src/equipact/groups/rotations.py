"""Rotations and reflections: SO(n), O(n), C(n) and D(n)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias, final

import numpy as np
from scipy.linalg import expm

from equipact.errors import ContractError
from equipact.groups.base import MAX_DIM, Domain, Group, Probe
from equipact.groups.element import Array, Element
from equipact.groups.factor import Factor
from equipact.utils.arguments import whole_number

MAX_ORDER = 360
PLANAR_MIRROR = np.diag([-1.0, 1.0])

Axis: TypeAlias = tuple[float, ...]
_NAMED_AXES: dict[str, Axis] = {"x": (1.0, 0.0, 0.0), "y": (0.0, 1.0, 0.0), "z": (0.0, 0.0, 1.0)}


def planar_rotation(angle: float) -> Array:
    """Rotates x towards y. Quarter turns are exact."""
    cos, sin = np.cos(angle), np.sin(angle)
    matrix = np.array([[cos, -sin], [sin, cos]])
    return matrix.round() + 0.0 if min(abs(cos), abs(sin)) < 1e-13 else matrix


def plane_of(axis: Axis) -> Array:
    """Two columns that make a right-handed frame with the axis; (x, y) for z."""
    start = np.eye(3)[(int(np.abs(axis).argmax()) + 1) % 3]
    first = start - np.dot(start, axis) * np.array(axis)
    first /= np.linalg.norm(first)
    return np.stack([first, np.cross(axis, first)], axis=1)


def random_rotations(n: int, count: int, rng: np.random.Generator) -> Array:
    """Haar-distributed (count, n, n). scipy's draws differ between its versions; these do not."""
    q, r = np.linalg.qr(rng.normal(size=(count, n, n)))
    q = q * np.sign(np.diagonal(r, axis1=1, axis2=2))[:, None]
    q[..., 0] *= np.sign(np.linalg.det(q))[:, None]
    return np.asarray(q)


def embed(matrix: Array, axis: Axis | None) -> Array:
    """A planar matrix as a 3-D one that keeps the axis, if there is one."""
    if axis is None:
        return matrix
    plane = plane_of(axis)
    return np.asarray(plane @ matrix @ plane.T + np.outer(axis, axis))


def _axis_text(axis: Axis | None) -> str:
    if axis is None:
        return ""
    names = {direction: name for name, direction in _NAMED_AXES.items()}
    return f", axis={names.get(axis, list(axis))}"


def _read_axis(axis: str | Sequence[float] | None) -> Axis | None:
    if axis is None:
        return None
    if isinstance(axis, str):
        if axis.lower() in _NAMED_AXES:
            return _NAMED_AXES[axis.lower()]
    elif np.shape(axis) == (3,) and 0 < (length := float(np.linalg.norm(axis))) < np.inf:
        # A unit axis stays as written, so that its text reads back equal.
        return tuple(float(entry) / (1 if abs(length - 1) < 1e-14 else length) for entry in axis)
    raise ContractError(f"axis must be x, y, z or a direction such as [1, 1, 0], got {axis!r}.")


@final
@dataclass(frozen=True, repr=False)
class Orthogonal(Group):
    """SO(n), or O(n) with `mirrors`. With an `axis`, n is 2 and the group acts in 3-D."""

    n: int
    mirrors: bool
    axis: Axis | None = None
    kind = "linear"

    def __post_init__(self) -> None:
        whole_number("The dimension", self.n, 1, MAX_DIM, ContractError)
        if self.axis is not None and self.n != 2:
            raise ContractError("Only a planar group has an axis. Write SO(2, axis=z).")

    @property
    def dim(self) -> int:
        return 3 if self.axis else self.n

    def sample(self, rng: np.random.Generator) -> Element:
        matrix = random_rotations(self.n, 1, rng)[0]
        if self.mirrors and rng.integers(2):
            matrix = matrix @ self._mirror(0)
        return self._element(matrix)

    def probes(self, rng: np.random.Generator, domain: Domain, trials: int) -> list[Probe]:
        found = [Probe(Factor("rotation"), self._element(m)) for m in self._rotations(rng, trials)]
        if self.mirrors:
            mirrors = [self._mirror(0)]
            if self.n > 1:
                mirrors.append(-np.eye(self.n) if self.n % 2 else self._mirror(1))
                mirrors += list(random_rotations(self.n, max(1, trials // 4), rng) @ mirrors[0])
            found += [Probe(Factor("mirror"), self._element(matrix)) for matrix in mirrors]
        return found

    def __str__(self) -> str:
        return f"{'O' if self.mirrors else 'SO'}({self.n}{_axis_text(self.axis)})"

    def _rotations(self, rng: np.random.Generator, trials: int) -> list[Array]:
        if self.n == 1:
            return []
        turns = [self._turn(np.pi / 2, 0), self._turn(np.pi, 0)]
        turns += [self._turn(np.pi / 2, first) for first in (1, 2) if self.n > 2]
        turns.append(self._turn(np.pi / 4, 0))
        spin = rng.normal(size=(self.n, self.n))
        spin -= spin.T
        turns.append(expm(0.01 * spin / np.linalg.norm(spin, 2)))
        return turns + list(random_rotations(self.n, trials, rng))

    def _turn(self, angle: float, first: int) -> Array:
        plane = [first, (first + 1) % self.n]
        matrix = np.eye(self.n)
        matrix[np.ix_(plane, plane)] = planar_rotation(angle)
        return matrix

    def _mirror(self, coordinate: int) -> Array:
        return np.diag(np.where(np.arange(self.n) == coordinate, -1.0, 1.0))

    def _element(self, matrix: Array) -> Element:
        return Element(embed(matrix, self.axis), group=self)


@final
@dataclass(frozen=True, repr=False)
class Polygon(Group):
    """C(n), or D(n) with `mirrors`.

    The elements are r^k for k < n, then r^k m, where m reverses x.
    """

    order: int
    mirrors: bool
    axis: Axis | None = None
    kind = "linear"

    def __post_init__(self) -> None:
        whole_number("The number of rotations", self.order, 1, MAX_ORDER, ContractError)

    @property
    def dim(self) -> int:
        return 3 if self.axis else 2

    @property
    def is_finite(self) -> bool:
        return True

    def elements(self) -> tuple[Element, ...]:
        return self._elements

    def generators(self) -> list[Array]:
        rotations = [planar_rotation(2 * np.pi / self.order)] * (self.order > 1 or not self.mirrors)
        return [embed(m, self.axis) for m in (*rotations, *[PLANAR_MIRROR] * self.mirrors)]

    def probes(self, rng: np.random.Generator, domain: Domain, trials: int) -> list[Probe]:
        return finite_probes(self.elements(), rng, trials)

    def __str__(self) -> str:
        return f"{'D' if self.mirrors else 'C'}({self.order}{_axis_text(self.axis)})"

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Polygon, (self.order, self.mirrors, self.axis)

    @cached_property
    def _elements(self) -> tuple[Element, ...]:
        matrices = [planar_rotation(2 * np.pi * k / self.order) for k in range(self.order)]
        if self.mirrors:
            matrices += [matrix @ PLANAR_MIRROR for matrix in matrices]
        return tuple(Element(embed(matrix, self.axis), group=self) for matrix in matrices)


def finite_probes(
    elements: Sequence[Element], rng: np.random.Generator, trials: int, exhaustive: int = 128
) -> list[Probe]:
    """Every element of a small group; of a large one, those listed first and a random choice."""
    chosen = list(elements[1:])
    if len(chosen) > exhaustive:
        head = exhaustive // 2
        rest = rng.permutation(np.arange(head, len(chosen)))[: 4 * trials]
        chosen = chosen[:head] + [chosen[i] for i in rest]
    chosen.sort(key=lambda g: (g.det < 0, not g.on_grid))
    return [Probe(Factor("rotation" if g.det > 0 else "mirror"), g) for g in chosen]


def SO(n: int, axis: str | Sequence[float] | None = None) -> Orthogonal:
    """Rotations of n dimensions; `SO(2, axis="z")` rotates 3-D space about one axis."""
    return Orthogonal(n, False, _read_axis(axis))


def O(n: int, axis: str | Sequence[float] | None = None) -> Orthogonal:  # noqa: E743
    """Rotations and reflections of n dimensions. With an axis, the reflections keep that axis."""
    return Orthogonal(n, True, _read_axis(axis))


def C(n: int, axis: str | Sequence[float] | None = None) -> Polygon:
    """The n planar rotations by multiples of 360°/n."""
    return Polygon(n, False, _read_axis(axis))


def D(n: int, axis: str | Sequence[float] | None = None) -> Polygon:
    """n planar rotations and n reflections. `D(1)` is the left-right flip."""
    return Polygon(n, True, _read_axis(axis))
