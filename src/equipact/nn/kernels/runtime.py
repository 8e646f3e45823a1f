"""Compiling a kernel for this machine, and running it on torch's threads."""

import ctypes
import os
import struct
import sys
import threading
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.errors import InputError, require
from equipact.nn.kernels.builder import Code

# Multiply-adds that a thread must get to be worth waking: some tens of microseconds.
_WORK_FOR_A_THREAD = 500_000
_SIGNATURE = (ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)

LIBRARY = torch.library.Library("equipact", "FRAGMENT")

# A fork waits for any compilation, or the child would inherit LLVM's lock with no one to free it.
_COMPILING = threading.Lock()
if sys.platform != "win32":
    os.register_at_fork(
        before=_COMPILING.acquire,
        after_in_parent=_COMPILING.release,
        after_in_child=_COMPILING.release,
    )


class Kernel:
    """Machine code for a `Code`. It trusts its arguments, so the caller checks them."""

    def __init__(self, code: Code) -> None:
        with _COMPILING:
            self._engine = _compiled(code)
            address = self._engine.get_function_address("kernel")
        self._function = ctypes.CFUNCTYPE(None, *_SIGNATURE)(address)
        self._names = tuple(code.arguments)
        self._pack = struct.Struct(f"{len(self._names)}P").pack

    def run(self, count: int, work: int, tensors: Mapping[str, Tensor]) -> None:
        """Run over [0, count), split among threads if `work` multiply-adds are worth it."""
        arguments = self._pack(*[tensors[name].data_ptr() for name in self._names])
        parallel_for = _parallel_for()
        if parallel_for is None or work <= _WORK_FOR_A_THREAD:
            self._function(0, count, arguments)
        elif parallel_for(0, count, count * _WORK_FOR_A_THREAD // work, self._function, arguments):
            raise RuntimeError("torch could not run a kernel on its threads.")


def _compiled(code: Code) -> Any:
    llvm = require("llvmlite.binding", "fast")
    machine = _target_machine(llvm)
    module = llvm.parse_assembly(code.text())
    module.verify()
    # The builder has vectorized and unrolled. All that is left is to put sums in registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.PipelineTuningOptions()))
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return engine


def _target_machine(llvm: Any) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten(),
        opt=2,
        jit=True,
    )


@cache
def _parallel_for() -> Any:
    """The C entry to torch's thread pool, from torch 2.10. A second pool would compete with it."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "torch_parallel_for", None)
    if function is not None:
        function.argtypes = (*[ctypes.c_int64] * 3, *[ctypes.c_void_p] * 2)
    return function


def checked_floats(name: str, value: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return `value` as a kernel may read it."""
    if value.shape != shape or value.dtype != dtype or dtype not in (torch.float32, torch.float64):
        raise InputError(
            f"{name} needs shape {shape} and the other operands' dtype, float32 or float64; "
            f"got {tuple(value.shape)} and {value.dtype}."
        )
    return _in_memory(name, value)


def checked_index(name: str, index: Tensor, count: int, rows: int) -> Tensor:
    """Return `index` as a kernel may follow it: `count` int64 values in [0, rows)."""
    if index.shape != (count,) or index.dtype != torch.int64:
        raise InputError(
            f"{name} needs {count} int64 values, got shape {tuple(index.shape)} and {index.dtype}."
        )
    index = _in_memory(name, index)
    # Read as unsigned, a negative number is out of range too.
    values = index.numpy().view(np.uint64)
    if count and values[values.argmax()] >= rows:  # quicker than `max` on short arrays
        raise InputError(f"{name} has a value that is out of range (0 to {rows - 1}).")
    return index


def _in_memory(name: str, value: Tensor) -> Tensor:
    """A tensor whose values lie in order at its address. Torch keeps zeros and signs lazily."""
    if value._is_zerotensor():  # such as the gradient of `sgn`
        return torch.zeros(value.shape, dtype=value.dtype, device=value.device)
    if value.numel() and not value.untyped_storage().nbytes():
        raise InputError(f"{name} has no storage. If it is sharded or offloaded, gather it first.")
    return (value.resolve_neg() if value.is_neg() else value).contiguous()


def group_by(index: Tensor, rows: int) -> dict[str, Tensor]:
    """Sort entries by a checked index, stably: row r has `order[starts[r]:starts[r + 1]]`.

    A thread that takes whole rows needs no atomics, and adds in the same order as any other would.
    """
    groups = {"starts": index.new_zeros(rows + 2), "order": torch.empty_like(index)}
    given = {"index": index, "rows": index.new_full((), rows)}
    _counting_sort().run(index.shape[0], 0, groups | given)
    return groups


@cache
def _counting_sort() -> Kernel:
    code = Code()
    index, starts, order = code.ints("index"), code.ints("starts"), code.ints("order")
    # Counts go two places up, so that the cursors, one place up, end as the rows' ends.
    for entry in code.range(0, code.end):
        place = index[entry] + 2
        starts[place] = starts[place] + 1
    for row in code.range(2, code.ints("rows")[0] + 2):
        starts[row] = starts[row] + starts[row - 1]
    for entry in code.range(0, code.end):
        place = index[entry] + 1
        cursor = starts[place]
        order[cursor] = entry
        starts[place] = cursor + 1
    return Kernel(code)
