"""Running someone else's code in double precision."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_WIDER = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64),
    torch.complex64: torch.complex128,
}
_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
# These describe, view or write a tensor. On a wider copy a later write would be lost.
_ON_THE_TENSOR_ITSELF = frozenset(
    """__get__ __set__ __getitem__ __setitem__ __iadd__ __isub__ __imul__ __itruediv__ data_ptr
    untyped_storage detach diagonal select narrow unbind split chunk transpose permute t reshape
    flatten squeeze unsqueeze view_as""".split()  # noqa: SIM905
)


class _Promotion(TorchFunctionMode):
    """Widens what a cast of the weights misses: constants, closures and calls of `.float()`."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _CASTS:
            return args[0].double()
        name = getattr(func, "__name__", "")
        if name in ("grad", "backward", "view"):
            return func(*args, **kwargs)
        in_place = name.endswith("_") and not name.endswith("__")
        kept = int(in_place or name in _ON_THE_TENSOR_ITSELF)
        if kept and args and getattr(args[0], "dtype", None) in _WIDER:
            return func(*args, **kwargs)
        named = {key: part if key == "out" else _widened(part) for key, part in kwargs.items()}
        return func(*args[:kept], *map(_widened, args[kept:]), **named)


def _widened(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.to(_WIDER[argument.dtype]) if argument.dtype in _WIDER else argument
    if isinstance(argument, torch.dtype):
        return _WIDER.get(argument, argument)
    if type(argument) in (list, tuple) and argument and isinstance(argument[0], Tensor):
        return type(argument)(map(_widened, argument))
    return argument


@contextmanager
def double_precision(promote: bool) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Promotion() if promote else nullcontext():
            yield
    finally:
        torch.set_default_dtype(before)
