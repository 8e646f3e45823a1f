"""Given only the inputs' laws, find a model's symmetries and the law of each output."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from equipact import render
from equipact.auditor.diagnosis.candidates import (
    axis_namings,
    component_laws,
    fits,
    other_degrees,
    other_layouts,
    packed_law,
)
from equipact.auditor.diagnosis.subgroups import surviving_group
from equipact.auditor.pipeline import MAX_SEED, audit
from equipact.auditor.report.report import Report
from equipact.auditor.runner.inputs import Inputs, as_arguments
from equipact.auditor.runner.model import NATIVE, ModelRunner, running
from equipact.auditor.runner.outputs import Output, Outputs
from equipact.auditor.runner.tensors import as_tensor, random_stream
from equipact.auditor.verdicts.baseline import Baseline
from equipact.auditor.verdicts.example import examine_example
from equipact.auditor.verdicts.findings import worst_of
from equipact.auditor.verdicts.offgrid import is_off_grid
from equipact.contracts import Contract
from equipact.contracts.containers import children
from equipact.contracts.leaves import flatten, number_kind, pair, read_laws
from equipact.errors import ContractError, EquipactError
from equipact.groups import D, Element, Group, O, S, Scale, Shift, T, parse_group, product
from equipact.groups.base import MAX_DIM
from equipact.laws import Law, ignore, index, scalar
from equipact.laws.arrays import (
    is_real,
)
from equipact.laws.rep import Rep, fields_of
from equipact.utils.arguments import whole_number

_FIT = 1e-4  # a law fits below this defect; the final audit judges it against rounding
_MAX_PROBES = 12  # of each factor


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

    Points and vectors suggest E(n) and scaling, images D(4) and shifts, and a named axis its
    permutations. Each output gets the law that keeps the most, and the result is then audited.

    >>> import torch
    >>> example = (torch.randn(5, 3), torch.randn(5, 3))
    >>> discover(torch.linalg.cross, ("vector", "vector"), example, group="O(3)").contract
    Contract('O(3)', inputs=('vector', 'vector'), outputs='pseudovector')
    """
    seed = whole_number("seed", seed, 0, MAX_SEED, ContractError)
    examples = example if isinstance(example, list) and example else [example]
    one = examples[0]
    tried = _widest_group(inputs, one) if group is None else parse_group(group)
    with running(model, seed) as runner:
        blank = Inputs.read(Contract(tried, inputs, scalar), one)
        result = runner.result(blank, NATIVE, "the example")
        blank = Inputs.read(Contract(tried, inputs, _nest(result, {}, ())), one)
        outputs = _nest(result, _fit_outputs(runner, blank), ())
        kept: Group | None = tried
        for each in examples:
            if kept is not None:
                kept = _surviving(runner, Inputs.read(Contract(kept, inputs, outputs), each))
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
    names += filter(None, (leaf.law.traits.index_into for leaf in leaves))
    parts: list[Group] = [S(name) for name in dict.fromkeys(names)]
    spatial = [x for x in leaves if isinstance(x.law.bare, Rep) and x.law.bare.rank]
    if any(law.traits.pixels for law in flatten(laws).values()):
        parts += [D(4), Shift(1)]
    elif spatial:
        spaces = (O(dim) for dim in (3, *range(1, MAX_DIM + 1)))
        space = next((s for s in spaces if all(fits(x.law, s, x.shape) for x in spatial)), O(3))
        blocks = [law for x in spatial for law, _ in _fields(x, space)]
        parts += [space, *[T(space.dim)] * any(law.traits.position for law in blocks)]
        parts += [Scale] * any(law.traits.position or getattr(law, "degree", 0) for law in blocks)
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


def _fit_outputs(runner: ModelRunner, inputs: Inputs) -> dict[Any, Law]:
    baseline = Baseline(runner, inputs, runner.best_precision(inputs))
    domain, rng = inputs.domain(), random_stream(runner.seed, "discovery")
    calls: list[tuple[Element, Outputs]] = []
    for factor in baseline.group.factors:
        probes = factor.probes(rng, domain, 1)
        if isinstance(factor, Shift):
            probes = probes[2:3]  # half the image, which most strides allow
        for g in (replace(probe.element, group=baseline.group) for probe in probes[:_MAX_PROBES]):
            if not is_off_grid(inputs, g):
                try:
                    calls.append((g, baseline.call(baseline.inputs.moved(g), f"a {g.describe()}")))
                except EquipactError:
                    continue
    return {r.leaf.path: _fit(baseline, name, calls) for name, r in baseline.base.items()}


def _fit(baseline: Baseline, name: str, calls: Sequence[tuple[Element, Outputs]]) -> Law:
    """Axis names are fitted on permutations, components on the rest, and then the degree."""
    output = baseline.base[name]
    shape = tuple(output.value.shape)
    turns = [c for c in calls if not c[0].permutations and c[0].scale == 1]

    def score(law: Law, among: Sequence[tuple[Element, Outputs]]) -> int:
        passed = 0
        for g, found in among:
            try:
                error = baseline.compare(baseline.expected(g, {name: output.declared(law)}), found)[
                    name
                ]
            except EquipactError:
                return -1
            passed += error.norm <= error.storage + _FIT * error.size * max(1.0, g.scale**4)
        return passed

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
