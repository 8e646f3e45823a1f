"""The contract: a group, and a law for each input and output."""

from __future__ import annotations

import inspect
import os
import tomllib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import tomli_w

from equipact.contracts.claims import read_claim_outputs, read_claims
from equipact.contracts.containers import path_text, replace_leaves
from equipact.contracts.context import Context
from equipact.contracts.leaves import (
    Laws,
    Leaf,
    Side,
    as_text,
    flatten,
    in_context,
    number_kind,
    pair,
    read_laws,
    sample_of,
)
from equipact.errors import ContractError, suggest
from equipact.groups import Element, Group, parse_group
from equipact.laws import Law, is_storable

FORMAT = 1
MAX_FILE_BYTES = 1_000_000
MIRROR = "mirror"

Distinction: TypeAlias = "str | Element | tuple[Any, Any]"
_KEYS: tuple[str, ...] = ("format", "group", "inputs", "outputs", "distinguishes", "preprocessing")
_KEYS += ("claims", "claim_outputs", "unordered")


@dataclass(frozen=True, init=False, repr=False)
class Contract:
    """The claim `f(g·x) = g·f(x)` for every g in `group`.

    `inputs` has the shape of an example (a dict is keyword arguments, a tuple is positional
    ones), and `outputs` that of the return value. `distinguishes` lists what must change the
    outputs: "mirror", elements, or pairs of examples. `preprocessing` states units and other
    conventions in words, for the contract card. `claims` adds a potential's physics:
    "conservative" (forces are minus the energy's gradient) and "periodic" (wrapping atoms or
    doubling the cell changes nothing). `claim_outputs` says which outputs they are about, as in
    `{"energy": "E"}`, where several have a fitting law and none has that name. `unordered` names
    output axes whose order means nothing: outputs that share one stay paired, and are compared
    after the best matching.

    >>> Contract("E(3) * S(atom)", {"pos": "point[atom]"}, ("scalar", "vector[atom]"))
    Contract('E(3) * S(atom)', inputs={'pos': 'point[atom]'}, outputs=('scalar', 'vector[atom]'))
    """

    group: Group
    inputs: Laws
    outputs: Laws
    distinguishes: tuple[Distinction, ...]
    preprocessing: str
    claims: tuple[str, ...]
    unordered: tuple[str, ...]
    claim_outputs: dict[str, str | int]

    def __init__(
        self,
        group: str | Group,
        inputs: Any,
        outputs: Any,
        *,
        distinguishes: Distinction | Sequence[Distinction] = (),
        preprocessing: str = "",
        claims: str | Sequence[str] = (),
        unordered: str | Sequence[str] = (),
        claim_outputs: Mapping[str, str | int] | None = None,
    ) -> None:
        object.__setattr__(self, "group", parse_group(group))
        object.__setattr__(self, "inputs", read_laws(inputs, "inputs"))
        object.__setattr__(self, "outputs", read_laws(outputs, "outputs"))
        object.__setattr__(self, "distinguishes", _read_distinctions(distinguishes, self.group))
        object.__setattr__(self, "preprocessing", str(preprocessing))
        object.__setattr__(self, "claims", read_claims(claims))
        named = read_claim_outputs(claim_outputs or {}, self.outputs)
        object.__setattr__(self, "claim_outputs", named)
        object.__setattr__(self, "unordered", _read_unordered(unordered, self.outputs))
        self._check_together()
        for place, law in self.laws().items():
            try:
                law.check_group(self.group)
            except ContractError as error:
                raise ContractError(f"{place}: {law} under {self.group}: {error}") from None

    def laws(self) -> dict[str, Law]:
        """Every law by its place, such as `inputs["pos"]`."""
        sides = (("inputs", self.inputs), ("outputs", self.outputs))
        return {path_text(s, path): law for s, laws in sides for path, law in flatten(laws).items()}

    def leaves(self, side: Side, values: Any, inputs: Sequence[Leaf] = ()) -> list[Leaf]:
        """The arrays in nested inputs or outputs, each with its law, after checking shapes.

        Outputs take the size of the image, and the masks, from the leaves of their `inputs`.
        """
        laws, unordered = getattr(self, side), self.unordered if side == "outputs" else ()
        named = (x for x in inputs if not x.law.is_inert and number_kind(x.value))
        given = frozenset(axis for x in named for axis, _ in x.law.sizes(x.shape))
        leaves = []
        for number, leaf in enumerate(pair(laws, values, side)):
            sample = sample_of(laws, values, leaf.path)
            context = Context(self.group, None, (), sample, number, unordered, given)
            leaves.append(replace(leaf, context=context))
            leaf.check(self.group)
        leaves = in_context(leaves, inputs)
        for leaf in leaves if side == "inputs" else ():
            leaf.refuse_misreading(self.group)
        return leaves

    def act_on_inputs(self, g: Element, inputs: Any) -> Any:
        """Return g·inputs, with the same nesting."""
        return self._act(g, "inputs", inputs)

    def act_on_outputs(self, g: Element, outputs: Any, inputs: Any = None) -> Any:
        """Return g·outputs, with the same nesting. Boxes, keypoints and tokens need `inputs`."""
        return self._act(g, "outputs", outputs, self.leaves("inputs", inputs))

    def bind(
        self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        """Arrange a call's arguments in the shape of `inputs`."""
        if not isinstance(self.inputs, dict):
            if kwargs:
                raise ContractError(f"The contract's inputs are positional; got {list(kwargs)}.")
            return args[0] if isinstance(self.inputs, Law) and len(args) == 1 else args
        try:
            parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
        except ValueError:  # compiled code has no signature
            parameters = {}.values()
        names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        if len(names) < len(args):
            names = list(self.inputs)
        if len(names) < len(args):
            raise ContractError(f"Got {len(args)} arguments for the inputs {names}.")
        return {**dict(zip(names, args, strict=False)), **kwargs}

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON or TOML."""
        for place, law in self.laws().items():
            if not is_storable(law):
                raise ContractError(f"{place}: a custom law is code, and cannot be stored.")
        if any(isinstance(item, tuple) for item in self.distinguishes):
            raise ContractError("distinguishes: pairs of examples are data, and cannot be stored.")
        optional = {
            "distinguishes": [
                item.to_dict() if isinstance(item, Element) else item for item in self.distinguishes
            ],
            "preprocessing": self.preprocessing,
            "claims": list(self.claims),
            "unordered": list(self.unordered),
            "claim_outputs": dict(self.claim_outputs),
        }
        return {
            "format": FORMAT,
            "group": str(self.group),
            "inputs": as_text(self.inputs),
            "outputs": as_text(self.outputs),
            **{key: value for key, value in optional.items() if value},
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Contract:
        fields = {key.casefold(): value for key, value in data.items()}
        if len(fields) < len(data):
            raise ContractError(f"A key is given twice, in other letter case: {list(data)}.")
        for key in fields.keys() - _KEYS:
            raise ContractError(f"Unknown key {key!r}. {suggest(key, _KEYS)}")
        if (version := fields.pop("format", FORMAT)) != FORMAT:
            raise ContractError(f"Contract format {version!r} is unknown. Upgrade Equipact.")
        for key in ("group", "inputs", "outputs"):
            if key not in fields:
                raise ContractError(f"The key {key!r} is missing. Put it above the first [table].")
        return cls(**fields)

    def to_toml(self) -> str:
        return tomli_w.dumps(self.to_dict())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the contract as TOML."""
        Path(path).write_text(self.to_toml(), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Contract:
        """Read a contract from a TOML file."""
        data = read_toml(Path(path))
        try:
            return cls.from_dict(data)
        except ContractError as error:
            raise ContractError(f"{path}: {error}") from None

    def __repr__(self) -> str:
        laws = f"inputs={as_text(self.inputs)!r}, outputs={as_text(self.outputs)!r}"
        more = f", distinguishes={list(self.distinguishes)!r}" if self.distinguishes else ""
        more += f", claims={self.claims!r}" if self.claims else ""
        more += f", claim_outputs={self.claim_outputs!r}" if self.claim_outputs else ""
        more += f", unordered={self.unordered!r}" if self.unordered else ""
        return f"Contract({str(self.group)!r}, {laws}{more})"

    def _check_together(self) -> None:
        """Refuse laws that have no meaning beside the rest of the contract."""
        has_image = any(law.traits.pixels for law in flatten(self.inputs).values())
        for place, law in self.laws().items():
            kinds = [field.traits for field in law.primitives]
            if law.traits.mask and not set(law.axes) - {"_"}:
                problem = "must name the axis that is padded, as in mask[_, atom]"
            elif any(kind.on_canvas for kind in kinds) and not has_image:
                problem = "is measured in the input image, but no input is an `image`"
            elif any(kind.manifold for kind in kinds) and MIRROR in self.distinguishes:
                problem = 'has no mirror image. Leave out distinguishes="mirror"'
            elif law.traits.index_into in self.unordered:
                problem = "points into an unordered axis. Return the items that it picks"
            else:
                continue
            raise ContractError(f"{place}: {law} {problem}.")

    def _act(self, g: Element, side: Side, values: Any, inputs: Sequence[Leaf] = ()) -> Any:
        g = replace(g, group=self.group)
        leaves = self.leaves(side, values, inputs)
        return replace_leaves(values, {leaf.path: leaf.moved(g) for leaf in leaves})


def read_toml(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise ContractError(f"There is no contract file {file}. Check the path.")
    if file.stat().st_size > MAX_FILE_BYTES:
        raise ContractError(f"{file}: a contract file is limited to {MAX_FILE_BYTES:,} bytes.")
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise ContractError(
            f"{file} is not valid TOML in UTF-8: {error}.\n"
            'Use plain spaces and straight quotes, as in group = "E(3)".'
        ) from None


def _read_distinctions(items: Any, group: Group) -> tuple[Distinction, ...]:
    found: list[Distinction] = []
    for item in items if isinstance(items, list | tuple) else [items]:
        if isinstance(item, str) and item.casefold() == MIRROR:
            found.append(MIRROR)
        elif isinstance(item, Element):
            found.append(item)
        elif isinstance(item, Mapping):
            found.append(Element.from_dict(item, group))
        elif isinstance(item, list | tuple) and len(item) == 2:
            found.append(tuple(item))
        else:
            raise ContractError(
                'distinguishes takes "mirror", elements, or a list of pairs of examples such as '
                f"[(left, right)]; got {str(item)[:60]!r}."
            )
    return tuple(found)


def _read_unordered(names: Any, outputs: Laws) -> tuple[str, ...]:
    axes = tuple(dict.fromkeys(map(str, names if isinstance(names, list | tuple) else [names])))
    given = (law.axis_names(len(law.axes) + 1) for law in flatten(outputs).values())
    named = {name for names in given for name in names} - {"", "_", "xyz"}
    for axis in set(axes) - named:
        remedy = suggest(axis, named) if named else f"Name it, as in box[{axis}]."
        raise ContractError(f"unordered: no output has an axis {axis!r}. {remedy}")
    return axes
