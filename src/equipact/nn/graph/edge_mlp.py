"""The edge MLP of the EGNN and the plain GNN.

    m = s · silu(W₂ silu(W₁ [h_i, h_j, e] + b₁) + b₂),    s = gate(m) · envelope
    strength = w₄ · silu(W₃ m + b₃)

W₁'s part for h is applied to nodes, not edges. One fused kernel gives the values and another the
first derivatives. Higher derivatives come from the same formula in plain operations.
"""

# Torch 2.9's compiler fails on a nested function's `X | None` unless it is left unevaluated.
from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from equipact.nn.autograd import needed_gradients
from equipact.nn.graph.activation import silu
from equipact.nn.graph.edges import Edges
from equipact.nn.graph.passing import propagate
from equipact.nn.kernels.dense import MAX_WIDTH
from equipact.nn.kernels.edge_mlp import describe
from equipact.nn.kernels.runtime import LIBRARY
from equipact.nn.kernels.selection import choose_kernel

_FORWARD = torch.ops.equipact.edge_mlp.default
_BACKWARD = torch.ops.equipact.edge_mlp_backward.default
_SECOND_ORDER = "the edge MLP is to be differentiated twice"


def edge_mlp(
    edges: Edges, projected: Tensor, inputs: Tensor, weights: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """Return Σ_j m_ij as (N, H), and each edge's strength as (E, 1), or (E, 0) without W₃.

    `projected` (N, 2H) is W₁'s receiver part of h, with b₁, then its sender part. `inputs` is e.
    `weights` has the names and shapes of `EdgeMLP.weight_shapes`.
    """
    flags = "w_gate" in weights, "w3" in weights
    mlp = describe(projected, inputs, edges.envelope, *flags)
    flat = torch.cat([weights[name].flatten() for name in mlp.weight_shapes()])
    operands = (projected, inputs, edges.envelope, flat)
    given = [operand for operand in operands if operand is not None]
    keep = torch.is_grad_enabled() and any(operand.requires_grad for operand in given)
    obstacle = None
    if max(mlp.width, mlp.inputs) > MAX_WIDTH:
        obstacle = f"the edge MLP is wider than {MAX_WIDTH}"
    elif any(operand.dtype != flat.dtype for operand in given):
        obstacle = "the dtypes are mixed"
    elif keep and edges.second_order:
        obstacle = _SECOND_ORDER
    if not choose_kernel(given, obstacle):
        return _plain(edges, *operands, *flags)
    total, strength, _, _ = _FORWARD(*operands, edges.sender, edges.receiver, *flags, keep)
    return total, strength


def _plain(
    edges: Edges,
    projected: Tensor,
    inputs: Tensor,
    envelope: Tensor | None,
    flat: Tensor,
    gate: bool,
    strength: bool,
) -> tuple[Tensor, Tensor]:
    mlp = describe(projected, inputs, envelope, gate, strength)
    pieces = zip(mlp.weight_shapes().items(), flat.split(mlp.weight_sizes()), strict=True)
    w = {name: piece.view(shape) for (name, shape), piece in pieces}
    strengths = []

    def message(own: Tensor, other: Tensor, e: Tensor, scale: Tensor | None) -> list[Tensor]:
        m = silu(torch.addmm(w["b2"], silu(torch.addmm(own + other, e, w["w1"])), w["w2"]))
        if gate:
            opening = torch.addmm(w["b_gate"], m, w["w_gate"][:, None]).sigmoid()
            scale = opening if scale is None else opening * scale
        if scale is not None:
            m = m * scale
        if strength:
            strengths.append(silu(torch.addmm(w["b3"], m, w["w3"])) @ w["w4"][:, None])
        return [m]

    own, other = (half.contiguous() for half in projected.chunk(2, dim=1))
    (total,) = propagate(
        message, edges, receivers=[own], senders=[other], along=[inputs, envelope], width=mlp.width
    )
    return total, torch.cat(strengths) if strength else total.new_empty(inputs.shape[0], 0)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *tensors, gate, strength, ctx.kept = arguments
        with torch._C._AutoDispatchBelowAutograd():
            results = _FORWARD(*arguments)
        ctx.flags = gate, strength
        ctx.save_for_backward(*tensors, *results[2:])
        ctx.mark_non_differentiable(*results[2:])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, d_total: Any, d_strength: Any, *_: Any) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        projected, inputs = saved[:2]
        if d_total is None:
            d_total = projected.new_zeros(projected.shape[0], projected.shape[1] // 2)
        if d_strength is None:
            d_strength = inputs.new_zeros(inputs.shape[0], int(ctx.flags[1]))
        needed, cotangents = needed_gradients(ctx, saved[:4]), (d_total, d_strength)
        obstacle = _SECOND_ORDER if torch.is_grad_enabled() else None
        if choose_kernel(cotangents, obstacle if ctx.kept else "it was exported without gradients"):
            found = _BACKWARD(*saved, *cotangents, *ctx.flags, needed[1], needed[3])
        else:
            found = _plain_backward(saved[:6], ctx.flags, needed, cotangents)
        gradients = [part if wanted else None for part, wanted in zip(found, needed, strict=True)]
        return *gradients, None, None, None, None, None


def _plain_backward(
    tensors: Sequence[Any],
    flags: tuple[bool, bool],
    needed: list[bool],
    cotangents: Sequence[Tensor],
) -> list[Tensor | None]:
    *operands, sender, receiver = tensors
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Fresh views give partial derivatives even where one operand was computed from another.
        views: Any = [None if t is None else t.view_as(t) for t in operands]
        edges = Edges(sender, receiver, views[0].detach())
        results = _plain(edges, views[0], views[1], views[2], views[3], *flags)
    count = 1 + flags[1]
    wanted = [view for view, is_needed in zip(views, needed, strict=True) if is_needed]
    found = iter(
        torch.autograd.grad(results[:count], wanted, cotangents[:count], create_graph=create_graph)
    )
    return [next(found) if is_needed else None for is_needed in needed]


LIBRARY.impl("edge_mlp", _Fused.apply, "Autograd")
