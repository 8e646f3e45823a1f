"""Checks of the arguments that graph layers and networks share."""

import torch
from torch import Tensor

from equipact.errors import InputError
from equipact.nn.arguments import check_floats, check_tensor


def check_positions(name: str, pos: Tensor, dim: int | None = None) -> None:
    check_floats(name, pos)
    if pos.ndim != 2 or dim not in (None, pos.shape[1]):
        remedy = " For padded batches, use equipact.models.Dense." if pos.ndim == 3 else ""
        raise InputError(
            f"{name} needs shape (nodes, {dim or 'dim'}), got {tuple(pos.shape)}.{remedy}"
        )


def check_rows(name: str, value: Tensor | None, rows: int, width: int, option: str) -> None:
    """Check that `value` is (rows, width), or absent where `option` gave it no width."""
    if value is None:
        if width:
            raise InputError(f"{name} is missing: this module was built with {option}.")
        return
    check_tensor(name, value)
    if value.shape != (rows, width):
        raise InputError(
            f"{name} needs shape ({rows}, {width}), as this module was built with {option}; "
            f"got {tuple(value.shape)}."
        )


def check_batch(batch: Tensor, nodes: int) -> Tensor:
    check_tensor("batch", batch)
    if batch.shape != (nodes,):
        raise InputError(
            f"batch needs one graph number for each of {nodes} nodes, "
            f"got shape {tuple(batch.shape)}."
        )
    return check_range("batch", batch, 2**31, "Graphs are numbered from 0.")


def check_range(name: str, index: Tensor, limit: int, remedy: str) -> Tensor:
    """Return `index` as int64, having checked that its entries lie in [0, limit)."""
    check_tensor(name, index)
    if index.is_floating_point() or index.dtype == torch.bool:
        raise InputError(f"{name} must hold integers, got {index.dtype}. Call .long() on it.")
    index = index.long()
    if torch.compiler.is_compiling():
        checked: Tensor = _check_when_run(name, index, limit, remedy)
        return checked
    _check_values(name, index, limit, remedy)
    return index


def _check_values(name: str, index: Tensor, limit: int, remedy: str) -> None:
    if index.numel() and (int(index.min()) < 0 or int(index.max()) >= limit):
        place = ((index < 0) | (index >= limit)).nonzero()[0].tolist()
        raise InputError(
            f"{name}{place} is {int(index[tuple(place)])}, which is out of range "
            f"(0 to {limit - 1}). {remedy}"
        )


# torch.compile's kernels wrap a negative index and may abort on a large one, so the check has to
# be part of the compiled graph.
@torch.library.custom_op("equipact::check_range", mutates_args=())
def _check_when_run(name: str, index: Tensor, limit: int, remedy: str) -> Tensor:
    _check_values(name, index, limit, remedy)
    return index.clone()


@_check_when_run.register_fake
def _(name: str, index: Tensor, limit: int, remedy: str) -> Tensor:
    return torch.empty_like(index)


def check_within_graphs(edge_index: Tensor, batch: Tensor) -> Tensor:
    """Return `edge_index`, whose entries are in range, having checked that it joins no graphs."""
    if torch.compiler.is_compiling():
        checked: Tensor = _check_ends_when_run(edge_index, batch)
        return checked
    _check_ends(edge_index, batch)
    return edge_index


def _check_ends(edge_index: Tensor, batch: Tensor) -> None:
    first, second = (batch.index_select(0, ends) for ends in edge_index)
    if (first != second).any():
        edge = int((first != second).nonzero()[0])
        raise InputError(
            f"edge_index[:, {edge}] joins graphs {int(first[edge])} and {int(second[edge])}. "
            "Pass batch to the function that builds the edges, and number the nodes through the "
            "whole batch."
        )


@torch.library.custom_op("equipact::check_within_graphs", mutates_args=())
def _check_ends_when_run(edge_index: Tensor, batch: Tensor) -> Tensor:
    _check_ends(edge_index, batch)
    return edge_index.clone()


@_check_ends_when_run.register_fake
def _(edge_index: Tensor, batch: Tensor) -> Tensor:
    return torch.empty_like(edge_index)
