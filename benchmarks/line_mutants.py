"""Faults written into one line of a library's own layer, in one instance of that layer."""

import ast
import inspect
import textwrap
import types
from contextlib import contextmanager
from dataclasses import dataclass

import torch

LIBRARIES = ("e3nn", "egnn_pytorch", "torch_geometric", "e2cnn")
METHODS = ("forward", "message")
# What becomes of the tensor h that the line computes.
EDITS = {
    "ReLU": "h.relu()",
    "abs": "h.abs()",
    "offset": "h + 0.3",
    "gain along the last axis": "h * (1 + h.new_ones(h.shape[-1]).cumsum(0) / h.shape[-1])",
    "gain along the axis before": "h * (1 + h.new_ones(h.shape[-2], 1).cumsum(0) / h.shape[-2])",
    "rolled last axis": "h.roll(1, -1)",
    "reshape for a transpose": "h.transpose(-1, -2).reshape(h.shape)",
}


@dataclass(frozen=True)
class Site:
    path: str
    method: str
    line: int


def _parsed(function):
    lines, first = inspect.getsourcelines(function)
    return ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first - 1)


def _statements(tree):
    return [n for n in ast.walk(tree) if isinstance(n, ast.Assign | ast.Return) and n.value]


def sites(model):
    for path, module in model.named_modules():
        for method in METHODS:
            function = getattr(type(module), method, None)
            if inspect.isfunction(function) and str(function.__module__).startswith(LIBRARIES):
                yield from (Site(path, method, s.lineno) for s in _statements(_parsed(function)))


@contextmanager
def planted(model, site, edit):
    """Recompile the method with the edit on that line, under the library's own file name."""
    module = model.get_submodule(site.path)
    function = getattr(type(module), site.method)
    tree = _parsed(function)
    guard = "isinstance(h, _Tensor) and h.is_floating_point() and h.ndim > 1"
    change = ast.parse(f"lambda h: {EDITS[edit]} if {guard} else h", mode="eval").body
    for node in ast.walk(change):
        node.lineno = node.end_lineno = site.line
    statement = next(s for s in _statements(tree) if s.lineno == site.line)
    call = ast.Call(change, [statement.value], [], lineno=site.line, end_lineno=site.line)
    statement.value, call.col_offset, call.end_col_offset = call, 0, 0
    for node in ast.walk(change):
        node.col_offset = node.end_col_offset = 0
    names = function.__globals__ | {"_Tensor": torch.Tensor}
    exec(compile(tree, function.__code__.co_filename, "exec"), names)
    setattr(module, site.method, types.MethodType(names[site.method], module))
    try:
        yield
    finally:
        delattr(module, site.method)
