"""Is the model right, under another convention for the coordinates of an image?"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from equipact.auditor.inputs import Inputs
from equipact.auditor.outputs import Outputs, Reading
from equipact.auditor.survey import Survey
from equipact.auditor.values import as_tensor, is_real, like
from equipact.groups import Element
from equipact.laws import Image, Law, point

_UPEND = Element(matrix=np.diag([1.0, -1.0]))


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
            name: Reading.of(
                replace(r.leaf, value=self.convert(r.law, r.leaf.value, 1)), r.given_axes
            )
            for name, r in outputs.items()
        }


def fitting_convention(
    survey: Survey, elements: Sequence[Element], output: str, error: float
) -> Convention | None:
    """The convention that removes the output's error under all of these elements."""

    def fits(convention: Convention) -> bool:
        inputs, base = convention.inputs(survey.inputs, 1), convention.outputs(survey.base)
        for g in elements:
            found = survey.call(convention.inputs(inputs.moved(g), -1), "another convention")
            gaps = survey.gaps(survey.expected(g, base), convention.outputs(found))
            if not gaps[output].norm < 1e-4 * error:
                return False
        return True

    return next(filter(fits, _candidates(survey)), None)


def _candidates(survey: Survey) -> Iterator[Convention]:
    if survey.group.dim != 2 or not survey.inputs.images:
        return
    laws = [leaf.law.bare for leaf in survey.inputs.leaves]
    laws += [reading.law.bare for reading in survey.base.values()]
    if any(isinstance(law, Image) and law != Image() for law in laws):
        yield Convention(
            _upended,
            "The model is exact if y runs up, as in e2cnn and escnn. In `image` it runs down.",
            "Audit a function that reverses the rows, .flip(-2), of each image in and out.",
        )
    if point in laws:
        height, width = survey.inputs.images[0].shape[-2:]
        for x, y in (((width - 1) / 2, (height - 1) / 2), (width / 2, height / 2), (0.5, 0.5)):
            yield _from_a_corner(x, y)


def _upended(law: Law, value: Any, sign: int) -> Any:
    return Image().act(_UPEND, value) if isinstance(law.bare, Image) else value


def _from_a_corner(x: float, y: float) -> Convention:
    def centred(law: Law, value: Any, sign: int) -> Any:
        if law.bare != point:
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
