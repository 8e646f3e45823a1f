"""The Tensor Field Network's layer, built on tensor products with spherical harmonics."""

import itertools
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.errors import ContractError, InputError
from equipact.laws import Law
from equipact.laws.coupling import couples
from equipact.laws.harmonics import MAX_ORDER
from equipact.nn.graph.activation import silu
from equipact.nn.graph.checks import check_positions, check_rows
from equipact.nn.graph.convolution import Field, convolution_form, coupling_table
from equipact.nn.graph.edges import Edges
from equipact.nn.graph.harmonics import EdgeHarmonics
from equipact.nn.graph.passing import GraphLayer
from equipact.nn.kernels.forms import Form
from equipact.nn.kernels.multilinear import contract
from equipact.nn.typed.fields import packed, spherical_fields, split_fields
from equipact.utils.arguments import check_counts, whole_number

_RADIAL_HIDDEN = 32
_SCALAR = (0, 1)

Irrep = tuple[int, int]  # order and parity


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
        self._harmonics = EdgeHarmonics(max_order)
        self._messages, self._form = self._convolution()
        self.mix = nn.ModuleList(self._mixer(target, width) for target, width in widths.items())
        first = nn.Linear(radial + edge_features, _RADIAL_HIDDEN)
        last = nn.Linear(_RADIAL_HIDDEN, self._form.widths[0], bias=False)
        nn.init.normal_(first.weight)
        nn.init.normal_(last.weight, std=_RADIAL_HIDDEN**-0.5)
        self.filter = nn.Sequential(first, nn.SiLU(), last)

    def _convolution(self) -> tuple[list[Field], Form]:
        """The field that each path ends in, and the form of all paths."""
        harmonics = [(1, n, (-1) ** n) for n in range(self.max_order + 1)]
        messages: list[Field] = []
        couplings = []
        for number, (copies, order, parity) in enumerate(self._inputs):
            for (result, sign), (_, n, mirror) in itertools.product(self._targets, harmonics):
                if couples(order, n, result) and parity * mirror == sign:
                    table = coupling_table(order, n, result) / self.sum_divisor
                    couplings.append((number, n, len(messages), table))
                    messages.append((copies, result, sign))
        fields = [self._inputs, harmonics, messages]
        return messages, convolution_form(fields, couplings, channels_last=True)

    def _mixer(self, target: Irrep, width: int) -> nn.Linear:
        fan_in = sum(field[0] for field in self._messages if field[1:] == target)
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
        sent = torch.cat([block.flatten(1) for block in blocks], dim=1)
        sent = sent * (1 + h.square().mean(1, keepdim=True)).rsqrt()
        inputs, pair = edges.filter_inputs(self.radial)
        hidden, last = silu(self.filter[0](inputs)), cast(Tensor, self.filter[2].weight)
        harmonics = edges.geometry(
            ("harmonics", self.max_order),
            lambda: self._harmonics(edges.directions(), edges.envelope),
        )
        indices = (pair, edges.sender, None, edges.receiver)
        total = contract(self._form, [hidden, sent, harmonics], indices, edges.nodes, last)
        sums = total.split(self._form.layouts[-1].sizes, dim=1)
        arrived: dict[Irrep, list[Tensor]] = {target: [] for target in self._targets}
        for field, block in zip(self._inputs, blocks, strict=True):
            arrived.get(field[1:], []).append(block)
        for (copies, order, parity), part in zip(self._messages, sums, strict=True):
            arrived[order, parity].append(part.unflatten(1, (2 * order + 1, copies)))
        mixed = [
            mix(torch.cat(parts, 2)) for mix, parts in zip(self.mix, arrived.values(), strict=True)
        ]
        return self._gated(dict(zip(self._targets, mixed, strict=True)), blocks).to(h.dtype)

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
