"""A checked neighbor list and its geometry, computed once and shared by a network's layers."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from equipact.errors import InputError
from equipact.nn.arguments import check_tensor
from equipact.nn.autograd import plain_autograd
from equipact.nn.graph.checks import check_positions, check_range
from equipact.nn.graph.pairs import opposite_pairs

SOFTENING = 1e-6  # added to d² under a root, so that coincident points have finite derivatives
OPEN_RANGE = 10.0  # what the radial basis spans where there is no cutoff

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Edges:
    """Directed edges j -> i, with r = x_i - (x_j + offset) and d = |r|.

    `envelope` is (1 - (d / cutoff)⁴)³, which goes to zero with two derivatives at the cutoff.
    It stays with the positions that the graph was built on, even after a layer has moved them.
    """

    sender: Tensor
    receiver: Tensor
    pos: Tensor
    attr: Tensor | None = None
    offsets: Tensor | None = None
    cutoff: float | None = None
    envelope: Tensor | None = None
    second_order: bool = False  # a guess that forces will be trained on; it affects only speed
    from_cell: bool = False  # offsets are shifts @ cell, so opposite ones change together
    _of_geometry: dict[Hashable, Any] = field(default_factory=dict)
    _of_topology: dict[Hashable, Any] = field(default_factory=dict)

    @staticmethod
    def build(
        pos: Tensor,
        edge_index: Tensor,
        attr: Tensor | None = None,
        offsets: Tensor | None = None,
        cutoff: float | None = None,
        *,
        second_order: bool = False,
        from_cell: bool = False,
    ) -> "Edges":
        check_positions("x", pos)
        sender, receiver = check_edge_index(edge_index, len(pos))
        if offsets is not None:
            check_tensor("offsets", offsets)
            if offsets.shape != (shape := (len(sender), pos.shape[1])):
                raise InputError(f"offsets needs shape {shape}, got {tuple(offsets.shape)}.")
        edges = Edges(sender, receiver, pos, attr, offsets, cutoff, None, second_order, from_cell)
        return edges.with_envelope()

    def with_envelope(self) -> "Edges":
        if self.cutoff is None:
            return self
        inside = (1 - (self.squared() / self.cutoff**2).square()).clamp(min=0)
        return replace(self, envelope=inside**3)

    @property
    def nodes(self) -> int:
        return self.pos.shape[0]

    def moved(self, pos: Tensor) -> "Edges":
        """The same edges between new positions."""
        return self if pos is self.pos else replace(self, pos=pos, _of_geometry={})

    def geometry(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute something once for these positions."""
        return _once(self._of_geometry, key, compute)

    def topology(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute something once for this edge list."""
        return _once(self._of_topology, key, compute)

    def vectors(self) -> Tensor:
        """r, as (E, dim)."""

        def compute() -> Tensor:
            r = self.pos.index_select(0, self.receiver) - self.pos.index_select(0, self.sender)
            return r if self.offsets is None else r - self.offsets

        return self.geometry("vectors", compute)

    def squared(self) -> Tensor:
        """d², as (E, 1)."""
        return self.geometry("squared", lambda: self.vectors().square().sum(1, keepdim=True))

    def lengths(self) -> Tensor:
        """d, as (E, 1)."""
        return self.geometry("lengths", lambda: (self.squared() + SOFTENING).sqrt())

    def directions(self) -> Tensor:
        """r / d, as (E, dim); zero between coincident points."""
        return self.geometry("directions", lambda: self.vectors() / self.lengths())

    def basis(self, size: int) -> Tensor:
        """Gaussians of d, evenly spaced up to the cutoff and as wide as their spacing."""
        return self.geometry(("basis", size), lambda: self._gaussians(self.lengths(), size))

    def _gaussians(self, lengths: Tensor, size: int) -> Tensor:
        spacing = (self.cutoff or OPEN_RANGE) / size
        centers = torch.arange(1, size + 1, dtype=self.pos.dtype, device=self.pos.device)
        # The floor keeps subnormal numbers, which are slow, out of the matrix products.
        return (-0.5 * (lengths / spacing - centers).square()).clamp(min=-40).exp()

    def filter_inputs(self, size: int) -> tuple[Tensor, Tensor | None]:
        """The radial basis and edge features, and each edge's row of them (None: its own number).

        Two opposite edges share a row, which halves the work of a radial filter.
        """
        pairs = self.pairs()
        if pairs is None:
            return self.with_attr(self.basis(size)), None
        first, pair = pairs

        def compute() -> Tensor:
            return self._gaussians(self.lengths().index_select(0, first), size)

        return self.geometry(("basis of pairs", size), compute), pair

    def with_attr(self, columns: Tensor) -> Tensor:
        """`columns`, followed by the edge features."""
        if self.attr is None:
            return columns
        return torch.cat([columns, self.attr.to(columns.dtype)], dim=1)

    def pairs(self) -> tuple[Tensor, Tensor] | None:
        """One edge of each two opposite ones, and each edge's pair, if they may share a filter."""
        return self.topology("pairs", self._pairs)

    def _pairs(self) -> tuple[Tensor, Tensor] | None:
        if self.attr is not None or torch.compiler.is_compiling():
            return None
        if self.offsets is None:
            return opposite_pairs(self.sender, self.receiver, None)
        if not plain_autograd(self.offsets) or (self.offsets.requires_grad and not self.from_cell):
            return None  # each edge's own derivative may be wanted
        return opposite_pairs(self.sender, self.receiver, self.offsets.detach())


def check_edge_index(edge_index: Tensor, nodes: int) -> tuple[Tensor, Tensor]:
    """Return the senders and the receivers."""
    if not isinstance(edge_index, Tensor):
        raise InputError(
            f"edge_index must be a (2, edges) tensor, got {type(edge_index).__name__}. "
            "Join senders and receivers with torch.stack."
        )
    if edge_index.ndim != 2 or edge_index.shape[0] != 2:
        raise InputError(
            f"edge_index needs shape (2, edges), got {tuple(edge_index.shape)}. "
            "If each row is one edge, transpose it."
        )
    remedy = "Nodes are numbered from 0, through the whole batch."
    checked = check_range("edge_index", edge_index, nodes, remedy)
    return checked[0].contiguous(), checked[1].contiguous()


def _once(store: dict[Hashable, Any], key: Hashable, compute: Callable[[], T]) -> T:
    if key not in store:
        store[key] = compute()
    value: T = store[key]
    return value
