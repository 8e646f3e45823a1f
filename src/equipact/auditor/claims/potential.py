"""A model seen as an interatomic potential: what the checks of physical claims share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from equipact.auditor.claims.layout import Layout, last_key
from equipact.auditor.claims.structures import Structure, random_strain
from equipact.auditor.report.records import Claim
from equipact.auditor.runner.calculators import CalculatorFunction
from equipact.auditor.runner.outputs import Output
from equipact.auditor.verdicts.baseline import Baseline
from equipact.auditor.verdicts.tolerance import Tolerance
from equipact.groups.element import Array
from equipact.laws import tensor, voigt

Values: TypeAlias = dict[str, Array]
"""A call's outputs by name."""
Call: TypeAlias = Callable[[Structure], Values]

UNUSABLE = "It needs finite, repeatable outputs."
VACUUM = 25.0  # Å between a fragment and its images: beyond any usual cutoff
_UNITS = {"energy": "eV", "energies": "eV", "forces": "eV/Å", "stress": "eV/Å³"}
_LENGTH = 0.4  # of a bond: forces change by about their own size over this distance
_RATTLE, _STRAIN = 0.05, 0.01  # enough to break a crystal's symmetry; the first is in lengths
_LONE_ATOM_BOND = 2.5  # Å, for an example that has no distance to go by
_VOIGT_PLACES = [[0, 5, 4], [5, 1, 3], [4, 3, 2]]


@dataclass(frozen=True)
class NotApplicable:
    """Why a claim says nothing of this example. It is listed as not tested, unless
    another example tests the claim, or `statement` if that is given. One that leaves out only
    part of a statement is always listed."""

    reason: str
    in_part: bool = False
    statement: str | None = None


Outcome: TypeAlias = Claim | NotApplicable


class Undecidable(Exception):
    """The claim applies but cannot be tested as the model is declared. The text is the remedy."""


class NotFinite(Undecidable):
    """The model gave NaN or infinity, which a pass on another example does not make up for."""


class PotentialUnderTest:
    """Evaluates structures made from one example's atoms, each once.

    `done` is shared by an audit's examples, so that what depends on species alone runs once.
    """

    def __init__(
        self,
        baseline: Baseline,
        tolerances: dict[str, Tolerance] | None = None,
        number: int = 0,
        done: set[object] | None = None,
    ) -> None:
        self.baseline, self.tolerances, self.number = baseline, tolerances or {}, number
        self.layout = Layout(baseline.inputs)
        self.example = self.layout.example
        self.scatters: dict[Structure, dict[str, float]] = {}
        self.verified: set[str] = set()  # the claims that have held on this example so far
        self.untested: list[str] = []  # outputs that a claim had to leave out
        self.done = set() if done is None else done
        self._values: dict[Structure, Values] = {}

    def output(self, quantity: str) -> str | None:
        """The output that holds a quantity: the one that the contract names, or else the one
        with that very name, or else the only one with a fitting law and shape."""
        outputs = self.baseline.base.values()
        fitting = [output.leaf for output in outputs if self._could_hold(quantity, output)]
        if (key := self.baseline.inputs.contract.claim_outputs.get(quantity)) is not None:
            chosen = [leaf for leaf in fitting if leaf.path[:1] == (key,)]
        else:
            chosen = [leaf for leaf in fitting if last_key(leaf) == quantity]
            others = [leaf for leaf in fitting if "virial" not in last_key(leaf)]
            chosen = chosen if chosen or quantity == "energies" else others
        if len(chosen) > 1:
            raise Undecidable(
                f"The {quantity} could be {' or '.join(leaf.name for leaf in chosen)}. Name it in "
                f"the contract, as in claim_outputs={{{quantity!r}: {chosen[-1].path[0]!r}}}."
            )
        return chosen[0].name if chosen else None

    @cached_property
    def names(self) -> dict[str, str]:
        """The output of each quantity that the model has, and that is not in doubt."""
        found = {}
        for quantity in _UNITS:
            try:
                found[quantity] = self.output(quantity)
            except Undecidable:
                continue
        return {quantity: name for quantity, name in found.items() if name}

    def unit(self, name: str) -> str | None:
        return next((_UNITS[quantity] for quantity, n in self.names.items() if n == name), None)

    def require_energy(self) -> str:
        if (name := self.output("energy")) is None:
            raise Undecidable("Return a scalar energy.")
        return name

    def require_any_structure(self) -> None:
        """That the model can be given other atoms and cells than the example's."""
        if self.layout.obstacle:
            raise Undecidable(self.layout.obstacle)

    def require_three_dimensions(self) -> None:
        self.require_any_structure()
        if self.layout.dim != 3:
            raise Undecidable("It needs positions in three dimensions, in Å.")

    def require_repeatable(self) -> None:
        if self.baseline.random:
            raise Undecidable(UNUSABLE)

    def is_new(self, *task: object) -> bool:
        """Whether no earlier example has run this task. It counts as run from now on."""
        new = task not in self.done
        self.done.add(task)
        return new

    @cached_property
    def bond(self) -> float:
        """The usual distance from an atom to its nearest neighbour."""
        if not self.layout.is_one_structure or not np.isfinite(self.example.positions).all():
            return self.baseline.inputs.spacing / _LENGTH
        nearest = self.example.nearest
        apart = nearest[np.isfinite(nearest) & (nearest > 0)]
        return float(np.quantile(apart, 0.5, method="lower")) if len(apart) else _LONE_ATOM_BOND

    @property
    def length(self) -> float:
        return _LENGTH * self.bond

    @cached_property
    def reference(self) -> Structure:
        """The example a little disturbed, since the forces in a perfect crystal are zero."""
        structure, rng = self.example, self.baseline.rng("reference")
        if len(structure) == 1 and structure.pbc.any() and not self.layout.obstacle:
            structure = structure.doubled()
        shift = _RATTLE * self.length * rng.standard_normal(structure.positions.shape)
        return structure.displaced(shift).strained(_STRAIN * random_strain(self.layout.dim, rng))

    def smaller(self, size: int) -> Structure:
        """Part of the reference with about this many atoms, periodic where that can be made."""
        whole = self.reference
        if len(whole) <= size:
            return whole
        if whole.pbc.any() and len(corner := whole.corner(size)) > size / 4:
            return corner
        part = whole.cluster(size)
        return part.in_box(part.positions.max(0) + VACUUM)

    def values(self, structure: Structure, call: Call | None = None) -> Values:
        if structure not in self._values:
            self._values[structure] = (call or self.call)(structure)
        return self._values[structure]

    def call(self, structure: Structure) -> Values:
        occasion = f"a structure of {len(structure)} of the example's atoms"
        found = self.baseline.call(self.layout.inputs_for(structure), occasion)
        values = {
            name: output.value.numpy() * 1.0
            for name, output in found.items()
            if name in self.baseline.base
        }
        energy, forces = (values.get(self.names.get(q, ""), 0.0) for q in ("energy", "forces"))
        # A repulsive wall may overflow.
        if np.sum(energy) != np.inf and not np.isfinite(np.append(energy, forces)).all():
            raise NotFinite(f"The energy or forces are not finite for {occasion}. {UNUSABLE}")
        return values

    def forget(self) -> None:
        """Put the model's attributes and buffers back as they were before the audit."""
        runner, setting = self.baseline.runner, self.baseline.setting
        runner.prepare(setting)
        runner.weights.apply(setting.double, setting.weights)
        if isinstance(runner.run, CalculatorFunction):
            runner.run.restore()

    def energy(self, structure: Structure) -> float:
        """Energies for each atom, or for each structure of a batch, add up to it."""
        return float(self.values(structure)[self.require_energy()].sum())

    def forces(self, structure: Structure) -> Array:
        """Zeros for a model that returns none."""
        found = self.values(structure).get(self.names.get("forces", ""))
        shape = structure.positions.shape
        return np.zeros(shape) if found is None else found.reshape(shape)

    def stress(self, structure: Structure) -> Array:
        """(3, 3). Zeros for a model that returns none."""
        found = self.values(structure).get(self.names.get("stress", ""), np.zeros(9)).flatten()
        return found[_VOIGT_PLACES] if len(found) == 6 else found.reshape(3, 3)

    def size(self, name: str, structure: Structure) -> float:
        """What an error in this output is relative to. An energy's is its rate of change."""
        force = float(np.linalg.norm(self.forces(structure)))
        stress = float(np.linalg.norm(self.stress(structure)))
        energy = force * self.length + stress * structure.volume
        sizes = {"energy": energy, "energies": energy, "forces": force or energy / self.length}
        sizes["stress"] = energy / (structure.volume or 1.0)
        own = next((sizes[quantity] for quantity, n in self.names.items() if n == name), 0.0)
        return own or self.baseline.size[name]

    def _could_hold(self, quantity: str, output: Output) -> bool:
        if quantity == "forces":
            return is_force(output) and output.leaf.shape == self.layout.positions.shape
        if quantity == "stress":
            is_tensor = output.law.bare in (voigt, tensor(2))
            return is_tensor and output.value.numel() in (6, 9) and self.layout.dim == 3
        assert quantity in ("energy", "energies"), quantity
        return output.law.traits.invariant


def is_force(output: Output) -> bool:
    """Whether the output has a force's law."""
    return output.law.traits.direction and not output.law.traits.odd
