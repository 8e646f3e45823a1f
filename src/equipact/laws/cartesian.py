"""Scalars, points, vectors and tensors in Cartesian components."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self, final

import numpy as np
import torch
from torch import Tensor

from equipact.errors import ContractError
from equipact.groups import Element, Group, Lorentz
from equipact.groups.element import Array, matrix_of
from equipact.laws import constraints
from equipact.laws.arrays import centred, is_real, norm
from equipact.laws.base import Names, Shape
from equipact.laws.batched import BatchedElements, multiply_each, per_sample
from equipact.laws.rep import Rep, multiply
from equipact.laws.traits import Traits
from equipact.utils.arguments import whole_number

__all__ = ["cell", "point", "pseudoscalar", "pseudovector", "scalar", "tensor", "vector", "voigt"]

MAX_RANK = 8
MAX_DEGREE = 32
VOIGT_ROWS, VOIGT_COLUMNS = (0, 1, 2, 1, 0, 0), (0, 1, 2, 2, 2, 1)


@dataclass(frozen=True, repr=False, kw_only=True)
class Graded(Rep):
    """A law that is multiplied by `s ** degree` when lengths are multiplied by s."""

    degree: float

    def __post_init__(self) -> None:
        if not isinstance(self.degree, int | float) or not abs(self.degree) <= MAX_DEGREE:
            raise ContractError(f"degree must be within ±{MAX_DEGREE}, got {self.degree!r}.")

    def __call__(self, degree: float) -> Self:
        """The same law with another degree, as in `vector(degree=-1)`."""
        return replace(self, degree=degree)

    @property
    def scale_degree(self) -> float:
        return self.degree

    def stretch(self, g: Element) -> float:
        return float(g.scale**self.degree)

    def matrix(self, g: Element) -> Array:
        return np.asarray(self.stretch(g) * self.formula(matrix_of(g), g.det))

    @abstractmethod
    def formula(self, a: Any, det: Any) -> Any:
        """The law's matrix for the matrix `a`: one numpy array, or a batch of tensors."""

    def transform_batch(self, gs: BatchedElements, value: Tensor) -> Tensor:
        if gs.matrix is not None and gs.det is not None:
            value = self.rotate_batch(gs.matrix, gs.det, value)
        if gs.scale is None or not self.degree:
            return value
        return per_sample(gs.scale**self.degree, value) * value

    def rotate_batch(self, a: Tensor, det: Tensor, value: Tensor) -> Tensor:
        return multiply_each(self.formula(a, det[:, None, None]), value)

    def text(self, name: str, usual_degree: float, *arguments: str) -> str:
        stated = [*arguments, *([] if self.degree == usual_degree else [f"degree={self.degree}"])]
        return f"{name}({', '.join(stated)})" if stated else name


@final
@dataclass(frozen=True, repr=False)
class Scalar(Graded):
    """Unchanged, or times det A if `odd`. On its own it takes any trailing shape."""

    odd: bool = False

    @property
    def rank(self) -> int:
        return 0

    def size(self, group: Group) -> int:
        return 1

    @property
    def traits(self) -> Traits:
        return Traits(entrywise=True, invariant=not (self.odd or self.degree), odd=self.odd)

    @property
    def spherical(self) -> tuple[int, int]:
        return 0, -1 if self.odd else 1

    def formula(self, a: Any, det: Any) -> Any:
        return det if self.odd else 1

    def matrix(self, g: Element) -> Array:
        return np.full((1, 1), self.stretch(g) * self.formula(None, g.det))

    def rotate_batch(self, a: Tensor, det: Tensor, value: Tensor) -> Tensor:
        return per_sample(det, value) * value if self.odd else value

    def is_moved(self, group: Group) -> bool:
        return self.odd or (self.degree != 0 and group.has("scale"))

    def without_parity(self) -> Rep:
        return replace(self, odd=False)

    def step_size(self, value: Tensor, spacing: float | None, codes_too: bool) -> Tensor | float:
        """In proportion to each entry, which keeps zeros and signs."""
        whole = not value.is_complex() and bool((value == value.double().round()).all())
        return 0.0 if not is_real(value) or (whole and not codes_too) else value.abs()

    def constrain(self, given: Tensor, value: Tensor, group: Group, names: Names = ()) -> Tensor:
        exact = constraints.symmetric(given, value, names)
        return constraints.probabilities(given, value) if exact is value else exact

    def redraw(self, value: Tensor, rng: np.random.Generator, names: Names = ()) -> Tensor:
        axis = next((i for i, name in enumerate(names) if name != "_"), 0)
        rows = rng.integers(value.shape[axis], size=value.shape[axis])
        return value.index_select(axis, torch.from_numpy(rows))

    def magnitude(self, value: Tensor) -> float:
        return norm(value - value.mean() if self.traits.invariant else value)

    def transform_columns(self, g: Element, value: Tensor) -> Tensor:
        if self.odd and g.det < 0:
            value = -value
        return value if self.stretch(g) == 1 else value * self.stretch(g)

    def check(self, group: Group, shape: Shape) -> None:
        return

    def __str__(self) -> str:
        return self.text("pseudoscalar" if self.odd else "scalar", 0)


@final
@dataclass(frozen=True, repr=False)
class Vector(Graded):
    """`A v`, or `det A · A v` if `odd`."""

    odd: bool = False

    def size(self, group: Group) -> int:
        return _dimension(self, group)

    @property
    def traits(self) -> Traits:
        return Traits(direction=True, odd=self.odd)

    @property
    def spherical(self) -> tuple[int, int]:
        return 1, 1 if self.odd else -1

    def formula(self, a: Any, det: Any) -> Any:
        return a * det if self.odd else a

    def without_parity(self) -> Rep:
        return replace(self, odd=False)

    def constrain(self, given: Tensor, value: Tensor, group: Group, names: Names = ()) -> Tensor:
        if group.linear == Lorentz:
            return constraints.momenta(given, value)
        return constraints.unit_vectors(given, value)

    def __str__(self) -> str:
        return self.text("pseudovector" if self.odd else "vector", 1)


@final
@dataclass(frozen=True, repr=False)
class Cell(Graded):
    """Rows are lattice vectors."""

    def size(self, group: Group) -> int:
        return _dimension(self, group)

    @property
    def traits(self) -> Traits:
        return Traits(lattice=True)

    def formula(self, a: Any, det: Any) -> Any:
        return a

    def step_size(self, value: Tensor, spacing: float | None, codes_too: bool) -> Tensor | float:
        if spacing is None:
            return super().step_size(value, spacing, codes_too)
        return spacing * value.any(-1, keepdim=True).double()  # a row of zeros is not periodic

    def check(self, group: Group, shape: Shape) -> None:
        if len(shape) < 2:
            raise ContractError(
                f"needs one lattice vector per row, got shape {shape}.\n"
                "For a box given by its lengths, pass their diagonal matrix."
            )
        super().check(group, shape)

    def __str__(self) -> str:
        return self.text("cell", 1)


@final
@dataclass(frozen=True, repr=False)
class Point(Rep):
    """`s A x + t`."""

    @property
    def is_linear(self) -> bool:
        return False

    def size(self, group: Group) -> int:
        return _dimension(self, group)

    def stretch(self, g: Element) -> float:
        return g.scale

    def matrix(self, g: Element) -> Array:
        return g.scale * matrix_of(g)

    def transform_columns(self, g: Element, value: Tensor) -> Tensor:
        moved = super().transform_columns(g, value)
        if g.translation is None:
            return moved
        dtype = moved.dtype if moved.is_floating_point() else torch.float64
        return moved + torch.as_tensor(g.translation, dtype=dtype, device=moved.device)

    def transform_batch(self, gs: BatchedElements, value: Tensor) -> Tensor:
        value = vector.transform_batch(gs, value)
        return value if gs.translation is None else value + per_sample(gs.translation, value)

    @property
    def traits(self) -> Traits:
        return Traits(position=True)

    def step_size(self, value: Tensor, spacing: float | None, codes_too: bool) -> Tensor | float:
        return spacing or 1.0

    def magnitude(self, value: Tensor) -> float:
        return norm(centred(value) if value.numel() else value)

    def check_group(self, group: Group) -> None:
        if group.has("shift"):
            raise ContractError("a cyclic Shift moves pixels, not points. Use T(n), or `ignore`.")

    def __str__(self) -> str:
        return "point"


@final
@dataclass(frozen=True, repr=False)
class CartesianTensor(Graded):
    """One A per index, on the last `order` axes; flattened where it is packed into columns."""

    order: int

    @property
    def rank(self) -> int:
        return self.order

    def size(self, group: Group) -> int:
        return int(_dimension(self, group) ** self.order)

    @property
    def polynomial_degree(self) -> int:
        return self.order

    def formula(self, a: Any, det: Any) -> Any:
        return reduce(np.kron, [a] * self.order) if self.order else np.ones((1, 1))

    def rotate_batch(self, a: Tensor, det: Tensor, value: Tensor) -> Tensor:
        for _ in range(self.order):
            value = multiply_each(a, value).movedim(-1, -self.order)
        return value

    def constrain(self, given: Tensor, value: Tensor, group: Group, names: Names = ()) -> Tensor:
        return constraints.symmetric(given, value)

    def transform(self, g: Element, value: Tensor) -> Tensor:
        if g.matrix is not None:
            for _ in range(self.order):
                value = multiply(g.matrix, value).movedim(-1, -self.order)
        return value if g.scale == 1 else value * self.stretch(g)

    def check(self, group: Group, shape: Shape) -> None:
        if group.dim and shape[len(shape) - self.order :] != (needed := (group.dim,) * self.order):
            raise ContractError(
                f"needs last axes of {needed}, got shape {shape}.\n"
                f"Declare a flattened tensor as 1*{self}, and ASE's six components as voigt."
            )

    def __str__(self) -> str:
        return self.text("tensor", self.order, str(self.order))


@final
@dataclass(frozen=True, repr=False)
class Voigt(Graded):
    """A symmetric 3x3 tensor as (xx, yy, zz, yz, xz, xy), the order of ASE's stress."""

    def size(self, group: Group) -> int:
        if _dimension(self, group) != 3:
            raise ContractError(f"voigt needs a group of 3 dimensions, not {group}. Use tensor(2).")
        return 6

    @property
    def polynomial_degree(self) -> int:
        return 2

    def formula(self, a: Any, det: Any) -> Any:
        i, j = list(VOIGT_ROWS), list(VOIGT_COLUMNS)
        left, right = a[..., i, :], a[..., j, :]
        matrix = left[..., i] * right[..., j] + left[..., j] * right[..., i]
        matrix[..., :3] /= 2  # a diagonal entry stands once in the tensor, the others twice
        return matrix

    def __str__(self) -> str:
        return self.text("voigt", 2)


def _dimension(law: Rep, group: Group) -> int:
    if group.dim is None:
        raise ContractError(f"{law} has no size under {group}, which moves no space.")
    return group.dim


def tensor(k: int, degree: float | None = None) -> CartesianTensor:
    """A tensor with k indices, each multiplied by A. Its degree under scaling defaults to k."""
    order = whole_number("The rank of a tensor", k, 0, MAX_RANK, ContractError)
    return CartesianTensor(order, degree=order if degree is None else degree)


scalar, pseudoscalar = Scalar(degree=0), Scalar(odd=True, degree=0)
vector, pseudovector = Vector(degree=1), Vector(odd=True, degree=1)
point, cell, voigt = Point(), Cell(degree=1), Voigt(degree=2)
