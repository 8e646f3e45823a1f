"""The choice between a compiled kernel and plain torch operations."""

import importlib.util
import os
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from equipact.errors import InputError
from equipact.nn.autograd import plain_autograd

_INSTALLED = importlib.util.find_spec("llvmlite") is not None


class _Mode(threading.local):
    """One for each thread, as torch's grad mode is."""

    def __init__(self) -> None:
        self.enabled = os.environ.get("EQUIPACT_KERNELS") != "0"
        self.counters: tuple[Counter[str], ...] = ()


_MODE = _Mode()


@contextmanager
def use_kernels(enabled: bool = True) -> Iterator[Counter[str]]:
    """Allow or forbid the compiled CPU kernels on this thread, and count which path ran.

    The counter's keys are "compiled", and "plain: " followed by the reason. Outside any block
    kernels are allowed, unless the environment has `EQUIPACT_KERNELS=0`.

    >>> layer = eq.nn.GNNLayer(8)
    >>> with use_kernels(False) as paths:
    ...     h = layer(torch.randn(3, 8), torch.tensor([[0, 1], [1, 2]]))
    >>> dict(paths)
    {'plain: kernels are switched off': 1}
    """
    if not isinstance(enabled, bool):
        raise InputError(f"use_kernels takes True or False, got {enabled!r}.")
    before = _MODE.enabled, _MODE.counters
    paths: Counter[str] = Counter()
    _MODE.enabled, _MODE.counters = enabled, (*_MODE.counters, paths)
    try:
        yield paths
    finally:
        _MODE.enabled, _MODE.counters = before


def choose_kernel(tensors: Sequence[Tensor], obstacle: str | None = None) -> bool:
    """Whether a kernel is to run on these floats. `obstacle` is the caller's own reason why not."""
    obstacle = find_obstacle(tensors) or obstacle
    if not torch.compiler.is_compiling():
        for paths in _MODE.counters:
            paths[f"plain: {obstacle}" if obstacle else "compiled"] += 1
    return obstacle is None


def find_obstacle(tensors: Sequence[Tensor]) -> str | None:
    """Why no kernel can run on these floats, if none can."""
    if not _MODE.enabled:
        return "kernels are switched off"
    for tensor in tensors:
        if not tensor.is_cpu:
            return f"the device is {tensor.device.type}"
        if tensor.dtype not in (torch.float32, torch.float64):
            return f"the dtype is {tensor.dtype}"
    if not _INSTALLED:
        return "llvmlite is missing; run: pip install 'equipact[fast]'"
    if torch._C._are_functorch_transforms_active() or not (
        torch.compiler.is_compiling() or plain_autograd(*tensors)
    ):
        return "torch.func, forward mode or torch.jit.trace is active"
    return None
