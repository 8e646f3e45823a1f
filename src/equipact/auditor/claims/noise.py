"""How much of a difference between two calls rounding explains. It is measured, not assumed."""

import itertools

import numpy as np

from equipact.auditor.claims.potential import Call, PotentialUnderTest, Values
from equipact.auditor.claims.structures import (
    Structure,
    random_displacement,
    random_strain,
    with_longest_one,
)
from equipact.auditor.runner.tensors import ULPS
from equipact.groups.element import Array
from equipact.laws.arrays import EPS32

MARGIN = 20  # times the scatter, which is itself estimated from few calls
# Uneven, or a coarsely rounded output could rise by the same whole number of steps each time.
_PLACES = np.array([0, 1.0, 2.3, 3.2, 4.7, 5.8, 6.6, 8.0])
_STEP = 1e-5  # in lengths: it changes float32's last bits, and little else
_GROWTH, _LONGEST = 3, 0.1  # of a step that has not yet moved a coarsely rounded output
_FLOAT64_SHARE = 1e-12  # of an output's size: what a long float64 computation can lose


def storage_error(potential: PotentialUnderTest, name: str, structure: Structure) -> float:
    """What storing an entry of the output costs. It is known without a call."""
    entry = float(np.abs(potential.values(structure)[name]).max(initial=0))
    last_bits = ULPS * potential.baseline.eps[name] * entry
    return last_bits + _FLOAT64_SHARE * potential.size(name, structure)


def scatter(
    potential: PotentialUnderTest,
    name: str,
    structure: Structure,
    call: Call | None = None,
) -> float:
    """How far an entry of the output strays from a smooth curve, close to this structure."""
    if structure not in potential.scatters:
        potential.scatters[structure] = _measure(potential, structure, call or potential.call)
    return potential.scatters[structure].get(name, 0.0)


def is_single_precision(potential: PotentialUnderTest, structure: Structure) -> bool:
    """Whether any step of the model is in float32, whatever type it returns."""
    return any(
        potential.baseline.eps[name] >= EPS32
        or scatter(potential, name, structure) > EPS32 / 1e3 * potential.size(name, structure)
        for name in potential.names.values()
        if name in potential.values(structure)
    )


def deviations(places: Array, values: Array) -> Array:
    """By how much each rise between neighbouring samples differs from that of a parabola.

    The parabola is fitted by medians (Theil-Sen), so one jump does not move it. `values` is
    (samples, entries), and the result is the largest over the entries, (samples - 1,).
    """
    widths, middles = np.diff(places)[:, None], (places[1:] + places[:-1])[:, None] / 2
    slopes = np.diff(values, axis=0) / widths
    i, j = np.array(list(itertools.combinations(range(len(slopes)), 2))).T
    slopes = slopes - np.median((slopes[j] - slopes[i]) / (middles[j] - middles[i]), 0) * middles
    return np.asarray(np.abs((slopes - np.median(slopes, 0)) * widths).max(1, initial=0))


def _measure(potential: PotentialUnderTest, structure: Structure, call: Call) -> dict[str, float]:
    rng, length = potential.baseline.rng("noise"), potential.length
    start = potential.values(structure)
    # Partly along the forces, so that the energy is sure to change.
    shift = with_longest_one(np.nan_to_num(potential.forces(structure)))
    shift = length * (shift + random_displacement(structure, rng)) / 2
    reach = max(float(np.nanmax(np.abs(structure.positions))), length)
    strain = length / reach * random_strain(potential.layout.dim, rng)

    def at(step: float) -> Values:
        return call(structure.displaced(step * shift).strained(step * strain))

    step = max(_STEP, 2 * ULPS * EPS32 * reach / length)
    line = [start, *(at(step * place) for place in _PLACES[1:])]
    found, unmoved = {}, set()
    for name, value in start.items():
        if any(name not in values or values[name].shape != value.shape for values in line):
            continue
        rows = np.nan_to_num([values[name].real.flatten() for values in line])
        # The largest deviation may be a real jump, as at a hard cutoff.
        found[name] = float(np.sort(deviations(_PLACES, rows))[-2])
        rises = np.abs(np.diff(rows, axis=0)).max(1, initial=0)
        if name in potential.names.values() and np.median(rises) == 0:
            found[name] = rises[rises > 0].min() / 2 if rises.any() else 0.0
            unmoved |= set() if rises.any() or not value.any() else {name}
    # An output that has not moved is coarsely rounded, and its first change shows how coarsely.
    step *= _PLACES[-1]
    while unmoved and (step := step * _GROWTH) < _LONGEST:
        values = at(step)
        for name in unmoved & values.keys():
            if change := float(np.abs(np.nan_to_num(values[name] - start[name])).max()):
                found[name] = change / _GROWTH
                unmoved.remove(name)
    return found
