"""The adapter between users' arrays (torch, numpy, lists and numbers) and dense tensors."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

EPS32, EPS64 = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps


def to_tensor(value: Any) -> Tensor:
    """A dense tensor in the value's own precision. A dense tensor is returned as it is.

    Words, such as element symbols, become codes that are equal where the words are.
    """
    if isinstance(value, Tensor):
        return value if value.layout == torch.strided else value.to_dense()
    array = np.asarray(value)
    if array.dtype.kind not in "biufc":
        codes = [zlib.crc32(str(word).encode()) for word in array.flat]
        array = np.array(codes).reshape(array.shape)
    # A copy, since torch reads neither reversed strides nor the other byte order.
    dtype = np.int64 if array.dtype.char in "HIL" else array.dtype.newbyteorder("=")
    return torch.from_numpy(array.astype(dtype, order="C"))


def from_tensor(tensor: Tensor, example: Any) -> Any:
    """The tensor as the same kind of object as `example`, in the tensor's own precision."""
    if isinstance(example, Tensor):
        is_dense = example.layout == torch.strided
        return tensor if is_dense else tensor.to_sparse(layout=example.layout)
    array = tensor.numpy(force=True)
    if not is_real(tensor) and (given := np.asarray(example).dtype).char in "HIL":
        array = array.astype(given)
    return _like_array(array, example)


def like(tensor: Tensor, example: Any) -> Any:
    """The tensor as the same kind of object as `example`, in its precision and on its device."""
    if isinstance(example, Tensor):
        return from_tensor(tensor.to(example.device, example.dtype), example)
    return _like_array(tensor.numpy().astype(np.asarray(example).dtype), example)


def map_tensor(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply a function of tensors to any array. Words can only be reordered by it."""
    if isinstance(value, Tensor) or (words := np.asarray(value)).dtype.kind in "biufc":
        return from_tensor(function(to_tensor(value)), value)
    places = function(torch.arange(words.size).reshape(words.shape))
    return _like_array(np.asarray(words.ravel()[places.numpy()]), value)


def in_float64(value: Any) -> Any:
    """The same kind of array in double precision. Anything else is returned as it is."""
    if isinstance(value, Tensor):
        return widen(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc":
        return value.astype(np.promote_types(value.dtype, np.float64))
    return value


def is_real(tensor: Tensor) -> bool:
    """Whether rounding applies, as it does not to whole numbers."""
    return tensor.is_floating_point() or tensor.is_complex()


def widen(tensor: Tensor) -> Tensor:
    """In double precision. Whole numbers stay as they are."""
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor


@contextmanager
def full_precision(tensor: Tensor) -> Iterator[Tensor]:
    """The tensor for a matrix product that neither TF32 nor autocast may round."""
    with torch.autocast(tensor.device.type, enabled=False):
        yield tensor if tensor.device.type == "mps" else widen(tensor)  # Apple's has no float64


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


def _like_array(array: np.ndarray, example: Any) -> Any:
    if isinstance(example, np.generic):
        return array[()]
    return array.tolist() if isinstance(example, int | float | str | list | tuple) else array
