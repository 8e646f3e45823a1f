"""Small sound networks with named parts, into which `faulty_models.py` puts faults."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 4


class Step(nn.Module):
    """A module made of a function, which also gets any children by name."""

    def __init__(self, function, **children):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(children)

    def forward(self, *args):
        return self.function(*args, **self.parts)


def mlp(n_in, n_out):
    return nn.Sequential(nn.Linear(n_in, 8), nn.SiLU(), nn.Linear(8, n_out))


def mix(n_in=WIDTH, n_out=WIDTH, bias=False):
    return nn.Linear(n_in, n_out, bias=bias)


def gather_sum(values, index, count):
    return values.new_zeros(count, *values.shape[1:]).index_add(0, index, values)


def every_edge(pos):
    return (~torch.eye(len(pos), dtype=torch.bool, device=pos.device)).nonzero().T


def sorted_edges(pos):
    """Harmless: ordered along z, as a cell list orders them."""
    return pos[:, 2].argsort()[every_edge(pos)]


class Egnn(nn.Module):
    """Satorras et al. 2021. Returns invariant features and moved points."""

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.offset = Step(lambda pos, i, j: pos[i] - pos[j])
            self.radial = Step(lambda d: d.square().sum(-1, True))
            self.edge, self.node = mlp(2 * WIDTH + 1, WIDTH), mlp(2 * WIDTH, WIDTH)
            self.push = Step(lambda d, m, net: d * net(m), net=mlp(WIDTH, 1))
            self.collect = Step(gather_sum)

        def forward(self, h, pos, i, j):
            d = self.offset(pos, i, j)
            m = self.edge(torch.cat([h[i], h[j], self.radial(d)], -1))
            pos = pos + self.collect(self.push(d, m), i, len(pos))
            return h + self.node(torch.cat([h, gather_sum(m, i, len(h))], -1)), pos

    def __init__(self):
        super().__init__()
        self.graph, self.embed = Step(every_edge), nn.Embedding(9, WIDTH)
        self.layers = nn.ModuleList(self.Layer() for _ in range(3))

    def forward(self, z, pos):
        h, (i, j) = self.embed(z), self.graph(pos)
        for layer in self.layers:
            h, pos = layer(h, pos, i, j)
        return h, pos


class Painn(nn.Module):
    """Schütt et al. 2021, with vectors as (atom, xyz, channel). Returns energy and forces."""

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.filter = mlp(WIDTH + 1, 3 * WIDTH)
            self.send = Step(lambda v, unit, a, b: v * a[:, None] + unit[..., None] * b[:, None])
            self.project = mix()
            self.length = Step(lambda v: (v.square().sum(1) + 1e-3).sqrt())
            self.gate = Step(lambda v, s, net: v * net(s)[:, None], net=mlp(WIDTH, WIDTH))
            self.norm = Step(lambda v: v)

        def forward(self, s, v, i, j, r, unit):
            ds, a, b = self.filter(torch.cat([s[j], r], -1)).chunk(3, -1)
            v = self.project(v + gather_sum(self.send(v[j], unit, a, b), i, len(s)))
            s = s + gather_sum(ds, i, len(s)) / 4 + self.length(v)
            return s, self.norm(self.gate(v, s))

    def __init__(self, direct=True):
        super().__init__()
        self.graph, self.embed = Step(every_edge), nn.Embedding(9, WIDTH)
        self.distance = Step(lambda d: d.norm(dim=-1, keepdim=True))
        self.unit = Step(lambda d, r: d / r)
        self.layers = nn.ModuleList(self.Layer() for _ in range(2))
        self.energy = Step(lambda s, net: net(s).sum(), net=mlp(WIDTH, 1))
        self.head = Step(lambda v, net: net(v)[..., 0], net=mix(WIDTH, 1)) if direct else None
        self.finish = Step(lambda forces: forces)

    def forward(self, z, pos):
        pos = pos.detach().requires_grad_(self.head is None)
        s, (i, j) = self.embed(z), self.graph(pos)
        r = self.distance(d := pos[j] - pos[i])
        v, unit = s.new_zeros(len(s), 3, WIDTH), self.unit(d, r)
        for layer in self.layers:
            s, v = layer(s, v, i, j, r, unit)
        energy = self.energy(s)
        forces = self.head(v) if self.head else -torch.autograd.grad(energy, pos)[0]
        return energy, self.finish(forces)


def edge_frames(unit):
    """Harmless: the roll about each edge comes from a fixed axis."""
    side = F.normalize(torch.linalg.cross(unit, unit.new_tensor([[0.3, -0.5, 0.8]])), dim=-1)
    return torch.stack([unit, side, torch.linalg.cross(unit, side)], 1)


class Escn(nn.Module):
    """After Passaro and Zitnick 2023, with vectors only: mix in each edge's frame."""

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.along, self.across = mlp(2 * WIDTH + 1, 2 * WIDTH), mix()
            self.act = Step(lambda across: across)
            self.back = Step(lambda frame, local: frame.mT @ local)

        def forward(self, s, v, i, j, r, frame):
            local = frame @ v[j]
            ds, along = self.along(torch.cat([s[j], local[:, 0], r], -1)).chunk(2, -1)
            local = torch.cat([along[:, None], self.act(self.across(local[:, 1:]))], 1)
            return s + gather_sum(ds, i, len(s)), v + gather_sum(self.back(frame, local), i, len(s))

    def __init__(self):
        super().__init__()
        self.embed, self.frames = nn.Embedding(9, WIDTH), Step(edge_frames)
        self.layers = nn.ModuleList(self.Layer() for _ in range(3))
        self.head = Step(lambda v, net: net(v)[..., 0], net=mix(WIDTH, 1))

    def forward(self, z, pos):
        s, (i, j) = self.embed(z), every_edge(pos)
        r = (d := pos[j] - pos[i]).norm(dim=-1, keepdim=True)
        v, frame = s.new_zeros(len(s), 3, WIDTH), self.frames(d / r)
        for layer in self.layers:
            s, v = layer(s, v, i, j, r, frame)
        return s.sum(), self.head(v)


class Nequip(nn.Module):
    """After Batzner et al. 2022, on e3nn."""

    IRREPS = "3x0e+2x1o+1x2e"

    def __init__(self):
        from e3nn import nn as enn
        from e3nn import o3

        super().__init__()
        self.embed, self.graph = nn.Embedding(9, 14), Step(every_edge)
        self.harmonics = Step(lambda d: o3.spherical_harmonics([0, 1, 2], d, True, "component"))
        gates = [enn.Gate("3x0e", [F.silu], "3x0e", [torch.sigmoid], "2x1o+1x2e") for _ in "ab"]
        self.products = nn.ModuleList(
            o3.FullyConnectedTensorProduct(self.IRREPS, "0e+1o+2e", gate.irreps_in)
            for gate in gates
        )
        self.gates = nn.ModuleList(gates)
        self.after = nn.ModuleList(Step(lambda h: h) for _ in gates)
        self.head = Step(lambda h, net: net(h), net=o3.Linear(self.IRREPS, "1o"))

    def forward(self, z, pos):
        h, (i, j) = F.pad(self.embed(z)[:, :3], (0, 11)), self.graph(pos)
        harmonics = self.harmonics(d := pos[j] - pos[i]) * (-d.norm(dim=-1, keepdim=True)).exp()
        for product, gate, after in zip(self.products, self.gates, self.after, strict=True):
            h = after(h + gate(gather_sum(product(h[j], harmonics), i, len(h))))
        return h[:, :3].sum(), self.head(h)


def vector_relu(v, net):
    """Deng et al. 2021: cut off the part that points against a learned direction."""
    k = F.normalize(net(v), dim=-2)
    return v - (v * k).sum(-2, True).clamp(max=0) * k


class VectorNeurons(nn.Module):
    """Points to an invariant code. Features are (point, neighbour, xyz, channel)."""

    def __init__(self):
        super().__init__()
        self.centre = Step(lambda pos: pos - pos.mean(0))
        self.knn = Step(lambda pos: torch.cdist(pos, pos).topk(5, largest=False).indices[:, 1:])
        self.lift = Step(lambda own, other: torch.stack([own, other - own], -1))
        self.first, self.second = mix(2), mix()
        self.act, self.pool = Step(vector_relu, net=mix()), Step(lambda v: v.mean(1))
        self.invariant = Step(lambda v, net: (net(v).mT @ v).flatten(1), net=mix(WIDTH, 3))
        self.head = Step(lambda h, net: net(h).amax(0), net=mlp(3 * WIDTH, 5))

    def forward(self, pos):
        pos = self.centre(pos)
        other = pos[self.knn(pos)]
        v = self.first(self.lift(pos[:, None].expand_as(other), other))
        return self.head(self.invariant(self.second(self.pool(self.act(v)))))


class PointNet(nn.Module):
    """Qi et al. 2017, labelling each point. It claims only that their order does not matter."""

    def __init__(self):
        super().__init__()
        self.local, self.heads = mlp(3, 6), Step(lambda h: h)
        self.pool, self.label = Step(lambda h: h.amax(0)), mlp(12, 2)
        self.finish = Step(lambda scores, pos: scores)

    def forward(self, pos):
        h = self.heads(self.local(pos))
        return self.finish(self.label(torch.cat([h, self.pool(h).expand_as(h)], -1)), pos)


class Averaged(nn.Module):
    """Test-time augmentation of a plain network, over a mirror or over quarter turns."""

    def __init__(self, channels=2, turns=False):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 4, 3, 1, 1), nn.ReLU(), nn.Conv2d(4, channels, 3, 1, 1)
        )
        self.poses = range(4 if turns else 2)
        self.do = Step(lambda x, k: x.rot90(k, (2, 3)) if turns else x.flip(3) if k else x)
        self.undo = Step(lambda y, k: y.rot90(-k, (2, 3)) if turns else y.flip(3) if k else y)
        self.merge, self.finish = Step(lambda ys: sum(ys) / len(ys)), Step(lambda y: y)

    def forward(self, x):
        return self.finish(self.merge([self.undo(self.net(self.do(x, k)), k) for k in self.poses]))


class Isotropic(nn.Module):
    """A convolution that commutes with the square's symmetries and with cyclic shifts."""

    def __init__(self, n_in=WIDTH, n_out=WIDTH):
        super().__init__()
        self.mix = nn.Conv2d(2 * n_in, n_out, 1)

    def forward(self, x):
        blurred = F.avg_pool2d(F.pad(x, (1, 1, 1, 1), "circular"), 3, 1)
        return self.mix(torch.cat([x, blurred], 1)).tanh()


class UNet(nn.Module):
    """Exact under the square's symmetries, and under cyclic shifts by two pixels."""

    def __init__(self):
        super().__init__()
        self.prepare, self.encode = Step(lambda x: x.expand(-1, 2, -1, -1)), Isotropic(2)
        self.down, self.middle = nn.AvgPool2d(2), Isotropic()
        self.up, self.decode = nn.Upsample(scale_factor=2), Isotropic(2 * WIDTH, 2)
        self.join = Step(lambda skip, deep: torch.cat([skip, deep], 1))

    def forward(self, x):
        skip = self.encode(self.prepare(x))
        return self.decode(self.join(skip, self.up(self.middle(self.down(skip)))))


def slopes(x):
    return [x.roll(-1, axis) - x.roll(1, axis) for axis in (3, 2)]


class Flow(nn.Module):
    """Optical flow from two frames, along the gradient of their features."""

    def __init__(self):
        super().__init__()
        self.features, self.speed = Isotropic(2, 1), Isotropic(2, 1)
        self.gradient = Step(lambda x: torch.cat(slopes(x), 1))
        self.refine = Step(lambda flow: flow)
        self.upsample = Step(lambda flow: 2 * F.interpolate(flow, scale_factor=2, mode="bilinear"))

    def forward(self, x):
        return self.upsample(self.refine(self.gradient(self.features(x)) * self.speed(x)))
