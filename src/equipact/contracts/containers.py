"""Taking nested values apart and putting them back, other libraries' containers included.

Foreign types are recognised by name, so their libraries are never imported here.
"""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor
from torch.distributions import Distribution

from equipact.errors import ContractError
from equipact.laws.arrays import is_jax

Path: TypeAlias = tuple[Any, ...]


def is_from(value: object, package: str, name: str) -> bool:
    """Whether the value is an instance of `package`'s class of that name."""
    return any(
        kind.__name__ == name and kind.__module__.partition(".")[0] == package
        for kind in type(value).__mro__
    )


def is_atoms(value: object) -> bool:
    return is_from(value, "ase", "Atoms")


def is_graph(value: object) -> bool:
    return is_from(value, "torch_geometric", "BaseData")


def is_field(value: object) -> bool:
    """e2cnn's and escnn's wrapper around a tensor."""
    return any(is_from(value, package, "GeometricTensor") for package in ("e2cnn", "escnn"))


def is_irreps_array(value: object) -> bool:
    return is_from(value, "e3nn_jax", "IrrepsArray")


def is_array(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray) or is_jax(value)


def is_ragged(value: object) -> bool:
    """Whether this is a list of rows that differ in length, and so no array."""
    if not isinstance(value, list | tuple) or not value or not isinstance(value[0], list | tuple):
        return False
    try:
        np.shape(value)
    except ValueError:
        return True
    return False


def children(value: Any) -> dict[Any, Any] | None:
    """The parts of a container by key or place; None for a leaf."""
    if is_array(value):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if is_atoms(value):
        return {**value.arrays, **({"cell": value.cell.array} if value.cell.rank else {})}
    if is_graph(value):
        return dict(value.to_dict())
    if is_field(value):
        return {"tensor": value.tensor}
    if is_irreps_array(value):
        return {"array": value.array}
    if isinstance(value, SimpleNamespace):
        return dict(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # What `__post_init__` derives has to move with the fields, so it needs a law too.
        names = [*(field.name for field in dataclasses.fields(value)), *_attributes(value)]
        return {name: getattr(value, name) for name in names if not _is_cache(value, name)}
    return None


def attributes(value: Any, declared: Iterable[Any] = ()) -> dict[Any, Any] | None:
    """The parts of any other object, such as a distribution, for a contract that looks inside it.

    They are its public attributes that hold arrays or distributions, and whatever is `declared`,
    properties included. None if there are none.
    """
    if is_array(value) or isinstance(value, np.generic) or inspect.isclass(value):
        return None
    names = (*_attributes(value), *getattr(value, "__slots__", ()))
    own = {name: getattr(value, name, None) for name in names if not name.startswith("_")}
    parts = {n: part for n, part in own.items() if is_array(part) or isinstance(part, Distribution)}
    asked = (name for name in declared if isinstance(name, str) and hasattr(value, name))
    return parts | {name: getattr(value, name) for name in asked} or None


def leaves_by_path(value: Any, path: Path = ()) -> dict[Path, Any]:
    if (parts := children(value)) is None:
        return {path: value}
    return {
        p: x for key, part in parts.items() for p, x in leaves_by_path(part, (*path, key)).items()
    }


def part_at(value: Any, path: Path) -> Any:
    for key in path:
        value = getattr(value, key) if (parts := children(value)) is None else parts[key]
    return value


def _attributes(value: Any) -> list[str]:
    return list(getattr(value, "__dict__", ()))


def _is_cache(value: Any, name: str) -> bool:
    return isinstance(getattr(type(value), name, None), cached_property)


def rebuild(value: Any, parts: dict[Any, Any]) -> Any:
    """A container like `value` that holds `parts`."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*parts.values())
    if isinstance(value, tuple | list):
        return type(value)(list(parts.values()))
    if is_atoms(value):
        return _rebuild_atoms(value, parts)
    if is_field(value):
        return type(value)(parts["tensor"], value.type)
    if is_irreps_array(value):
        parts = {**parts, "_chunks": None, "_zero_flags": None}
    if isinstance(value, Distribution) and any(map(is_array, parts.values())):
        return _rebuild_distribution(value, parts)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return parts
    twin = copy.copy(value)
    for name in _attributes(twin):
        if _is_cache(twin, name):
            del vars(twin)[name]
    for key, part in parts.items():
        if is_from(value, "torch_geometric", "HeteroData") and isinstance(part, dict):
            (twin._global_store if key == "_global_store" else twin[key]).update(part)
        elif isinstance(value, Mapping) or is_graph(value):
            twin[key] = part
        elif getattr(getattr(type(value), key, None), "fset", True) is None:
            raise _cannot_set(value, key)
        else:
            object.__setattr__(twin, key, part)
    return twin


def _rebuild_distribution(distribution: Distribution, parts: dict[str, Any]) -> Distribution:
    """Through its constructor, since it keeps factors and caches of its parameters."""
    parameters = inspect.signature(type(distribution)).parameters
    for name in parts.keys() - parameters.keys():
        raise _cannot_set(distribution, name)
    # The parameters that default to None are alternatives, such as `probs` and `logits`.
    needed = (name for name, parameter in parameters.items() if parameter.default is not None)
    kept = {name: getattr(distribution, name) for name in needed}
    if not parts.keys() - kept.keys():
        given = (n for n in vars(distribution) if n in parameters and n not in kept)
        kept |= {name: getattr(distribution, name) for name in list(given)[:1]}
    return type(distribution)(**kept | parts)


def _cannot_set(value: Any, name: str) -> ContractError:
    return ContractError(
        f"{type(value).__name__}.{name} is derived, so it cannot be moved or averaged. "
        "Declare the attributes that it is computed from."
    )


def _rebuild_atoms(atoms: Any, parts: dict[str, Any]) -> Any:
    twin = atoms.copy()
    twin.set_constraint()  # constraints name atoms and directions, and are no part of the model
    twin.arrays = {key: part for key, part in parts.items() if key != "cell"}
    twin.cell = parts.get("cell", atoms.cell)
    twin.calc = atoms.calc
    return twin


def replace_leaves(value: Any, leaves: Mapping[Path, Any], path: Path = ()) -> Any:
    """A copy of the nesting, with the leaves at the given paths replaced."""
    if path in leaves:
        return leaves[path]
    if (parts := children(value)) is None:
        inner = (other[len(path)] for other in leaves if other[: len(path)] == path)
        if not (parts := {name: getattr(value, name) for name in inner}):
            return value
    return rebuild(value, {k: replace_leaves(v, leaves, (*path, k)) for k, v in parts.items()})


def call_with(function: Callable[..., Any], arguments: Any) -> Any:
    """A dict is passed as keyword arguments, a tuple as positional ones, and all else as one."""
    if isinstance(arguments, dict):
        return function(**arguments)
    return function(*arguments) if isinstance(arguments, tuple) else function(arguments)


def path_text(root: str, path: Path) -> str:
    """A place as the user would index it: `inputs["pos"]`."""
    return root + "".join(f'["{key}"]' if isinstance(key, str) else f"[{key}]" for key in path)
