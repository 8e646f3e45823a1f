"""A model seen as an interatomic potential: what the checks of physical claims share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from equipact.auditor.report.records import Claim
from equipact.auditor.runner.outputs import Output, Outputs
from equipact.auditor.runner.tensors import as_tensor
from equipact.auditor.verdicts.baseline import Baseline
from equipact.auditor.verdicts.rounding import Rounding
from equipact.auditor.verdicts.tolerance import Tolerance
from equipact.contracts.leaves import Leaf
from equipact.errors import ContractError
from equipact.laws.arrays import (
    like,
)

UNUSABLE = "It needs finite, repeatable outputs."


@dataclass(frozen=True)
class NotApplicable:
    """Why a claim says nothing of this example. It is listed as not tested."""

    reason: str


class Undecidable(Exception):
    """The claim applies but cannot be tested as the model is declared. The text is the remedy."""


class PotentialUnderTest:
    """It is tested near the example, since the forces in a perfect crystal are zero."""

    def __init__(self, example: Baseline, tolerances: dict[str, Tolerance]) -> None:
        self.baseline = Baseline(example.runner, example.near, example.setting)
        self.rounding, self.tolerances = Rounding(self.baseline), tolerances
        self.inputs = self.baseline.inputs
        clouds = [leaf for leaf in self.inputs.arrays if leaf.law.traits.position]
        if len(clouds) != 1:
            raise ContractError("claims: a potential needs exactly one input with the law point.")
        self.positions = clouds[0]
        self.cell = next((leaf for leaf in self.inputs.arrays if leaf.law.traits.lattice), None)

    def output(self, quantity: str) -> str | None:
        """The output that holds a quantity: the one that the contract names, or else the one
        with that very name, or else the only one with a fitting law and shape."""
        outputs = self.baseline.base.values()
        fitting = [output.leaf for output in outputs if self._could_hold(quantity, output)]
        if (key := self.inputs.contract.claim_outputs.get(quantity)) is not None:
            chosen = [leaf for leaf in fitting if leaf.path[:1] == (key,)]
        else:
            chosen = [leaf for leaf in fitting if _last_key(leaf) == quantity] or fitting
        if len(chosen) > 1:
            raise Undecidable(
                f"The {quantity} could be {' or '.join(leaf.name for leaf in chosen)}. Name it in "
                f"the contract, as in claim_outputs={{{quantity!r}: {chosen[-1].path[0]!r}}}."
            )
        return chosen[0].name if chosen else None

    def displaced(self, shift: Tensor) -> Outputs:
        def move(leaf: Leaf) -> Any:
            moves = leaf is self.positions
            return like(as_tensor(leaf.value) + shift, leaf.value) if moves else leaf.value

        return self.baseline.call(self.inputs.map(move), "displaced atoms")

    def cells(self) -> Tensor:
        assert self.cell is not None
        return as_tensor(self.cell.value).double().reshape(-1, *self.cell.shape[-2:])

    def periodic_axes(self) -> list[int]:
        rows = self.cells().any(-1).any(0).numpy()
        return np.flatnonzero(rows & getattr(self.inputs.nesting, "pbc", True)).tolist()

    def failure(
        self, statement: str, output: str, defect: float, largest: float, remedy: str
    ) -> Claim:
        """An error above rounding: `approximate` within the output's tolerance, else `broken`."""
        tolerance = self.tolerances.get(output)
        if tolerance and tolerance.accepts(defect, largest):
            return Claim(statement, "approximate", defect, f"Within {tolerance}.")
        return Claim(statement, "broken", defect, f"{output} is off. {remedy}")

    def _could_hold(self, quantity: str, output: Output) -> bool:
        if quantity == "energy":  # energies for each atom add up to it
            return output.law.traits.invariant
        return is_force(output) and output.leaf.shape == self.positions.shape


def is_force(output: Output) -> bool:
    """Whether the output has a force's law."""
    return output.law.traits.direction and not output.law.traits.odd


def _last_key(leaf: Leaf) -> str:
    return str(leaf.path[-1]).casefold() if leaf.path else ""
