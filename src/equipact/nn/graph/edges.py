"""A checked edge list with its geometry, computed once and shared by the layers of a network."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from equipact.errors import InputError
from equipact.nn.arguments import check_tensor
from equipact.nn.autograd import plain_autograd
from equipact.nn.graph.checks import check_positions, check_range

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
        if cutoff is None:
            return edges
        inside = (1 - (edges.squared() / cutoff**2).square()).clamp(min=0)
        return replace(edges, envelope=inside**3)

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

        def compute() -> Tensor:
            spacing = (self.cutoff or OPEN_RANGE) / size
            centres = torch.arange(1, size + 1, dtype=self.pos.dtype, device=self.pos.device)
            # The floor keeps subnormal numbers, which are slow, out of the matrix products.
            return (-0.5 * (self.lengths() / spacing - centres).square()).clamp(min=-40).exp()

        return self.geometry(("basis", size), compute)

    def with_attr(self, columns: Tensor) -> Tensor:
        """`columns`, followed by the edge features."""
        if self.attr is None:
            return columns
        return torch.cat([columns, self.attr.to(columns.dtype)], dim=1)

    def one_way(self) -> "Edges | None":
        """One edge of each two opposite ones; None unless all pair up and carry no features."""
        if self.attr is not None or torch.compiler.is_compiling():
            return None
        half = self.topology("one way", self._half)
        if half is None:
            return None

        def compute() -> Edges:
            offsets, envelope = (
                None if rows is None else rows.index_select(0, half)
                for rows in (self.offsets, self.envelope)
            )
            sender, receiver = self.sender[half], self.receiver[half]
            return Edges(sender, receiver, self.pos, None, offsets, self.cutoff, envelope)

        return self.geometry("one way", compute)

    def _half(self) -> Tensor | None:
        if self.offsets is not None and (
            not plain_autograd(self.offsets) or (self.offsets.requires_grad and not self.from_cell)
        ):
            return None  # each edge's own derivative may be wanted
        forward, backward = self.sender < self.receiver, self.sender > self.receiver
        there = [self.sender * self.nodes + self.receiver]
        back = [self.receiver * self.nodes + self.sender]
        if self.offsets is not None:
            for axis in self.offsets.detach().unbind(1):
                undecided = ~(forward | backward)
                forward = forward | (undecided & (axis > 0))
                backward = backward | (undecided & (axis < 0))
                there.append(axis)
                back.append(-axis)
        if not bool((forward | backward).all()):
            return None
        ours, theirs = _sorted([k[forward] for k in there]), _sorted([k[backward] for k in back])
        paired = all(torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))
        return forward.nonzero()[:, 0] if paired else None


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


def _sorted(columns: list[Tensor]) -> list[Tensor]:
    """Sort the rows of a table that is given by its columns."""
    for key in range(len(columns)):
        order = columns[key].argsort(stable=True)
        columns = [column[order] for column in columns]
    return columns
