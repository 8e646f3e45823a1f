"""Users' values as tensors that can be measured."""

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.contracts.containers import children, is_ragged
from equipact.contracts.leaves import Leaf
from equipact.groups import Group
from equipact.laws.arrays import is_real, like, to_tensor, widen

ULPS = 4  # units in the last place that storing a value, and moving it once, can cost


def as_tensor(value: Any) -> Tensor:
    """A dense copy on the CPU, in the value's own precision. A container becomes one vector."""
    if (not isinstance(value, list) or is_ragged(value)) and (parts := children(value)):
        return torch.cat([widen(as_tensor(part)).flatten() for part in parts.values()])
    return to_tensor(value).detach().to("cpu", copy=True)


def finite(tensor: Tensor) -> Tensor:
    """With zeros for NaN and infinity, which users pad and mask with."""
    return tensor.nan_to_num(0, 0, 0) if is_real(tensor) else tensor


def constrained(leaf: Leaf, value: Any, group: Group) -> Any:
    """`value` with the constraints that the leaf obeys to within rounding, such as unit length.

    A model may rely on them, and a float64 run would blame it for a float32 example's rounding.
    """
    if leaf.law.is_inert or not hasattr(value, "dtype"):
        return value
    near = as_tensor(value)
    exact = leaf.law.constrain(as_tensor(leaf.value), near, group)
    return value if exact is near else like(exact, value)


def random_stream(seed: int, purpose: str) -> np.random.Generator:
    """A stream of its own for each purpose, so that one experiment does not shift another."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode())])
