"""Any samples as the same few tensors: rows of typed columns, with a mask for padding.

Points are centred and scaled where the group allows that, and images are shrunk. Every step
commutes with the group, so it can cost power but not validity.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from equipact.datacheck.samples.dataset import Samples
from equipact.datacheck.samples.fields import Field, fields_of_column, node_axis
from equipact.datacheck.stats.robust import outlier_limit
from equipact.groups import Group
from equipact.laws import BatchedElements
from equipact.laws.cartesian import Graded, Voigt

_NEGLIGIBLE = 1e-6  # Beside the large labels: a zero with rounding, which is no typical deviation.
_CONSTANT = 1e-12  # A relative spread below this is float64 rounding.


@dataclass(frozen=True)
class Block:
    """Fields side by side, as `values` (samples, nodes or 1, columns). Padding is zero."""

    name: str
    fields: Sequence[Field]
    values: Tensor

    @classmethod
    def of(cls, name: str, fields: Sequence[Field], mask: Tensor) -> Block:
        """A field of the whole sample is repeated for each node that the mask has."""
        parts = [field.values.flatten(2).float() * mask[..., None] for field in fields]
        return cls(name, fields, torch.cat([mask.new_zeros(*mask.shape, 0), *parts], 2))

    def transformed(self, group: Group, matrices: Tensor, values: Tensor | None = None) -> Tensor:
        """Return the block's values, or others of the same type, with a matrix for each sample."""
        values = self.values if values is None else values
        if not self.fields:
            return values
        gs = BatchedElements.linear(group, matrices)
        parts = values.split([field.width for field in self.fields], 2)
        moved = zip(self.fields, parts, strict=True)
        return torch.cat([field.law.transform_batch(gs, part) for field, part in moved], 2)

    def vectors(self, *, odd: bool) -> list[slice]:
        """Return the columns of each plain vector, and with `odd` of each pseudovector too."""
        found, start = [], 0
        for field in self.fields:
            kind, size = field.kind, field.values.shape[-1]
            if kind.traits.spatial and odd >= kind.traits.odd:
                found += [slice(at, at + size) for at in range(start, start + field.width, size)]
            start += field.width
        return found


@dataclass(frozen=True)
class Packed:
    """`moving` and `scalars` are the inputs. Each label has unit spread, or is constant."""

    group: Group
    mask: Tensor
    axis: str | None
    moving: Block
    scalars: Tensor
    labels: Sequence[Block]
    centre: Tensor | None
    log_size: Tensor | None

    @classmethod
    def of(cls, samples: Samples, rng: np.random.Generator) -> Packed:
        group = samples.group
        axis, lengths = node_axis(samples)
        mask = (torch.arange(int(lengths.max())) < torch.from_numpy(lengths)[:, None]).float()
        sides = [
            {
                column.name: fields_of_column(column, group, axis, lengths, rng)
                for column in columns
                if not column.law.traits.index_into
            }
            for columns in (samples.inputs, samples.targets)
        ]
        inputs = [field for fields in sides[0].values() for field in fields]
        centre = _centre(inputs, mask) if group.translates else None
        size = _size(inputs, mask, centre) if group.has("scale") else None

        def placed(fields: Sequence[Field], *, robust: bool = False) -> list[Field]:
            found = (_placed(field, centre, size) for field in fields)
            kept = (_compress_outliers(field, mask, group) if robust else field for field in found)
            return [_standardised(field, mask, group) for field in kept]

        moving = placed([field for field in inputs if is_transformed(field, group)])
        still = placed([field for field in inputs if not is_transformed(field, group)])
        return cls(
            group,
            mask,
            axis,
            Block.of("inputs", moving, mask),
            Block.of("inputs", still, mask).values,
            [
                Block.of(
                    name, placed(fields, robust=True), mask if fields[0].per_node else mask[:, :1]
                )
                for name, fields in sides[1].items()
            ],
            None if centre is None else _relative(centre, inputs, mask),
            None if size is None else size.log().float()[:, None],
        )

    def __len__(self) -> int:
        return len(self.mask)

    @property
    def is_ragged(self) -> bool:
        return not bool(self.mask.all())

    def pooled(self, rows: Tensor) -> Tensor:
        """Average (samples, nodes or 1, columns) over the nodes."""
        if rows.shape[1] == 1:
            return rows[:, 0]
        return (rows * self.mask[..., None]).sum(1) / self.mask.sum(1, keepdim=True)


def is_transformed(field: Field, group: Group) -> bool:
    if field.kind.traits.spatial:
        return True
    return group.linear is not None and field.kind.is_moved(group.linear)


def _mean(values: Tensor, mask: Tensor) -> Tensor:
    """Average (samples, nodes or 1, channels, size) over nodes and channels."""
    weights = mask[:, : values.shape[1], None].double()
    return (values.mean(2) * weights).sum(1) / weights.sum(1)


def _centre(fields: Sequence[Field], mask: Tensor) -> Tensor | None:
    points = [field for field in fields if field.kind.traits.position]
    return _mean(max(points, key=lambda field: field.per_node).values, mask) if points else None


def _relative(centre: Tensor, fields: Sequence[Field], mask: Tensor) -> Tensor:
    """Return each centre's offset from their mean, in units of the typical cloud."""
    size = _size([field for field in fields if field.kind.traits.position], mask, centre)
    assert size is not None
    return ((centre - centre.mean(0)) / size.mean()).float()


def _size(fields: Sequence[Field], mask: Tensor, centre: Tensor | None) -> Tensor | None:
    for field in fields:
        if degree := _degree(field):
            squared = _mean(_placed(field, centre, None).values.square(), mask).sum(1)
            return torch.where(squared > 0, squared, 1.0) ** (0.5 / degree)
    return None


def _degree(field: Field) -> float:
    return field.kind.degree if isinstance(field.kind, Graded) else field.kind.traits.position


def _placed(field: Field, centre: Tensor | None, size: Tensor | None) -> Field:
    values = field.values
    if centre is not None and field.kind.traits.position:
        values = values - centre[:, None, None]
    if size is not None:
        values = values / size[:, None, None, None] ** _degree(field)
    return replace(field, values=values)


def _compress_outliers(field: Field, mask: Tensor, group: Group) -> Field:
    """Where outliers would set a label's spread and hide the rest, shorten them to a logarithm."""
    if field.is_one_hot:
        return field
    real = mask[:, : field.values.shape[1]] > 0
    is_free = field.keeps_offsets or not is_transformed(field, group)
    offset = field.values[real].movedim(1, 0).flatten(1).median(1).values[:, None] * is_free
    centred = field.values - offset
    # The length must not depend on the pose, and Voigt's form lists each shear only once.
    counts = torch.tensor([1, 1, 1, 2, 2, 2]) if isinstance(field.kind, Voigt) else 1
    lengths = (centred.square() * counts).sum(3, keepdim=True).sqrt()
    values = field.values.clone()
    for channel, own in enumerate(lengths[real][..., 0].T.numpy()):
        limit = outlier_limit(own[own > _NEGLIGIBLE * np.quantile(own, 0.98, method="lower")])
        if np.sqrt(np.mean(own**2)) > limit:
            excess = (lengths[:, :, channel] / limit).clamp_min(1)
            shorter = centred[:, :, channel] * (1 + excess.log()) / excess
            values[:, :, channel] = offset[channel] + shorter
    return replace(field, values=values)


def _standardised(field: Field, mask: Tensor, group: Group) -> Field:
    rows = field.values[mask[:, : field.values.shape[1]] > 0]
    is_free = field.keeps_offsets or not is_transformed(field, group)
    offset = rows.mean((0, 2), keepdim=True) * is_free
    squares = (rows - offset).square().mean((0, 2), keepdim=True)
    spread = (squares.mean() if field.is_one_hot else squares).sqrt()
    varies = spread > _CONSTANT * rows.abs().max()
    return replace(field, values=(field.values - offset) * torch.where(varies, 1 / spread, 0.0))
