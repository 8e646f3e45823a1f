"""The part of a group that a test element or a verdict is about."""

from typing import Literal, TypeAlias

FactorKind: TypeAlias = Literal[
    "rotation",
    "mirror",
    "translation",
    "scale",
    "shift",
    "permutation",
    "combined",
    "continuous part",
    "discrete part",
    "generated group",
]


class Factor(str):  # A str only until the auditor and the data check stop treating it as one.
    """A kind of transformation. Its `str` is the label in reports.

    `axis` is the axis that a permutation reorders. `off_grid` marks elements that move pixels off
    their grid, so that images must be interpolated.

    >>> str(Factor("permutation", "atom")), str(Factor("rotation", off_grid=True))
    ('permutation of atom', 'off-grid rotation')
    """

    kind: FactorKind
    axis: str | None = None
    off_grid: bool = False

    def __new__(cls, kind: str, axis: str | None = None, off_grid: bool = False) -> "Factor":
        self = super().__new__(cls, "off-grid " * off_grid + kind + (f" of {axis}" if axis else ""))
        vars(self).update(kind=kind, axis=axis, off_grid=off_grid)
        return self

    @classmethod
    def parse(cls, label: str) -> "Factor":
        """Read the label in a stored report."""
        kind, _, axis = label.removeprefix("off-grid ").partition(" of ")
        return cls(kind, axis or None, label.startswith("off-grid "))
