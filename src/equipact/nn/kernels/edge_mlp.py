"""The torch operators for the fused edge MLP. `edge_mlp_kernels` gives the formula."""

import numpy as np
import torch
from torch import Tensor

from equipact.errors import InputError
from equipact.nn.kernels.dense import MAX_WIDTH
from equipact.nn.kernels.edge_mlp_kernels import EdgeMLP, backward_kernel, forward_kernel
from equipact.nn.kernels.form_launch import scatter
from equipact.nn.kernels.runtime import LIBRARY, checked_floats, checked_index, group_by

# Parts depend on the graph alone, so that any number of threads adds in the same order.
_PART_EDGES = 512
_MAX_PARTS = 32  # each has its own copy of the weights' gradient


def describe(
    projected: Tensor, inputs: Tensor, envelope: Tensor | None, gate: bool, strength: bool
) -> EdgeMLP:
    return EdgeMLP(projected.shape[-1] // 2, inputs.shape[-1], gate, envelope is not None, strength)


def _checked(
    mlp: EdgeMLP,
    projected: Tensor,
    inputs: Tensor,
    envelope: Tensor | None,
    weights: Tensor,
    sender: Tensor,
    receiver: Tensor,
) -> dict[str, Tensor]:
    """The arguments that both kernels take, by name."""
    if mlp.width < 1 or max(mlp.width, mlp.inputs) > MAX_WIDTH:
        raise InputError(f"The fused edge MLP takes widths from 1 to {MAX_WIDTH}, got {mlp}.")
    nodes, edges, dtype = len(projected), sender.numel(), projected.dtype
    tensors = {
        "projected": checked_floats("projected", projected, (nodes, 2 * mlp.width), dtype),
        "inputs": checked_floats("inputs", inputs, (edges, mlp.inputs), dtype),
        "weights": checked_floats("weights", weights, (sum(mlp.weight_sizes()),), dtype),
        "sender": checked_index("sender", sender, edges, nodes),
        "receiver": checked_index("receiver", receiver, edges, nodes),
    }
    if envelope is not None:
        tensors["envelope"] = checked_floats("envelope", envelope, (edges, 1), dtype)
    tensors |= group_by(tensors["receiver"], nodes)
    parts = min(1 << (edges // _PART_EDGES // 2).bit_length(), _MAX_PARTS)
    bounds = np.searchsorted(tensors["starts"].numpy()[:-1], np.arange(parts + 1) * edges // parts)
    return tensors | {"bounds": torch.from_numpy(bounds.astype(np.int64))}


def _forward_results(
    projected: Tensor,
    inputs: Tensor,
    envelope: Tensor | None,
    weights: Tensor,
    sender: Tensor,
    receiver: Tensor,
    gate: bool,
    strength: bool,
    keep: bool,
) -> tuple[Tensor, ...]:
    """total, strength, z2 and z3. Those that are not computed have no columns."""
    edges, width = inputs.shape[0], projected.shape[1] // 2
    widths = (int(strength), width * keep, width * (keep and strength))
    total = projected.new_zeros(projected.shape[0], width)
    return total, *(projected.new_empty(edges, columns) for columns in widths)


def _forward(
    projected: Tensor,
    inputs: Tensor,
    envelope: Tensor | None,
    weights: Tensor,
    sender: Tensor,
    receiver: Tensor,
    gate: bool,
    strength: bool,
    keep: bool,
) -> tuple[Tensor, ...]:
    mlp = describe(projected, inputs, envelope, gate, strength)
    given = (projected, inputs, envelope, weights, sender, receiver)
    tensors = _checked(mlp, *given)
    results = _forward_results(*given, gate, strength, keep)
    tensors |= dict(zip(("total", "strength", "z2", "z3"), results, strict=True))
    parts, work = len(tensors["bounds"]) - 1, len(sender) * len(weights)
    forward_kernel(mlp, keep, projected.dtype).run(parts, work, tensors)
    return results


def _backward(
    projected: Tensor,
    inputs: Tensor,
    envelope: Tensor | None,
    weights: Tensor,
    sender: Tensor,
    receiver: Tensor,
    z2: Tensor,
    z3: Tensor,
    d_total: Tensor,
    d_strength: Tensor,
    gate: bool,
    strength: bool,
    to_inputs: bool,
    to_weights: bool,
) -> tuple[Tensor, ...]:
    """The gradients of projected, inputs, envelope and weights. Unwanted ones hold no values."""
    mlp = describe(projected, inputs, envelope, gate, strength)
    tensors = _checked(mlp, projected, inputs, envelope, weights, sender, receiver)
    nodes, edges, dtype = len(projected), len(sender), projected.dtype
    parts, new = len(tensors["bounds"]) - 1, projected.new_empty
    tensors |= {
        "z2": checked_floats("z2", z2, (edges, mlp.width), dtype),
        "z3": checked_floats("z3", z3, (edges, mlp.width * strength), dtype),
        "d_total": checked_floats("d_total", d_total, (nodes, mlp.width), dtype),
        "d_strength": checked_floats("d_strength", d_strength, (edges, int(strength)), dtype),
        "d_z1": new(edges, mlp.width),
        "d_inputs": new(edges, mlp.inputs * to_inputs),
        "d_envelope": new(edges, int(mlp.envelope)),
        "d_weights": projected.new_zeros(parts, len(weights) * to_weights),
    }
    pieces = weights.split(mlp.weight_sizes())
    for (name, shape), flat in zip(mlp.weight_shapes().items(), pieces, strict=True):
        if len(shape) == 2:
            tensors[f"{name}t"] = flat.view(shape).T.contiguous()
    backward_kernel(mlp, to_inputs, to_weights, dtype).run(parts, 2 * edges * len(weights), tensors)
    sums = [scatter(tensors["d_z1"], ends, nodes) for ends in (receiver, sender)]
    d_weights = tensors["d_weights"].sum(0)
    return torch.cat(sums, dim=1), tensors["d_inputs"], tensors["d_envelope"], d_weights


def _backward_shapes(
    projected: Tensor, inputs: Tensor, envelope: Tensor | None, weights: Tensor, *rest: object
) -> tuple[Tensor, ...]:
    to_inputs, to_weights = map(bool, rest[-2:])
    edges, new = inputs.shape[0], projected.new_empty
    d_inputs = new(edges, inputs.shape[1] * to_inputs)
    d_envelope = new(edges, int(envelope is not None))
    return new(projected.shape), d_inputs, d_envelope, new(weights.shape[0] * to_weights)


_OPERANDS = (
    "Tensor projected, Tensor inputs, Tensor? envelope, Tensor weights, Tensor sender, "
    "Tensor receiver"
)
LIBRARY.define(
    f"edge_mlp({_OPERANDS}, bool gate, bool strength, bool keep) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
LIBRARY.define(
    f"edge_mlp_backward({_OPERANDS}, Tensor z2, Tensor z3, Tensor d_total, Tensor d_strength, "
    "bool gate, bool strength, bool to_inputs, bool to_weights) -> (Tensor, Tensor, Tensor, Tensor)"
)
LIBRARY.impl("edge_mlp", _forward, "CPU")
LIBRARY.impl("edge_mlp_backward", _backward, "CPU")
torch.library.register_fake("equipact::edge_mlp", _forward_results, lib=LIBRARY)
torch.library.register_fake("equipact::edge_mlp_backward", _backward_shapes, lib=LIBRARY)
