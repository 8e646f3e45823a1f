"""Given only the inputs' laws, find a model's symmetries and the law of each output."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from equipact import render
from equipact.auditor.diagnosis.candidates import (
    axis_namings,
    component_laws,
    fits,
    other_degrees,
    other_layouts,
    packed_law,
    signed_permutation,
    special_laws,
)
from equipact.auditor.diagnosis.subgroups import surviving_group
from equipact.auditor.pipeline import MAX_SEED, audit
from equipact.auditor.report.report import Report
from equipact.auditor.runner.inputs import Inputs, as_arguments
from equipact.auditor.runner.model import NATIVE, ModelRunner, running
from equipact.auditor.runner.outputs import Output, Outputs
from equipact.auditor.runner.tensors import as_tensor
from equipact.auditor.verdicts.baseline import Baseline
from equipact.auditor.verdicts.example import examine_example
from equipact.auditor.verdicts.findings import worst_of
from equipact.auditor.verdicts.offgrid import is_off_grid
from equipact.contracts import Contract
from equipact.contracts.containers import attributes, children
from equipact.contracts.leaves import Leaf, flatten, number_kind, pair, read_laws
from equipact.errors import ContractError, EquipactError
from equipact.groups import (
    Cube,
    D,
    Element,
    Group,
    Lorentz,
    O,
    Orthogonal,
    S,
    Scale,
    Shift,
    T,
    parse_group,
    product,
)
from equipact.groups.base import MAX_DIM
from equipact.groups.subgroups import rotation_subgroup
from equipact.laws import Law, ignore, index, keypoint, scalar
from equipact.laws.arrays import is_real
from equipact.laws.images import likely_dim
from equipact.laws.rep import Rep, spatial_parts
from equipact.laws.user_matrices import Representation
from equipact.utils.arguments import whole_number

_FIT = 1e-4  # a law fits below this defect; the final audit judges it against rounding
_MAX_PROBES = 12  # of each factor
_FEW_FRAMES = 4
_FOUND = "found"  # the name for an unordered axis


@dataclass(frozen=True, repr=False, kw_only=True)
class Discovery(render.Reportable):
    """`contract` is what was found, or None, and `report` its audit. `tried` is the group that
    was searched, and `lost` names the factors of it that do not hold whole."""

    contract: Contract | None
    report: Report | None
    tried: str
    lost: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": 1,
            "contract": self.contract and self.contract.to_dict(),
            "tried": self.tried,
            "lost": list(self.lost),
            "report": self.report and self.report.to_dict(),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the contract (.toml), or this result (.json, .html, .md or .txt)."""
        if os.fspath(path).lower().endswith(".toml"):
            if self.contract is None:
                raise ContractError(f"No symmetry was found, so there is no contract for {path}.")
            self.contract.save(path)
        else:
            super().save(path)

    __repr__ = render.Reportable.__str__

    def document(self, *, pictures: bool) -> render.Document:
        facts = [("tried", self.tried), ("lost", ", ".join(self.lost) or "nothing")]
        if self.contract is None or self.report is None:
            return render.Document("No symmetry was found", [render.Facts(facts)])
        facts.append(("audit", f"{self.report.verdict} {self.report.reason}"))
        blocks: list[render.Block] = [render.Facts(facts), render.Code(f"eq.{self.contract!r}")]
        return render.Document(f"{self.report.model} keeps {self.contract.group}", blocks)


def discover(
    model: Any, inputs: Any, example: Any, *, group: str | Group | None = None, seed: int = 0
) -> Discovery:
    """Search the symmetries that the inputs' laws allow, or those of `group`.

    Points and vectors suggest E(n) and scaling, poses SE(n), four components also Lorentz, images
    the symmetries of their grid and shifts, and a named axis its permutations. Each output gets
    the law that keeps the most, and the result is then audited.

    >>> import torch
    >>> example = (torch.randn(5, 3), torch.randn(5, 3))
    >>> discover(torch.linalg.cross, ("vector", "vector"), example, group="O(3)").contract
    Contract('O(3)', inputs=('vector', 'vector'), outputs='pseudovector')
    """
    seed = whole_number("seed", seed, 0, MAX_SEED, ContractError)
    examples = example if isinstance(example, list) and example else [example]
    tried = _widest_group(inputs, examples[0]) if group is None else parse_group(group)
    with running(model, seed) as runner:
        blank = Inputs.read(Contract(tried, inputs, scalar), examples[0])
        result = runner.result(blank, NATIVE, "the example")
        kept, outputs = _search(runner, tried, inputs, result, examples)
        if group is None and (kept is None or kept.linear != tried.linear):
            for other in _alternatives(tried, blank, result):
                found = _search(runner, other, inputs, result, examples)
                if found[0] is not None and found[0].linear == other.linear:
                    (kept, outputs), tried = found, other if other.linear == Lorentz else tried
    remaining = () if kept is None else kept.factors
    lost = tuple(str(factor) for factor in tried.factors if factor not in remaining)
    if kept is None:
        return Discovery(contract=None, report=None, tried=str(tried), lost=lost)
    contract = _contract(kept, inputs, outputs)
    report = audit(model, contract, example, seed=seed)
    return Discovery(contract=contract, report=report, tried=str(tried), lost=lost)


def _search(
    runner: ModelRunner, group: Group, inputs: Any, result: Any, examples: Sequence[Any]
) -> tuple[Group | None, Any]:
    """The part of the group that holds on every example, and the laws of the outputs."""

    def baseline_with(laws: dict[Any, Law]) -> Baseline:
        blank = Inputs.read(Contract(group, inputs, _nest(result, laws, ())), examples[0])
        return Baseline(runner, blank, runner.best_precision(blank))

    baseline = baseline_with({})
    if padded := _nan_as_padding(baseline):
        baseline = baseline_with(padded)
    outputs = _nest(result, _fit_outputs(baseline), ())
    kept: Group | None = group
    for each in examples:
        if kept is not None:
            kept = _surviving(runner, Inputs.read(_contract(kept, inputs, outputs), each))
    return kept, outputs


def _contract(group: Group, inputs: Any, outputs: Any) -> Contract:
    has_sets = any(_FOUND in law.axes for law in flatten(outputs).values())
    is_unordered = has_sets and _FOUND not in group.permuted_axes
    return Contract(group, inputs, outputs, unordered=[_FOUND] * is_unordered)


def _alternatives(tried: Group, blank: Inputs, result: Any) -> Iterator[Group]:
    """Lorentz for four components, and rotations alone where an output may be an orientation."""
    if not isinstance(tried.linear, Orthogonal) or blank.images:
        return
    others = [factor for factor in tried.factors if factor.kind != "linear"]
    if tried.dim == Lorentz.dim:
        yield product([Lorentz, *others])
    for rotations in rotation_subgroup(tried.linear):
        proper = product([rotations, *others])
        inputs = replace(blank, contract=Contract(proper, blank.contract.inputs, scalar))
        arrays = (leaf for leaf in pair(scalar, result, "outputs") if number_kind(leaf.value))
        if any(any(special_laws(inputs, as_tensor(leaf.value))) for leaf in arrays):
            yield proper


def _widest_group(inputs: Any, example: Any) -> Group:
    laws = read_laws(inputs, "inputs")
    leaves = list(pair(laws, as_arguments(laws, example), "inputs"))
    names = [name for leaf in leaves for name, _ in leaf.law.sizes(leaf.shape)]
    names += filter(None, (leaf.law.traits.index_into for leaf in leaves))
    parts: list[Group] = [S(name) for name in dict.fromkeys(names)]
    spatial = [x for x in leaves if isinstance(x.law.bare, Rep) and x.law.bare.rank]
    fields = [field for leaf in leaves for field in leaf.law.primitives]
    if own := [field.group for field in fields if isinstance(field, Representation)]:
        parts += own[:1]
    elif images := [leaf for leaf in leaves if leaf.law.traits.pixels]:
        dim = likely_dim(images[0].law, images[0].shape)
        # A few frames of a video are no volume.
        dim = (
            2
            if dim == 3 and min(images[0].law.canvas(images[0].shape, 3) or ()) <= _FEW_FRAMES
            else dim
        )
        parts += [{1: O(1), 2: D(4), 3: Cube(48)}[dim], Shift(1, dim=dim)]
    elif any(field.traits.tokens for field in fields):
        parts += [D(4), Shift(1)]
    elif spatial:
        mirrors = not any(field.traits.manifold for field in fields)
        spaces = (Orthogonal(dim, mirrors) for dim in (3, *range(1, MAX_DIM + 1)))
        space = next(
            (s for s in spaces if all(fits(x.law, s, x.shape) for x in spatial)),
            Orthogonal(3, mirrors),
        )
        blocks = [law for x in spatial for law in _parts(x, space)]
        parts += [space, *[T(space.dim)] * any(law.traits.position for law in blocks)]
        parts += [Scale] * any(law.traits.position or getattr(law, "degree", 0) for law in blocks)
    if not parts:
        raise ContractError(
            "No input can move. Give laws such as point[atom], vector or image, or a `group`."
        )
    return product(parts)


def _parts(leaf: Leaf, space: Group) -> list[Law]:
    """The laws of a leaf's fields, and of the points and vectors inside them."""
    leaf.check(space)
    inner = spatial_parts(leaf.law, as_tensor(leaf.value), None, space)
    return [*leaf.law.primitives, *(law for law, _, _ in inner)]


def _nest(value: Any, laws: dict[Any, Law], path: tuple[Any, ...]) -> Any:
    """Laws in the shape of the model's result. What is no array is ignored."""
    is_numbers = isinstance(value, list) and all(isinstance(x, int | float) for x in value)
    parts = None if is_numbers else children(value) or attributes(value)
    if parts is None:
        return laws.get(path, scalar) if value is not None and number_kind(value) else ignore
    nested = {key: _nest(part, laws, (*path, key)) for key, part in parts.items()}
    return tuple(nested.values()) if isinstance(value, tuple | list) else nested


def _nan_as_padding(baseline: Baseline) -> dict[Any, Law]:
    """For each output with NaN, the axis names under which a mask covers it, if there are any."""
    laws: dict[Any, Law] = {}
    for name, output in baseline.base.items():
        namings = axis_namings(tuple(output.value.shape), baseline.inputs.axis_lengths())
        for law in () if baseline.is_finite(name) else map(scalar.with_axes, namings):
            if Output.of(output.declared(law).leaf).value.isfinite().all():
                laws.setdefault(output.leaf.path, law)
    return laws


def _fit_outputs(baseline: Baseline) -> dict[Any, Law]:
    inputs = baseline.inputs
    domain, rng = inputs.domain(), baseline.rng("discovery")
    calls: list[tuple[Element, Outputs]] = []
    for factor in baseline.group.factors:
        probes = factor.probes(rng, domain, 1)
        if isinstance(factor, Shift):
            probes = probes[factor.dim or 2 :][:1]  # half the image, which most strides allow
        elif len(probes) > _MAX_PROBES:  # reflections come last
            probes = probes[: _MAX_PROBES - 2] + probes[-2:]
        for g in (replace(probe.element, group=baseline.group) for probe in probes):
            if not is_off_grid(inputs, g):
                try:
                    calls.append((g, baseline.call(baseline.inputs.moved(g), f"a {g.describe()}")))
                except EquipactError:
                    continue
    laws = {name: _fit(baseline, name, calls) for name in baseline.base}
    # Scores and classes are unordered only beside boxes or keypoints that are.
    for lead in (name for name, law in list(laws.items()) if _FOUND in law.axes):
        axes = laws[lead].axes
        leading = baseline.base[lead].value.shape[: len(axes)]
        for name, law in laws.items():
            if law == scalar and baseline.base[name].value.shape[: len(axes)] == leading:
                laws[name] = max(scalar[axes], law, key=partial(_score, baseline, name, calls))
    return {baseline.base[name].leaf.path: law for name, law in laws.items()}


def _score(
    baseline: Baseline, name: str, calls: Sequence[tuple[Element, Outputs]], law: Law
) -> int:
    """Under how many of the elements the output follows this law; -1 if it cannot."""
    output = baseline.base[name].declared(law)
    if _FOUND not in baseline.group.permuted_axes:
        context = replace(output.leaf.context, unordered=(_FOUND,))
        output = replace(output, leaf=replace(output.leaf, context=context))
    passed = 0
    for g, found in calls:
        try:
            error = baseline.compare(baseline.expected(g, {name: output}), found)[name]
        except EquipactError:
            return -1
        passed += error.norm <= error.storage + _FIT * error.size * max(1.0, g.scale**4)
    return passed


def _fit(baseline: Baseline, name: str, calls: Sequence[tuple[Element, Outputs]]) -> Law:
    """Axis names are fitted on permutations, components on the rest, and then the degree."""
    output = baseline.base[name]
    shape = tuple(output.value.shape)
    turns = [c for c in calls if not c[0].permutations and c[0].scale == 1]

    def score(law: Law, among: Sequence[tuple[Element, Outputs]]) -> int:
        return _score(baseline, name, among, law)

    orders = [call for call in calls if call[0].permutations]
    lengths = baseline.inputs.axis_lengths()
    options = [scalar.with_axes(names) for names in axis_namings(shape, lengths)]
    if not is_real(output.value):
        options += [index(axis).with_axes(law.axes) for axis in lengths for law in options[:4]]
    named = max(options, key=lambda law: score(law, orders))
    if named.traits.index_into:
        return named
    law = max(_component_options(baseline, output, named, turns), key=lambda x: score(x, turns))
    scalings = [call for call in calls if call[0].scale != 1]
    return next((x for x in (law, *other_degrees(law)) if score(x, scalings) == len(scalings)), law)


def _component_options(
    baseline: Baseline, output: Output, named: Law, turns: Sequence[tuple[Element, Outputs]]
) -> Iterator[Law]:
    group, name, shape = baseline.group, output.leaf.name, tuple(output.value.shape)
    for bare in component_laws(group, shape, bool(baseline.inputs.images)):
        if fits(law := bare.with_axes(named.axes), group, shape):
            yield law
    special = list(special_laws(baseline.inputs, output.value))
    yield from (law for bare in special if fits(law := bare.with_axes(named.axes), group, shape))
    for leaf in baseline.inputs.arrays:  # as a policy or a simulator returns what it was given
        if isinstance(leaf.law.bare, Rep) and fits(leaf.law.bare, group, shape):
            yield leaf.law.bare.with_axes(named.axes)
    if keypoint in special and len(shape) > 1:
        yield from _paired_keypoints(baseline, name, turns)
    for bare in special if 1 < len(shape) <= 3 else ():
        if any(field.traits.on_canvas for field in bare.primitives):
            yield bare.with_axes([*["_"] * (len(shape) - 2), _FOUND])
    for bare in component_laws(group, (group.dim or 0,), False):
        if not bare.traits.entrywise:
            yield from other_layouts(bare.with_axes(named.axes), group, shape)
    afters = [(g, found[name].value) for g, found in turns if name in found]
    if is_real(output.value) and not baseline.inputs.images:
        rotations = [(g, after) for g, after in afters if g.det > 0]
        for chosen in (
            afters,
            rotations,
            [call for call in rotations if call[0].translation is None],
        ):
            if packed := packed_law(group, output.value, chosen, _FIT * baseline.size[name] / 10):
                if fits(law := packed.with_axes(named.axes), group, shape):
                    yield law
                break
        limit = _FIT * baseline.size[name] / 10
        if own := signed_permutation(group, output.value, afters, limit):
            yield own.with_axes(named.axes)


def _paired_keypoints(
    baseline: Baseline, name: str, calls: Sequence[tuple[Element, Outputs]]
) -> Iterator[Law]:
    """The pairs that the first reflection swaps."""
    output = baseline.base[name].declared(keypoint)
    for g, found in [call for call in calls if call[0].det < 0][:1]:
        moved = baseline.expected(g, {name: output})[name].value
        if name in found and found[name].value.shape == moved.shape and moved.numel():
            a, b = (x.double().movedim(-2, 0).flatten(1) for x in (moved, found[name].value))
            partners = torch.cdist(a, b).argmin(1).tolist()
            yield keypoint([(i, j) for i, j in enumerate(partners) if i < j and partners[j] == i])


def _surviving(runner: ModelRunner, inputs: Inputs) -> Group | None:
    """Factor by factor, since a model may refuse a whole kind of element, such as a transpose."""
    kept = []
    for factor in inputs.contract.group.factors:
        try:
            findings = examine_example(runner, inputs, 4, only=factor).findings
        except EquipactError:
            continue
        main = worst_of(findings)
        if main.verdict != "broken":  # the final audit reports what is inconclusive
            kept.append(factor)
        elif part := surviving_group(main, findings, [factor]):
            kept.append(part)
    return product(kept) if kept else None
