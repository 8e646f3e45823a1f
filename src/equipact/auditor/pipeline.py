"""`audit`, which runs every stage in turn."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from equipact.auditor.assemble import assemble
from equipact.auditor.claims.checks import check_claims
from equipact.auditor.diagnosis.explain import Explanation, explain_failure
from equipact.auditor.diagnosis.failed_claims import explain_claim
from equipact.auditor.report.report import Report
from equipact.auditor.runner.inputs import read_examples
from equipact.auditor.runner.model import running
from equipact.auditor.search.coverage import Coverage
from equipact.auditor.search.search import search
from equipact.auditor.verdicts.example import examine_example
from equipact.auditor.verdicts.findings import leading_finding
from equipact.auditor.verdicts.random_models import MAX_SAMPLES, MIN_SAMPLES, judge_in_distribution
from equipact.auditor.verdicts.tolerance import Tolerances, check_keys
from equipact.contracts import Contract
from equipact.errors import ContractError
from equipact.utils.arguments import whole_number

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
    samples: int | None = None,
    training: bool = False,
    explain: bool = True,
    progress: Callable[[int], None] | None = None,
) -> Report:
    """Test `model(g·x) = g·model(x)` on an example, or on a list of examples.

    `model` is a module, a function or an ASE calculator; it is left as it was. `contract` may be
    the name of a preset or of a .toml file. `tolerance` is a relative defect or a `Tolerance`, or
    a dict or tuple of those by output. `trials` is the number of random elements of a continuous
    group. With `samples`, such as 200, a random model is judged in distribution. A module runs in
    eval mode unless `training`. With `explain`, a failure is traced to its line and cause.
    `progress` is told the number of model calls so far.

    >>> import torch
    >>> contract = Contract("O(3)", "vector", "vector")
    >>> report = audit(torch.relu, contract, torch.randn(5, 3))
    >>> report.verdict, report.suspect.op
    ('broken', 'relu')
    """
    seed = whole_number("seed", seed, 0, MAX_SEED, ContractError)
    trials = whole_number("trials", trials, 1, MAX_TRIALS, ContractError)
    if samples is not None:
        samples = whole_number("samples", samples, MIN_SAMPLES, MAX_SAMPLES, ContractError)
    examples = read_examples(contract, example)
    with running(model, seed, training, progress) as runner:
        results, coverage = [], Coverage(runner)
        for number, inputs in enumerate(examples):
            calls = runner.calls
            results.append(examine_example(runner, inputs, trials, tolerance, number=number))
            search(results[-1], coverage, runner.calls - calls)
        results[0].untested += coverage.untested()
        check_keys(tolerance, {n: out for found in results for n, out in found.native.base.items()})
        if samples:
            judge_in_distribution(results, samples)
        main = leading_finding(finding for found in results for finding in found.findings)
        claims = check_claims(results, symmetry_holds=main.verdict == "holds")
        explanation = Explanation.without_search(main)
        if explain and not main.samples and (main.witness is not None or main.cause == "random"):
            explanation = explain_failure(main, results[main.example])
        if explain and (failed := claims.worse_than(main.verdict)):
            explanation = explain_claim(failed, claims, explanation)
    return assemble(results, main, claims, explanation)
