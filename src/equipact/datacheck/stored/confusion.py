"""Which classes an element of a finite group maps onto one another."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from equipact.datacheck.report.results import Confusion
from equipact.datacheck.samples.fields import Pixels, classes_of
from equipact.datacheck.samples.packing import Block
from equipact.datacheck.stored.stored_labels import StoredLabelTest
from equipact.groups import Element

_MAX_ELEMENTS = 16  # Each costs a nearest-neighbour search over all samples.
_NEIGHBOURS = 5
_TYPICAL = 0.75  # A moved sample must be as near its neighbours as this share of the class is.
_MIN_SHARE = 0.1  # Rarer confusions come from the classifier's own errors.


def confusions(observation: StoredLabelTest) -> tuple[Confusion, ...]:
    """Classify moved samples by their nearest real ones, where those are as near as usual."""
    packed, samples, sampler = observation.packed, observation.samples, observation.sampler
    column = samples.targets[0]
    classes = classes_of(column)
    listed = None if sampler is None else sampler.listed
    if listed is None or len(listed) > _MAX_ELEMENTS or packed.is_ragged:
        return ()
    if classes is None or any(value.size != 1 for value in column.values):
        return ()
    stored = np.asarray(column.values).reshape(-1)
    labels = torch.from_numpy((stored[:, None] == classes).argmax(1))
    values = _centred(packed.moving)
    real = values.flatten(1)
    guessed, distances = _nearest(real, real, labels)
    counts = labels.bincount(minlength=len(classes)).clamp_min(1)
    reach = torch.zeros(len(classes))
    for label in labels.unique():
        reach[label] = distances[labels == label].quantile(_TYPICAL)

    def shares(truth: Tensor, guess: Tensor, distances: Tensor) -> Tensor:
        pairs = (truth * len(classes) + guess)[distances <= reach[guess]]
        return pairs.bincount(minlength=len(classes) ** 2).view(len(classes), -1) / counts[:, None]

    usual, found = shares(labels, guessed, distances), []
    for matrix in listed[1:]:
        g = Element(matrix, group=samples.group)
        moved = packed.moving.transformed(
            packed.group, torch.from_numpy(matrix).expand(len(real), -1, -1), values
        )
        table = shares(labels, *_nearest(moved.flatten(1), real, labels))
        expected = classes == np.asarray(column.law.bare.act(g, classes))[:, None]
        # Pairs that are confused without any move are no doing of the group.
        excess = torch.where(
            torch.from_numpy(expected), 0.0, table - usual.clone().fill_diagonal_(0)
        )
        pairs = [
            Confusion(g.describe(), str(classes[i]), str(classes[j]), float(table[i, j]))
            for i, j in (excess >= _MIN_SHARE).nonzero().tolist()
        ]
        found += sorted(pairs, key=lambda confusion: -confusion.share)
    return tuple(found)


def _centred(block: Block) -> Tensor:
    """Centre images on their brightness, since an offset of one pixel would hide a likeness."""
    kind = block.fields[0].kind
    if len(block.fields) > 1 or not isinstance(kind, Pixels) or len(kind.shape) != 3:
        return block.values
    images = block.values.reshape(len(block.values), -1, *kind.shape[1:])
    brightness = images.norm(dim=1) if kind.shape[0] > 1 else images.mean(1)
    brightness = brightness - brightness.amin((1, 2), keepdim=True) + 1e-6
    places = torch.linspace(-1, 1, kind.shape[-1], dtype=images.dtype)
    shifts = torch.stack([brightness.sum(1) @ places, brightness.sum(2) @ places], 1)
    shifts = shifts / brightness.sum((1, 2))[:, None]
    grid = torch.stack(torch.meshgrid(places, places, indexing="xy"), -1) + shifts[:, None, None]
    centred = functional.grid_sample(images, grid, padding_mode="border", align_corners=True)
    return centred.reshape(block.values.shape)


def _nearest(queries: Tensor, real: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the commonest class among each query's neighbours, other than its own original."""
    guesses, distances = [], []
    for rows in torch.arange(len(queries)).split(1000):
        apart = torch.cdist(queries[rows], real)
        apart[torch.arange(len(rows)), rows] = torch.inf
        near, which = apart.topk(_NEIGHBOURS, largest=False)
        guesses.append(labels[which].mode(1).values)
        distances.append(near.mean(1))
    return torch.cat(guesses), torch.cat(distances)
