"""Watching calls for code that could hide a fault: idle thresholds, and modules that never run."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from equipact.auditor.runner.dispatch import Operation, intercepting, tensors_in
from equipact.auditor.runner.model import ModelRunner
from equipact.auditor.runner.tensors import finite
from equipact.auditor.tracing.source import Place, current_place

Site: TypeAlias = tuple[Place, str, int]
"""One operation of a call: its line, its kind, and how many like it came before."""

_CLAMPS = {
    "clamp": ("min", "max"),
    "clamp_min": ("min", None),
    "clamp_max": (None, "max"),
    "hardtanh": ("min_val", "max_val"),
    "maximum": ("other", None),
    "minimum": (None, "other"),
}
_COMPARISONS = ("gt", "ge", "lt", "le")
_CONDITIONS = {"where": "condition", "masked_fill": "mask"}
_KEPT_ENTRIES = 2**21  # of the operands of idle thresholds, in one call
_SAME_RANGE = 1e-3  # relative: above float32's rounding
_MAX_NAMED = 8  # modules in one line of the report


@dataclass(frozen=True)
class Threshold:
    """A clamp or comparison whose `values` all lie on one side of its `limit`."""

    values: Tensor
    limit: Tensor

    def is_like(self, other: Threshold) -> bool:
        """Whether both sides have the same range in `other`, as invariants do in another pose."""
        pairs = ((self.values, other.values), (self.limit, other.limit))
        ranges = [[torch.stack(finite(side).aminmax()) for side in pair] for pair in pairs]
        return all((a - b).abs().max() <= _SAME_RANGE * a.abs().max() for a, b in ranges)


class Coverage:
    """Pass `watch` to calls. `thresholds` are the idle ones of the latest."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.thresholds: dict[Site, Threshold] = {}
        self.pose_dependent: set[Site] = set()
        self._outcomes: dict[tuple[Place, str], set[bool]] = {}
        self._got_rows: dict[nn.Module, bool] = {}
        self._operands: set[int] = set()
        self._seen: Counter[tuple[Place, str]] = Counter()
        self._room = 0

    def watch(self, call: Callable[[], Any], arguments: Any) -> Any:
        self.thresholds, self._seen, self._room = {}, Counter(), _KEPT_ENTRIES
        with nn.modules.module.register_module_forward_pre_hook(self._note_module):
            return intercepting(self._note_operation)(call, arguments)

    def has_switched(self, site: Site) -> bool:
        """Whether any call has taken this line to both sides of its threshold."""
        return len(self._outcomes[site[:2]]) > 1

    def untested(self) -> Iterator[str]:
        names = self.runner.weights.names if self._operands else {}
        unused = [path for module, path in names.items() if self._is_unused(module)]
        # Private children are a library's alternatives, such as e3nn's generated code.
        unused = [path for path in unused if "._" not in f".{path}"]
        outermost = [p for p in unused if not any(p.startswith(f"{q}.") for q in unused)]
        if outermost:
            yield f"Modules that were never called: {_listed(f'`{p}`' for p in outermost)}."
        empty = [names[m] for m, rows in self._got_rows.items() if not rows and m in names]
        if outermost := [p for p in empty if not any(p.startswith(f"{q}.") for q in empty)]:
            yield f"Modules that got no rows: {_listed(f'`{p}`' for p in outermost)}."
        # A clamp of invariants is equivariant on both sides of its limit. A branch need not be.
        clamps = {site[:2] for site in self.pose_dependent}
        idle = [
            (kind.partition(" ")[0], place)
            for (place, kind), outcomes in self._outcomes.items()
            if len(outcomes) == 1 and ((place, kind) in clamps or not kind.startswith("clamp"))
        ]
        idle.sort(key=lambda found: found[0] == "comparison")
        if first := {_name(place): kind for kind, place in reversed(idle)}:
            ordered = dict.fromkeys(_name(place) for _, place in idle)
            texts = (f"a {first[name]} in {name}" for name in ordered)
            yield f"The other side of thresholds that never switched: {_listed(texts)}."
        if training := [path for m, path in names.items() if _acts_in_training_only(m)]:
            where = _listed(f"`{path}`" if path else "the model's forward" for path in training)
            yield f"Training mode, in which other code runs: {where}. Audit with training=True."

    def _note_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        tensors = tensors_in(args)
        rows = not tensors or any(tensor.numel() for tensor in tensors)
        self._got_rows[module] = rows or self._got_rows.get(module, False)

    def _note_operation(self, op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._operands.update(map(id, tensors_in(args)))
        name = op.name.rstrip("_")
        if name in _CLAMPS or name in _COMPARISONS or name in _CONDITIONS:
            given = dict(zip(op.argument_names, args, strict=False)) | kwargs
            if name in _CONDITIONS:
                self._note_outcome("where", given[_CONDITIONS[name]])
            elif name in _COMPARISONS:
                self._note_threshold("comparison", given["self"], given["other"])
            else:
                for side, key in zip(("below", "above"), _CLAMPS[name], strict=True):
                    self._note_threshold(f"clamp {side}", given["self"], given.get(key or ""))
        return op.run(*args, **kwargs)

    def _note_threshold(self, kind: str, values: Tensor, limit: Any) -> None:
        if limit is None or not _is_plain(values) or not values.is_floating_point():
            return
        values, limit = values.detach(), torch.as_tensor(limit).detach().to(values)
        key = self._note_outcome(kind, values > limit)
        if key is None:
            return
        self._seen[key] += 1
        size = math.prod(torch.broadcast_shapes(values.shape, limit.shape))
        if len(self._outcomes[key]) == 1 and size <= self._room:
            self._room -= size
            both = (t.double().cpu().clone() for t in torch.broadcast_tensors(values, limit))
            self.thresholds[(*key, self._seen[key])] = Threshold(*both)

    def _note_outcome(self, kind: str, condition: Tensor) -> tuple[Place, str] | None:
        # The backward pass repeats each forward threshold as a comparison and a `where`.
        if not _is_plain(condition) or torch._C._current_graph_task_id() != -1:
            return None
        key = current_place(self.runner.weights.names), kind
        self._outcomes.setdefault(key, set()).update({bool(condition.any()), bool(condition.all())})
        return key

    def _is_unused(self, module: nn.Module) -> bool:
        """Attention and scripts use their children's weights without calling them."""
        parts = list(module.modules())
        if not self._got_rows or any(part in self._got_rows for part in parts):
            return False
        if any(id(weight) in self._operands for weight in module.parameters()):
            return False
        hidden = isinstance(module, torch.jit.ScriptModule | nn.Identity)
        return not hidden and any(type(part).forward is not nn.Module.forward for part in parts)


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0


def _acts_in_training_only(module: nn.Module) -> bool:
    if module.training or isinstance(module, torch.jit.ScriptModule):
        return False
    code = getattr(type(module).forward, "__code__", None)
    rates = [getattr(module, name, None) for name in ("p", "drop_prob", "dropout")]
    return code is not None and "training" in code.co_names and 0 not in rates


def _name(place: Place) -> str:
    return f"`{place.module}`" if place.module else f"{Path(place.file).name}:{place.line}"


def _listed(items: Iterable[str]) -> str:
    texts = list(items)
    more = f" and {len(texts) - _MAX_NAMED} more" if len(texts) > _MAX_NAMED else ""
    return ", ".join(texts[:_MAX_NAMED]) + more
