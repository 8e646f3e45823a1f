"""What kind of value a law describes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from equipact.laws.base import Law


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a law says about its values. A new law has none of these unless it states them."""

    ignored: bool = False  # not checked at all
    opaque: bool = False  # any Python object, which only `act` understands
    invariant: bool = False  # numbers that only a permutation moves
    entrywise: bool = False  # of any shape, each entry multiplied by one number
    classes: bool = False  # class scores or numbers, which a reflection may swap
    position: bool = False  # coordinates that follow translations
    direction: bool = False  # a vector or a pseudovector
    lattice: bool = False  # one lattice vector to a row
    odd: bool = False  # gains a sign under reflections
    channels: Law | None = None  # the law at each pixel of an image or a volume
    tokens: bool = False  # the patches of an image, in a row
    on_canvas: bool = False  # measured from the corner of the input image
    manifold: bool = False  # an orientation: it has no mirror image, and a sum of two is none
    unsigned: bool = False  # v and -v are one value
    marks_real: bool | None = None  # for a mask, the value that marks a real entry
    index_into: str | None = None  # holds places along this axis
    index_along: str | None = None  # the name of an index's last axis
    graphs_along: str | None = None  # holds the graph of each place along this axis

    @property
    def pixels(self) -> bool:
        return self.channels is not None

    @property
    def mask(self) -> bool:
        return self.marks_real is not None

    @property
    def structural(self) -> bool:
        """Indices, graph numbers and masks, which have no nearby values."""
        return bool(self.index_into or self.graphs_along or self.mask)

    @property
    def spatial(self) -> bool:
        """Rows of Cartesian components, from which a frame can be built."""
        return self.position or self.direction or self.lattice
