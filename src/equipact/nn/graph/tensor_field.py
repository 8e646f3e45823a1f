"""The Tensor Field Network's convolution: Clebsch-Gordan products with spherical harmonics."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.errors import ContractError, InputError
from equipact.laws import Law
from equipact.laws.coupling import clebsch_gordan, couples
from equipact.laws.harmonics import MAX_ORDER, spherical_harmonics
from equipact.nn.graph.checks import check_positions, check_positive, check_rows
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
    coupling: Tensor  # (harmonics, rows, components of the field), in float64

    @property
    def rows(self) -> list[int]:
        return [2 * order + 1 for order, _ in self.targets]


class TensorFieldLayer(GraphLayer):
    """One Tensor Field Network layer (Thomas et al.), with parity.

        m_ij = radial(d, a_ij) · (h_j ⊗ Y(r / d)),  one weight for each path and channel
        h_i <- gate(linear(h_i, Σ_j m_ij / degree)),  plus h_i for fields that both laws have

    h is (N, size of `in_law`) in e3nn's layout and x is (N, 3). Y has orders up to `max_order`.
    Scalars pass through SiLU, and each other field is scaled by the sigmoid of a scalar. The other
    options are those of `EGNNLayer`.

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
        degree: float = 1.0,
    ) -> None:
        super().__init__(edge_features, cutoff, degree, 3)
        check_positive(radial=radial)
        if not 0 <= max_order <= MAX_ORDER:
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
        targets, blocks = [], [np.zeros(((self.max_order + 1) ** 2, 0, 2 * order + 1))]
        for result, sign in self._targets:
            for n in range(self.max_order + 1):
                if couples(order, n, result) and parity * (-1) ** n == sign:
                    block = np.zeros((len(blocks[0]), 2 * result + 1, 2 * order + 1))
                    table = clebsch_gordan(order, n, result) * math.sqrt(2 * result + 1)
                    block[n**2 : (n + 1) ** 2] = table.transpose(1, 2, 0)
                    targets.append((result, sign))
                    blocks.append(block)
        return _Source(number, copies, tuple(targets), torch.from_numpy(np.concatenate(blocks, 1)))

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
        sums = propagate(
            self._message,
            edges,
            senders=[blocks[source.field] for source in self._sources],
            along=[edges.with_attr(edges.basis(self.radial)), self._harmonics(edges)],
            width=max(sum(source.rows) * source.copies for source in self._sources),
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

    def _harmonics(self, edges: Edges) -> Tensor:
        def compute() -> Tensor:
            orders = range(self.max_order + 1)
            y = torch.cat([spherical_harmonics(n, edges.directions()) for n in orders], dim=1)
            return y if edges.envelope is None else y * edges.envelope

        return edges.geometry(("harmonics", self.max_order), compute)

    def _message(self, *rows: Tensor) -> list[Tensor]:
        *blocks, basis, harmonics = rows
        weights = self.filter(basis).split(self._weights, dim=1)
        messages = []
        for source, block, weight in zip(self._sources, blocks, weights, strict=True):
            coupling = (source.coupling / self.degree).to(harmonics)
            kernel = (harmonics @ coupling.flatten(1)).unflatten(1, coupling.shape[1:])
            paths = [path for path, count in enumerate(source.rows) for _ in range(count)]
            weight = weight.unflatten(1, (len(source.targets), source.copies))
            weight = weight.index_select(1, torch.tensor(paths, device=weight.device))
            messages.append(torch.bmm(kernel, block) * weight)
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
