"""Checking the arguments of a form's derivatives, and launching their kernels."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from equipact.errors import InputError
from equipact.nn.kernels.form_kernels import derivative_kernel, transpose_kernel
from equipact.nn.kernels.forms import Form, Layout, parse_form
from equipact.nn.kernels.runtime import Kernel, checked_floats, checked_index, group_by

Tensors = Sequence[Tensor | None]

_COPY_COST = 16  # of moving one float by itself, in vectorized multiply-adds
BLOCK_FLOATS = 2**20  # of operand 0 at a time: in cache, and long enough to hide Python's time


def run_kernels(
    text: str,
    operands: Tensors,
    indices: Tensors,
    rows: list[int],
    targets: list[int],
    matrix: Tensor | None = None,
) -> list[Tensor]:
    """The operator on a CPU. With `matrix`, the form sees `operands[0] @ matrix.T`."""
    form = parse_form(text)
    count, tensors = _checked(form, operands, indices, rows, targets, matrix)
    # A launch splits its work by the rows of one index. The other targets can join any launch.
    by_index: dict[tuple[int, int], list[int]] = {}
    others = []
    for n in sorted(targets):
        if indices[n] is None or (n == 0 and matrix is not None):
            others.append(n)
        else:
            by_index.setdefault((tensors[f"index{n}"].data_ptr(), rows[n]), []).append(n)
    indexed = tuple(f"index{n}" in tensors for n in range(len(rows)))
    for summed in by_index.values() or [[]]:
        together, others = sorted(summed + others), []
        dtype = tensors[f"out{together[0]}"].dtype
        kernel = derivative_kernel(text, tuple(together), tuple(summed), indexed, dtype)
        groups = group_by(tensors[f"index{summed[0]}"], rows[summed[0]]) if summed else {}
        work = form.work * len(together)
        if matrix is None:
            kernel.run(rows[summed[0]] if summed else count, count * work, tensors | groups)
        else:
            _run_in_blocks(kernel, work, together, tensors | groups)
    return [
        _transposed(form.layouts[n], tensors[f"out{n}"], to_channels_last=False) for n in targets
    ]


def _checked(
    form: Form,
    operands: Tensors,
    indices: Tensors,
    rows: list[int],
    targets: list[int],
    matrix: Tensor | None,
) -> tuple[int, dict[str, Tensor]]:
    """The number of entries, and the kernels' arguments by name."""
    numbers = range(len(form.layouts))
    given = {n: operand for n, operand in enumerate(operands) if operand is not None}
    missing = [n for n in numbers if n not in given]
    if not (
        len(operands) == len(indices) == len(rows) == len(numbers) > 1
        and len(set(targets) & set(numbers)) == len(targets) > 0
        and missing in ([], targets[:1] * (len(targets) == 1))
    ):
        raise InputError(
            f"This form needs {len(numbers)} operands, indices and row counts, and distinct "
            "targets among them. Only a lone target may be left out."
        )
    like = next(iter(given.values()))
    count = rows[0] if indices[0] is None else indices[0].numel()
    widths = stored_widths(form, matrix)
    tensors: dict[str, Tensor] = {}
    if matrix is not None:
        if _needs_transposing(form.layouts[0]):
            raise InputError("With a matrix, operand 0 needs its channels last.")
        shape = form.widths[0], widths[0]
        tensors["matrix"] = checked_floats("matrix", matrix, shape, like.dtype)
    for n, index in enumerate(indices):
        if index is not None:
            tensors[f"index{n}"] = checked_index(f"Index {n}", index, count, rows[n])
        elif rows[n] != count:
            raise InputError(f"Operand {n} needs a row for each of {count} entries, got {rows[n]}.")
        if n in given:
            operand = checked_floats(f"Operand {n}", given[n], (rows[n], widths[n]), like.dtype)
            tensors[f"in{n}"] = _transposed(form.layouts[n], operand, to_channels_last=True)
        if n in targets:
            tensors[f"out{n}"] = like.new_empty(rows[n], widths[n])
    if matrix is not None and indices[0] is None:
        tensors["index0"] = torch.from_numpy(np.arange(count, dtype=np.int64))
    return count, tensors


def stored_widths(form: Form, matrix: Tensor | None) -> list[int]:
    return form.widths if matrix is None else [matrix.shape[-1], *form.widths[1:]]


def _run_in_blocks(
    kernel: Kernel, work: int, targets: list[int], tensors: dict[str, Tensor]
) -> None:
    """Multiply operand 0 by the matrix for a few rows' entries at a time, never for all."""
    matrix, index = tensors["matrix"], tensors["index0"]
    if "starts" in tensors:
        starts, order = tensors["starts"].numpy()[:-1], tensors["order"].numpy()
    else:
        starts = order = np.arange(len(index) + 1)
    size = BLOCK_FLOATS // max(len(matrix), 1) + 1
    bounds = np.unique([0, *np.searchsorted(starts, range(0, len(index), size)), len(starts) - 1])
    longest = int(np.diff(starts[bounds]).max(initial=0))
    block = {name: matrix.new_empty(longest, len(matrix)) for name in ("in0", "out0")}
    block["index0"] = places = torch.empty_like(index)
    if 0 in targets:
        tensors["out0"].zero_()
    for begin, end in itertools.pairwise(bounds.tolist()):
        entries = order[starts[begin] : starts[end]]
        count, rows = len(entries), torch.from_numpy(index.numpy()[entries])
        places.numpy()[entries] = np.arange(count)
        if targets != [0]:
            torch.mm(tensors["in0"].index_select(0, rows), matrix.T, out=block["in0"][:count])
        kernel.run(end, count * work, tensors | block, begin)
        if 0 in targets:
            # With `out`, autocast leaves the product alone.
            narrow = torch.mm(block["out0"][:count], matrix, out=matrix.new_empty(0))
            tensors["out0"].index_add_(0, rows, narrow)


def _needs_transposing(layout: Layout) -> bool:
    return not layout.channels_last and any(min(field) > 1 for field in layout.fields)


def _transposed(layout: Layout, source: Tensor, *, to_channels_last: bool) -> Tensor:
    if not _needs_transposing(layout):
        return source
    result = torch.empty_like(source)
    kernel = transpose_kernel(layout, to_channels_last, source.dtype)
    kernel.run(len(source), _COPY_COST * source.numel(), {"source": source, "result": result})
    return result
