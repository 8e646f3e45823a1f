"""Faults of the kinds that bug reports describe, each in one module of a sound network.

A case is a network, the path of the part that is replaced, and the faulty part. `harmless` parts
are sound, and depend on the pose in a way that cancels.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import faulty_parts as parts
import torch
import torch.nn.functional as F
from faulty_parts import WIDTH, Step, mix, mlp
from mutants import with_backward
from torch import nn

import equipact as eq


@dataclass(frozen=True)
class Network:
    build: Callable[[], nn.Module]
    contract: eq.Contract
    example: Callable[[], object]
    harmless: dict[str, Callable] = field(default_factory=dict)

    def make(self, path=None, fault=None):
        model = self.build()
        for place, function in self.harmless.items():
            model.set_submodule(place, Step(function))
        if fault:
            model.set_submodule(path, fault())
        return model.eval(), self.example()


def step(function, **children):
    return lambda: Step(function, **{name: make() for name, make in children.items()})


def on_atoms(build, outputs=("scalar", "vector[atom]"), group="E(3)", claims=(), **harmless):
    inputs = {"z": "scalar[atom]", "pos": "point[atom]"}
    contract = eq.Contract(f"{group} * S(atom)", inputs, outputs, claims=claims)
    example = lambda: {"z": torch.randint(1, 9, (7,)), "pos": torch.randn(7, 3)}  # noqa: E731
    return Network(build, contract, example, harmless)


def on_images(build, group, outputs="image", channels=1, **harmless):
    contract = eq.Contract(group, "image", outputs)
    return Network(build, contract, lambda: torch.rand(1, channels, 12, 12), harmless)


def on_points(build, group, outputs):
    return Network(build, eq.Contract(group, "point[n]", outputs), lambda: torch.randn(10, 3))


class ClipsGradient(nn.Module):
    def forward(self, v):
        v = v * 1.0
        v.register_hook(lambda grad: grad.clamp(-0.3 * grad.std(), 0.3 * grad.std()))
        return v


def negate_x(flow):
    return flow * flow.new_tensor([-1.0, 1.0])[:, None, None]


def ramp(x):
    return torch.linspace(-1, 1, x.shape[-1], dtype=x.dtype).expand_as(x)


def length(d):
    return d.norm(dim=-1, keepdim=True)


def harmonics(d):
    from e3nn import o3

    return o3.spherical_harmonics([0, 1, 2], d, True, "component")


MOVED = ("scalar[atom]", "point[atom]")
EGNN, SORTED_EGNN = (
    on_atoms(parts.Egnn, MOVED),
    on_atoms(parts.Egnn, MOVED, graph=parts.sorted_edges),
)
PAINN, SORTED_PAINN = on_atoms(parts.Painn), on_atoms(parts.Painn, graph=parts.sorted_edges)
GRADIENT = on_atoms(partial(parts.Painn, direct=False))
CONSERVATIVE = on_atoms(partial(parts.Painn, direct=False), claims="conservative")
ESCN, NEQUIP = on_atoms(parts.Escn), on_atoms(parts.Nequip)
SORTED_NEQUIP = on_atoms(parts.Nequip, graph=parts.sorted_edges)
NEURONS = on_points(parts.VectorNeurons, "E(3) * S(n)", "scalar")
POINTNET = on_points(parts.PointNet, "S(n)", "scalar[n]")
FLIPS = on_images(parts.Averaged, "D(1)")
TURNS = on_images(partial(parts.Averaged, turns=True), "C(4)")
FLOW_FLIPS = on_images(
    parts.Averaged, "D(1)", "image(vector)", undo=lambda y, k: negate_x(y.flip(3)) if k else y
)
UNET, SHIFTED_UNET = on_images(parts.UNet, "D(4)"), on_images(parts.UNet, "Shift(2)")
FLOW = on_images(parts.Flow, "D(4)", "image(vector)", channels=2)

FIRST = {
    "EGNN clamps each component": (
        EGNN,
        "layers.1.push",
        step(lambda d, m, net: (d * net(m)).clamp(-0.05, 0.05), net=partial(mlp, WIDTH, 1)),
    ),
    "EGNN takes the L1 distance": (EGNN, "layers.2.radial", step(lambda d: d.abs().sum(-1, True))),
    "EGNN adds the two ends": (EGNN, "layers.1.offset", step(lambda pos, i, j: pos[i] + pos[j])),
    "EGNN pushes along a cross product": (
        EGNN,
        "layers.2.push",
        step(
            lambda d, m, net: (
                net(m) * torch.linalg.cross(d, d.mean(0, True) + (d * length(m)).sum(0, True))
            ),
            net=partial(mlp, WIDTH, 1),
        ),
    ),
    "EGNN takes abs of sorted edges": (
        SORTED_EGNN,
        "layers.1.offset",
        step(lambda pos, i, j: (pos[i] - pos[j]).abs()),
    ),
    "EGNN weighs each axis of sorted edges": (
        SORTED_EGNN,
        "layers.2.push",
        step(lambda d, m, net: d * net(m), net=partial(mlp, WIDTH, 3)),
    ),
    "PaiNN has a bias on vectors": (PAINN, "layers.1.project", partial(mix, bias=True)),
    "PaiNN reshapes for a transpose": (
        PAINN,
        "layers.0.norm",
        step(lambda v: v.mT.reshape(v.shape)),
    ),
    "PaiNN adds epsilon to offsets": (PAINN, "distance", step(lambda d: length(d + 1e-4))),
    "PaiNN swaps x and y": (PAINN, "unit", step(lambda d, r: (d / r)[:, [1, 0, 2]])),
    "PaiNN normalises over channels": (
        SORTED_PAINN,
        "layers.0.norm",
        step(lambda v: F.layer_norm(v, (WIDTH,))),
    ),
    "PaiNN negates z in its forces": (
        PAINN,
        "finish",
        step(lambda f: f * f.new_tensor([1, 1, -1])),
    ),
    "a hook clips the gradient": (GRADIENT, "layers.0.norm", ClipsGradient),
    "a length's backward uses the sign": (
        GRADIENT,
        "distance",
        step(with_backward(length, lambda grad, d: grad * d.sign())),
    ),
    "z is detached": (
        GRADIENT,
        "unit",
        step(lambda d, r: torch.cat([d[:, :2], d[:, 2:].detach()], 1) / r),
    ),
    "a length is detached": (CONSERVATIVE, "unit", step(lambda d, r: d / r.detach())),
    "a backward lacks a factor": (
        CONSERVATIVE,
        "layers.1.length",
        step(with_backward(lambda v: v.square().sum(1), lambda grad, v: grad[:, None] * v)),
    ),
    "forces are capped": (CONSERVATIVE, "finish", step(lambda f: f / (1 + 10 * length(f)))),
    "eSCN applies SiLU across the edge": (ESCN, "layers.2.act", step(F.silu)),
    "eSCN has a bias across the edge": (ESCN, "layers.1.across", partial(mix, bias=True)),
    "eSCN does not transpose back": (
        ESCN,
        "layers.2.back",
        step(lambda frame, local: frame @ local),
    ),
    "eSCN's frame is not normalised": (
        ESCN,
        "frames",
        step(
            lambda u: torch.stack(
                [
                    u,
                    s := torch.linalg.cross(u, u.new_tensor([[0.3, -0.5, 0.8]])),
                    torch.linalg.cross(u, s),
                ],
                1,
            )
        ),
    ),
    "NequIP's harmonics take y, z, x": (
        NEQUIP,
        "harmonics",
        step(lambda d: harmonics(d[:, [1, 2, 0]])),
    ),
    "NequIP applies SiLU to irreps": (SORTED_NEQUIP, "after.0", step(F.silu)),
    "vector neurons pool by maximum": (NEURONS, "pool", step(lambda v: v.amax(1))),
    "vector neurons lift a cross product": (
        NEURONS,
        "lift",
        step(
            lambda own, other: torch.stack(
                [own, torch.linalg.cross(other, other.mean(1, True))], -1
            )
        ),
    ),
    "points are centred on their box": (
        NEURONS,
        "centre",
        step(lambda pos: pos - (pos.amax(0) + pos.amin(0)) / 2),
    ),
    "PointNet views heads wrongly": (
        POINTNET,
        "heads",
        step(lambda h: h.view(2, len(h), 3).transpose(0, 1).flatten(1)),
    ),
    "PointNet leaves its output sorted": (
        POINTNET,
        "finish",
        step(lambda scores, pos: scores[pos[:, 0].argsort()]),
    ),
    "a flip is undone on the wrong axis": (FLIPS, "undo", step(lambda y, k: y.flip(2) if k else y)),
    "branches have unequal weights": (FLIPS, "merge", step(lambda ys: 0.6 * ys[0] + 0.4 * ys[1])),
    "a turn is undone the wrong way": (TURNS, "undo", step(lambda y, k: y.rot90(k, (2, 3)))),
    "an average is rolled afterwards": (TURNS, "finish", step(lambda y: y.roll(1, 3))),
    "a flipped flow has y negated": (
        FLOW_FLIPS,
        "undo",
        step(lambda y, k: -negate_x(y.flip(3)) if k else y),
    ),
    "U-Net strides off centre": (UNET, "down", partial(nn.MaxPool2d, 3, 2, 1)),
    "U-Net joins a coordinate channel": (
        SHIFTED_UNET,
        "prepare",
        step(lambda x: torch.cat([x, ramp(x)], 1)),
    ),
    "U-Net upsamples by a plain transposed convolution": (
        UNET,
        "up",
        partial(nn.ConvTranspose2d, WIDTH, WIDTH, 2, 2),
    ),
    "flow is (y, x)": (FLOW, "gradient", step(lambda x: torch.cat(parts.slopes(x)[::-1], 1))),
    "flow goes through ReLU": (FLOW, "refine", step(torch.relu)),
    "dropout stays on": (ESCN, "layers.1.act", step(lambda x: F.dropout(x, 0.3))),
}
