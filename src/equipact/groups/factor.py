"""The part of a group that a test element or a verdict is about."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

FactorKind: TypeAlias = Literal[
    "rotation",
    "mirror",
    "translation",
    "boost",
    "scale",
    "shift",
    "permutation",
    "padding",
    "quaternion sign",
    "combined",
    "continuous part",
    "discrete part",
    "generated group",
]


@dataclass(frozen=True)
class Factor:
    """A kind of transformation. Its `str` is the label in reports.

    `axis` is the axis that a permutation reorders. `off_grid` marks elements that move pixels off
    their grid, so that images must be interpolated.

    >>> str(Factor("permutation", "atom")), str(Factor("rotation", off_grid=True))
    ('permutation of atom', 'off-grid rotation')
    """

    kind: FactorKind
    axis: str | None = None
    off_grid: bool = False

    def __str__(self) -> str:
        return "off-grid " * self.off_grid + self.kind + (f" of {self.axis}" if self.axis else "")
