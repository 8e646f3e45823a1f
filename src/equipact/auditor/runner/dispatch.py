"""Seeing every tensor operation of a call. All use of torch's private dispatcher is here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
    """An ATen operation. A view shares its operand's memory; `writes` means in place."""

    name: str
    is_view: bool
    writes: bool
    argument_names: tuple[str, ...]
    run: Callable[..., Any]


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
        with torch._C.DisableTorchFunction():
            return self.handler(_describe(func), args, kwargs or {})


@cache
def _describe(func: Any) -> Operation:
    schema = func._schema
    name = schema.name.partition("::")[2]
    is_view = func.is_view or name == "_unsafe_view"
    names = tuple(argument.name for argument in schema.arguments)
    return Operation(name, is_view, schema.is_mutable, names, func)


@contextmanager
def standing_in_for_torch() -> Iterator[Handler]:
    """The running watch's handler, for operations of another library. It sees no other."""
    mode = _get_current_dispatch_mode()
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield mode.handler if isinstance(mode, _Interception) else run_unchanged
