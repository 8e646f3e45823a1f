"""Users' values as tensors that can be measured, and back."""

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.contracts.containers import children, is_ragged
from equipact.laws.base import from_array

EPS32, EPS64 = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps


def as_tensor(value: Any) -> Tensor:
    """A dense copy on the CPU, in the value's own precision."""
    if isinstance(value, Tensor):
        dense = value.detach() if value.layout == torch.strided else value.detach().to_dense()
        return dense.to("cpu", copy=True)
    if (not isinstance(value, list) or is_ragged(value)) and (parts := children(value)):
        return torch.cat([widen(as_tensor(part)).flatten() for part in parts.values()])
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        codes = [zlib.crc32(str(word).encode()) for word in array.flat]
        array = np.array(codes).reshape(array.shape)
    return from_array(array.astype(np.int64) if array.dtype.char in "HIL" else array)


def like(tensor: Tensor, value: Any) -> Any:
    """The tensor as the same kind of object as `value`, in its precision and on its device."""
    if isinstance(value, Tensor):
        dense = tensor.to(value.device, value.dtype)
        return dense if value.layout == torch.strided else dense.to_sparse(layout=value.layout)
    array = tensor.numpy().astype(np.asarray(value).dtype)
    return array if isinstance(value, np.ndarray) else array.tolist()


def is_real(tensor: Tensor) -> bool:
    """Whether rounding applies, as it does not to whole numbers."""
    return tensor.is_floating_point() or tensor.is_complex()


def widen(tensor: Tensor) -> Tensor:
    """In double precision. Whole numbers stay as they are."""
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


def finite(tensor: Tensor) -> Tensor:
    """With zeros for NaN and infinity, which users pad and mask with."""
    return tensor.nan_to_num(0, 0, 0) if is_real(tensor) else tensor


def epsilon(tensor: Tensor) -> float:
    return float(torch.finfo(tensor.dtype).eps) if is_real(tensor) else 0.0


def norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(widen(tensor) if is_real(tensor) else tensor.double()))


def difference(a: Tensor, b: Tensor) -> Tensor:
    a, b = (widen(tensor) if is_real(tensor) else tensor.double() for tensor in (a, b))
    return a - b


def centred(points: Tensor) -> Tensor:
    rows = points.reshape(-1, points.shape[-1]).double()
    return rows - rows.mean(0)


def random_stream(seed: int, purpose: str) -> np.random.Generator:
    """A stream of its own for each purpose, so that one experiment does not shift another."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode())])
