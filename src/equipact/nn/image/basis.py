"""A basis of the equivariant filters between two kinds of field, and its weights."""

import functools
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from equipact.groups import Polygon
from equipact.laws import Rep
from equipact.laws.intertwiners import commuting_maps, matrices
from equipact.nn.image.fields import Run, join
from equipact.nn.image.layer import Constant
from equipact.nn.image.profiles import spatial_profiles

# Up to this many numbers, one product with the whole basis is faster than its two factors.
_LARGEST_DENSE_BASIS = 2**17


@dataclass(frozen=True, eq=False)
class FilterBasis:
    """A basis of the K with K(g u) = rho_out(g) K(u) rho_in(g)^-1, kept as two factors.

    Independent weights of unit variance give filters whose entries have unit mean square.
    """

    mixers: tuple[np.ndarray, ...]  # For each set of profiles: (maps, d, d_out * d_in)
    profiles: tuple[np.ndarray, ...]  # For each set of profiles: (copies, d, k * k)

    @property
    def counts(self) -> list[int]:
        return [len(m) * len(p) for m, p in zip(self.mixers, self.profiles, strict=True)]

    def dense(self) -> np.ndarray:
        """Return the basis filters, (n, d_out * d_in, k * k)."""
        parts = [
            np.einsum("mdc,pdu->pmcu", mixer, profile).reshape(-1, mixer.shape[2], profile.shape[2])
            for mixer, profile in zip(self.mixers, self.profiles, strict=True)
        ]
        return np.concatenate(parts)


@functools.lru_cache(maxsize=256)
def filter_basis(group: Polygon, source: Rep, target: Rep, size: int) -> FilterBasis | None:
    """Return the basis of filters from one field to another, or None if there are none."""
    into, out_of = matrices(group, target), matrices(group, source)
    entries = into.shape[1] * out_of.shape[1]
    mixers, values, gain = [], [], 0.0
    for profiles in spatial_profiles(group, size):
        parts = profiles.action.shape[1]
        patch = np.einsum("gab,gij->gaibj", profiles.action, out_of)
        maps = commuting_maps(patch.reshape(len(patch), parts * out_of.shape[1], -1), into)
        if len(maps):
            maps = maps.reshape(len(maps), into.shape[1], parts, -1).transpose(0, 2, 1, 3)
            maps = maps.reshape(len(maps), parts, entries)
            maps = maps * np.sqrt(parts)  # So that a weight moves each pixel of its orbit alike.
            mixers.append(maps)
            values.append(profiles.values)
            gain += profiles.gain * np.sum(maps**2)
    if not mixers:
        return None
    scale = np.sqrt(entries * size**2 / gain)
    return FilterBasis(tuple(scale * maps for maps in mixers), tuple(values))


class FilterBlock(nn.Module):
    """The weights (fields out, fields in, basis) that join two runs of fields."""

    def __init__(self, basis: FilterBasis, source: Run, target: Run, size: int) -> None:
        super().__init__()
        self.counts = basis.counts
        self.shape = (target.count, source.count, target.size, source.size, size * size)
        self.weight = nn.Parameter(torch.empty(target.count, source.count, sum(self.counts)))
        self.factored = sum(self.counts) * np.prod(self.shape[2:]).item() > _LARGEST_DENSE_BASIS
        if self.factored:
            self.mixers = nn.ModuleList([Constant(mixer) for mixer in basis.mixers])
            self.basis = Constant(np.concatenate([p.reshape(-1, size**2) for p in basis.profiles]))
        else:
            self.basis = Constant(basis.dense().reshape(sum(self.counts), -1))

    def filter(self) -> Tensor:
        """Return this block of the filter, (channels out, k * k, channels in)."""
        fields_out, fields_in, size_out, size_in, taps = self.shape
        weight = self.weight.flatten(0, 1)
        if self.factored:
            parts = []
            for part, mixer in zip(weight.split(self.counts, 1), self.mixers, strict=True):
                maps = cast(Constant, mixer).value
                mixed = part.reshape(-1, len(maps)) @ maps.flatten(1)
                parts.append(mixed.view(len(weight), -1, size_out * size_in))
            weight = join(parts).transpose(1, 2)
        block = (weight @ self.basis.value).view(self.shape).permute(0, 2, 4, 1, 3)
        return block.reshape(fields_out * size_out, taps, fields_in * size_in)
