"""The edge network of the EGNN and the plain GNN, with a hand-written backward pass for CPUs.

    m = s · silu(W₂ silu(W₁ [h_i, h_j, e] + b₁) + b₂),    s = gate(m) · envelope
    strength = w₄ · silu(W₃ m + b₃)

W₁ is applied to nodes, not edges. Edges go in chunks that stay in cache; `embedding_bag` gathers
and adds, or scales and sums, in one pass; and only pre-activations that cost a matrix product are
kept for the backward pass. Whatever that pass cannot do (higher derivatives, vmap, forward mode,
compilation, autocast, other devices) goes through the same formula in ordinary operations.
"""

# Torch 2.9's compiler fails on a nested function's `X | None` unless it is left unevaluated.
from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from equipact.nn.autograd import plain_autograd
from equipact.nn.graph.activation import silu
from equipact.nn.graph.edges import Edges
from equipact.nn.graph.passing import CHUNK_FLOATS, propagate


class Operands(NamedTuple):
    """Everything that the edge network is differentiated by."""

    projected: Tensor  # (N, 2H): W₁'s receiver part of h, with b₁, then its sender part
    inputs: Tensor  # e, (E, K)
    envelope: Tensor | None  # (E, 1)
    w1: Tensor  # W₁'s edge part, (H, K)
    w2: Tensor
    b2: Tensor
    w_gate: Tensor | None
    b_gate: Tensor | None
    w3: Tensor | None
    b3: Tensor | None
    w4: Tensor | None


class _Chunk(NamedTuple):
    rows: slice
    ends: Tensor  # (E, 2): the rows of `projected`, seen as (2N, H), that each edge adds up
    counting: Tensor  # 0, 1, ..., E - 1
    run_starts: Tensor  # where each run of edges with the same receiver starts
    run_receivers: Tensor


def edge_network(edges: Edges, operands: Operands) -> tuple[Tensor, Tensor | None]:
    """Return Σ_j m_ij as (N, H) and, if W₃ is given, each edge's strength as (E, 1)."""
    if not _can_fuse(edges, operands):
        return _composed(edges, operands)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands):
        result: tuple[Tensor, Tensor | None] = _Fused.apply(edges, *operands)
        return result
    return _forward(edges, operands, kept=None)


def _can_fuse(edges: Edges, operands: Operands) -> bool:
    dtype = operands.projected.dtype
    given = [t for t in operands if t is not None]
    return (
        plain_autograd(*given)
        and not torch.is_autocast_enabled("cpu")
        and not (edges.second_order and torch.is_grad_enabled())
        and dtype in (torch.float32, torch.float64)
        and len(edges.sender) > 0
        and all(t.is_cpu and t.dtype == dtype for t in given)
    )


def _composed(edges: Edges, o: Operands) -> tuple[Tensor, Tensor | None]:
    strengths = []

    def message(own: Tensor, other: Tensor, e: Tensor, scale: Tensor | None) -> list[Tensor]:
        m = silu(F.linear(silu(torch.addmm(own + other, e, o.w1.T)), o.w2, o.b2))
        if o.w_gate is not None:
            gate = F.linear(m, o.w_gate, o.b_gate).sigmoid()
            scale = gate if scale is None else gate * scale
        if scale is not None:
            m = m * scale
        if o.w3 is not None and o.w4 is not None:
            strengths.append(F.linear(silu(F.linear(m, o.w3, o.b3)), o.w4))
        return [m]

    own, other = (half.contiguous() for half in o.projected.chunk(2, dim=1))
    along = [o.inputs, o.envelope]
    (total,) = propagate(
        message, edges, receivers=[own], senders=[other], along=along, width=len(o.w2)
    )
    return total, torch.cat(strengths) if strengths else None


def _chunks(edges: Edges, width: int) -> list[_Chunk]:
    def plan() -> list[_Chunk]:
        count = len(edges.sender)
        pieces = -(-count // max(CHUNK_FLOATS // width, 256))
        size = -(-count // pieces)
        ends = torch.stack([2 * edges.receiver, 2 * edges.sender + 1], dim=1)
        chunks = []
        for start in range(0, count, size):
            rows = slice(start, start + size)
            receivers, runs = edges.receiver[rows].unique_consecutive(return_counts=True)
            counting = torch.arange(min(size, count - start), device=ends.device)
            chunks.append(_Chunk(rows, ends[rows], counting, runs.cumsum(0) - runs, receivers))
        return chunks

    return edges.topology(("chunks", width), plan)


def _first_layer(o: Operands) -> Callable[[_Chunk], Tensor]:
    """The function that gives W₁ [h_i, h_j, e] + b₁ for a chunk."""
    table, w1, inputs = o.projected.detach().view(-1, len(o.w2)), o.w1.detach().T, o.inputs.detach()
    if len(w1) != 1:
        return lambda c: F.embedding_bag(c.ends, table, mode="sum").addmm_(inputs[c.rows], w1)
    # A lone input, d², is cheaper as the weight of a third row in the bag than as a product.
    extended, weights = torch.cat([table, w1]), F.pad(inputs, (2, 0), value=1.0)
    return lambda c: F.embedding_bag(
        F.pad(c.ends, (0, 1), value=len(table)),
        extended,
        mode="sum",
        per_sample_weights=weights[c.rows],
    )


def _scale(chunk: _Chunk, o: Operands, gate: Tensor | None) -> Tensor | None:
    if o.envelope is None:
        return gate
    return o.envelope[chunk.rows] if gate is None else gate * o.envelope[chunk.rows]


def _run_sums(chunk: _Chunk, rows: Tensor, scale: Tensor | None = None) -> Tensor:
    weights = None if scale is None else scale.detach().view(-1)
    return F.embedding_bag(
        chunk.counting, rows, chunk.run_starts, mode="sum", per_sample_weights=weights
    )


def _forward(
    edges: Edges, o: Operands, kept: list[Tensor | None] | None
) -> tuple[Tensor, Tensor | None]:
    total = o.projected.new_zeros(edges.nodes, len(o.w2))
    strengths = []
    overwrite, first_layer = kept is None, _first_layer(o)
    w2 = o.w2.T.contiguous().T  # The product is a seventh faster in this layout.
    for chunk in _chunks(edges, len(o.w2)):
        z2 = F.linear(F.silu(first_layer(chunk), inplace=True), w2, o.b2)
        m = F.silu(z2, inplace=overwrite)
        gate = None
        if o.w_gate is not None and o.b_gate is not None:
            gate = torch.addmv(o.b_gate, m, o.w_gate[0]).sigmoid_()[:, None]
        scale = _scale(chunk, o, gate)
        total.index_add_(0, chunk.run_receivers, _run_sums(chunk, m, scale))
        z3 = None
        if o.w3 is not None and o.w4 is not None:
            z3 = F.linear(m if scale is None else m.mul_(scale), o.w3, o.b3)
            strengths.append(F.linear(F.silu(z3, inplace=overwrite), o.w4))
        if kept is not None:
            kept += [z2, gate, z3]
    return total, torch.cat(strengths) if strengths else None


def _through_silu(grad: Tensor, before: Tensor) -> Tensor:
    """Multiply `grad` by silu'(before), in place."""
    torch.ops.aten.silu_backward.grad_input(grad, before, grad_input=grad)
    return grad


def _add_linear_grads(
    weight: Tensor | None, bias: Tensor | None, grad: Tensor, inputs: Tensor
) -> None:
    if weight is not None:
        weight.addmm_(grad.T, inputs)
    if bias is not None:
        bias.add_(grad.sum(0))


def _backward(
    chunk: _Chunk,
    o: Operands,
    first_layer: Callable[[_Chunk], Tensor],
    kept: tuple[Any, ...],
    d_m: Tensor,
    d_strength: Tensor | None,
    d: Any,
) -> None:
    """Add one chunk's share to `d`: Operands that hold gradients, or None where none is wanted."""
    z2, gate, z3 = kept
    m = F.silu(z2)
    scale = _scale(chunk, o, gate)
    if o.w3 is not None and o.w4 is not None and d_strength is not None:
        _add_linear_grads(d.w4, None, d_strength[chunk.rows], F.silu(z3))
        d_z3 = _through_silu(d_strength[chunk.rows] * o.w4, z3)
        _add_linear_grads(d.w3, d.b3, d_z3, m if scale is None else m * scale)
        d_m.addmm_(d_z3, o.w3)
    if scale is not None:
        d_scale = torch.linalg.vecdot(d_m, m)[:, None]
        d_m.mul_(scale)
        if d.envelope is not None:
            d.envelope[chunk.rows] = d_scale if gate is None else d_scale * gate
        if o.w_gate is not None:
            d_logit = d_scale * scale * (1 - gate)
            _add_linear_grads(d.w_gate, d.b_gate, d_logit, m)
            d_m.addcmul_(d_logit, o.w_gate)
    d_z2 = _through_silu(d_m, z2)
    z1 = first_layer(chunk)
    if d.w2 is not None or d.b2 is not None:
        _add_linear_grads(d.w2, d.b2, d_z2, torch.ops.aten.silu.out(z1, out=m))
    d_z1 = _through_silu(torch.mm(d_z2, o.w2, out=m), z1)
    _add_linear_grads(d.w1, None, d_z1, o.inputs[chunk.rows])
    if d.inputs is not None:
        d.inputs[chunk.rows] = d_z1 @ o.w1
    if d.projected is not None:
        table = d.projected.view(-1, len(o.w2))
        table.index_add_(0, 2 * chunk.run_receivers, _run_sums(chunk, d_z1))
        table.index_add_(0, chunk.ends[:, 1], d_z1)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edges: Edges, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        kept: list[Tensor | None] = []
        result = _forward(edges, Operands(*tensors), kept)
        ctx.save_for_backward(*tensors, *kept)
        # Only the edge list: holding the geometry would tie the autograd graph into a cycle.
        ctx.edges = Edges(
            edges.sender, edges.receiver, edges.pos.detach(), _of_topology=edges._of_topology
        )
        return result

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, d_strength: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(Operands._fields)
        tensors, kept, wanted = saved[:count], saved[count:], ctx.needs_input_grad[1:]
        incoming = [grad for grad in (d_total, d_strength) if grad is not None]
        if torch.is_grad_enabled() or not plain_autograd(*incoming):
            return None, *_differentiable_backward(ctx.edges, tensors, wanted, incoming)
        operands = Operands(*tensors)
        grads: list[Any] = [
            t.new_zeros(t.shape) if want else None for t, want in zip(tensors, wanted, strict=True)
        ]
        d_total, first_layer = d_total.contiguous(), _first_layer(operands)
        with torch.autocast("cpu", enabled=False):
            for number, chunk in enumerate(_chunks(ctx.edges, len(operands.w2))):
                d_m = d_total.index_select(0, ctx.edges.receiver[chunk.rows])
                own = kept[3 * number : 3 * number + 3]
                _backward(chunk, operands, first_layer, own, d_m, d_strength, Operands(*grads))
        return None, *grads


def _differentiable_backward(
    edges: Edges, tensors: tuple[Any, ...], wanted: tuple[bool, ...], incoming: list[Tensor]
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views give partial derivatives even where one operand was computed from another.
        views: list[Any] = [None if t is None else t.view_as(t) for t in tensors]
        outputs = [out for out in _composed(edges, Operands(*views)) if out is not None]
    live = [(out, grad) for out, grad in zip(outputs, incoming, strict=True) if out.requires_grad]
    grads = iter(
        torch.autograd.grad(
            [out for out, _ in live],
            [view for view, want in zip(views, wanted, strict=True) if want],
            [grad for _, grad in live],
            create_graph=create_graph,
            allow_unused=True,
        )
    )
    return [next(grads) if want else None for want in wanted]
