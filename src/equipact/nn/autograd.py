"""Helpers for custom autograd functions, and for neighbor searches under `torch.func`."""

import functools
from collections.abc import Callable, Sequence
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


def needed_gradients(ctx: Any, inputs: Sequence[Tensor | None]) -> list[bool]:
    """Which gradients the running backward pass will use. `inputs` starts with all tensor inputs.

    `ctx.needs_input_grad` is true for weights even when only forces are asked for.
    """
    nodes = (node for node, _ in ctx.next_functions)
    return [value is not None and _will_run(next(nodes)) for value in inputs]


def _will_run(node: Any) -> bool:
    try:
        return node is not None and bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # raised for a leaf whose gradient `autograd.grad` is to return
        return True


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
            "vmap cannot search for neighbors, since each sample would get other edges. Join the "
            "samples with `batch`, or find the edges outside vmap, as `model.connect(pos)` does, "
            "and pass them as edge_index."
        )
