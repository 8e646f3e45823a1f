"""The rigid motions under which a rollout measures equivariance."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from equipact.dynamics.integrators import Array
from equipact.groups import SO
from equipact.utils.equivariance_error import equivariance_error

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


def worst_errors(results: Sequence[tuple[str, Array, Array]], floor: float) -> dict[str, float]:
    """Return the largest |found - expected| / |expected| of each kind in (kind, found, expected).

    Values up to `floor` are rounding, and if there are no others, nothing is measured.
    """
    if all((np.abs(part) <= floor).all() for _, *parts in results for part in parts):
        return {}
    errors: dict[str, float] = {}
    for kind, found, expected in results:
        size = np.maximum(np.linalg.norm(expected), floor) or np.nan
        error = equivariance_error(torch.tensor(found), torch.tensor(expected), float(size))
        errors[kind] = float(np.maximum(errors.get(kind, 0), error.item()))
    return errors
