"""The torch operator for derivatives of a multilinear form.

A form is linear in each operand, so the backward pass of one derivative is the other derivatives,
with the cotangent in that operand's place. One operator therefore serves every order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from equipact.errors import InputError
from equipact.nn.autograd import needed_gradients, plain_autograd
from equipact.nn.kernels.form_kernels import derivative_kernel, transpose_kernel
from equipact.nn.kernels.forms import Form, Layout, parse_form, plain_derivative
from equipact.nn.kernels.runtime import LIBRARY, checked_floats, checked_index, group_by
from equipact.nn.kernels.selection import choose_kernel

Tensors = Sequence[Tensor | None]

_COPY_COST = 16  # of moving one float by itself, in vectorized multiply-adds


def contract(form: Form, operands: Sequence[Tensor], indices: Tensors, rows: int) -> Tensor:
    """The derivative of a form by its last operand, given all the others: (rows, its width).

    `indices` gives, for every operand, the row that each entry picks; None means its own number.
    """
    dtype = operands[0].dtype
    for operand in operands:  # which differ under autocast
        dtype = torch.promote_types(dtype, operand.dtype)
    given = [*(x if x.dtype == dtype else x.to(dtype) for x in operands), None]
    counts = [*(operand.shape[0] for operand in operands), rows]
    return _derivatives(form, given, indices, counts, [len(operands)])[0]


def _derivatives(
    form: Form, operands: Tensors, indices: Tensors, rows: list[int], targets: list[int]
) -> list[Tensor]:
    if choose_kernel([operand for operand in operands if operand is not None]):
        results: list[Tensor] = _OPERATOR(form.text, operands, indices, rows, targets)
        return results
    return [plain_derivative(form, operands, indices, rows[n], n) for n in targets]


def run_kernels(
    text: str, operands: Tensors, indices: Tensors, rows: list[int], targets: list[int]
) -> list[Tensor]:
    """The operator on a CPU: check every argument, then launch."""
    form = parse_form(text)
    numbers = range(len(form.layouts))
    given = {n: operand for n, operand in enumerate(operands) if operand is not None}
    missing = [n for n in numbers if n not in given]
    if not (
        len(operands) == len(indices) == len(rows) == len(numbers) > 1
        and len(set(targets) & set(numbers)) == len(targets)
        and missing in ([], targets[:1] * (len(targets) == 1))
    ):
        raise InputError(
            f"This form needs {len(numbers)} operands, indices and row counts, and distinct "
            "targets among them. Only a lone target may be left out."
        )
    like = next(iter(given.values()))
    count = rows[0] if indices[0] is None else indices[0].numel()
    tensors: dict[str, Tensor] = {}
    launches: dict[tuple[int, int] | None, list[int]] = {}
    for n, index in enumerate(indices):
        if index is not None:
            tensors[f"index{n}"] = index = checked_index(f"Index {n}", index, count, rows[n])
        elif rows[n] != count:
            raise InputError(f"Operand {n} needs a row for each of {count} entries, got {rows[n]}.")
        if n in given:
            operand = checked_floats(
                f"Operand {n}", given[n], (rows[n], form.widths[n]), like.dtype
            )
            tensors[f"in{n}"] = _transposed(form.layouts[n], operand, to_channels_last=True)
        if n in targets:
            tensors[f"out{n}"] = like.new_empty(rows[n], form.widths[n])
            key = None if index is None else (index.data_ptr(), rows[n])
            launches.setdefault(key, []).append(n)
    # A launch splits its work by the rows of one index. Targets with no index can join any launch.
    if None in launches and len(launches) > 1:
        unindexed = launches.pop(None)
        next(iter(launches.values())).extend(unindexed)
    indexed = tuple(index is not None for index in indices)
    for key, together in launches.items():
        first = together[0]
        groups = {} if key is None else group_by(tensors[f"index{first}"], rows[first])
        kernel = derivative_kernel(text, tuple(sorted(together)), indexed, like.dtype)
        kernel.run(rows[first], count * form.work * len(together), tensors | groups)
    return [
        _transposed(form.layouts[n], tensors[f"out{n}"], to_channels_last=False) for n in targets
    ]


def _transposed(layout: Layout, source: Tensor, *, to_channels_last: bool) -> Tensor:
    if layout.channels_last or all(min(field) <= 1 for field in layout.fields):
        return source
    result = torch.empty_like(source)
    kernel = transpose_kernel(layout, to_channels_last, source.dtype)
    kernel.run(len(source), _COPY_COST * source.numel(), {"source": source, "result": result})
    return result


def _shapes_only(
    text: str, operands: Tensors, indices: Tensors, rows: list[int], targets: list[int]
) -> list[Tensor]:
    like = next(operand for operand in operands if operand is not None)
    return [like.new_empty(rows[n], parse_form(text).widths[n]) for n in targets]


class _Derivatives(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *operands: Tensor | None) -> Any:
        text, indices, rows, targets = settings
        ctx.settings = text, rows, targets
        ctx.save_for_backward(*operands, *indices)
        ctx.set_materialize_grads(False)
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(_OPERATOR(text, operands, indices, rows, targets))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        text, rows, targets = ctx.settings
        saved = ctx.saved_tensors
        operands, indices = saved[: len(rows)], saved[len(rows) :]
        needed = needed_gradients(ctx, operands)
        gradients: list[Tensor | None] = [None] * len(rows)
        for target, cotangent in zip(targets, cotangents, strict=True):
            others = [n for n, is_needed in enumerate(needed) if is_needed and n != target]
            if cotangent is None or not others:
                continue
            replaced = [*operands[:target], cotangent, *operands[target + 1 :]]
            found = _derivatives(parse_form(text), replaced, indices, rows, others)
            for n in reversed(others):
                gradients[n] = _added(gradients[n], found.pop())
        return None, *gradients


def _added(total: Tensor | None, part: Tensor) -> Tensor:
    """In place where that is safe, since the weights' gradient is the largest array of a step."""
    if total is None:
        return part
    in_place = not torch.is_grad_enabled() and plain_autograd(total, part)
    return total.add_(part) if in_place else total + part


def _with_autograd(
    text: str, operands: Tensors, indices: Tensors, rows: list[int], targets: list[int]
) -> list[Tensor]:
    return list(_Derivatives.apply((text, indices, rows, targets), *operands))


LIBRARY.define(
    "multilinear(str form, Tensor?[] operands, Tensor?[] indices, SymInt[] rows, int[] targets) "
    "-> Tensor[]"
)
LIBRARY.impl("multilinear", run_kernels, "CPU")
LIBRARY.impl("multilinear", _with_autograd, "Autograd")
torch.library.register_fake("equipact::multilinear", _shapes_only, lib=LIBRARY)
_OPERATOR = torch.ops.equipact.multilinear.default
