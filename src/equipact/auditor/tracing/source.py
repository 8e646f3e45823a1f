"""Where in the user's model the running operation was called."""

import linecache
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Literal

import torch
from torch import nn

from equipact.auditor.report.records import Suspect
from equipact.auditor.runner.origin import Origin, running_origin
from equipact.contracts.containers import call_with

_CONTEXT, _MAX_COLUMNS = 3, 300  # of the source text that a report keeps
_AUDITOR = str(Path(__file__).parents[1])
_TORCH = str(Path(torch.__file__).parent / "_")[:-1]
_PACKAGE = str(Path(__file__).parents[2])
_CALLERS = (_AUDITOR, call_with.__code__.co_filename)


@dataclass(frozen=True)
class Place:
    """`caller` is the user's own nearest line, where the place itself is in a library."""

    module: str
    file: str
    line: int
    caller: str | None = None

    def suspect(self, op: str) -> Suspect:
        first = max(1, self.line - _CONTEXT)
        lines = linecache.getlines(self.file)[first - 1 : self.line + _CONTEXT]
        source = "".join(line[:_MAX_COLUMNS].rstrip() + "\n" for line in lines)
        return Suspect(self.module, op, self.file, self.line, source, first, self.caller)


def current_place(names: Mapping[nn.Module, str]) -> Place:
    """The innermost module, and the innermost line that is more than a library's helper."""
    if origin := running_origin():
        return _place_of(origin)
    module = None
    best: tuple[int, FrameType] | None = None
    users: FrameType | None = None
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "_apply_model" and (module is None or users is None):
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
        frame = frame.f_back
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
