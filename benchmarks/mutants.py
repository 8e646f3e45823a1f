"""Small networks from other libraries, and the faults that are planted in them.

Each network is a chain of blocks with a slot after each. A fault is a module put in one slot.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import equipact as eq

DEPTH = 3
IRREPS = "4x0e+3x1o"


class Fault(nn.Module):
    """`apply(features, context, weights)`. The weights are random, and stay fixed."""

    def __init__(self, apply: Callable) -> None:
        super().__init__()
        self.function = apply
        self.register_buffer("weights", 0.5 * torch.randn(64, 64))

    def forward(self, features, context=None):
        return self.function(features, context, self.weights)


class Sound(nn.Module):
    def forward(self, features, context=None):
        return features


class Chain(nn.Module):
    def __init__(self, blocks) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.slots = nn.ModuleList(Sound() for _ in blocks)


class E3nnChain(Chain):
    def __init__(self) -> None:
        from e3nn import nn as enn
        from e3nn import o3

        def block():
            gate = enn.Gate("4x0e", [F.silu], "3x0e", [torch.sigmoid], "3x1o")
            product = o3.FullyConnectedTensorProduct(IRREPS, "0e+1o", gate.irreps_in)
            mix = o3.Linear(IRREPS, IRREPS)
            return nn.ModuleDict({"product": product, "gate": gate, "mix": mix})

        super().__init__([block() for _ in range(DEPTH)])
        self.embed = o3.Linear("3x0e", IRREPS)
        self.harmonics = o3.SphericalHarmonics([0, 1], True, "component")
        self.head = o3.Linear(IRREPS, "1x0e+1x1o")

    def forward(self, x, pos):
        source, target = (~torch.eye(len(pos), dtype=torch.bool, device=pos.device)).nonzero().T
        offsets = pos[source] - pos[target]
        directions = self.harmonics(offsets) * torch.exp(-offsets.norm(dim=-1, keepdim=True) / 2)
        h = self.embed(x)
        for block, slot in zip(self.blocks, self.slots, strict=True):
            messages = block["product"](h[source], directions)
            summed = messages.new_zeros(len(h), messages.shape[1]).index_add(0, target, messages)
            h = slot(h + block["mix"](block["gate"](summed)), pos)
        return self.head(h)


class EgnnChain(Chain):
    def __init__(self, unit=True) -> None:
        from egnn_pytorch import EGNN

        super().__init__([EGNN(6, m_dim=8, init_eps=0.2, norm_coors=unit) for _ in range(DEPTH)])
        self.gain = 20 if unit else 0.2  # so that points move by about their spacing

    def forward(self, feats, coors):
        for block, slot in zip(self.blocks, self.slots, strict=True):
            feats, moved = block(feats, coors)
            coors = coors + slot(self.gain * (moved - coors), coors)
        return feats, coors


class PygChain(Chain):
    def __init__(self) -> None:
        from torch_geometric.nn import GATConv, GCNConv, SAGEConv

        super().__init__([GCNConv(6, 6), GATConv(6, 3, heads=2), SAGEConv(6, 6)])
        self.head = nn.Linear(6, 2)

    def forward(self, x, edge_index):
        for block, slot in zip(self.blocks, self.slots, strict=True):
            x = slot(block(x, edge_index).tanh())
        return self.head(x)


class E2cnnChain(Chain):
    def __init__(self) -> None:
        from e2cnn import gspaces
        from e2cnn import nn as enn

        space = gspaces.Rot2dOnR2(4)
        plain = enn.FieldType(space, [space.trivial_repr])
        hidden = enn.FieldType(space, 2 * [space.regular_repr])
        parts = [
            OrderedDict(conv=enn.R2Conv(kind, hidden, 3, padding=1), act=enn.ELU(hidden))
            for kind in (plain, *[hidden] * (DEPTH - 1))
        ]
        super().__init__([enn.SequentialModule(part) for part in parts])
        self.head, self.wrap = enn.GroupPooling(hidden), enn.GeometricTensor

    def forward(self, x):
        for block, slot in zip(self.blocks, self.slots, strict=True):
            x = slot(block(self.wrap(x, block.in_type)).tensor)
        return self.head(self.wrap(x, self.head.in_type)).tensor


def _graph():
    edges = (torch.rand(9, 9) < 0.3).nonzero().T
    return {"x": torch.randn(9, 6), "edge_index": edges}


ON_VECTORS = {
    "bias": lambda h, _, w: h + w[0, : h.shape[-1]],
    "ReLU": lambda h, _, w: h.relu(),
    "LayerNorm": lambda h, _, w: F.layer_norm(h, h.shape[-1:]),
    "clamp": lambda h, _, w: h.clamp(-h.std(), h.std()),
    "abs": lambda h, _, w: h.abs(),
    "gain per component": lambda h, _, w: h * (1 + w[0, : h.shape[-1]]),
    "untyped linear map": lambda h, _, w: h @ w[: h.shape[-1], : h.shape[-1]],
    "leak of 1e-5": lambda h, _, w: h + 1e-5 * h.relu(),
    "absolute coordinates": lambda h, pos, w: h * (1 + pos.square().sum(-1, True).sin() / 2),
    "index embedding": lambda h, _, w: h * (1 + w[: h.shape[-2], :1]),
}
ON_NODES = {
    "index embedding": lambda h, _, w: h + w[: len(h), : h.shape[1]],
    "running sum": lambda h, _, w: h.cumsum(0),
    "first node": lambda h, _, w: h - h[0],
    "untyped linear map": lambda h, _, w: w[: len(h), : len(h)] @ h,
    "leak of 1e-5": lambda h, _, w: h + 1e-5 * w[: len(h), : h.shape[1]],
}
ON_FIELDS = {
    "bias": lambda h, _, w: h + w[0, :8, None, None],
    "gain per component": lambda h, _, w: h * (1 + w[0, :8, None, None]),
    "untyped linear map": lambda h, _, w: F.conv2d(h, w[:9].view(8, 8, 3, 3), padding=1),
    "off-centre stride": lambda h, _, w: F.max_pool2d(h, 3, stride=2, padding=1),
    "one-sided padding": lambda h, _, w: F.pad(h, (0, 1, 0, 1)),
    "absolute coordinates": lambda h, _, w: h + w[: h.shape[-2], : h.shape[-1]],
    "leak of 1e-5": lambda h, _, w: h + 1e-5 * w[0, :8, None, None],
}


def with_backward(forward, backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(context, grad):
            return backward(grad, *context.saved_tensors)

    return Function.apply


def _with_hook(h, hook):
    h = h * 1.0
    h.register_hook(hook)
    return h


# Each leaves every value of the forward pass as it is.
IN_BACKWARD = {
    "a hook clips the gradient": lambda h, _, w: _with_hook(h, lambda g: g.clamp(max=g.std())),
    "a component is detached": lambda h, _, w: torch.cat([h[..., :-1], h[..., -1:].detach()], -1),
    "a straight-through ReLU": lambda h, _, w: h.detach() + (h.relu() - h.relu().detach()),
    "a backward with a gain": lambda h, _, w: with_backward(
        torch.clone, lambda grad, _: grad * (1 + w[0, : h.shape[-1]])
    )(h),
    "a backward that rolls components": lambda h, _, w: with_backward(
        torch.clone, lambda grad, _: grad.roll(1, -1)
    )(h),
}


def with_forces(chain, positions, energy):
    """A network that returns an energy of the chain's outputs, and its gradient."""

    class Potential(chain):
        def forward(self, **inputs):
            total = energy(
                super().forward(**inputs | {positions: inputs[positions].requires_grad_()})
            )
            return total, torch.autograd.grad(total, inputs[positions])[0]

    return Potential


@dataclass(frozen=True)
class Family:
    """`e3nn_types` are the input and output types for e3nn's checker, if it can express them."""

    build: Callable[[], Chain]
    example: Callable[[], dict]
    contract: eq.Contract
    faults: dict[str, Callable]
    e3nn_types: tuple[list, list] | None = None


FAMILIES = {
    "e3nn": Family(
        E3nnChain,
        lambda: {"x": torch.randn(6, 3), "pos": torch.randn(6, 3)},
        eq.Contract(
            "E(3) * S(node)", {"x": "scalar[node]", "pos": "point[node]"}, 'irreps("0e+1o")[node]'
        ),
        ON_VECTORS,
        (["3x0e", "cartesian_points"], ["0e+1o"]),
    ),
    "egnn-pytorch": Family(
        EgnnChain,
        lambda: {"feats": torch.randn(1, 7, 6), "coors": torch.randn(1, 7, 3)},
        eq.Contract(
            "E(3) * S(node)",
            {"feats": "scalar[_, node]", "coors": "point[_, node]"},
            ("scalar[_, node]", "point[_, node]"),
        ),
        ON_VECTORS,
        (["6x0e", "cartesian_points"], ["6x0e", "cartesian_points"]),
    ),
    "PyG": Family(PygChain, _graph, eq.presets.graph(), ON_NODES),
    "e2cnn": Family(
        E2cnnChain,
        lambda: {"x": torch.randn(1, 1, 12, 12)},
        eq.presets.dense_image("C(4)"),
        ON_FIELDS,
    ),
}

POTENTIALS = {
    "e3nn": Family(
        with_forces(E3nnChain, "pos", lambda out: out.square().sum()),
        FAMILIES["e3nn"].example,
        eq.Contract("E(3)", FAMILIES["e3nn"].contract.inputs, ("scalar", "vector[node]")),
        IN_BACKWARD,
    ),
    # With norm_coors, a point's zero offset to itself has a gradient of 1e8, which cancels badly.
    "egnn-pytorch": Family(
        partial(with_forces(EgnnChain, "coors", lambda out: out[1].var(1).sum()), unit=False),
        FAMILIES["egnn-pytorch"].example,
        eq.Contract(
            "E(3)", FAMILIES["egnn-pytorch"].contract.inputs, ("scalar", "vector[_, node]")
        ),
        IN_BACKWARD,
    ),
}
