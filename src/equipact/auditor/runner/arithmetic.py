"""Switching off the faster, less exact arithmetic of accelerators for the length of an audit."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.utils.deterministic


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """No TF32, whose tensors still say float32, and sums in a fixed order in place of atomics."""
    with ExitStack() as stack:

        def override(owner: Any, name: str, value: Any) -> None:
            if (before := getattr(owner, name)) != value:
                stack.callback(setattr, owner, name, before)
                setattr(owner, name, value)

        cudnn: Any = torch.backends.cudnn
        mkldnn: Any = torch.backends.mkldnn
        kernels = (cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul)
        kernels += (mkldnn.conv, mkldnn.rnn, mkldnn.matmul)  # type: ignore[assignment]
        reduced = [kernel for kernel in kernels if kernel.fp32_precision in ("tf32", "bf16")]
        for kernel in reduced:
            stack.callback(setattr, kernel, "fp32_precision", kernel.fp32_precision)
        # torch has older switches too, and raises on reading one that disagrees with the newer.
        with suppress(RuntimeError):
            override(cudnn, "allow_tf32", False)
        with suppress(RuntimeError):
            if (products := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, products)
                torch.set_float32_matmul_precision("highest")
        for kernel in reduced:
            kernel.fp32_precision = "ieee"
        override(cudnn, "benchmark", False)
        if not torch.are_deterministic_algorithms_enabled():
            stack.callback(torch.set_deterministic_debug_mode, "default")
            torch.set_deterministic_debug_mode("warn")
            override(torch.utils.deterministic, "fill_uninitialized_memory", False)
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*deterministic", UserWarning)
        yield
