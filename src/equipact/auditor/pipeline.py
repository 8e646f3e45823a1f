"""`audit`, which runs every stage in turn, and `replay`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

from equipact.auditor.assemble import assemble
from equipact.auditor.claims.checks import check_claims
from equipact.auditor.diagnosis.explain import Explanation, explain_failure
from equipact.auditor.report.records import Witness
from equipact.auditor.report.report import Report
from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.model import NATIVE, running
from equipact.auditor.verdicts.baseline import Baseline
from equipact.auditor.verdicts.example import examine_example
from equipact.auditor.verdicts.findings import leading_finding
from equipact.auditor.verdicts.offgrid import disc_baseline, is_off_grid
from equipact.auditor.verdicts.tolerance import Tolerances, check_keys
from equipact.contracts import Contract, presets
from equipact.errors import ContractError, InputError
from equipact.groups import Element
from equipact.groups.base import whole_number

MAX_TRIALS = 10_000
MAX_SEED = 2**63


def audit(
    model: Any,
    contract: Contract | str,
    example: Any,
    *,
    tolerance: Tolerances = None,
    seed: int = 0,
    trials: int = 8,
    training: bool = False,
    explain: bool = True,
    progress: Callable[[int], None] | None = None,
) -> Report:
    """Test `model(g·x) = g·model(x)` on an example, or on a list of examples.

    `model` is a module, a function or an ASE calculator; it is left as it was. `contract` may be
    the name of a preset or of a .toml file. `tolerance` is a relative defect or a `Tolerance`, or
    a dict or tuple of those by output. `trials` is the number of random elements of a continuous
    group. A module runs in eval mode unless `training`. With `explain`, a failure is traced to
    its line and cause. `progress` is told the number of model calls so far.

    >>> import torch
    >>> contract = Contract("O(3)", "vector", "vector")
    >>> report = audit(torch.relu, contract, torch.randn(5, 3))
    >>> report.verdict, report.suspect.op
    ('broken', 'relu')
    """
    seed = whole_number(seed, "seed", 0, MAX_SEED)
    trials = whole_number(trials, "trials", 1, MAX_TRIALS)
    examples = read_examples(contract, example)
    with running(model, seed, training, progress) as runner:
        results = [
            examine_example(runner, inputs, trials, tolerance, number=number)
            for number, inputs in enumerate(examples)
        ]
        check_keys(tolerance, {n: out for found in results for n, out in found.native.base.items()})
        main = leading_finding(finding for found in results for finding in found.findings)
        claims = check_claims(results, symmetry_holds=main.verdict == "holds")
        explanation = Explanation.without_search(main)
        if explain and main.witness is not None:
            explanation = explain_failure(main, results[main.example])
    return assemble(results, main, claims, explanation)


def replay(
    witness: Witness | Mapping[str, Any], model: Any, contract: Contract | str, example: Any
) -> float:
    """Measure a report's witness again, and return its defect. Use it to check a repair."""
    if isinstance(witness, Mapping):
        witness = Witness(**{f.name: witness[f.name] for f in fields(Witness) if f.name in witness})
    if not isinstance(witness, Witness):
        raise InputError("replay takes `report.witness`, which only a report of a failure has.")
    examples = read_examples(contract, example)
    inputs = examples[min(witness.example, len(examples) - 1)]
    g = Element.from_dict(witness.element, inputs.contract.group)
    with running(model, witness.seed, witness.training) as runner:
        baseline = Baseline(runner, inputs, NATIVE)
        if witness.output not in baseline.base:
            raise InputError(
                f"The witness is about {witness.output}, which the model did not return."
            )
        beside = (
            [baseline.near, *baseline.around_a_decision(witness.output)] if witness.nearby else []
        )
        setting = runner.best_precision(inputs) if witness.float64 else NATIVE
        setting = replace(setting, weights="perturbed" if witness.perturbed else "given")
        baselines = [Baseline(runner, place, setting) for place in beside or [inputs]]
        baselines = list(map(disc_baseline, baselines)) if is_off_grid(inputs, g) else baselines
        return max(baseline.trial(g).errors[witness.output].defect for baseline in baselines)


def read_examples(contract: Contract | str, example: Any) -> list[Inputs]:
    examples = example if isinstance(example, list) else [example]
    if not examples:
        raise InputError("The list of examples is empty. Give at least one.")
    if isinstance(contract, str):
        is_file = contract.lower().endswith(".toml")
        contract = Contract.load(contract) if is_file else presets.named(contract, examples[0])
    if not isinstance(contract, Contract):
        raise ContractError(f"Give a Contract or a preset's name, not a {type(contract).__name__}.")
    return [Inputs.read(contract, one) for one in examples]
