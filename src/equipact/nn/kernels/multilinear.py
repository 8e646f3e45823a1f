"""The torch operator for derivatives of a multilinear form.

A form is linear in each operand, so the backward pass of one derivative is the other derivatives,
with the cotangent in that operand's place. One operator therefore serves every order.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from equipact.nn.autograd import needed_gradients, plain_autograd
from equipact.nn.kernels.form_launch import Tensors, run_kernels, stored_widths, takes_matrix
from equipact.nn.kernels.forms import Form, parse_form, plain_derivative
from equipact.nn.kernels.runtime import LIBRARY
from equipact.nn.kernels.selection import choose_kernel, find_obstacle

# Larger weights outgrow a processor's caches, and are as fast to compute again as to read.
MAX_STORED_FLOATS = 2**23


def contract(
    form: Form,
    operands: Sequence[Tensor],
    indices: Tensors,
    rows: int,
    matrix: Tensor | None = None,
) -> Tensor:
    """The derivative of a form by its last operand, given all the others: (rows, its width).

    `indices` gives, for every operand, the row that each entry picks; None means its own number.
    With `matrix`, such as the last weight of a radial network, operand 0 is first multiplied by its
    transpose. On a large graph that product is then never stored whole.
    """
    if matrix is not None and (
        torch.compiler.is_compiling()
        or operands[0].shape[0] * form.widths[0] <= MAX_STORED_FLOATS
        or any(operand.dtype != matrix.dtype for operand in operands)
        or not takes_matrix(form, matrix)
        or find_obstacle([*operands, matrix])
    ):
        operands, matrix = [F.linear(operands[0], matrix), *operands[1:]], None
    dtype = operands[0].dtype
    for operand in operands:  # which differ under autocast
        dtype = torch.promote_types(dtype, operand.dtype)
    given = [*(x if x.dtype == dtype else x.to(dtype) for x in operands), None]
    counts = [*(operand.shape[0] for operand in operands), rows]
    return _derivatives(form, given, indices, counts, [len(operands)], matrix)[0]


def _derivatives(
    form: Form,
    operands: Tensors,
    indices: Tensors,
    rows: list[int],
    targets: list[int],
    matrix: Tensor | None,
) -> list[Tensor]:
    if choose_kernel([operand for operand in operands if operand is not None]):
        # A compiler must see the operator. Otherwise its dispatch to autograd only costs time.
        call = _OPERATOR if torch.compiler.is_compiling() else _with_autograd
        results: list[Tensor] = call(form.text, operands, indices, rows, targets, matrix)
        return results
    if matrix is not None and operands[0] is not None:
        operands = [operands[0] @ matrix.T, *operands[1:]]
    results = [plain_derivative(form, operands, indices, rows[n], n) for n in targets]
    return [
        result @ matrix if n == 0 and matrix is not None else result
        for n, result in zip(targets, results, strict=True)
    ]


def _shapes_only(
    text: str,
    operands: Tensors,
    indices: Tensors,
    rows: list[int],
    targets: list[int],
    matrix: Tensor | None = None,
) -> list[Tensor]:
    like = next(operand for operand in operands if operand is not None)
    return [like.new_empty(rows[n], stored_widths(parse_form(text), matrix)[n]) for n in targets]


class _Derivatives(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Any, ...], *tensors: Tensor | None) -> Any:
        text, indices, rows, targets = settings
        ctx.settings = text, rows, targets
        ctx.save_for_backward(*tensors, *indices)
        ctx.set_materialize_grads(False)
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(_OPERATOR(text, tensors[:-1], indices, rows, targets, tensors[-1]))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        text, rows, targets = ctx.settings
        form, saved = parse_form(text), ctx.saved_tensors
        (*operands, matrix), indices = saved[: -len(rows)], saved[-len(rows) :]
        *needed, to_matrix = needed_gradients(ctx, [*operands, matrix])
        gradients: list[Tensor | None] = [None] * (len(rows) + 1)
        for target, cotangent in zip(targets, cotangents, strict=True):
            if cotangent is None:
                continue
            replaced = [*operands[:target], cotangent, *operands[target + 1 :]]
            if others := [n for n, is_needed in enumerate(needed) if is_needed and n != target]:
                found = _derivatives(form, replaced, indices, rows, others, matrix)
                for n in reversed(others):
                    gradients[n] = _added(gradients[n], found.pop())
            if to_matrix:
                (to_product,) = _derivatives(form, [None, *replaced[1:]], indices, rows, [0], None)
                gradients[-1] = _added(gradients[-1], to_product.T @ replaced[0])
        return None, *gradients


def _added(total: Tensor | None, part: Tensor) -> Tensor:
    """In place where that is safe, since the weights' gradient is the largest array of a step."""
    if total is None:
        return part
    in_place = not torch.is_grad_enabled() and plain_autograd(total, part)
    return total.add_(part) if in_place else total + part


def _with_autograd(
    text: str,
    operands: Tensors,
    indices: Tensors,
    rows: list[int],
    targets: list[int],
    matrix: Tensor | None = None,
) -> list[Tensor]:
    if torch.is_grad_enabled() or forward_ad._current_level >= 0:
        return list(_Derivatives.apply((text, indices, rows, targets), *operands, matrix))
    with torch._C._AutoDispatchBelowAutograd():
        results: list[Tensor] = _OPERATOR(text, operands, indices, rows, targets, matrix)
    return results


LIBRARY.define(
    "multilinear(str form, Tensor?[] operands, Tensor?[] indices, SymInt[] rows, int[] targets, "
    "Tensor? matrix=None) -> Tensor[]"
)
LIBRARY.impl("multilinear", run_kernels, "CPU")
LIBRARY.impl("multilinear", _with_autograd, "Autograd")
torch.library.register_fake("equipact::multilinear", _shapes_only, lib=LIBRARY)
_OPERATOR = torch.ops.equipact.multilinear.default
