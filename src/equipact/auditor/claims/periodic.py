"""Periodic boundaries: wrapping atoms and doubling the cell describe the same crystal."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.auditor.claims.potential import (
    UNUSABLE,
    NotApplicable,
    PotentialUnderTest,
    Undecidable,
)
from equipact.auditor.report.records import Claim
from equipact.auditor.runner.outputs import Outputs
from equipact.auditor.runner.tensors import as_tensor
from equipact.auditor.verdicts.findings import PLAIN_FAILURE
from equipact.contracts.claims import CLAIMS
from equipact.contracts.leaves import Leaf, flatten
from equipact.groups import Element
from equipact.laws.arrays import (
    like,
    norm,
)

WRAPPING, DOUBLING = CLAIMS["periodic"]
_REMEDIES = {
    WRAPPING: "Wrap the positions first, or use the minimum-image convention.",
    DOUBLING: "Search every periodic image within the cutoff, and sum atomic energies.",
}
_FARTHEST_IMAGE = 3  # cells; beyond a search of the nearest one or two images


def check(potential: PotentialUnderTest) -> Iterator[Claim | NotApplicable]:
    inputs = potential.inputs
    if not any(law.traits.lattice for law in flatten(inputs.contract.inputs).values()):
        raise Undecidable("Declare the input that holds the lattice vectors as `cell`.")
    if potential.cell is None or not potential.periodic_axes():
        yield NotApplicable("Wrapping and doubling: the example has no periodic cell.")
        return
    if len(cells := potential.cells()) > 1:
        raise Undecidable("Give an example with one structure.")
    if any(leaf.law.traits.index_into for leaf in inputs.leaves):
        raise Undecidable("Build the neighbor list inside the model, or a function around it.")
    yield _wrapping(potential, cells[0])
    yield _doubling(potential, cells[0])


def _wrapping(potential: PotentialUnderTest, lattice: Tensor) -> Claim:
    shape, rng = potential.positions.shape, potential.baseline.rng("wrapping")
    jumps = np.zeros((*shape[:-1], len(lattice)))
    for axis in potential.periodic_axes():
        jumps[..., axis] = rng.integers(1 - _FARTHEST_IMAGE, _FARTHEST_IMAGE, size=shape[:-1])
        jumps[..., 0, axis] = _FARTHEST_IMAGE
    found = potential.displaced(torch.from_numpy(jumps) @ lattice)
    return _compare(potential, WRAPPING, potential.baseline.base, found)


def _doubling(potential: PotentialUnderTest, lattice: Tensor) -> Claim:
    axis = min(potential.periodic_axes(), key=lambda i: norm(lattice[i]))
    atom = next((name for name in potential.positions.law.axes if name != "_"), None)
    if atom is None:
        raise Undecidable("Name the atom axis, as in point[atom].")

    def repeated(value: Tensor, axes: tuple[str, ...], shift: Any = 0) -> Tensor:
        return torch.cat([value, value + shift], axes.index(atom)) if atom in axes else value

    def doubled(leaf: Leaf) -> Any:
        if leaf is potential.cell:
            longer = lattice * (1 + (torch.arange(len(lattice)) == axis))[:, None]
            return like(longer.reshape(leaf.shape), leaf.value)
        axes = (along,) if (along := leaf.law.traits.graphs_along) else leaf.law.axes
        if atom not in axes:
            return leaf.value
        shift = lattice[axis] if leaf is potential.positions else 0
        return like(repeated(as_tensor(leaf.value), axes, shift), leaf.value)

    energy, expected = potential.output("energy"), {}
    for name, output in potential.baseline.base.items():
        is_total = name == energy and atom not in output.law.axes
        value = 2 * output.value if is_total else repeated(output.value, output.law.axes)
        expected[name] = replace(output, value=value)
    found = potential.baseline.call(potential.inputs.map(doubled), "the doubled cell")
    return _compare(potential, DOUBLING, expected, found)


def _compare(
    potential: PotentialUnderTest, statement: str, expected: Outputs, found: Outputs
) -> Claim:
    baseline, rounding = potential.baseline, potential.rounding
    errors = baseline.compare(expected, found)
    if baseline.random or not all(np.isfinite(error.norm) for error in errors.values()):
        raise Undecidable(UNUSABLE)
    far = Element(translation=_FARTHEST_IMAGE * potential.cells()[0].abs().sum(0).numpy())
    # Twice the floor, since a doubled cell sums twice the terms. Noise is measured only if needed.
    failures = [
        potential.failure(statement, name, error.defect, error.largest, _REMEDIES[statement])
        for name, error in errors.items()
        if error.norm > 2 * error.storage
        and error.norm > 2 * (error.storage + rounding.noise(name, far))
    ]
    if failures:
        return max(failures, key=lambda failure: failure.verdict == "broken")
    meaningful = (
        error.defect
        for name, error in errors.items()
        if error.defect < PLAIN_FAILURE or not rounding.is_noise(name)
    )
    return Claim(statement, "holds", max(meaningful, default=None))
