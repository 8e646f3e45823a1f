"""Pairing each array in a nested value with its law."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from equipact.contracts.containers import (
    Path,
    attributes,
    children,
    is_array,
    is_atoms,
    is_from,
    is_graph,
    is_ragged,
    path_text,
)
from equipact.contracts.context import Context
from equipact.errors import ContractError, suggest
from equipact.groups import Element, Group
from equipact.laws import Law, batch, fixed, ignore, image, index, parse_law, scalar
from equipact.laws.arrays import dtype_kind, map_tensor, to_tensor
from equipact.laws.base import COMPONENTS, Shape

MAX_NESTING = 32
NO_CONTEXT = Context()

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
    context: Context = field(default=NO_CONTEXT, compare=False)

    @property
    def name(self) -> str:
        return path_text(self.side, self.path)

    @property
    def shape(self) -> Shape:
        return tuple(self.value.shape if isinstance(self.value, Tensor) else np.shape(self.value))

    @property
    def real(self) -> Tensor | None:
        """Which entries are no padding, shaped to broadcast; None if no mask applies."""
        try:
            return self.context.real(self.law, self.shape) if self.context.masks else None
        except ContractError as error:
            raise ContractError(f"{self.name}: {error}") from None

    def blanked(self) -> Any:
        """The value with a constant for its padding. Indices stay, as they may mark it too."""
        if (real := self.real) is None or self.law.traits.structural or not number_kind(self.value):
            return self.value
        blank = partial(self.law.blank, group=self.context.group)
        return map_tensor(lambda x: torch.where(real.to(x.device), x, blank(x)), self.value)

    def after(self, g: Element) -> Leaf:
        """The leaf of the call that g has moved."""
        return replace(self, value=self.moved(g), context=self.context.after(g, self.law))

    def moved(self, g: Element) -> Any:
        if self.law.is_inert:
            return self.value
        try:
            value = self.value
            if g.rewrite and self.side == "inputs" and number_kind(value):
                value = map_tensor(partial(self.context.rewritten, g.rewrite, self.law), value)
            g = self.context.element(g, self.law)
            moved = self.law.act(g, value)
        except ContractError as error:
            raise ContractError(f"{self.name}: {self.law}: {error}") from None
        if g.canvas and moved is not value and hasattr(moved, "canvas_size"):  # torchvision's
            moved.canvas_size = g.canvas[::-1]
        return moved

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
        value = self.blanked()
        try:
            self.law.check_input(group, value)
        except ContractError as error:
            raise ContractError(f"{self.name} {error}") from None


def in_context(leaves: Sequence[Leaf], inputs: Sequence[Leaf] = ()) -> list[Leaf]:
    """The leaves with the canvas and the masks that they and `inputs` now hold."""
    canvases: dict[tuple[int, ...], Shape | None] = {}
    masks = []
    for leaf in (*inputs, *leaves):
        traits, context = leaf.law.traits, leaf.context
        if traits.pixels and leaf.side == "inputs" and context.group is not None:
            canvases.setdefault(context.sample, leaf.law.canvas(leaf.shape, context.group.dim or 2))
        elif traits.mask:
            real = to_tensor(leaf.value).cpu().eq(bool(traits.marks_real))
            masks.append((context.sample, (leaf.law.axis_names(real.ndim), real)))
    if not (canvases or masks):
        return list(leaves)

    def updated(context: Context) -> Context:
        canvas = canvases.get(context.sample, next(iter(canvases.values()), None))
        own = tuple(mask for sample, mask in masks if sample in ((), context.sample))
        return replace(context, canvas=canvas, masks=own)

    return [replace(leaf, context=updated(leaf.context)) for leaf in leaves]


def sample_of(laws: Laws | None, value: Any, path: Path) -> tuple[int, ...]:
    """The places along a path that count samples, as those in a detector's list of dicts do."""
    if len(path) < 1 or (len(path) == 1 and not isinstance(value, list)):
        return ()
    key, part = path[0], (children(value) or {}).get(path[0])
    is_shared = not isinstance(laws, tuple) or isinstance(part, Mapping)
    if isinstance(laws, tuple):
        laws = dict(enumerate(laws)).get(key)
    elif isinstance(laws, dict) and not _is_list_of_dicts(value):
        laws = laws.get(key)
    counts = is_shared and (isinstance(value, list) or _is_list_of_dicts(value))
    return (*[key] * counts, *sample_of(laws, part, path[1:]))


def _is_list_of_dicts(value: Any) -> bool:
    is_plain = type(value) in (list, tuple) and len(value) > 0
    return is_plain and all(isinstance(item, Mapping) for item in value)


def number_kind(value: Any) -> Literal["float", "whole"] | None:
    """Whether a leaf holds floating-point or whole numbers; None if it holds no numbers."""
    numeric = isinstance(value, int | float | complex | list | tuple) or hasattr(value, "__array__")
    kind = dtype_kind(value) if numeric and not is_ragged(value) else "O"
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
    """Yield the leaves of a value. One law covers every array in a container, and a dict of laws
    every dict in a list.
    """
    if len(path) > MAX_NESTING:
        raise ContractError(f"{side} nests deeper than {MAX_NESTING} levels, the limit.")
    if value is None:
        return
    if is_from(value, "ase", "Cell"):
        value = value.array
    whole = isinstance(laws, Law) and (laws.traits.opaque or _is_one_array(value))
    parts = None if whole else children(value)
    if parts is None and not whole and _looks_inside(laws, value):
        parts = attributes(value, laws if isinstance(laws, dict) else ())
        if parts and isinstance(laws, dict) and side == "outputs":
            laws = dict.fromkeys(parts, ignore) | laws  # the others are usually derived from them
    if parts is None:
        yield _leaf(laws, value, side, path)
    elif laws is None or isinstance(laws, Law) or (type(laws) is dict and _is_list_of_dicts(value)):
        for key, part in parts.items():
            yield from pair(laws, part, side, (*path, key))
    else:
        by_key = _match_keys(laws, value, parts, side, path)
        for key, part in parts.items():
            yield from pair(by_key.get(key), part, side, (*path, key))


def _looks_inside(laws: Laws | None, value: Any) -> bool:
    """Whether these laws can only be meant for the attributes of an object."""
    # With a shape it is one array of a foreign kind, such as a sparse matrix.
    moves = isinstance(laws, Law) and not laws.is_inert and not hasattr(value, "shape")
    return (moves or isinstance(laws, dict)) and number_kind(value) is None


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
        if key not in by_key and is_array(part) and part.ndim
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
    """Laws for per-atom energies, and the fields whose meaning ASE, PyG and torchvision fix."""
    if isinstance(value, Mapping) and "energies" in value and "energy" in declared:
        atoms = _first_axis(declared, ("forces",))
        return {"energies": scalar[atoms] if atoms else ignore}
    boxes = declared.get("boxes")
    if isinstance(boxes, Law) and boxes.traits.on_canvas and isinstance(value, Mapping):
        beside = {"labels": scalar, "scores": scalar, "masks": image}
        return {key: law.with_axes(boxes.axes) for key, law in beside.items() if key in value}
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
