"""`audit` and `replay`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

from equipact.auditor.assemble import assemble
from equipact.auditor.examination import examine_example
from equipact.auditor.inputs import Inputs
from equipact.auditor.offgrid import disc_survey, is_off_grid
from equipact.auditor.report import Report, Witness
from equipact.auditor.subject import NATIVE, borrowed
from equipact.auditor.survey import Survey
from equipact.auditor.tolerance import Tolerances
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
    with borrowed(model, seed, training) as subject:
        subject.progress = progress
        examinations = [examine_example(subject, inputs, trials, tolerance) for inputs in examples]
        return assemble(examinations, tolerance, training, explain)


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
    with borrowed(model, witness.seed, witness.training) as subject:
        survey = Survey(subject, inputs, NATIVE)
        if witness.output not in survey.base:
            raise InputError(
                f"The witness is about {witness.output}, which the model did not return."
            )
        beside = [survey.near, *survey.around_a_decision(witness.output)] if witness.nearby else []
        setting = subject.best_precision(inputs) if witness.float64 else NATIVE
        setting = replace(setting, weights="perturbed" if witness.perturbed else "given")
        surveys = [Survey(subject, place, setting) for place in beside or [inputs]]
        surveys = list(map(disc_survey, surveys)) if is_off_grid(inputs, g) else surveys
        return max(survey.trial(g).gaps[witness.output].defect for survey in surveys)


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
