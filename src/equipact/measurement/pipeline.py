"""`measure`."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from equipact.auditor.pipeline import MAX_SEED
from equipact.auditor.runner.inputs import Inputs, read_contract
from equipact.auditor.runner.model import running
from equipact.auditor.runner.outputs import Outputs
from equipact.auditor.verdicts.tolerance import Tolerance, Tolerances, by_output, check_keys
from equipact.contracts import Contract
from equipact.contracts.containers import is_atoms
from equipact.data.keys import by_name
from equipact.errors import ContractError, InputError
from equipact.measurement.dataset import Dataset, Item, in_parallel, is_stacked, with_batch_axis
from equipact.measurement.entries import COMPARED_DISC
from equipact.measurement.example import ExampleRun
from equipact.measurement.files import Reader
from equipact.measurement.labels import output_key
from equipact.measurement.poses import Plan
from equipact.measurement.report import Measurement, OutputError
from equipact.measurement.totals import OutputTotals
from equipact.utils.arguments import whole_number
from equipact.utils.seeding import seeded

_REPEATS = 16  # A lone example is run this many times, to give an interval over its poses.
_ASE_UNITS = {"energy": "eV", "energies": "eV", "forces": "eV/Å", "stress": "eV/Å³"}
_WITHIN, _BEYOND, _UNDECIDED = 0, 1, 3


def measure(
    model: Any,
    contract: Contract | str,
    examples: Any,
    targets: Iterable[Any] | None = None,
    *,
    budget: int = 2000,
    seed: int = 0,
    names: Iterable[str] | None = None,
    units: Mapping[str, str] | None = None,
    classifier: bool | None = None,
    tolerance: Tolerances = None,
    progress: Callable[[int], None] | None = None,
) -> Measurement:
    """Estimate a model's symmetry error over a data set, and its share of the error on labels.

    `symmetry_rmse` is the root mean square, over entries, examples and Haar-distributed g, of
    `g⁻¹·f(g·x)` about its mean over g. Translations, scaling, boosts, and changes of padding
    or of a quaternion's sign are reported apart.

    - `model`, `contract`: as for `audit`. A module runs in eval mode, and is left as it was.
    - `examples`: a list or a stream, each as the model takes it; an `ImageSet`; or a path,
      which is read with its labels.
    - `targets`: one for each example, shaped as the model's result. Class numbers will do.
    - `budget`: the most model calls. It goes to examples first, drawn at random, then to poses.
    - `names`, `units`: each example's name and each output's unit, for the report.
    - `classifier`: whether scalar outputs are class scores. By default that is inferred.
    - `tolerance`: sets `status`. A number is relative to the output's spread, and
      `Tolerance(absolute=...)` in its units. A dict or tuple gives one for each output.
    - `progress`: is told the number of model calls so far.

    >>> import torch
    >>> stretch = lambda v: v * torch.tensor([2.0, 1.0])
    >>> report = measure(stretch, Contract("C(4)", "vector", "vector"), torch.eye(2))
    >>> round(report.outputs["output"].symmetry_rmse ** 2, 6)
    0.125
    """
    budget = whole_number("budget", budget)
    rng = np.random.default_rng(whole_number("seed", seed, 0, MAX_SEED)).spawn(1)[0]
    contract, data = _open(model, contract, examples, targets, names)
    plan, items = _schedule(Plan.of(contract, budget), data, budget, rng)
    totals: defaultdict[str, OutputTotals] = defaultdict(OutputTotals)
    seen: Outputs = {}
    used, was_moved, was_masked, has_targets = 0, False, False, False
    with running(model, seed, progress=progress) as runner, seeded(seed):
        for item, is_repeat in items:
            run = ExampleRun(runner, plan, _read(contract, item), item.name, rng)
            if not seen:
                _check_first(run.given, data, contract, tolerance)
            run.label(item.target, classifier)
            run.run()
            for name, errors in run.outputs.items():
                totals[name].add(errors, item.name, plan.group, is_repeat)
            seen = run.given | seen
            used += not is_repeat
            was_moved, was_masked = was_moved or run.was_moved, run.disc is not None
            has_targets |= item.target is not None
    if not was_moved:
        raise ContractError(
            f"No element of {plan.group} changes any example, so there is nothing to measure. "
            "Check the inputs' laws."
        )
    keys = {name: output_key(output) for name, output in seen.items()}
    units = {**(_ASE_UNITS if is_atoms(data.first.example) else {}), **(units or {})}
    results = {name: totals[name].result(plan, units.get(keys[name], "")) for name in totals}
    judged = {n: _judge(results[n], totals[n], t) for n, t in by_output(tolerance, seen).items()}
    judged = {keys[name]: verdict for name, verdict in judged.items()}
    for key in tolerance if isinstance(tolerance, Mapping) else ():
        if not by_output({key: 0}, seen):
            judged[str(key)] = _UNDECIDED, "not established: the model never returned it"
    statuses = {status for status, _ in judged.values()}
    statuses |= {_UNDECIDED for result in results.values() if result.skipped}
    notes = [note for name, total in totals.items() for note in total.notes(keys[name])]
    if has_targets and (bare := [keys[name] for name in totals if not totals[name].labelled]):
        notes.append(f"The targets hold no label for {', '.join(bare)}.")
    notes += [*data.notes, *_notes(plan, data, used, budget, was_masked)]
    if runner.draws_random_numbers:
        notes.append("The model draws random numbers, and that noise counts as symmetry error.")
    return Measurement(
        model=runner.name,
        group=str(plan.group),
        outputs={keys[name]: result for name, result in results.items()},
        examples=data.count,
        used=used,
        poses=plan.poses,
        calls=runner.calls,
        seed=seed,
        status=_BEYOND if _BEYOND in statuses else max(statuses, default=_WITHIN),
        tolerances={key: text for key, (_, text) in judged.items()},
        notes=tuple(notes),
    )


def _open(
    model: Any, contract: Contract | str, examples: Any, targets: Any, names: Any
) -> tuple[Contract, Dataset]:
    if isinstance(examples, str | os.PathLike):
        if targets is not None or names is not None:
            raise InputError("A file gives its own targets and names. Pass neither with a path.")
        stated = read_contract(contract, None)
        return stated, Reader(stated, model).read([Path(examples).expanduser()])
    data = examples if isinstance(examples, Dataset) else in_parallel(examples, targets, names)
    stated = read_contract(contract, data.first.example)
    if not is_stacked(examples):
        return stated, data

    def batched(item: Item) -> Item:
        return replace(item, example=with_batch_axis(item.example, stated.inputs, stated))

    return stated, replace(
        data, first=batched(data.first), read=lambda rows: map(batched, data.read(rows))
    )


def _schedule(
    plan: Plan, data: Dataset, budget: int, rng: np.random.Generator
) -> tuple[Plan, Iterator[tuple[Item, bool]]]:
    """The plan, and each item with whether it is a repeat."""
    most = plan.examples_within(budget)
    if data.count == 1 and (plan.is_random or plan.apart):
        repeats = min(most, _REPEATS)
        return plan.filling(budget, repeats), ((data.first, n > 0) for n in range(repeats))
    rows: Iterable[int] = range(most)
    if data.count is not None and data.count > most:
        rows = np.sort(rng.choice(data.count, most, replace=False))
    elif data.count is not None:
        plan, rows = plan.filling(budget, data.count), range(data.count)
    return plan, ((item, False) for item in data.read(rows))


def _read(contract: Contract, item: Item) -> Inputs:
    try:
        return Inputs.read(contract, item.example)
    except ContractError as error:
        raise ContractError(f"In {item.name}: {error}") from None


def _check_first(outputs: Outputs, data: Dataset, contract: Contract, tolerance: Any) -> None:
    """Refuse, before the budget is spent, what the first call shows to be wrong."""
    if not outputs:
        raise ContractError("The model returned no output that the contract has a law for.")
    by_output(tolerance, outputs)
    if isinstance(tolerance, Mapping):  # Only later examples may have a declared output.
        tolerance = {k: t for k, t in tolerance.items() if k not in by_name(contract.outputs)}
    check_keys(tolerance, outputs)
    scores = [output.value.numel() for output in outputs.values()]
    if data.classes and scores not in ([1], [len(data.classes)]):
        raise InputError(
            f"The data have {len(data.classes)} classes, but the model gives {scores[0]} scores. "
            "Name each folder by the model's class number, or pass --no-labels."
        )


def _judge(result: OutputError, totals: OutputTotals, tolerance: Tolerance) -> tuple[int, str]:
    """Hold the interval of the symmetry error, and of each factor apart, against a tolerance."""
    limit = max(tolerance.absolute or 0.0, (tolerance.relative or 0.0) * result.spread)
    bound = f"{tolerance}, which is {limit:.3g}" if tolerance.relative else f"{limit:.3g}"
    bound = f"{bound} {result.unit}".strip()
    errors = [(part.rmse, part.interval) for part in result.apart.values()]
    errors.append((result.symmetry_rmse or 0.0, result.symmetry_interval))
    low, high = np.max([interval or (error, error) for error, interval in errors], 0)
    is_constant = totals.is_zero or not (result.spread or tolerance.absolute)
    if result.symmetry_rmse is None or is_constant:
        return _UNDECIDED, "not established: the output is constant, or could not be measured"
    if low > limit:
        return _BEYOND, f"beyond {bound}"
    if high > limit or result.skipped:
        reason = "examples were left out" if result.skipped else "use more examples or calls"
        return _UNDECIDED, f"not established at {bound}: {reason}"
    return _WITHIN, f"within {bound}"


def _notes(plan: Plan, data: Dataset, used: int, budget: int, was_masked: bool) -> Iterator[str]:
    if data.count is None and used == plan.examples_within(budget):
        yield (
            f"The budget ended after the first {used:,} examples of a stream. Give a list, to have "
            "them drawn at random."
        )
    elif data.count is not None and used < data.count:
        yield (
            f"The examples were drawn at random. All of them need a budget of "
            f"{plan.budget_for(data.count):,}."
        )
    if used == 1:
        yield "With one example, intervals are over its poses alone."
    if margin := plan.group.margin:
        yield f"A shift is not compared within {margin} pixels of an edge, before or after it."
    if was_masked:
        yield (
            "Images were masked to their central disc, and interpolating them adds to the error. "
            f"Image outputs are compared within {COMPARED_DISC:.0%} of its radius."
        )
    if plan.sampler is not None and plan.sampler.partial and plan.group.has("shift"):
        yield "Beside shifts, only the rotations that keep pixels on their grid were used."
