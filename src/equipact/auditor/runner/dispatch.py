"""Seeing every tensor operation of a call. All use of torch's private dispatcher is here."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)

Watch: TypeAlias = Callable[[Callable[[], Any], Any], Any]
"""Runs a call under observation: `watch(call, arguments) -> call()`."""


@dataclass(frozen=True)
class Operation:
    """An ATen operation. A view shares its operand's memory; `writes` means in place, and
    `draws` that it takes random numbers."""

    name: str
    is_view: bool
    writes: bool
    argument_names: tuple[str, ...]
    run: Callable[..., Any]
    draws: bool = False


Handler: TypeAlias = Callable[[Operation, tuple[Any, ...], dict[str, Any]], Any]


def run_unchanged(op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op.run(*args, **kwargs)


def intercepting(handler: Handler) -> Watch:
    """A watch that hands each operation to `handler`, which runs it and returns its result."""

    def watch(call: Callable[[], Any], _: Any) -> Any:
        with _Interception(handler):
            return call()

    return watch


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return []


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor has entries in memory of its own. MONAI's MetaTensor has; a subclass
    that wraps other tensors and dispatches for itself has not."""
    if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python):
        return False
    with as_plain_tensors():
        strided = tensor.layout == torch.strided and not tensor.is_nested
        return strided and not tensor.is_meta and tensor.numel() > 0


def as_plain_tensors() -> AbstractContextManager[None]:
    """Bypass the `__torch_function__` of subclasses and modes."""
    return torch._C.DisableTorchFunction()


def newest_autograd_node() -> int:
    """The number of the last node that this thread made. An operation's is made before it runs."""
    return int(torch.autograd._get_sequence_nr()) - 1  # type: ignore[attr-defined]


def running_autograd_node() -> int | None:
    """In a backward pass, on whichever thread, the number of the node that is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


class _Interception(TorchDispatchMode):
    def __init__(self, handler: Handler) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.handler = handler

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch imports its compiler, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # Under TorchScript some versions of torch would widen the handler's own tensors too.
        with as_plain_tensors():
            return self.handler(_describe(func), args, kwargs or {})


@cache
def _describe(func: Any) -> Operation:
    schema = func._schema
    name = schema.name.partition("::")[2]
    is_view = func.is_view or name == "_unsafe_view"
    names = tuple(argument.name for argument in schema.arguments)
    draws = torch.Tag.nondeterministic_seeded in func.tags
    return Operation(name, is_view, schema.is_mutable, names, func, draws)


@contextmanager
def standing_in_for_torch() -> Iterator[Handler]:
    """The running watch's handler, for operations of another library. It sees no other."""
    mode = _get_current_dispatch_mode()
    with _disable_current_modes(), as_plain_tensors():
        yield mode.handler if isinstance(mode, _Interception) else run_unchanged
