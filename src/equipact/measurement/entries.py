"""Which entries of an output are compared, and the mean squares that one example gives."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.auditor.runner.outputs import Output, radius
from equipact.contracts.comparison import Difference
from equipact.groups import Group
from equipact.groups.element import Array
from equipact.laws import Law
from equipact.laws.arrays import is_real, norm
from equipact.laws.base import COMPONENTS
from equipact.measurement.estimates import Mean, grown
from equipact.measurement.labels import Predictions, unordered_axes

COMPARED_DISC = 0.7  # Of the radius: clear of the edge that masking the image to its disc makes.


def within_disc(law: Law, value: Tensor, dim: int, share: float) -> Tensor:
    """Which entries of an image lie within this share of its radius, or nearest its centre."""
    pixels = law.channels_first(value, dim)
    radii = radius(pixels.shape[-dim:])
    return law.channels_back((radii <= max(share, float(radii.min()))).expand(pixels.shape), dim)


class OutputErrors:
    """One output of one example. `means` are over entries, poses and rounds.

    Their keys are "symmetry", "label", "given", "offset", "back" (the label error of what was moved
    back), each `Factor`, each order as a number, and ("apart", factor). `problem` says why the
    output could not be measured. With `disc`, the number of an image's axes, only its central disc
    is compared.
    """

    def __init__(self, output: Output, disc: int | None) -> None:
        self.output, self.disc = output, disc if output.law.traits.pixels else None
        self.is_set = bool(unordered_axes(output))
        self.compared = self._counted(output.value, output.leaf.real)
        self.entries = int(self.compared.sum())
        self.means: defaultdict[Any, Mean] = defaultdict(Mean)
        self.predictions: Predictions | None = None
        self.problem = ""
        self._shape: tuple[int, ...] = ()

    @property
    def has_mean(self) -> bool:
        return is_real(self.output.value) or self.output.value.dtype == torch.uint8

    def read(self, difference: Difference | None) -> Array | None:
        """The residual, with NaN for what is not compared; None once there is a problem."""
        if difference is None:
            self.problem = "changes its shape with the pose"
            return None
        error, counted = difference.residual, difference.counted
        if self.disc or counted is not None:
            counted = self._counted(error, counted)
        if not (error if counted is None else error[counted]).isfinite().all():
            self.problem = "holds NaN or infinity"
        if self.problem:
            return None
        if counted is None or self.is_set:
            return error.numpy()
        return error.masked_fill(~counted, torch.nan).numpy()

    def aligned(self, change: Array) -> Array:
        """A set's change, with a place for the most items that any pose has had so far."""
        if not self.is_set:
            return change
        if not change.size:  # there was no item, or the margin left none
            return np.full(self._shape, np.nan if self.compared.any() else 0.0)
        change = grown(change, self._shape)
        self._shape, self.entries = change.shape, max(self.entries, change.size)
        return change

    def results(self) -> dict[Any, float]:
        """The means that had anything to compare, with "averaged" in place of "back"."""
        found = {key: mean.value for key, mean in self.means.items() if mean.count}
        back = found.pop("back", None)
        if back is not None and "symmetry" in found and not self.is_set:
            # The mean of few poses is noisy. Taking the unbiased variance off avoids that.
            found["averaged"] = back - found["symmetry"]
        return found

    def squared_spread(self, group: Group) -> float:
        """The sum of squares of what is compared, less any offset of scalars or points."""
        output, value, real = self.output, self.output.value, self.output.leaf.real
        if not self.compared.any():
            return 0.0
        if output.law.traits.invariant and self.has_mean:
            value = value[self.compared].to(torch.promote_types(value.dtype, torch.float64))
            return norm(value - value.mean()) ** 2
        if real is not None and COMPONENTS not in output.law.axes and not self.disc:
            # The zeros of padding would count as points, far from the centre of the real ones.
            axes = np.flatnonzero(np.array(real.shape) > 1).tolist()
            rows = value.movedim(axes, list(range(len(axes))))[real.squeeze()]
            return replace(output.declared(output.law.bare), value=rows).size(group) ** 2
        return replace(output, value=value.where(self.compared, 0)).size(group) ** 2

    def _counted(self, value: Tensor, real: Tensor | None) -> Tensor:
        counted = torch.ones_like(value, dtype=torch.bool)
        if self.disc:
            counted = within_disc(self.output.law, value, self.disc, COMPARED_DISC)
        return counted if real is None else counted & real
