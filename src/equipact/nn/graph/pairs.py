"""Matching each directed edge with its reverse."""

import torch
from torch import Tensor

# Arbitrary constants of the hash, which should tell different ends and different offsets apart.
_DIRECTION, _RESOLUTION = 0.7390851332151607, 2.0**24
_MULTIPLIERS = 0x1E3779B97F4A7C15, 0x42B2AE3D27D4EB4F


def opposite_pairs(
    sender: Tensor, receiver: Tensor, offsets: Tensor | None
) -> tuple[Tensor, Tensor] | None:
    """The first edge of each pair, and each edge's pair; None unless every edge has its reverse.

    One sort by a hash that a pair shares puts its two edges side by side. The match is then
    checked exactly, so a collision costs only speed.
    """
    if len(sender) % 2:
        return None
    low, high = torch.minimum(sender, receiver), torch.maximum(sender, receiver)
    key = low * _MULTIPLIERS[0] + high * _MULTIPLIERS[1]
    if offsets is not None:
        along = offsets.new_zeros(len(sender))
        for axis in offsets.unbind(1):
            along = along * _DIRECTION + axis
        steps = (along * _RESOLUTION).long()
        key += torch.where(low == high, steps.abs(), steps * (sender - receiver).sign())
    a, b = key.argsort(stable=True).view(-1, 2).unbind(1)
    reverse = torch.empty_like(sender).index_copy_(0, a, b).index_copy_(0, b, a)
    if not torch.equal(sender.index_select(0, reverse), receiver):
        return None
    if offsets is not None and not torch.equal(offsets.index_select(0, reverse), -offsets):
        return None
    numbers = torch.arange(len(sender), device=sender.device)
    is_first = numbers < reverse
    pair = (is_first.cumsum(0) - 1).index_select(0, torch.minimum(numbers, reverse))
    return is_first.nonzero()[:, 0], pair
