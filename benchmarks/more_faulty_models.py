"""Further sets of faults, in the form of `faulty_models.py`."""

from functools import partial

import faulty_models as first
import more_faulty_parts as parts
import numpy as np
import torch
import torch.nn.functional as F
from faulty_models import MOVED, Network, length, on_atoms, on_images, on_points, step
from faulty_parts import WIDTH, gather_sum, mix, mlp
from mutants import with_backward
from torch import nn

import equipact as eq


def crystal():
    cell = 3 * torch.eye(3) + 0.2 * torch.randn(3, 3)
    return {"pos": torch.rand(4, 3) @ cell, "cell": cell}


ATTENTION = on_atoms(parts.PointAttention, MOVED, "SE(3)")
FRAMES = on_points(parts.FrameAveraged, "E(3) * S(n)", "vector[n]")
SETS = on_points(parts.SetTransformer, "S(n)", "scalar")
GROUP = on_images(parts.GroupNetwork, "C(4)")
DIPOLE = on_atoms(parts.Dipole, ("vector", "tensor(2)"))
CRYSTAL = Network(
    parts.Crystal,
    eq.Contract(
        "E(3) * S(atom)",
        {"pos": "point[atom]", "cell": "cell"},
        {"energy": "scalar", "forces": "vector[atom]", "stress": "tensor(2)"},
        claims=("conservative", "stress", "periodic"),
    ),
    crystal,
)


def unrolled(weight):
    return torch.stack([weight.rot90(k, (3, 4)) for k in range(4)], 1)


SECOND = {
    "attention moves points by the inverse frame": (
        ATTENTION,
        "layers.1.to_global",
        step(lambda frames, pos, x: x @ frames + pos[:, None]),
    ),
    "attention forgets to subtract the origin": (
        ATTENTION,
        "layers.0.to_local",
        step(lambda frames, pos, x: (x[:, None] @ frames)[:, 0]),
    ),
    "attention takes dot products of points": (
        ATTENTION,
        "layers.1.logits",
        step(lambda q, k: q @ k.T),
    ),
    "frames are stacked as rows": (ATTENTION, "frames", step(lambda p: parts.residue_frames(p).mT)),
    "an update stays in the local frame": (
        ATTENTION,
        "move",
        step(lambda h, frames, net: net(h), net=partial(mix, WIDTH, 3)),
    ),
    "half of the frames are left out": (
        FRAMES,
        "frames",
        step(lambda pos: parts.principal_frames(pos)[:4]),
    ),
    "frames are not transposed back": (FRAMES, "back", step(lambda out, frames: out @ frames)),
    "frames are pooled by maximum": (FRAMES, "average", step(lambda out: out.amax(0))),
    "points are centred on their median": (
        FRAMES,
        "centre",
        step(lambda pos: pos - pos.median(0).values),
    ),
    "a set gets a sinusoidal position": (
        SETS,
        "between",
        step(lambda h: h + torch.arange(len(h), dtype=h.dtype).sin()[:, None]),
    ),
    "a set is attended causally": (
        SETS,
        "between",
        step(
            lambda h: F.scaled_dot_product_attention(h[None], h[None], h[None], is_causal=True)[0]
        ),
    ),
    "a set is read at its last item": (SETS, "pool", step(lambda h: h[-1])),
    "a set is convolved along its items": (
        SETS,
        "between",
        step(lambda h, net: net(h.T).T, net=partial(nn.Conv1d, 8, 8, 3, padding=1)),
    ),
    "group filters are turned and not rolled": (
        GROUP,
        "middle",
        partial(parts.TurningConvolution, filters=unrolled),
    ),
    "each turn has its own gain": (
        GROUP,
        "norm",
        step(lambda x: x * x.new_tensor([1, 1.1, 0.9, 1.2])[:, None, None]),
    ),
    "groups are pooled over the wrong axis": (GROUP, "pool", step(lambda x: x.amax(1))),
    "groups are subsampled": (GROUP, "down", step(lambda x: x[..., ::2, ::2])),
    "turns and channels are mixed up by a view": (
        GROUP,
        "norm",
        step(lambda x: x.reshape(1, 4, 2, 12, 12).transpose(1, 2)),
    ),
    "charges are not neutral": (DIPOLE, "neutral", step(lambda q: q - 0.9 * q.mean(0))),
    "a trace is taken from every entry": (DIPOLE, "trace", step(lambda t: t - t.trace() / 3)),
    "an outer product is elementwise": (
        DIPOLE,
        "outer",
        step(lambda q, r: torch.diag((q * r * r).sum(0))),
    ),
    "a dipole is centred on the first atom": (DIPOLE, "centre", step(lambda pos: pos - pos[0])),
    "a stress has a signed volume": (CRYSTAL, "stress", step(lambda w, cell: w / cell.det())),
    "a volume is the product of the diagonal": (
        CRYSTAL,
        "stress",
        step(lambda w, cell: w / cell.diagonal().prod().abs()),
    ),
    "the cell is not strained": (
        CRYSTAL,
        "strained",
        step(lambda pos, cell, strain: (pos + pos @ strain, cell)),
    ),
    "the cell is transposed": (CRYSTAL, "offsets", step(lambda p, c: parts.image_offsets(p, c.T))),
    "a density is computed without gradients": (
        CRYSTAL,
        "density",
        step(lambda r: ((1 - r / 2.6).clamp(min=0) ** 3 * r.detach()).sum((1, 2))[:, None]),
    ),
    "a stress has the wrong sign": (CRYSTAL, "stress", step(lambda w, c: -w / c.det().abs())),
    "a safe norm's backward clamps components": (
        first.GRADIENT,
        "layers.1.length",
        step(with_backward(lambda v: v.square().sum(1), lambda g, v: 2 * g[:, None] * v.tanh())),
    ),
    "messages go through numpy": (
        first.CONSERVATIVE,
        "distance",
        step(lambda d: torch.from_numpy(np.linalg.norm(d.detach().numpy(), axis=1))[:, None]),
    ),
    "EGNN aggregates by maximum": (
        first.SORTED_EGNN,
        "layers.1.collect",
        step(lambda x, i, n: x.new_zeros(n, 3).index_reduce(0, i, x, "amax")),
    ),
    "EGNN overwrites in place of summing": (
        first.EGNN,
        "layers.0.collect",
        step(lambda x, i, n: x.new_zeros(n, 3).index_put((i,), x)),
    ),
    "EGNN normalises over edges": (
        first.EGNN,
        "layers.1.push",
        step(lambda d, m, net: F.normalize(d, dim=0) * net(m), net=partial(mlp, WIDTH, 1)),
    ),
    "PaiNN takes the norm over channels": (
        first.SORTED_PAINN,
        "layers.1.length",
        step(lambda v: v.norm(dim=2).mean(1, True)),
    ),
    "PaiNN rounds its directions": (
        first.PAINN,
        "unit",
        step(lambda d, r: (100 * d / r).round() / 100),
    ),
    "PaiNN's head rolls components": (
        first.SORTED_PAINN,
        "head",
        step(lambda v, net: net(v)[..., 0].roll(1, 1), net=partial(mix, WIDTH, 1)),
    ),
    "eSCN scales one normal": (
        first.ESCN,
        "layers.1.act",
        step(lambda across: across * across.new_tensor([[1.0], [0.5]])),
    ),
    "NequIP's irreps are read in another layout": (
        first.NEQUIP,
        "after.0",
        step(lambda h: torch.cat([h[:, :3], h[:, 3:9].view(-1, 3, 2).mT.flatten(1), h[:, 9:]], 1)),
    ),
    "a mirrored branch is not flipped back": (first.FLIPS, "undo", step(lambda y, k: y)),
    "an average joins coordinates afterwards": (
        first.FLIPS,
        "finish",
        step(
            lambda y, net: net(torch.cat([y, first.ramp(y[:, :1])], 1)),
            net=partial(nn.Conv2d, 3, 1, 1),
        ),
    ),
    "U-Net shuffles pixels up": (
        first.UNET,
        "up",
        step(lambda x: F.pixel_shuffle(x.repeat(1, 4, 1, 1), 2)),
    ),
    "U-Net's skip is transposed": (
        first.UNET,
        "join",
        step(lambda skip, deep: torch.cat([skip.mT, deep], 1)),
    ),
    "flow takes one-sided differences": (
        first.FLOW,
        "gradient",
        step(lambda x: torch.cat([x.roll(-1, axis) - x for axis in (3, 2)], 1)),
    ),
    "noise comes from numpy": (
        first.PAINN,
        "distance",
        step(lambda d: length(d) + 0.01 * d.new_tensor(np.random.normal(size=(len(d), 1)))),
    ),
    "edges are dropped at random": (
        first.EGNN,
        "layers.2.collect",
        step(lambda x, i, n: gather_sum(x * (torch.rand(len(x), 1) < 0.8), i, n)),
    ),
}
