"""The Tensor Field Network's convolution: Clebsch-Gordan products with spherical harmonics."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.errors import ContractError, InputError
from equipact.laws import Law
from equipact.laws.coupling import clebsch_gordan, couples
from equipact.laws.harmonics import MAX_ORDER
from equipact.nn.arguments import check_counts, whole_number
from equipact.nn.graph.bundles import Bundles
from equipact.nn.graph.checks import check_positions, check_rows
from equipact.nn.graph.edges import Edges
from equipact.nn.graph.passing import GraphLayer, propagate
from equipact.nn.typed.fields import packed, spherical_fields, split_fields

_RADIAL_HIDDEN = 32
_SCALAR = (0, 1)

Irrep = tuple[int, int]  # order and parity


@dataclass(frozen=True)
class _Source:
    """The paths from one input field. Each ends in 2l + 1 rows of the field's message."""

    field: int
    copies: int
    targets: tuple[Irrep, ...]
    coupling: Tensor  # (harmonics, components of the field × rows), in float64
    diagonal: Tensor  # of all (row, path) pairs, those where the row belongs to the path

    @property
    def rows(self) -> list[int]:
        return [2 * order + 1 for order, _ in self.targets]


class TensorFieldLayer(GraphLayer):
    """One Tensor Field Network layer (Thomas et al.), with parity.

        m_ij = radial(d, a_ij) · (h_j ⊗ Y(r / d)) / sqrt(1 + mean h_j²)
        h_i <- gate(linear(h_i, Σ_j m_ij / sum_divisor)),  plus h_i for fields that both laws have

    h is (N, size of `in_law`) in e3nn's layout and x is (N, 3). Y has orders up to `max_order`.
    `radial` gives a weight for each path and channel. The root bounds what a node sends, so that
    depth cannot make features explode. Scalars pass through SiLU, and each other field is scaled
    by the sigmoid of a scalar. The other options are those of `EGNNLayer`.

    >>> layer = TensorFieldLayer("4*scalar", 'irreps("4x0e+2x1o+1x2e")', cutoff=5.0)
    >>> tuple(layer(torch.randn(3, 4), torch.randn(3, 3), torch.tensor([[0, 1], [1, 0]])).shape)
    (3, 15)
    """

    def __init__(
        self,
        in_law: str | Law,
        out_law: str | Law,
        *,
        max_order: int = 2,
        edge_features: int = 0,
        radial: int = 16,
        cutoff: float | None = None,
        sum_divisor: float = 1.0,
    ) -> None:
        super().__init__(edge_features, cutoff, sum_divisor, 3)
        check_counts(radial=radial)
        if whole_number("max_order", max_order, 0) > MAX_ORDER:
            raise InputError(f"max_order must be from 0 to {MAX_ORDER}, got {max_order}.")
        self.in_law, self.out_law = packed(in_law), packed(out_law)
        self.max_order, self.radial = max_order, radial
        self._inputs = spherical_fields(self.in_law, "TensorFieldLayer")
        self._outputs = spherical_fields(self.out_law, "TensorFieldLayer")
        self._gates = [0 if field[1:] == _SCALAR else field[0] for field in self._outputs]
        widths = {_SCALAR: sum(self._gates)}
        for copies, order, parity in self._outputs:
            widths[order, parity] = widths.get((order, parity), 0) + copies
        self._targets = list(widths)
        self._ladder = [_rung(order) for order in range(1, max_order)]
        sources = [self._source(number) for number in range(len(self._inputs))]
        self._sources = [source for source in sources if source.targets]
        self._weights = [len(source.targets) * source.copies for source in self._sources]
        self.mix = nn.ModuleList(self._mixer(target, width) for target, width in widths.items())
        first = nn.Linear(radial + edge_features, _RADIAL_HIDDEN)
        last = nn.Linear(_RADIAL_HIDDEN, sum(self._weights), bias=False)
        nn.init.normal_(first.weight)
        nn.init.normal_(last.weight, std=_RADIAL_HIDDEN**-0.5)
        self.filter = nn.Sequential(first, nn.SiLU(), last)

    def _source(self, number: int) -> _Source:
        copies, order, parity = self._inputs[number]
        targets, blocks = [], [np.zeros(((self.max_order + 1) ** 2, 2 * order + 1, 0))]
        for result, sign in self._targets:
            for n in range(self.max_order + 1):
                if couples(order, n, result) and parity * (-1) ** n == sign:
                    block = np.zeros((*blocks[0].shape[:2], 2 * result + 1))
                    table = clebsch_gordan(order, n, result) * math.sqrt(2 * result + 1)
                    block[n**2 : (n + 1) ** 2] = table.transpose(1, 0, 2)
                    targets.append((result, sign))
                    blocks.append(block)
        coupling = torch.from_numpy(np.concatenate(blocks, 2) / self.sum_divisor).flatten(1)
        paths = [path for path, (result, _) in enumerate(targets) for _ in range(2 * result + 1)]
        diagonal = [row * len(targets) + path for row, path in enumerate(paths)]
        return _Source(number, copies, tuple(targets), coupling, torch.tensor(diagonal))

    def _mixer(self, target: Irrep, width: int) -> nn.Linear:
        fan_in = sum(source.copies * source.targets.count(target) for source in self._sources)
        if not fan_in:
            name = f"{target[0]}{'e' if target[1] > 0 else 'o'}"
            raise ContractError(
                f"No product of {self.in_law} with harmonics up to order {self.max_order} is a "
                f"{name}, which {self.out_law} {'' if target != _SCALAR else 'or its gates '}"
                "would need. Raise max_order, or make the missing type in an earlier layer."
            )
        fan_in += sum(field[0] for field in self._inputs if field[1:] == target)
        linear = nn.Linear(fan_in, width, bias=target == _SCALAR)
        nn.init.normal_(linear.weight, std=fan_in**-0.5)
        return linear

    @property
    def contract(self) -> Contract:
        nodes = {"h": str(self.in_law["atom"]), "x": "point[atom]"}
        return self._contract(nodes, str(self.out_law["atom"]))

    def extra_repr(self) -> str:
        return f"{self.in_law} -> {self.out_law}"

    def forward(
        self,
        h: Tensor,
        x: Tensor,
        edge_index: Tensor | Edges,
        edge_attr: Tensor | None = None,
        *,
        offsets: Tensor | None = None,
    ) -> Tensor:
        check_positions("x", x, 3)
        edges = self._edges(x, edge_index, edge_attr, offsets)
        shapes = [(copies, 2 * order + 1) for copies, order, _ in self._inputs]
        check_rows("h", h, edges.nodes, sum(a * b for a, b in shapes), "this in_law")
        # Inside the layer channels come last, where products and sums over them are fastest.
        blocks = [block.mT.contiguous() for block in split_fields("h", h, shapes, self.in_law)]
        bundles = Bundles.of(edges)
        key = ("bundled", self.radial, self.max_order)
        along = edges.geometry(key, lambda: self._geometry(edges, bundles))
        widest = max(blocks[s.field].shape[1] * len(s.targets) * s.copies for s in self._sources)
        damping = (1 + h.square().mean(1)).rsqrt().view(-1, 1, 1, 1)
        sums = propagate(
            partial(self._message, [block.unsqueeze(2) * damping for block in blocks]),
            Edges(bundles.receiver, bundles.receiver, x),
            along=[bundles.senders, *along],
            width=widest * bundles.slots.shape[1],
        )
        arrived: dict[Irrep, list[Tensor]] = {target: [] for target in self._targets}
        for field, block in zip(self._inputs, blocks, strict=True):
            arrived.get(field[1:], []).append(block)
        for source, total in zip(self._sources, sums, strict=True):
            for target, part in zip(source.targets, total.split(source.rows, dim=1), strict=True):
                arrived[target].append(part)
        mixed = [
            mix(torch.cat(parts, 2)) for mix, parts in zip(self.mix, arrived.values(), strict=True)
        ]
        return self._gated(dict(zip(self._targets, mixed, strict=True)), blocks).to(h.dtype)

    def _geometry(self, edges: Edges, bundles: Bundles) -> list[Tensor]:
        """The filter's input and Y, slot by slot. Y carries the envelope, and so masks padding."""
        direction = edges.directions()
        y = [torch.ones_like(direction[:, :1]) if edges.envelope is None else edges.envelope]
        if self.max_order:
            y.append(y[0] * math.sqrt(3) * direction)
        for rung in self._ladder:
            y.append((y[-1][:, :, None] * direction[:, None]).flatten(1) @ rung.to(direction))
        inputs = edges.with_attr(edges.basis(self.radial))
        return [bundles.gather(inputs), bundles.gather(torch.cat(y, dim=1))]

    def _message(
        self, blocks: list[Tensor], senders: Tensor, inputs: Tensor, harmonics: Tensor
    ) -> list[Tensor]:
        """Sum each bundle's messages, by one product over its slots and a field's components.

        That product pairs every row with every path. Doing too much in one large product, and
        keeping the diagonal, is several times faster than a small product on each edge.
        """
        weights = self.filter(inputs.flatten(0, 1)).split(self._weights, dim=1)
        count, size = senders.shape
        senders, harmonics = senders.flatten(), harmonics.flatten(0, 1)
        messages = []
        for source, weight in zip(self._sources, weights, strict=True):
            sent = blocks[source.field].index_select(0, senders)
            paths, rows, inner = len(source.targets), sum(source.rows), size * sent.shape[1]
            weighted = sent * weight.view(-1, 1, paths, source.copies)
            kernel = (harmonics @ source.coupling.to(harmonics)).view(count, inner, rows)
            pairs = torch.bmm(kernel.mT, weighted.view(count, inner, paths * source.copies))
            pairs = pairs.view(count, rows * paths, source.copies)
            messages.append(pairs.index_select(1, source.diagonal.to(pairs.device)))
        return messages

    def _gated(self, mixed: dict[Irrep, Tensor], before: list[Tensor]) -> Tensor:
        gate_count = sum(self._gates)
        gates = mixed[_SCALAR][..., :gate_count].sigmoid().split(self._gates, dim=2)
        taken = dict.fromkeys(mixed, 0) | {_SCALAR: gate_count}
        parts = []
        for field, gate in zip(self._outputs, gates, strict=True):
            copies, target = field[0], field[1:]
            block = mixed[target].narrow(2, taken[target], copies)
            taken[target] += copies
            block = F.silu(block) if target == _SCALAR else block * gate
            if field in self._inputs:
                block = block + before[self._inputs.index(field)]
            parts.append(block.mT.flatten(1))
        return torch.cat(parts, dim=1)


def _rung(order: int) -> Tensor:
    """The matrix that takes the flattened Y_l(u) ⊗ u to Y_(l+1)(u)."""
    table = clebsch_gordan(order, 1, order + 1)
    # Along the polar axis only the middle harmonic is not zero, and it is sqrt(2l + 1).
    scale = math.sqrt((2 * order + 3) / (2 * order + 1)) / table[order, 1, order + 1]
    return torch.from_numpy(scale * table).flatten(0, 1)
