"""Pairing each array in a nested value with its law."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Literal, TypeAlias

import numpy as np
from torch import Tensor

from equipact.contracts.containers import (
    Path,
    children,
    is_atoms,
    is_from,
    is_graph,
    is_ragged,
    path_text,
)
from equipact.errors import ContractError, suggest
from equipact.groups import Element, Group
from equipact.laws import Law, batch, fixed, ignore, index, parse_law, scalar
from equipact.laws.base import COMPONENTS, Shape

MAX_NESTING = 32

Laws: TypeAlias = "Law | tuple[Laws, ...] | dict[str, Laws]"
Side: TypeAlias = Literal["inputs", "outputs"]


@dataclass(frozen=True)
class Leaf:
    """One value of a call, with its place and law. An undeclared one is not `declared`."""

    side: Side
    path: Path
    law: Law
    value: Any
    declared: bool = True

    @property
    def name(self) -> str:
        return path_text(self.side, self.path)

    @property
    def shape(self) -> Shape:
        return tuple(self.value.shape if isinstance(self.value, Tensor) else np.shape(self.value))

    def moved(self, g: Element) -> Any:
        if self.law.is_inert:
            return self.value
        try:
            return self.law.act(g, self.value)
        except ContractError as error:
            raise ContractError(f"{self.name}: {self.law}: {error}") from None

    def check(self, group: Group) -> None:
        if self.law.is_inert or self.law.traits.opaque:
            return
        # Words in an array can be reordered, so they may be scalars.
        if number_kind(self.value) is None and not (
            self.law.traits.invariant and np.asarray(self.value).ndim
        ):
            raise ContractError(
                f"{self.name}: {self.law} needs an array, got {type(self.value).__name__}.\n"
                "Make it a tensor or a numpy array, declare it `fixed` or `ignore`, "
                "or give its action with eq.custom."
            )
        try:
            self.law.check(group, self.shape)
        except ContractError as error:
            raise ContractError(f"{self.name}: {self.law} under {group} {error}") from None

    def refuse_misreading(self, group: Group) -> None:
        """Refuse an input that its law would accept, and take for something else."""
        try:
            self.law.check_input(group, self.value)
        except ContractError as error:
            raise ContractError(f"{self.name} {error}") from None


def number_kind(value: Any) -> Literal["float", "whole"] | None:
    """Whether a leaf holds floating-point or whole numbers; None if it holds no numbers."""
    if isinstance(value, Tensor):
        return "float" if value.is_floating_point() or value.is_complex() else "whole"
    numeric = isinstance(value, int | float | complex | list | tuple) or hasattr(value, "__array__")
    kind = np.asarray(value).dtype.kind if numeric and not is_ragged(value) else "O"
    return "float" if kind in "fc" else "whole" if kind in "biu" else None


def read_laws(laws: Any, side: Side, path: Path = ()) -> Laws:
    """Parse every text in a nest of laws. Lists become tuples."""
    if len(path) > MAX_NESTING:
        raise ContractError(f"{side} nests deeper than {MAX_NESTING} levels, the limit.")
    if isinstance(laws, Mapping):
        return {key: read_laws(law, side, (*path, key)) for key, law in laws.items()}
    if isinstance(laws, tuple | list):
        return tuple(read_laws(law, side, (*path, i)) for i, law in enumerate(laws))
    try:
        return parse_law(laws)
    except ContractError as error:
        raise ContractError(f"{path_text(side, path)}: {error}") from None


def flatten(laws: Laws, path: Path = ()) -> dict[Path, Law]:
    if isinstance(laws, Law):
        return {path: laws}
    parts = laws.items() if isinstance(laws, dict) else enumerate(laws)
    return {p: law for key, part in parts for p, law in flatten(part, (*path, key)).items()}


def as_text(laws: Laws) -> Any:
    """The same nest with text for laws."""
    if isinstance(laws, dict):
        return {key: as_text(law) for key, law in laws.items()}
    return tuple(map(as_text, laws)) if isinstance(laws, tuple) else str(laws)


def pair(laws: Laws | None, value: Any, side: Side, path: Path = ()) -> Iterator[Leaf]:
    """Yield the leaves of a value. One law covers every array in a container."""
    if len(path) > MAX_NESTING:
        raise ContractError(f"{side} nests deeper than {MAX_NESTING} levels, the limit.")
    if value is None:
        return
    if is_from(value, "ase", "Cell"):
        value = value.array
    whole = isinstance(laws, Law) and (laws.traits.opaque or _is_one_array(value))
    parts = None if whole else children(value)
    if parts is None:
        yield _leaf(laws, value, side, path)
    elif laws is None or isinstance(laws, Law):
        for key, part in parts.items():
            yield from pair(laws, part, side, (*path, key))
    else:
        by_key = _match_keys(laws, value, parts, side, path)
        for key, part in parts.items():
            yield from pair(by_key.get(key), part, side, (*path, key))


def _is_one_array(value: Any) -> bool:
    return _is_plain_list(value) and not is_ragged(value)


def _is_plain_list(value: Any) -> bool:
    """A list of numbers or words, or of such lists."""
    return isinstance(value, list) and all(
        isinstance(item, int | float | str) or _is_plain_list(item) for item in value[:1]
    )


def _leaf(laws: Laws | None, value: Any, side: Side, path: Path) -> Leaf:
    if isinstance(laws, Law):
        return Leaf(side, path, laws, value)
    place = path_text(side, path)
    if laws is not None:
        raise ContractError(
            f"{place}: the contract has {len(laws)} laws here, but the value is one "
            f"{type(value).__name__}. Give the laws the same nesting as the value."
        )
    fallback = fixed if side == "inputs" else ignore
    if number_kind(value) == "float":
        raise ContractError(
            f"{place} holds floating-point numbers but has no law.\n"
            f"Declare how it transforms (point, vector, scalar, ...), or declare it `{fallback}`."
        )
    return Leaf(side, path, fallback, value, declared=False)


def _match_keys(
    laws: tuple[Laws, ...] | dict[str, Laws],
    value: Any,
    parts: dict[Any, Any],
    side: Side,
    path: Path,
) -> dict[Any, Laws]:
    place = path_text(side, path)
    by_key: dict[Any, Laws] = dict(enumerate(laws)) if isinstance(laws, tuple) else dict(laws)
    if isinstance(laws, dict) and hasattr(value, "_fields"):
        places = {name: i for i, name in enumerate(value._fields)}
        by_key = {places.get(name, name): law for name, law in laws.items()}
    elif isinstance(laws, tuple) != isinstance(value, tuple | list):
        wanted = "a dict by name" if isinstance(laws, tuple) else "a tuple by position"
        raise ContractError(f"{place} is a {type(value).__name__}, so its laws must be {wanted}.")
    by_key = {**implied_laws(value, by_key), **by_key}
    spare = [
        str(key)
        for key, part in parts.items()
        if key not in by_key and isinstance(part, Tensor | np.ndarray) and part.ndim
    ]
    for key in (key for key in by_key if key not in parts):
        if side == "inputs" and not spare:
            continue
        remedy = (
            suggest(key, spare or map(str, parts))
            if isinstance(key, str)
            else f"There are {len(parts)} values and {len(laws)} laws."
        )
        # An absent input is an optional argument, unless an undeclared array suggests a slip.
        roomy = is_atoms(value) or is_graph(value)
        slip = not roomy or get_close_matches(str(key), spare, cutoff=0.8)
        if side == "outputs" or slip:
            raise ContractError(f"{path_text(place, (key,))} has a law but no value. {remedy}")
    return by_key


def implied_laws(value: Any, declared: dict[Any, Laws]) -> dict[Any, Laws]:
    """Laws for the whole-number fields whose meaning ASE and PyG fix."""
    axis = _first_axis(declared, ("positions", "pos", "x", "z"))
    if axis is None:
        return {}
    if is_atoms(value):
        whole = (key for key, array in value.arrays.items() if number_kind(array) != "float")
        return dict.fromkeys(whole, scalar[axis])
    if is_graph(value):
        edge = _first_axis(declared, ("edge_attr", "edge_weight", "edge_type"))
        known: dict[Any, Laws] = {
            "edge_index": index(axis, edge),
            "batch": batch(axis),
            "ptr": fixed,
        }
        known |= dict.fromkeys(("z", "train_mask", "val_mask", "test_mask"), scalar[axis])
        return {key: law for key, law in known.items() if key in value}
    return {}


def _first_axis(declared: dict[Any, Laws], keys: tuple[str, ...]) -> str | None:
    laws = (declared.get(key) for key in keys)
    axis = next((law.axes[0] for law in laws if isinstance(law, Law) and law.axes), "_")
    return None if axis in ("_", COMPONENTS) else axis
