"""Recording a call as a graph of operations, each with a fingerprint and a source line."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from equipact.auditor.runner.dispatch import (
    Handler,
    Operation,
    intercepting,
    run_unchanged,
    tensors_in,
)
from equipact.auditor.tracing import fingerprints
from equipact.auditor.tracing.fingerprints import Fingerprint
from equipact.auditor.tracing.source import Place, current_place
from equipact.contracts.containers import children
from equipact.groups import Element

Key: TypeAlias = tuple[Place, str, bool, int]

INPUT, FOREIGN, DECISION = "input", "array from outside torch", "_local_scalar_dense"
_KEPT_BYTES = 32 * 2**20
_MAX_WRITERS = 64  # of one tensor: a loop over its rows would make the graph quadratic
_UNINITIALISED = ("empty", "new_empty")
_SHAPE_ONLY = ("new_zeros", "new_ones", "new_full")
_MOVES_PIXELS = ("constant_pad_nd", "roll", "flip")


class StopTrace(BaseException):
    """Ends a call once it has shown what was asked. Not an `Exception`, which models catch."""


@dataclass(eq=False)
class Node:
    """One tensor. `key` finds its twin in another call; `settings` are the plain arguments."""

    key: Key
    order: int
    parents: list[Node]
    fingerprint: Fingerprint
    is_view: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    operand_shape: tuple[int, ...] = ()

    @property
    def place(self) -> Place:
        return self.key[0]

    @property
    def op(self) -> str:
        return self.key[1]


@dataclass
class _Memory:
    """The nodes for one storage: by layout, and those that made or wrote it."""

    views: dict[Any, Node] = field(default_factory=dict)
    writers: list[Node] = field(default_factory=list)


class Trace:
    """Pass `watch` to a call. Tensors that depend on no input are left out.

    With `keep`, the first tensors are kept up to a budget; a later trace that is given this one
    as its `partner` turns them into distances, and frees them.
    """

    def __init__(
        self,
        names: Mapping[nn.Module, str],
        weights: set[int],
        g: Element,
        reorders: bool,
        *,
        keep: bool = False,
        partner: Trace | None = None,
        until: Key | None = None,
        run: Handler = run_unchanged,
    ) -> None:
        self.names, self.g, self.reorders = names, g, reorders
        self.partner, self.until, self.run = partner, until, run
        self.nodes: dict[Key, Node] = {}
        self.outputs: dict[tuple[Any, ...], Node | None] = {}
        self.kept: dict[Key, Tensor] = {}
        self._budget = _KEPT_BYTES if keep else 0
        self._seen: Counter[tuple[Place, str, bool]] = Counter()
        self._memory = {address: _Memory() for address in weights}

    def watch(self, call: Callable[[], Any], arguments: Any) -> Any:
        for tensor in _tensors_by_path(arguments).values():
            self._remember(tensor, self._add(Place("", "", 0), INPUT, tensor, []), fresh=True)
        result = intercepting(self._record)(call, arguments)
        with torch.no_grad():
            self.outputs = {path: self._node_of(t) for path, t in _tensors_by_path(result).items()}
        return result

    def _record(self, op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = tensors_in([*args, *(v for key, v in kwargs.items() if key != "out")])
        if op.name in ("copy_", "fill_", "zero_"):
            operands = operands[1:]
        elif op.name.startswith(_UNINITIALISED + _SHAPE_ONLY) or op.name.endswith("_like"):
            operands = []
        parents = [node for node in map(self._node_of, operands) if node]
        result = self.run(op, args, kwargs)
        if op.name.startswith(_UNINITIALISED) and result.layout == torch.strided:
            result.zero_()
        made = [torch.tensor(result)] if op.name == DECISION else tensors_in(result)
        place = current_place(self.names) if parents else None
        for tensor in filter(_is_traceable, made):
            node = None
            if place is not None:
                same = op.is_view and tensor.numel() == parents[0].fingerprint.count
                same = same and tensor.dtype == operands[0].dtype and self.g.translation is None
                node = self._add(place, op.name, tensor, parents, parents[0] if same else None)
                node.is_view, node.operand_shape = op.is_view, tuple(operands[0].shape)
                named = zip(op.argument_names, args, strict=False)
                node.settings = {name: _setting(value) for name, value in named}
                if op.name in _MOVES_PIXELS and tensor.ndim > 1:
                    node.fingerprint.moment = fingerprints.moment(tensor)
            self._remember(tensor, node, fresh=not (op.is_view or op.writes), written=op.writes)
        if self.until in self.nodes or (self.partner is not None and not self.partner.kept):
            raise StopTrace
        return result

    def _add(
        self,
        place: Place,
        op: str,
        tensor: Tensor,
        parents: list[Node],
        twin: Node | None = None,
        whole: bool = False,
    ) -> Node:
        self._seen[place, op, whole] += 1
        key, tensor = (place, op, whole, self._seen[place, op, whole]), tensor.detach()
        if twin:  # a reshaped view has its parent's fingerprint, distance included
            fingerprint = twin.fingerprint
        elif self.partner is not None:
            fingerprint = Fingerprint(0.0, tensor.numel(), 0.0)
            first = self.partner.kept.pop(key, None)
            if first is not None and first.shape == tensor.shape:
                distance = fingerprints.magnitude(first - tensor)
                self.partner.nodes[key].fingerprint.distance = distance
        else:
            fingerprint = fingerprints.take(tensor, self.g, self.reorders)
            if fingerprint.eps and self._budget > 0:
                self._budget -= tensor.nbytes
                self.kept[key] = tensor.clone()
        self.nodes[key] = Node(key, len(self.nodes), parents, fingerprint)
        return self.nodes[key]

    def _remember(
        self, tensor: Tensor, node: Node | None, fresh: bool, written: bool = False
    ) -> None:
        if fresh:
            self._memory[_address(tensor)] = _Memory()
        memory = self._memory.setdefault(_address(tensor), _Memory())
        if written:
            memory.views.clear()
        if node:
            memory.views[_layout(tensor)] = node
            if fresh or written:
                memory.writers.append(node)

    def _node_of(self, tensor: Tensor) -> Node | None:
        if not _is_traceable(tensor):
            return None
        memory = self._memory.get(_address(tensor))
        if memory is None:
            node = self._add(current_place(self.names), FOREIGN, tensor, [])
            self._remember(tensor, node, fresh=True)
            return node
        if _layout(tensor) not in memory.views and memory.writers:
            # Written piece by piece: the whole may be sound though no piece is.
            last = memory.writers[-1]
            whole = self._add(
                last.place, last.op, tensor, memory.writers[-_MAX_WRITERS:], whole=True
            )
            memory.views[_layout(tensor)] = whole
        return memory.views.get(_layout(tensor))


def _is_traceable(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and not tensor.is_nested and not tensor.is_meta and tensor.numel() > 0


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
        return {path: value} if _is_traceable(value) else {}
    parts = (children(value) or {}).items()
    return {p: t for key, part in parts for p, t in _tensors_by_path(part, (*path, key)).items()}
