"""Causes in the pixel grid: interpolation, strides that sample off centre, and boundaries."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from equipact.auditor.diagnosis.failure import Diagnosis, Failure
from equipact.auditor.runner.inputs import Inputs
from equipact.auditor.runner.tensors import as_tensor
from equipact.auditor.tracing.locate import is_flagged_at
from equipact.auditor.tracing.trace import Node
from equipact.contracts.leaves import Leaf
from equipact.errors import EquipactError
from equipact.laws.arrays import (
    like,
    norm,
)

_SAMPLERS = ("convolution", "pool", "im2col", "unfold", "upsample", "pad", "roll", "grid_sampler")
_ONE_LAYER = 40  # operations; circular padding alone is a few dozen slices and copies
_MAX_STRIDE = 16  # a vision transformer's patch
_EXACT_SHARE = 1e-3  # of the witness's error: what float32 leaves at an exact size


def off_grid_rotation(failure: Failure) -> Diagnosis | None:
    """The verdict on plane waves has already told interpolation from anisotropy."""
    finding = failure.finding
    if not finding.factor.off_grid:
        return None
    if finding.cause == "discretisation":
        remedy = "Give a tolerance that you accept, or use larger or smoother images."
        return Diagnosis("discretisation", finding.reason, remedy, has_line=False)
    remedy = "Use steerable filters for these angles, or claim only the grid's own group."
    note = "No line is named: off the grid, interpolation changes every hidden tensor."
    return Diagnosis("operation", finding.reason, remedy, has_line=False, notes=(note,))


def sampling(failure: Failure) -> Diagnosis | None:
    """Detect a stride, pool, crop or pad that does not commute with the element."""
    root = failure.root
    if root is None or not failure.baseline.inputs.images:
        return None
    if root.kind != "norm" and not _samples_pixels(root.node):
        return None
    sampler = next((node for node in root.followers[:_ONE_LAYER] if _samples_pixels(node)), None)
    strided = next((node for node in root.followers[:_ONE_LAYER] if _stride(node) > 1), None)
    if sampler is None:
        return None
    if not any(failure.g.shift):
        return _off_centre(failure, sampler, is_root=root.node is sampler)
    shifted = _under_shift(failure, strided)
    # Circular padding is made of slices, which are flagged before the stride that fails.
    return replace(shifted, node=strided or sampler) if root.node.is_view else shifted


def _under_shift(failure: Failure, strided: Node | None) -> Diagnosis:
    if strided is not None:
        width = _width(failure)
        period = _stride(strided) * max(1, round(width / strided.operand_shape[-1]))
        if any(pixels % period for pixels in failure.g.shift):
            return Diagnosis(
                "grid",
                f"A stride of {_stride(strided)} here keeps only multiples of {period} px.",
                "Claim shifts by the network's total stride, or blur before each stride.",
            )
    edge = "This operation pads or cuts at the image's edge, where a cyclic shift wraps around."
    if margin := failure.baseline.group.margin:
        return Diagnosis(
            "boundary",
            f"{edge} The error reaches past the margin of {margin} px.",
            "If the receptive field is wider, widen the margin. If not, look for a normalization "
            "or attention over the whole image, or for a use of absolute positions.",
        )
    return Diagnosis(
        "boundary",
        edge,
        'Use padding_mode="circular", or leave out the pixels that the edge can reach: '
        "Shift(k, margin=m), where m is the radius of the receptive field.",
    )


def _off_centre(failure: Failure, node: Node, is_root: bool) -> Diagnosis | None:
    baseline = failure.baseline
    if "convolution" in node.op and is_root:
        # A filter that is not symmetric fails at every size; one look at this layer shows it.
        steps = range(1, min(_stride(node), _MAX_STRIDE))
        resized = (_resized(baseline.inputs, step) for step in steps)
        if all(is_flagged_at(baseline, x, failure.g, node.key) is not False for x in resized):
            return None
    if exact := list(_exact_sizes(failure)):
        remedy = f"Size{'s' * (len(exact) > 1)} {' and '.join(map(str, exact))} "
        remedy += "are exact." if len(exact) > 1 else "is exact."
    elif _stride(node) > 1:
        remedy = "Choose a size with (n + 2·pad - kernel) % stride == 0 at every stride."
    else:
        remedy = "Crop, pad or resize by equal amounts on both sides."
    size = _width(failure)
    return Diagnosis("grid", f"At size {size} this operation samples off centre.", remedy)


def _exact_sizes(failure: Failure) -> Iterator[int]:
    """The nearest smaller and larger size at which the error vanishes."""
    baseline, reach = failure.baseline, failure.budget.image_sizes + 1
    size = _width(failure)
    for steps in (range(-1, -min(reach, size // 2), -1), range(1, reach)):
        for step in steps:
            with suppress(EquipactError):
                resized = _resized(baseline.inputs, step)
                left = baseline.residuals_at(resized, failure.g)[failure.output]
                if left is not None and norm(left) < _EXACT_SHARE * failure.error:
                    yield size + step
                    break


def _width(failure: Failure) -> int:
    return (failure.baseline.inputs.canvas or (0,))[0]


def _resized(inputs: Inputs, step: int) -> Inputs:
    """Each image with `step` more rows and columns, cut or wrapped from its own pixels."""

    def resize(leaf: Leaf) -> Any:
        if not leaf.law.traits.pixels:
            return leaf.value
        dim = inputs.contract.group.dim or 2
        value = leaf.law.channels_first(as_tensor(leaf.value), dim)
        for axis in range(-dim, 0):
            length = value.shape[axis]
            value = value.index_select(axis, torch.arange(max(1, length + step)) % length)
        return like(leaf.law.channels_back(value, dim), leaf.value)

    return inputs.map(resize)


def _samples_pixels(node: Node) -> bool:
    if node.op == "slice":
        rank = len(node.operand_shape)
        return int(node.settings.get("dim", 0)) % rank >= rank - 2
    return any(word in node.op for word in _SAMPLERS)


def _stride(node: Node) -> int:
    if not _samples_pixels(node):
        return 1
    window = node.settings.get("kernel_size") if "pool" in node.op else None
    stride = node.settings.get("stride") or window or node.settings.get("step") or 1
    return int(max(stride) if isinstance(stride, list | tuple) else stride)
