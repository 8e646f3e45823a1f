"""Causes in a model's code: ties, aliasing, and an operation that ignores a representation."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import Any

import torch

from equipact.auditor.diagnosis.failure import Diagnosis, Failure
from equipact.auditor.runner.dispatch import Operation, intercepting
from equipact.auditor.tracing.comparison import SOLVERS
from equipact.auditor.tracing.source import current_place
from equipact.errors import EquipactError
from equipact.laws.arrays import (
    norm,
)

_POINTWISE = (
    "relu abs clamp hardtanh sigmoid tanh silu gelu elu leaky_relu softplus exp mish pow sqrt"
)
_IRREGULAR = {
    "layout": (
        "This operation leaves entries in another order, or with other signs, than the code after "
        "it assumes.",
        "Check the order of components and axes here, and that later code undoes any change of it.",
    ),
    "sign": (
        "This quantity changes sign with handedness, as a cross product or the signed volume of a "
        "cell does, and its sign reaches the output.",
        "Take the absolute value of a volume, and use a cross product only in even numbers. If the "
        "model is meant to tell mirror images apart, declare a group without mirrors.",
    ),
    "undo": (
        "A branch of an average over poses is not moved back as the output's law requires.",
        "Apply the inverse element to that branch: to its pixels, and to the signs and order of "
        "its channels.",
    ),
    "position": (
        "Constants that differ from place to place, such as coordinates, join the features here.",
        "Leave these channels out, or claim no symmetry that moves them.",
    ),
    "result": (
        "The output keeps its size, but does not transform as declared. It is made here.",
        "Look for a missing step that puts components, signs or a frame back.",
    ),
}
_SIGN_MATTERS = 1e-4  # a defect above float32's rounding
_SOLVER_RESULTS = 2  # the trace may flag any of a solver's three results first
_ALIASING_LEFT = 0.02  # without the nonlinearity, only the quadrature's own error remains


def leak_between_graphs(failure: Failure) -> Diagnosis | None:
    """The search found this failure by moving some graphs of a batch and not the others."""
    if failure.baseline.inputs.moving is None:
        return None
    return Diagnosis(
        "operation",
        "The graphs of a batch are mixed: moving one of them changes the output for another.",
        "Take each mean, maximum and neighbour search within one graph, by the batch index.",
    )


def eigenvector_sign(failure: Failure) -> Diagnosis | None:
    """Detect a dependence on the signs of eigenvectors, which the solver picks as it likes."""
    baseline, root = failure.baseline, failure.root
    solvers = [node for node in failure.location.ancestors if node.op in SOLVERS]
    # A solver that is fed a broken matrix is not the first fault.
    if not solvers or (root and solvers[0].order > root.node.order + _SOLVER_RESULTS):
        return None

    def flipped(column: int, op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op.run(*args, **kwargs)
        for place, axis in SOLVERS.get(op.name, {}).items():
            if result[place].numel():
                vectors = result[place].movedim(axis, 0)[: result[1].shape[-1]]
                vectors[column % len(vectors)].neg_()
        return result

    for column in (0, 1, -1):
        with suppress(EquipactError):
            watch = intercepting(partial(flipped, column))
            found = baseline.call(baseline.inputs, "other signs", watch)
            if baseline.compare(baseline.base, found)[failure.output].defect > _SIGN_MATTERS:
                return Diagnosis(
                    "tie",
                    "The output depends on the sign of an eigenvector, and either sign is valid.",
                    "Average over the signs, as eq.FrameAverage does, or fix each from the data.",
                    solvers[0],
                )
    return None


def tie(failure: Failure) -> Diagnosis | None:
    """Detect a choice among equal candidates: a tiny jitter of the input removes the error."""
    finding, root = failure.finding, failure.root
    if finding.cause != "tie":
        if root and "convolution" in root.node.op and not failure.budget.confirm_nearby:
            return None
        if not finding.rounding.vanishes_with_jitter(failure.output, failure.witness):
            return None
    return Diagnosis(
        "tie",
        "The model chooses among equals: moving the input by a thousandth removes the defect.",
        "Treat equal candidates alike: use a radius, or keep every neighbor at the k-th distance.",
    )


def grey_level_rounding(failure: Failure) -> Diagnosis | None:
    """Detect errors of one grey level, which first show where the output is cast to bytes."""
    is_cast = failure.root is not None and failure.root.node.op in ("round", "floor", "_to_copy")
    is_bytes = failure.baseline.base[failure.output].value.dtype == torch.uint8
    if not is_cast or not is_bytes or failure.witness.errors[failure.output].largest != 1:
        return None
    return Diagnosis(
        "tie",
        "Values on the edge between two grey levels round either way, so some are off by one.",
        "Audit the output before it is cast, or give eq.Tolerance(absolute=1).",
    )


def aliasing(failure: Failure) -> Diagnosis | None:
    """Detect aliasing from a pointwise nonlinearity on grid samples: without it, all is exact."""
    baseline, root = failure.baseline, failure.root
    if root is None or root.node.op not in ("mm", "bmm"):
        return None
    later = [node for node in failure.location.ancestors if node.order > root.node.order]
    nonlinearities = {(node.place, node.op): node for node in later if _is_pointwise(node.op)}
    names = baseline.runner.weights.names

    def linearised(op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        skipped = op.name == node.op and current_place(names) == node.place
        return (args[0] if op.writes else args[0].clone()) if skipped else op.run(*args, **kwargs)

    for node in list(nonlinearities.values())[:2]:
        with suppress(EquipactError):
            left = baseline.residuals_at(baseline.inputs, failure.g, intercepting(linearised))
            residual = left[failure.output]
            if residual is not None and norm(residual) < _ALIASING_LEFT * failure.error:
                return Diagnosis(
                    "discretisation",
                    "A nonlinearity on grid samples adds frequencies that the grid aliases.",
                    "Sample more finely or use a smoother function, and state a tolerance.",
                    node,
                )
    return None


def irregular_law(failure: Failure) -> Diagnosis | None:
    """Describe a fault that changes no norm, and that the trace found from the entries."""
    if failure.root is None or failure.root.kind not in _IRREGULAR:
        return None
    return Diagnosis("operation", *_IRREGULAR[failure.root.kind])


def operation(failure: Failure) -> Diagnosis:
    """No other cause was shown, so describe the operation that the trace found."""
    g, op = failure.g, failure.root.node.op.rstrip("_") if failure.root else ""
    who = "This operation" if op else "The model"
    if failure.root and failure.root.node.place.forward:
        reason = "The fault is in the backward pass: the gradient does not transform as the input."
        remedy = "Check hand-written gradients, hooks and `detach` with torch.autograd.gradcheck."
    elif g.permutations:
        reason = f"{who} depends on the order or the index of the items."
        remedy = "Combine items with a sum, mean or maximum, and give no item a weight of its own."
    elif g.translation is not None:
        reason = f"{who} uses absolute coordinates."
        remedy = "Use differences of points, or subtract their mean first."
    elif g.scale != 1:
        reason = f"{who} is not homogeneous in lengths."
        remedy = "Divide lengths by a scale taken from the input before any nonlinearity."
    elif any(g.shift):
        reason = f"{who} depends on absolute pixel positions."
        remedy = "Share weights across positions."
    elif "convolution" in op:
        reason = "The filters of this convolution do not rotate with the image."
        remedy = "Use eq.nn.GroupConv2d or GroupConv3d, or wrap the model in eq.GroupAverage."
    elif _is_pointwise(op):
        reason = "An elementwise operation on vector components is not rotation-equivariant."
        remedy = "Apply it to the norm, and scale the vector by the result."
    elif "norm" in op and "vector" not in op:
        reason = "This normalisation shifts or scales components one by one."
        remedy = "Divide by a mean of squared norms, with no shift and one gain for each field."
    elif any(word in op for word in ("max", "min", "median", "scatter_reduce", "sort")):
        reason = "This operation takes a per-coordinate max, min or sort."
        remedy = "Use a sum or mean, or select by an invariant such as the norm."
    elif op in ("add", "sub", "addmm", "mm", "bmm", "linear"):
        reason = "This operation mixes different representations, as a bias on a vector does."
        remedy = "Mix only channels of one type, and give a bias only to scalars."
    else:
        reason = f"{who} ignores how its operand transforms."
        remedy = "Build from norms, dot products and sums of like types, or use eq.GroupAverage."
    return Diagnosis("operation", reason, remedy)


def _is_pointwise(op: str) -> bool:
    return op.rstrip("_") in _POINTWISE.split() or op.startswith("clamp")
