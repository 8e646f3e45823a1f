"""Given only the inputs' laws, find a model's symmetries and the law of each output."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from equipact import render
from equipact.auditor.candidates import (
    axis_namings,
    component_laws,
    fits,
    other_degrees,
    other_layouts,
    packed_law,
    with_axes,
)
from equipact.auditor.examination import examine_example
from equipact.auditor.explain import surviving_group
from equipact.auditor.findings import worst_of
from equipact.auditor.inputs import Inputs, as_arguments
from equipact.auditor.offgrid import is_off_grid
from equipact.auditor.outputs import Outputs, Reading
from equipact.auditor.report import Report
from equipact.auditor.run import MAX_SEED, audit
from equipact.auditor.subject import NATIVE, Subject, borrowed
from equipact.auditor.survey import Survey
from equipact.auditor.values import as_tensor, is_real, random_stream
from equipact.contracts import Contract
from equipact.contracts.containers import children
from equipact.contracts.leaves import flatten, number_kind, pair, read_laws
from equipact.errors import ContractError, EquipactError
from equipact.groups import D, Element, Group, O, S, Scale, Shift, T, parse_group, product
from equipact.groups.base import MAX_DIM, whole_number
from equipact.laws import Image, Law, ignore, index, point, scalar
from equipact.laws.cartesian import Scalar
from equipact.laws.rep import Rep, fields_of
from equipact.laws.structure import Index

_FIT = 1e-4


@dataclass(frozen=True, repr=False, kw_only=True)
class Discovery:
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
            render.save(self._document(), self.to_dict(), path)

    def __repr__(self) -> str:
        return render.to_text(self._document())

    def _document(self) -> render.Document:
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

    Points and vectors suggest E(n) and scaling, images D(4) and shifts, and a named axis its
    permutations. Each output gets the law that keeps the most, and the result is then audited.

    >>> import torch
    >>> example = (torch.randn(5, 3), torch.randn(5, 3))
    >>> discover(torch.linalg.cross, ("vector", "vector"), example, group="O(3)").contract
    Contract('O(3)', inputs=('vector', 'vector'), outputs='pseudovector')
    """
    seed = whole_number(seed, "seed", 0, MAX_SEED)
    examples = example if isinstance(example, list) and example else [example]
    one = examples[0]
    tried = _widest_group(inputs, one) if group is None else parse_group(group)
    with borrowed(model, seed) as subject:
        blank = Inputs.read(Contract(tried, inputs, scalar), one)
        result = subject.result(blank, NATIVE, "the example")
        blank = Inputs.read(Contract(tried, inputs, _nest(result, {}, ())), one)
        outputs = _nest(result, _fit_outputs(subject, blank), ())
        kept: Group | None = tried
        for each in examples:
            if kept is not None:
                kept = _surviving(subject, Inputs.read(Contract(kept, inputs, outputs), each))
    remaining = () if kept is None else kept.factors
    lost = tuple(str(factor) for factor in tried.factors if factor not in remaining)
    if kept is None:
        return Discovery(contract=None, report=None, tried=str(tried), lost=lost)
    contract = Contract(kept, inputs, outputs)
    report = audit(model, contract, example, seed=seed)
    return Discovery(contract=contract, report=report, tried=str(tried), lost=lost)


def _widest_group(inputs: Any, example: Any) -> Group:
    laws = read_laws(inputs, "inputs")
    leaves = list(pair(laws, as_arguments(laws, example), "inputs"))
    names = [name for leaf in leaves for name, _ in leaf.law.sizes(leaf.shape)]
    names += [leaf.law.bare.target for leaf in leaves if isinstance(leaf.law.bare, Index)]
    parts: list[Group] = [S(name) for name in dict.fromkeys(names)]
    spatial = [x for x in leaves if isinstance(x.law.bare, Rep) and x.law.bare.rank]
    if any(isinstance(law.bare, Image) for law in flatten(laws).values()):
        parts += [D(4), Shift(1)]
    elif spatial:
        spaces = (O(dim) for dim in (3, *range(1, MAX_DIM + 1)))
        space = next((s for s in spaces if all(fits(x.law, s, x.shape) for x in spatial)), O(3))
        blocks = [law for x in spatial for law, _ in _fields(x, space)]
        parts += [space, *[T(space.dim)] * (point in blocks)]
        parts += [Scale] * any(law == point or getattr(law, "degree", 0) for law in blocks)
    if not parts:
        raise ContractError(
            "No input can move. Give laws such as point[atom], vector or image, or a `group`."
        )
    return product(parts)


def _fields(leaf: Any, space: Group) -> list[tuple[Law, Any]]:
    leaf.check(space)
    return fields_of(leaf.law, as_tensor(leaf.value), space)


def _nest(value: Any, laws: dict[Any, Law], path: tuple[Any, ...]) -> Any:
    """Laws in the shape of the model's result. What is no array is ignored."""
    is_numbers = isinstance(value, list) and all(isinstance(x, int | float) for x in value)
    parts = None if is_numbers else children(value)
    if parts is None:
        return laws.get(path, scalar) if value is not None and number_kind(value) else ignore
    nested = {key: _nest(part, laws, (*path, key)) for key, part in parts.items()}
    return tuple(nested.values()) if isinstance(value, tuple | list) else nested


def _fit_outputs(subject: Subject, inputs: Inputs) -> dict[Any, Law]:
    survey = Survey(subject, inputs, subject.best_precision(inputs))
    domain, rng = inputs.domain(), random_stream(subject.seed, "discovery")
    calls: list[tuple[Element, Outputs]] = []
    for factor in survey.group.factors:
        probes = factor.probes(rng, domain, 1)
        if isinstance(factor, Shift):
            probes = probes[2:3]  # half the image, which most strides allow
        for g in (replace(probe.element, group=survey.group) for probe in probes[:12]):
            if not is_off_grid(inputs, g):
                try:
                    calls.append((g, survey.call(survey.inputs.moved(g), f"a {g.describe()}")))
                except EquipactError:
                    continue
    return {r.leaf.path: _fit(survey, name, calls) for name, r in survey.base.items()}


def _fit(survey: Survey, name: str, calls: Sequence[tuple[Element, Outputs]]) -> Law:
    """Axis names are fitted on permutations, components on the rest, and then the degree."""
    reading = survey.base[name]
    shape = tuple(reading.value.shape)
    turns = [c for c in calls if not c[0].permutations and c[0].scale == 1]

    def score(law: Law, among: Sequence[tuple[Element, Outputs]]) -> int:
        passed = 0
        for g, found in among:
            try:
                gap = survey.gaps(survey.expected(g, {name: reading.declared(law)}), found)[name]
            except EquipactError:
                return -1
            passed += gap.norm <= gap.storage + _FIT * gap.size * max(1.0, g.scale**4)
        return passed

    orders = [call for call in calls if call[0].permutations]
    lengths = survey.inputs.axis_lengths()
    options = [with_axes(scalar, names) for names in axis_namings(shape, lengths)]
    if not is_real(reading.value):
        options += [with_axes(index(axis), law.axes) for axis in lengths for law in options[:4]]
    named = max(options, key=lambda law: score(law, orders))
    if isinstance(named.bare, Index):
        return named
    law = max(_component_options(survey, reading, named, turns), key=lambda x: score(x, turns))
    scalings = [call for call in calls if call[0].scale != 1]
    return next((x for x in (law, *other_degrees(law)) if score(x, scalings) == len(scalings)), law)


def _component_options(
    survey: Survey, reading: Reading, named: Law, turns: Sequence[tuple[Element, Outputs]]
) -> Iterator[Law]:
    group, name, shape = survey.group, reading.leaf.name, tuple(reading.value.shape)
    for bare in component_laws(group, shape, bool(survey.inputs.images)):
        if fits(law := with_axes(bare, named.axes), group, shape):
            yield law
    for bare in component_laws(group, (group.dim or 0,), False):
        if not isinstance(bare, Scalar):
            yield from other_layouts(with_axes(bare, named.axes), group, shape)
    afters = [(g, found[name].value) for g, found in turns if name in found]
    if is_real(reading.value) and not survey.inputs.images:
        rotations = [(g, after) for g, after in afters if g.det > 0]
        for chosen in (
            afters,
            rotations,
            [call for call in rotations if call[0].translation is None],
        ):
            if packed := packed_law(group, reading.value, chosen, _FIT * survey.size[name] / 10):
                if fits(law := with_axes(packed, named.axes), group, shape):
                    yield law
                break


def _surviving(subject: Subject, inputs: Inputs) -> Group | None:
    """Factor by factor, since a model may refuse a whole kind of element, such as a transpose."""
    kept = []
    for factor in inputs.contract.group.factors:
        try:
            findings = examine_example(subject, inputs, 4, only=factor).findings
        except EquipactError:
            continue
        main = worst_of(findings)
        if main.verdict != "broken":  # the final audit reports what is inconclusive
            kept.append(factor)
        elif part := surviving_group(main, findings, [factor]):
            kept.append(part)
    return product(kept) if kept else None
