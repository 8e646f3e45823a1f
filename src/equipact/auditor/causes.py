"""Why a symmetry fails at the operation that was found, and what to do about it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from equipact.auditor.dispatch import Operation, intercepting
from equipact.auditor.inputs import Inputs
from equipact.auditor.locate import Location, Root, is_flagged_at
from equipact.auditor.places import current_place
from equipact.auditor.report import Cause
from equipact.auditor.survey import Survey
from equipact.auditor.trace import Node
from equipact.auditor.values import as_tensor, like, norm
from equipact.contracts.leaves import Leaf
from equipact.errors import EquipactError
from equipact.groups import Element
from equipact.laws import Image

# For each decomposition: the result that holds its vectors, and the axis that counts them.
_VECTORS = {"_linalg_eigh": {1: -1}, "linalg_eig": {1: -1}, "_linalg_svd": {0: -1, 2: -2}}
_WINDOWS = ("convolution", "pool", "im2col", "unfold")
_RESAMPLERS = ("upsample", "pad", "roll", "grid_sampler")
_POINTWISE = (
    "relu abs clamp hardtanh sigmoid tanh silu gelu elu leaky_relu softplus exp mish pow sqrt"
)
_TIE_REMEDY = (
    "Treat equal candidates alike: use a radius, or keep every neighbour at the k-th distance."
)


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    reason: str
    remedy: str
    node: Node | None = None


def tie() -> Diagnosis:
    reason = "The model chooses among equals: moving the input by a thousandth heals the defect."
    return Diagnosis("tie", reason, _TIE_REMEDY)


def arbitrary_sign(survey: Survey, location: Location, output: str) -> Diagnosis | None:
    """Does the output depend on the signs of eigenvectors, which the solver picks as it likes?"""
    solvers = [node for node in location.ancestors if node.op in _VECTORS]
    root = location.roots[0].node if location.roots else None
    # A solver that is fed a broken matrix is not the first fault.
    solvers = [node for node in solvers if root is None or node.order <= root.order + 2]
    if not solvers:
        return None

    def flipped(op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = op.run(*args, **kwargs)
        for place, axis in _VECTORS.get(op.name, {}).items():
            if result[place].numel():
                vectors = result[place].movedim(axis, 0)[: result[1].shape[-1]]
                vectors[column % len(vectors)].neg_()
        return result

    for column in (0, 1, -1):  # noqa: B007
        with suppress(EquipactError):
            found = survey.call(survey.inputs, "other signs", intercepting(flipped))
            if survey.gaps(survey.base, found)[output].defect > 1e-4:
                return Diagnosis(
                    "tie",
                    "The output depends on the sign of an eigenvector, and either sign is valid.",
                    "Average over the signs, as eq.FrameAverage does, or fix each from the data.",
                    solvers[0],
                )
    return None


def grey_levels(survey: Survey, g: Element, output: str, root: Root | None) -> Diagnosis | None:
    """Is the error single grey levels, which first show where the output is cast to bytes?"""
    is_cast = root is not None and root.node.op in ("round", "floor", "_to_copy")
    if not is_cast or survey.base[output].value.dtype != torch.uint8:
        return None
    if survey.trial(g).gaps[output].largest != 1:
        return None
    return Diagnosis(
        "tie",
        "Values on the edge between two grey levels round either way, so some are off by one.",
        "Audit the output before it is cast, or give eq.Tolerance(absolute=1).",
    )


def aliasing(
    survey: Survey, g: Element, output: str, error: float, location: Location
) -> Diagnosis | None:
    """Is a signal sampled, bent pointwise and integrated back? Unbent, that is exact."""
    if not location.roots or location.roots[0].node.op not in ("mm", "bmm"):
        return None
    later = [node for node in location.ancestors if node.order > location.roots[0].node.order]
    bends = {(node.place, node.op): node for node in later if _is_pointwise(node.op)}
    names = survey.subject.loan.names

    def unbent(op: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        skipped = op.name == bend.op and current_place(names) == bend.place
        return (args[0] if op.writes else args[0].clone()) if skipped else op.run(*args, **kwargs)

    for bend in list(bends.values())[:2]:
        with suppress(EquipactError):
            left = survey.residuals_at(survey.inputs, g, intercepting(unbent))[output]
            if left is not None and norm(left) < 0.02 * error:
                return Diagnosis(
                    "discretisation",
                    "This acts on samples of a signal, and adds frequencies that they cannot hold.",
                    "Sample more finely or use a smoother function, and state a tolerance.",
                    bend,
                )
    return None


def diagnose(survey: Survey, g: Element, output: str, error: float, root: Root | None) -> Diagnosis:
    if root is not None and survey.inputs.images:
        sampler = next((node for node in root.followers[:40] if _samples_pixels(node)), None)
        strided = next((node for node in root.followers[:40] if _stride(node) > 1), None)
        if sampler is not None and any(g.shift):
            shifted = _under_shift(survey, g, strided)
            # Circular padding is made of slices, which are flagged before the stride that fails.
            return replace(shifted, node=strided or sampler) if root.node.is_view else shifted
        if sampler is not None and (found := _off_centre(survey, g, output, error, root, sampler)):
            return found
    return _operation(g, root.node if root else None)


def _under_shift(survey: Survey, g: Element, strided: Node | None) -> Diagnosis:
    if strided is not None:
        width = survey.inputs.images[0].shape[-1]
        period = _stride(strided) * max(1, round(width / strided.operand_shape[-1]))
        if any(pixels % period for pixels in g.shift):
            return Diagnosis(
                "grid",
                f"A stride of {_stride(strided)} here keeps only multiples of {period} px.",
                "Claim shifts by the network's total stride, or blur before each stride.",
            )
    return Diagnosis(
        "boundary",
        "This operation pads or cuts at the image's edge, where a cyclic shift wraps around.",
        'Use padding_mode="circular", or judge only pixels that the edge cannot reach.',
    )


def _off_centre(
    survey: Survey, g: Element, output: str, error: float, root: Root, node: Node
) -> Diagnosis | None:
    is_filter = "convolution" in node.op
    if is_filter and _stride(node) == 1 and root.node is node:
        return None
    if is_filter and root.node is node:
        # A filter that is not symmetric fails at every size; one look at this layer shows it.
        resized = (_resized(survey.inputs, step) for step in range(1, min(_stride(node), 16)))
        if all(is_flagged_at(survey, inputs, g, node.key) is not False for inputs in resized):
            return None
    size = survey.inputs.images[0].shape[-1]
    exact = list(_exact_sizes(survey, g, output, error))
    if exact:
        remedy = f"Size{'s' * (len(exact) > 1)} {' and '.join(map(str, exact))} "
        remedy += "are exact." if len(exact) > 1 else "is exact."
    elif _stride(node) > 1:
        remedy = "Choose a size with (n + 2·pad - kernel) % stride == 0 at every stride."
    else:
        remedy = "Crop, pad or resize by equal amounts on both sides."
    return Diagnosis("grid", f"At size {size} this operation samples off centre.", remedy)


def _exact_sizes(survey: Survey, g: Element, output: str, error: float) -> Iterator[int]:
    """The nearest smaller and larger size at which the error vanishes."""
    size = survey.inputs.images[0].shape[-1]
    reach = 2 if survey.subject.is_large else 17
    for sign in (-1, 1):
        for step in range(sign, sign * min(reach, size // 2 if sign < 0 else reach), sign):
            with suppress(EquipactError):
                left = survey.residuals_at(_resized(survey.inputs, step), g)[output]
                if left is not None and norm(left) < 1e-3 * error:
                    yield size + step
                    break


def _resized(inputs: Inputs, step: int) -> Inputs:
    """Each image with `step` more rows and columns, cut or wrapped from its own pixels."""

    def resize(leaf: Leaf) -> Any:
        if not isinstance(leaf.law.bare, Image):
            return leaf.value
        value = as_tensor(leaf.value)
        for axis in range(-(inputs.contract.group.dim or 2), 0):
            length = value.shape[axis]
            value = value.index_select(axis, torch.arange(max(1, length + step)) % length)
        return like(value, leaf.value)

    return inputs.map(resize)


def _samples_pixels(node: Node) -> bool:
    if node.op == "slice":
        rank = len(node.operand_shape)
        return int(node.settings.get("dim", 0)) % rank >= rank - 2
    return any(word in node.op for word in _WINDOWS + _RESAMPLERS)


def _is_pointwise(op: str) -> bool:
    return op.rstrip("_") in _POINTWISE.split() or op.startswith("clamp")


def _stride(node: Node) -> int:
    settings = node.settings
    stride = settings.get("stride") or settings.get("step") or 1
    if "pool" in node.op and not settings.get("stride"):
        stride = settings.get("kernel_size") or 1
    if not _samples_pixels(node):
        return 1
    return int(max(stride) if isinstance(stride, list | tuple) else stride)


def _operation(g: Element, node: Node | None) -> Diagnosis:
    op = node.op.rstrip("_") if node else ""
    if g.permutations:
        reason = "depends on the order or the number given to the items"
        remedy = "Combine items with a sum, mean or maximum, and give no item a weight of its own."
    elif g.translation is not None:
        reason = "uses absolute coordinates"
        remedy = "Use differences of points, or subtract their mean first."
    elif g.scale != 1:
        reason = "is not homogeneous in lengths"
        remedy = "Divide lengths by a scale taken from the input before any nonlinearity."
    elif any(g.shift):
        reason, remedy = "depends on absolute pixel positions", "Share weights across positions."
    elif "convolution" in op:
        reason = "has filters that do not turn with the image"
        remedy = "Use eq.nn.GroupConv2d, or wrap the model in eq.GroupAverage."
    elif _is_pointwise(op):
        reason = "treats each component alone, but they turn together"
        remedy = "Apply it to the norm, and scale the vector by the result."
    elif "norm" in op and "vector" not in op:
        reason = "shifts or scales components one by one"
        remedy = "Divide by a mean of squared norms, with no shift and one gain for each field."
    elif any(word in op for word in ("max", "min", "median", "scatter_reduce", "sort")):
        reason = "picks along each coordinate axis apart"
        remedy = "Use a sum or mean, or pick by an invariant such as the norm."
    elif op in ("add", "sub", "addmm", "mm", "bmm", "linear"):
        reason = "adds or mixes values that transform differently, as a bias on a vector does"
        remedy = "Mix only channels of one type, and give a bias only to scalars."
    else:
        reason = "ignores how its operand transforms"
        remedy = "Build from norms, dot products and sums of like types, or use eq.GroupAverage."
    return Diagnosis("operation", f"{'This operation' if node else 'The model'} {reason}.", remedy)
