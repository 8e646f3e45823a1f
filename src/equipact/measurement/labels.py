"""An example's targets beside the model's outputs, and a classifier's predictions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.outputs import Output, Outputs, read_outputs
from equipact.auditor.runner.tensors import as_tensor
from equipact.contracts.containers import children
from equipact.contracts.leaves import in_context
from equipact.errors import InputError
from equipact.groups import Group
from equipact.groups.element import Array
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
    return widen(as_tensor(value))


def fits(target: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether the shapes are equal but for axes of length 1."""
    return [n for n in target.shape if n != 1] == [n for n in shape if n != 1]


def unordered_axes(output: Output) -> list[int]:
    names = output.law.axis_names(output.value.ndim)
    return [place for place, name in enumerate(names) if name in output.leaf.context.unordered]


def as_output(target: Tensor, like: Output, name: str) -> Output:
    """The target in the output's shape. Along an unordered axis it keeps its own length."""
    shape = list(like.value.shape)
    if (places := unordered_axes(like)) and shape == [0]:  # an empty list has lost its axes
        shape = list(target.shape)
    elif places and target.numel() == 0:
        target = target.new_zeros(shape := [0 if i in places else n for i, n in enumerate(shape)])
    for place in places:
        if target.ndim >= len(shape) - place:
            shape[place] = target.shape[place - len(shape)]
    if not fits(target, tuple(shape)):
        raise InputError(
            f"The target of {output_key(like)} in {name} has shape {tuple(target.shape)}, but the "
            f"model gives {tuple(like.value.shape)}. Give targets shaped as the model's result, or "
            "class numbers."
        )
    value = target.reshape(shape)
    value = value.to(like.value.dtype) if is_real(like.value) or not is_real(value) else value
    return replace(like, leaf=replace(like.leaf, value=value), value=value)


def with_masks(targets: Outputs, inputs: Inputs, given: Outputs, name: str) -> Outputs:
    """The targets under the inputs' masks and their own, with zeros for their padding."""
    bare = [replace(t.leaf, context=replace(t.leaf.context, masks=())) for t in targets.values()]
    found = read_outputs(in_context(bare, inputs.leaves))
    for key, target in found.items():
        _require_finite(target.value, given[key], name)
    return found


def _require_finite(target: Tensor, output: Output, name: str) -> None:
    if not target.isfinite().all():
        raise InputError(
            f"The target of {output_key(output)} in {name} holds NaN or infinity. Give None where "
            "there is no label."
        )


def holds_classes(output: Output) -> bool:
    """Whether whole numbers in this output would be classes, and not places or indices."""
    traits = (output.law.traits.channels or output.law).traits
    return traits.invariant or traits.classes


def class_axis(output: Output, group: Group) -> int | None:
    """The axis that would hold scores, if the output can be a classifier's."""
    law, value = output.law, output.value
    axis = -1
    if law.traits.pixels:
        dim = group.dim or 2
        is_last = law.canvas((*range(dim + 1),), dim) == (*range(dim),)[::-1]
        axis = -1 if is_last else -1 - dim
    is_free = value.ndim >= -axis and value.ndim + axis >= len(law.axes)
    is_scores = holds_classes(output) and (is_free or law.traits.classes)
    return axis if is_scores and value.is_floating_point() and value.shape[axis] > 1 else None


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
    _require_finite(target, output, name)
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

    `axis` holds the scores, or is None for a model that returns class numbers. `compared` has the
    shape of the output.
    """

    def __init__(self, given: Tensor, axis: int | None, truth: Tensor | None, compared: Tensor):
        self.value, self.axis, self.truth, self.compared = given, axis, truth, compared
        self.given = self._classes(given)
        self.changed = torch.zeros_like(self.given, dtype=torch.bool)
        self.right, self.poses = torch.zeros(2, *self.given.shape, dtype=torch.float64)
        self.scores = torch.zeros_like(given)

    @property
    def has_truth(self) -> bool:
        return self.truth is not None

    def add(self, change: Array, back: Tensor) -> None:
        """Take one pose's output, moved back, and its change from the output as given."""
        step = torch.from_numpy(change)
        counted = self.compared & ~step.isnan()
        if self.axis is None:
            classes = back.where(step == 1, self.value)
        else:
            self.scores += (scores := (self.value + step).where(counted, 0))
            classes, counted = self._classes(scores), counted.any(self.axis)
        self.changed |= counted & (classes != self.given)
        self.poses += counted
        if self.truth is not None:
            self.right += counted & (classes == self.truth)

    def shares(self) -> dict[str, tuple[float, float]]:
        """Each share's numerator and denominator."""
        counted = self.poses > 0
        found = {"changed": (self.changed, counted)}
        if self.truth is not None:
            labelled = counted & (self.truth >= 0)
            as_given = self.given == self.truth
            found["given_accuracy"] = as_given, labelled
            found["accuracy"] = self.right / self.poses.clamp_min(1), labelled
            found["worst_accuracy"] = as_given & (self.right == self.poses), labelled
            if self.axis is not None:
                found["averaged_accuracy"] = self._classes(self.scores) == self.truth, labelled
        return {key: (float((a * b).sum()), float(b.sum())) for key, (a, b) in found.items()}

    def _classes(self, value: Tensor) -> Tensor:
        return value if self.axis is None else value.argmax(self.axis)
