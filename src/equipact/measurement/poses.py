"""Which poses each example is shown in, within a budget of model calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from equipact.contracts import Contract
from equipact.contracts.context import REWRITES, rewrite_kinds
from equipact.contracts.leaves import flatten
from equipact.errors import InputError
from equipact.groups import Domain, Element, Factor, Group, HaarSampler, Lorentz, Shift

_ALWAYS_LISTED = 8  # No more calls than drawing from the group would take.
_MIN_EXAMPLES = 20  # A larger finite group is listed only if that leaves calls for this many.
_MAX_DRAWS = 32  # In one round, whose outputs the split by order keeps in memory.
_MAX_ROUNDS = 32  # A thousand draws give an example's own error to 2%.
_DRAWS_PER_APART = 2
_DRAWS_WITH_MARGIN = 4  # A pixel counts only if two draws leave it clear of the margin.
_RAPIDITY = 1.0  # 76% of the speed of light, where components grow by up to e.
_SPARE_CALLS = 1  # The first call is repeated for a model that differentiates its weights.


@dataclass(frozen=True)
class Apart:
    """A factor with no uniform distribution, which is tried at a stated `size`."""

    factor: Factor
    size: str
    draw: Callable[[np.random.Generator, Domain], Element]


@dataclass(frozen=True)
class Plan:
    """A pose is `listed[s] · rotation · inner[-1] ··· inner[0]`, which is Haar-distributed.

    A round takes every listed element with each of `draws` random choices of the rest. They are
    all of a small finite group, or else the identity and one reflection. In this order, redrawing
    a factor under which the model is exact changes nothing, whatever the others do.
    """

    group: Group
    sampler: HaarSampler | None
    is_listed: bool
    inner: tuple[Group, ...]
    apart: tuple[Apart, ...]
    draws: int = 1
    rounds: int = 1

    @classmethod
    def of(cls, contract: Contract, budget: int) -> Plan:
        group = contract.group
        # A cyclic shift has no meaning on an image that was rotated off its grid.
        sampler = HaarSampler.of(group, [(1,) * (group.dim or 2)] * group.has("shift"))
        count = 0 if sampler is None or sampler.listed is None else len(sampler.listed)
        is_listed = 0 < count <= max(_ALWAYS_LISTED, budget // _MIN_EXAMPLES)
        inner = tuple(f for f in reversed(group.factors) if f.kind in ("permutation", "shift"))
        plan = cls(group, sampler, is_listed, inner, tuple(_apart(contract, sampler)))
        plan = replace(plan, draws=_DRAWS_WITH_MARGIN if group.margin else 1 + plan.is_random)
        if not plan.examples_within(budget):
            raise InputError(
                f"Under {group} one example takes {plan.budget_for(1)} model calls, and the "
                f"budget is {budget}. Raise the budget."
            )
        return plan

    def examples_within(self, budget: int) -> int:
        return (budget - _SPARE_CALLS) // self.calls

    def budget_for(self, examples: int) -> int:
        return examples * self.calls + _SPARE_CALLS

    def filling(self, budget: int, examples: int) -> Plan:
        """The plan with the most poses that the budget allows for this many examples."""
        plans = (
            replace(self, draws=draws, rounds=rounds)
            for draws in range(self.draws, (_MAX_DRAWS if self.is_random else 1) + 1)
            for rounds in range(1, (_MAX_ROUNDS if self.is_random or self.apart else 1) + 1)
        )
        within = (plan for plan in plans if plan.examples_within(budget) >= examples)
        # Each round spends one draw on its own mean.
        return max(within, key=lambda p: (max(1, p.draws - 1) * p.rounds, p.draws), default=self)

    @property
    def has_rotations(self) -> bool:
        return self.sampler is not None and self.sampler.has_rotations

    @property
    def draws_rotations(self) -> bool:
        return self.has_rotations and not self.is_listed

    @property
    def is_random(self) -> bool:
        return self.draws_rotations or bool(self.inner)

    @property
    def redrawn(self) -> int:
        """How many inner factors need calls of their own, to tell them from the next ones."""
        return max(0, len(self.inner) - (not self.has_rotations))

    @property
    def apart_draws(self) -> int:
        return max(1, self.draws // _DRAWS_PER_APART)

    @property
    def poses(self) -> int:
        return self.rounds * self.draws * len(self.listed)

    @property
    def calls(self) -> int:
        """For one example. Where nothing is drawn, the first pose is the example as it came."""
        extra = self.redrawn * (self.draws - 1) + len(self.apart) * self.apart_draws
        return 1 + self.poses + self.rounds * (extra - (not self.is_random))

    @cached_property
    def listed(self) -> list[Element]:
        """The identity comes first."""
        if self.sampler is None:
            return [Element()]
        if self.is_listed and self.sampler.listed is not None:
            return [Element(), *map(Element, self.sampler.listed[1:])]
        mirror = self.sampler.mirror
        return [Element()] if mirror is None else [Element(), Element(mirror)]

    @property
    def is_off_grid(self) -> bool:
        if self.sampler is None:
            return False
        return self.sampler.listed is None or not all(
            Element(m).on_grid for m in self.sampler.listed
        )

    def draw(self, rng: np.random.Generator, domain: Domain) -> list[Element]:
        """One element of each inner factor, and last a rotation."""
        parts = [_uniform(factor, rng, domain) for factor in self.inner]
        if self.sampler is None or not self.draws_rotations:
            return [*parts, Element()]
        return [*parts, Element(self.sampler.rotations(1, rng)[0])]


def _uniform(factor: Group, rng: np.random.Generator, domain: Domain) -> Element:
    if isinstance(factor, Shift):
        counts = (max(1, side // factor.step) for side in domain.canvas or (1,) * (factor.dim or 2))
        shift = tuple(factor.step * int(rng.integers(count)) for count in counts)
        if factor.margin and not any(shift):  # once round the image, so that the margin applies
            shift = domain.canvas or shift
        return Element(shift=shift, canvas=domain.canvas)
    (axis,) = factor.permuted_axes
    graphs = domain.graphs[axis]
    order = np.empty(len(graphs), dtype=int)
    order[np.argsort(graphs, kind="stable")] = np.lexsort((rng.random(len(graphs)), graphs))
    return Element(permutations={axis: order})


def _apart(contract: Contract, sampler: HaarSampler | None) -> Iterator[Apart]:
    group = contract.group

    def translation(rng: np.random.Generator, domain: Domain) -> Element:
        direction = rng.normal(size=group.dim or 1)
        return Element(translation=domain.length * direction / np.linalg.norm(direction))

    def probe_of(factor: Group) -> Callable[[np.random.Generator, Domain], Element]:
        return lambda rng, domain: factor.probes(rng, domain, 1)[-1].element

    def boost(rng: np.random.Generator, _: Domain) -> Element:
        return Lorentz.boost(_RAPIDITY, rng.normal(size=3))

    def rewrite_of(kind: str) -> Callable[[np.random.Generator, Domain], Element]:
        return lambda rng, _: Element(rewrite=(kind, int(rng.integers(REWRITES))))

    for kind in rewrite_kinds(flatten(contract.inputs).values()):
        size = (
            "refilled with other values" if kind == "padding" else "reversed in all or some inputs"
        )
        yield Apart(Factor(kind), size, rewrite_of(kind))
    for factor in group.factors:
        if factor == Lorentz:
            yield Apart(Factor("boost"), f"of rapidity {_RAPIDITY:g}", boost)
        elif factor.kind == "translation":
            yield Apart(factor.label, "by the example's RMS radius", translation)
        elif factor.kind == "scale":
            yield Apart(
                factor.label, "by 2 or 1/2", lambda rng, _: Element(scale=rng.choice([0.5, 2.0]))
            )
        elif factor.kind == "linear" and sampler is None:
            yield Apart(factor.label, f"a random element of {factor}", probe_of(factor))
