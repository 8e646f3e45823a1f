"""Is the code right and the declaration wrong? Try single changes to the contract."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from equipact.auditor.candidates import (
    axis_namings,
    component_laws,
    fits,
    other_degrees,
    other_layouts,
    with_axes,
)
from equipact.auditor.inputs import Inputs
from equipact.auditor.outputs import Outputs
from equipact.auditor.survey import Survey
from equipact.auditor.values import is_real
from equipact.contracts import Contract
from equipact.contracts.leaves import Laws, Leaf, number_kind
from equipact.errors import EquipactError
from equipact.groups import Element
from equipact.laws import (
    Image,
    Law,
    Rep,
    Sum,
    Wigner,
    cell,
    fixed,
    ignore,
    index,
    point,
    pseudovector,
    scalar,
    vector,
)
from equipact.laws.cartesian import Scalar, Vector
from equipact.laws.structure import Custom, Index


@dataclass(frozen=True)
class Change:
    leaf: Leaf
    law: Law

    def apply(self, contract: Contract) -> Contract:
        sides = {"inputs": contract.inputs, "outputs": contract.outputs}
        sides[self.leaf.side] = _replaced(sides[self.leaf.side], self.leaf.path, self.law)
        return Contract(contract.group, sides["inputs"], sides["outputs"])


def promising_changes(survey: Survey, g: Element, output: str, error: float) -> Iterator[Change]:
    """The changes that remove the witness's error. The caller must test them on other elements."""
    found = survey.call(survey.inputs.moved(g), "the witness")

    def removes_error(base: Outputs, after: Outputs) -> bool:
        return survey.gaps(survey.expected(g, base), after)[output].norm < 0.01 * error

    reading = survey.base[output]
    for law in _for_output(survey, g, output):
        try:
            if law != reading.law and removes_error({output: reading.declared(law)}, found):
                yield Change(reading.leaf, law)
        except EquipactError:
            continue
    for leaf in survey.inputs.leaves:
        for law in _for_input(survey.inputs, leaf, g):
            leaves = [replace(leaf, law=law) if x is leaf else x for x in survey.inputs.leaves]
            try:
                moved = replace(survey.inputs, leaves=tuple(leaves)).moved(g)
                if removes_error(survey.base, survey.call(moved, "another declaration")):
                    yield Change(leaf, law)
            except EquipactError:
                continue


def _for_output(survey: Survey, g: Element, output: str) -> Iterator[Law]:
    reading, group = survey.base[output], survey.group
    law, shape = reading.law, tuple(reading.value.shape)
    if isinstance(law.bare, Custom | Index):
        return
    if g.permutations:
        lengths = {axis: len(order) for axis, order in g.permutations.items()}
        namings = (with_axes(law.bare, names) for names in axis_namings(shape, lengths))
        yield from (named for named in namings if fits(named, group, shape))
    if g.scale != 1:
        yield from other_degrees(law)
    if is_real(reading.value):
        for bare in component_laws(group, shape, bool(survey.inputs.images)):
            if fits(named := with_axes(bare, law.axes), group, shape):
                yield named
        for bare in (vector, pseudovector, point):
            yield from other_layouts(with_axes(bare, law.axes), group, shape)
    if isinstance(law.bare, Sum) and g.det < 0:
        yield from (with_axes(packed, law.axes) for packed in _other_parities(law.bare))


def _other_parities(packed: Sum) -> Iterator[Law]:
    parts = packed.fields
    for place, (copies, field) in enumerate(parts):
        if isinstance(field, Wigner):
            other: Rep = replace(field, parity=-field.parity)
        elif isinstance(field, Scalar | Vector):
            other = replace(field, odd=not field.odd)
        else:
            continue
        yield Sum((*parts[:place], (copies, other), *parts[place + 1 :]))


def _for_input(inputs: Inputs, leaf: Leaf, g: Element) -> Iterator[Law]:
    """Only laws that still move the input: holding it fixed would make any model pass."""
    group, law, kind = inputs.contract.group, leaf.law, number_kind(leaf.value)
    if kind is None or not leaf.shape or isinstance(law.bare, Custom):
        return
    laws: list[Law] = []
    if g.permutations:
        lengths = {axis: len(order) for axis, order in g.permutations.items()}
        bare = scalar if law in (fixed, ignore) else law.bare
        namings = [n for n in axis_namings(leaf.shape, lengths) if set(n) - {"_"}]
        laws += [with_axes(bare, names) for names in namings[:6]]
        laws += [index(axis) for axis in lengths if kind == "whole" and bare == scalar]
    if g.scale != 1:
        laws += [other for other in other_degrees(law) if getattr(other.bare, "degree", 0)]
    if g.moves_space and kind == "float":
        still = law == fixed or law.bare == scalar
        others = [x for x in inputs.arrays if x is not leaf and x.law.bare == point]
        if still or law.bare in (vector, pseudovector) or (law.bare == point and others):
            moving = [vector, pseudovector, point]
            moving[:0] = [cell] if leaf.shape[-2:] == (group.dim,) * 2 and not law.axes else []
            laws += [with_axes(bare, law.axes) for bare in moving]
        if law.bare == Image() and leaf.shape[-3:-2] == (group.dim,):
            laws.append(Image(vector))
    if inputs.images and (law == fixed or law.bare == scalar):
        laws += [Image()] if leaf.shape[-2:] == inputs.images[0].shape[-2:] else []
    yield from (other for other in laws if other != law and fits(other, group, leaf.shape))


def _replaced(laws: Laws | None, path: tuple[Any, ...], law: Law) -> Any:
    if not path or isinstance(laws, Law):
        return law
    if isinstance(laws, tuple):
        parts = [*laws, *[fixed] * (path[0] + 1 - len(laws))]
        parts[path[0]] = _replaced(parts[path[0]], path[1:], law)
        return tuple(parts)
    named = laws or {}
    return {**named, path[0]: _replaced(named.get(path[0]), path[1:], law)}
