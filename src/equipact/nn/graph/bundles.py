"""Edges in equal bundles that share a receiver, so that one matrix product sums a bundle."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from equipact.nn.graph.edges import Edges

_SIZES = (1, 2, 4, 8, 12, 16, 20, 24, 32, 48, 64)
_COMPILED_SIZE = 8
_BUNDLE_COST = 6  # what a bundle costs beyond its slots, in slots


@dataclass(frozen=True)
class Bundles:
    """Each node's incoming edges, in B rows of K slots. Only its last row has empty slots."""

    slots: Tensor  # (B, K): an edge, or the number of edges where the slot is empty
    senders: Tensor  # (B, K); the receiver itself where the slot is empty
    receiver: Tensor  # (B,)

    @staticmethod
    def of(edges: Edges) -> "Bundles":
        return edges.topology("bundles", lambda: _bundle(edges))

    def gather(self, rows: Tensor) -> Tensor:
        """(E, width) -> (B, K, width), with zeros in the empty slots."""
        padded = F.pad(rows, (0, 0, 0, 1))
        return padded.index_select(0, self.slots.flatten()).view(*self.slots.shape, rows.shape[1])


def _bundle(edges: Edges) -> Bundles:
    receiver, count = edges.receiver, len(edges.receiver)
    degree = receiver.new_zeros(edges.nodes).index_add(0, receiver, torch.ones_like(receiver))
    if torch.compiler.is_compiling():
        # Shapes may not depend on the degrees, so leave room for the worst case.
        size, total = _COMPILED_SIZE, count // _COMPILED_SIZE + edges.nodes
    else:
        sizes = receiver.new_tensor(_SIZES)
        totals = ((degree[:, None] + sizes - 1) // sizes).sum(0)
        best = int((totals * (sizes + _BUNDLE_COST)).argmin())
        size, total = _SIZES[best], int(totals[best])
    empty = -degree % size
    ordered, order = receiver.sort(stable=True)
    numbers = torch.arange(count, device=receiver.device)
    place = numbers + (empty.cumsum(0) - empty)[ordered]
    slots = receiver.new_full((total * size,), count).index_copy(0, place, order).view(total, size)
    owner = F.pad(receiver, (0, 1))[slots[:, 0]]
    senders = torch.where(slots < count, F.pad(edges.sender, (0, 1))[slots], owner[:, None])
    return Bundles(slots, senders, owner)
