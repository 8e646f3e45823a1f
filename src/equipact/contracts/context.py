"""What one value must know of the rest of its call: the image's size, and what is padding."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from equipact.errors import ContractError
from equipact.groups import Element, Group
from equipact.groups.factor import FactorKind
from equipact.laws import Law
from equipact.laws.arrays import is_real
from equipact.laws.base import Names, Shape, reorder
from equipact.laws.rep import fields_of

Masks: TypeAlias = tuple[tuple[Names, Tensor], ...]
"""For each mask, the names of its axes, and which entries are real."""

REWRITES = 4  # enough to give any two of eight quaternions opposite signs
_PADDING_STEP = 0.3  # of the real entries' spread: no copy coincides with its source


@dataclass(frozen=True, eq=False)
class Context:
    """`canvas` is the (width, height) of the input image that the value belongs to.

    `sample` is its place in any lists that hold one item for each sample, and `number` its place
    among the leaves. `given_axes` are named by an input, so the model has to keep their order.
    `shifted_by` is the shift that last moved the value, where the group has a margin.
    """

    group: Group | None = None
    canvas: Shape | None = None
    masks: Masks = ()
    sample: tuple[int, ...] = ()
    number: int = 0
    unordered: tuple[str, ...] = ()
    given_axes: frozenset[str] = frozenset()
    shifted_by: Element | None = None

    def element(self, g: Element, law: Law) -> Element:
        """g as it acts on this value. An image is its own canvas."""
        return g if self.canvas is None or law.traits.pixels else g.on_canvas(self.canvas)

    def after(self, g: Element, law: Law) -> Context:
        has_margin = any(g.shift) and self.group is not None and self.group.margin
        if not (self.canvas or self.masks or has_margin):
            return self
        masks = []
        for names, real in self.masks:
            for axis, name in enumerate(names):
                real = reorder(g, name, real, axis)
            masks.append((names, real))
        return replace(
            self,
            canvas=self.canvas and g.on_canvas(self.canvas).canvas,
            masks=tuple(masks),
            shifted_by=self.element(g, law) if has_margin else None,
        )

    def real(self, law: Law, shape: Shape) -> Tensor | None:
        """Which entries are no padding, shaped to broadcast; None if no mask applies."""
        if not self.masks or law.traits.mask or law.traits.opaque or law.bare.is_inert:
            return None
        found = None
        for mask_names, real in self.masks:
            for part in _aligned(mask_names, real, law.axis_names(len(shape)), shape):
                found = part if found is None else found & part
        return found

    def rewritten(self, rewrite: tuple[str, int], law: Law, value: Tensor) -> Tensor:
        """Another value that means the same, for `Element.rewrite`."""
        assert self.group is not None
        kind, seed = rewrite
        if kind != "padding":
            return _with_other_signs(law, value, self.group, self.number, seed)
        real = self.real(law, tuple(value.shape))
        if real is None or real.all() or not real.any() or law.traits.graphs_along:
            return value
        rng = np.random.default_rng([seed, zlib.crc32(str(self.number).encode())])
        other = _other_padding(law, value.detach().cpu(), real, self.group, rng)
        return torch.where(real.to(value.device), value, other.to(value.dtype).to(value.device))


def rewrite_kinds(laws: Iterable[Law]) -> list[FactorKind]:
    """The kinds of `Element.rewrite` that can change inputs with these laws."""
    traits = [field.traits for law in laws for field in law.primitives]
    kinds: list[FactorKind] = ["padding"] if any(own.mask for own in traits) else []
    return [*kinds, "quaternion sign"] if any(own.unsigned for own in traits) else kinds


def _aligned(mask_names: Names, real: Tensor, names: Names, shape: Shape) -> list[Tensor]:
    """The mask, once for each way in which its named axes lie on those of a value."""
    named = [name for name in mask_names if name not in ("_", "")]
    if any(names.count(name) < named.count(name) for name in named):
        return []
    # A mask of one axis covers the rows and the columns of a pair matrix.
    turns = names.count(named[0]) if len(named) == 1 else 1
    found = []
    for turn in range(turns):
        free, part, places = list(range(len(shape))), real, list[int]()
        for axis, name in enumerate(mask_names):
            size = real.shape[axis]
            fitting = [
                i for i in free if names[i] == (name or "_") or (i, names[i]) == (axis, name)
            ]
            if name in named and shape[place := fitting[turn]] != size:
                raise ContractError(
                    f"the axis {name} has length {shape[place]} here, but {size} in its mask."
                )
            if name not in named:
                place = next((i for i in fitting if shape[i] == size), -1)
            if place < 0:  # the value is shared along this axis, as one table is by a batch
                part = part.any(len(places))
            else:
                free.remove(place)
                places.append(place)
        sizes = [size if axis in places else 1 for axis, size in enumerate(shape)]
        found.append(part.permute(np.argsort(places).tolist()).reshape(sizes))
    return found


def _other_padding(
    law: Law, value: Tensor, real: Tensor, group: Group, rng: np.random.Generator
) -> Tensor:
    """Copies of real entries, moved a little: values that the model must be able to take."""
    axes = [axis for axis, size in enumerate(real.shape) if size > 1]
    front = list(range(len(axes)))
    rows = value.movedim(axes, front)
    sources = rows[real.squeeze()]
    picks = torch.from_numpy(rng.integers(len(sources), size=rows.shape[: len(axes)]))
    copies = sources[picks].movedim(front, axes)
    if not is_real(value) or law.traits.structural:
        return copies
    reach = torch.zeros(value.shape, dtype=torch.float64)
    spread = float(sources.std(0, correction=0).nan_to_num().mean()) or None
    blocks = (fields_of(law, part, group) for part in (copies.nan_to_num(0, 0, 0), reach))
    for (field, block), (_, target) in zip(*blocks, strict=True):
        target += field.step_size(block, spread, False)
    noise = torch.from_numpy(rng.uniform(-_PADDING_STEP, _PADDING_STEP, value.shape))
    return law.constrain(copies, copies + reach * noise, group)


def _with_other_signs(law: Law, value: Tensor, group: Group, first: int, seed: int) -> Tensor:
    """Seed 0 negates every quaternion, and seed k those with bit k - 1 set in their number."""
    if not any(field.traits.unsigned for field in law.primitives):
        return value
    value = value.clone()
    for field, block in fields_of(law, value, group):
        if field.traits.unsigned:
            numbers = first + torch.arange(block[..., :1].numel(), device=value.device)
            is_negated = (2 * numbers + 1) // 2**seed % 2
            block *= (1 - 2 * is_negated).reshape(block[..., :1].shape)
            first += len(numbers)
    return value
