"""The test of when a hand-written derivative may run."""

import torch
from torch import Tensor
from torch.autograd import forward_ad


def plain_autograd(*tensors: Tensor) -> bool:
    """Whether no compiler, tracer, vmap or forward mode is at work on these tensors."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return False
    return not torch._C._are_functorch_transforms_active() and not any(
        torch._C._functorch.is_legacy_batchedtensor(t)
        or forward_ad.unpack_dual(t).tangent is not None
        for t in tensors
    )
