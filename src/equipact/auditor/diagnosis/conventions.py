"""Detect a model that is exact under another convention for an image's coordinates."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from equipact.auditor.diagnosis.failure import Diagnosis, Failure
from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.outputs import Output, Outputs
from equipact.auditor.runner.tensors import as_tensor
from equipact.auditor.verdicts.baseline import Baseline
from equipact.errors import EquipactError
from equipact.groups import Element
from equipact.laws import Image, Law
from equipact.laws.arrays import (
    is_real,
    like,
)

_FLIP_Y = Element(matrix=np.diag([1.0, -1.0]))
_EXACT_SHARE = 1e-4  # of the witness's error: what rounding leaves


@dataclass(frozen=True)
class Convention:
    """`convert(law, value, sign)` goes to the contract's convention with 1, and back with -1."""

    convert: Callable[[Law, Any, int], Any]
    reason: str
    remedy: str

    def inputs(self, inputs: Inputs, sign: int) -> Inputs:
        return inputs.map(lambda leaf: self.convert(leaf.law, leaf.value, sign))

    def outputs(self, outputs: Outputs) -> Outputs:
        return {
            name: Output.of(
                replace(r.leaf, value=self.convert(r.law, r.leaf.value, 1)), r.given_axes
            )
            for name, r in outputs.items()
        }


def wrong_convention(failure: Failure) -> Diagnosis | None:
    """Detect a convention that removes the error under every element."""
    baseline = failure.baseline

    def fits(convention: Convention) -> bool:
        inputs, base = convention.inputs(baseline.inputs, 1), convention.outputs(baseline.base)
        for g in (probe.element for probe in failure.exact_probes):
            found = baseline.call(convention.inputs(inputs.moved(g), -1), "another convention")
            left = baseline.compare(baseline.expected(g, base), convention.outputs(found))
            if not left[failure.output].norm < _EXACT_SHARE * failure.error:
                return False
        return True

    with suppress(EquipactError):
        if failure.finding.cause != "tie" and (
            fit := next(filter(fits, _candidates(baseline)), None)
        ):
            return Diagnosis("contract", fit.reason, fit.remedy, has_line=False)
    return None


def _candidates(baseline: Baseline) -> Iterator[Convention]:
    if baseline.group.dim != 2 or not baseline.inputs.images:
        return
    laws = [leaf.law.bare for leaf in baseline.inputs.leaves]
    laws += [output.law.bare for output in baseline.base.values()]
    if any(law.traits.channels and not law.traits.channels.traits.invariant for law in laws):
        yield Convention(
            _y_flipped,
            "The model is exact if y runs up, as in e2cnn and escnn. In `image` it runs down.",
            "Audit a function that reverses the rows, .flip(-2), of each image in and out.",
        )
    if any(law.traits.position for law in laws):
        height, width = baseline.inputs.images[0].shape[-2:]
        for x, y in (((width - 1) / 2, (height - 1) / 2), (width / 2, height / 2), (0.5, 0.5)):
            yield _from_a_corner(x, y)


def _y_flipped(law: Law, value: Any, sign: int) -> Any:
    return Image().act(_FLIP_Y, value) if law.traits.pixels else value


def _from_a_corner(x: float, y: float) -> Convention:
    def centred(law: Law, value: Any, sign: int) -> Any:
        if not law.traits.position:
            return value
        points = as_tensor(value)
        moved = law.act(Element(translation=-sign * np.array([x, y])), points.to(torch.float64))
        return like(moved, value) if is_real(points) else moved

    return Convention(
        centred,
        "The model is exact if points are measured from a corner. A `point` beside an image is "
        "measured from its centre.",
        f"Audit a function that subtracts ({x:g}, {y:g}) from points that come out, and adds it "
        "to those that go in.",
    )
