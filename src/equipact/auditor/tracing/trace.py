"""Recording a call as a graph of operations, each with a fingerprint and a source line."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from equipact.auditor.runner.dispatch import (
    Handler,
    Operation,
    as_plain_tensors,
    intercepting,
    is_dense,
    run_unchanged,
    tensors_in,
)
from equipact.auditor.tracing import fingerprints
from equipact.auditor.tracing.fingerprints import Fingerprint
from equipact.auditor.tracing.source import Place, Places
from equipact.contracts.containers import children
from equipact.groups import Element
from equipact.laws.arrays import epsilon

Key: TypeAlias = tuple[Place, str, bool, int]
Edit: TypeAlias = Callable[[Tensor, Tensor | None], Tensor | None]
"""`edit(result, operand)` gives another result, or None. The operand has the result's shape."""

INPUT, FOREIGN, DECISION = "input", "array from outside torch", "_local_scalar_dense"
_MAX_WRITERS = 64  # of one tensor: a loop over its rows would make the graph quadratic
_UNINITIALISED = ("empty", "new_empty")
_SHAPE_ONLY = ("new_zeros", "new_ones", "new_full")
_MOVES_PIXELS = ("constant_pad_nd", "roll", "flip")


class StopTrace(BaseException):
    """Ends a call once it has shown what was asked. Not an `Exception`, which models catch."""


@dataclass(eq=False)
class Node:
    """One tensor. `key` finds its twin in another call; `settings` are the plain arguments.

    `cuts_gradient` marks a result that autograd does not follow, of an operand that it did.
    `autograd_node` is the same for an operation and for its part of the backward pass.
    """

    key: Key
    order: int
    parents: list[Node]
    fingerprint: Fingerprint
    is_view: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    operand_shape: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()
    cuts_gradient: bool = False
    autograd_node: int | None = None

    @property
    def place(self) -> Place:
        return self.key[0]

    @property
    def op(self) -> str:
        return self.key[1]

    @property
    def is_real(self) -> bool:
        return bool(self.fingerprint.eps)


@dataclass
class _Memory:
    """The nodes for one storage: by layout, as detached, and those that made or wrote it."""

    views: dict[Any, Node] = field(default_factory=dict)
    detached: dict[Any, Node] = field(default_factory=dict)
    writers: list[Node] = field(default_factory=list)


class Trace:
    """Pass `watch` to a call. Tensors that depend on no input are left out.

    Args:
        g: The element that fingerprints are taken for. Without it, none are taken.
        reorders: Whether g relabels places, so that whole numbers may change with it.
        observe: Sees each node with its tensor, and returns whether the call may end there.
        edits: Replace results before the model sees them. `edited` lists those that were.
    """

    def __init__(
        self,
        names: Mapping[nn.Module, str],
        weights: set[int],
        g: Element | None = None,
        reorders: bool = False,
        *,
        observe: Callable[[Node, Tensor], bool] | None = None,
        edits: Mapping[Key, Edit] | None = None,
        run: Handler = run_unchanged,
    ) -> None:
        self.g, self.reorders = g, reorders
        self.observe, self.edits, self.run = observe, edits or {}, run
        self.nodes: dict[Key, Node] = {}
        self.outputs: dict[tuple[Any, ...], Node | None] = {}
        self.edited: set[Key] = set()
        self._places = Places(names)
        self._seen: Counter[tuple[Place, str, bool]] = Counter()
        self._memory = {address: _Memory() for address in weights}

    def watch(self, call: Callable[[], Any], arguments: Any) -> Any:
        with as_plain_tensors():
            for tensor in _tensors_by_path(arguments).values():
                node = self._add(self._key(Place("", "", 0), INPUT), tensor, [])
                self._remember(tensor, node, fresh=True)
        result = intercepting(self._record)(call, arguments)
        with as_plain_tensors(), torch.no_grad():
            self.outputs = {path: self._node_of(t) for path, t in _tensors_by_path(result).items()}
        return result

    def nodes_at(self, path: tuple[Any, ...]) -> list[Node]:
        """The nodes of the tensors that the model returned at or below a path."""
        return [node for at, node in self.outputs.items() if node and at[: len(path)] == path]

    def _record(self, op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = tensors_in([*args, *(v for key, v in kwargs.items() if key != "out")])
        if op.name in ("copy_", "fill_", "zero_"):
            operands = operands[1:]
        elif op.name.startswith(_UNINITIALISED + _SHAPE_ONLY) or op.name.endswith("_like"):
            operands = []
        elif op.name == "lift_fresh" and is_dense(args[0]):  # at an address that may have been used
            self._memory.pop(_address(args[0]), None)
        if op.name == "detach" and not args[0].requires_grad:
            return self.run(op, args, kwargs)
        traced = [(tensor, node) for tensor in operands if (node := self._node_of(tensor))]
        place = self._places.current() if traced else None
        if place and op.writes and (place, op.name, False, self._next(place, op)) in self.edits:
            traced = [(tensor.clone(), node) for tensor, node in traced]
        result = self.run(op, args, kwargs)
        if op.name.startswith(_UNINITIALISED) and result.layout == torch.strided:
            result.zero_()
        made = [torch.tensor(result)] if op.name == DECISION else tensors_in(result)
        for tensor in filter(is_dense, made):
            node = None
            if place is not None:
                key = self._key(place, op.name)
                if (other := self._edit(key, tensor, traced, op.writes)) is not tensor:
                    result, tensor = _with_replaced(result, tensor, other), other
                node = self._add_result(key, op, args, tensor, traced)
                node.operand_shape = tuple(operands[0].shape)
            if op.name == "detach" and node and node.key not in self.edited:
                self._memory[_address(tensor)].detached[_layout(tensor)] = node
            else:
                fresh = not op.writes and (not op.is_view or bool(node and node.key in self.edited))
                self._remember(tensor, node, fresh, written=op.writes)
        return result

    def _next(self, place: Place, op: Operation) -> int:
        return self._seen[place, op.name, False] + 1

    def _key(self, place: Place, op: str, whole: bool = False) -> Key:
        self._seen[place, op, whole] += 1
        return place, op, whole, self._seen[place, op, whole]

    def _edit(
        self, key: Key, tensor: Tensor, traced: list[tuple[Tensor, Node]], in_place: bool
    ) -> Tensor:
        if key not in self.edits:
            return tensor
        alike = (t for t, _ in traced if t.shape == tensor.shape and t.dtype == tensor.dtype)
        other = self.edits[key](tensor, next(alike, None))
        if other is None or other.shape != tensor.shape:
            return tensor
        self.edited.add(key)
        return (tensor if in_place else torch.empty_like(tensor)).copy_(other)

    def _add_result(
        self,
        key: Key,
        op: Operation,
        args: tuple[Any, ...],
        tensor: Tensor,
        traced: list[tuple[Tensor, Node]],
    ) -> Node:
        operand, parent = traced[0]
        same = op.is_view and tensor.numel() == operand.numel() and tensor.dtype == operand.dtype
        same = same and not (self.g and self.g.translation is not None) and key not in self.edited
        node = self._add(key, tensor, [node for _, node in traced], parent if same else None)
        named = zip(op.argument_names, args, strict=False)
        node.is_view, node.settings = op.is_view, {name: _setting(value) for name, value in named}
        node.autograd_node = self._places.autograd_node
        unrecorded = op.name in ("detach", DECISION) or not torch.is_grad_enabled()
        node.cuts_gradient = unrecorded and any(t.requires_grad for t, _ in traced)
        if self.g is not None and not same:
            node.fingerprint.normalised = fingerprints.is_normalised(op.name, tensor)
            if op.name in _MOVES_PIXELS and tensor.ndim > 1:
                node.fingerprint.moment = fingerprints.moment(tensor)
        return node

    def _add(self, key: Key, tensor: Tensor, parents: list[Node], twin: Node | None = None) -> Node:
        tensor = tensor.detach()
        if twin:  # a reshaped view has its parent's fingerprint, distance included
            fingerprint = twin.fingerprint
        elif self.g is None:
            fingerprint = Fingerprint(0.0, tensor.numel(), epsilon(tensor))
        else:
            fingerprint = fingerprints.take(tensor, self.g, self.reorders)
        node = Node(key, len(self.nodes), parents, fingerprint, shape=tuple(tensor.shape))
        self.nodes[key] = node
        # An exception on a device's backward thread can abort the process.
        if self.observe and self.observe(node, tensor) and not node.place.forward:
            raise StopTrace
        return node

    def _remember(
        self, tensor: Tensor, node: Node | None, fresh: bool, written: bool = False
    ) -> None:
        if fresh:
            self._memory[_address(tensor)] = _Memory()
        memory = self._memory.setdefault(_address(tensor), _Memory())
        if written:
            memory.views.clear()
            memory.detached.clear()
        if node:
            memory.views[_layout(tensor)] = node
            if fresh or written:
                memory.writers.append(node)

    def _node_of(self, tensor: Tensor) -> Node | None:
        if not is_dense(tensor):
            return None
        memory, layout = self._memory.get(_address(tensor)), _layout(tensor)
        if memory is None:
            node = self._add(self._key(self._places.current(), FOREIGN), tensor, [])
            self._remember(tensor, node, fresh=True)
            return node
        # Autograd also detaches what it saves, and the model goes on with the attached tensor.
        if layout in memory.detached and not tensor.requires_grad:
            return memory.detached[layout]
        if layout not in memory.views and memory.writers:
            # Written piece by piece: the whole may be sound though no piece is.
            last = memory.writers[-1]
            key = self._key(last.place, last.op, whole=True)
            self._edit(key, tensor.detach(), [], in_place=True)
            memory.views[layout] = self._add(key, tensor, memory.writers[-_MAX_WRITERS:])
        return memory.views.get(layout)


def ancestors_of(ends: Iterable[Node], through: Callable[[Node], bool] | None = None) -> list[Node]:
    """The ends and all that they were made from, in order. `through` picks parents to follow."""
    found = set(ends)
    waiting = list(found)
    while waiting:
        new = set(filter(through, set(waiting.pop().parents) - found))
        found |= new
        waiting += new
    return sorted(found, key=lambda node: node.order)


def _with_replaced(result: Any, tensor: Tensor, other: Tensor) -> Any:
    if isinstance(result, list | tuple):
        return type(result)([other if part is tensor else part for part in result])
    return other if isinstance(result, Tensor) else other.item()


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _setting(value: Any) -> Any:
    if isinstance(value, Tensor):
        return tuple(value.shape)
    return None if tensors_in(value) else value


def _tensors_by_path(value: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Tensor]:
    if isinstance(value, Tensor):
        return {path: value} if is_dense(value) else {}
    parts = (children(value) or {}).items()
    return {p: t for key, part in parts for p, t in _tensors_by_path(part, (*path, key)).items()}
