"""Running a JAX model one equation of its jaxpr at a time.

Each equation is shown to a handler as an operation on tensors, as torch's dispatcher would show
it, so the experiments and the trace that serve torch models serve these too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from torch import Tensor

from equipact.auditor.runner.dispatch import Handler, Operation, Watch, standing_in_for_torch
from equipact.auditor.runner.origin import Origin, running_from
from equipact.contracts.containers import Path, call_with, leaves_by_path, replace_leaves
from equipact.laws.arrays import dtype_kind, is_jax, to_jax, to_tensor

_JAX = jax.__file__.removesuffix("__init__.py")
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint")
_VIEWS = ("slice", "squeeze", "reshape", "transpose", "broadcast_in_dim", "split", "unstack")


def run_watched(model: Callable[..., Any], arguments: Any, watch: Watch) -> Any:
    """Call the model under a watch, which sees tensors in the arguments and in the result."""
    program = _Program(model, arguments)
    tensors = {path: to_tensor(array) for path, array in _arrays(arguments).items()}

    def call() -> Any:
        with standing_in_for_torch() as handler:
            return program.run(handler, list(tensors.values()))

    return watch(call, tensors)


class _Program:
    """A model's jaxpr for one set of arguments."""

    def __init__(self, model: Callable[..., Any], arguments: Any) -> None:
        arrays = _arrays(arguments)

        def flat(*values: Any) -> list[Any]:
            given = replace_leaves(arguments, dict(zip(arrays, values, strict=True)))
            self._result = call_with(model, given)
            self._returned = _arrays(self._result)
            return list(self._returned.values())

        self._jaxpr = jax.make_jaxpr(flat)(*arrays.values())
        self._alive: list[Any] = []  # a trace knows a tensor by its address

    def run(self, handler: Handler, arguments: Sequence[Tensor]) -> Any:
        values = self._evaluate(handler, self._jaxpr, arguments, Origin())
        return replace_leaves(self._result, dict(zip(self._returned, values, strict=True)))

    def _evaluate(
        self, handler: Handler, closed: Any, arguments: Sequence[Any], outer: Origin
    ) -> list[Any]:
        jaxpr = getattr(closed, "jaxpr", closed)

        def constant(value: Any) -> Any:
            made = _operation("constant", lambda: _wrapped(value))
            self._alive.append(result := handler(made, (), {}))
            return result

        def read(atom: Any) -> Any:
            if not isinstance(atom, Literal):
                return values[atom]
            return constant(np.asarray(atom.val, atom.aval.dtype))

        constants = map(constant, getattr(closed, "consts", ()))
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))
        for equation in jaxpr.eqns:
            operands, origin = list(map(read, equation.invars)), _origin(equation, outer)
            body = _body(equation)
            info = body and getattr(body, "jaxpr", body).debug_info
            # JAX's own functions, such as relu, count as one operation.
            if body and not (info.func_filename or _JAX).startswith(_JAX):
                results = self._evaluate(handler, body, operands, origin)
            else:
                name = info.func_name.lstrip("_") if body else equation.primitive.name
                with running_from(origin):
                    results = handler(_operation(name, _runner(equation)), tuple(operands), {})
            self._alive.append(results)
            values |= dict(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))


def _operation(name: str, run: Callable[..., Any]) -> Operation:
    return Operation(name, is_view=name in _VIEWS, writes=False, argument_names=(), run=run)


def _runner(equation: Any) -> Callable[..., list[Any]]:
    def run(*operands: Any) -> list[Any]:
        arrays = (
            to_jax(value, dtype=atom.aval.dtype) if isinstance(value, Tensor) else value
            for value, atom in zip(operands, equation.invars, strict=True)
        )
        primitive = equation.primitive
        bound = primitive.get_bind_params(equation.params)
        functions, parameters = bound if isinstance(bound, tuple) else ((), bound)  # before 0.10
        results = primitive.bind(*functions, *arrays, **parameters)
        return list(map(_wrapped, results if primitive.multiple_results else [results]))

    return run


def _body(equation: Any) -> Any:
    """The jaxpr that an equation merely calls, if it does."""
    if equation.primitive.name not in _CALLS:
        return None
    return equation.params.get("jaxpr") or equation.params.get("call_jaxpr")


def _origin(equation: Any, outer: Origin) -> Origin:
    source = equation.source_info
    frames = source.traceback.frames if source.traceback else ()
    lines = []
    for frame in frames:
        if frame.file_name == __file__:
            break
        if not frame.file_name.startswith(_JAX):
            lines.append((frame.file_name, frame.line_num))
    scopes = [scope.name for scope in source.name_stack.stack if type(scope).__name__ == "Scope"]
    return Origin((*outer.scopes, *scopes), (*lines, *outer.lines))


def _arrays(nest: Any) -> dict[Path, Any]:
    return {path: leaf for path, leaf in leaves_by_path(nest).items() if _holds_numbers(leaf)}


def _holds_numbers(value: Any) -> bool:
    return (is_jax(value) or isinstance(value, np.ndarray)) and dtype_kind(value) in "biufc"


def _wrapped(value: Any) -> Any:
    """Random keys and tokens have no tensor, and pass as they are."""
    return to_tensor(value) if hasattr(value, "dtype") and dtype_kind(value) in "biufc" else value
