"""Finding the weights of a JAX model, and making a copy of the model with other ones.

JAX has no one place for weights. They are an equinox module's arrays, an nnx module's `Param`s,
and arrays under a name with "params" in it. The model may hold them in a closure, a global, a
partial or an attribute. Nothing of the user's is edited, so nothing needs restoring.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from equipact.contracts.containers import children, is_from, rebuild
from equipact.laws.arrays import dtype_kind, is_jax

_MAX_DEPTH = 16  # of containers and functions, from the model to an array
_MAX_PARTS = 10_000  # a longer container holds data


def is_jax_module(value: Any) -> bool:
    return is_from(value, "flax", "Module") or is_from(value, "equinox", "Module")


def names_weights(name: Any) -> bool:
    return "params" in str(name)


@dataclass
class Substitution:
    """Calling it gives a model whose floating-point arrays are `change(name, array, trainable)`.

    nnx and equinox modules in it are put in training mode or out of it, unless that is None.
    """

    change: Callable[[str, Any, bool], Any]
    training: bool | None = None

    def __post_init__(self) -> None:
        self._done: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any, path: tuple[Any, ...] = (), depth: int = 0) -> Any:
        if is_jax(value):
            return self._array(path, value, any(map(names_weights, path)))
        if depth > _MAX_DEPTH:
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value  # for a function that refers to itself
            self._done[id(value)] = value, self._rebuilt(value, path, depth + 1)
        return self._done[id(value)][1]

    def _array(self, path: tuple[Any, ...], array: Any, trainable: bool) -> Any:
        if not is_jax(array) or dtype_kind(array) not in "fc" or not array.size:
            return array
        return self.change(".".join(map(str, path)), array, trainable)

    def _rebuilt(self, value: Any, path: tuple[Any, ...], depth: int) -> Any:
        def each(parts: dict[Any, Any]) -> dict[Any, Any] | None:
            """The parts with their weights replaced; None if there are none."""
            new = {key: self(part, (*path, key), depth) for key, part in parts.items()}
            return new if any(new[key] is not parts[key] for key in parts) else None

        if isinstance(value, MethodType):
            owner = self(value.__self__, path, depth)
            return value if owner is value.__self__ else getattr(owner, value.__name__)
        if is_from(value, "jaxlib", "PjitFunction") or is_from(value, "equinox", "_JitWrapper"):
            # Run without `jit`, whose static arguments are unknown, and whose cache holds weights.
            inner = self(wrapped := value.__wrapped__, path, depth)
            return value if inner is wrapped else inner
        if is_jax_module(value):
            return self._module(value, path, depth)
        if isinstance(value, partial):
            parts = self((value.func, value.args, value.keywords), path, depth)
            same = parts[0] is value.func and parts[1] is value.args and parts[2] is value.keywords
            return value if same else partial(parts[0], *parts[1], **parts[2])
        if isinstance(value, FunctionType):
            new = each(_free_variables(value))
            return value if new is None else _with_variables(value, new)
        if (parts := children(value)) is not None:
            new = each(parts) if len(parts) <= _MAX_PARTS else None
            return value if new is None else rebuild(value, new)
        if inspect.isclass(value) or inspect.ismodule(value) or not (callable(value) or not path):
            return value
        if (new := each(dict(getattr(value, "__dict__", {})))) is None:
            return value
        twin = copy.copy(value)
        vars(twin).update(new)
        return twin

    def _module(self, module: Any, path: tuple[Any, ...], depth: int) -> Any:
        import jax

        def arrays(tree: Any, trainable: bool) -> Any:
            def one(keys: Any, array: Any) -> Any:
                name = jax.tree_util.keystr(keys, simple=True, separator=".")
                return self._array((*path, name.removesuffix(".value")), array, trainable)

            return jax.tree.map_with_path(one, tree)

        if is_from(module, "equinox", "Module"):
            import equinox

            module = arrays(module, True)
            if self.training is None:
                return module
            return equinox.nn.inference_mode(module, not self.training)
        if hasattr(module, "unbind"):  # linen, whose weights lie outside it unless it is bound
            if module.scope is None:
                return module
            unbound, variables = module.unbind()
            return unbound.bind(self(variables, path, depth))
        from flax import nnx

        graph, parameters, state = nnx.split(module, nnx.Param, ...)
        module = nnx.merge(graph, arrays(parameters, True), arrays(state, False))
        if self.training is not None:
            (module.train if self.training else module.eval)()
        return module


def _free_variables(function: FunctionType) -> dict[str, Any]:
    """What a function reads from its closure, and from the user's own globals."""
    code = function.__code__
    found: dict[str, Any] = {}
    if "-packages" not in code.co_filename:
        scope = function.__globals__
        found |= {name: scope[name] for name in _names(code) if name in scope}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if cell != CellType():  # an empty one
            found[name] = cell.cell_contents
    return found


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _with_variables(function: FunctionType, values: dict[str, Any]) -> FunctionType:
    code = function.__code__
    cells = tuple(
        CellType(values[name]) if name in values else cell
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
    )
    scope = function.__globals__ | {k: v for k, v in values.items() if k not in code.co_freevars}
    twin = FunctionType(code, scope, function.__name__, function.__defaults__, cells)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
