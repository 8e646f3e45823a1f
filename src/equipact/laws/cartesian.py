"""Scalars, points, vectors and tensors in Cartesian components."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self, final

import numpy as np
import torch
from torch import Tensor

from equipact.errors import ContractError
from equipact.groups import Element, Group
from equipact.groups.base import whole_number
from equipact.groups.element import Array
from equipact.laws.base import Shape
from equipact.laws.rep import Rep, matrix_of, multiply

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

    def stretch(self, g: Element) -> float:
        return float(g.scale**self.degree)

    def matrix(self, g: Element) -> Array:
        return self.stretch(g) * self.unscaled_matrix(g)

    @abstractmethod
    def unscaled_matrix(self, g: Element) -> Array: ...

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

    def unscaled_matrix(self, g: Element) -> Array:
        return np.full((1, 1), float(g.det) if self.odd else 1.0)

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

    def unscaled_matrix(self, g: Element) -> Array:
        return matrix_of(g) * (g.det if self.odd else 1)

    def __str__(self) -> str:
        return self.text("pseudovector" if self.odd else "vector", 1)


@final
@dataclass(frozen=True, repr=False)
class Cell(Graded):
    """Rows are lattice vectors."""

    def size(self, group: Group) -> int:
        return _dimension(self, group)

    def unscaled_matrix(self, g: Element) -> Array:
        return matrix_of(g)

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

    def unscaled_matrix(self, g: Element) -> Array:
        return reduce(np.kron, [matrix_of(g)] * self.order, np.ones((1, 1)))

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

    def unscaled_matrix(self, g: Element) -> Array:
        basis, a = np.zeros((6, 3, 3)), matrix_of(g)
        basis[range(6), VOIGT_ROWS, VOIGT_COLUMNS] = basis[range(6), VOIGT_COLUMNS, VOIGT_ROWS] = 1
        return np.asarray((a @ basis @ a.T)[:, VOIGT_ROWS, VOIGT_COLUMNS].T)

    def __str__(self) -> str:
        return self.text("voigt", 2)


def _dimension(law: Rep, group: Group) -> int:
    if group.dim is None:
        raise ContractError(f"{law} has no size under {group}, which moves no space.")
    return group.dim


def tensor(k: int, degree: float | None = None) -> CartesianTensor:
    """A tensor with k indices, each turned by A. Its degree under scaling is k unless stated."""
    order = whole_number(k, "The rank of a tensor", 0, MAX_RANK)
    return CartesianTensor(order, degree=order if degree is None else degree)


scalar, pseudoscalar = Scalar(degree=0), Scalar(odd=True, degree=0)
vector, pseudovector = Vector(degree=1), Vector(odd=True, degree=1)
point, cell, voigt = Point(), Cell(degree=1), Voigt(degree=2)
