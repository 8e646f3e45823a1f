"""An example's targets beside the model's outputs, and a classifier's predictions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.outputs import Output, Outputs
from equipact.auditor.runner.tensors import as_tensor
from equipact.contracts.containers import children
from equipact.errors import InputError
from equipact.groups import Group
from equipact.laws.arrays import is_real, widen


def output_key(output: Output) -> str:
    """The output's key or position. A lone array is "output"."""
    return ".".join(map(str, output.leaf.path)) or "output"


def read_targets(target: Any, outputs: Outputs, name: str) -> dict[str, Tensor]:
    """The target of each output that has one. A lone array is the target of a lone output."""
    if target is None:
        return {}
    found = {}
    for key, output in outputs.items():
        part = target
        if isinstance(part, Mapping | tuple) or len(outputs) > 1 or _is_nested(part):
            for step in output.leaf.path:
                part = (children(part) or {}).get(step)
            if isinstance(part, Mapping | tuple) and len(outputs) == len(part) == 1:
                (part,) = (children(part) or {}).values()
        if part is not None:
            found[key] = _as_numbers(part, f"The target of {output_key(output)} in {name}")
    return found


def _is_nested(value: Any) -> bool:
    return not isinstance(value, list) and children(value) is not None


def _as_numbers(value: Any, place: str) -> Tensor:
    if (
        isinstance(value, str | Mapping)
        or getattr(getattr(value, "dtype", 0), "kind", "f") in "USO"
    ):
        raise InputError(f"{place} must be numbers, and classes count from 0. Got {value!r:.60}.")
    tensor = widen(as_tensor(value))
    if not torch.isfinite(tensor).all():
        raise InputError(f"{place} holds NaN or infinity. Give None where there is no label.")
    return tensor


def fits(target: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether the shapes are equal but for axes of length 1."""
    return [n for n in target.shape if n != 1] == [n for n in shape if n != 1]


def as_output(target: Tensor, like: Output, name: str) -> Output:
    if not fits(target, shape := tuple(like.value.shape)):
        raise InputError(
            f"The target of {output_key(like)} in {name} has shape {tuple(target.shape)}, but the "
            f"model gives {shape}. Give targets shaped as the model's result, or class numbers."
        )
    value = target.reshape(shape).to(like.value.dtype)
    return replace(like, leaf=replace(like.leaf, value=value), value=value)


def class_axis(output: Output, group: Group) -> int | None:
    """The axis that would hold scores, if the output can be a classifier's."""
    law = output.law.traits.channels or output.law
    axis = -1 - (group.dim or 2) * output.law.traits.pixels
    is_free = output.value.ndim >= -axis and output.value.ndim + axis >= len(output.law.axes)
    is_scores = law.traits.classes or (law.traits.invariant and is_free)
    if is_scores and output.value.is_floating_point() and output.value.shape[axis] > 1:
        return axis
    return None


def looks_like_classifier(output: Output, target: Tensor | None, inputs: Inputs) -> bool:
    """For scores: with class numbers as targets, a law of classes, or one row for an image."""
    if target is not None and not fits(target, tuple(output.value.shape)):
        return not is_real(target) or bool((target == target.round()).all())
    if (output.law.traits.channels or output.law).traits.classes:
        return True
    is_one_hot = target is None or bool(((target == 0) | (target == 1)).all())
    return is_one_hot and bool(inputs.images) and not (output.leaf.path or output.law.traits.pixels)


def true_classes(target: Tensor, output: Output, axis: int | None, name: str) -> Tensor:
    """Class numbers, from those or from one-hot rows. Negative ones mark what has no label."""
    if axis is None:
        return as_output(target, output, name).value
    if fits(target, tuple(output.value.shape)):
        return as_output(target, output, name).value.argmax(axis)
    predicted = output.value.argmax(axis)
    classes = as_output(target, replace(output, value=predicted), name).value
    if classes.numel() and int(classes.max()) >= output.value.shape[axis]:
        raise InputError(
            f"{name} has the class {int(classes.max())}, but the model gives "
            f"{output.value.shape[axis]} scores. Number the classes from 0, as the model does."
        )
    return classes


class Predictions:
    """The classes that one example gets in all poses, each moved back.

    `axis` holds the scores, or is None for a model that returns class numbers.
    """

    def __init__(self, given: Tensor, axis: int | None, truth: Tensor | None, counts: Tensor):
        self.axis, self.truth, self.counts = axis, truth, counts
        self.given = self._classes(given)
        self.changed = torch.zeros_like(self.given, dtype=torch.bool)
        self.right = torch.zeros_like(self.given, dtype=torch.float64)
        self.scores = torch.zeros_like(given)
        self.poses = 0

    def add(self, value: Tensor) -> None:
        classes = self._classes(value)
        self.changed |= classes != self.given
        self.poses += 1
        if self.axis is not None:
            self.scores += value
        if self.truth is not None:
            self.right += classes == self.truth

    def shares(self) -> dict[str, tuple[float, float]]:
        """Each share's numerator and denominator."""
        found = {"changed": (self.changed, self.counts)}
        if self.truth is not None:
            labelled = self.counts & (self.truth >= 0)
            as_given = self.given == self.truth
            found["given_accuracy"] = as_given, labelled
            found["accuracy"] = self.right / self.poses, labelled
            found["worst_accuracy"] = as_given & (self.right == self.poses), labelled
            if self.axis is not None:
                found["averaged_accuracy"] = self._classes(self.scores) == self.truth, labelled
        return {key: (float((a * b).sum()), float(b.sum())) for key, (a, b) in found.items()}

    def _classes(self, value: Tensor) -> Tensor:
        return value if self.axis is None else value.argmax(self.axis)
