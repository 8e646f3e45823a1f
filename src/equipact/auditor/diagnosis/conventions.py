"""Detect a model that is exact under another convention for pixels or orientations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equipact.auditor.diagnosis.failure import Diagnosis, Failure
from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.outputs import Outputs, read_outputs
from equipact.auditor.runner.tensors import as_tensor
from equipact.auditor.verdicts.baseline import Baseline
from equipact.errors import EquipactError
from equipact.groups import Element, Group
from equipact.laws import Image, Law, scalar
from equipact.laws.arrays import (
    is_real,
    like,
)
from equipact.laws.rep import fields_of

_FLIP_Y = Element(matrix=np.diag([1.0, -1.0]))
_EXACT_SHARE = 1e-4  # of the witness's error: what rounding leaves
_REWRITES = {
    "padding": (
        "Padding reaches real entries of {}: they change when only padded inputs do.",
        "Apply the mask in every sum, mean, maximum, normalisation and attention over that axis. "
        "If the mask is true for padding, declare it mask(real=0).",
    ),
    "quaternion sign": (
        "{} changes when an input q becomes -q, which is the same rotation.",
        "Convert quaternions to matrices first, or use only terms that are even in each.",
    ),
}


@dataclass(frozen=True)
class Convention:
    """`convert(law, value, sign)` goes to the contract's convention with 1, and back with -1.

    `remedy` completes "If that is meant, ...".
    """

    convert: Callable[[Law, Any, int], Any]
    reason: str
    remedy: str

    def inputs(self, inputs: Inputs, sign: int) -> Inputs:
        return inputs.map(lambda leaf: self.convert(leaf.law, leaf.value, sign))

    def outputs(self, outputs: Outputs) -> Outputs:
        leaves = (output.leaf for output in outputs.values())
        return read_outputs(replace(x, value=self.convert(x.law, x.value, 1)) for x in leaves)


def rewritten_input(failure: Failure) -> Diagnosis | None:
    """No element acted: the input was only written in another way."""
    if failure.g.rewrite is None:
        return None
    reason, remedy = _REWRITES[failure.g.rewrite[0]]
    return Diagnosis("operation", reason.format(failure.output), remedy, has_line=False)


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
            remedy = f"If that is meant, {fit.remedy}. If not, mend that convention in the code."
            return Diagnosis("contract", fit.reason, remedy)
    return None


def _candidates(baseline: Baseline) -> Iterator[Convention]:
    laws = [leaf.law.bare for leaf in baseline.inputs.leaves]
    laws += [output.law.bare for output in baseline.base.values()]
    kinds, group = [field.traits for law in laws for field in law.primitives], baseline.group
    if any(kind.unsigned for kind in kinds):
        for step in (1, -1):
            yield Convention(
                _on_fields(group, "unsigned", lambda x, sign, _, by=step: x.roll(sign * by, -1)),
                "The model is exact if its quaternions have w at the other end.",
                "declare them with the other order (wxyz or xyzw)",
            )
    if any(kind.manifold for kind in kinds):
        yield Convention(
            _on_fields(group, "manifold", lambda x, _, field: field.inverse(x)),
            "The model is exact if its orientations map the world to the body. In the contract "
            "they map the body to the world, with its axes as columns.",
            "audit a function that inverts each one going in and out",
        )
    if any(kind.on_canvas for kind in kinds):
        for half in (0.5, -0.5):
            yield Convention(
                _on_fields(group, "on_canvas", lambda x, sign, _, by=half: x + sign * by),
                f"The model is exact if {half:+} px is added to its coordinates. A `box` is "
                "measured from the image's corner, and a `keypoint` from the first pixel's centre.",
                "audit a function that adds that half pixel",
            )
    if group.dim != 2 or not (canvas := baseline.inputs.canvas):
        return
    if any(law.traits.channels and not law.traits.channels.traits.invariant for law in laws):
        yield Convention(
            _y_flipped,
            "The model is exact if y runs up, as in e2cnn and escnn. In `image` it runs down.",
            "audit a function that reverses the rows, .flip(-2), of each image in and out",
        )
    if any(law.traits.position for law in laws):
        width, height = canvas
        for x, y in (((width - 1) / 2, (height - 1) / 2), (width / 2, height / 2), (0.5, 0.5)):
            yield _from_a_corner(x, y)


def _y_flipped(law: Law, value: Any, sign: int) -> Any:
    if not isinstance(law.bare, Image):
        return value
    return replace(law.bare, channels=scalar).act(_FLIP_Y, value)


def _on_fields(
    group: Group, trait: str, change: Callable[..., Tensor]
) -> Callable[[Law, Any, int], Any]:
    """Apply `change(block, sign, field)` to every field that has this trait."""

    def convert(law: Law, value: Any, sign: int) -> Any:
        if not any(getattr(field.traits, trait) for field in law.primitives):
            return value
        tensor = as_tensor(value).double()
        for field, block in fields_of(law, tensor, group):
            if getattr(field.traits, trait):
                block.copy_(change(block, sign, field))
        return like(tensor, value) if is_real(as_tensor(value)) else tensor

    return convert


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
        f"audit a function that subtracts ({x:g}, {y:g}) from points that come out, and adds it "
        "to those that go in",
    )
