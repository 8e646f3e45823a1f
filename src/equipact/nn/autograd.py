"""Living with autograd: when a hand-written derivative may run, and searches that have none."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from equipact.errors import InputError

P = ParamSpec("P")
T = TypeVar("T")


def plain_autograd(*tensors: Tensor) -> bool:
    """Whether no compiler, tracer, vmap or forward mode is at work on these tensors."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return False
    return not torch._C._are_functorch_transforms_active() and not any(
        torch._C._functorch.is_legacy_batchedtensor(t)
        or forward_ad.unpack_dual(t).tangent is not None
        for t in tensors
    )


def edge_search(search: Callable[P, T]) -> Callable[P, T]:
    """Let a search that reads its tensors with numpy run under `torch.func`, which hides them."""

    @functools.wraps(search)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if not torch._C._are_functorch_transforms_active():
            return search(*args, **kwargs)

        def call(*values: Any) -> T:
            named = dict(zip(kwargs, values[len(args) :], strict=True))
            return search(*values[: len(args)], **named)

        values = (v.detach() if isinstance(v, Tensor) else v for v in (*args, *kwargs.values()))
        found: T = _Untransformed.apply(call, *values)
        return found

    return run


class _Untransformed(torch.autograd.Function):
    """The forward of a Function runs below every transform, on plain tensors."""

    @staticmethod
    def forward(call: Callable[..., Any], *values: Any) -> Any:
        return call(*values)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> Any:
        raise InputError(
            "vmap cannot search for neighbours, since each sample would get other edges. Join the "
            "samples with `batch`, or find the edges outside vmap, as `model.connect(pos)` does, "
            "and pass them as edge_index."
        )
