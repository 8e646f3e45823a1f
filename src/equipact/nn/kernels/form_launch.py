"""Checking the arguments of a form's derivatives, and launching their kernels."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from equipact.errors import InputError
from equipact.nn.kernels.form_kernels import derivative_kernel, transpose_kernel
from equipact.nn.kernels.forms import Form, Layout, Path, parse_form
from equipact.nn.kernels.runtime import checked_floats, checked_index, group_by
from equipact.nn.kernels.weight_tiles import tile_entries

Tensors = Sequence[Tensor | None]

_COPY_COST = 16  # of moving one float by itself, in vectorized multiply-adds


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
    indexed = tuple(index is not None for index in indices)
    hidden = 0 if matrix is None else matrix.shape[1]
    for summed in by_index.values() or [[]]:
        together, others = tuple(sorted(summed + others)), []
        dtype = tensors[f"out{together[0]}"].dtype
        kernel = derivative_kernel(text, together, tuple(summed), indexed, hidden, dtype)
        groups = group_by(tensors[f"index{summed[0]}"], rows[summed[0]]) if summed else {}
        work = count * (form.work + hidden * form.widths[0]) * len(together)
        kernel.run(rows[summed[0]] if summed else count, work, tensors | groups)
    if hidden and indexed[0] and 0 in targets:
        tensors["out0"] = scatter(tensors["out0"], tensors["index0"], rows[0])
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
        shape = form.widths[0], widths[0]
        tensors["matrix"] = checked_floats("matrix", matrix, shape, like.dtype)
        if not takes_matrix(form, matrix):
            raise InputError(f"Multiply by a matrix of shape {shape} before this form's kernel.")
        tensors["matrix_t"] = tensors["matrix"].T.contiguous()
    for n, index in enumerate(indices):
        if index is not None:
            tensors[f"index{n}"] = checked_index(f"Index {n}", index, count, rows[n])
        elif rows[n] != count:
            raise InputError(f"Operand {n} needs a row for each of {count} entries, got {rows[n]}.")
        if n in given:
            operand = checked_floats(f"Operand {n}", given[n], (rows[n], widths[n]), like.dtype)
            tensors[f"in{n}"] = _transposed(form.layouts[n], operand, to_channels_last=True)
        if n in targets:
            by_entry = n == 0 and matrix is not None
            tensors[f"out{n}"] = like.new_empty(count if by_entry else rows[n], widths[n])
    if matrix is not None and indices[0] is None:
        tensors["index0"] = torch.arange(count, device=like.device)
    return count, tensors


def takes_matrix(form: Form, matrix: Tensor) -> bool:
    fits = tile_entries(form.widths[0], matrix.shape[1], matrix.dtype) > 0
    return fits and not _needs_transposing(form.layouts[0])


def stored_widths(form: Form, matrix: Tensor | None) -> list[int]:
    return form.widths if matrix is None else [matrix.shape[-1], *form.widths[1:]]


def scatter(values: Tensor, index: Tensor, rows: int) -> Tensor:
    """`index_add` into zeros, several times as fast."""
    text = _identity(values.shape[1]).text
    return run_kernels(text, [values, None], [None, index], [len(values), rows], [1])[0]


@cache
def _identity(width: int) -> Form:
    return Form([Layout(((width, 1),))] * 2, [Path((0, 0), np.ones((1, 1)))])


def _needs_transposing(layout: Layout) -> bool:
    return not layout.channels_last and any(min(field) > 1 for field in layout.fields)


def _transposed(layout: Layout, source: Tensor, *, to_channels_last: bool) -> Tensor:
    if not _needs_transposing(layout):
        return source
    result = torch.empty_like(source)
    kernel = transpose_kernel(layout, to_channels_last, source.dtype)
    kernel.run(len(source), _COPY_COST * source.numel(), {"source": source, "result": result})
    return result
