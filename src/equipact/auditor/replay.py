"""Measuring a report's witness again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from equipact.auditor.claims.checks import replay_claim
from equipact.auditor.report.records import Witness
from equipact.auditor.runner.inputs import Inputs, read_examples
from equipact.auditor.runner.model import NATIVE, running
from equipact.auditor.search.variations import VARIATIONS, vary
from equipact.auditor.verdicts.baseline import Baseline
from equipact.auditor.verdicts.offgrid import disc_baseline, is_off_grid
from equipact.auditor.verdicts.random_models import defect_in_distribution
from equipact.contracts import Contract
from equipact.errors import InputError
from equipact.groups import Element


def replay(
    witness: Witness | Mapping[str, Any], model: Any, contract: Contract | str, example: Any
) -> float:
    """Measure a report's witness again, and return its defect. Use it to check a repair.

    The witness is `report.witness`, that of one of `report.claims`, or the JSON of either.
    """
    if isinstance(witness, Mapping):
        witness = _from_json(witness)
    if not isinstance(witness, Witness):
        raise InputError("replay takes `report.witness`, which only a report of a failure has.")
    examples = read_examples(contract, example)
    inputs = examples[min(witness.example, len(examples) - 1)]
    with running(model, witness.seed, witness.training) as runner:
        baseline = Baseline(runner, inputs, NATIVE)
        if witness.output not in baseline.base:
            raise InputError(
                f"The witness is about {witness.output}, which the model did not return."
            )
        setting = runner.best_precision(inputs) if witness.float64 else NATIVE
        if witness.statement:
            return replay_claim(witness, Baseline(runner, inputs, setting))
        g = Element.from_dict(witness.element, inputs.contract.group)
        if witness.samples:
            return defect_in_distribution(baseline, g, witness.output, witness.samples)
        beside = _beside(baseline, witness) if witness.nearby else []
        setting = replace(setting, weights="perturbed" if witness.perturbed else "given")
        baselines = [Baseline(runner, place, setting) for place in beside or [inputs]]
        baselines = list(map(disc_baseline, baselines)) if is_off_grid(inputs, g) else baselines
        return max(baseline.trial(g).errors[witness.output].defect for baseline in baselines)


def _from_json(data: Mapping[str, Any]) -> Witness:
    from pydantic import TypeAdapter

    try:
        return TypeAdapter(Witness).validate_python(dict(data))
    except ValueError as error:
        raise InputError(f"This is not a report's witness: {error}") from None


def _beside(baseline: Baseline, witness: Witness) -> list[Inputs]:
    """The inputs, made from the example, on which the witness was found."""
    if witness.variation is None:
        return [baseline.near, *baseline.around_a_decision(witness.output)]
    inputs = baseline.inputs.in_float64() if witness.float64 else baseline.inputs
    known = witness.variation in VARIATIONS
    if not known or (varied := vary(inputs, witness.variation, witness.seed)) is None:
        raise InputError(
            f"The witness needs the example {witness.variation}, which cannot be made from this "
            "one. Pass the example that was audited."
        )
    return [varied]
