"""Further sound networks with named parts: attention, frames, crystals, heatmaps and groups."""

import itertools

import torch
import torch.nn.functional as F
from faulty_parts import WIDTH, Step, mix, mlp
from torch import nn


def residue_frames(pos):
    """From each point's offset to the centre, and to a mean that is weighted by distance."""
    first = F.normalize(pos - pos.mean(0), dim=-1)
    other = (-torch.cdist(pos, pos)).softmax(-1) @ pos - pos
    second = F.normalize(other - (other * first).sum(-1, True) * first, dim=-1)
    return torch.stack([first, second, torch.linalg.cross(first, second)], -1)


class PointAttention(nn.Module):
    """After the invariant point attention of Jumper et al. 2021. It has a handedness."""

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.points, self.update = mix(WIDTH, 9, bias=True), mlp(WIDTH + 3, WIDTH)
            self.to_global = Step(lambda frames, pos, x: x @ frames.mT + pos[:, None])
            self.logits = Step(lambda q, k: -(q[:, None] - k).square().sum(-1))
            self.to_local = Step(lambda frames, pos, x: ((x - pos)[:, None] @ frames)[:, 0])

        def forward(self, h, frames, pos):
            q, k, v = self.to_global(frames, pos, self.points(h).view(-1, 3, 3)).unbind(1)
            local = self.to_local(frames, pos, (self.logits(q, k) / 4).softmax(-1) @ v)
            return h + self.update(torch.cat([h, local], -1))

    def __init__(self):
        super().__init__()
        self.embed, self.frames = nn.Embedding(9, WIDTH), Step(residue_frames)
        self.layers = nn.ModuleList(self.Layer() for _ in range(2))
        self.move = Step(lambda h, frames, net: (frames @ net(h)[..., None])[..., 0], net=mix(4, 3))

    def forward(self, z, pos):
        h, frames = self.embed(z), self.frames(pos)
        for layer in self.layers:
            h = layer(h, frames, pos)
        return h, pos + self.move(h, frames)


def principal_frames(pos):
    axes = torch.linalg.eigh(pos.T @ pos)[1]
    return axes * pos.new_tensor([*itertools.product((1, -1), repeat=3)])[:, None]


class FrameAveraged(nn.Module):
    """Puny et al. 2022: a plain network, averaged over the principal axes with every sign."""

    def __init__(self):
        super().__init__()
        self.centre, self.frames = Step(lambda pos: pos - pos.mean(0)), Step(principal_frames)
        self.net, self.back = mlp(3, 3), Step(lambda out, frames: out @ frames.mT)
        self.average = Step(lambda out: out.mean(0))

    def forward(self, pos):
        frames = self.frames(pos := self.centre(pos))
        return self.average(self.back(self.net(pos @ frames), frames))


class SetTransformer(nn.Module):
    """Lee et al. 2019, on torch's own attention layers."""

    def __init__(self):
        super().__init__()
        self.embed, self.between = mix(3, 8), Step(lambda h: h)
        self.first, self.second = (nn.TransformerEncoderLayer(8, 2, 16, 0.0) for _ in range(2))
        self.pool = Step(lambda h, net: (net(h).softmax(0) * h).sum(0), net=mix(8, 1))
        self.head = mlp(8, 3)

    def forward(self, points):
        return self.head(self.pool(self.second(self.between(self.first(self.embed(points))))))


def image_offsets(pos, cell):
    shifts = cell.new_tensor([*itertools.product((-1, 0, 1), repeat=3)])
    fractions = (pos[:, None] - pos) @ cell.inverse()
    return ((fractions - fractions.round())[:, :, None] + shifts) @ cell


class Crystal(nn.Module):
    """An embedded-atom potential, with forces and stress from autograd."""

    def __init__(self):
        super().__init__()
        self.strained = Step(lambda pos, cell, strain: (pos + pos @ strain, cell + cell @ strain))
        self.offsets, self.embed = Step(image_offsets), mlp(1, 1)
        self.length = Step(lambda d: (d.square().sum(-1) + 1e-2).sqrt())
        self.density = Step(lambda r: ((1 - r / 2.6).clamp(min=0) ** 3).sum((1, 2))[:, None])
        self.stress = Step(lambda virial, cell: virial / cell.det().abs())
        self.total = Step(lambda energies, pos: energies.sum())

    def forward(self, pos, cell):
        pos, strain = pos.detach().requires_grad_(), cell.new_zeros(3, 3).requires_grad_()
        r = self.length(self.offsets(*self.strained(pos, cell, strain)))
        energy = self.total(self.embed(9 * self.density(r)), pos)
        gradient, virial = torch.autograd.grad(energy, (pos, strain))
        return {"energy": energy, "forces": -gradient, "stress": self.stress(virial, cell)}


def turned_filters(weight):
    return torch.stack([weight.roll(k, 2).rot90(k, (3, 4)) for k in range(4)], 1)


class TurningConvolution(nn.Module):
    """Cohen and Welling 2016, for quarter turns. Features are (batch, channel, turn, y, x)."""

    def __init__(self, n_in=2, turns=4, filters=turned_filters):
        super().__init__()
        self.weight, self.filters = nn.Parameter(0.3 * torch.randn(2, n_in, turns, 3, 3)), filters

    def forward(self, x):
        weight = self.filters(self.weight).flatten(2, 3).flatten(0, 1)
        return F.conv2d(x.flatten(1, -3), weight, padding=1).unflatten(1, (2, 4)).tanh()


class GroupNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift, self.middle = TurningConvolution(1, 1), TurningConvolution()
        self.norm, self.last = nn.GroupNorm(1, 2), TurningConvolution()
        self.down = Step(lambda x: F.avg_pool3d(x, (1, 2, 2)))
        self.pool = Step(lambda x: x.amax(2))

    def forward(self, x):
        return self.pool(self.last(self.down(self.norm(self.middle(self.lift(x))))))


class Dipole(nn.Module):
    """Charges that sum to zero, and the dipole and polarisability that they give."""

    def __init__(self):
        super().__init__()
        self.embed, self.charge = nn.Embedding(9, WIDTH), mlp(WIDTH, 1)
        self.near = Step(lambda pos: (-(pos[:, None] - pos).square().sum(-1) / 4).exp())
        self.neutral = Step(lambda q: q - q.mean(0))
        self.centre = Step(lambda pos: pos - pos.mean(0))
        self.outer = Step(lambda q, r: torch.einsum("n,ni,nj->ij", q[:, 0], r, r))
        self.trace = Step(lambda t: t - t.trace() / 3 * torch.eye(3, dtype=t.dtype))

    def forward(self, z, pos):
        q = self.neutral(self.charge(self.near(pos) @ self.embed(z)))
        return (q * pos).sum(0), self.trace(self.outer(q, self.centre(pos)))
