"""Groups given by the user's own matrices."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, final

import numpy as np
from scipy.linalg import expm

from equipact.errors import ContractError
from equipact.groups.base import MAX_DIM, Domain, Group, Probe
from equipact.groups.closure import close
from equipact.groups.element import Array, Element
from equipact.groups.factor import Factor
from equipact.groups.rotations import finite_probes

MAX_GENERATORS = 64

Matrices: TypeAlias = tuple[tuple[tuple[float, ...], ...], ...]


@final
@dataclass(frozen=True, repr=False)
class Generated(Group):
    """Products of `matrices` and of exponentials of the `lie` generators."""

    matrices: Matrices
    lie: Matrices = ()
    kind = "linear"

    @property
    def dim(self) -> int:
        return len((self.matrices or self.lie)[0])

    @property
    def is_finite(self) -> bool:
        return not self.lie

    def elements(self) -> tuple[Element, ...]:
        return self._elements if self.is_finite else super().elements()

    def generators(self) -> list[Array]:
        return list(np.array(self.matrices)) if self.is_finite else super().generators()

    def probes(self, rng: np.random.Generator, domain: Domain, trials: int) -> list[Probe]:
        if self.is_finite:
            return finite_probes(self.elements(), rng, trials)
        basis = np.array([x / np.linalg.norm(x, 2) for x in np.array(self.lie)])
        sizes = (0.01, 2.5, *np.ones(trials))
        mixes = [size * rng.normal(size=len(basis)) / np.sqrt(len(basis)) for size in sizes]
        flows = [*expm(basis), *(expm(np.tensordot(mix, basis, 1)) for mix in mixes)]
        jumps = [np.array(matrix) for matrix in self.matrices]
        jumps += [jump @ flows[-1] for jump in jumps]
        parts = {Factor("continuous part"): flows, Factor("discrete part"): jumps}
        return [Probe(f, Element(m, group=self)) for f, matrices in parts.items() for m in matrices]

    def __str__(self) -> str:
        parts = [matrices_text(self.matrices)] if self.matrices else []
        if self.lie:
            parts.append(f"lie={matrices_text(self.lie)}")
        return f"generated({', '.join(parts)})"

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return Generated, (self.matrices, self.lie)

    @cached_property
    def _elements(self) -> tuple[Element, ...]:
        return tuple(Element(matrix, group=self) for matrix in close(np.array(self.matrices)))


def generated(*matrices: Any, lie: Any = ()) -> Generated:
    """The group of all products of `matrices`, and of `exp(t X)` for each X in `lie`.

    Give square matrices one by one, or as one list. Without `lie` the group must be finite.

    >>> about_z, cycle = [[0, -1, 0], [1, 0, 0], [0, 0, 1]], [[0, 0, 1], [1, 0, 0], [0, 1, 0]]
    >>> len(generated(about_z, cycle).elements())
    24
    >>> generated(lie=[[0, 1], [1, 0]])  # boosts in 1 + 1 dimensions
    generated(lie=[[[0, 1], [1, 0]]])
    """
    discrete, continuous = _stack(matrices), _stack(lie)
    if len({stack.shape[-1] for stack in (discrete, continuous) if len(stack)}) != 1:
        raise ContractError("generated() needs at least one matrix, and all of one size.")
    if len(discrete) and np.linalg.matrix_rank(discrete).min() < discrete.shape[-1]:
        raise ContractError("A matrix has no inverse. If it is a Lie generator, give it as `lie=`.")
    if not all(generator.any() for generator in continuous):
        raise ContractError("A Lie generator is zero. Leave it out.")
    group = Generated(_freeze(discrete), _freeze(continuous))
    if group.is_finite:
        group.elements()  # refuse an infinite set now, not in the middle of an audit
    return group


def _stack(matrices: Any) -> Array:
    try:
        stack = np.array([np.asarray(matrix) for matrix in matrices]).astype(float, casting="safe")
    except (TypeError, ValueError):
        raise ContractError("generated() needs real square matrices, all of one size.") from None
    if not stack.size:
        return np.zeros((0, 0, 0))
    if stack.ndim < 2 or stack.shape[-1] != stack.shape[-2] or not np.isfinite(stack).all():
        raise ContractError(f"generated() needs finite square matrices, got shape {stack.shape}.")
    stack = stack.reshape(-1, *stack.shape[-2:])
    if len(stack) > MAX_GENERATORS or stack.shape[-1] > MAX_DIM:
        raise ContractError(
            f"generated() takes at most {MAX_GENERATORS} matrices of at most {MAX_DIM} rows, "
            f"got {len(stack)} of {stack.shape[-1]}. Give only the generators."
        )
    return stack


def _freeze(stack: Array) -> Matrices:
    return tuple(tuple(map(tuple, matrix)) for matrix in stack.tolist())


def matrices_text(matrices: Any) -> str:
    return str([[[int(x) if x.is_integer() else x for x in row] for row in m] for m in matrices])
