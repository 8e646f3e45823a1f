"""Plain graphs: a reader, two random families, and a permutation-invariant hash."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from equipact.data.arrays import read_arrays
from equipact.data.paths import Sources, paths_of
from equipact.data.stated_splits import split_array
from equipact.errors import InputError


@dataclass(frozen=True, eq=False)
class Graphs:
    """Boolean `adjacency` (graphs, nodes, nodes), and `mask` (graphs, nodes), False on padding."""

    adjacency: np.ndarray
    mask: np.ndarray
    split: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.mask)

    def fingerprints(self) -> np.ndarray:
        """Return each graph's Weisfeiler-Lehman hash: isomorphic graphs always share one."""
        colours = self.mask.astype(np.uint64)
        for _ in range(4):
            neighbours = np.einsum("gij,gj->gi", self.adjacency, _scramble(colours))
            colours = _scramble(colours + _scramble(neighbours))
        hashes: np.ndarray = (colours * self.mask).sum(axis=1)
        return hashes


def _scramble(values: np.ndarray) -> np.ndarray:
    """Mix the bits of 64-bit integers, so that sums of different multisets differ."""
    mixed = (values + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return np.asarray((mixed ^ (mixed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9))


def read_graphs(paths: Sources, most_nodes: int) -> Graphs:
    """Read `adjacency` (graphs, n, n) of zeros and ones, with `n_nodes` (graphs,) if padded."""
    parts = [_read(path, most_nodes) for path in paths_of(paths)]
    width = max(part.mask.shape[1] for part in parts)
    pads = [(0, width - part.mask.shape[1]) for part in parts]
    pairs = list(zip(parts, pads, strict=True))
    splits = [np.zeros(len(part), int) if part.split is None else part.split for part in parts]
    return Graphs(
        np.concatenate([np.pad(part.adjacency, ((0, 0), pad, pad)) for part, pad in pairs]),
        np.concatenate([np.pad(part.mask, ((0, 0), pad)) for part, pad in pairs]),
        np.concatenate(splits),
    )


def _read(path: Path, most_nodes: int) -> Graphs:
    arrays = read_arrays(path)
    if "adjacency" not in arrays and len(arrays) != 1:
        raise InputError(f"{path} needs an array named adjacency. It has: {', '.join(arrays)}.")
    stored = arrays["adjacency"] if "adjacency" in arrays else next(iter(arrays.values()))
    stored = stored[None] if stored.ndim == 2 else stored
    if stored.ndim != 3 or stored.shape[1] != stored.shape[2] or not stored.size:
        raise InputError(f"{path}: adjacency needs shape (graphs, n, n), got {stored.shape}.")
    count, width, _ = stored.shape
    if width > most_nodes:
        raise InputError(f"{path} has graphs of {width:,} nodes, and the limit is {most_nodes:,}.")
    sizes = arrays.get("n_nodes", np.full(count, width))
    if sizes.shape != (count,) or not np.isin(sizes, np.arange(2, width + 1)).all():
        raise InputError(f"{path}: n_nodes needs {count} whole numbers from 2 to {width}.")
    mask = np.arange(width) < sizes[:, None]
    faults = {
        "has entries other than 0 and 1": ~np.isin(stored, (0, 1)),
        "is not symmetric; store each edge in both directions": stored != stored.swapaxes(1, 2),
        "has a self-loop or an edge beyond its n_nodes": (stored != 0) & ~_pairs(mask),
    }
    for fault, places in faults.items():
        if places.any():
            raise InputError(f"{path}: graph {places.any(axis=(1, 2)).argmax() + 1} {fault}.")
    return Graphs(stored.astype(bool), mask, split_array(arrays, count, path))


def erdos_renyi(count: int, rng: np.random.Generator) -> Graphs:
    """Draw graphs of 7 to 16 nodes, each pair joined with probability 0.25."""
    return _draw(np.arange(16) < rng.integers(7, 17, (count, 1)), 0.25, rng)


def two_communities(count: int, rng: np.random.Generator) -> Graphs:
    """Draw two groups of 6 to 10 nodes, joined with probability 0.7 within and 0.01 between."""
    sizes = rng.integers(6, 11, (2, count, 1))
    in_first = np.arange(20) < sizes[0]
    chances = np.where(in_first[:, :, None] == in_first[:, None, :], 0.7, 0.01)
    return _draw(np.arange(20) < sizes.sum(axis=0), chances, rng)


def _draw(mask: np.ndarray, chances: np.ndarray | float, rng: np.random.Generator) -> Graphs:
    pairs = _pairs(mask)
    upper = np.triu(rng.random(pairs.shape) < chances) & pairs
    return Graphs(upper | upper.swapaxes(1, 2), mask)


def _pairs(mask: np.ndarray) -> np.ndarray:
    pairs: np.ndarray = mask[:, :, None] & mask[:, None, :] & ~np.eye(mask.shape[1], dtype=bool)
    return pairs
