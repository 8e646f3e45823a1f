"""Where in the user's model the running operation was called."""

from __future__ import annotations

import linecache
import sys
import sysconfig
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Literal

import torch
from torch import nn

from equipact.auditor.report.records import Suspect
from equipact.auditor.runner.dispatch import newest_autograd_node, running_autograd_node
from equipact.auditor.runner.origin import Origin, running_origin
from equipact.contracts.containers import call_with

_CONTEXT, _MAX_COLUMNS = 3, 300  # of the source text that a report keeps
_AUDITOR = str(Path(__file__).parents[1])
_TORCH = str(Path(torch.__file__).parent / "_")[:-1]
_PACKAGE = str(Path(__file__).parents[2])
_CALLERS = (_AUDITOR, call_with.__code__.co_filename)
_STARTS_CALL, _STARTS_BACKWARD = "_apply_model", "_engine_run_backward"
_SUBCLASS_HOOK = "__torch_function__"  # every operation on a MetaTensor passes through its own


@dataclass(frozen=True)
class Place:
    """`caller` is the user's own nearest line, where the place itself is in a library.

    In the backward pass, `forward` is the place of the operation that is being differentiated.
    """

    module: str
    file: str
    line: int
    caller: str | None = None
    forward: Place | None = None

    def suspect(self, op: str) -> Suspect:
        first = max(1, self.line - _CONTEXT)
        lines = linecache.getlines(self.file)[first - 1 : self.line + _CONTEXT]
        source = "".join(line[:_MAX_COLUMNS].rstrip() + "\n" for line in lines)
        op += " (backward pass)" if self.forward else ""
        return Suspect(self.module, op, self.file, self.line, source, first, self.caller)


class Places:
    """The place of each operation of one call.

    The backward pass has no frames of the model, and on a device it has a thread of its own. Its
    operations take the place of the forward one that made their autograd node.
    """

    def __init__(self, names: Mapping[nn.Module, str]) -> None:
        self.names = names
        self.autograd_node: int | None = None
        self._numbers: list[int] = []
        self._makers: list[Place] = []

    def current(self) -> Place:
        here, running = current_place(self.names), running_autograd_node()
        self.autograd_node = newest_autograd_node() if running is None else running
        if running is None:
            if self._numbers[-1:] != [self.autograd_node]:
                self._numbers.append(self.autograd_node)
                self._makers.append(here)
            return here
        made = bisect_right(self._numbers, running)
        maker = self._makers[made - 1] if made else here
        if not here.file:
            return replace(maker, forward=maker)
        # Python code: a hand-written backward, a hook, or a checkpoint that runs a module again.
        return replace(here, module=here.module or self._hook_owner(maker), forward=maker)

    def _hook_owner(self, maker: Place) -> str:
        """A hook runs in the node of its tensor, which the module before its own often made."""
        running = {frame.f_code for frame in _frames()}
        modules = list(self.names.items())
        start = next((i for i, (_, path) in enumerate(modules) if path == maker.module), 0)
        for module, path in modules[start:] + modules[:start]:
            code = getattr(getattr(type(module), "forward", None), "__code__", None)
            if code and any(isinstance(c, CodeType) and c in running for c in code.co_consts):
                return path
        return maker.module


def current_place(names: Mapping[nn.Module, str]) -> Place:
    """The innermost module, and the innermost line that is more than a library's helper."""
    if origin := running_origin():
        return _place_of(origin)
    module = None
    best: tuple[int, FrameType] | None = None
    users: FrameType | None = None
    for frame in _frames():
        if module is not None and users is not None:
            break
        code, owner = frame.f_code, _owner(frame.f_code.co_filename)
        is_method = code.co_varnames[:1] == ("self",)
        if module is None and is_method and owner != "auditor":
            instance = frame.f_locals.get("self")
            module = names.get(instance) if isinstance(instance, nn.Module) else None
        rank = _rank(code, owner, is_method)
        if best is None or rank > best[0]:
            best = (rank, frame)
        if owner == "user" and users is None:
            users = frame
    assert best is not None
    chosen = best[1]
    if _owner(chosen.f_code.co_filename) == "auditor":  # The model is a script or a built-in.
        return Place(module or "", "", 0)
    caller = f"{users.f_code.co_filename}:{users.f_lineno}" if users and users != chosen else None
    return Place(module or "", chosen.f_code.co_filename, chosen.f_lineno, caller)


def definition_place(module: nn.Module, path: str) -> Place:
    code = getattr(type(module).forward, "__code__", None)
    return Place(path, code.co_filename, code.co_firstlineno) if code else Place(path, "", 0)


def _place_of(origin: Origin) -> Place:
    """The user's own innermost line, or else a library's."""
    lines = [line for line in origin.lines if _owner(line[0]) != "auditor"] or [("", 0)]
    own = (line for line in lines if _owner(line[0]) == "user")
    return Place(".".join(origin.scopes), *next(own, lines[0]))


def _frames() -> Iterator[FrameType]:
    """From the innermost frame out to the start of the model's call or of its backward pass."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name not in (_STARTS_CALL, _STARTS_BACKWARD):
        if frame.f_code.co_name != _SUBCLASS_HOOK:
            yield frame
        frame = frame.f_back


def _rank(code: CodeType, owner: str, is_method: bool) -> int:
    if owner == "user" or (owner == "library" and is_method):
        return 3
    return 2 if owner == "library" else int(owner == "torch" and code.co_name == "forward")


@cache
def _owner(file: str) -> Literal["auditor", "torch", "library", "user"]:
    if file.startswith(_CALLERS):
        return "auditor"
    if file.startswith((_TORCH, "<eval_with_key", "<frozen")):
        return "torch"
    installed = "site-packages" in file or "dist-packages" in file
    if installed or file.startswith((sysconfig.get_path("stdlib"), _PACKAGE)):
        return "library"
    return "user"
