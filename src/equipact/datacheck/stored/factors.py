"""The parts of a pose that are tested apart: rotation, reflection, translation, scale and order.

A factor holds each sample's real pose, and describes the samples in any poses that it is given.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from equipact.datacheck.report.results import MIRROR
from equipact.datacheck.samples.packing import Block, Packed
from equipact.datacheck.stats.features import Reduction, normal, outer, squares, standardised
from equipact.datacheck.stored.shapes import Shapes
from equipact.groups import Factor, HaarSampler

_MAX_SLOTS = 8


@dataclass(frozen=True)
class View:
    """Features of samples in given poses.

    `bare` (samples, k) are functions of the pose alone, the simplest first. `whole` are further
    families for each sample, and `nodes` (samples, nodes, k) is one for each node.
    """

    bare: list[Tensor]
    whole: list[Tensor]
    nodes: Tensor

    @property
    def families(self) -> list[Tensor]:
        return [torch.cat(self.bare, 1), *self.whole]


class PoseFactor(ABC):
    """`context` (samples, k) is what, beside the shape, this part of the pose may be tied to."""

    name: str
    poses: Tensor
    context: Tensor

    @abstractmethod
    def view(self, poses: Tensor) -> View: ...

    @abstractmethod
    def carry(self, label: Block, values: Tensor, poses: Tensor, back: bool = False) -> Tensor:
        """Put a label's moved-back values into these poses, or take them `back` out."""

    def draw(self, rng: np.random.Generator) -> Tensor | None:
        """Return uniform poses, if the factor has a uniform distribution."""
        return None


class Orientation(PoseFactor):
    """The rotation or the chirality of each frame, with the other held as it is."""

    def __init__(
        self,
        name: str,
        packed: Packed,
        shapes: Shapes,
        sampler: HaarSampler,
        frames: Tensor,
        rng: np.random.Generator,
    ) -> None:
        self.name, self.packed, self.sampler, self.rows = name, packed, sampler, shapes.rows
        flipped = torch.linalg.det(frames) < 0
        self.after = torch.eye(frames.shape[-1], dtype=frames.dtype).expand_as(frames)
        flips = (
            self.after
            if sampler.mirror is None
            else torch.from_numpy(sampler.mirrors(flipped.numpy()))
        )
        if name == MIRROR:
            self.poses, self.context = flips, shapes.summary[:, :0]
        else:
            self.poses, self.context = frames @ flips.inverse(), flipped.float()[:, None]
            self.after = flips
        self.columns = packed.moving.vectors(odd=False)
        # Fitted in uniform poses, so that the features know nothing of the real ones.
        rows = self._placed(self.draw(rng))
        self.narrow = Reduction.fit(rows, 9)
        self.flat = Reduction.fit(self._ordered(rows), 48)
        self.flatter = Reduction.fit(self.flat(self._ordered(rows)), 15)
        self.kinds = Reduction.fit(packed.scalars, 4)(packed.scalars).clamp(-4, 4)
        width = self.narrow(rows).shape[-1]
        self.directions = torch.cat([torch.eye(width), normal(rng, width, 12)], 1).float()
        self.waves = 2 * normal(rng, frames.shape[-1], 24 * frames.shape[-1]).view(-1, 24)
        self.mix = normal(rng, min(rows.shape[1], _MAX_SLOTS) * len(self.columns), 24)

    def draw(self, rng: np.random.Generator) -> Tensor:
        count = len(self.packed)
        if self.name == MIRROR:
            return torch.from_numpy(self.sampler.mirrors(rng.random(count) < 0.5))
        return torch.from_numpy(self.sampler.rotations(count, rng))

    def carry(self, label: Block, values: Tensor, poses: Tensor, back: bool = False) -> Tensor:
        frames = poses @ self.after
        return label.transformed(self.packed.group, frames.inverse() if back else frames, values)

    def view(self, poses: Tensor) -> View:
        rows, pooled = self._placed(poses), self.packed.pooled
        few = self.narrow(rows)
        ones = torch.ones_like(few[..., :1])
        radii = self.rows.square().mean(2, keepdim=True).clamp_max(4)
        nodes = torch.cat(
            [ones, self.kinds, outer(torch.cat([ones, self.kinds, radii], 2), few)], 2
        )
        nodes = torch.cat([nodes, squares(few)], 2)
        whole = [pooled(nodes)]
        flat = self.flat(self._ordered(rows))
        if self.name == MIRROR:
            hand = torch.linalg.det(poses).float()[:, None]
            return View([hand], [whole[0], flat, *self._volumes(rows)], nodes)
        along = few @ self.directions
        bent = [along**3, along**4 / 3, along.abs(), (2 * along).sin(), (2 * along).cos()]
        extents = [along.amax(1), along.amin(1)]
        whole.append(torch.cat([pooled(torch.cat(bent, 2)), *extents], 1))
        if flat.shape[1] > few.shape[2]:
            whole += [flat, squares(self.flatter(flat))]
        entries = poses.flatten(1).float()
        bare = [entries[:, :36], squares(entries[:, :9]), (entries @ self.waves + 1).sin()]
        return View(bare, whole, nodes)

    def _placed(self, poses: Tensor) -> Tensor:
        # Shortening outliers keeps a few large samples from deciding the test.
        rows = self.rows * (self.rows.square().mean(2, keepdim=True) / 6).clamp_min(1).rsqrt()
        return self.carry(self.packed.moving, rows, poses)

    def _ordered(self, rows: Tensor) -> Tensor:
        return rows[:, : 4 if self.packed.is_ragged else 64].flatten(1)

    def _volumes(self, rows: Tensor) -> list[Tensor]:
        """Signed volumes, which only a reflection changes."""
        if not self.columns:
            return []
        vectors = torch.stack([rows[..., part] for part in self.columns], 2)
        dim = vectors.shape[-1]
        first = vectors[:, :_MAX_SLOTS].flatten(1, 2)
        radii = vectors.square().sum(-1).mean(2, keepdim=True)
        weights = torch.cat([torch.ones_like(radii), radii, radii.square(), self.kinds], 2)
        sums = torch.einsum("snw,sncd->swcd", weights, vectors).flatten(1, 2)
        sets = [first, first.diff(dim=1), (first.mT @ self.mix).mT, sums / rows.shape[1]]
        volumes = [torch.linalg.det(s.unfold(1, dim, 1)) for s in sets if s.shape[1] >= dim]
        return [torch.cat(volumes, 1).tanh()]


class Offset(PoseFactor):
    """Where a cloud lies, or how large it is. Neither has a uniform distribution."""

    def __init__(self, name: str, packed: Packed, offsets: Tensor, frames: Tensor | None) -> None:
        self.name, self.packed, self.frames = name, packed, frames
        self.poses = standardised(offsets).clamp(-4, 4)
        rows = packed.moving.values
        parts = [rows[:, :_MAX_SLOTS].flatten(1), rows.amax(1), rows.amin(1)]
        few = Reduction.fit(rows, 6)(rows)
        parts += [packed.pooled(outer(few, packed.scalars[..., :4])), packed.pooled(squares(few))]
        context = standardised(torch.cat(parts, 1)).clamp(-5, 5)
        self.context = Reduction.fit(context, 64)(context)

    def carry(self, label: Block, values: Tensor, poses: Tensor, back: bool = False) -> Tensor:
        if self.frames is None:
            return values
        frames = self.frames.inverse() if back else self.frames
        return label.transformed(self.packed.group, frames, values)

    def view(self, poses: Tensor) -> View:
        scalars = self.packed.scalars[..., :4]
        weights = torch.cat([self.packed.mask[..., None], scalars], 2)
        bare = [poses, squares(poses[:, :6]), (2 * poses).sin(), (2 * poses).cos()]
        weighted = outer(weights, poses[:, None])
        return View(bare, [self.packed.pooled(weighted)], weighted)


class Order(PoseFactor):
    """The order of the nodes. A pose lists the node in each place, and labels are not rotated."""

    def __init__(self, packed: Packed) -> None:
        self.name, self.packed = str(Factor("permutation", packed.axis)), packed
        self.poses = torch.arange(packed.mask.shape[1]).expand(len(packed), -1)
        self.context = packed.mask[:, :0]
        rows = packed.moving.values
        plain = torch.cat(
            [rows, rows.square().mean(2, keepdim=True).nan_to_num(), packed.scalars], 2
        )
        # A fixed mix, since principal components could learn the real order.
        mix = normal(np.random.default_rng(0), plain.shape[2], 8)
        self.rows = (plain if plain.shape[2] <= 8 else plain @ mix).clamp(-5, 5)

    def draw(self, rng: np.random.Generator) -> Tensor:
        return (torch.from_numpy(rng.random(self.poses.shape)) - self.packed.mask).argsort(1)

    def carry(self, label: Block, values: Tensor, poses: Tensor, back: bool = False) -> Tensor:
        order = poses.argsort(1) if back else poses
        return values if values.shape[1] == 1 else values.take_along_dim(order[..., None], 1)

    def view(self, poses: Tensor) -> View:
        rows, mask = self.rows.take_along_dim(poses[..., None], 1), self.packed.mask
        places = torch.arange(mask.shape[1])
        share = (places / mask.sum(1, keepdim=True))[..., None].float()
        slots = (places[:, None] == torch.arange(_MAX_SLOTS)).float().expand(len(rows), -1, -1)
        steps = rows.diff(dim=1).square() * mask[:, 1:, None]
        trends = [self.packed.pooled(rows * share), steps.sum(1) / mask.sum(1, keepdim=True)]
        first = rows[:, :_MAX_SLOTS].flatten(1)
        return View([first], [torch.cat(trends, 1)], torch.cat([slots, share], 2))
