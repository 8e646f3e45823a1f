"""A basis of the equivariant filters between two kinds of field, and its weights."""

import functools
import math
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from equipact.groups import Group
from equipact.laws import Rep
from equipact.laws.intertwiners import commuting_maps, matrices
from equipact.nn.image.fields import Action, Run, join, preserves_grid
from equipact.nn.image.layer import Constant
from equipact.nn.image.profiles import pixel_permutations, spatial_profiles

# Up to this many numbers, one product with the whole basis is faster than its two factors.
_LARGEST_DENSE_BASIS = 2**17


@dataclass(frozen=True, eq=False)
class FilterBasis:
    """A basis of the K with K(g u) = rho_out(g) K(u) rho_in(g)^-1, kept as two factors.

    Independent weights of unit variance give filters whose entries have unit mean square.
    """

    mixers: tuple[np.ndarray, ...]  # For each set of profiles: (maps, d, d_out * d_in)
    profiles: tuple[np.ndarray, ...]  # For each set of profiles: (copies, d, taps)

    @property
    def counts(self) -> list[int]:
        return [len(m) * len(p) for m, p in zip(self.mixers, self.profiles, strict=True)]

    def dense(self) -> np.ndarray:
        """Return the basis filters, (n, d_out * d_in, taps)."""
        parts = [
            np.einsum("mdc,pdu->pmcu", mixer, profile).reshape(-1, mixer.shape[2], profile.shape[2])
            for mixer, profile in zip(self.mixers, self.profiles, strict=True)
        ]
        return np.concatenate(parts)


@functools.lru_cache(maxsize=256)
def filter_basis(group: Group, source: Rep, target: Rep, size: int) -> FilterBasis | None:
    """Return the basis of filters from one field to another, or None if there are none."""
    into, out_of = matrices(group, target), matrices(group, source)
    entries = into.shape[1] * out_of.shape[1]
    mixers, values, gain = [], [], 0.0
    for profiles in spatial_profiles(group, size):
        parts = profiles.action.shape[1]
        if group.dim == 3 and (size == 1 or preserves_grid(group)):
            maps = _maps_along_orbit(profiles.action, out_of, into)
        else:
            maps = _maps_from_patch(profiles.action, out_of, into)
        if len(maps):
            maps = maps.reshape(len(maps), parts, entries)
            maps = maps * np.sqrt(parts)  # So that a weight moves each pixel of its orbit alike.
            mixers.append(maps)
            values.append(profiles.values)
            gain += profiles.gain * np.sum(maps**2)
    if not mixers:
        return None
    scale = np.sqrt(entries * values[0].shape[2] / gain)
    return FilterBasis(tuple(scale * maps for maps in mixers), tuple(values))


def _maps_from_patch(action: np.ndarray, out_of: np.ndarray, into: np.ndarray) -> np.ndarray:
    """Return the (maps, patterns, d_out, d_in) intertwiners from patterns times a field."""
    parts, columns = action.shape[1], out_of.shape[1]
    patch = np.einsum("gab,gij->gaibj", action, out_of).reshape(len(action), parts * columns, -1)
    maps = commuting_maps(patch, into)
    return maps.reshape(len(maps), into.shape[1], parts, columns).transpose(0, 2, 1, 3)


def _maps_along_orbit(action: np.ndarray, out_of: np.ndarray, into: np.ndarray) -> np.ndarray:
    """Return the span of `_maps_from_patch` for an orbit of voxels, at a fraction of its cost.

    At the first voxel a filter must commute with that voxel's stabiliser. The group carries it to
    the others.
    """
    reached = action[:, :, 0].argmax(axis=1)
    stabiliser, carriers = reached == 0, np.unique(reached, return_index=True)[1]
    first = commuting_maps(out_of[stabiliser], into[stabiliser])
    carried = into[carriers] @ first[:, None] @ out_of[carriers].swapaxes(1, 2)
    return np.asarray(carried / np.sqrt(len(carriers)))


@functools.lru_cache(maxsize=64)
def entry_orbits(group: Group, source: Rep, target: Rep, size: int) -> tuple[np.ndarray, ...]:
    """Return, for each entry (d_out, taps, d_in) of a filter, its weight's index and its factor.

    The group must permute pixels, and channels up to sign. A legal filter is then constant, up to
    sign, on each orbit of its entries, and zero on an orbit that holds an entry and its negative.
    """
    turns = np.stack([np.asarray(g.matrix) for g in group.elements()])
    taps = pixel_permutations(turns, size)
    into, out_of = matrices(group, target), matrices(group, source)
    shape = (into.shape[1], taps.shape[1], out_of.shape[1])
    entries = np.arange(math.prod(shape)).reshape(shape)
    first, factor, zero = entries, np.ones(shape), np.zeros(shape, bool)
    for rows, pixels, columns in zip(into, taps, out_of, strict=True):
        moved = entries[abs(rows).argmax(0)][:, pixels][:, :, abs(columns).argmax(0)]
        sign = rows.sum(0)[:, None, None] * columns.sum(0)
        zero |= (moved == entries) & (sign < 0)
        first, factor = np.minimum(first, moved), np.where(moved < first, sign, factor)
    index = np.zeros(shape, np.int64)
    index[~zero] = np.unique(first[~zero], return_inverse=True)[1]
    # As in FilterBasis, weights of unit variance give entries of unit mean square.
    scale = np.sqrt(zero.size / max(1, int(np.count_nonzero(~zero))))
    return index, np.where(zero, 0.0, scale * factor)


class FilterBlock(nn.Module):
    """The weights (fields out, fields in, basis) that join two runs of fields."""

    def __init__(self, source: Run, target: Run, taps: int, weights: int) -> None:
        super().__init__()
        self.shape = (target.count, source.count, target.size, source.size, taps)
        self.weight = nn.Parameter(torch.empty(target.count, source.count, weights))

    def filter(self) -> Tensor:
        """Return this block of the filter, (channels out, taps, channels in)."""
        raise NotImplementedError


def filter_block(group: Group, source: Run, target: Run, size: int) -> FilterBlock | None:
    """Return the weights of all legal filters between two runs, or None if there are none."""
    # Between regular fields of the cube a 3x3x3 basis would hold 80 million numbers.
    if (
        group.dim == 3
        and preserves_grid(group)
        and Action.ROTATES not in (source.action, target.action)
    ):
        index, factor = entry_orbits(group, source.kind, target.kind, size)
        return _GatheredBlock(index, factor, source, target) if factor.any() else None
    basis = filter_basis(group, source.kind, target.kind, size)
    return None if basis is None else _ExpandedBlock(basis, source, target)


class _GatheredBlock(FilterBlock):
    """Each entry of the filter is a copy of one weight, up to a factor."""

    def __init__(self, index: np.ndarray, factor: np.ndarray, source: Run, target: Run) -> None:
        super().__init__(source, target, index.shape[1], int(index.max()) + 1)
        self.index = Constant(index.ravel())
        self.factor = None if (factor == 1).all() else Constant(factor.ravel())

    def filter(self) -> Tensor:
        fields_out, fields_in, size_out, size_in, taps = self.shape
        block = self.weight.gather(2, self.index.value.expand(fields_out, fields_in, -1))
        if self.factor is not None:
            block = block * self.factor.value
        block = block.view(fields_out, fields_in, -1, size_in).transpose(1, 2)
        return block.reshape(fields_out * size_out, taps, fields_in * size_in)


class _ExpandedBlock(FilterBlock):
    """The filter is a sum over a basis."""

    def __init__(self, basis: FilterBasis, source: Run, target: Run) -> None:
        taps = basis.profiles[0].shape[2]
        super().__init__(source, target, taps, sum(basis.counts))
        self.counts = basis.counts
        self.factored = sum(self.counts) * math.prod(self.shape[2:]) > _LARGEST_DENSE_BASIS
        if self.factored:
            self.mixers = nn.ModuleList([Constant(mixer) for mixer in basis.mixers])
            self.basis = Constant(np.concatenate([p.reshape(-1, taps) for p in basis.profiles]))
        else:
            self.basis = Constant(basis.dense().reshape(sum(self.counts), -1))

    def filter(self) -> Tensor:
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
