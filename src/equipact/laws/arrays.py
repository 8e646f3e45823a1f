"""The adapter between users' arrays (torch, numpy, JAX, lists, numbers) and dense tensors.

JAX is never imported here before one of its arrays has arrived.
"""

import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.errors import MissingExtraError

_OLDEST_JAX = (0, 8)  # the first with `jax.enable_x64`
EPS32, EPS64 = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps


def to_tensor(value: Any) -> Tensor:
    """A dense tensor in the value's own precision. A dense tensor is returned as it is.

    Words, such as element symbols, become codes that are equal where the words are.
    """
    if isinstance(value, Tensor):
        return value if value.layout == torch.strided else value.to_dense()
    array = np.asarray(_key_data(value))
    if array.dtype.name == "bfloat16":  # JAX's, which torch does not read
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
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
        return (
            _in_class_of(tensor, example) if is_dense else tensor.to_sparse(layout=example.layout)
        )
    if is_jax(example):
        # Outside JAX's 64-bit mode a wider array would be cut again, with a warning.
        wide = sys.modules["jax"].config.jax_enable_x64 or example.real.dtype.itemsize == 8
        dtype = None if is_real(tensor) else example.dtype
        return to_jax(tensor, wide, dtype, _sharding(example))
    array = tensor.numpy(force=True)
    if not is_real(tensor) and (given := np.asarray(example).dtype).char in "HIL":
        array = array.astype(given)
    return _like_array(array, example)


def like(tensor: Tensor, example: Any) -> Any:
    """The tensor as the same kind of object as `example`, in its precision and on its device."""
    if isinstance(example, Tensor):
        return from_tensor(tensor.to(example.device, example.dtype), example)
    if is_jax(example):
        return to_jax(tensor, True, example.dtype, _sharding(example))
    return _like_array(tensor.numpy().astype(np.asarray(example).dtype), example)


def map_tensor(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply a function of tensors to any array. Words can only be reordered by it."""
    if dtype_kind(value) in "biufc":
        return from_tensor(function(to_tensor(value)), value)
    words = np.asarray(value)
    places = function(torch.arange(words.size).reshape(words.shape))
    return _like_array(np.asarray(words.ravel()[places.numpy()]), value)


def in_float64(value: Any) -> Any:
    """The same kind of array in double precision. Anything else is returned as it is."""
    if isinstance(value, Tensor):
        return widen(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fc":
        return value.astype(np.promote_types(value.dtype, np.float64))
    if is_jax(value) and dtype_kind(value) in "fc":
        return to_jax(widen(to_tensor(value)), sharding=_sharding(value))
    return value


def dtype_kind(value: Any) -> str:
    """numpy's letter for the kind of numbers, with no copy of a tensor or a JAX array."""
    if isinstance(value, Tensor):
        return "c" if value.is_complex() else "f" if value.is_floating_point() else "i"
    if is_random_key(value):
        return "O"
    dtype = value.dtype if is_jax(value) else np.asarray(value).dtype
    return "f" if dtype.name == "bfloat16" else str(dtype.kind)


def is_jax(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def is_random_key(value: Any) -> bool:
    """Whether this is what `jax.random.key` returns."""
    return is_jax(value) and str(value.dtype).startswith("key<")


def import_jax() -> Any:
    import jax

    if jax.__version_info__ < _OLDEST_JAX:
        raise MissingExtraError(
            f"This needs JAX {'.'.join(map(str, _OLDEST_JAX))} or newer, and found "
            f"{jax.__version__}. Run: pip install --upgrade jax"
        )
    return jax


def to_jax(tensor: Tensor, wide: bool = True, dtype: Any = None, sharding: Any = None) -> Any:
    """A copy as a JAX array. Unless `wide`, 64 bits become 32."""
    jax = import_jax()
    if tensor.dtype == torch.bfloat16:
        tensor, dtype = tensor.float(), dtype or jax.numpy.bfloat16
    with jax.enable_x64(wide):
        return jax.device_put(np.array(tensor.numpy(force=True), dtype), sharding)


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


def _in_class_of(tensor: Tensor, example: Tensor) -> Tensor:
    """Operations drop some subclasses, such as torchvision's `Image`, with their attributes."""
    kind = type(example)
    if type(tensor) is not Tensor or kind is Tensor or isinstance(example, torch.nn.Parameter):
        return tensor
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:  # it has no entries of its own
        return tensor
    twin = tensor.as_subclass(kind)
    vars(twin).update(vars(example))
    return twin


def _sharding(array: Any) -> Any:
    """Where the user has placed an array, if anywhere."""
    return array.sharding if array.committed else None


def _key_data(value: Any) -> Any:
    return sys.modules["jax"].random.key_data(value) if is_random_key(value) else value


def _like_array(array: np.ndarray, example: Any) -> Any:
    if isinstance(example, np.generic):
        return array[()]
    return array.tolist() if isinstance(example, int | float | str | list | tuple) else array
