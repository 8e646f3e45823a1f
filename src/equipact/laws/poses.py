"""Orientations and poses of rigid bodies: rotation matrices, quaternions and 4x4 transforms."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, final

import numpy as np
import torch
from torch import Tensor

from equipact.errors import ContractError
from equipact.groups import Element, Group
from equipact.groups.element import Array, matrix_of
from equipact.laws import rotation_math
from equipact.laws.arrays import difference, epsilon, norm, to_tensor
from equipact.laws.base import Law, Names, Shape
from equipact.laws.batched import BatchedElements, multiply_each
from equipact.laws.cartesian import point, vector
from equipact.laws.rep import Rep, multiply
from equipact.laws.traits import Traits

__all__ = ["pose", "quaternion", "rotation"]

_TYPED_BY_HAND = 2e-3  # 0.707 may stand for the square root of a half
_AXIS = vector(degree=0)


class _Orientation(Rep):
    """A law whose values lie on a manifold of right-handed frames. All zeros are padding."""

    @property
    def is_linear(self) -> bool:
        return False

    @property
    def traits(self) -> Traits:
        return Traits(manifold=True)

    @abstractmethod
    def nearest(self, value: Tensor) -> Tensor:
        """The closest valid value."""

    @abstractmethod
    def fault(self, value: Tensor) -> str:
        """What is wrong with one invalid value, and the remedy."""

    def unpacked(self, value: Tensor) -> Tensor:
        """With `rank` axes of components, also where they are packed into columns."""
        return value

    def linear_parts(self, value: Tensor, canvas: Shape | None) -> list[tuple[Law, Tensor]]:
        return self.spatial_parts(value)

    def step_size(self, value: Tensor, spacing: float | None, codes_too: bool) -> Tensor | float:
        return 1.0

    def constrain(self, given: Tensor, value: Tensor, group: Group, names: Names = ()) -> Tensor:
        before, after = self.unpacked(given), self.unpacked(value).double()
        is_padding = ~self._all(before.isfinite()) | self._all(before == 0)
        exact = self.nearest(after.nan_to_num(0, 0, 0))
        return torch.where(is_padding, before, exact).reshape(value.shape)

    def check_input(self, group: Group, value: Any) -> None:
        given = self.unpacked(to_tensor(value).detach().cpu())
        if not given.is_floating_point():
            raise ContractError(f"is a {self}, which needs floating-point numbers.\nCast it.")
        error = (self.constrain(given, given, group) - given).abs()
        is_wrong = ~self._all(~(error > max(_TYPED_BY_HAND, 4 * epsilon(given))))
        for place in is_wrong.nonzero()[:1, : given.ndim - self.rank].tolist():
            where = f"at {place} " if place else ""
            raise ContractError(f"{where}is no {self}: {self.fault(given[tuple(place)].double())}")

    def check_group(self, group: Group) -> None:
        if group.has_reflections:
            raise ContractError(
                "a reflection makes a right-handed frame left-handed, which no rotation describes. "
                "Use a group without reflections, such as SE(3) or SO(3)."
            )
        if group.linear and not all(_is_rotation(g) for g in group.typical_elements()):
            raise ContractError("only rotations keep a frame orthonormal. Use SE(3) or SO(3).")
        super().check_group(group)

    def _all(self, flags: Tensor) -> Tensor:
        return flags.all(tuple(range(-self.rank, 0)), keepdim=True)


@final
@dataclass(frozen=True, repr=False)
class Frame(_Orientation):
    """`A R` for a matrix whose columns are a frame's axes.

    With `has_origin` it is `[[A, t], [0, 1]] P` for a pose P, from the body to the world.
    """

    has_origin: bool

    @property
    def rank(self) -> int:
        return 2

    def size(self, group: Group) -> int:
        if group.dim not in (2, 3):
            raise ContractError(f"{self} needs a group of 2 or 3 dimensions, not {group}.")
        return (group.dim + self.has_origin) ** 2

    def matrix(self, g: Element) -> Array:
        side = len(matrix_of(g)) + self.has_origin
        units = torch.eye(side**2, dtype=torch.float64)
        return self.transform_columns(g, units).T.numpy()

    def unpacked(self, value: Tensor) -> Tensor:
        is_packed = value.shape[-1] > 3 + self.has_origin
        return value.unflatten(-1, (math.isqrt(value.shape[-1]), -1)) if is_packed else value

    def transform_columns(self, g: Element, value: Tensor) -> Tensor:
        _refuse_reflection(self, g)
        parts = [law.transform(g, part) for law, part in self.spatial_parts(value)]
        return self._joined(parts, value)

    def transform_batch(self, gs: BatchedElements, value: Tensor) -> Tensor:
        parts = [law.transform_batch(gs, part) for law, part in self.spatial_parts(value)]
        return self._joined(parts, value)

    def spatial_parts(self, value: Tensor) -> list[tuple[Law, Tensor]]:
        columns = self.unpacked(value).mT
        if not self.has_origin:
            return [(_AXIS, columns)]
        return [(_AXIS, columns[..., :-1, :-1]), (point, columns[..., -1, :-1])]

    def _joined(self, parts: list[Tensor], value: Tensor) -> Tensor:
        matrix = parts[0].mT
        if self.has_origin:
            top = torch.cat([matrix, parts[1][..., None]], -1)
            matrix = torch.cat([top, self.unpacked(value)[..., -1:, :]], -2)
        return matrix.reshape(value.shape).contiguous()

    def nearest(self, value: Tensor) -> Tensor:
        (_, axes), *origin = self.spatial_parts(value)
        parts = [rotation_math.nearest_rotation(axes.mT).mT, *(part for _, part in origin)]
        return self._joined(parts, self.blank(value))

    def blank(self, value: Tensor, group: Group | None = None) -> Tensor:
        square = self.unpacked(value)
        return torch.eye(square.shape[-1]).to(value).expand_as(square).reshape(value.shape)

    def inverse(self, value: Tensor) -> Tensor:
        (_, axes), *origin = self.spatial_parts(value)
        back = [-(axes @ part[..., None])[..., 0] for _, part in origin]
        return self._joined([axes.mT, *back], value)

    def from_mean(self, mean: Tensor, group: Group) -> Tensor:
        (_, axes), *origin = self.spatial_parts(mean)
        parts = [rotation_math.mean_rotation(axes.mT).mT, *(part for _, part in origin)]
        return self._joined(parts, mean)

    def step_size(self, value: Tensor, spacing: float | None, codes_too: bool) -> Tensor | float:
        reach = torch.ones_like(self.unpacked(value))
        if self.has_origin:
            reach[..., -1], reach[..., -1, :] = spacing or 1.0, 0.0
        return reach.reshape(value.shape)

    def magnitude(self, value: Tensor) -> float:
        return math.hypot(*(law.magnitude(part) for law, part in self.spatial_parts(value)))

    def fault(self, value: Tensor) -> str:
        if self.has_origin and norm(value[-1] - self.blank(value)[-1]) > _TYPED_BY_HAND:
            return (
                f"its last row is {value[-1].numpy().round(3).tolist()}, not zeros and a one.\n"
                "If the translation is in that row, transpose the matrix."
            )
        if torch.linalg.det(self.spatial_parts(value)[0][1]) < 0:
            return "its axes are left-handed.\nNegate one column, or declare the axes `vector`."
        return "its axes are not orthonormal.\nOrthonormalize them, or declare them `vector`."

    def check(self, group: Group, shape: Shape) -> None:
        side = (group.dim or 3) + self.has_origin
        if shape[-2:] != (side, side):
            raise ContractError(
                f"needs last axes of {(side, side)}, got shape {shape}.\n"
                f"Declare a flattened matrix as 1*{self}, and (x, y, z, qw, qx, qy, qz) as "
                "point + quaternion."
            )

    def __str__(self) -> str:
        return "pose" if self.has_origin else "rotation"


@final
@dataclass(frozen=True, repr=False)
class Quaternion(_Orientation):
    """The rotation `A R` as a unit quaternion, in Hamilton's convention. q and -q are equal."""

    order: str = "wxyz"

    def __call__(self, order: str) -> Quaternion:
        """With the scalar last, as in scipy and ROS: `quaternion(order="xyzw")`."""
        if str(order).lower() not in ("wxyz", "xyzw"):
            raise ContractError(f"order must be wxyz or xyzw, got {order!r}.")
        return Quaternion(order.lower())

    @property
    def traits(self) -> Traits:
        return Traits(manifold=True, unsigned=True)

    def size(self, group: Group) -> int:
        if group.dim != 3:
            raise ContractError(f"{self} needs a group of 3 dimensions, not {group}.")
        return 4

    def matrix(self, g: Element) -> Array:
        _refuse_reflection(self, g)
        return np.array(self._product(torch.from_numpy(matrix_of(g).copy())).tolist())

    def transform_columns(self, g: Element, value: Tensor) -> Tensor:
        return value if g.matrix is None else multiply(self.matrix(g), value)

    def transform_batch(self, gs: BatchedElements, value: Tensor) -> Tensor:
        return value if gs.matrix is None else multiply_each(self._product(gs.matrix), value)

    def spatial_parts(self, value: Tensor) -> list[tuple[Law, Tensor]]:
        return [(_AXIS, rotation_math.to_matrix(value.roll(self._roll, -1)).mT)]

    def nearest(self, value: Tensor) -> Tensor:
        return torch.nn.functional.normalize(value, dim=-1)

    def blank(self, value: Tensor, group: Group | None = None) -> Tensor:
        return torch.eye(4)[self.order.index("w")].to(value).expand_as(value)

    def residual(self, found: Tensor, expected: Tensor, group: Group | None = None) -> Tensor:
        is_opposite = (found.double() * expected).sum(-1, keepdim=True) < 0
        return difference(torch.where(is_opposite, -found, found), expected)

    def inverse(self, value: Tensor) -> Tensor:
        return value * (2 * self.blank(value) - 1)

    def embedding(self, value: Tensor, group: Group) -> Tensor:
        return (value[..., :, None] * value[..., None, :]).flatten(-2)

    def from_mean(self, mean: Tensor, group: Group) -> Tensor:
        found = rotation_math.top_eigenvector(mean.unflatten(-1, (4, 4)))
        return torch.where(found[..., self.order.index("w"), None] < 0, -found, found)

    def fault(self, value: Tensor) -> str:
        return f"its length is {norm(value):.4g}, not 1.\nDivide each quaternion by its norm."

    def __str__(self) -> str:
        return "quaternion" if self.order == "wxyz" else f"quaternion(order={self.order})"

    @property
    def _roll(self) -> int:
        """What brings w to the front."""
        return int(self.order == "xyzw")

    def _product(self, rotations: Tensor) -> Tensor:
        matrices = rotation_math.left_product(rotation_math.to_quaternion(rotations))
        return matrices.roll((-self._roll, -self._roll), (-2, -1))


def _is_rotation(g: Element) -> bool:
    return np.allclose(matrix_of(g) @ matrix_of(g).T, np.eye(len(matrix_of(g))))


def _refuse_reflection(law: Law, g: Element) -> None:
    if g.det < 0:
        raise ContractError(f"a {law} has no mirror image, since its frame would be left-handed.")


rotation, pose, quaternion = Frame(has_origin=False), Frame(has_origin=True), Quaternion()
