"""What a potential does where it has no data: at very short range, and as an atom is pulled away.

Neither part has weights, and neither changes the energy of a usual training structure.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from equipact.nn.graph.edges import Edges

Table = Sequence[Sequence[float]]  # a value for each pair of species

# Ziegler, Biersack and Littmark (1985): the screening function's terms, and its length in Å.
_ZBL = ((0.18175, 3.19980), (0.50986, 0.94229), (0.28022, 0.40290), (0.02817, 0.20162))
_ZBL_LENGTH, _ZBL_POWER = 0.46850, 0.23
_COULOMB = 14.399645  # eV Å
_HANDOVER = 0.2  # of the onset: about how much further the network sees a pair close in


class _PairTerm(nn.Module):
    table: Tensor

    def __init__(self, table: Table) -> None:
        super().__init__()
        self.register_buffer("table", torch.tensor(table, dtype=torch.float64), persistent=False)

    def _on_edges(self, edges: Edges, species: Tensor) -> Tensor:
        sender, receiver = (species.index_select(0, end) for end in (edges.sender, edges.receiver))
        values = self.table.to(edges.pos.dtype).flatten()
        return values.index_select(0, sender * len(self.table) + receiver)[:, None]


class RepulsiveCore(_PairTerm):
    """Hands a pair over from the network to ZBL's screened nuclear repulsion, inside its onset.

    With w a fifth of the onset and t = tanh((onset - d) / w), the pair adds t³ ZBL(d), and the
    network sees the distance onset - w t. So the network is never asked about a distance far below
    its data, and cannot dig a hole there. Both are continuous with two derivatives.
    """

    def forward(self, edges: Edges, species: Tensor, z: Tensor) -> tuple[Edges, Tensor | None]:
        """The edges for the network, and each atom's energy in eV unless all are zero."""
        onset, d = self._on_edges(edges, species), edges.lengths()
        if not torch.compiler.is_compiling() and not (d < onset).any():
            return edges, None
        width = _HANDOVER * onset
        depth = (onset - d).clamp(min=0)
        t = (depth / width).tanh()
        a, b = (
            z.to(d.dtype).index_select(0, end)[:, None] for end in (edges.sender, edges.receiver)
        )
        x = d * (a**_ZBL_POWER + b**_ZBL_POWER) / _ZBL_LENGTH
        shares, rates = d.new_tensor(_ZBL).unbind(1)
        screening = (shares * (-rates * x).exp()).sum(1, keepdim=True)
        halves = (_COULOMB / 2 * a * b / d * screening * t**3)[:, 0]
        energies = d.new_zeros(edges.nodes).index_add(0, edges.receiver, halves)
        stretch = edges.vectors() * ((depth - width * t) / d)
        offsets = -stretch if edges.offsets is None else edges.offsets - stretch
        return replace(edges, offsets=offsets, _of_geometry={}).with_envelope(), energies


class Bonding(_PairTerm):
    """How far each atom is bound: 1 with the neighbors that training atoms have, and 0 with none.

    s = 1 - (1 - min(n / full, 1))², where n = Σ_j `neighbor_weight`. Its slope is continuous.
    """

    def __init__(self, reach: Table, full: float) -> None:
        super().__init__(reach)
        self.full = full

    def forward(self, edges: Edges, species: Tensor) -> Tensor | None:
        """s for each atom, unless all are 1."""
        assert edges.cutoff is not None
        weights = neighbor_weight(edges.lengths(), self._on_edges(edges, species), edges.cutoff)
        count = weights.new_zeros(edges.nodes).index_add(0, edges.receiver, weights[:, 0])
        if not torch.compiler.is_compiling() and (count >= self.full).all():
            return None
        bound: Tensor = 1 - (1 - count.double() / self.full).clamp(min=0) ** 2
        return bound


def neighbor_weight(d: Tensor, reach: Tensor, cutoff: float) -> Tensor:
    """((cutoff - d) / (cutoff - reach))³, which is 1 at the reach of a bond."""
    weight: Tensor = ((cutoff - d).clamp(min=0) / (cutoff - reach)) ** 3
    return weight
