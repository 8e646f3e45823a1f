"""Detect a wrong declaration: a single changed law makes the contract hold."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from equipact.auditor.diagnosis.candidates import (
    axis_namings,
    component_laws,
    fits,
    other_degrees,
    other_layouts,
    special_laws,
)
from equipact.auditor.diagnosis.failure import Diagnosis, Failure
from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.outputs import Outputs
from equipact.auditor.verdicts.baseline import Baseline
from equipact.auditor.verdicts.findings import examine_in_one_setting
from equipact.auditor.verdicts.offgrid import is_off_grid
from equipact.contracts import Contract, presets
from equipact.contracts.leaves import Laws, Leaf, flatten, number_kind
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
    index,
    point,
    pseudovector,
    quaternion,
    scalar,
    vector,
)
from equipact.laws.arrays import (
    is_real,
)
from equipact.laws.cartesian import Scalar, Vector

_MAX_TRIED = 6  # changes, each of which costs a whole set of probes
_REMOVED = 0.01  # of the witness's error; the probes then judge what is left


@dataclass(frozen=True)
class Change:
    leaf: Leaf
    law: Law

    def apply(self, contract: Contract) -> Contract:
        sides = {"inputs": contract.inputs, "outputs": contract.outputs}
        sides[self.leaf.side] = _replaced(sides[self.leaf.side], self.leaf.path, self.law)
        named = {axis for law in flatten(sides["outputs"]).values() for axis in law.axes}
        unordered = [axis for axis in contract.unordered if axis in named]
        return Contract(contract.group, sides["inputs"], sides["outputs"], unordered=unordered)


def wrong_law(failure: Failure) -> Diagnosis | None:
    baseline, name = failure.baseline, failure.output
    if failure.finding.cause == "tie":
        return None
    for change in islice(_promising_changes(baseline, failure.g, name, failure.error), _MAX_TRIED):
        with suppress(EquipactError):
            inputs = Inputs.read(change.apply(baseline.inputs.contract), baseline.inputs.fresh())
            exact = [p for p in failure.exact_probes if not is_off_grid(inputs, p.element)]
            again = examine_in_one_setting(
                Baseline(baseline.runner, inputs, baseline.setting), exact
            )
            if all(finding.verdict == "holds" for finding in again if finding.output == name):
                return _both_readings(change, baseline.inputs.contract)
    return None


def _both_readings(change: Change, contract: Contract) -> Diagnosis:
    """No experiment can tell whether the declaration or the code is what was meant."""
    name, law = change.leaf.name, change.leaf.law
    reason = f"The model is exact if {name} is {change.law} and not {law}."
    repair = _repair(law, change.law)
    if _is_physical(change.leaf, contract):
        return Diagnosis(
            "operation", f"{reason} Physics fixes that law.", f"Mend the code: {repair}."
        )
    if change.leaf.side == "inputs":
        repair = f"it treats that input as {change.law}"
    return Diagnosis(
        "contract",
        reason,
        f"If that is meant, declare {name} as {change.law}. If {law} is meant, the code is "
        f"wrong: {repair}.",
    )


def _repair(meant: Law, found: Law) -> str:
    if meant.without_parity() == found.without_parity():
        return "look for a signed volume or a cross product too many or too few"
    if meant.traits.pixels and found.traits.pixels:
        return "its channels must change sign or order when the image is flipped or rotated"
    if meant.traits.position != found.traits.position:
        return "look for a centre that is subtracted and not added back, or added to a direction"
    if meant.axes != found.axes:
        return "check the order of its axes, and any sort that is not undone"
    return f"look for the missing step that makes it {meant}"


def _is_physical(leaf: Leaf, contract: Contract) -> bool:
    """Whether this is a quantity of the `potential` preset, declared as the preset does."""
    laws = getattr(presets.potential(), leaf.side)
    named = bool(leaf.path) and leaf.path[-1] in laws and laws[leaf.path[-1]].bare == leaf.law.bare
    return named and (bool(contract.claims) or leaf.path[-1] in ("energy", "forces", "stress"))


def _promising_changes(baseline: Baseline, g: Element, name: str, error: float) -> Iterator[Change]:
    """The changes that remove the witness's error. The caller must test them on other elements."""
    found = baseline.call(baseline.inputs.moved(g), "the witness")

    def removes_error(base: Outputs, after: Outputs) -> bool:
        return baseline.compare(baseline.expected(g, base), after)[name].norm < _REMOVED * error

    output = baseline.base[name]
    for law in _for_output(baseline, g, name):
        try:
            if law != output.law and removes_error({name: output.declared(law)}, found):
                yield Change(output.leaf, law)
        except EquipactError:
            continue
    for leaf in baseline.inputs.leaves:
        for law in _for_input(baseline.inputs, leaf, g):
            leaves = [replace(leaf, law=law) if x is leaf else x for x in baseline.inputs.leaves]
            try:
                moved = replace(baseline.inputs, leaves=tuple(leaves)).moved(g)
                if removes_error(baseline.base, baseline.call(moved, "another declaration")):
                    yield Change(leaf, law)
            except EquipactError:
                continue


def _for_output(baseline: Baseline, g: Element, name: str) -> Iterator[Law]:
    output, group = baseline.base[name], baseline.group
    law, shape = output.law, tuple(output.value.shape)
    if law.traits.opaque or law.traits.index_into:
        return
    if g.permutations:
        lengths = {axis: len(order) for axis, order in g.permutations.items()}
        namings = (law.with_axes(names) for names in axis_namings(shape, lengths))
        yield from (named for named in namings if fits(named, group, shape))
    if g.scale != 1:
        yield from other_degrees(law)
    if is_real(output.value):
        usual = component_laws(group, shape, bool(baseline.inputs.images))
        for bare in (*usual, *special_laws(baseline.inputs, output.value)):
            if fits(named := bare.with_axes(law.axes), group, shape):
                yield named
        for bare in (vector, pseudovector, point):
            yield from other_layouts(bare.with_axes(law.axes), group, shape)
    if isinstance(law.bare, Sum) and g.det < 0:
        yield from (packed.with_axes(law.axes) for packed in _other_parities(law.bare))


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
    if kind is None or not leaf.shape or law.traits.opaque:
        return
    laws: list[Law] = []
    if g.permutations:
        lengths = {axis: len(order) for axis, order in g.permutations.items()}
        bare = scalar if law.is_inert else law.bare
        namings = [n for n in axis_namings(leaf.shape, lengths) if set(n) - {"_"}]
        laws += [bare.with_axes(names) for names in namings[:_MAX_TRIED]]
        laws += [index(axis) for axis in lengths if kind == "whole" and bare == scalar]
    if g.scale != 1:
        laws += [other for other in other_degrees(law) if getattr(other.bare, "degree", 0)]
    if g.moves_space and kind == "float":
        still = law == fixed or law.bare == scalar
        others = [x for x in inputs.arrays if x is not leaf and x.law.traits.position]
        if still or law.bare in (vector, pseudovector) or (law.bare == point and others):
            moving = [vector, pseudovector, point]
            moving[:0] = [cell] if leaf.shape[-2:] == (group.dim,) * 2 and not law.axes else []
            laws += [bare.with_axes(law.axes) for bare in moving]
        if law.bare == Image() and leaf.shape[-3:-2] == (group.dim,):
            laws.append(Image(vector))
    if inputs.images and (law == fixed or law.bare == scalar):
        laws += [Image()] if leaf.shape[-2:] == inputs.images[0].shape[-2:] else []
    if law.traits.unsigned:
        laws += [quaternion(order).with_axes(law.axes) for order in ("wxyz", "xyzw")]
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
