"""The rigid motions under which a rollout measures equivariance."""

from collections.abc import Iterator

import numpy as np

from equipact.dynamics.integrators import Array
from equipact.groups import SO

_DRAWS = 3


def probes(x: Array, seed: int) -> Iterator[tuple[str, Array, Array]]:
    """Yield (kind, matrix, shift) for positions `x`, with shifts of the size of the system."""
    rng = np.random.default_rng(seed)
    dim = x.shape[-1]
    size = x.std(axis=-2).mean() or 1.0
    for _ in range(_DRAWS):
        if dim > 1:
            yield "rotation", np.asarray(SO(dim).sample(rng).matrix), np.zeros(dim)
        normal = rng.normal(size=(dim,))
        yield "mirror", np.eye(dim) - 2 * np.outer(normal, normal) / (normal @ normal), 0 * normal
        yield "translation", np.eye(dim), size * rng.normal(size=(dim,))


def relative_error(found: Array, expected: Array) -> float:
    """Return |found - expected| / |expected|, or NaN where nothing is expected."""
    size = np.linalg.norm(expected)
    return float(np.linalg.norm(found - expected) / size) if size > 0 else float("nan")
