"""The laws that a value of some shape could have, and which of them fits two calls."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from equipact.auditor.runner.inputs import Inputs
from equipact.errors import ContractError
from equipact.groups import Element, Group
from equipact.groups.closure import fingerprint
from equipact.groups.element import matrix_of
from equipact.laws import (
    Axes,
    Image,
    Law,
    Rep,
    Wigner,
    box,
    direct_sum,
    irrep,
    keypoint,
    point,
    pose,
    pseudoscalar,
    pseudovector,
    quaternion,
    regular,
    representation,
    rotation,
    scalar,
    tensor,
    tokens,
    vector,
    voigt,
)
from equipact.laws.arrays import (
    norm,
)
from equipact.laws.base import COMPONENTS, Shape
from equipact.laws.cartesian import Graded
from equipact.laws.locations import FORMATS, UNITS
from equipact.laws.patches import USUAL_PREFIXES
from equipact.laws.user_matrices import MAX_SIZE

_DEGREES = (0, 1, -1, 2, -2, 3, -3, 0.5, -0.5, 4, -4)
_MAX_NAMINGS = 64  # their number doubles with each axis
_MAX_ORDER = 6
_MAX_COLUMNS = 4_096
_COLUMNS_BESIDE = (1, 2)  # a box or a keypoint: its score, and its class


def fits(law: Law, group: Group, shape: Shape) -> bool:
    try:
        law.check_group(group)
        law.check(group, shape)
    except ContractError:
        return False
    return True


def component_laws(group: Group, shape: Shape, pixels: bool) -> Iterator[Law]:
    """Laws without axis names, the plainest first."""
    laws: list[Law] = [scalar, pseudoscalar]
    if pixels:
        channels: list[Rep] = [scalar, pseudoscalar, vector, pseudovector]
        if group.linear and group.linear.is_finite and len(shape) > (dim := group.dim or 2):
            copies = shape[-dim - 1] // len(group.linear.elements())
            channels += [copies * regular] if copies else []
        laws += map(Image, channels)
    if group.dim:
        laws += [vector, pseudovector, point, tensor(2), 1 * tensor(2), voigt]
    return (law for law in laws if fits(law, group, shape))


def special_laws(inputs: Inputs, value: Tensor) -> Iterator[Law]:
    """Orientations that the value is valid as, and what an input image gives a meaning to."""
    group, laws = inputs.contract.group, list[Law]()
    for law in (rotation, pose, quaternion, quaternion("xyzw")):
        with suppress(ContractError):
            if fits(law, group, tuple(value.shape)):
                law.check_input(group, value)
                laws.append(law)
    if inputs.images:
        laws += [Image(channels, "hwc") for channels in (scalar, vector)]
        places: list[Rep] = [keypoint, *(box(form, units) for units in UNITS for form in FORMATS)]
        laws += places
        laws += [place + n * scalar for place in places for n in _COLUMNS_BESIDE]
        laws += map(tokens, USUAL_PREFIXES)
    return (law for law in laws if fits(law, group, tuple(value.shape)))


def axis_namings(shape: Shape, lengths: Mapping[str, int]) -> list[tuple[str, ...]]:
    """Ways to name the axes whose lengths match a permuted one; no name at all comes first."""
    namings: list[tuple[str, ...]] = [()]
    for size in shape:
        names = ["_", *(axis for axis, length in lengths.items() if length == size)]
        namings = [(*naming, name) for naming in namings for name in names][:_MAX_NAMINGS]
    return sorted(namings, key=lambda naming: sum(name != "_" for name in naming))


def other_degrees(law: Law) -> list[Law]:
    bare = law.bare
    return [bare(d).with_axes(law.axes) for d in _DEGREES] if isinstance(bare, Graded) else []


def other_layouts(law: Law, group: Group, shape: Shape) -> Iterator[Law]:
    """The same law with its components on an earlier axis."""
    if law.bare.rank == 1 and not (isinstance(law, Axes) and law.components):
        for axis in range(len(shape) - 1):
            names = [*law.axes, *["_"] * len(shape)][: len(shape)]
            if shape[axis] == group.dim and names[axis] == "_":
                names[axis] = COMPONENTS
                yield law.with_axes(names)


def packed_law(
    group: Group, before: Tensor, afters: Sequence[tuple[Element, Tensor]], limit: float
) -> Law | None:
    """Fit fields to the last axis from left to right, each time the smallest one that holds."""
    if not before.ndim or not group.dim or before.shape[-1] > _MAX_COLUMNS:
        return None
    if any(after.shape != before.shape for _, after in afters):
        return None
    options: list[Rep] = [scalar, pseudoscalar, vector, pseudovector, point]
    if group.dim == 3:
        options += [Wigner(n, sign) for n in range(2, _MAX_ORDER + 1) for sign in (1, -1)]
    elif group.dim == 2:
        options += [irrep(k) for k in range(2, _MAX_ORDER + 1)]
    options = [law for law in (*options, tensor(2)) if _has_size(law, group)]
    found, start = [], 0
    while start < before.shape[-1]:
        for law in options:
            columns = slice(start, start + law.size(group))
            block = before[..., columns]
            if block.shape[-1] == law.size(group) and all(
                norm(law.transform_columns(g, block) - after[..., columns]) <= limit
                for g, after in afters
            ):
                found.append(law)
                start = columns.stop
                break
        else:
            return None
    if any(isinstance(law, Wigner) for law in found):
        spherical = {scalar: (0, 1), pseudoscalar: (0, -1), vector: (1, -1), pseudovector: (1, 1)}
        found = [Wigner(*spherical[law]) if law in spherical else law for law in found]
    return direct_sum((1, law) for law in found)


def signed_permutation(
    group: Group, before: Tensor, afters: Sequence[tuple[Element, Tensor]], limit: float
) -> Law | None:
    """How each generator of a finite group swaps and negates columns, as with a robot's joints."""
    linear = group.linear
    if not (linear and linear.is_finite and before.ndim and 0 < before.shape[-1] <= MAX_SIZE):
        return None
    known = {fingerprint(matrix_of(g)): x for g, x in afters if g.matrix is not None}
    width, places = before.shape[-1], []
    columns = before.reshape(-1, width).T
    for generator in linear.generators():
        after = known.get(fingerprint(generator))
        if after is None or after.shape != before.shape or before.is_complex():
            return None
        nearest = torch.cdist(
            after.reshape(-1, width).T,
            torch.cat([columns, -columns]),
            compute_mode="donot_use_mm_for_euclid_dist",
        ).min(1)
        if not (nearest.values <= limit).all():
            return None
        places.append(nearest.indices.numpy())
    negated, order = np.divmod(places, width)
    try:
        return representation(linear, order=order, signs=1 - 2 * negated)
    except ContractError:  # equal columns have no one partner
        return None


def _has_size(law: Rep, group: Group) -> bool:
    try:
        return fits(law, group, (law.size(group),) * law.rank)
    except ContractError:
        return False
