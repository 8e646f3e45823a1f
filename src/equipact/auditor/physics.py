"""A potential's claims beside symmetry: conservative forces, and periodic boundaries."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.auditor.findings import PLAIN_FAILURE
from equipact.auditor.outputs import Outputs
from equipact.auditor.report import Claim
from equipact.auditor.rounding import Rounding
from equipact.auditor.survey import Survey
from equipact.auditor.tolerance import Tolerance
from equipact.auditor.values import as_tensor, like, norm
from equipact.contracts.leaves import Leaf, flatten
from equipact.errors import ContractError
from equipact.groups import Element
from equipact.laws import cell, point, scalar, vector
from equipact.laws.structure import Batch, Index

GRADIENT = "forces are minus the energy's gradient"
WRAPPING = "wrapping atoms changes nothing"
DOUBLING = "doubling the cell changes nothing"
_UNUSABLE = "It needs finite, repeatable outputs."
_STEPS = (1e-1, 1e-2, 1e-3, 1e-4)


class Potential:
    """Tests at a point near the example, since the forces in a perfect crystal are zero."""

    def __init__(self, survey: Survey, tolerances: dict[str, Tolerance]) -> None:
        self.survey = Survey(survey.subject, survey.near, survey.setting)
        self.rounding, self.tolerances = Rounding(self.survey), tolerances
        self.inputs = self.survey.inputs
        clouds = [leaf for leaf in self.inputs.arrays if leaf.law.bare == point]
        if len(clouds) != 1:
            raise ContractError("claims: a potential needs exactly one input with the law point.")
        self.positions = clouds[0]
        self.cell = next((leaf for leaf in self.inputs.arrays if leaf.law.bare == cell), None)
        # Of several that could be meant, such as an energy and a charge, the name decides.
        outputs = sorted(
            self.survey.base.items(), key=lambda item: not re.search("(?i)energ|force", item[0])
        )
        totals = (n for n, r in outputs if r.law.bare == scalar and set(r.law.axes) <= {"_"})
        arrows = (n for n, r in outputs if r.law.bare == vector and r.leaf.shape == clouds[0].shape)
        self.total, self.forces = next(totals, None), next(arrows, None)
        # Energies for each atom add up to the energy.
        scalars = [name for name, reading in outputs if reading.law.bare == scalar]
        named = [name for name in scalars if "energ" in name.casefold()] or scalars
        self.energy = self.total if self.total in named else next(iter(named), None)

    def claims(self) -> Iterator[Claim | str]:
        """Each claim, or a sentence on why it does not apply to this example."""
        wanted = self.inputs.contract.claims
        if "conservative" in wanted:
            yield self._conservative()
        if "periodic" in wanted:
            yield from self._periodic()

    def _conservative(self) -> Claim | str:
        if self.energy and self.forces:
            return self._gradient(self.energy, self.forces)
        if all(reading.law.bare != vector for reading in self.survey.base.values()):
            return f"Whether {GRADIENT}: the model returns no forces."
        remedy = "Return a scalar energy, and forces of the positions' shape."
        return Claim(GRADIENT, "inconclusive", None, remedy)

    def _periodic(self) -> list[Claim | str]:
        if all(law.bare != cell for law in flatten(self.inputs.contract.inputs).values()):
            remedy = "Declare the input that holds the lattice vectors as `cell`."
        elif self.cell is None or not self._periodic_axes():
            return ["Wrapping and doubling: the example has no periodic cell."]
        elif len(cells := self._cells()) > 1:
            remedy = "Give an example with one structure."
        elif any(isinstance(leaf.law.bare, Index) for leaf in self.inputs.leaves):
            remedy = "Build the neighbour list inside the model, or a function around it."
        else:
            return [self._wrapping(cells[0]), self._doubling(cells[0])]
        return [Claim(name, "inconclusive", None, remedy) for name in (WRAPPING, DOUBLING)]

    def _gradient(self, energy: str, forces: str) -> Claim:
        """The energy's change along a short path against the work done, by Simpson's rule."""
        survey, force = self.survey, self.survey.base[forces].value
        if not (survey.is_finite(energy) and norm(force) > 0) or survey.random:
            return Claim(GRADIENT, "inconclusive", None, _UNUSABLE)
        noise = 4 * survey.eps[energy] * norm(survey.base[energy].value)
        noise += self.rounding.noise(energy) / 4
        slack = self.rounding.noise(forces) / norm(force) + 1e-9
        random = torch.from_numpy(survey.rng("work").standard_normal((2, *force.shape)))
        results = []
        for direction in (force, *random):
            unit = direction / norm(direction)
            paths = []
            for share in _STEPS:
                step = share * self.inputs.spacing
                behind, ahead = (self._displaced(sign * step * unit) for sign in (-1, 1))
                ends = float(((behind[forces].value + ahead[forces].value) * unit).sum())
                middle = float((force * unit).sum())
                rise = float((ahead[energy].value - behind[energy].value).sum())
                scale = 2 * step * norm(force)
                floor = (noise + step * abs(ends - 2 * middle)) / scale + slack
                paths.append((floor, abs(rise + step * (ends + 4 * middle) / 3) / scale))
            # A real mismatch shows at every step. A jump at a cut-off shows only at long ones.
            best, second = sorted(paths)[:2]
            results.append(second if best[1] > best[0] and second[1] < best[1] / 3 else best)
        if not np.isfinite(results).all():
            return Claim(GRADIENT, "inconclusive", None, _UNUSABLE)
        floor, defect = max(results, key=lambda result: result[1] - result[0])
        if defect > floor:
            return self._failed(GRADIENT, forces, defect, defect * norm(force))
        if floor > 0.05:
            return Claim(GRADIENT, "inconclusive", defect, "The energy is too coarsely rounded.")
        return Claim(GRADIENT, "holds", max(defect for _, defect in results))

    def _wrapping(self, lattice: Tensor) -> Claim:
        shape, rng = self.positions.shape, self.survey.rng("wrapping")
        jumps = np.zeros((*shape[:-1], len(lattice)))
        for axis in self._periodic_axes():
            jumps[..., axis] = rng.integers(-2, 3, size=shape[:-1])
            jumps[..., 0, axis] = 3
        found = self._displaced(torch.from_numpy(jumps) @ lattice)
        return self._compare(WRAPPING, self.survey.base, found, lattice)

    def _doubling(self, lattice: Tensor) -> Claim:
        axis = min(self._periodic_axes(), key=lambda i: norm(lattice[i]))
        atom = next((name for name in self.positions.law.axes if name != "_"), None)

        def repeated(value: Tensor, axes: tuple[str, ...], shift: Any = 0) -> Tensor:
            return torch.cat([value, value + shift], axes.index(atom)) if atom in axes else value

        def doubled(leaf: Leaf) -> Any:
            if leaf is self.cell:
                longer = lattice * (1 + (torch.arange(len(lattice)) == axis))[:, None]
                return like(longer.reshape(leaf.shape), leaf.value)
            axes = (leaf.law.axis,) if isinstance(leaf.law, Batch) else leaf.law.axes
            if atom not in axes:
                return leaf.value
            shift = lattice[axis] if leaf is self.positions else 0
            return like(repeated(as_tensor(leaf.value), axes, shift), leaf.value)

        if atom is None:
            return Claim(DOUBLING, "inconclusive", None, "Name the atom axis, as in point[atom].")
        expected = {
            name: replace(r, value=repeated(r.value, r.law.axes) * (2 if name == self.total else 1))
            for name, r in self.survey.base.items()
        }
        found = self.survey.call(self.inputs.map(doubled), "the doubled cell")
        return self._compare(DOUBLING, expected, found, lattice)

    def _compare(self, claim: str, expected: Outputs, found: Outputs, lattice: Tensor) -> Claim:
        gaps = self.survey.gaps(expected, found)
        if self.survey.random or not all(np.isfinite(gap.norm) for gap in gaps.values()):
            return Claim(claim, "inconclusive", None, _UNUSABLE)
        far = Element(translation=3 * lattice.abs().sum(0).numpy())
        failures = [
            self._failed(claim, name, gap.defect, gap.largest)
            for name, gap in gaps.items()
            if gap.norm > 2 * gap.storage
            and gap.norm > 2 * (gap.storage + self.rounding.noise(name, far))
        ]
        failures.sort(key=lambda failure: failure.verdict != "broken")
        if failures:
            return failures[0]
        telling = (
            gap.defect
            for name, gap in gaps.items()
            if gap.defect < PLAIN_FAILURE or not self.rounding.is_noise(name)
        )
        return Claim(claim, "holds", max(telling, default=None))

    def _failed(self, claim: str, output: str, defect: float, largest: float) -> Claim:
        tolerance = self.tolerances.get(output)
        if tolerance and tolerance.accepts(defect, largest):
            return Claim(claim, "approximate", defect, f"Within {tolerance}.")
        remedies = {
            GRADIENT: "Dynamics will not conserve energy. Take the forces from autograd.",
            WRAPPING: "Wrap the positions first, or take distances through the cell.",
            DOUBLING: "Search every periodic image within the cut-off, and sum atomic energies.",
        }
        return Claim(claim, "broken", defect, f"{output} is off. {remedies[claim]}")

    def _displaced(self, shift: Tensor) -> Outputs:
        def move(leaf: Leaf) -> Any:
            moves = leaf is self.positions
            return like(as_tensor(leaf.value) + shift, leaf.value) if moves else leaf.value

        return self.survey.call(self.inputs.map(move), "displaced atoms")

    def _cells(self) -> Tensor:
        assert self.cell is not None
        return as_tensor(self.cell.value).double().reshape(-1, *self.cell.shape[-2:])

    def _periodic_axes(self) -> list[int]:
        rows = self._cells().any(-1).any(0).numpy()
        return np.flatnonzero(rows & getattr(self.inputs.nesting, "pbc", True)).tolist()
