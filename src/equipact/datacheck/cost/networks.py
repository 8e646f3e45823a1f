"""The small model that stands in when the user brings none. It knows nothing of rotations."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from equipact.datacheck.cost.task import Target, Task, Tensors
from equipact.datacheck.samples.columns import Column
from equipact.datacheck.samples.fields import classes_of, node_axis
from equipact.errors import InputError

_WIDTH = 64
_CHANNELS = 16
_MAX_PAIRED_NODES = 32
_SIDE = 32


class SmallNetwork(nn.Module):
    """Convolutions for images, message passing for sets of points, and an MLP for the rest."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        samples = task.samples
        axis, lengths = node_axis(samples)
        is_set = axis in samples.group.permuted_axes or np.ptp(lengths) > 0
        self.lengths = lengths if is_set else None
        self.readers = nn.ModuleDict(
            {
                str(at): _Reader(column, self._kind(column))
                for at, column in enumerate(samples.inputs)
                if not column.law.traits.index_into and self._kind(column) != "ragged"
            }
        )
        self.sender, self.receiver = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.message, self.update = _mlp(_WIDTH, _WIDTH), _mlp(2 * _WIDTH, _WIDTH)
        self.heads = nn.ModuleList(
            _Head(target, self._kind(target.column), task) for target in task.targets
        )

    def forward(self, *columns: Tensor) -> Tensors:
        read = [reader(columns[int(at)]) for at, reader in self.readers.items()]
        nodes = sum((rows for rows, _ in read[1:]), read[0][0])
        pixels = next((maps for _, maps in read if maps is not None), None)
        if 1 < nodes.shape[1] <= _MAX_PAIRED_NODES:
            pairs = self.receiver(nodes)[:, :, None] + self.sender(nodes)[:, None]
            context = self.message(pairs).mean(2)
        else:
            context = self.message(nodes).mean(1, keepdim=True).expand_as(nodes)
        nodes = nodes + self.update(torch.cat([nodes, context], 2))
        return tuple(head(nodes, pixels, columns) for head in self.heads)

    def _kind(self, column: Column) -> str:
        if column.law.traits.pixels:
            return "image"
        if self.lengths is not None and column.values[0].ndim > column.law.bare.rank:
            pairs = zip(column.values, self.lengths, strict=True)
            if all(v.shape == (n, *column.values[0].shape[1:]) for v, n in pairs):
                return "nodes"
        return "ragged" if isinstance(column.values, list) else "whole"


class _Reader(nn.Module):
    """One input as (samples, nodes or 1, width), and for an image also as feature maps."""

    def __init__(self, column: Column, kind: str) -> None:
        super().__init__()
        self.kind, first = kind, column.values[0]
        classes = classes_of(column)
        self.classes = None if classes is None else torch.from_numpy(classes.astype(np.int64))
        self.offset, self.spread = (0.0, 1.0) if classes is not None else _moments(column)
        if kind == "image":
            channels = first.size // (first.shape[-1] * first.shape[-2])
            self.maps = nn.Sequential(
                nn.Conv2d(channels, _CHANNELS, 3, padding=1),
                nn.SiLU(),
                nn.Conv2d(_CHANNELS, _CHANNELS, 3, padding=1),
            )
            width = 16 * _CHANNELS
        else:
            width = int(np.prod(first.shape[kind == "nodes" :])) * (
                1 if classes is None else len(classes)
            )
        self.linear = nn.Linear(width, _WIDTH)

    def forward(self, value: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.classes is not None and self.kind != "image":
            value = value[..., None] == self.classes
        value = (value.to(self.linear.weight.dtype) - self.offset) / self.spread
        if self.kind != "image":
            rows = value.reshape(len(value), value.shape[1] if self.kind == "nodes" else 1, -1)
            return self.linear(rows), None
        images = value.reshape(len(value), -1, *value.shape[-2:])
        maps = self.maps(functional.avg_pool2d(images, -(-min(images.shape[-2:]) // _SIDE)))
        pooled = functional.adaptive_max_pool2d(maps, 4).flatten(1)
        return self.linear(pooled)[:, None], maps


class _Head(nn.Module):
    def __init__(self, target: Target, kind: str, task: Task) -> None:
        super().__init__()
        column = target.column
        if kind == "ragged" or (kind == "image" and column.values[0].ndim > 3):
            raise InputError(
                f"The small default model cannot predict {column.name}. Pass your own."
            )
        self.kind, first = kind, column.values[0]
        scores = () if target.classes is None else (len(target.classes),)
        self.shape = (*first.shape[kind == "nodes" :], *scores)
        self.offset, self.spread = (0.0, 1.0) if scores else _moments(column)
        # Points are predicted as steps from the input points, and images at the input's size.
        anchors = (
            at
            for at, source in enumerate(task.samples.inputs)
            if (kind == "image" and source.law.traits.pixels)
            or (source.law.traits.position and source.values[0].shape == first.shape)
        )
        self.anchor = next(anchors, None) if kind == "image" or column.law.traits.position else None
        if kind == "image":
            if self.anchor is None:
                raise InputError(
                    f"The small default model needs an image to predict {column.name}."
                )
            self.shape = scores or first.shape[:-2]
            convolution = nn.Conv2d(_CHANNELS, int(np.prod(self.shape)), 3, padding=1)
            self.last = nn.Sequential(nn.SiLU(), convolution)
            self.ratio = first.shape[-1] / task.samples.inputs[self.anchor].values[0].shape[-1]
        else:
            self.last = _mlp(_WIDTH, int(np.prod(self.shape)))

    def forward(self, nodes: Tensor, pixels: Tensor | None, columns: Tensors) -> Tensor:
        if self.kind == "image" and self.anchor is not None:
            size = [round(self.ratio * side) for side in columns[self.anchor].shape[-2:]]
            maps: Tensor = functional.interpolate(self.last(pixels), size, mode="bilinear")
            return (self.offset + self.spread * maps).reshape(len(maps), *self.shape, *size)
        rows = nodes if self.kind == "nodes" else nodes.mean(1)
        value: Tensor = self.spread * self.last(rows).reshape(*rows.shape[:-1], *self.shape)
        return value + (self.offset if self.anchor is None else columns[self.anchor])


def _mlp(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.SiLU(), nn.Linear(inputs, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, outputs)
    )


def _moments(column: Column) -> tuple[float, float]:
    numbers = np.concatenate(column.values[:1000], axis=None).astype(np.float64)
    return float(numbers.mean()), float(numbers.std()) or 1.0
