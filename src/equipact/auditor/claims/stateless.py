"""A model that is reused as in dynamics gives what a fresh one gives."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np

from equipact.auditor.claims.judging import (
    Mismatch,
    compare,
    conclude,
    differences,
    is_beyond_tolerance,
)
from equipact.auditor.claims.potential import (
    VACUUM,
    NotApplicable,
    NotFinite,
    Outcome,
    PotentialUnderTest,
    Values,
)
from equipact.auditor.claims.structures import Structure, random_strain
from equipact.auditor.runner.calculators import CalculatorFunction
from equipact.contracts.claims import CLAIMS
from equipact.errors import ModelError

History = tuple[list[Structure], dict[int, str]]
"""Structures in order, and a description of each step that is compared."""

(REUSE,) = CLAIMS["stateless"]
_REMEDY = (
    "The model keeps something from an earlier call. Rebuild a neighbor list when the cell or the "
    "species change, or when an atom has moved by half the skin since the list was built."
)
_FEW = 16  # atoms
_EXPANDED = 0.4  # a strain that takes whole shells of neighbours beyond any usual skin
_TINY_STEP, _SMALL_STRAIN = 2e-4, 2e-3  # one step of dynamics, in lengths; one of a barostat
# Two rows of atoms approach, in Å. Each step is below half of any usual skin, and their sum is
# above it. The rows are inclined, so that some pair is about to enter the cutoff at every step.
_ROW, _INCLINE, _STEP, _STEPS = 7, 0.55, 0.09, 20
_COMPARED_STEPS = (7, 10, 13, 15, 17, 19, 20)
_LEAST_GAP = 1.5


def check(potential: PotentialUnderTest) -> Iterator[Outcome]:
    potential.require_three_dimensions()
    try:
        found = _compare(potential, *_simulation(potential, potential.smaller(_FEW), _EXPANDED))
    except ModelError:  # it may need a large cell, or a neighbour for every atom
        found = _compare(potential, *_simulation(potential, potential.reference, _SMALL_STRAIN))
    failed = any(is_beyond_tolerance(potential, mismatch) for mismatch in found)
    if not failed and potential.is_new("collision"):
        try:
            found += _compare(potential, *_collision(potential))
        except ModelError as error:
            yield NotApplicable(f"Reuse while atoms enter the cutoff. {error!s:.150}", True)
    # Without random draws, two calls that differ on one input are this claim's failure.
    if potential.baseline.runner.draws_random_numbers or not any(m.fails for m in found):
        potential.require_repeatable()
    yield conclude(potential, REUSE, found)


def residuals(potential: PotentialUnderTest, history: Sequence[Structure]) -> Values:
    reused = _reused(potential, history)[-1]
    found = [differences(fresh(potential, history[-1]), reused) for fresh in (_restored, _resized)]
    return {
        name: max((errors.get(name, 0 * first) for errors in found), key=np.linalg.norm)
        for name, first in found[0].items()
    }


def _simulation(potential: PotentialUnderTest, start: Structure, expansion: float) -> History:
    """The moves of a simulation, one after another."""
    rng, periodic = potential.baseline.rng("reuse"), start.pbc.any()
    expanded = start.strained(expansion * np.eye(3))
    history = [expanded if periodic else replace(expanded, cell=start.cell)]
    tests, first_atom = {}, np.eye(len(start), 1)

    def add(structure: Structure, move: str) -> None:
        tests[len(history)] = f"a reused model after {move}"
        history.append(structure)

    add(start, "a compression")
    if periodic:
        add(start.strained(_SMALL_STRAIN * random_strain(3, rng)), "a small strain")
        add(replace(history[-1], cell=start.cell), "a change of the cell alone")
        add(history[-1].displaced(first_atom * start.lattice[0]), "an atom was wrapped")
    species = potential.layout.species[start.source]
    if other := int((species != species[0]).argmax()):
        source = start.source.copy()
        source[[0, other]] = source[[other, 0]]
        add(replace(history[-1], source=source), "a swap of two species")
    for axis in np.eye(3)[:2]:
        add(history[-1].displaced(_TINY_STEP * potential.length * first_atom * axis), "a tiny step")
    return history, tests


def _collision(potential: PotentialUnderTest) -> History:
    gap, places = max(potential.bond, _LEAST_GAP), np.arange(_ROW)
    heights = (gap + _INCLINE * places) / 2
    top = heights.max() + _STEP * _STEPS
    sides = np.array([_ROW * gap, 2 * top, 0]) + VACUUM
    source = np.resize(np.unique(potential.layout.species), 2 * _ROW)
    history = []
    for step in range(_STEPS + 1):
        half = heights + _STEP * (_STEPS - step)
        x, y = np.tile(gap * places, 2), top + np.append(half, -half)
        positions = 1 + np.stack([x, y, np.zeros(2 * _ROW)], 1)
        history.append(replace(potential.example, positions=positions, source=source).in_box(sides))
    tests = {step: f"a reused model after {step} steps of {_STEP} Å" for step in _COMPARED_STEPS}
    return history, tests


def _compare(
    potential: PotentialUnderTest, history: Sequence[Structure], tests: dict[int, str]
) -> list[Mismatch]:
    """Run the history, and compare the steps that `tests` describes with a fresh model's."""
    reused, found = _reused(potential, history), []
    for fresh, steps in ((_restored, sorted(tests)), (_resized, [max(tests)])):
        call = partial(fresh, potential)
        twins = {step: replace(history[step]) for step in steps}  # each is evaluated anew
        errors = {k: differences(potential.values(twins[k], call), reused[k]) for k in steps}
        sizes = {k: sum(map(np.linalg.norm, errors[k].values())) for k in steps}
        # The first large error tells which move the model missed.
        steps.sort(key={k: size < max(sizes.values()) / 2 for k, size in sizes.items()}.__getitem__)
        for step in steps:
            pair = [twins[steps[0]], twins[step]]  # the noise of the first mostly covers the rest
            mismatches = compare(potential, pair, errors[step], tests[step], _REMEDY, call)
            found += [replace(mismatch, structures=history[: step + 1]) for mismatch in mismatches]
            if any(is_beyond_tolerance(potential, mismatch) for mismatch in mismatches):
                return found
    return found


def _reused(potential: PotentialUnderTest, history: Sequence[Structure]) -> list[Values]:
    model = potential.baseline.runner.run
    _call_on_another_size(potential, history[0])
    potential.forget()
    with model.reused() if isinstance(model, CalculatorFunction) else nullcontext():
        return [potential.call(structure) for structure in history]


def _restored(potential: PotentialUnderTest, structure: Structure) -> Values:
    potential.forget()
    return potential.call(structure)


def _resized(potential: PotentialUnderTest, structure: Structure) -> Values:
    """What a closure or a nested object keeps outlasts `forget`, but seldom a change of size."""
    if not _call_on_another_size(potential, structure):
        potential.forget()
    return potential.call(structure)


def _call_on_another_size(potential: PotentialUnderTest, structure: Structure) -> bool:
    try:
        potential.call(structure.select(np.arange(len(structure) - 1 or 1)))
    except (ModelError, NotFinite):
        return False
    return True
