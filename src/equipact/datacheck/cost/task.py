"""The samples as a learning task: batches of tensors, a contract for them, and what an error is."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from equipact.contracts import Contract
from equipact.contracts.containers import call_with, replace_leaves
from equipact.datacheck.relabel.labeller import Labelling
from equipact.datacheck.samples.columns import Column
from equipact.datacheck.samples.dataset import Samples
from equipact.datacheck.samples.fields import classes_of
from equipact.datacheck.samples.linear_form import is_linear_form
from equipact.errors import ContractError, InputError, users_code
from equipact.groups import Group, product
from equipact.groups.element import Array
from equipact.laws import Law, fixed
from equipact.utils.equivariance_error import equivariance_error

Tensors = tuple[Tensor, ...]
Model = Callable[..., Tensors]

_EVALUATED_AT_ONCE = 256
_MAX_CLASS_NUMBER = 1000  # Larger whole numbers are codes, and not places among a model's scores.


@dataclass(frozen=True)
class Target:
    """A label. Errors are divided by `unit`. A model gives scores for `classes`, if it has any."""

    column: Column
    classes: Array | None
    variance: float
    unit: float

    @property
    def class_axis(self) -> int:
        return 1 if self.column.law.traits.pixels else -1


class Task:
    """Every model here maps a tuple of input batches to a tuple of predictions."""

    def __init__(self, samples: Samples, like: Tensor) -> None:
        """Batches take the precision and the device of `like`."""
        if not is_linear_form(samples):
            raise ContractError(
                "The cost of a symmetry is a squared error of plain arrays, so it is not defined "
                "for poses, boxes, keypoints, tokens, masks, unordered outputs or channels-last "
                "images. Use check_data, and eq.measure on a model that you have trained."
            )
        self.samples, self.dtype, self.device = samples, like.dtype, like.device
        self.targets = []
        for column in samples.targets:
            classes = classes_of(column)
            if (
                classes is not None
                and classes.dtype.kind in "iu"
                and 0 <= classes[0] <= classes[-1] < _MAX_CLASS_NUMBER
            ):
                classes = np.arange(classes[-1] + 1)
            variance = 1.0
            if classes is None:
                floats = Column(*(column.side, column.path, column.law), _as_floats(column), None)
                variance = float(Labelling([floats]).spreads()[0]) ** 2 or 1.0
            unit = variance if len(samples.targets) > 1 else 1.0
            self.targets.append(Target(column, classes, variance, unit))

    @property
    def measure(self) -> str:
        if len(self.targets) > 1:
            return "mean over the labels of squared error / variance, or error rate"
        return (
            "mean squared length of the error" if self.targets[0].classes is None else "error rate"
        )

    def contract(self, group: Group) -> Contract:
        """The contract of a model of batches. Permutations and shifts are left to the model."""
        moving = [f for f in group.factors if f.kind not in ("permutation", "shift")]
        sides = (self.samples.inputs, self.samples.targets)
        inputs, outputs = (tuple(_batched(column.law) for column in side) for side in sides)
        return Contract(product(moving) if moving else group, inputs, outputs)

    def batches(
        self, rows: Array, size: int = _EVALUATED_AT_ONCE
    ) -> Iterator[tuple[Tensors, Tensors]]:
        """Yield (inputs, labels), in batches of samples of one size."""
        part = self.samples.take(rows)
        for chunk in part.chunks(size):
            inputs = tuple(self._tensor(column.stack(chunk)) for column in part.inputs)
            pairs = zip(part.targets, self.targets, strict=True)
            yield inputs, tuple(self._label(c.stack(chunk), target) for c, target in pairs)

    def loss(self, outputs: Tensors, labels: Tensors) -> Tensor:
        terms = [
            (output - label).square().mean() / target.variance
            if target.classes is None
            else functional.cross_entropy(output.movedim(target.class_axis, 1), label)
            for output, label, target in zip(outputs, labels, self.targets, strict=True)
        ]
        return torch.stack(terms).mean()

    def error(self, outputs: Tensors, labels: Tensors) -> float:
        errors = [
            self._squared(output - label, target)
            if target.classes is None
            else float((output.argmax(target.class_axis) != label).double().mean())
            for output, label, target in zip(outputs, labels, self.targets, strict=True)
        ]
        return float(np.mean(errors))

    def defect(self, found: Tensors, expected: Tensors) -> float:
        """The mean squared equivariance error of a vector, or of the class probabilities."""
        defects = []
        for a, b, target in zip(found, expected, self.targets, strict=True):
            if target.classes is None:
                defects.append(self._squared(a - b, target))
            else:
                axis = target.class_axis
                errors = equivariance_error(a.softmax(axis), b.softmax(axis), dim=axis)
                defects.append(float(errors.square().mean()))
        return float(np.mean(defects))

    def _squared(self, difference: Tensor, target: Target) -> float:
        axes = _batched(target.column.law).component_axes(self.samples.group)
        components = int(np.prod([difference.shape[axis] for axis in axes]))
        return float(difference.double().square().mean() * components / target.unit)

    def _tensor(self, values: Array) -> Tensor:
        if values.dtype.kind in "US":
            raise InputError("A model needs numbers as inputs. Replace words by their numbers.")
        tensor = torch.tensor(values, dtype=self.dtype if values.dtype.kind == "f" else None)
        return tensor.to(self.device)

    def _label(self, values: Array, target: Target) -> Tensor:
        if target.classes is None:
            return self._tensor(values).to(self.dtype)
        if len(unknown := np.setdiff1d(values, target.classes)):
            raise InputError(
                f"{target.column.name} holds the class {unknown[0]}, which {target.column.law} "
                "does not list. List every class in flip, and drop unlabelled samples."
            )
        return self._tensor(np.searchsorted(target.classes, values))


class UsersModel(nn.Module):
    """Calls a model with batches nested like the user's inputs, and reads it like their targets."""

    def __init__(self, model: Callable[..., Any], task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, *columns: Tensor) -> Tensors:
        samples = self.task.samples
        by_path = {c.path: value for c, value in zip(samples.inputs, columns, strict=True)}
        if samples.one_by_one:
            inputs: Any = {path[0]: value for path, value in by_path.items()}
            inputs = tuple(inputs.values()) if isinstance(samples.nest[0], tuple) else inputs
        else:
            inputs = replace_leaves(samples.nest, by_path)
        with users_code("The model, called on a batch,"):
            output = call_with(self.model, tuple(inputs) if isinstance(inputs, list) else inputs)
        return tuple(_read(output, target, columns[0]) for target in self.task.targets)


def mean_over(batches: Sequence[tuple[Tensors, Tensors]], values: Sequence[Any]) -> Any:
    """Average one value for each batch, weighted by its number of samples."""
    return np.average(values, 0, [len(inputs[0]) for inputs, _ in batches])


def _read(output: Any, target: Target, like: Tensor) -> Tensor:
    column = target.column
    try:
        value = output if isinstance(output, Tensor) else reduce(getitem, column.path, output)
    except (KeyError, IndexError, TypeError):
        value = None
    if not isinstance(value, Tensor):
        raise InputError(
            f"The model returned no tensor for {column.name}. Nest outputs like targets."
        )
    sample = column.values[0]
    if target.classes is not None:
        if value.ndim != sample.ndim + 2 or value.shape[target.class_axis] < len(target.classes):
            raise InputError(
                f"{column.name} holds {len(target.classes)} classes, but the model returned shape "
                f"{tuple(value.shape)}. Return a score for each class, or use float labels."
            )
        return value
    if isinstance(column.values, list):
        return value.reshape(len(like), -1, *sample.shape[1:])
    if value.numel() != len(like) * sample.size:
        raise InputError(
            f"The model returned shape {tuple(value.shape)} for {column.name}, "
            f"which needs {(len(like), *sample.shape)}."
        )
    return value.reshape(len(like), *sample.shape)


def _as_floats(column: Column) -> Any:
    values = column.values
    return [v.astype(float) for v in values] if isinstance(values, list) else values.astype(float)


def _batched(law: Law) -> Law:
    return law if law == fixed else law.with_sample_axis()
