"""One transformation, whatever group it came from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from equipact.errors import ContractError
from equipact.groups.wording import (
    describe_matrix,
    describe_permutation,
    describe_shift,
    describe_vector,
)

if TYPE_CHECKING:
    from equipact.groups.base import Group

Array: TypeAlias = NDArray[Any]
_TUPLES = ("shift", "canvas", "rewrite")


@dataclass(frozen=True, eq=False)
class Element:
    """The map `x -> scale * matrix @ x + translation`, with permutations and a pixel shift.

    `permutations[axis]` reorders that axis as `new[i] = old[order[i]]`. `shift` is (right, down)
    in pixels, and acts after the matrix, on an image whose (width, height) is then `canvas`. Both
    have one entry for a signal and three for a volume. `rewrite` numbers a change that leaves an
    input's meaning alone: other values in its "padding", or another "quaternion sign".

    >>> quarter_turn = Element(matrix=[[0, -1], [1, 0]])
    >>> (quarter_turn @ quarter_turn).describe()
    'rotation by 180°'
    """

    matrix: Array | None = None
    translation: Array | None = None
    scale: float = 1.0
    permutations: Mapping[str, Array] = field(default_factory=dict)
    shift: tuple[int, ...] = (0, 0)
    canvas: tuple[int, ...] | None = None
    group: Group | None = None
    rewrite: tuple[str, int] | None = None

    def __post_init__(self) -> None:
        for name in ("matrix", "translation"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, np.asarray(value, dtype=np.float64))
        orders = {axis: np.asarray(order) for axis, order in self.permutations.items()}
        object.__setattr__(self, "permutations", orders)
        if self.matrix is not None and self.matrix.shape != (len(self.matrix),) * 2:
            raise ContractError(f"An element needs a square matrix, got {self.matrix.shape}.")

    @property
    def dim(self) -> int | None:
        for part in (self.matrix, self.translation):
            if part is not None:
                return len(part)
        return self.group.dim if self.group else None

    @property
    def det(self) -> int:
        """+1, or -1 for a reflection."""
        return -1 if self.matrix is not None and np.linalg.det(self.matrix) < 0 else 1

    @property
    def on_grid(self) -> bool:
        """Whether the matrix only swaps and flips axes, so that pixels land on pixels."""
        if self.matrix is None:
            return True
        whole = np.round(self.matrix)
        return bool(np.abs(self.matrix - whole).max() < 1e-12 and np.abs(whole).sum() == len(whole))

    @property
    def moves_space(self) -> bool:
        return self.matrix is not None or self.translation is not None or self.scale != 1

    def __matmul__(self, first: Element) -> Element:
        """`(g @ h)` applies h, then g."""
        matrix, translation = self.matrix, self.translation
        if first.matrix is not None:
            matrix = first.matrix if matrix is None else matrix @ first.matrix
        if first.translation is not None:
            carried = self.scale * self._map(first.translation)
            translation = carried if translation is None else carried + translation
        orders = dict(first.permutations)
        for axis, order in self.permutations.items():
            orders[axis] = orders[axis][order] if axis in orders else order
        shifts = [shift for shift in (self.shift, self._map_pixels(first.shift)) if any(shift)]
        return Element(
            matrix,
            translation,
            self.scale * first.scale,
            orders,
            tuple(map(sum, zip(*shifts, strict=True))) or (0, 0),
            self.canvas or self._map_canvas(first.canvas),
            self.group or first.group,
            self.rewrite or first.rewrite,
        )

    def inverse(self) -> Element:
        back = Element(None if self.matrix is None else np.linalg.inv(self.matrix))
        return Element(
            back.matrix,
            None if self.translation is None else -back._map(self.translation) / self.scale,
            1 / self.scale,
            {axis: np.argsort(order) for axis, order in self.permutations.items()},
            back._map_pixels(tuple(-pixels for pixels in self.shift)),
            back._map_canvas(self.canvas),
            self.group,
        )

    def on_canvas(self, before: tuple[int, ...]) -> Element:
        """This element as it acts on an image whose (width, height) is `before`."""
        after, shift = self._map_canvas(before), self.shift
        if after and self.canvas and any(shift):
            sizes = zip(shift, after, self.canvas, strict=False)
            shift = tuple(round(pixels * new / old) for pixels, new, old in sizes)
        return replace(self, shift=shift, canvas=after)

    def describe(self) -> str:
        """The element in words."""
        parts = [describe_permutation(axis, order) for axis, order in self.permutations.items()]
        if self.matrix is not None:
            fits = self.group and self.group.dim == len(self.matrix) and self.group.describe
            parts.append((fits or describe_matrix)(self.matrix))
        if self.scale != 1:
            parts.append(f"scaling by {self.scale:.4g}")
        if self.translation is not None:
            parts.append(f"translation by {describe_vector(self.translation)}")
        if any(self.shift):
            parts.append(describe_shift(self.shift))
        if self.rewrite:
            parts.append(f"change of {self.rewrite[0]}")
        return ", then ".join(part for part in parts if part) or "the identity"

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON or TOML, without the parts that do nothing."""
        parts = {
            "matrix": None if self.matrix is None else self.matrix.tolist(),
            "translation": None if self.translation is None else self.translation.tolist(),
            "scale": None if self.scale == 1 else self.scale,
            "permutations": {axis: order.tolist() for axis, order in self.permutations.items()},
            "shift": list(self.shift) if any(self.shift) else None,
            "canvas": self.canvas and list(self.canvas),
            "rewrite": self.rewrite and list(self.rewrite),
        }
        return {name: part for name, part in parts.items() if part}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], group: Group | None = None) -> Element:
        try:
            pairs = {name: tuple(data[name]) for name in _TUPLES if name in data}
            return cls(**{**data, **pairs, "scale": float(data.get("scale", 1))}, group=group)
        except (AttributeError, TypeError, ValueError) as error:
            raise ContractError(
                f"Cannot read an element ({error}). "
                "Its keys are matrix, translation, scale, permutations, shift, canvas and rewrite."
            ) from None

    def __repr__(self) -> str:
        return f"<Element: {self.describe()}>"

    def _map(self, vector: Array) -> Array:
        return vector if self.matrix is None else self.matrix @ vector

    def _map_pixels(self, pixels: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(map(round, self._map(np.array(pixels)).tolist())) if any(pixels) else pixels

    def _map_canvas(self, canvas: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if canvas is None or not self.on_grid or self.dim not in (None, len(canvas)):
            return canvas
        return tuple(map(abs, self._map_pixels(canvas)))


def matrix_of(g: Element) -> Array:
    """The element's matrix, spelt out where it is the identity."""
    if g.matrix is not None:
        return g.matrix
    if g.dim is None:
        raise ContractError("This element has no dimension. Give it a matrix or a group.")
    return np.eye(g.dim)
