"""The data behind a report's pictures."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import numpy as np
from scipy.spatial.transform import Rotation
from torch import Tensor

from equipact.auditor.report.records import Attempt, WitnessPlot, pack_array
from equipact.auditor.runner.outputs import Output
from equipact.auditor.runner.tensors import as_tensor
from equipact.auditor.verdicts.baseline import Trial
from equipact.auditor.verdicts.findings import Finding
from equipact.contracts.leaves import Leaf
from equipact.errors import EquipactError
from equipact.groups import Element, Factor, Group, Orthogonal
from equipact.groups.element import Array
from equipact.groups.rotations import planar_rotation
from equipact.laws.rep import fields_of

_PIXELS, _POINTS, _VALUES = 96, 200, 400


def attempts(findings: Iterable[Finding]) -> tuple[Attempt, ...]:
    trials = {trial.element: trial for f in findings if not f.nearby for trial in f.trials}
    return tuple(_attempt(trial, _angle(g)) for g, trial in trials.items())


def sweep(finding: Finding) -> tuple[Attempt, ...]:
    """The defect at every 15° about the witness's axis, for a group that has them all."""
    assert finding.witness is not None
    baseline, g = finding.baseline, finding.witness.element
    turns = isinstance(baseline.group.linear, Orthogonal) and _angle(g) is not None
    if not turns or not baseline.runner.budget.angle_sweep:
        return ()
    if baseline.inputs.images and not baseline.disc:
        return ()
    assert g.matrix is not None
    found = []
    for degrees in range(15, 360, 15):
        matrix = planar_rotation(math.radians(degrees))
        if g.dim == 3:
            axis = Rotation.from_matrix(g.matrix).as_rotvec()
            matrix = Rotation.from_rotvec(axis / np.linalg.norm(axis) * degrees, True).as_matrix()
        try:
            found.append(_attempt(baseline.trial(Element(matrix), Factor("rotation")), degrees))
        except EquipactError:
            return ()
    return tuple(found)


def witness_plot(finding: Finding) -> WitnessPlot | None:
    assert finding.witness is not None
    baseline, g, name = finding.baseline, finding.witness.element, finding.output
    moved = baseline.inputs.moved(g)
    expected, found = baseline.expected(g)[name], baseline.call(moved, "the witness").get(name)
    if found is None or expected.value.shape != found.value.shape or not found.value.numel():
        return None
    pair = {"expected": expected, "found": found}
    arrays = {key: _real(r.value).ravel()[:_VALUES] for key, r in pair.items()}
    if moved.images:
        arrays |= {"input": _plane(baseline.inputs.images[0]), "moved": _plane(moved.images[0])}
        if found.law.traits.pixels:
            planes = {key: _planes(replace(r.leaf, value=r.value)) for key, r in pair.items()}
            planes = {key: value.reshape(-1, *value.shape[-2:]) for key, value in planes.items()}
            worst = np.abs(planes["found"] - planes["expected"]).sum((1, 2)).argmax()
            arrays |= {key: _thinned(stack[worst]) for key, stack in planes.items()}
        return _packed("image", arrays)
    if moved.points is None or moved.points.shape[1] < 2:
        return _packed("values", arrays)
    points = _real(moved.points)
    for key, output in pair.items():
        arrows = _arrows(output, baseline.group, points)
        if arrows is not None:
            arrays[key] = arrows[:_POINTS]
    return _packed("points", arrays | {"points": (points - points.mean(0))[:_POINTS]})


def _attempt(trial: Trial, angle: float | None) -> Attempt:
    defects = [error.defect for error in trial.errors.values() if math.isfinite(error.defect)]
    turns = trial.factor.kind == "rotation"
    worst = max(defects, default=None)
    return Attempt(str(trial.factor), trial.element.describe(), worst, angle if turns else None)


def _angle(g: Element) -> float | None:
    matrix = g.matrix
    if matrix is None or g.det < 0 or not np.allclose(matrix @ matrix.T, np.eye(len(matrix))):
        return None
    if len(matrix) == 2:
        return math.degrees(math.atan2(matrix[1, 0], matrix[0, 0])) % 360
    return math.degrees(Rotation.from_matrix(matrix).magnitude()) if len(matrix) == 3 else None


def _arrows(output: Output, group: Group, points: Array) -> Array | None:
    """The output's first field that gives each point one arrow."""
    for law, block in fields_of(output.law, output.value, group):
        if (law.traits.position or law.traits.direction) and block.numel() == points.size:
            return _real(block).reshape(points.shape) - (points if law.traits.position else 0)
    return None


def _real(value: Tensor) -> Array:
    return value.real.double().nan_to_num(0, 0, 0).numpy()


def _planes(leaf: Leaf) -> Array:
    dim = (leaf.context.group and leaf.context.group.dim) or 2
    return np.atleast_2d(_real(leaf.law.channels_first(as_tensor(leaf.value), dim)))


def _plane(leaf: Leaf) -> Array:
    """The first image, in colour if it has three channels."""
    value = _planes(leaf)
    planes = value.reshape(-1, *value.shape[-2:])
    in_colour = value.shape[-3:-2] == (3,)
    return _thinned(np.moveaxis(planes[:3], 0, -1) if in_colour else planes[0])


def _thinned(plane: Array) -> Array:
    step = math.ceil(max(plane.shape[:2]) / _PIXELS)
    return plane[::step, ::step]


def _packed(kind: Literal["image", "points", "values"], arrays: dict[str, Array]) -> WitnessPlot:
    # The difference is stored apart, since it may be below float32's precision.
    arrays["difference"] = arrays.pop("found") - arrays["expected"]
    return WitnessPlot(kind, {key: pack_array(array) for key, array in arrays.items()})
