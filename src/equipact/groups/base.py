"""What every group offers, and the product of groups."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import ClassVar, Literal, final

import numpy as np

from equipact.errors import ContractError
from equipact.groups.closure import close
from equipact.groups.element import Array, Element
from equipact.groups.factor import Factor
from equipact.groups.wording import describe_matrix

MAX_DIM = 64

Kind = Literal["linear", "translation", "scale", "shift", "permutation"]
_KINDS: tuple[Kind, ...] = ("linear", "translation", "scale", "shift", "permutation")


@dataclass(frozen=True)
class Domain:
    """What probes must know of an input.

    `graphs[axis]` gives the graph of each position along that axis, `length` and `centre` place
    the points, and `canvas` is the image's (width, height), or a volume's (width, height, depth).
    """

    graphs: Mapping[str, Array] = field(default_factory=dict)
    length: float = 1.0
    centre: Array | None = None
    canvas: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Probe:
    """An element chosen to expose faults, and the factor that it tests. Not a uniform draw."""

    factor: Factor
    element: Element


class Group(ABC):
    """A set of transformations. Its `str` is text that `parse_group` reads back."""

    kind: ClassVar[Kind]

    @property
    def dim(self) -> int | None:
        """The dimension of the space that the group moves, if it moves one."""
        return None

    @property
    def factors(self) -> tuple[Group, ...]:
        return (self,)

    @property
    def is_finite(self) -> bool:
        """Whether `elements` can list the group without knowing an input."""
        return False

    @property
    def linear(self) -> Group | None:
        """The rotations, reflections and other matrices of this group."""
        parts = [factor for factor in self.factors if factor.kind == "linear"]
        return product(parts) if parts else None

    @property
    def translates(self) -> bool:
        return self.has("translation")

    @property
    def permuted_axes(self) -> tuple[str, ...]:
        return ()

    @property
    def label(self) -> Factor:
        """How a report names this factor of a product, when it is tested as a whole."""
        axis = next(iter(self.permuted_axes), None)
        return Factor("generated group" if self.kind == "linear" else self.kind, axis)

    @property
    def has_reflections(self) -> bool:
        return any(g.det < 0 for g in self.typical_elements())

    @property
    def keeps_grid(self) -> bool:
        """Whether every element maps pixels to pixels."""
        return all(g.on_grid for g in self.typical_elements())

    @property
    def margin(self) -> int:
        """How many pixels at each edge are not compared under a shift."""
        return max((factor.margin for factor in self.factors if factor is not self), default=0)

    def typical_elements(self) -> list[Element]:
        """Some rotations, reflections and other matrices, of every kind that the group has."""
        probes = self.linear.probes(np.random.default_rng(0), Domain(), 1) if self.linear else []
        return [probe.element for probe in probes]

    def generators(self) -> list[Array]:
        """The matrices that generate a finite group, in the order that `representation` takes."""
        raise ContractError(
            f"{self} has no finite list of generators. Use C(n), D(n), Cube or eq.generated."
        )

    def describe(self, matrix: Array) -> str:
        """One of the group's matrices in words."""
        linear = [part for part in self.factors if part.kind == "linear" and part is not self]
        return linear[0].describe(matrix) if len(linear) == 1 else describe_matrix(matrix)

    def has(self, kind: Kind) -> bool:
        return any(factor.kind == kind for factor in self.factors)

    def elements(self) -> tuple[Element, ...]:
        """Every element of a finite group, the identity first."""
        raise ContractError(
            f"The elements of {self} cannot be listed. Use a finite group, such as C(8) or D(4)."
        )

    def sample(self, rng: np.random.Generator) -> Element:
        """One draw from the uniform (Haar) distribution."""
        if not self.is_finite:
            raise ContractError(
                f"{self} has no uniform distribution. Sample its linear part, `.linear`."
            )
        elements = self.elements()
        return elements[rng.integers(len(elements))]

    @abstractmethod
    def probes(self, rng: np.random.Generator, domain: Domain, trials: int) -> list[Probe]:
        """Test elements, simplest first in each factor, with up to `trials` random ones."""

    @abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return str(self)

    def __mul__(self, other: Group) -> Group:
        return product((self, other)) if isinstance(other, Group) else NotImplemented


@final
@dataclass(frozen=True, repr=False)
class Product(Group):
    """All combinations of the elements of several groups."""

    parts: tuple[Group, ...]

    @property
    def factors(self) -> tuple[Group, ...]:
        return self.parts

    @property
    def dim(self) -> int | None:
        return next((part.dim for part in self.parts if part.dim), None)

    @property
    def is_finite(self) -> bool:
        return all(part.is_finite for part in self.parts)

    @property
    def permuted_axes(self) -> tuple[str, ...]:
        return tuple(axis for part in self.parts for axis in part.permuted_axes)

    def generators(self) -> list[Array]:
        return [matrix for part in self.parts for matrix in part.generators()]

    def elements(self) -> tuple[Element, ...]:
        if not self.is_finite:
            return super().elements()
        matrices = [g.matrix for part in self.parts for g in part.elements()]
        return tuple(Element(matrix, group=self) for matrix in close(np.array(matrices)))

    def probes(self, rng: np.random.Generator, domain: Domain, trials: int) -> list[Probe]:
        by_part = [part.probes(rng, domain, trials) for part in self.parts]
        probes = [probe for found in by_part for probe in found]
        # A shift has no meaning on the canvas of an image that was rotated off the grid.
        usable = [
            [probe.element for probe in found if probe.element.on_grid or not self.has("shift")]
            for found in by_part
        ]
        generic = [elements[-1] for elements in usable if elements]
        if len(generic) > 1:
            probes.append(Probe(Factor("combined"), reduce(operator.matmul, generic)))
        return [Probe(probe.factor, replace(probe.element, group=self)) for probe in probes]

    def __str__(self) -> str:
        names = [str(part) for part in self.parts]
        for rotations, motions in (("O", "E"), ("SO", "SE")):
            if names[:2] == [f"{rotations}({self.dim})", f"T({self.dim})"]:
                names[:2] = [f"{motions}({self.dim})"]
        return " * ".join(names)


def product(groups: Iterable[Group]) -> Group:
    """The product, with its factors in one fixed order, so that equal groups compare equal."""
    distinct = dict.fromkeys(factor for group in groups for factor in group.factors)
    parts = sorted(distinct, key=lambda factor: _KINDS.index(factor.kind))
    # The default Shift has no `dim`, since it sets the size of no law, but its images are planar.
    dims = {part: part.dim or 2 for part in parts if part.dim or part.kind == "shift"}
    if len(set(dims.values())) > 1:
        remedy = "For a planar group in 3-D, give its axis, as in C(4, axis=z)."
        if any(part.kind == "shift" for part in parts):
            remedy = "Write D(4) * Shift(1), Cube(48) * Shift(1, dim=3) or O(1) * Shift(1, dim=1)."
        found = ", ".join(f"{part} in {dim}" for part, dim in dims.items())
        raise ContractError(f"The factors act in different dimensions: {found}. {remedy}")
    return parts[0] if len(parts) == 1 else Product(tuple(parts))
