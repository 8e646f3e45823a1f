"""Message passing in plain torch, and what the five layers share."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from equipact.contracts import Contract
from equipact.nn.graph.checks import check_rows
from equipact.nn.graph.edges import Edges
from equipact.utils.arguments import check_positive, whole_number

CHUNK_FLOATS = 4096 * 128  # 2 MB in float32: a few such arrays stay in a CPU's cache


def propagate(
    message: Callable[..., Sequence[Tensor]],
    edges: Edges,
    *,
    receivers: Sequence[Tensor] = (),
    senders: Sequence[Tensor] = (),
    along: Sequence[Tensor | None] = (),
    width: int,
) -> list[Tensor]:
    """Sum each result of `message(*receiver rows, *sender rows, *edge rows)` at the receivers.

    On a CPU the edges go in chunks, sized by the `width` of a message so that they stay in cache.
    """
    size = max(CHUNK_FLOATS // width, 64)
    if torch.is_grad_enabled():
        # The backward pass of each gather fills a whole node array; this keeps its cost linear.
        size = max(size, edges.nodes)
    columns = [edges.receiver, edges.sender, *along]
    chunks: list[Sequence[Tensor | None]] = [columns]
    if edges.pos.is_cpu and not torch.compiler.is_compiling() and len(edges.sender) > size:
        count = -(-len(edges.sender) // size)
        pieces = [[None] * count if rows is None else rows.split(size) for rows in columns]
        chunks = list(zip(*pieces, strict=True))
    sums: list[Tensor] = []
    for receiver, sender, *rows in chunks:
        assert receiver is not None and sender is not None
        parts = message(
            *[nodes.index_select(0, receiver) for nodes in receivers],
            *[nodes.index_select(0, sender) for nodes in senders],
            *rows,
        )
        # Under autocast, messages are narrower than positions; sums are kept wide.
        parts = [part.to(torch.promote_types(part.dtype, edges.pos.dtype)) for part in parts]
        sums = sums or [part.new_zeros(edges.nodes, *part.shape[1:]) for part in parts]
        for total, part in zip(sums, parts, strict=True):
            total.index_add_(0, receiver, part)
    return sums


def mean_displacement(edges: Edges, strength: Tensor, limit: float) -> Tensor:
    """The mean of r · strength over each node's edges, no term being longer than `limit`.

    With a cutoff, a count of edges would jump; the divisor is then 1 + the sum of the envelope.
    """
    weight = torch.ones_like(edges.squared()) if edges.envelope is None else edges.envelope
    displacement = scaled_with_max_norm(edges.vectors(), edges.lengths(), strength, limit)
    terms = torch.cat([displacement * weight, weight], dim=1)
    sums = terms.new_zeros(edges.nodes, terms.shape[1]).index_add(0, edges.receiver, terms)
    count = sums[:, -1:]
    return sums[:, :-1] / (count.clamp(min=1) if edges.envelope is None else count + 1)


def scaled_with_max_norm(vectors: Tensor, lengths: Tensor, factor: Tensor, limit: float) -> Tensor:
    """vectors · factor, shortened to `limit`. Clamping each component would break rotation."""
    most = limit / lengths
    return vectors * factor.to(vectors.dtype).clamp(-most, most)


def perceptron(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """Linear, SiLU, Linear."""
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


def init_basis_weights(linear: nn.Module, start: int, radial: int) -> None:
    """Give the columns that read a radial basis an output of unit variance.

    Only a few Gaussians are not zero at any distance, so the usual scaling by the number of inputs
    leaves a fresh network nearly blind to geometry, and slow to learn forces.
    """
    assert isinstance(linear, nn.Linear)
    nn.init.normal_(linear.weight.detach()[:, start : start + radial], std=math.pi**-0.25)


class GraphLayer(nn.Module):
    """The options, argument checks and contract that the five layers share."""

    def __init__(
        self, edge_features: int, cutoff: float | None, sum_divisor: float, dim: int
    ) -> None:
        super().__init__()
        check_positive(cutoff=cutoff, sum_divisor=sum_divisor)
        self.edge_features = whole_number("edge_features", edge_features, 0)
        self.cutoff = cutoff
        self.sum_divisor = sum_divisor
        self.dim = whole_number("dim", dim)

    def _edges(
        self, x: Tensor, graph: Tensor | Edges, attr: Tensor | None, offsets: Tensor | None
    ) -> Edges:
        if isinstance(graph, Edges):
            return graph.moved(x)
        forces = self.training and isinstance(x, Tensor) and x.is_leaf and x.requires_grad
        edges = Edges.build(x, graph, attr, offsets, self.cutoff, second_order=forces)
        width = self.edge_features
        check_rows("edge_attr", attr, len(edges.sender), width, f"edge_features={width}")
        return edges

    def _contract(self, nodes: Mapping[str, str], outputs: str | tuple[str, ...]) -> Contract:
        inputs = {
            **nodes,
            "edge_index": "index(atom, edge)",
            "edge_attr": "scalar[edge]",
            "offsets": "vector[edge]",
        }
        return Contract(f"E({self.dim}) * S(atom)", inputs=inputs, outputs=outputs)
